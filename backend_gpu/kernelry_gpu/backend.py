"""The backend's class, and the registration of its kernels."""

from collections.abc import Hashable
from typing import Any

import numpy as np
from typing_extensions import override

import kernelry as kr
from kernelry.graph import Graph, Node
from kernelry_gpu.encoder import BuildError, Encoder
from kernelry_gpu.kernels import KERNELS, Task, encode
from kernelry_gpu.kernels.mapping import as_usual, copy_into
from kernelry_gpu.layout import Array, Block, DType, Shape, padding_for
from kernelry_gpu.limits import Tuning
from kernelry_gpu.plan import RecordedGraph
from kernelry_gpu.scratch import Scratch


class GpuBackend(kr.Backend[Block]):
    """Runs on an OpenCL device. Of those that work and that `gpu_device` names, 0 is the best."""

    forward_to = "cpu"
    computes_float16 = False
    free_lengths = fixes_first_lengths = True

    @override
    def __init_subclass__(cls) -> None:
        # A user's subclass may have been written for numbers, and must ask for Dims itself.
        cls.free_lengths = vars(cls).get("free_lengths", False)

    def __init__(self, index: int = 0) -> None:
        try:
            from kernelry_gpu import runtime
        except ImportError as error:
            raise kr.BackendError(
                f"pyopencl does not load ({error}). Run pip install pyopencl, and install an "
                "OpenCL driver (on Debian and Ubuntu, pocl-opencl-icd runs on any CPU)."
            ) from error
        self.runtime = runtime.start(kr.flags.gpu_device, index)
        self._scratch = Scratch(self.runtime)
        # The signatures of tasks whose programs the driver has refused.
        self._broken: set[Hashable] = set()

    @override
    def list_devices(self) -> list[str]:
        from kernelry_gpu import runtime

        return [each.limits.name for each in runtime.working(kr.flags.gpu_device)]

    @property
    @override
    def small_call_limit(self) -> int:  # type: ignore[override]
        return kr.flags.gpu_cpu_forward_threshold if kr.flags.gpu_cpu_forward else 0

    @property
    @override
    def has_float64(self) -> bool:  # type: ignore[override]
        return self.runtime.limits.has_float64 and kr.flags.gpu_float64

    @override
    def upload(self, array: Array) -> Block:
        return self.runtime.upload(array, padding_for(array.shape, array.dtype, self.tuning()))

    def allocate(self, shape: Shape, dtype: Any) -> Block:
        """A handle for a `kernelry_gpu.Kernel` to fill, in row-major order with no padding."""
        self.runtime.require_usable()
        return self.runtime.allocate(tuple(shape), np.dtype(dtype), 0)

    @override
    def download(self, data: Block, shape: Shape, dtype: DType) -> Array:
        self.runtime.require_usable()
        return self.runtime.download(data, shape, dtype)

    @override
    def synchronize(self) -> None:
        self.runtime.require_usable()
        self.runtime.finish()

    @override
    def can_compile(self, node: Node) -> bool:
        kernel = KERNELS.get(str(node.op)) if node.traits.built_in else None
        return kernel is not None and kernel.compiles(node, self)

    @override
    def compile(self, graph: Graph) -> RecordedGraph:
        encoder = Encoder(self.runtime, self.tuning())
        return RecordedGraph(graph, encoder, self._scratch, self._broken)

    def tuning(self) -> Tuning:
        """The kernels' settings for this device under the current flags."""
        self.runtime.require_usable()
        return Tuning.current(self.runtime.limits)


def _run(call: kr.Call) -> Block:
    backend, task = call.backend, Task.of_call(call)
    encoder = Encoder(backend.runtime, backend.tuning())
    try:
        y = encode(encoder, task)
        # A result owns its memory.
        if KERNELS[task.name].views:
            y = copy_into(encoder, encoder.empty(y.shape, y.dtype), y)
        result = as_usual(encoder, y)
    except BuildError as error:
        backend._broken.add(task.signature)
        raise kr.Declined(str(error)) from None
    backend.runtime.flush()
    return result.block


def _supports(call: kr.Call) -> bool:
    return KERNELS[str(call.name)].supports(Task.of_call(call), call.backend)


for _name, _kernel in KERNELS.items():
    kr.register_kernel(
        _name, "gpu", _kernel.dtypes, supports=_supports, replaceable=_kernel.replaceable
    )(_run)
