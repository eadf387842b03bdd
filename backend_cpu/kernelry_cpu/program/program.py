"""A program: a list of steps, each of which launches one kernel over views of buffers."""

import math
import operator
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelry_cpu.program import jobs
from kernelry_cpu.program.lengths import Length, is_free
from kernelry_cpu.program.views import Array, Buffer, Shape, View
from kernelry_cpu.simd.abi import REST, WORD, Called, Form, Given, Kernel, Record, Template
from kernelry_cpu.simd.elements import INT64, DType
from kernelry_cpu.simd.targets import LINE_BYTES, Target


@dataclass(eq=False)
class Label:
    """A word for the number of the step that follows another, or else of the program's end."""

    after: "Step | None" = None


class BaseOf(NamedTuple):
    """A word for a buffer's place among the bases."""

    buffer: Buffer


Argument: TypeAlias = Length | View | Kernel | Label | BaseOf


class Rest(NamedTuple):
    """A last argument of any length, as words. With it, a kernel gets the bases too."""

    items: Sequence[Argument] = ()


@dataclass(eq=False)
class Step:
    kernel: Kernel
    jobs: Length
    cost: Length
    arguments: list[Argument]
    # For profiles: the op that it goes by, the arithmetic that it cannot do without, and the
    # sizes of its work.
    name: str = ""
    multiply_adds: Length = 0
    detail: str = ""
    # Whether it is a part of a loop or a branch, for which the serial runner is needed.
    jumps: bool = False


class Inlined(NamedTuple):
    """A last argument of any length: each step's jobs, count of words, kernel and arguments."""

    steps: Sequence[Step]


class IndexCheck(NamedTuple):
    """Indices into `axis` of `shape` are checked by a step, which reports in these `rows`."""

    op: str
    shape: Shape
    axis: int
    dtype: DType
    rows: slice


# A row of the report is for one job: whether an index was out of range, the least and the greatest.
REPORT_COLUMNS = 3


