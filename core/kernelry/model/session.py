"""Runs of a model that pass state on from one to the next."""

from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dims import Numbers
from kernelry.engine.data.dtypes import Array, float32
from kernelry.engine.data.spec import Shape
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError, TraceError, choices
from kernelry.engine.execution.scope import current_scope
from kernelry.formats.program import Program
from kernelry.model.caches import NotAppended
from kernelry.model.feeds import Signature
from kernelry.model.model import Model, output_names

_PAST, _PRESENT = "past_key_values.", "present."
_Declared = list[int | None]


class Session:
    """Made by `Model.session`. It shares its model's weights and plans.

    One thread at a time may use it.
    """

    def __init__(self, model: Model, state: Mapping[str, str] | None) -> None:
        program = model._live_program()
        pairs = _checked(program, _cache_pairs(program) if state is None else state)
        self._model, self._names, self._next = model, tuple(pairs), tuple(pairs.values())
        self._signature = Signature(program, self._names)
        taken = set(program.values_of(self._next))
        names = model._output_names
        self._outputs = tuple(
            x for x, own in zip(names, program.values_of(names), strict=True) if own not in taken
        )
        # In the order of the names, or None before the first run.
        self._state: list[Tensor] | None = None

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Any]:
        """As `Model.run`, but the state is neither asked for nor returned.

        To pass an input that is state sets it. A run that fails leaves the state as it was.
        """
        if current_scope().interceptors:
            raise TraceError(
                "A session changes its state, which jit and grad cannot follow. "
                "Call the model itself there."
            )
        wanted = self._outputs if outputs is None else output_names(outputs)
        # Copies, since the next state may be a view of an input.
        names, tensors = self._signature.bind(inputs, copy=True)
        if self._state is not None and names == self._signature.required:
            results, unshared = self._evaluate(names, tensors, self._state, wanted)
        else:
            results, unshared = self._start(dict(zip(names, tensors, strict=True)), wanted)
        count = len(self._names)
        arrays = self._model._arrays(wanted, results[count:], unshared[count:])
        self._state = results[:count]
        return arrays

    @property
    def state(self) -> dict[str, Array]:
        """A copy, by the names of the inputs."""
        if self._state is None:
            shapes = _filled(self._first_shapes({}), (), 0)
            return {name: self._zeros(name, shape) for name, shape in shapes.items()}
        return {
            name: np.array(x._storage.peek())
            for name, x in zip(self._names, self._state, strict=True)
        }

    def reset(self) -> None:
        """Back to the state before the first run."""
        self._state = None

    def _evaluate(
        self,
        names: tuple[str, ...],
        tensors: list[Tensor],
        state: list[Tensor],
        wanted: tuple[str, ...],
    ) -> tuple[list[Tensor], Sequence[bool]]:
        call = names + self._names, tensors + state, self._next + wanted
        with suppress(NotAppended):
            return self._model._evaluate(*call, self._names)
        return self._model._evaluate(*call, ())

    def _start(
        self, given: dict[str, Tensor], wanted: tuple[str, ...]
    ) -> tuple[list[Tensor], Sequence[bool]]:
        """For a run that sets some state, or has none yet."""
        known = dict(zip(self._names, self._state or (), strict=False)) | given
        names = tuple(name for name in given if name not in self._names)

        def run(shapes: Mapping[str, Shape]) -> tuple[list[Tensor], Sequence[bool]]:
            state = {
                name: borrow("run", self._zeros(name, x)) for name, x in shapes.items()
            } | known
            return self._evaluate(
                names, [given[x] for x in names], [state[x] for x in self._names], wanted
            )

        shapes, is_fed = self._first_shapes(known), all(given[name].size for name in names)
        # Which free axes are the batch shows only in a run: such state would stay empty.
        unsure = [
            name for name, shape in shapes.items() if None in shape and not name.startswith(_PAST)
        ]
        if not unsure or not is_fed:
            return run(_filled(shapes, (), 0))
        failure = None
        try:
            results, unshared = run(_filled(shapes, (), 0))
            made = dict(zip(self._names, results, strict=False))
            if not (unsure := [name for name in unsure if not made[name].size]):
                return results, unshared
        except ModelError as error:
            failure = error
        for batch in sorted({1, *(n for name in names for n in given[name].shape)}):
            with suppress(ModelError):
                results, unshared = run(guess := _filled(shapes, unsure, batch))
                made = dict(zip(self._names, results, strict=False))
                if all(made[name].shape == guess[name] for name in unsure):
                    return results, unshared
        raise failure or ModelError(
            f"The state {unsure[0]!r} has a free axis that neither grows nor is the batch. "
            "Pass it in the first run."
        )

    def _first_shapes(self, known: Mapping[str, Tensor]) -> dict[str, _Declared]:
        """Of the state that is not known. A free axis is as long as the inputs' of its name."""
        axis_names = self._model._live_program().axis_names
        inputs = {name: x for name, x in known.items() if name not in self._names}
        named = {
            axis: length
            for name, x in inputs.items()
            for axis, length in zip(axis_names.get(name, ()), x.shape, strict=False)
            if axis
        }
        batch = next((x.shape[0] for x in inputs.values() if x.ndim), 1)
        shapes = {}
        for name in (name for name in self._names if name not in known):
            if (shape := self._signature.infos[name].shape) is None:
                raise ModelError(
                    f"The file gives the state {name!r} no shape. Pass it in the first run."
                )
            axes = axis_names.get(name) or [""] * len(shape)
            own = [n or named.get(axis) for n, axis in zip(shape, axes, strict=True)]
            # Of several free axes, the first is the batch.
            shapes[name] = [batch, *own[1:]] if own[:1] == [None] and None in own[1:] else own
        return shapes

    def _zeros(self, name: str, shape: Shape) -> Array:
        return np.zeros(shape, self._signature.infos[name].dtype or float32)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, too, gets a state of its own."""
        pairs = dict(zip(self._names, self._next, strict=True))
        return restore, (
            self._model,
            pairs,
            None if self._state is None else [*self.state.values()],
        )


def _filled(
    shapes: Mapping[str, _Declared], chosen: Container[str], length: int
) -> dict[str, Numbers]:
    """The free axes of the `chosen` have this length, and the others are empty."""
    return {
        name: tuple(length * (name in chosen) if n is None else n for n in shape)
        for name, shape in shapes.items()
    }


def restore(model: Model, pairs: Mapping[str, str], state: list[Array] | None) -> Session:
    """Pickles name this."""
    session = Session(model, pairs)
    session._state = None if state is None else [borrow("unpickle", array) for array in state]
    return session


def _cache_pairs(program: Program) -> dict[str, str]:
    names = [info.name for info in program.inputs if info.name.startswith(_PAST)]
    if not names:
        raise ModelError(
            f"session: the model has no input named {_PAST}*. Pass state={{input name: output "
            f"name}}. {Signature(program)}"
        )
    return {name: _PRESENT + name.removeprefix(_PAST) for name in names}


def _checked(program: Program, state: Any) -> dict[str, str]:
    if not isinstance(state, Mapping) or not all(
        isinstance(x, str) for pair in state.items() for x in pair
    ):
        raise ModelError(f"session: state is {state!r}. Pass a dict of output names by input name.")
    inputs = {info.name: info for info in (*program.inputs, *program.optional_inputs)}
    outputs = {info.name: info for info in program.outputs}
    pairs = {program.input_aliases.get(name, name): output for name, output in state.items()}
    for name, output in zip(pairs, program.values_of([*pairs.values()]), strict=True):
        if name not in inputs:
            raise ModelError(f"session: the model has no input {name!r}. {choices(name, inputs)}")
        given, made = inputs[name], outputs.get(output)
        if output in program.decoders or (
            made and made.dtype and given.dtype not in (None, made.dtype)
        ):
            raise ModelError(
                f"session: the output {made} cannot be the next {given}. Pair values of one type."
            )
    return pairs
