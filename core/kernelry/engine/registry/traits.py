"""What passes and backends may assume of an op, whoever declared it.

A declaration is checked three times: as it is made, against the shapes of each call, and against
the results of the op's samples by `kr.testing.check_backend`.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

from kernelry.engine.data.dims import Length
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec, each_input
from kernelry.engine.errors import ArgumentError, choices

KINDS = (
    "elementwise",  # each element comes from those at its place in the inputs, which broadcast
    "reduction",  # of one input, over the attribute `axes`, which stay as 1 under `keep_dims`
    "movement",  # each element is a copy of one in the inputs, or of an attribute
    "product",  # a matmul or a convolution
)
PROPERTIES = (
    "jumps",  # a small change in an input can make a float result jump
    "quantizes",  # a result of levels comes from rounding floats, and so may be off by one
    "picks",  # each element is one of the inputs', as for any movement
    "nonnegative",  # no real result is below 0
    "idempotent",  # op(op(x)) == op(x)
    "shifts",  # op(x + c) == op(x) + c, for any c that `scaling` would allow
    "jointly_linear",  # op(a * s, b * s) == op(a, b) * s
    "jointly_positive",  # the same, for positive s
    "stepwise",  # a reduction that can take its axes one by one in any order, and skip those of 1
    "rowwise",  # works on each row of the last axis alone, and on a row's elements alike
    "any_layout",  # follows a transpose of its first input, as do `axis` and each tuple attribute
)
_KIND_NEEDED = {
    "jointly_linear": "elementwise",
    "jointly_positive": "elementwise",
    "stepwise": "reduction",
}


@dataclass(frozen=True, slots=True)
class Traits:
    #: One of `KINDS`, or None.
    kind: str | None = None
    #: Whether its two inputs can change places.
    commutative: bool = False
    #: The inputs that are usually constant, and worth packing once.
    weights: tuple[str, ...] = ()
    #: Whether it only names its decomposition, to which it gives way wherever a piece has a kernel.
    layer: bool = False
    #: False for a user's op, which may have the same name as a built-in one.
    built_in: bool = False
    #: Any of `PROPERTIES`.
    properties: tuple[str, ...] = ()

    def check_declaration(self, op: str, inputs: Sequence[str], attrs: Attrs) -> None:
        """Raise unless an op with these inputs and attributes can have these traits."""
        if fault := next(self._declaration_faults(inputs, attrs), None):
            raise ArgumentError(f"register_op: {op} {fault}")

    def check_call(self, op: str, inputs: Inputs, attrs: Attrs, outputs: Sequence[Spec]) -> None:
        """Raise if the shapes of a call belie these traits."""
        if fault := next(self._call_faults(inputs, attrs, outputs), None):
            raise ArgumentError(f"{op} is declared {fault}")

    def _declaration_faults(self, inputs: Sequence[str], attrs: Attrs) -> Iterator[str]:
        names = [name.rstrip("?*") for name in inputs]
        for label, given, valid in (
            ("kind", () if self.kind is None else (self.kind,), KINDS),
            ("property", self.properties, PROPERTIES),
            ("input in weights", self.weights, names),
        ):
            for each in given:
                if each not in valid:
                    yield f"has an unknown {label}, {each!r}. {choices(each, valid)}"
        for label, flag in (("commutative", self.commutative), ("layer", self.layer)):
            if not isinstance(flag, bool):
                yield f"has {label}={flag!r}. Pass True or False."
        for each in self.properties:
            if (kind := _KIND_NEEDED.get(each, self.kind)) != self.kind:
                yield f"is declared {each}, which needs kind={kind!r}."
        counts = dict.fromkeys(("reduction", "idempotent", "shifts"), 1)
        counts |= dict.fromkeys(("commutative", "jointly_linear", "jointly_positive"), 2)
        declared = (self.kind, *self.properties, self.commutative and "commutative")
        for each, count in counts.items():
            if each in declared and (len(inputs) != count or names != list(inputs)):
                wanted = "one input" if count == 1 else "two inputs"
                yield f"is declared {each}, and takes {tuple(inputs)}. Give it {wanted}, no ? or *."
        if (shaping := self._shaping) and (not inputs or inputs[0].endswith("?")):
            yield f"is declared {shaping[0]}, which needs a first input that is never left out."
        if len(shaping) > 1:
            yield f"is declared both {shaping[0]} and {shaping[1]}. Choose one."
        if self.kind == "reduction" and not {"axes", "keep_dims"} <= attrs.keys():
            yield "is declared a reduction. Give it attributes axes=() and keep_dims=False."

    @property
    def _shaping(self) -> list[str]:
        """Those of its traits that relate the axes of its result to those of its inputs."""
        known = ("elementwise", "reduction", "rowwise", "any_layout")
        return [each for each in known if each == self.kind or each in self.properties]

    def _call_faults(self, inputs: Inputs, attrs: Attrs, outputs: Sequence[Spec]) -> Iterator[str]:
        for trait in self._shaping:
            shapes = [spec.shape for spec in each_input(inputs)]
            if len(outputs) != 1 or not shapes:
                yield f"{trait}, so it needs an input and gives one result. Drop that trait."
            shape = outputs[0].shape
            if trait == "any_layout":
                for name, value in attrs.items():
                    if isinstance(value, tuple) and len(value) != len(shape):
                        yield f"{trait}, but {name} is {value}. Pass an entry for each axis."
                continue
            if trait == "reduction" and not _are_axes(attrs["axes"], len(shapes[0])):
                yield (
                    f"a reduction, but axes is {attrs['axes']!r} for an input of {shapes[0]}. "
                    "Pass a tuple of axes in rising order, counted from 0."
                )
            if _result_shape(trait, shapes, attrs) != shape:
                yield (
                    f"{trait}, but gives {shape} for inputs of {', '.join(map(str, shapes))}. "
                    "Correct its inputs or its shape rule, or drop that trait."
                )


def as_names(op: str, label: str, given: Any) -> tuple[str, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(f"register_op: {label} of {op} is {given!r}. Write ({given!r},).")
    return tuple(given)


def _are_axes(axes: Any, rank: int) -> bool:
    return isinstance(axes, tuple) and axes == tuple(i for i in range(rank) if i in axes)


def _result_shape(trait: str, shapes: list[Shape], attrs: Attrs) -> Shape | None:
    """None if an op with this trait cannot take inputs of these shapes."""
    first = shapes[0]
    if trait == "reduction":
        kept = [i for i in range(len(first)) if attrs["keep_dims"] or i not in attrs["axes"]]
        return tuple(1 if i in attrs["axes"] else first[i] for i in kept)
    if trait == "rowwise":
        return first if first and all(other == first[-1:] for other in shapes[1:]) else None
    lengths: list[Length] = []
    for column in zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        lengths.insert(0, next((n for n in column if n != 1), 1))
        if any(n not in (1, lengths[0]) for n in column):
            return None
    return tuple(lengths)
