"""Recurrent layers: one product that projects all the inputs, and then a Scan of the cell."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.onnx.importers.activations import BY_NAME
from kernelry.formats.onnx.registry import imports
from kernelry.graph.nested.bodies import scanned
from kernelry.ops import elementwise
from kernelry.ops.arrangement import moveaxis, stack
from kernelry.ops.creation import arange, zeros
from kernelry.ops.elementwise import where
from kernelry.ops.manipulation import broadcast_to
from kernelry.ops.matmul import fused_matmul

Activation: TypeAlias = Callable[[Tensor], Tensor]
# From one step's projected input and the states, to the next states. The output comes first.
Cell: TypeAlias = Callable[..., list[Tensor]]

_ACTIVATIONS = {name.lower(): function for name, function in BY_NAME.items()}
LAYOUTS = {"direction": ("forward", "reverse", "bidirectional"), "layout": (0, 1)}


def _functions(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> list[Activation]:
    """Each function that takes an alpha or a beta uses up the next one."""
    unused, functions = {"alpha": list(alphas), "beta": list(betas)}, list[Activation]()
    for name in names:
        if (function := _ACTIVATIONS.get(name.lower())) is None:
            raise ModelError(f"the activation {name!r} is unknown.")
        takes = inspect.signature(function).parameters
        given = {key: left.pop(0) for key, left in unused.items() if key in takes and left}
        functions.append(partial(function, **given))
    return functions


def _project(x: Tensor, weights: Tensor, bias: Tensor | None = None) -> Tensor:
    return fused_matmul(x, weights, bias, transpose_b=True)


def _gates(x: Tensor, count: int) -> list[Tensor]:
    size = x.shape[-1] // count
    return [x[..., i * size : (i + 1) * size] for i in range(count)]


def _step(cell: Cell, count: int, *given: Tensor) -> list[Tensor]:
    """From the states and a row of each sequence, to the next states and the output."""
    states, (projected, *running) = given[:count], given[count:]
    new = cell(projected, *states)
    if not running:
        return [*new, new[0]]
    kept = (where(running[0], *pair) for pair in zip(new, states, strict=True))
    return [*kept, where(running[0], new[0], 0)]


def recur(
    make_cell: Callable[[int, Sequence[Activation], Activation], tuple[Tensor | None, Cell]],
    defaults: Sequence[str],
    x: Tensor,
    w: Tensor,
    r: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int | None = None,
    layout: int = 0,
) -> list[Tensor]:
    """`make_cell(direction, activations, clipping)` gives the input's bias and the cell."""
    backwards = [False, True] if direction == "bidirectional" else [direction == "reverse"]
    if len(w) != len(backwards) or hidden_size not in (None, r.shape[2]):
        raise ModelError(f"R {r.shape} does not fit {direction=} and {hidden_size=}.")
    functions = _functions(activations or [*defaults] * 2, activation_alpha, activation_beta)
    x, runs = moveaxis(x, layout, 0), []
    # States have the rank of the product's kernel, so that no reshape parts it from its sum.
    steps, shape = x.shape[0], (1, x.shape[1], r.shape[2])
    running = [] if lengths is None else [arange(steps)[:, None, None] < lengths[:, None]]
    if running:  # a NaN in the padding is dropped by the step, but would reach the gradient
        x = where(running[0], x, 0)

    def clipped(y: Tensor) -> Tensor:
        return y if clip is None else elementwise.clip(y, -clip, clip)

    for d, backward in enumerate(backwards):
        bias, cell = make_cell(d, functions[d * len(defaults) :][: len(defaults)], clipped)
        states = [
            zeros(shape, dtype=x.dtype)
            if given is None
            else broadcast_to(given[:, d] if layout else given[d], shape)
            for given in initial
        ]
        rows = [each[:, None] for each in (_project(x, w[d], bias), *running)]
        *states, y = scanned(partial(_step, cell, len(states)), states, rows, steps, backward)
        if lengths is not None:
            states = [where(lengths[:, None] > 0, state, 0) for state in states]
        runs.append((y[:, 0], *(state[0] for state in states)))
    sequences, *finals = zip(*runs, strict=True)
    y = stack(sequences, axis=1)
    return [moveaxis(y, 2, 0) if layout else y, *(stack(final, axis=layout) for final in finals)]


def _both_biases(b: Tensor | None, d: int) -> Tensor | None:
    return None if b is None else elementwise.add(*_gates(b[d], 2))


@imports("RNN", since=7, like=recur, only=LAYOUTS, max_outputs=2)
def rnn(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: int, functions: Sequence[Activation], clipped: Activation) -> Any:
        (f,), weights = functions, r[d]
        return _both_biases(b, d), lambda step, h: [f(clipped(_project(h, weights) + step))]

    return recur(make_cell, ["Tanh"], x, w, r, lengths, [initial_h], **attrs)


@imports("GRU", since=7, like=recur, only=LAYOUTS, max_outputs=2)
def gru(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: int, functions: Sequence[Activation], clipped: Activation) -> Any:
        (f, g), split, weights = functions, 2 * r.shape[2], r[d]
        input_bias, state_bias = (None, None) if b is None else _gates(b[d], 2)
        for_gates, for_candidate = (
            partial(
                _project, weights=r[d, part], bias=None if state_bias is None else state_bias[part]
            )
            for part in (slice(split), slice(split, None))
        )

        def cell(step: Tensor, h: Tensor) -> list[Tensor]:
            if linear_before_reset:  # one product serves the gates and the candidate
                sums = _project(h, weights, state_bias)
                update, reset = _gates(f(clipped(sums[..., :split] + step[..., :split])), 2)
                past = reset * sums[..., split:]
            else:
                update, reset = _gates(f(clipped(for_gates(h) + step[..., :split])), 2)
                past = for_candidate(reset * h)
            return [(1 - update) * g(clipped(past + step[..., split:])) + update * h]

        return input_bias, cell

    return recur(make_cell, ["Sigmoid", "Tanh"], x, w, r, lengths, [initial_h], **attrs)


@imports("LSTM", since=7, like=recur, only=LAYOUTS, max_outputs=3)
def lstm(
    x: Tensor,
    w: Tensor,
    r: Tensor,
    b: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attrs: Any,
) -> list[Tensor]:
    def make_cell(d: int, functions: Sequence[Activation], clipped: Activation) -> Any:
        (f, g, squash), weights = functions, r[d]
        peeks = None if peepholes is None else _gates(peepholes[d], 3)

        def cell(step: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
            sums = _gates(_project(h, weights) + step, 4)  # input, output, forget, candidate

            def gate(i: int, seen: Tensor) -> Tensor:
                return f(clipped(sums[i] if peeks is None else sums[i] + peeks[i] * seen))

            admit = gate(0, c)
            c = (1 - admit if input_forget else gate(2, c)) * c + admit * g(clipped(sums[3]))
            return [gate(1, c) * squash(c), c]

        return _both_biases(b, d), cell

    defaults = ["Sigmoid", "Tanh", "Tanh"]
    return recur(make_cell, defaults, x, w, r, lengths, [initial_h, initial_c], **attrs)
