"""Tensors, and what they are made of: dtypes, shapes and storage."""
