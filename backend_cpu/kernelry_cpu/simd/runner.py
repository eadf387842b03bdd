"""The function that runs a whole plan, on any number of threads.

A plan's words start with four for each step: its kernel, its number of jobs, where its arguments
start, and the cost of a job.

    for kernel, jobs, arguments, cost in steps:
        while (job := claim()) < jobs:
            kernel(arguments, bases, job, thread)
        wait until all the step's jobs are finished

A runner returns early when its jobs have cost a `budget`, so that Python can act on a signal, and
goes on from there when it is called again.
"""

from typing import NamedTuple

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Condition, Int

STEP_WORDS = 4
SERIAL_HEADER = 2
# Added to a step's number, it makes the serial runner return.
PAUSED = 1 << 30
# What the smallest job counts for, so that a loop of them still comes to the end of its budget.
_CALL_COST = 256
# In multiply-adds: some hundredths of a second. It fits wasm's words.
BUDGET = (1 << 31) - 1
# About 0.1 ms. Yielding sooner would hand the core to another process at every step.
_SPINS_BEFORE_YIELDING = 4000
# About 0.3 ms, which covers the Python between two plans. Waking from sleep costs 30 us.
_YIELDS_BEFORE_SLEEPING = 200
_LINE_WORDS = 8


def _step(words: Pointer, index: Int) -> tuple[Pointer, Int, Pointer, Int]:
    record = words + index * STEP_WORDS
    return Pointer.at(record[0]), record[1], words + record[2], record[3]


def _variable(f: Function, value: Int | int) -> Pointer:
    place = f.stack(1, f.target.word)
    place[0] = value
    return place


def next_step(bases: Pointer) -> Pointer:
    """Where the serial runner keeps the number of its next step. A kernel may change it."""
    return bases + -SERIAL_HEADER


class SerialRunner(NamedTuple):
    """`run(words, bases, end_step, budget)`, for one thread. Only this runner follows jumps.

    The two words before the bases hold the next step and its next job.
    """

    target: Target
    # Or it would equal a ThreadedRunner.
    kind: str = "serial"

    def source(self) -> str:
        return str(self.function())

    def function(self) -> Function:
        f = Function(self.target, (Pointer, Pointer, Int, Int))
        words, bases, end, budget = f.parameters
        left, reached = _variable(f, budget), next_step(bases)

        def next_job() -> Condition:
            step, job = reached[0], reached[1]
            kernel, jobs, arguments, cost = _step(words, step)
            more = job + 1 < jobs
            reached[0] = more.select(step, step + 1)
            reached[1] = more.select(job + 1, f.integer(0))
            kernel.call(arguments, bases, job, f.integer(0))
            left[0] -= cost.at_least(_CALL_COST)
            return (reached[0] < f.integer(end)) & (left[0] > 0)

        with f.when(reached[0] < end):
            f.repeat(next_job)
        return f


class CallHeader(NamedTuple):
    """The first words of the memory that the threads of one call share. Zeros follow them."""

    # The step that thread 0 has come to.
    reached: int
    words: int
    bases: int
    steps: int
    threads: int
    # With several threads: the function that yields the core, the word that holds the highest
    # ticket of all calls so far, and this call's ticket.
    give_way: int = 0
    latest: int = 0
    ticket: int = 0


def call_words(steps: int, threads: int) -> int:
    """The header, a row that counts each step's finished jobs, then one for each thread's share.

    Rows have a cache line between them, so that threads never share one.
    """
    return len(CallHeader._fields) + (threads + 1) * (steps + _LINE_WORDS)


