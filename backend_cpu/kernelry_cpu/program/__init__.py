"""What lowering makes: steps over views of buffers. It is plain data, and knows no graph."""
