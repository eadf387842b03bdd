"""A graph as a list of kernel launches over buffers."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from kernelry.graph import Value
from kernelry_cpu.impl.backend import Array
from kernelry_cpu.kernels.views import Buffer, Shape, View
from kernelry_cpu.simd.kernel import Kernel, Template
from kernelry_cpu.simd.targets import LINE_FLOATS, Target

# Enough jobs that a thread which falls behind can be helped.
_JOBS_PER_THREAD = 8
# In multiply-adds: less than this is not worth the cost of claiming a job.
_SMALLEST_JOB = 1 << 17
# Ctrl-C takes effect between jobs.
_LARGEST_JOB = 1 << 32


@dataclass
class Step:
    name: str
    kernel: Kernel
    jobs: int
    cost: int
    arguments: list[int | View]
    # For profiles: the arithmetic that the step cannot do without, and the sizes of its work.
    multiply_adds: int = 0
    detail: str = ""


class Program:
    """`weights` are inputs that, like constants, keep a packed copy from call to call."""

    def __init__(
        self, target: Target, threads: int, weights: Iterable[Value], winograd: bool
    ) -> None:
        self.winograd = winograd
        self.target = target
        self.threads = threads
        self.steps: list[Step] = []
        self.outputs: list[Buffer] = []
        # In multiply-adds, or the like for other work.
        self.cost = 0
        # The kernel name that new steps go by.
        self.label = ""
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

    def per_thread(self, size: int) -> View:
        """A row of at least `size` floats for each thread, in cache lines of its own."""
        return self.new((self.threads, ceil_div(size, LINE_FLOATS) * LINE_FLOATS))

    def filled(self, value: float, shape: Shape = ()) -> View:
        """A dense constant."""
        with np.errstate(over="ignore"):
            array = np.full(shape, value, np.float32)
        key = (array.size, array.flat[:1].tobytes())
        return View.whole(self._literals.setdefault(key, Buffer(array.size, literal=array)), shape)

    def is_weight(self, value: Value) -> bool:
        return value.is_constant or value in self._weights

    def laid_out(
        self, value: Value, shape: Shape, key: Hashable, convert: Callable[[Array], Array]
    ) -> View:
        """A weight in another layout, which is made once for all programs."""
        return View.whole(Buffer(math.prod(shape), value, (key, convert)), shape)

    def wanted_jobs(self, cost: int) -> int:
        """How many jobs work of this cost should be cut into."""
        most = 1 if self.threads == 1 else self.threads * _JOBS_PER_THREAD
        return max(1, min(most, cost // _SMALLEST_JOB), cost // _LARGEST_JOB)

    def launch(self, template: Template, jobs: int, cost: int, **arguments: Any) -> None:
        """Add a step. Each argument is an int, a View, or a list of those."""
        signature = tuple((name, _form(given)) for name, given in arguments.items())
        flat = list(_flattened(list(arguments.values())))
        kernel = Kernel(template, signature, self.target)
        self.steps.append(Step(self.label, kernel, jobs, cost, flat))
        self.cost += cost

    def describe(self, multiply_adds: int, detail: str) -> None:
        """Say what the latest step does."""
        self.steps[-1].multiply_adds, self.steps[-1].detail = multiply_adds, detail


def _form(given: Any) -> Any:
    if isinstance(given, View):
        return "pointer"
    return tuple(map(_form, given)) if isinstance(given, list | tuple) else "int"


def _flattened(given: Any) -> Iterator[int | View]:
    if isinstance(given, View) or not isinstance(given, list | tuple):
        yield given
    else:
        for part in given:
            yield from _flattened(part)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def even_share(length: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal blocks, of about `most` at most, that cover `length`."""
    blocks = ceil_div(length, max(most, multiple))
    return ceil_div(ceil_div(length, blocks), multiple) * multiple
