"""The layers of neural networks."""

from kernelry.ops.activations import elu, leaky_relu, prelu, relu, relu6, sigmoid, silu, softplus
from kernelry.ops.convolution import conv2d, depthwise_conv2d
from kernelry.ops.dynamic_indexing import one_hot
from kernelry.ops.layers.attention import attention
from kernelry.ops.layers.gelu import gelu
from kernelry.ops.layers.norms import layer_norm, rms_norm
from kernelry.ops.normalization import batch_norm, log_softmax, softmax
from kernelry.ops.pooling import avg_pool, max_pool

__all__ = [
    "attention",
    "avg_pool",
    "batch_norm",
    "conv2d",
    "depthwise_conv2d",
    "elu",
    "gelu",
    "layer_norm",
    "leaky_relu",
    "log_softmax",
    "max_pool",
    "one_hot",
    "prelu",
    "relu",
    "relu6",
    "rms_norm",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
]
