"""Building programs, once for each source."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

import kernelry as kr
from kernelry_cpu.runtime.code_cache import cached_object
from kernelry_gpu.encoder import BuildError
from kernelry_gpu.foreign_caches import KernelMaker
from kernelry_gpu.sources import Source

# Each formula has its own. A plan holds on to those that it uses.
_MAX_PROGRAMS = 1024


@dataclass(frozen=True)
class Program:
    name: str
    new_kernel: Callable[[], Any]
    # For single launches, which set every argument. A plan binds kernel objects of its own.
    shared_kernel: Any
    # The largest work-group that the kernel's use of registers allows.
    work_group: int


class Programs:
    def __init__(self, context: Any, device: Any) -> None:
        self._context, self._device = context, device
        self._programs = OrderedDict[Source, Program]()
        self._failures: dict[Source, str] = {}
        self._make_kernel = KernelMaker()
        # No fast-math options: they assume that there is no NaN and no infinity.
        self._options = ["-cl-std=CL1.2", "-w"]
        if device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")

    def get(self, source: Source) -> Program:
        program = self._programs.get(source)
        if program is None:
            if source in self._failures:
                raise BuildError(self._failures[source])
            program = self._programs[source] = self._program(source)
            if len(self._programs) > _MAX_PROGRAMS:
                self._programs.popitem(last=False)
        self._programs.move_to_end(source)
        return program

    def _program(self, source: Source) -> Program:
        name = source.kernel_name
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", cl.CompilerWarning)
                built = self._build(source.text())
            new_kernel = partial(self._make_kernel, built, name)
            kernel = new_kernel()
            limit = cl.kernel_work_group_info.WORK_GROUP_SIZE
            return Program(
                name, new_kernel, kernel, kernel.get_work_group_info(limit, self._device)
            )
        except cl.Error as error:
            fault = (
                f"The OpenCL driver of {self._device.name.strip()!r} cannot build the {name} kernel"
            )
            if source.own_text is not None:
                raise kr.BackendError(f"{fault}. Check its source and its name. {error}") from None
            message = self._failures[source] = (
                f"{fault}, so what needs it takes another route. Update the driver. {error}"
            )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise BuildError(message)

    def _build(self, text: str) -> Any:
        device = self._device
        if has_src_build_cache(device) or not kr.flags.cache_dir:
            return self._from_source(text)
        fresh = []

        def binary() -> bytes:
            fresh.append(self._from_source(text))
            return bytes(fresh[0].binaries[0])

        driver = (device.platform.version, device.name, device.version, device.driver_version)
        stored = cached_object(repr((driver, self._options, text)), binary)
        if fresh:
            return fresh[0]
        try:
            return cl.Program(self._context, [device], [stored]).build(self._options)
        except cl.Error:  # some drivers refuse their own binaries
            return self._from_source(text)

    def _from_source(self, text: str) -> Any:
        # pyopencl's own cache would ignore `cache_dir`, and wait on stale lock files.
        no_cache: Any = False
        return cl.Program(self._context, text).build(self._options, cache_dir=no_cache)
