"""One OpenCL device at work: its queue, its buffers and its transfers."""

import atexit
import os
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

import kernelry as kr
from kernelry_gpu import devices, foreign_caches
from kernelry_gpu.layout import (
    FLOAT32,
    UINT8,
    Array,
    Block,
    DType,
    Shape,
    ceil_div,
    pack,
    power_of_two,
    stored_size,
    unpack,
)
from kernelry_gpu.limits import MAX_ELEMENTS
from kernelry_gpu.pool import Pool
from kernelry_gpu.programs import Programs
from kernelry_gpu.sources import Source, source

Result = TypeVar("Result")
# How far the host may run ahead of the device, which bounds what the queue holds on to.
_MAX_QUEUED_COMMANDS = 2048
_MAX_QUEUED_BYTES = 1 << 28
# In multiply-adds, on a CPU and on a GPU: a fraction of a second. Queued work cannot be cancelled,
# so this is also what Ctrl-C waits for.
_MAX_QUEUED_WORK = {True: 1 << 33, False: 1 << 38}
# In multiply-adds for each compute unit: some milliseconds on a GPU, and 0.1 s in float64 or on a
# phone. The watchdog of a display's driver ends a launch after 2 s.
_MAX_LAUNCH_WORK = {True: 1 << 32, False: 1 << 29}
_OUT_OF_MEMORY = (
    cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE,
    cl.status_code.OUT_OF_RESOURCES,
    cl.status_code.OUT_OF_HOST_MEMORY,
)


class _Buffer(cl.Buffer):
    """One that can be referred to weakly."""


def working(wanted: str) -> Iterator["Runtime"]:
    """The devices that can build and run a kernel, best first. It is an error if none can."""
    with foreign_caches.writable_pocl_cache():
        found = devices.candidates(wanted)
    failures = []
    for device in found:
        try:
            runtime = Runtime(device)
            runtime.probe()
        except (cl.Error, kr.BackendError) as error:
            failures.append(f"{device.name.strip()}: {' '.join(str(error).split())[:400]}")
        else:
            yield runtime
    if len(failures) == len(found):
        raise kr.BackendError(
            f"no OpenCL device can run a kernel ({'; '.join(failures)}). {devices.INSTALL}"
        )


def start(wanted: str, index: int) -> "Runtime":
    names = []
    for i, runtime in enumerate(working(wanted)):
        if i == index:
            runtime.guard_process()
            return runtime
        names.append(f"{i} for {runtime.limits.name!r}")
    raise kr.BackendError(f"there is no device {index}. Valid choices: {', '.join(names)}.")


def _set_arguments(kernel: Any, arguments: tuple[tuple[int, Any], ...]) -> None:
    # A private method, where it exists: set_arg finds a value's kind by trial and error, in 14 µs
    # against 0.1. The eager calls of benchmarks/gpu.py set every argument at each launch.
    set_value = getattr(kernel, "_set_arg_buf", kernel.set_arg)
    for index, argument in arguments:
        kind = type(argument)
        if kind is Block:
            kernel.set_arg(index, argument.buffer)
        elif kind is tuple:
            set_value(index, struct.pack(f"={len(argument)}i", *argument))
        elif kind is int or kind is bool:
            set_value(index, struct.pack("=i", argument))
        else:
            set_value(index, argument)


