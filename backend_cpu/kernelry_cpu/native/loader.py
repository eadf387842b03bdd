"""Compiling generated code for this machine, and loading it into this process."""

import ctypes
import os
import sys
import warnings
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from weakref import WeakValueDictionary

from kernelry_cpu.runtime.code_cache import cached_object
from kernelry_cpu.simd.abi import Kernel
from kernelry_cpu.simd.compiler import Machine, compile_object, llvm, llvm_lock
from kernelry_cpu.simd.function import ENTRY
from kernelry_cpu.simd.runner import SerialRunner, ThreadedRunner
from kernelry_cpu.simd.targets import ALL_TARGETS, Target

_PREFIXES = {"x86_64": ("x86_64",), "aarch64": ("aarch64", "arm64")}
# Set for good once the system has refused to make memory executable.
_refused = False


class NotExecutableError(Exception):
    """The system lets no new code run in this process."""


def check_memory() -> None:
    """Asked before each load: LLVM crashes if refused, and a process may lock down at any time."""
    global _refused
    if _refused:
        raise NotExecutableError
    try:
        llvm().check_jit_execution()
    except OSError as error:
        with llvm_lock:
            first, _refused = not _refused, True
        if first:
            message = (
                "cpu computes in NumPy, which is slower, because this process may not make memory "
                f"executable ({os.strerror(error.errno or 0)}). For generated kernels, lift that "
                "rule: it may be systemd's MemoryDenyWriteExecute, or SELinux's execmem. "
                "This is said only once."
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        raise NotExecutableError from error


@cache
def _was_allowed_at_first() -> bool:
    with suppress(NotExecutableError):
        check_memory()
    return not _refused


def is_available() -> bool:
    """Whether generated code can run here, as far as is known."""
    return not _refused and host_target() is not None and _was_allowed_at_first()


def _arm_has_dot_product() -> bool:
    """Asked of the system, since LLVM's list of features leaves it out."""
    if sys.platform == "linux":
        hardware_capabilities, dot_product = 16, 1 << 20  # AT_HWCAP, HWCAP_ASIMDDP
        return bool(ctypes.CDLL(None).getauxval(hardware_capabilities) & dot_product)
    if sys.platform == "win32":
        dot_product = 43  # PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE
        return bool(ctypes.windll.kernel32.IsProcessorFeaturePresent(dot_product))
    return sys.platform == "darwin"  # every Mac with an Arm processor has it


@cache
def _host() -> Machine:
    """Lists the missing features too, since a virtual machine may hide some of its processor's."""
    with llvm_lock:
        triple, name = llvm().get_process_triple(), llvm().get_host_cpu_name()
        try:
            listed = dict(llvm().get_host_cpu_features())
        except RuntimeError:
            listed = {}
    if triple.startswith(("aarch64", "arm64")):
        listed["neon"] = True  # part of the architecture, so not always listed
        listed["dotprod"] = listed.get("dotprod") or _arm_has_dot_product()
    features = tuple(feature if on else f"-{feature}" for feature, on in listed.items())
    return Machine(triple, features, name, jit=True)


@cache
def runs_here(target: Target) -> bool:
    return _host().triple.startswith(_PREFIXES[target.architecture]) and all(
        feature in _host().features for feature in target.features
    )


@cache
def host_target() -> Target | None:
    """The best instruction set that this machine has, if it has any."""
    return next(filter(runs_here, ALL_TARGETS.values()), None)


@cache
def target_named(name: str) -> Target:
    """The value of the flag `cpu_target`, on a machine that has some target."""
    host = host_target()
    assert host is not None
    target = ALL_TARGETS.get(name, host)
    if runs_here(target):
        return target
    return replace(target, full_floats=target.full_floats and host.full_floats, dot="portable")


def _machine_for(target: Target) -> Machine:
    """A target that this machine lacks keeps its tiles, and LLVM splits or joins its vectors."""
    if target is host_target() or not runs_here(target):
        return _host()
    return Machine(_host().triple, target.features, jit=True)


class Code:
    """A loaded function. Its address is valid for as long as this object lives."""

    def __init__(self, generated: Kernel | SerialRunner | ThreadedRunner) -> None:
        machine = _machine_for(generated.target)
        code = cached_object(
            repr((generated, machine)), lambda: compile_object(generated.source(), machine)
        )
        check_memory()
        with llvm_lock:
            # The engine takes over its machine, so that cannot be shared.
            empty = llvm().parse_assembly("")
            self._engine = llvm().create_mcjit_compiler(empty, machine.create())
            # It would compile that module, which doubles the time of a load.
            self._engine.remove_module(empty)
            empty.close()
            self._engine.add_object_file(llvm().ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self.address: int = self._engine.get_function_address(ENTRY)


# Plans keep code alive that the cache has dropped.
_loaded = WeakValueDictionary[Kernel | SerialRunner | ThreadedRunner, Code]()


@lru_cache(maxsize=512)
def load(generated: Kernel | SerialRunner | ThreadedRunner) -> Code:
    code = _loaded[generated] = _loaded.get(generated) or Code(generated)
    return code


def is_loaded(kernel: Kernel) -> bool:
    return kernel in _loaded
