"""The function that runs a whole plan, on any number of threads.

A plan's words start with three for each step: its kernel, its number of jobs, and where its
arguments start.
"""

from typing import NamedTuple

from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Condition, Int, Pointer

STEP_WORDS = 3
_SPINS_BEFORE_YIELDING = 200


def counters_per_thread(steps: int) -> int:
    """With a cache line to spare, so that threads never share one."""
    return steps + 8


def _step(words: Pointer, index: Int) -> tuple[Pointer, Int, Pointer]:
    record = words.words_on(index * STEP_WORDS)
    return record[0].as_pointer(), record[1], words.words_on(record[2])


class SerialRunner(NamedTuple):
    """`run(words, first_step, end_step, bases)`, for a runtime without threads."""

    target: Target

    def source(self) -> str:
        f = Function(self.target, (Pointer, Int, Int, Pointer))
        words, first, end, bases = f.parameters
        with f.loop(first, end, may_skip=True) as step:
            kernel, jobs, arguments = _step(words, step.index)
            with f.loop(0, jobs) as job:
                kernel.call(arguments, bases, job.index, f.integer(0))
        return str(f)


class ThreadedRunner(NamedTuple):
    """`run(words, steps, bases, counters, thread, threads, give_way, after_step)`.

    Each thread starts on its own share of a step's jobs, so that data stays in its cache from
    step to step, and then helps with the others'. No thread is ever waited for unless it holds a
    job, so one can finish the plan alone. `counters` starts as zeros: a row for finished jobs,
    then one for each thread's share. `after_step` may be null.
    """

    target: Target

    def source(self) -> str:
        f = Function(self.target, (Pointer, Int, Pointer, Pointer, Int, Int, Pointer, Int))
        words, steps, bases, counters, thread, threads, give_way, after_step = f.parameters
        row = steps + counters_per_thread(0)
        tally = f.stack(2)
        with f.loop(0, steps, may_skip=True) as step:
            kernel, jobs, arguments = _step(words, step.index)
            finished = counters.words_on(step.index)
            tally[0] = 0
            with f.loop(thread, thread + threads) as turn:
                owner = (turn.index < threads).select(turn.index, turn.index - threads)
                start, stop = (_share_start(jobs, i, threads) for i in (owner, owner + 1))
                taken = finished.words_on((owner + 1) * row)

                def claim() -> Condition:
                    job = start + _fetch_add(taken, f.integer(1), "monotonic")
                    with f.when(job < stop):
                        kernel.call(arguments, bases, job, thread)
                        tally[0] += 1
                    return job + 1 < stop

                with f.when(start + _load(taken, "monotonic") < stop):
                    f.repeat(claim)
            _fetch_add(finished, tally[0], "release")
            _wait(f, finished, jobs, tally, give_way)
            with f.when(after_step > 0):
                after_step.as_pointer().call()
        return str(f)


def _share_start(jobs: Int, thread: Int, threads: Int) -> Int:
    return (jobs * thread + threads - 1) // threads


def _wait(f: Function, finished: Pointer, jobs: Int, spins: Pointer, give_way: Pointer) -> None:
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

    spins[0] = 0
    f.repeat(poll)


def _fetch_add(counter: Pointer, amount: Int, ordering: str) -> Int:
    return counter.f.emit(Int, amount.type, f"atomicrmw add {counter}, {amount} {ordering}")


def _load(counter: Pointer, ordering: str) -> Int:
    word = counter.f.word
    return counter.f.emit(Int, word, f"load atomic {word}, {counter} {ordering}, align 8")