class Program:
    def __init__(
        self, target: Target, threads: int, settled: dict[Hashable, Any] | None = None
    ) -> None:
        """Programs that share `settled` lay out each weight in the same way."""
        self.settled = settled
        self.target = target
        self.threads = threads
        self.steps: list[Step] = []
        # Each is all of its buffer.
        self.outputs: list[View] = []
        # The graph's other outputs, by their places: inputs that were updated where they lie.
        self.donated: dict[int, Any] = {}
        self.checks: list[IndexCheck] = []
        # The row of the report that says whether a user's kernel has failed.
        self.failure_row: Length | None = None
        self._report = Buffer(0, INT64)
        # For the loop that is being lowered: the steps before it, and the buffers it only reads.
        self._loop: tuple[list[Step], Container[Buffer]] = self.steps, ()
        self._literals: dict[Hashable, Buffer] = {}

    @property
    def cost(self) -> Length:
        return sum(step.cost for step in self.steps)

    @property
    def results(self) -> list[View]:
        """What each run allocates: the outputs, and then the report of the checks, if any."""
        shape = (self._report.size // REPORT_COLUMNS, REPORT_COLUMNS)
        return [*self.outputs, View.whole(self._report, shape)] if self.reports else self.outputs

    @property
    def reports(self) -> bool:
        return bool(self.checks) or self.failure_row is not None

    def new(self, shape: Shape, dtype: DType) -> View:
        return View.whole(Buffer(math.prod(shape), dtype), shape)

    def per_thread(self, size: Length, dtype: DType) -> View:
        """A row of at least `size` elements for each thread, in cache lines of its own."""
        return self.new((self.threads, jobs.round_up(size, LINE_BYTES // dtype.itemsize)), dtype)

    def filled(self, value: float, dtype: DType, shape: Shape = ()) -> View:
        """A dense constant."""
        # As text, -0.0 differs from 0.0, and NaN equals itself.
        shape = tuple(map(int, shape))
        key = (size := math.prod(shape), dtype.char, repr(value))
        if key not in self._literals:
            with np.errstate(over="ignore"):
                self._literals[key] = Buffer(size, dtype, literal=np.full(shape, value, dtype))
        return View.whole(self._literals[key], shape)

    def laid_out(
        self, weight: View, shape: Shape, dtype: DType, key: Hashable, convert: Callable[..., Array]
    ) -> View:
        """A weight in another layout, which is made once for all programs."""
        if (literal := weight.buffer.literal) is not None:
            return View.whole(Buffer(math.prod(shape), dtype, literal=convert(literal)), shape)
        buffer = Buffer(math.prod(shape), dtype, weight.buffer.value, (key, convert))
        return View.whole(buffer, shape)

    def check(self, op: str, shape: Shape, axis: int, dtype: DType, job_count: Length) -> View:
        """The rows of the report for a step that checks indices."""
        first = self._report.size // REPORT_COLUMNS
        self.checks.append(IndexCheck(op, shape, axis, dtype, slice(first, first + job_count)))
        self._report.size += job_count * REPORT_COLUMNS
        return self.rows_of(self.checks[-1])

    def rows_of(self, check: IndexCheck) -> View:
        first, count = check.rows.start, check.rows.stop - check.rows.start
        return View.whole(self._report, (count, REPORT_COLUMNS))._replace(
            offset=first * REPORT_COLUMNS
        )

    def failure(self) -> View:
        if self.failure_row is None:
            self.failure_row = self._report.size // REPORT_COLUMNS
            self._report.size += REPORT_COLUMNS
        return View.whole(self._report, ())._replace(offset=self.failure_row * REPORT_COLUMNS)

    @contextmanager
    def in_loop(self, fixed: Container[Buffer]) -> Iterator[list[Step]]:
        """Gives the steps that are launched within it, which are not yet part of the program."""
        outer, self._loop, self.steps = self._loop, (self.steps, fixed), []
        yield self.steps
        self.steps, self._loop = self._loop[0], outer

    @contextmanager
    def hoisting(self, source: View) -> Iterator[None]:
        """For steps that read only `source`. They go before a loop that does not change it."""
        steps = self.steps
        if source.buffer in self._loop[1]:
            self.steps = self._loop[0]
        yield
        self.steps = steps

    def wanted_jobs(self, cost: Length) -> Length:
        """How many jobs work of this cost should be cut into."""
        return jobs.wanted_jobs(cost, self.threads)

    def step(
        self,
        template: Template[Given, Any],
        arguments: Given,
        *,
        lanes: int,
        jobs: Length,
        cost: Length,
    ) -> Step:
        """A step that is not yet part of the program."""
        flat: list[Argument] = []
        kernel = Kernel(template, _flatten([arguments], flat)[0], self.target, lanes)
        return Step(kernel, jobs, cost, flat)

    def launch(
        self,
        template: Template[Given, Any],
        arguments: Given,
        *,
        lanes: int,
        jobs: Length,
        cost: Length,
    ) -> Step:
        self.steps.append(self.step(template, arguments, lanes=lanes, jobs=jobs, cost=cost))
        return self.steps[-1]

    def kernels(self) -> list[Kernel]:
        """Each kernel that a step runs or calls, once."""
        called = [x for step in self.steps for x in step.arguments if type(x) is Kernel]
        return list(dict.fromkeys([*(step.kernel for step in self.steps), *called]))


def _flatten(arguments: Iterable[Any], flat: list[Argument]) -> tuple[Form, ...]:
    """Append the arguments' parts to `flat`, and return their forms."""
    forms: list[Form] = []
    for given in arguments:
        kind = type(given)
        if kind in (int, View, Label) or is_free(given):
            flat.append(given)
            forms.append(given.dtype.char if kind is View else WORD)
        elif kind is list or kind is tuple:
            forms.append(_flatten(given, flat))
        elif kind is Step:
            flat += [given.kernel, *given.arguments]
            forms.append(Called(given.kernel.signature))
        elif kind is Rest:
            flat += given.items
            forms.append(REST)
        elif kind is Inlined:
            for step in given.steps:
                words = sum(1 + (type(x) is View) for x in step.arguments)
                flat += [step.jobs, words, step.kernel, *step.arguments]
            forms.append(REST)
        elif isinstance(given, tuple):
            forms.append(Record(kind, _flatten(given, flat)))
        else:
            forms += [None] if given is None else _flatten([operator.index(given)], flat)
    return tuple(forms)
