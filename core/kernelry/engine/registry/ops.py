"""Ops: what each kernel name means, on any backend."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from kernelry.engine.data.dims import integer
from kernelry.engine.data.dtypes import as_dtype
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.errors import ArgumentError, KernelNotFoundError, ShapeError, choices, guess
from kernelry.engine.execution.scope import revision
from kernelry.engine.registry.names import NewName, built_in_name
from kernelry.engine.registry.traits import Traits, as_names

Samples = Callable[["np.random.Generator"], Iterable[tuple[Inputs, Attrs]]]
SCALINGS = ("linear", "positive")
_MAX_RANK = 64  # NumPy's


@dataclass(frozen=True)
class Decomposition:
    """`fn(inputs, attrs)` computes an op from other ops.

    It is preferred to forwarding when the calls that it makes to the kernels named in `needs`
    stay on the backend. A `last_resort` is so slow that any backend's kernel is preferred to it.
    A `direct` one is taken only if the backend runs those calls as they are, and not as pieces.
    """

    fn: Callable[[Inputs, Attrs], Any]
    needs: tuple[str, ...] = ()
    last_resort: bool = False
    direct: bool = False


@dataclass(frozen=True, eq=False)
class Op:
    name: str
    inputs: tuple[str, ...]
    attrs: Attrs
    infer: Callable[[Inputs, Attrs], Any]
    grad: Callable[..., Any] | None
    decompositions: tuple[Decomposition, ...]
    samples: Samples | None
    scaling: str | None
    doc: str
    traits: Traits
    # For an op that holds graphs: how the core runs a call that the backend has no kernel for.
    # Such calls are in no cache, which would keep their graphs' weights alive.
    run: Callable[[Inputs, Attrs], Any] | None = None

    def output_specs(self, inputs: Inputs, attrs: Attrs) -> tuple[Spec, ...]:
        """Check a call, given its inputs' specs, and say what it returns."""
        inferred = self.infer(inputs, attrs)
        try:
            pairs = inferred if isinstance(inferred, list) else [inferred]
            specs = [(tuple(map(integer, shape)), dtype) for shape, dtype in pairs]
        except (TypeError, ValueError):
            raise ShapeError(
                f"{self.name}: its shape rule returned {inferred!r}. "
                "Return (shape, dtype), or a list of them."
            ) from None
        outputs = tuple(self._possible(Spec(s, as_dtype(self.name, dtype))) for s, dtype in specs)
        if not self.traits.built_in:
            self.traits.check_call(self.name, inputs, attrs, outputs)
        return outputs

    def _possible(self, spec: Spec) -> Spec:
        nbytes = math.prod(filter(None, spec.shape)) * spec.dtype.itemsize
        if spec.ndim > _MAX_RANK or any(n < 0 for n in spec.shape) or nbytes > sys.maxsize:
            raise ShapeError(
                f"{self.name}: its result would be {spec}. A tensor has at most {_MAX_RANK} axes, "
                f"no negative length and at most {sys.maxsize} bytes."
            )
        return spec

    def bind_inputs(self, given: Inputs, convert: Callable[[Any], Any]) -> dict[str, Any]:
        """`given`, converted, in the declared order and without absent optional inputs."""
        declared = {name.rstrip("?*"): name[-1] for name in self.inputs}
        self._check_names("input", given, declared)
        bound = {}
        for name, mark in declared.items():
            value = given.get(name)
            if mark == "*":
                if not isinstance(value, list | tuple | None):
                    raise ArgumentError(
                        f"{self.name}: input {name!r} is a {type(value).__name__}. "
                        "Pass a list or a tuple of arrays."
                    )
                bound[name] = tuple(map(convert, () if value is None else value))
            elif value is not None:
                bound[name] = convert(value)
            elif mark != "?":
                raise ArgumentError(
                    f"{self.name}: input {name!r} is missing. It takes {', '.join(self.inputs)}."
                )
        return bound

    def bind_attrs(self, given: Attrs) -> dict[str, Any]:
        """Every attribute, with defaults filled in and lists made tuples."""
        self._check_names("attribute", given, self.attrs)
        bound = {name: self._hashable(name, given.get(name, v)) for name, v in self.attrs.items()}
        for name, default in self.attrs.items():
            if isinstance(default, np.dtype):
                bound[name] = as_dtype(self.name, bound[name])
            elif type(default) is float and type(bound[name]) is int:
                bound[name] = float(bound[name])
        return bound

    def _check_names(self, kind: str, given: Mapping[str, Any], valid: Iterable[str]) -> None:
        if not isinstance(given, Mapping):
            raise ArgumentError(
                f"{self.name}: the {kind}s are a {type(given).__name__}. "
                f"Pass a dict with keys from: {', '.join(valid) or 'none'}."
            )
        for name in given:
            if name not in valid:
                raise ArgumentError(f"{self.name}: unknown {kind} {name!r}. {choices(name, valid)}")

    def _hashable(self, name: str, value: Any) -> Any:
        if type(value) in (list, tuple):
            return tuple(self._hashable(name, item) for item in value)
        try:
            hash(value)
        except TypeError:
            raise ArgumentError(
                f"{self.name}: attribute {name} is a {type(value).__name__}, which is not "
                "hashable. Use numbers, strings and tuples; pass arrays as inputs."
            ) from None
        return value.item() if isinstance(value, np.generic) else value


