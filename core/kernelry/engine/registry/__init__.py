"""What is known by name: ops, backends and their kernels."""
