"""Finding layers that are spelt out in simpler kernels, for the pass `recognize_layers`."""