_ops: dict[str, Op] = {}
_is_built_in = True
# Each is told of an op that is about to be declared again, and of its successor.
on_redeclaration: list[Callable[[Op, Op], None]] = []


def close_built_in_ops() -> None:
    """Ops declared from now on are users'."""
    global _is_built_in
    _is_built_in = False


def register_op(
    name: str,
    inputs: Sequence[str],
    attrs: Attrs | None = None,
    *,
    infer: Callable[[Inputs, Attrs], Any],
    grad: Callable[..., Any] | None = None,
    decompositions: Sequence[Decomposition] = (),
    samples: Samples | None = None,
    scaling: str | None = None,
    doc: str = "",
    kind: str | None = None,
    commutative: bool = False,
    weights: Sequence[str] = (),
    layer: bool = False,
    properties: Sequence[str] = (),
) -> None:
    """Declare a kernel name.

    In `inputs`, `"bias?"` is optional and `"rest*"` variadic; `attrs` holds the defaults.
    `infer(inputs, attrs)` checks shapes and dtypes and returns `(shape, dtype)`, or a list of
    them. `samples(rng)` yields `(inputs, attrs)` for the conformance suite. `scaling` promises
    `op(x * s) == op(x) * s` for the first input and any (`"linear"`) or any positive
    (`"positive"`) `s` that varies only along axes whose length the op keeps.

    The rest are traits, on which passes and backends rely. `kind` is `"elementwise"`,
    `"reduction"`, `"movement"` or `"product"`; the two inputs of a `commutative` op can change
    places; `weights` names the inputs that are usually constant; a `layer` gives way to its
    decomposition; `properties` are further laws that it obeys, such as `"idempotent"`.

    Declaring your own op again replaces it.
    """
    earlier = _ops.get(name)
    if earlier and earlier.traits.built_in and not isinstance(earlier.name, NewName):
        raise ArgumentError(
            f"register_op: {name} is already declared. Choose another name, or replace its "
            "kernel with register_kernel(..., override=True)."
        )
    if isinstance(inputs, str):
        raise ArgumentError(f"register_op: inputs of {name} is a string. Write ({inputs!r},).")
    if scaling is not None and scaling not in SCALINGS:
        raise ArgumentError(f"{name}: unknown scaling {scaling!r}. {choices(scaling, SCALINGS)}")
    name = name if _is_built_in else str(name)
    inputs, parts = tuple(inputs), tuple(decompositions)
    weights = as_names(name, "weights", weights)
    properties = as_names(name, "properties", properties)
    traits = Traits(kind, commutative, weights, layer, _is_built_in, properties)
    traits.check_declaration(name, inputs, attrs or {})
    if layer and not parts:
        raise ArgumentError(f"register_op: {name} is declared a layer. Give it a decomposition.")
    op = Op(name, inputs, attrs or {}, infer, grad, parts, samples, scaling, doc, traits)
    if not _is_built_in and (shadowed := built_in_name(name)):
        shadowed.is_shadowed = True
    if name in _ops:
        for listener in on_redeclaration:
            listener(_ops[name], op)
    _ops[name] = op
    if earlier:
        revision.advance()


def run_in_core(name: str, run: Callable[[Inputs, Attrs], Any]) -> None:
    _ops[name] = replace(_ops[name], run=run)


def op_named(name: str) -> Op:
    op = _ops.get(name) if isinstance(name, str) else None
    if op is None:
        likely = guess(name, _ops)
        hint = f"{likely}`kernelry kernels` lists them." if likely else choices(name, list_ops())
        raise KernelNotFoundError(
            f"Unknown kernel {name!r}. {hint} Declare a new name with kr.register_op."
        )
    return op


def list_ops() -> list[str]:
    return sorted(set(map(str, _ops)))
