"""Tracing a model ahead of time for all lengths, since exported code cannot trace again.

A trace holds for the lengths that pass its guards, and so does a trace's failure. From each traced
point the search walks along every axis to where a guard changes, and traces there unless some
trace holds already. For a text encoder:

    batch 1, 128 tokens     batch == 1, 1 < tokens <= 512
    batch 5, 128 tokens     batch > 1, 1 < tokens <= 512
    batch 1, 1 token        batch == 1, tokens == 1
    batch 1, 513 tokens     fails, for batch == 1 and tokens > 512

Exported code checks the guards, so what the search misses is refused, and never miscomputed.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from heapq import heappop, heappush
from itertools import count, pairwise, product
from typing import Any, Literal, NamedTuple

from kernelry.engine.data.dims import Guard, Length, Numbers, Symbols
from kernelry.engine.errors import KernelryError, ModelError
from kernelry.exporting.compilable import NeedsPython
from kernelry.exporting.request import ExportVariant
from kernelry.graph.ir import Graph, Value
from kernelry.graph.plans.free_plan import all_hold

# What a free length seems to be, which says what numbers are usual. It bears on speed alone.
Kind = Literal["batch", "sequence", "side"]
Traced = tuple[Graph, Mapping[Value, Length], Any]
Tracer = Callable[[Symbols, Sequence[Length]], Traced]

_MOST_VARIANTS, _MOST_TRACES = 96, 600
_PROBES = (0, *(1 << i for i in range(21)))
# Guards against sizes past this need no checking, since sizes themselves are checked.
_HUGE = 1 << 62
# A length that this many traces each fix at another number is one whose number the model needs.
_MOST_NUMBERS = 3
_SMALL = 8
# A model may take only the multiples of a patch or a frame, of up to this length.
_LONGEST_STEP = 512
# Who asks for the guards that are not the model's own.
BACKEND = "the backend"


class _Trace(NamedTuple):
    point: Numbers
    symbols: Symbols
    guards: list[Guard]
    holds: Callable[[Numbers], tuple[bool, ...]]
    result: ExportVariant | Exception


def search(
    lengths: Mapping[str, Kind],
    tracer: Tracer,
    refusal: Callable[[NeedsPython, Numbers], ModelError],
) -> list[ExportVariant]:
    sequences, sides = count(128, 32), count(224, 32)
    usual = [
        5 if x == "batch" else next(sides if x == "side" else sequences) for x in lengths.values()
    ]
    first = tuple(1 if x == "batch" else n for x, n in zip(lengths.values(), usual, strict=True))
    # Zeros come last, and before them the rare lengths, whose variants give up speed for range.
    # Of those, the ones with fewer 1s may serve the others too.
    order, widest = count(), tuple[int, ...]()
    pending = [(0, False, 0, next(order), first)]
    traces, variants, gaps = list[_Trace](), list[_Trace](), list[str]()
    fixed = defaultdict[tuple[str, str], dict[int, _Trace]](dict)
    longest: dict[int, int] = {}
    while pending:
        zeros, is_rare, *_, point = heappop(pending)
        if any(point[axis] > n for axis, n in longest.items()):
            continue
        if any(all_hold(each.holds, point) for each in traces):
            continue
        if is_rare and widest and not zeros:
            # One more at the usual lengths, but with no guards for speed, serves most of the rest.
            heappush(pending, (zeros, True, 0, next(order), point))
            point, widest = widest, ()
        if len(variants) >= _MOST_VARIANTS or len(traces) >= _MOST_TRACES:
            gaps += [] if zeros else [f"{_text(lengths, point)}, for want of room"]
            break
        traces.append(trace := _trace([*lengths], point, is_rare, tracer))
        # The model may be unrolled along these, so short ones are tried first, and no longer ones.
        numbered = _numbered_axes(trace)
        for axis, quarters in product(numbered, (2, 3)):
            shorter = _moved(point, axis, point[axis] * quarters // 4)
            heappush(pending, (zeros, is_rare, -1, next(order), shorter))
        if isinstance(trace.result, ExportVariant):
            variants.append(trace)
            if reason := _drop_numbered(trace, fixed, variants):
                if not variants:
                    raise ModelError(f"{reason}. Give that length in input_shapes.")
                gaps.append(f"{_text(lengths, point)}, as {reason}")
                longest |= {axis: max(point[axis], usual[axis]) for axis in numbered}
                continue
        elif error := _own_fault(trace, tracer):
            if not variants:
                raise refusal(error, point) if isinstance(error, NeedsPython) else error
            gaps += [] if zeros else [f"{_text(lengths, point)}, as {error}".rstrip(".")]
            continue
        elif numbered and not variants and _drop_numbered(trace, fixed, variants):
            break
        is_valid = isinstance(trace.result, ExportVariant)
        if is_valid and not is_rare:
            widest = min(widest or point, point, key=lambda each: each.count(1))
        for axis, (n, kind) in enumerate(zip(usual, lengths.values(), strict=True)):
            others, step = _remainders(trace, axis)
            tried = (*_edges(trace, axis), *others, 1, 16 * n, 256 * n)
            # Until the model takes some lengths, none is rare.
            numbers = dict.fromkeys(tried, is_rare or is_valid)
            common = {"batch": (n, 1), "sequence": (n, 1, 16 * n, 256 * n), "side": (n,)}[kind]
            for number, rare in (numbers | dict.fromkeys(common, is_rare)).items():
                if axis in numbered and number > max(n, point[axis]):
                    continue
                # The model may take none between its steps.
                below = number - (over := (number - point[axis]) % step)
                nearest = (below, below + step) if over and is_valid else ()
                for each in (number, *(x for x in nearest if x > 0)):
                    moved = _moved(point, axis, each)
                    last = rare or 0 in moved
                    rank = moved.count(0), last, last * moved.count(1)
                    heappush(pending, (*rank, next(order), moved))
    if all(0 in trace.point for trace in variants):
        place = f"with {_text(lengths, first)}, " if lengths else ""
        fix = " No other lengths work either; give them in input_shapes." * bool(lengths)
        raise ModelError(f"{place}{traces[0].result}{fix}")
    if gaps:
        message = f"The export refuses some lengths that the model may take, such as {gaps[0]}."
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return [trace.result for trace in variants if isinstance(trace.result, ExportVariant)]


def _moved(point: Numbers, axis: int, n: int) -> Numbers:
    return (*point[:axis], n, *point[axis + 1 :])


def _text(lengths: Mapping[str, Kind], point: Numbers) -> str:
    return ", ".join(f"{name} = {n}" for name, n in zip(lengths, point, strict=True))


def _trace(names: list[str], point: Numbers, is_rare: bool, tracer: Tracer) -> _Trace:
    symbols, guards = Symbols(), list[tuple[Length, str, Length]]()
    symbols.guards_for_speed = "none" if is_rare else "needed"
    least = 1 if is_rare else 2
    given = [symbols.add(*pair, least=least) for pair in zip(names, point, strict=True)]
    result: ExportVariant | Exception
    try:
        result = ExportVariant(*tracer(symbols, given), guards)
        if not symbols.is_arithmetic:
            raise ModelError("a shape is computed from its lengths by more than arithmetic.")
    except Exception as error:
        if not isinstance(error, KernelryError) and not symbols.has_free:
            raise
        result = error
    kept: dict[tuple[Length, str, Length], Guard] = {}
    for guard in symbols.guards[:]:
        if not _is_idle(guard):
            kept.setdefault(guard[:3], guard)
    guards += kept
    return _Trace(point, symbols, [*kept.values()], symbols.function([*kept.values()]), result)


def _is_idle(guard: Guard) -> bool:
    return any(type(x) is int and abs(x) >= _HUGE for x in (guard.a, guard.b))


def _own_fault(trace: _Trace, tracer: Tracer) -> Exception | None:
    """Why it failed, unless the model itself does not take these lengths."""
    if isinstance(trace.result, NeedsPython):
        return trace.result
    if not trace.symbols.has_free:
        return None
    try:
        tracer(Symbols(), trace.point)
    except NeedsPython as error:
        return error
    except KernelryError:
        return None
    reason = str(trace.result).rstrip(".")
    return ModelError(f"its lengths cannot be free: {reason}. Give them in input_shapes.")


def _drop_numbered(
    trace: _Trace, fixed: dict[tuple[str, str], dict[int, _Trace]], variants: list[_Trace]
) -> str:
    """If each number of some length would need a variant, they all go, and this says why."""
    for a, _, b, asker in filter(_fixes_number, trace.guards):
        seen = fixed[asker, repr(a)]
        seen[int(b)] = trace
        if len(seen) >= _MOST_NUMBERS:
            variants[:] = [x for x in variants if all(x is not y for y in seen.values())]
            return f"{asker} needs the number of {a}"
    return ""


def _fixes_number(guard: Guard) -> bool:
    _, relation, b, asker = guard
    return relation == "==" and bool(asker) and type(b) is int and b >= _SMALL


def _numbered_axes(trace: _Trace) -> list[int]:
    """Those whose number the model has asked for."""
    guards = [x for x in trace.guards if _fixes_number(x) and x.asker != BACKEND]
    holds, point = trace.symbols.function(guards), trace.point
    return [i for i, n in enumerate(point) if not all_hold(holds, _moved(point, i, n // 2))]


def _remainders(trace: _Trace, axis: int) -> tuple[list[int], int]:
    """The next length that the model treats otherwise, and the step between those that it does not.

    Bisection misses these, since a guard on a remainder changes back and forth.
    """
    holds = trace.symbols.function([x for x in trace.guards if x.asker != BACKEND])
    own = trace.point[axis]
    ahead = iter(range(own + 1, own + _LONGEST_STEP + 1) if own > 1 else ())
    other = next((n for n in ahead if not all_hold(holds, _moved(trace.point, axis, n))), None)
    if other != own + 1:
        return [other] if other else [], 1
    again = next((n for n in ahead if all_hold(holds, _moved(trace.point, axis, n))), own + 1)
    return [own + 1], again - own


def _edges(trace: _Trace, axis: int) -> Iterator[int]:
    """The lengths along an axis on either side of each place where some guard may change."""
    differences = trace.symbols.function([guard.a - guard.b for guard in trace.guards])

    def signs(n: int) -> list[int] | None:
        try:
            return [(x > 0) - (x < 0) for x in differences(_moved(trace.point, axis, n))]
        except (ArithmeticError, LookupError, ValueError):
            return None

    own = trace.point[axis]
    spans = [*pairwise((n, signs(n)) for n in sorted({*_PROBES, own, own + 1, max(own - 1, 0)}))]
    while spans:
        low, high = spans.pop()
        if low[1] != high[1] and high[0] - low[0] == 1:
            yield from (high[0], low[0])
        elif low[1] != high[1]:
            middle = (n := (low[0] + high[0]) // 2), signs(n)
            spans += [(low, middle), (middle, high)]
