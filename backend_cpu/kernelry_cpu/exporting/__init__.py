"""Programs as one object file, with their weights: for C, and for WebAssembly."""
