"""Cutting a step into jobs. Costs are in multiply-adds, or the like for other work."""

from typing import overload

from kernelry_cpu.program.lengths import Length, larger, smaller

# What moving an element costs.
MOVE_COST = 16
# Enough jobs that a thread which falls behind can be helped.
_JOBS_PER_THREAD = 8
# Less than this is not worth the cost of claiming a job.
_SMALLEST_JOB = 1 << 17
# A longer one keeps the other threads waiting at the end of its step.
_LONG_JOB = 1 << 24
# Ctrl-C takes effect between jobs.
_LARGEST_JOB = 1 << 32


def wanted_jobs(cost: Length, threads: int) -> Length:
    most = 1 if threads == 1 else larger(threads * _JOBS_PER_THREAD, cost // _LONG_JOB)
    return larger(larger(1, smaller(most, cost // _SMALLEST_JOB)), cost // _LARGEST_JOB)


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Length, b: Length) -> Length: ...
def ceil_div(a: Length, b: Length) -> Length:
    return -(-a // b)


@overload
def round_up(size: int, multiple: int) -> int: ...
@overload
def round_up(size: Length, multiple: Length) -> Length: ...
def round_up(size: Length, multiple: Length) -> Length:
    return ceil_div(size, multiple) * multiple


@overload
def even_share(length: int, most: int, multiple: int = 1) -> int: ...
@overload
def even_share(length: Length, most: Length, multiple: Length = 1) -> Length: ...
def even_share(length: Length, most: Length, multiple: Length = 1) -> Length:
    """The size of the fewest equal blocks, of about `most` at most, that cover `length`."""
    return round_up(ceil_div(length, ceil_div(length, larger(most, multiple))), multiple)
