"""The class that a device implements."""

from collections.abc import Callable
from typing import Any

from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Shape


class Backend:
    """A place where data lives and kernels run. Only `upload` and `download` are required."""

    #: The backend that gets the calls which this one cannot run, or None.
    forward_to: str | None = "cpu"
    #: If False, the engine lets one thread at a time into this backend and its kernels.
    thread_safe: bool = False
    #: If True, a handle is a read-only C-contiguous NumPy array, and nothing is ever uploaded.
    host_memory: bool = False
    #: Calls whose arrays are on the host and have fewer elements than this go to `forward_to`.
    small_call_limit: int = 0
    #: If False, calls with a float64 array are forwarded, and the first one warns.
    has_float64: bool = True

    def upload(self, array: Array) -> Any:
        """Turn a read-only C-contiguous array into a handle of your own."""
        raise NotImplementedError(f"{type(self).__name__} must define upload(array).")

    def download(self, data: Any, shape: Shape, dtype: DType) -> Array:
        """Turn a handle into a NumPy array, waiting for any work that writes to it."""
        raise NotImplementedError(
            f"{type(self).__name__} must define download(data, shape, dtype)."
        )

    def free(self, data: Any) -> None:
        """Release a handle. Called once, when no tensor uses it any more."""

    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def can_compile(self, node: Any) -> bool:
        """Whether `compile` takes this graph node."""
        return False

    def compile(self, graph: Any) -> Callable[..., tuple[Any, ...]]:
        """Turn a graph into a function from its inputs' handles to its outputs' handles."""
        raise NotImplementedError(
            f"{type(self).__name__} accepts nodes in can_compile, so it must define compile(graph)."
        )
