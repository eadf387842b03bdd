"""Checking and converting what a caller passes to a model."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor, borrow
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import DTypeError, ModelError, ShapeError
from kernelry.formats.containers import NOTHING, TensorSequence
from kernelry.formats.program import Program, TensorInfo
from kernelry.ops.creation import astype


class InputShapeError(ModelError, ShapeError):
    """An input of the wrong rank or size."""


class InputDTypeError(ModelError, DTypeError):
    """An input that cannot be converted to the model's dtype."""


class Signature:
    """The inputs that a program takes. Those that are `state` need not be given."""

    def __init__(self, program: Program, state: Collection[str] = ()) -> None:
        self.required = tuple(info.name for info in program.inputs if info.name not in state)
        self.infos = {info.name: info for info in (*program.inputs, *program.optional_inputs)}
        self._optional = sum(info.name not in state for info in program.optional_inputs)
        self._aliases = program.input_aliases
        self.has_containers = any(info.kind != "tensor" for info in self.infos.values())
        self._left_out = {x: None for x in self.required if "optional" in self.infos[x].kind}

    @override
    def __str__(self) -> str:
        listed = ", ".join(str(self.infos[name]) for name in self.required) or "no inputs"
        optional = self._optional
        return (
            f"The model takes {listed}" + f", and {optional} with defaults" * bool(optional) + "."
        )

    def bind(self, feeds: Mapping[str, Any], *, copy: bool) -> tuple[tuple[str, ...], list[Any]]:
        """The names given, in the model's order, and their values, whose shapes are unchecked."""
        if not isinstance(feeds, dict | Mapping):
            raise ModelError(f"Got a {type(feeds).__name__}, not a dict of inputs by name. {self}")
        names = tuple(feeds)
        if names != self.required:
            feeds = self._left_out | self._by_own_names(feeds)
            wrong = [f"There is no input {n!r}." for n in feeds if n not in self.infos]
            wrong += [f"The input {n!r} is missing." for n in self.required if n not in feeds]
            if wrong:
                raise ModelError(f"{' '.join(wrong)} {self}")
            names = tuple(name for name in self.infos if name in feeds)
        convert = self._convert_any if self.has_containers else self._convert
        return names, [convert(self.infos[name], feeds[name], copy) for name in names]

    def _by_own_names(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {}
        for given, value in feeds.items():
            if (name := self._aliases.get(given, given)) in renamed:
                raise ModelError(f"The input {name!r} is given twice, once as {given!r}. {self}")
            renamed[name] = value
        return renamed

    def check_shapes(self, names: tuple[str, ...], tensors: list[Tensor]) -> None:
        for name, tensor in zip(names, tensors, strict=True):
            # The random keys have no entry, nor have a sequence's tensors, whose shapes may differ.
            have, need = tensor.shape, self.infos[name].shape if name in self.infos else None
            if need is not None and not _fits(have, need):
                hint = " Add a batch axis." if _fits((1, *have), need) else ""
                raise InputShapeError(
                    f"The input {name!r} has shape {have}, but must be {self.infos[name]}."
                    f"{hint}{f' {self}' * (len(self.required) > 1)}"
                )

    def _convert_any(self, info: TensorInfo, given: Any, copy: bool) -> Any:
        if given is None and "optional" in info.kind:
            return NOTHING
        if "sequence" not in info.kind:
            return self._convert(info, given, copy)
        if not isinstance(given, list | tuple):
            raise ModelError(
                f"The input {info} is given a {type(given).__name__}. Pass a list of arrays."
            )
        return TensorSequence(tuple(self._convert(info, x, copy) for x in given))

    def _convert(self, info: TensorInfo, given: Any, copy: bool) -> Tensor:
        if type(given) is np.ndarray and given.dtype is info.dtype:
            return borrow("run", given.copy() if copy else given)
        if info.dtype is None:
            return as_tensor(f"input {info.name!r}", given)
        if isinstance(given, Tensor) and _always_converts(given.dtype, info.dtype):
            return astype(given, info.dtype)
        try:
            array = given.numpy() if isinstance(given, Tensor) else np.asarray(given)
        except ValueError as error:
            raise InputShapeError(f"The input {info} is not a rectangular array: {error}") from None
        if not _converts(array, info.dtype):
            raise InputDTypeError(
                f"The input {info.name!r} has {array.dtype} values that {info.dtype} cannot hold. "
                f"{self}"
            )
        with np.errstate(over="ignore"):
            return borrow("run", np.array(array, info.dtype, order="C", copy=copy or None))


def _fits(have: tuple[int, ...], need: tuple[int | None, ...]) -> bool:
    return len(have) == len(need) and all(n in (None, h) for h, n in zip(have, need, strict=True))


def _always_converts(source: DType, target: DType) -> bool:
    return np.can_cast(source, target, "same_kind" if target in dtypes.INEXACT else "safe")


def _converts(array: Array, target: DType) -> bool:
    """Floats may lose precision; integers must keep their values."""
    if array.dtype.kind not in "biufc":
        return False
    if _always_converts(array.dtype, target) or (array.size == 0 and array.dtype.kind != "c"):
        return True
    return array.dtype.kind in "iu" and np.array_equal(array, array.astype(target))
