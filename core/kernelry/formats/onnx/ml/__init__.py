"""The operators of `ai.onnx.ml`. Importing this package registers them.

They keep their weights in attributes, so most importers here are classes: each is made, and so
checked, once at load. Where the standard leaves room they do as ONNX Runtime does, against which
the converters are written.
"""

from kernelry.formats.onnx.ml import features, linear, support_vectors, trees

__all__ = ["features", "linear", "support_vectors", "trees"]
