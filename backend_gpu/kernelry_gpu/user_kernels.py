"""A user's own OpenCL C, launched from a kernel that they register on `gpu`."""

import numbers
from typing import Any

import numpy as np

import kernelry as kr
from kernelry_gpu.encoder import Encoder
from kernelry_gpu.kernels.mapping import with_padding
from kernelry_gpu.layout import Block
from kernelry_gpu.sources import Source

_INT32 = np.iinfo(np.int32)


class Kernel:
    """The function `name` in the OpenCL C 1.2 text `code`. It is built at its first launch."""

    def __init__(self, code: str, name: str) -> None:
        self._source = Source((name,), (), own_text=code)

    def launch(self, backend: Any, items: int, *arguments: Any) -> None:
        """Queue at least `items` work-items along one axis. The kernel must ignore those beyond.

        An input of the call, or a handle from `backend.allocate`, arrives as a global pointer to
        its elements in row-major order. A Python int arrives as an `int`, a float as a `float`,
        and a NumPy scalar as its own type.
        """
        name = self._source.kernel_name
        encoder = Encoder(backend.runtime, backend.tuning())
        # The driver would take a missing argument from the previous launch.
        expected = backend.runtime.programs.get(self._source).shared_kernel.num_args
        if len(arguments) != expected:
            raise kr.BackendError(
                f"The OpenCL kernel {name} takes {expected} arguments, but got {len(arguments)}."
            )
        if not isinstance(items, numbers.Integral) or items < 0:
            raise kr.BackendError(f"{name}: items is {items!r}. Pass the number of work-items.")
        encoder.launch(self._source, int(items), *(_argument(encoder, name, x) for x in arguments))
        backend.runtime.flush()


def _argument(encoder: Encoder, name: str, given: Any) -> Any:
    if isinstance(given, np.generic) or (isinstance(given, Block) and not given.padding):
        return given
    if isinstance(given, float):
        return np.float32(given)
    if isinstance(given, int) and _INT32.min <= given <= _INT32.max:
        return np.int32(given)
    if hasattr(given, "cached"):
        return with_padding(encoder, encoder.view(given), 0).block
    shown = given if isinstance(given, int) else f"a {type(given).__name__}"
    raise kr.BackendError(
        f"The OpenCL kernel {name} cannot take {shown}. Pass an input itself (not its .data), a "
        "handle from backend.allocate, a 32-bit int, a float or a NumPy scalar."
    )
