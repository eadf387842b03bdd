"""A product, a bias and an activation as one kernel."""

from kernelry.ops.convolution import fused_conv2d as conv2d
from kernelry.ops.convolution import fused_depthwise_conv2d as depthwise_conv2d
from kernelry.ops.matmul import fused_matmul as matmul

__all__ = ["conv2d", "depthwise_conv2d", "matmul"]
