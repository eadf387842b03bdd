"""A graph as a list of kernel launches over buffers."""

import math
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelry.graph import Node, Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.views import Buffer, Shape, View
from kernelry_cpu.simd.kernel import Called, Kernel, Template
from kernelry_cpu.simd.targets import LINE_FLOATS, Target

# Enough jobs that a thread which falls behind can be helped.
_JOBS_PER_THREAD = 8
# In multiply-adds: less than this is not worth the cost of claiming a job.
_SMALLEST_JOB = 1 << 17
# A longer one keeps the other threads waiting at the end of its step.
_LONG_JOB = 1 << 24
# Ctrl-C takes effect between jobs.
_LARGEST_JOB = 1 << 32


@dataclass
class Step:
    name: str
    kernel: Kernel
    jobs: int
    cost: int
    arguments: list[int | View | Kernel]
    # For profiles: the arithmetic that the step cannot do without, and the sizes of its work.
    multiply_adds: int = 0
    detail: str = ""

    def named(self) -> dict[str, Any]:
        """The arguments of a step that calls no other, as `launch` takes them."""
        flat = iter(self.arguments)
        return {name: _gathered(form, flat) for name, form in self.kernel.signature}


class Program:
    """`weights` are inputs that, like constants, keep a packed copy from call to call."""

    def __init__(
        self,
        target: Target,
        threads: int,
        weights: Iterable[Value],
        winograd: Container[Node],
    ) -> None:
        self.winograd = winograd  # the convolutions that may take that way
        self.target = target
        self.threads = threads
        self.steps: list[Step] = []
        self.outputs: list[Buffer] = []
        # In multiply-adds, or the like for other work.
        self.cost = 0
        # The kernel name that new steps go by.
        self.label = ""
        # Where some values should be written: see `placement`.
        self.places: dict[Value, View] = {}
        self._weights = set(weights)
        self._views: dict[Value, View] = {}
        self._literals: dict[Hashable, Buffer] = {}

    def __getitem__(self, value: Value) -> View:
        if value not in self._views:
            self._views[value] = View.whole(Buffer(math.prod(value.shape), value), value.shape)
        return self._views[value]

    def __setitem__(self, value: Value, view: View) -> None:
        self._views[value] = view

    def new(self, shape: Shape) -> View:
        return View.whole(Buffer(math.prod(shape)), shape)

    def place_for(self, value: Value) -> View:
        return self.places.get(value) or self.new(value.shape)

    def per_thread(self, size: int) -> View:
        """A row of at least `size` floats for each thread, in cache lines of its own."""
        return self.new((self.threads, ceil_div(size, LINE_FLOATS) * LINE_FLOATS))

    def filled(self, value: float, shape: Shape = ()) -> View:
        """A dense constant."""
        # In hexadecimal, -0.0 differs from 0.0, and NaN equals itself.
        key = (size := math.prod(shape), float(value).hex())
        if key not in self._literals:
            with np.errstate(over="ignore"):
                self._literals[key] = Buffer(size, literal=np.full(shape, value, np.float32))
        return View.whole(self._literals[key], shape)

    def is_weight(self, value: Value) -> bool:
        return value.is_constant or value in self._weights

    def laid_out(
        self, value: Value, shape: Shape, key: Hashable, convert: Callable[[Array], Array]
    ) -> View:
        """A weight in another layout, which is made once for all programs."""
        return View.whole(Buffer(math.prod(shape), value, (key, convert)), shape)

    def wanted_jobs(self, cost: int) -> int:
        """How many jobs work of this cost should be cut into."""
        most = 1 if self.threads == 1 else max(self.threads * _JOBS_PER_THREAD, cost // _LONG_JOB)
        return max(1, min(most, cost // _SMALLEST_JOB), cost // _LARGEST_JOB)

    def launch(self, template: Template, jobs: int, cost: int, **arguments: Any) -> None:
        """Add a step. Each argument is an int, a View, a Step to call, or a list of those."""
        self.steps.append(self.step(template, jobs, cost, arguments))
        self.cost += cost

    def step(self, template: Template, jobs: int, cost: int, arguments: dict[str, Any]) -> Step:
        flat: list[int | View | Kernel] = []
        signature = tuple(zip(arguments, _flatten(arguments.values(), flat), strict=True))
        return Step(self.label, Kernel(template, signature, self.target), jobs, cost, flat)

    def changed(self, step: Step, **arguments: Any) -> Step:
        """The step with other values for some of its arguments."""
        return self.step(step.kernel.template, step.jobs, step.cost, step.named() | arguments)

    def describe(self, multiply_adds: int, detail: str) -> None:
        """Say what the latest step does."""
        self.steps[-1].multiply_adds, self.steps[-1].detail = multiply_adds, detail

    def kernels(self) -> list[Kernel]:
        """Each kernel that a step runs or calls, once."""
        called = [x for step in self.steps for x in step.arguments if type(x) is Kernel]
        return list(dict.fromkeys([*(step.kernel for step in self.steps), *called]))


def _flatten(arguments: Iterable[Any], flat: list[int | View | Kernel]) -> tuple[Any, ...]:
    """Append the arguments' parts to `flat`, and return their forms."""
    forms: list[Any] = []
    for given in arguments:
        kind = type(given)
        if kind is list or kind is tuple:
            forms.append(_flatten(given, flat))
        elif kind is Step:
            flat += [given.kernel, *given.arguments]
            forms.append(Called(given.kernel.signature))
        else:
            flat.append(given)
            forms.append("pointer" if kind is View else "int")
    return tuple(forms)


def _gathered(form: Any, flat: Iterator[Any]) -> Any:
    return [_gathered(part, flat) for part in form] if type(form) is tuple else next(flat)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_share(length: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks, of about `most` at most, that cover `length`."""
    blocks = ceil_div(length, max(most, multiple))
    return ceil_div(ceil_div(length, blocks), multiple) * multiple
