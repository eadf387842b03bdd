"""The passes, their order, and running them over a graph. No pass runs another."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from kernelry.engine.errors import ArgumentError
from kernelry.engine.flags import flags
from kernelry.graph.ir import Graph
from kernelry.graph.nested.nodes import is_nested, with_bodies
from kernelry.graph.passes.collapse_batch_norm import collapse_batch_norm
from kernelry.graph.passes.drop_zero_points import drop_zero_points
from kernelry.graph.passes.expand_batch_norm import expand_batch_norm
from kernelry.graph.passes.fold_around_levels import fold_around_levels
from kernelry.graph.passes.fold_constants import fold_constants
from kernelry.graph.passes.fold_flattening import fold_flattening
from kernelry.graph.passes.fold_padding import fold_padding
from kernelry.graph.passes.fold_scale_axis_backward import fold_scale_axis_backward
from kernelry.graph.passes.fold_scale_axis_forward import fold_scale_axis_forward
from kernelry.graph.passes.fold_shifts import fold_shifts
from kernelry.graph.passes.fuse import fuse
from kernelry.graph.passes.keep_levels import keep_levels
from kernelry.graph.passes.multiply_levels_as_floats import multiply_levels_as_floats
from kernelry.graph.passes.recognize_activations import recognize_activations
from kernelry.graph.passes.recognize_layers import recognize_layers
from kernelry.graph.passes.recognize_narrow_weights import recognize_narrow_weights
from kernelry.graph.passes.recognize_quantized import recognize_quantized
from kernelry.graph.passes.remove_dead import remove_dead
from kernelry.graph.passes.simplify import simplify
from kernelry.graph.passes.sink_transposes import sink_transposes
from kernelry.graph.passes.tidy_loops import tidy_loops
from kernelry.graph.passes.unflatten_groups import unflatten_groups
from kernelry.graph.passes.widen_halves import widen_halves
from kernelry.graph.validation import validate
from kernelry.ops.arguments import one_of

Pass = Callable[[Graph], Graph]
#: What `optimize`, `kr.jit` and `kr.load` run, in order.
PIPELINE: tuple[Pass, ...] = (
    remove_dead,
    tidy_loops,
    fold_around_levels,
    keep_levels,
    recognize_quantized,
    recognize_narrow_weights,
    multiply_levels_as_floats,
    fold_constants,
    tidy_loops,  # more captures are constants now
    drop_zero_points,
    simplify,
    recognize_activations,
    recognize_layers,  # before a transpose sinks into the middle of one
    expand_batch_norm,
    unflatten_groups,
    sink_transposes,
    fold_flattening,
    recognize_activations,  # transposes stood between their parts
    recognize_layers,  # a norm of channels is now along the last axis
    fold_scale_axis_backward,
    fold_shifts,  # with no shift in its way, even a scale with zeros can follow
    fold_scale_axis_forward,
    recognize_activations,  # and so did scales
    fold_padding,
    fuse,
    collapse_batch_norm,
    simplify,
    recognize_activations,
    tidy_loops,
)
# `widen_halves` changes how results are rounded, so only loaded models get it unasked.
MODEL_PIPELINE = (widen_halves, *PIPELINE)
PASSES = {each.__name__: each for each in MODEL_PIPELINE}

_PREPARING = (fold_constants, recognize_activations)
# Asked for by name, these come with the passes that prepare for them or finish their work.
_WITH_COMPANIONS: dict[str, tuple[Pass, ...]] = {
    "simplify": (fold_constants, simplify, recognize_activations),
    "expand_batch_norm": (fold_constants, expand_batch_norm),
    "sink_transposes": (fold_constants, unflatten_groups, sink_transposes, fold_flattening),
    "fold_scale_axis_backward": (*_PREPARING, fold_scale_axis_backward),
    "fold_scale_axis_forward": (*_PREPARING, fold_shifts, fold_scale_axis_forward),
    "fuse": (*_PREPARING, fold_padding, fuse, collapse_batch_norm),
}


def optimize(graph: Graph, passes: Sequence[str | Pass] | None = None) -> Graph:
    """A new graph that computes the same. Each pass is a name or a function of a graph.

    After the graph, a pass is given the bodies of its loops and branches.
    """
    if not isinstance(graph, Graph):
        raise ArgumentError(
            f"optimize: graph is a {type(graph).__name__}. Make a Graph with kr.graph.trace."
        )
    result, has_bodies = graph, any(map(is_nested, graph.nodes))
    for each in resolve_passes("optimize", PIPELINE if passes is None else passes):
        name, before, result = getattr(each, "__name__", repr(each)), result, each(result)
        if not isinstance(result, Graph):
            raise ArgumentError(
                f"optimize: pass {name!r} returned {type(result).__name__}, not a Graph. "
                "Return the new graph, or the one given if there is nothing to change."
            )
        if flags.strict and result is not before:
            validate(name, before, result)
        if has_bodies:
            result = with_bodies(result, partial(optimize, passes=[each]))
    return graph.replace(graph.nodes) if result is graph else result


def resolve_passes(op: str, passes: Sequence[str | Pass]) -> list[Pass]:
    if isinstance(passes, str) or not isinstance(passes, Iterable):
        raise ArgumentError(f"{op}: passes is {passes!r}. Use a list, as in [{passes!r}].")
    resolved: list[Pass] = []
    for each in passes:
        if callable(each):
            resolved.append(each)
        else:
            name = one_of(op, "pass", each, PASSES)
            resolved += _WITH_COMPANIONS.get(name, [PASSES[name]])
    return resolved
