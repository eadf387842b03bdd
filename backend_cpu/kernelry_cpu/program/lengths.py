"""Lowering with free lengths. A size, a stride or a count of jobs may be a `Dim`.

Each comparison of one is a guard, and a length that fails it builds the plan again. So sizes are
computed with `smaller` and `larger`, and what only affects speed is chosen by the `hint`.
"""

from collections.abc import Iterable
from typing import TypeAlias

from typing_extensions import TypeIs

from kernelry.graph import Dim

__all__ = [
    "Dim",
    "Length",
    "Numbers",
    "divides",
    "hint",
    "is_free",
    "is_one",
    "larger",
    "may_pad",
    "reaches",
    "same",
    "smaller",
    "typical",
]

Length: TypeAlias = int | Dim
# Axes, permutations, and shapes that are never free.
Numbers: TypeAlias = tuple[int, ...]

hint, same, is_one, smaller, larger = Dim.hint, Dim.same, Dim.is_one, Dim.min, Dim.max


def is_free(length: object) -> TypeIs[Dim]:
    return type(length) is Dim


def divides(divisor: Length, length: Length) -> bool:
    """Whether it does at every length."""
    return same(length % divisor, 0)


def may_pad(paddings: Iterable[Iterable[Length]]) -> bool:
    return not all(same(length, 0) for pair in paddings for length in pair)


def reaches(length: Length, least: Length) -> bool:
    """Whether to take a faster way that needs `length >= least`. The other must suit any length.

    The two ranges overlap, so that lengths near the limit do not each build a plan.
    """
    if is_free(length):
        guards, is_short = length.guards_for_speed(), hint(length) < 2 * least
        if guards == "none" or (guards == "needed" and is_short):
            return length.least() >= least
        if is_short:
            return not length < 16 * least
    return length >= least


def typical(length: Length, spread: int) -> int:
    """The hint, for a choice that is good for lengths up to `spread` times smaller or larger."""
    number = hint(length)
    if is_free(length) and length.guards_for_speed() != "any":
        return number
    return number if number // spread <= length <= number * spread else 0
