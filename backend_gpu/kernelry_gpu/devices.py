"""Finding the OpenCL devices, best first, and reading their limits."""

import os
from typing import Any

import pyopencl as cl

import kernelry as kr
from kernelry_gpu.limits import Limits

INSTALL = (
    "Install your GPU vendor's OpenCL driver, or PoCL to run on the CPU "
    "(Debian and Ubuntu: apt install pocl-opencl-icd; conda: pocl)."
)
# Merely listing the devices starts driver threads, which a forked child lacks.
_driver_process: int | None = None


def require_own_process() -> None:
    if _driver_process not in (None, os.getpid()):
        raise kr.BackendError(
            "OpenCL was started before this process was forked, and its drivers do not survive a "
            "fork. Use multiprocessing's 'spawn' method, or first use 'gpu' after the fork."
        )


def candidates(wanted: str) -> list[Any]:
    """The devices whose name contains `wanted`, in the order in which to try them."""
    found = _all_devices()
    if not found:
        raise kr.BackendError(f"no OpenCL device was found. {INSTALL}")
    matching = [device for device in found if is_named(device.name, wanted)]
    if not matching:
        names = ", ".join(repr(device.name.strip()) for device in found)
        raise kr.BackendError(
            f"gpu_device is {wanted!r}, which is in no device's name. Valid choices: {names}."
        )
    return sorted(matching, key=_merit, reverse=True)


def is_named(name: str, wanted: str) -> bool:
    return wanted.lower() in name.lower()


def limits_of(device: Any) -> Limits:
    extensions = device.extensions.split()
    return Limits(
        name=device.name.strip(),
        is_cpu=_is(device, "CPU") and not _is(device, "GPU"),
        compute_units=device.max_compute_units,
        work_group=min(device.max_work_group_size, device.max_work_item_sizes[0]),
        local_memory=device.local_mem_size,
        largest_buffer=device.max_mem_alloc_size,
        memory=device.global_mem_size,
        float_lanes=device.preferred_vector_width_float,
        has_float64="cl_khr_fp64" in extensions,
        has_int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        has_denormals=bool(device.single_fp_config & cl.device_fp_config.DENORM),
        driver=f"{device.platform.version}, {device.driver_version}",
    )


def _all_devices() -> list[Any]:
    global _driver_process
    require_own_process()
    _driver_process = os.getpid()
    try:
        platforms = cl.get_platforms()
    except cl.Error:  # how the loader reports that it has no driver
        return []
    found: list[Any] = []
    for platform in platforms:
        try:
            found += platform.get_devices()
        except cl.Error:  # a driver whose hardware is absent
            continue
    return found


def _is(device: Any, kind: str) -> bool:
    return bool(device.type & getattr(cl.device_type, kind))


def _merit(device: Any) -> tuple[int, ...]:
    # A simulator claims to be every kind of device.
    real = not (_is(device, "CPU") and _is(device, "GPU"))
    try:
        discrete = not device.host_unified_memory
    except cl.Error:  # deprecated since OpenCL 2.0
        discrete = False
    speed = device.max_compute_units * device.max_clock_frequency
    return real, _is(device, "GPU"), not _is(device, "CPU"), discrete, speed
