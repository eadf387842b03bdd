"""What every loader makes of its file: steps over named values."""

import difflib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import KernelryError, ModelError, choices
from kernelry.formats.noise import KEYS
from kernelry.formats.run_errors import MODEL_FAULTS, as_model_error, is_foreign
from kernelry.graph.tracing import DataNeeded

_MAX_FAULTS_LISTED = 5
_MAX_NAMES_LISTED = 20


class TensorInfo(NamedTuple):
    """A model's input or output. A free length is None, and so is a shape of unknown rank."""

    name: str
    shape: tuple[int | None, ...] | None
    dtype: DType | None

    @property
    def kind(self) -> str:
        """Either "tensor", or "sequence", "optional" or "optional sequence" of such tensors."""
        return "tensor"

    @override
    def __str__(self) -> str:
        lengths = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        kind = "" if self.kind == "tensor" else f"{self.kind} of "
        return f"{self.name!r} {kind}{self.dtype or 'any'}[{', '.join(map(str, lengths))}]"


# Subclasses and no fourth field, since callers unpack the three.
class SequenceInfo(TensorInfo):
    kind = "sequence"


class OptionalInfo(TensorInfo):
    kind = "optional"


class OptionalSequenceInfo(TensorInfo):
    kind = "optional sequence"


class Container:
    """A value that is no tensor, such as a list of them. Steps pass it on as it is.

    It is no list or tuple, which stand for several results. Error messages show its `str`.
    """

    @override
    def __str__(self) -> str:
        return type(self).__name__


def described(value: Tensor | Container) -> str:
    return str(value if isinstance(value, Container) else value._storage.spec)


@dataclass(frozen=True, eq=False)
class Step:
    """A function over ops. It may read an input's data, and is then traced for each value.

    An empty name is an absent input, which arrives as None, or an unwanted output.
    """

    label: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    function: Callable[..., Any]

    def apply(self, values: dict[str, Any]) -> None:
        """Add the results to `values`, which holds the inputs. Errors name the step."""
        inputs = [values[name] if name else None for name in self.inputs]
        try:
            with np.errstate(all="ignore"):  # NaN and infinity are results, as in the kernels
                returned = self.function(*inputs)
            results = returned if isinstance(returned, list | tuple) else [returned]
            for name, result in zip_longest(self.outputs, results[: len(self.outputs)]):
                if name and result is None:
                    raise ModelError(f"it gives nothing for its output {name!r}.")
                if name and isinstance(result, Container):
                    values[name] = result
                elif name:
                    values[name] = as_tensor(f"the output {name!r}", result)
        except DataNeeded:
            raise
        except (KernelryError, MemoryError) as error:
            if is_foreign(error):
                error.add_note(f"In {self.label}.")
                raise
            if isinstance(error, MODEL_FAULTS) and not isinstance(error, ModelError):
                others = ", ".join(str(x) for x in inputs if isinstance(x, Container))
                place = f"{self.label}, given {others}" if others else self.label
                raise as_model_error(error, place) from error
            raise type(error)(f"{self.label}: {error}") from error
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            shapes = ", ".join(described(x) for x in inputs if x is not None)
            raise ModelError(
                f"{self.label} is not valid for its inputs ({shapes}): {error}"
            ) from error


class Source(NamedTuple):
    """All that a format's `read_again` needs: a file without its weights, and those."""

    format: str
    document: bytes
    weights: Mapping[str, Tensor]


