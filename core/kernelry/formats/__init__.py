"""Model files, read into programs over ops."""