class ThreadedRunner(NamedTuple):
    """`run(call, thread, end_step, budget)`, where `call` starts with a `CallHeader`.

    Each thread starts on its own share of a step's jobs, so that data stays in its cache from
    step to step, and then helps with the others'. No thread is ever waited for unless it holds a
    job, so one can finish the plan alone. Raising every counter past its jobs cancels the call.
    """

    target: Target

    def source(self) -> str:
        f = Function(self.target, (Pointer, Int, Int, Int))
        call, thread, end, budget = f.parameters
        fields = len(CallHeader._fields)
        reached = _load(call, "acquire")
        words, bases, steps, threads, give_way, latest, ticket = (call[i] for i in range(1, fields))
        words, bases, give_way, latest = map(Pointer.at, (words, bases, give_way, latest))
        step, left, tally = _variable(f, reached), _variable(f, budget), _variable(f, 0)

        def next_step() -> Condition:
            kernel, jobs, arguments, cost = _step(words, step[0])
            finished = call + (step[0] + fields)
            tally[0] = 0
            with f.loop(thread, thread + threads) as turn:
                owner = (turn.index < threads).select(turn.index, turn.index - threads)
                start, stop = (_share_start(jobs, i, threads) for i in (owner, owner + 1))
                taken = finished + (owner + 1) * (steps + _LINE_WORDS)

                def claim() -> Condition:
                    job = start + _update(taken, "add", f.integer(1), "monotonic")
                    with f.when(job < stop):
                        kernel.call(arguments, bases, job, thread)
                        tally[0] += 1
                        left[0] -= cost
                    return (job + 1 < stop) & (left[0] > 0)

                with f.when((start + _load(taken, "monotonic") < stop) & (left[0] > 0)):
                    f.repeat(claim)
            _update(finished, "add", tally[0], "release")
            with f.when(left[0] > 0):
                _await_step(f, finished, jobs, give_way)
                step[0] += 1
            return (step[0] < f.integer(end)) & (left[0] > 0)

        # Told from here, a lingering helper finds the GIL free when it goes for its task.
        with f.when(thread.equals(0) & (threads > 1)):
            _update(latest, "max", ticket, "monotonic")
        with f.when(reached < end):
            f.repeat(next_step)
        with f.when(thread.equals(0)):
            f.do(f"store atomic {step[0]}, {call} release, align 8")
        with f.when(thread > 0):
            _linger(f, latest, ticket, give_way)
        return str(f)


def _share_start(jobs: Int, thread: Int, threads: Int) -> Int:
    return (jobs * thread + threads - 1) // threads


def _await_step(f: Function, finished: Pointer, jobs: Int, give_way: Pointer) -> None:
    spins = _variable(f, 0)

    def poll() -> Condition:
        unfinished = _load(finished, "acquire") < jobs
        with f.when(unfinished):
            spins[0] += 1
            # The thread that holds the last job may be waiting for this very core.
            f.either(spins[0] > _SPINS_BEFORE_YIELDING, idle)
        return unfinished

    def idle(for_long: bool) -> None:
        name, _, arguments = f.target.pause.removesuffix(")").partition("(")
        if for_long:
            give_way.call()
        else:
            f.do(f.intrinsic("void", name, *filter(None, [arguments])))

    f.repeat(poll)


def _linger(f: Function, latest: Pointer, ticket: Int, give_way: Pointer) -> None:
    """Keeps a helper awake for the next call, and off the GIL while its caller wants that."""
    yields = _variable(f, 0)

    def poll() -> Condition:
        waiting = (_load(latest, "monotonic") <= ticket) & (yields[0] < _YIELDS_BEFORE_SLEEPING)
        with f.when(waiting):
            give_way.call()
            yields[0] += 1
        return waiting

    f.repeat(poll)


def _update(counter: Pointer, operation: str, operand: Int, ordering: str) -> Int:
    """Atomic. The result is the value before."""
    instruction = f"atomicrmw {operation} {counter}, {operand} {ordering}"
    return counter.f.emit(Int, operand.type, instruction)


def _load(counter: Pointer, ordering: str) -> Int:
    word = counter.f.word_type
    return counter.f.emit(Int, word, f"load atomic {word}, {counter} {ordering}, align 8")
