"""The calls that check a kernel: each sample as it was declared, and in the op's other dtypes."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import Array, DType
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.engine.execution.routing import Request
from kernelry.engine.registry.kernels import has_levels, kernels_for
from kernelry.engine.registry.ops import Samples, op_named
from kernelry.ops.sample_data import Rng
from kernelry.testing import retyping

Conversion: TypeAlias = Callable[[Rng, Array, DType], Array]


def samples(name: str, seed: int = 0) -> list[tuple[Inputs, Attrs]]:
    """The calls that op `name` declares: its inputs as arrays, and all its attributes."""
    return _drawn(name, op_named(name).samples, seed)


def _drawn(name: str, draw: Samples | None, seed: int) -> list[tuple[Inputs, Attrs]]:
    op = op_named(name)
    return [
        (op.bind_inputs(inputs, lambda x: np.array(as_tensor(name, x))), op.bind_attrs(attrs))
        for inputs, attrs in (draw(np.random.default_rng(seed)) if draw else ())
    ]


@dataclass(frozen=True, eq=False)
class Case:
    """A sample whose data becomes `dtype` by `conversion`, and whose indices become `indices`."""

    name: str
    sample: Inputs
    attrs: Attrs
    seed: tuple[int, int]
    dtype: DType
    conversion: Conversion | None = None
    indices: DType | None = None
    is_declared: bool = False

    @cached_property
    def request(self) -> Request:
        specs = map_inputs(lambda x: Spec(x.shape, self._change(x)[1]), self.sample)
        return Request(self.name, specs, self.attrs)

    @property
    def has_elements(self) -> bool:
        """Any kernel can be right about an empty array."""
        if not _is_valid(self):
            return False
        return all(x.size for x in (*each_input(self.request.inputs), *self.request.outputs))

    def inputs(self) -> Inputs:
        rng = np.random.default_rng(self.seed)

        def convert(x: Array) -> Array:
            conversion, dtype = self._change(x)
            return x if conversion is None else conversion(rng, x, dtype)

        with np.errstate(all="ignore"):
            inputs = map_inputs(convert, self.sample)
        # A negative float has no defined value as an unsigned integer.
        if not self.is_declared and any(_is_unsigned(value) for value in self.attrs.values()):
            return map_inputs(lambda x: np.asarray(abs(x)) if x.dtype.kind == "f" else x, inputs)
        return inputs

    def _change(self, x: Array) -> tuple[Conversion | None, DType]:
        if x.dtype == _data_dtype(self.name, self.sample):
            return self.conversion, self.dtype
        if self.indices is not None and x.dtype.kind in "iu":
            return retyping.same_places, self.indices
        return None, x.dtype


def cases(name: str, backend: str, seed: int = 0) -> list[list[Case]]:
    """For each sample of the op and of the backend's kernels: itself, then its other forms."""
    draws = [op_named(name).samples, *(k.samples for k in reversed(kernels_for(name, backend)))]
    found: list[list[Case]] = []
    for draw in filter(None, draws):
        declared = [
            Case(name, inputs, attrs, (seed, i), _data_dtype(name, inputs), is_declared=True)
            for i, (inputs, attrs) in enumerate(_drawn(name, draw, seed))
        ]
        forms = {case: [case] for case in declared}
        for dtype in dtypes.ALL if declared and not has_levels(name) else ():
            sources = _sources(declared, dtype)
            for source in sources:
                forms[source] += filter(_is_valid, _retyped(source, dtype, source.attrs))
            for source in sorted(filter(_is_valid, sources), key=_size)[-1:]:
                for attrs in _other_dtype_attrs(source.attrs):
                    forms[source] += filter(_is_valid, _retyped(source, dtype, attrs))
        found += forms.values()
    return found


def _data_dtype(name: str, inputs: Inputs) -> DType:
    """Beside floats, integers are indices; beside either, booleans are conditions."""
    given = [x.dtype for x in each_input(inputs)][: 1 if has_levels(name) else None]
    return min(given, key=lambda d: (d.kind not in "fc", d.kind == "b"), default=dtypes.float32)


def _sources(declared: list[Case], dtype: DType) -> list[Case]:
    """The samples of the commonest dtype, which has all the shapes and attributes."""
    counts = Counter(case.dtype for case in declared)
    commonest = max(counts, key=lambda own: (counts[own], own.kind == dtype.kind))
    return [case for case in declared if case.dtype == commonest]


def _retyped(source: Case, dtype: DType, attrs: Attrs) -> Iterator[Case]:
    form = partial(Case, source.name, source.sample, attrs, source.seed, dtype)
    arrays = list(each_input(source.sample))
    if not arrays and dtype != source.dtype:
        return
    is_elementwise = op_named(source.name).traits.kind == "elementwise"
    conversions: list[Conversion | None]
    if source.dtype.kind not in "fc" and not is_elementwise:
        conversions = [None if dtype == source.dtype else retyping.same_places]
    else:
        conversions = [None if dtype == source.dtype else retyping.ordinary]
        conversions += [retyping.whole_range] * (dtype.kind in "iu")
        # Elsewhere such values could make a problem ill-conditioned.
        if dtype == dtypes.float64 and (is_elementwise or _gives_whole_numbers(source)):
            conversions.append(retyping.nearly_whole)
        if dtype.kind == "c" and is_elementwise and _is_predicate(source):
            conversions.append(retyping.few_parts)
    own = {x.dtype for x in arrays if x.dtype.kind in "iu"} - {source.dtype}
    others = [other for other in dtypes.INTEGER if own and other not in own]
    for conversion in conversions:
        if conversion is not None or attrs is not source.attrs:
            yield form(conversion)
        # A kernel for integers or booleans gets only the calls whose indices it lists too.
        if dtype == source.dtype or dtype.kind in "biu":
            yield from (form(conversion, indices) for indices in others)


def _other_dtype_attrs(attrs: Attrs) -> Iterator[Attrs]:
    for key, value in attrs.items():
        if isinstance(value, np.dtype):
            yield from ({**attrs, key: other} for other in dtypes.ALL if other != value)


def _is_valid(case: Case) -> bool:
    try:
        return bool(case.request)
    except Exception:  # a user's shape rule may refuse with any error
        return False


def _size(case: Case) -> int:
    return sum(spec.size for spec in case.request.outputs)


def _gives_whole_numbers(case: Case) -> bool:
    return _is_valid(case) and all(spec.dtype.kind in "biu" for spec in case.request.outputs)


def _is_predicate(case: Case) -> bool:
    return _is_valid(case) and not case.attrs and case.request.outputs[0].dtype.kind == "b"


def _is_unsigned(value: object) -> bool:
    return isinstance(value, np.dtype) and value.kind == "u"
