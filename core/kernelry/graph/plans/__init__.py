"""Graphs made ready to run on a backend, and `jit`, which keeps them."""
