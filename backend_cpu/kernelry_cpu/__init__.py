"""The `cpu` and `reference` backends, and the vector code generator."""
