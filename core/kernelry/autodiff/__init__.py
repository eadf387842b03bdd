"""Differentiation, in reverse and forward mode, over the ops' gradient rules."""

from kernelry.autodiff import loops as _loops  # noqa: F401 - gives tapes their rules
from kernelry.autodiff.custom import custom_grad, stop_gradient
from kernelry.autodiff.products import jvp, vjp
from kernelry.autodiff.transforms import grad, value_and_grad

__all__ = ["custom_grad", "grad", "jvp", "stop_gradient", "value_and_grad", "vjp"]
