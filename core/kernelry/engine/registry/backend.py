"""The classes that a device implements."""

from collections.abc import Callable, Mapping, Sequence
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from kernelry.engine.data.dims import Numbers
from kernelry.engine.data.dtypes import Array, DType

if TYPE_CHECKING:
    from kernelry.engine.registry.kernels import Call
    from kernelry.exporting.request import ExportRequest
    from kernelry.graph.ir import Graph, Node

# What a backend calls an array of its own: `kr.Backend[Block]`, or any type for `kr.Backend`.
Handle = TypeVar("Handle", default=Any)


class CompiledGraph(Generic[Handle]):
    """What `Backend.compile` makes of a graph. Only `__call__` is required."""

    #: With `host_memory`: nothing else refers to the results, so `Model.run` need not copy them.
    gives_new_arrays: bool = False

    def __call__(self, *handles: Handle) -> tuple[Handle, ...]:
        """The handles of the graph's outputs, from those of its inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define __call__(*handles).")

    def timed(self, *handles: Handle) -> tuple[tuple[Handle, ...], list[tuple[str, float]]]:
        """Called under `kr.profile`: the results, and a kernel's name and seconds for each step.

        With no steps, the whole call is timed as one.
        """
        return self(*handles), []


if TYPE_CHECKING:

    class _OfHandles(Generic[Handle]): ...

else:
    # Not `Generic` itself, which a subclass could then not name before `Backend`.
    class _OfHandles:
        __class_getitem__ = classmethod(GenericAlias)


class Backend(_OfHandles[Handle]):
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
    #: If False, `check` and `compare` neither give it NaN or infinities nor expect any.
    has_nan: bool = True
    #: If False, float16 is only a way to store numbers, and loaded models compute in float32.
    computes_float16: bool = True
    #: Functions from a graph to a graph, or passes' names, that each of its plans goes through.
    passes: Sequence["str | Callable[[Graph], Graph]"] = ()
    #: If True, `compile` sees a `kr.graph.Dim` for each free length, and is called once for all.
    free_lengths: bool = False
    #: With `free_lengths`: a model's first shapes get numbers all the same, as most see no others.
    fixes_first_lengths: bool = False

    def upload(self, array: Array) -> Handle:
        """Turn a read-only C-contiguous array into a handle of your own."""
        raise NotImplementedError(f"{type(self).__name__} must define upload(array).")

    def download(self, data: Handle, shape: Numbers, dtype: DType) -> Array:
        """Turn a handle into a NumPy array, waiting for any work that writes to it."""
        raise NotImplementedError(
            f"{type(self).__name__} must define download(data, shape, dtype)."
        )

    def free(self, data: Handle) -> None:
        """Release a handle. Called once, when no tensor uses it any more."""

    def synchronize(self) -> None:
        """Wait until all queued work is done."""

    def list_devices(self) -> Sequence[str]:
        """The names of all the backend's devices, by index. Empty means one unnamed device.

        Device N is another instance, for which the factory is called with `index=N`.
        """
        return ()

    def can_compile(self, node: "Node") -> bool:
        """Whether `compile` takes this graph node."""
        return False

    def link_kernel(self, kernel: "Callable[[Call], Any]", call: "Call") -> Any:
        """What compiled code needs to call a user's kernel itself, or None to leave that to Python.

        `call` has no data. `compile` gets the answer as the `link` of a node.
        """
        return None

    def compile(
        self, graph: "Graph"
    ) -> CompiledGraph[Handle] | Callable[..., tuple[Handle, ...]] | None:
        """Turn a graph into a function from its inputs' handles to its outputs' handles.

        None declines the graph, whose nodes then run as if `can_compile` had refused them.
        """
        raise NotImplementedError(
            f"{type(self).__name__} accepts nodes in can_compile, so it must define compile(graph)."
        )

    def export(self, request: "ExportRequest") -> Mapping[str, bytes]:
        """The files, by name, that `kr.export` writes when its target is this backend."""
        raise NotImplementedError(f"{type(self).__name__} must define export(request).")
