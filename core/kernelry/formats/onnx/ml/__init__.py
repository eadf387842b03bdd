"""The operators of `ai.onnx.ml`. Importing this package registers them."""