class Runtime:
    """Not thread-safe: the engine lets one thread at a time into the backend."""

    def __init__(self, device: Any) -> None:
        self.limits = devices.limits_of(device)
        self.context = cl.Context([device])
        self.queue = cl.CommandQueue(self.context, device)
        self.programs = Programs(self.context, device)
        self.pool = Pool(self.new_buffer, self.limits.largest_buffer, self.limits.memory)
        # An upload's event keeps its host array alive, and would wait if it were dropped.
        self._queued: deque[tuple[Any, float]] = deque()
        # The parts of those limits that the queued commands take up.
        self._load = 0.0
        self._zeros: Block | None = None
        # What timing has found best on this device.
        self.winners: dict[str, int] = {}

    def probe(self) -> None:
        block = self.upload(np.array([1, 2, 3], FLOAT32), 0)
        # As a user's, whose failure is an error and no warning.
        text = source("probe", dtype=FLOAT32).text()
        kernel = self.programs.get(Source(("probe",), (), text)).shared_kernel
        self.bind(kernel, enumerate([block]))
        self.enqueue(kernel, 3, 1)
        if self.download(block, (3,), FLOAT32).tolist() != [1, 3, 5]:
            raise kr.BackendError("it computed a wrong result.")

    def guard_process(self) -> None:
        process = os.getpid()

        def drain() -> None:
            # A driver that is still compiling or running can crash the exiting process.
            if os.getpid() == process:
                self.queue.finish()

        def abandon() -> None:
            # Releasing OpenCL objects in a forked child can wait forever, so never let it.
            # Even a global is dropped at exit, but no collector follows a cycle through an array.
            forever = np.empty(2, object)
            forever[0], forever[1] = forever, self

        atexit.register(drain)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=abandon)

    def require_usable(self) -> None:
        devices.require_own_process()
        if not devices.is_named(self.limits.name, kr.flags.gpu_device):
            raise kr.BackendError(
                f"gpu_device is {kr.flags.gpu_device!r}, but 'gpu' has already started on "
                f"{self.limits.name!r}. Set the flag before the backend's first use."
            )

    def block(self, shape: Shape, dtype: DType, padding: int) -> Block:
        """A block that has no buffer yet, but is known to fit one."""
        block = Block(shape, dtype, padding)
        limit = min(self.limits.largest_buffer, MAX_ELEMENTS * dtype.itemsize)
        if block.stored_bytes > limit:
            raise kr.BackendError(
                f"A {dtype} tensor of shape {shape} needs {block.stored_bytes} bytes, but a buffer "
                f"on {self.limits.name!r} holds at most {limit}. Split it, or use 'cpu'."
            )
        return block

    def allocate(self, shape: Shape, dtype: DType, padding: int) -> Block:
        block = self.block(shape, dtype, padding)
        block.borrow(self.pool)
        return block

    def new_buffer(self, nbytes: int) -> Any:
        return self._attempt(_Buffer, self.context, cl.mem_flags.READ_WRITE, nbytes)

    def zeros(self, nbytes: int) -> Block:
        """At least so many, for kernels to read."""
        if self._zeros is None or self._zeros.nbytes < nbytes:
            self._zeros = self.upload(np.zeros(power_of_two(nbytes), UINT8), 0)
        return self._zeros

    def upload(self, array: Array, padding: int) -> Block:
        return self.write(self.allocate(array.shape, array.dtype, padding), array)

    def write(self, block: Block, array: Array) -> Block:
        if block.stored_bytes:
            stored = pack(array, block.padding).reshape(-1)
            copy: Any = cl.enqueue_copy
            event = self._attempt(copy, self.queue, block.buffer, stored, is_blocking=False)
            self._track(event, block.stored_bytes / _MAX_QUEUED_BYTES)
        return block

    def download(self, block: Block, shape: Shape, dtype: DType) -> Array:
        stored = np.empty(stored_size(shape, block.padding), dtype)
        if stored.size:
            self._attempt(cl.enqueue_copy, self.queue, stored, block.buffer)
            self._forget_queued()
        return unpack(stored, shape, block.padding)

    def bind(self, kernel: Any, arguments: Iterable[tuple[int, Any]]) -> None:
        """Set arguments by position: blocks, ints, tuples of ints (as vectors), NumPy scalars."""
        self._attempt(_set_arguments, kernel, tuple(arguments))

    def enqueue(self, kernel: Any, items: int, group: int, work: int = 0) -> None:
        """Much `work` is cut into several launches, by their offsets."""
        limits, enqueue = self.limits, cl.enqueue_nd_range_kernel
        cuts = 1 + work // (_MAX_LAUNCH_WORK[limits.is_cpu] * limits.compute_units)
        share = max(ceil_div(items // group, cuts), limits.compute_units) * group
        for first in range(0, items, share):
            size, offset = (min(share, items - first),), (first,) if first else None
            event = self._attempt(enqueue, self.queue, kernel, size, (group,), offset)
            self._track(event, work / cuts / _MAX_QUEUED_WORK[limits.is_cpu])
            if cuts > 1:
                self.flush()  # a driver may time all that it was handed at once

    def flush(self) -> None:
        """Some drivers start nothing until told to."""
        self._attempt(self.queue.flush)

    def finish(self) -> None:
        self._attempt(self.queue.finish)
        self._forget_queued()

    def _track(self, event: Any, load: float) -> None:
        load += 1 / _MAX_QUEUED_COMMANDS
        self._queued.append((event, load))
        self._load += load
        # The newest command stays queued, so that the device is never left idle.
        while len(self._queued) > 1 and self._load - load > 1:
            self._attempt(self._queued[0][0].wait)
            self._load -= self._queued.popleft()[1]

    def _forget_queued(self) -> None:
        self._queued.clear()
        self._load = 0.0

    def _attempt(self, function: Callable[..., Result], *args: Any, **options: Any) -> Result:
        try:
            try:
                return function(*args, **options)
            except cl.Error as error:
                if error.code not in _OUT_OF_MEMORY:
                    raise
            # Drivers allocate at a buffer's first use, so any command can run out of memory.
            self.queue.finish()
            self.pool.clear()
            return function(*args, **options)
        except cl.Error as error:
            full = error.code in _OUT_OF_MEMORY
            fix = " Its memory may be full: release tensors, or use smaller ones." if full else ""
            raise kr.BackendError(f"OpenCL failed on {self.limits.name!r}: {error}.{fix}") from None
