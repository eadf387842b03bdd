"""Taking over, and checking, what a backend returns."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from kernelry.engine.data.dtypes import Array
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import BackendError, DTypeError, NumericsError, ShapeError
from kernelry.engine.execution.device import Device
from kernelry.engine.flags import flags


def adopt_results(
    name: str, device: Device, result: Any, specs: tuple[Spec[int], ...]
) -> list[Storage]:
    """Storage for `result`: a sequence with one handle for each spec."""
    # The usual case first: the one-row products of benchmarks/matmul.py come this way.
    if device.host_memory and type(result) is tuple and len(result) == len(specs):
        storages = []
        for i, y in enumerate(result):
            shape, dtype = spec = specs[i]
            fits = type(y) is np.ndarray and y.shape == shape and y.dtype is dtype
            if not (fits and y.flags.c_contiguous):
                break
            y.setflags(False)  # by keyword it takes twice as long
            storages.append(Storage(spec, y.view()))
        else:
            return storages
    who = f"{name} on {device.name!r}"
    if not isinstance(result, tuple | list) or len(result) != len(specs):
        raise BackendError(f"{who} must return a tuple of {len(specs)} handles.")
    if any(handle is None for handle in result):
        raise BackendError(f"{who} returned None. Return the handle of the result.")
    if not device.host_memory and any(isinstance(handle, Tensor) for handle in result):
        raise BackendError(
            f"{who} returned a Tensor. Return a handle, such as call.backend.upload(y.numpy())."
        )
    pairs = list(zip(result, specs, strict=True))
    if device.host_memory:
        return [Storage(spec, _host_array(who, handle, spec)) for handle, spec in pairs]
    storages = [Storage.of_handle(spec, device, handle) for handle, spec in pairs]
    if flags.strict:
        for handle, spec in pairs:
            _check_handle(who, device, handle, spec)
    return storages


def _host_array(who: str, handle: Any, spec: Spec[int]) -> Array:
    # Generated code trusts a tensor's spec, so this holds with or without `strict`.
    array = np.asarray(handle)
    if array.shape != spec.shape and (flags.strict or array.size != spec.size):
        raise ShapeError(f"{who} returned shape {array.shape}; its shape rule says {spec.shape}.")
    if array.dtype != spec.dtype and flags.strict:
        raise DTypeError(f"{who} returned dtype {array.dtype}; its shape rule says {spec.dtype}.")
    array = np.asarray(array, spec.dtype, order="C")
    array.setflags(write=False)
    return array.reshape(spec.shape)


def _check_handle(who: str, device: Device, handle: Any, spec: Spec[int]) -> None:
    # A handle may have any layout, so one that shows another shape is judged by its download.
    if getattr(handle, "shape", spec.shape) != spec.shape:
        try:
            device.download(handle, spec)
        except ValueError as error:
            raise ShapeError(
                f"{who} returned shape {handle.shape}; its shape rule says {spec.shape}."
            ) from error


def check_numerics(
    call: str, device: Device, inputs: Iterable[Storage], outputs: Iterable[Storage]
) -> None:
    if any(map(_has_nan, outputs)) and not any(map(_has_nan, inputs)):
        raise NumericsError(
            f"{call} on {device.name!r} made a NaN from inputs that hold none. "
            "Look for infinities or values outside the op's domain in its inputs."
        )


def _has_nan(storage: Storage) -> bool:
    return storage.spec.dtype.kind in "fc" and bool(np.isnan(storage.peek()).any())
