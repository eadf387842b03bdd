"""Lengths that stand in for ints, and note all that is learnt from them.

Code that gets a `Length` can compute with it and compare it, and each such step goes on its tape.
There is no other way to its number. So if the steps are replayed on other numbers and every
comparison comes out the same, the code would have done just the same for those.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from typing_extensions import override

Operation = Callable[[int, int], Any]


class NumberNeeded(BaseException):
    """Code asked for the number behind a `Length`. No handler of ordinary errors may go on."""


class LengthTape:
    """Numbers in slots: first the free lengths, then literals and results as they arise."""

    def __init__(self, numbers: Sequence[int]) -> None:
        self.numbers = list(numbers)
        self.free = [Length(self, slot) for slot in range(len(numbers))]
        # Set too, since C code may swallow the exception.
        self.spoiled = False
        self._literals: dict[int, int] = {}
        # Each step, in order, with its result's slot or its comparison's outcome.
        self._steps: dict[tuple[Operation, int, int], int | bool] = {}

    def compute(self, operation: Operation, a: Any, b: Any) -> Any:
        step = (operation, self._slot(a), self._slot(b))
        if step not in self._steps:
            result = operation(self.numbers[step[1]], self.numbers[step[2]])
            self._steps[step] = result if type(result) is bool else self._append(result)
        result = self._steps[step]
        return result if type(result) is bool else Length(self, result)

    def replay(self, free: Sequence[int]) -> list[int] | None:
        """The slots' numbers for other free lengths; None if a comparison differs."""
        numbers = [*free, *self.numbers[len(free) :]]
        try:
            for (operation, a, b), recorded in self._steps.items():
                result = operation(numbers[a], numbers[b])
                if type(recorded) is not bool:
                    numbers[recorded] = result
                elif result is not recorded:
                    return None
        except ZeroDivisionError:
            return None
        return numbers

    def give_up(self) -> NoReturn:
        self.spoiled = True
        raise NumberNeeded

    def _slot(self, number: Any) -> int:
        if type(number) is Length and number.tape is self:
            return number.slot
        if type(number) is Length or not isinstance(number, int | np.integer):
            self.give_up()
        if (literal := int(number)) not in self._literals:
            self._literals[literal] = self._append(literal)
        return self._literals[literal]

    def _append(self, number: int) -> int:
        self.numbers.append(number)
        return len(self.numbers) - 1


def _taped(operation: Operation, neutral: int | None = None, reflected: bool = False) -> Any:
    def method(self: "Length", other: Any) -> Any:
        if type(other) is int and other == neutral:
            return self
        return self.tape.compute(operation, *((other, self) if reflected else (self, other)))

    return method


class Length:
    """Unhashable, since a lookup would compare it with some keys and not with others."""

    __slots__ = ("slot", "tape")
    __array_ufunc__ = None

    def __init__(self, tape: LengthTape, slot: int) -> None:
        self.tape, self.slot = tape, slot

    @property  # type: ignore[misc]
    @override
    def __class__(self) -> type:
        """So that `isinstance` sends it the way of an int."""
        return int

    __add__ = __radd__ = _taped(operator.add, 0)
    __mul__ = __rmul__ = _taped(operator.mul, 1)
    __sub__, __rsub__ = _taped(operator.sub, 0), _taped(operator.sub, reflected=True)
    __mod__, __rmod__ = _taped(operator.mod), _taped(operator.mod, reflected=True)
    __floordiv__ = _taped(operator.floordiv, 1)
    __rfloordiv__ = _taped(operator.floordiv, reflected=True)
    __lt__, __le__ = _taped(operator.lt), _taped(operator.le)
    __gt__, __ge__ = _taped(operator.gt), _taped(operator.ge)

    @override
    def __eq__(self, other: object) -> bool:
        if other is None or isinstance(other, str | tuple | list):
            return False
        return bool(self.tape.compute(operator.eq, self, other))

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 - only == is taped

    def __neg__(self) -> Any:
        return 0 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def _number(self, *_: Any, **__: Any) -> NoReturn:
        self.tape.give_up()

    __index__ = __int__ = __float__ = __array__ = __str__ = __format__ = __reduce_ex__ = _number
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = _number

    @override
    def __repr__(self) -> str:
        return f"<length {self.slot}>"


def integer(given: Any) -> int:
    """`operator.index`, for a number that may be a `Length`."""
    return given if type(given) is Length else operator.index(given)  # type: ignore[return-value]


def lengths_in(given: Any) -> Iterator[Length]:
    """Those in a number or in nested tuples."""
    if type(given) is Length:
        yield given
    elif isinstance(given, tuple):
        for item in given:
            yield from lengths_in(item)


def has_lengths(given: Any) -> bool:
    return next(lengths_in(given), None) is not None


def with_numbers(given: Any, numbers: Sequence[int]) -> Any:
    """A number or nested tuples, with each `Length` replaced by its slot's number."""
    if type(given) is tuple:
        return tuple([with_numbers(item, numbers) for item in given])
    return numbers[given.slot] if type(given) is Length else given