@dataclass(frozen=True)
class Program:
    """`steps` are in running order. An optional input replaces the weight of the same name."""

    inputs: Sequence[TensorInfo]
    outputs: Sequence[TensorInfo]
    weights: Mapping[str, Tensor]
    steps: Sequence[Step]
    optional_inputs: Sequence[TensorInfo] = ()
    metadata: Mapping[str, object] = field(default_factory=dict)
    # Other names that callers may use, each with the name of its value.
    input_aliases: Mapping[str, str] = field(default_factory=dict)
    output_aliases: Mapping[str, str] = field(default_factory=dict)
    source: Source | None = None
    # For values that stand for strings or dicts, what makes those of their arrays.
    decoders: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    # For each input, the names that the file gives its axes, or "".
    axis_names: Mapping[str, Sequence[str]] = field(default_factory=dict)

    def value_names(self) -> list[str]:
        made = [name for step in self.steps for name in step.outputs if name]
        return [*made, *(info.name for info in self.inputs), *self.weights]

    def values_of(self, outputs: Sequence[str]) -> list[str]:
        """The names of the values that a caller asks for."""
        wanted = [self.output_aliases.get(name, name) for name in outputs]
        valid = self.value_names()
        for name in sorted(set(wanted).difference(valid)):
            listed = dict.fromkeys([*(info.name for info in self.outputs), *valid])
            if len(listed) > _MAX_NAMES_LISTED:
                close = difflib.get_close_matches(name, listed)
                listed = dict.fromkeys([*(info.name for info in self.outputs), *close])
            raise ModelError(
                f"The model has no value {name!r}. {choices(name, listed)} "
                "Any node's output may be named."
            )
        return wanted

    def steps_for(self, outputs: Iterable[str]) -> list[Step]:
        """The steps that `outputs` depend on."""
        needed, steps = set(outputs), []
        for step in reversed(self.steps):
            if not needed.isdisjoint(step.outputs):
                needed.update(filter(None, step.inputs))
                steps.append(step)
        return steps[::-1]


def applied(steps: Sequence[Step], values: dict[str, Any], kept: Collection[str]) -> Iterator[Step]:
    """Yields each step, then applies it. A value goes after its last use, unless it is `kept`."""
    last_use = {name: step for step in steps for name in (*step.outputs, *step.inputs)}
    for step in steps:
        yield step
        step.apply(values)
        for name in (*step.inputs, *step.outputs):
            if last_use[name] is step and name not in kept:
                values.pop(name, None)


def first_random(steps: Iterable[Step]) -> Step | None:
    return next((step for step in steps if KEYS in step.inputs), None)


def refuse_unsupported(ops: Mapping[str, int], faults: Sequence[str], advice: str = "") -> None:
    """One error for the `ops`, with their counts of nodes, and for the first other `faults`."""
    listed = ", ".join(f"{op} ({n} node{'s' * (n > 1)})" for op, n in sorted(ops.items()))
    sentences = [f"it uses unsupported ops: {listed}.{advice}"] if ops else []
    if sentences := sentences + list(dict.fromkeys(faults))[:_MAX_FAULTS_LISTED]:
        raise ModelError(" Also, ".join(sentences))


def in_running_order(
    steps: Sequence[Step], given: Collection[str], outputs: Iterable[str]
) -> list[Step]:
    """`steps`, moved only where one comes before its inputs. Refuses a graph that cannot run."""
    makers: dict[str, Step] = {}
    for step in steps:
        for name in filter(None, step.outputs):
            if name in makers or name in given:
                raise ModelError(f"the value {name!r} is defined twice, once by {step.label}.")
            makers[name] = step
    wanted = [(name, step.label) for step in steps for name in step.inputs if name]
    for name, user in (*wanted, *((name, "the list of outputs") for name in outputs)):
        if name not in makers and name not in given:
            raise ModelError(f"{user} needs the value {name!r}, which nothing defines.")
    done: dict[Step, None] = {}
    started = set()
    pending = [(step, False) for step in reversed(steps)]
    while pending:
        step, ready = pending.pop()
        if ready or step in done:
            done[step] = None
        elif step in started:
            raise ModelError(f"the graph has a cycle through {step.label}.")
        else:
            started.add(step)
            pending.append((step, True))
            pending += [(makers[name], False) for name in step.inputs if name in makers]
    return list(done)
