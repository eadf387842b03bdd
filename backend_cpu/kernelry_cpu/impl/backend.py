"""The `reference` backend, and how a NumPy function becomes one of its kernels."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from typing_extensions import override

import kernelry as kr

Array: TypeAlias = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])
NUMPY_KERNELS: dict[str, Callable[..., Any]] = {}


class HostBackend(kr.Backend[Array]):
    """A backend whose handles are NumPy arrays."""

    host_memory = True
    thread_safe = True

    @override
    def upload(self, array: Array) -> Array:
        return array

    @override
    def download(self, data: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        return data


class ReferenceBackend(HostBackend):
    forward_to = None


def implements(*names: str, replaceable: bool = False) -> Callable[[Function], Function]:
    """Register a function that takes a kernel's inputs, as arrays, and attributes by name.

    A kernel whose name is newer than the first release must be `replaceable`.
    """

    def register(function: Function) -> Function:
        for name in names:
            NUMPY_KERNELS[name] = function
            kernel = kr.ArrayKernel(function, by_name=True)
            kr.register_kernel(name, "reference", replaceable=replaceable)(kernel)
        return function

    return register


def widened(x: Array) -> Array:
    """float16 as float32, for arithmetic that takes more than one step."""
    return x.astype(np.float32) if x.dtype == np.float16 else x
