"""Symbolic integers, with which one trace serves many lengths.

    symbols = Symbols()
    n = symbols.add("n", 12)        # 12 is its hint: the number in the call that is being traced
    rows = (n + 3) // 4             # another Dim, whose hint is 3
    if rows > 2: ...                # true by the hints, and noted as a guard

Code learns of a Dim only by comparing it, so it would do just the same for any numbers that pass
the guards. `int(n)` is the guard `n == 12`. While a plan runs, its symbols are `bound` to that
call's numbers, and a Dim then acts as its number.

A Dim is a polynomial of atoms: the symbols, and functions of other Dims such as `//` and `min`.
Each polynomial is made once, so the same formula is the same object.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias, overload

import numpy as np
from typing_extensions import override

from kernelry.engine.data import polynomials
from kernelry.engine.data.polynomials import Polynomial

Numbers: TypeAlias = tuple[int, ...]
_LARGEST = 2**63
# The symbols of the plan that is running, and their numbers.
bound = ContextVar["tuple[Symbols | None, Numbers]"]("bound", default=(None, ()))


class _Atom(NamedTuple):
    """`function(*operands)`. A symbol has no function, and its place among the numbers."""

    function: Callable[..., int] | None
    operands: tuple[Any, ...]
    # How it prints, with `{}` for each operand.
    text: str
    hint: int
    low: int = -_LARGEST
    high: int = _LARGEST


class Guard(NamedTuple):
    a: Length
    relation: str
    b: Length
    # Who compared them.
    asker: str


class Symbols:
    """The free lengths of one trace, with all that has been computed and learnt from them."""

    def __init__(self) -> None:
        self.given: list[Dim] = []
        self.guards: list[Guard] = []
        self.asker = "the function"
        self.has_free = False
        # How far a choice that only gains speed may narrow a trace, which an export cannot redo.
        self.guards_for_speed: Literal["any", "needed", "none"] = "any"
        # For what is made once for all formulas that are the same.
        self.known: dict[Hashable, Any] = {}
        self._atoms: list[_Atom] = []
        self._shared: dict[Hashable, Dim] = {}

    def add(self, name: str, number: int, key: Hashable = (), least: int = 2) -> Length:
        """The next number. Those with one `key` share a symbol, and None keeps it fixed.

        So are 0 and 1, which ops and passes single out. A symbol may later be as small as `least`.
        """
        is_own = number > 1 and key is not None and key not in self._shared
        text, low = name.replace("{", "{{").replace("}", "}}"), least if is_own else -_LARGEST
        self.given.append(own := self._atom(_Atom(None, (len(self.given),), text, number, low)))
        length = own if is_own else self._shared.get(key, number) if number > 1 else number
        self.guards.append(Guard(own, *((">", least - 1) if is_own else ("==", length)), ""))
        self.has_free |= is_own
        if is_own and key != ():
            self._shared[key] = own
        return length

    def applied(
        self, function: Callable[..., int], text: str, operands: tuple[Length, ...], *bounds: int
    ) -> Dim:
        """Any function of lengths, with its least and greatest result if they are known."""
        if (key := (function, *operands)) not in self.known:
            hint = function(*map(Dim.hint, operands))
            self.known[key] = self._atom(_Atom(function, operands, text, hint, *bounds))
        return self.known[key]  # type: ignore[no-any-return]

    @property
    def is_arithmetic(self) -> bool:
        return all(atom.function in (None, *_SYMBOLIC) for atom in self._atoms)

    def _atom(self, atom: _Atom) -> Dim:
        self._atoms.append(atom)
        return self._of({(len(self._atoms) - 1,): 1})  # type: ignore[return-value]

    def _of(self, terms: Polynomial) -> Length:
        if not any(terms):
            return terms.get((), 0)
        if (key := frozenset(terms.items())) not in self.known:
            self.known[key] = Dim(self, terms)
        return self.known[key]  # type: ignore[no-any-return]

    def function(self, results: Sequence[Any]) -> Callable[[Numbers], tuple[Any, ...]]:
        """From the numbers to these lengths, and to whether these guards hold.

        It is written as Python, with each formula once, since it runs for every new length.
        """
        lines: dict[Any, str] = {}
        scope: dict[str, Any] = {}

        def code(x: Any) -> str:
            if type(x) is Guard:
                return f"{code(x.a)} {x.relation} {code(x.b)}"
            if type(x) is not Dim:
                return str(int(x))
            if x not in lines:
                products = (
                    "*".join([str(c)] * (c != 1 or not m) + [*map(atom, m)])
                    for m, c in x._terms.items()
                )
                lines[x] = f"d{id(x)} = {' + '.join(products)}"
            return f"d{id(x)}"

        def atom(i: int) -> str:
            function, operands, *_ = self._atoms[i]
            if function is None:
                return f"n[{operands[0]}]"
            if i not in lines:
                scope[f"f{i}"] = function
                lines[i] = f"a{i} = f{i}({', '.join(map(code, operands))})"
            return f"a{i}"

        returned = "".join(f"{code(x)}, " for x in results)
        exec("\n ".join(["def f(n):", *lines.values(), f"return ({returned})"]), scope)
        return scope.pop("f")  # type: ignore[no-any-return]

    def solved(self) -> Callable[[Length], Length] | None:
        """Rewrites a length without the symbols that a guard has shown to equal something else."""
        solutions: dict[int, Length] = {}
        done: dict[Dim, Length] = {}

        def rewritten(x: Length) -> Length:
            if type(x) is Dim and x not in done:
                done[x] = sum(_product(c, map(atom, m)) for m, c in x._terms.items())
            return done.get(x, x)  # type: ignore[arg-type]

        def atom(i: int) -> Length:
            function, operands, text, *_ = self._atoms[i]
            if function is None:
                return rewritten(solutions[i]) if i in solutions else self._of({(i,): 1})
            operands = tuple(map(rewritten, operands))
            if function in _SYMBOLIC or not has_dims(operands):
                return _SYMBOLIC.get(function, function)(*operands)
            return self.applied(function, text, operands)

        for a, relation, b, asker in self.guards[:]:
            if relation == "==" and asker and type(rest := rewritten(a - b)) is Dim:
                *others, (newest, *more) = sorted(rest._terms)
                c, is_alone = rest._terms[newest, *more], not any(newest in m for m in others)
                remainder = polynomials.quotient({m: rest._terms[m] for m in others}, {(): -c})
                if is_alone and not (more or self._atoms[newest].function or remainder is None):
                    solutions[newest] = self._of(remainder)
                    done.clear()
        return rewritten if solutions else None


def _product(result: Length, factors: Iterator[Length]) -> Length:
    for factor in factors:
        result *= factor
    return result


def _terms(x: Length) -> Polynomial:
    return x._terms if isinstance(x, Dim) else {(): x} if x else {}


def _bounds(x: Length) -> tuple[int, int]:
    return (x._low, x._high) if isinstance(x, Dim) else (x, x)


def _sum(s: Symbols, a: Length, b: Length, factor: int = 1) -> Length:
    return s._of(polynomials.add(_terms(a), _terms(b), factor))


def _quotient(s: Symbols, a: Length, b: Length) -> Length:
    if b == 0:
        raise ZeroDivisionError("integer division by zero")
    if (exact := polynomials.quotient(_terms(a), _terms(b))) is not None:
        return s._of(exact)
    if b < 0:
        return -a // -b
    if isinstance(b, int):
        if all(c < 0 for m, c in _terms(a).items() if m):
            return -((b - 1 - a) // b)
        # Whole multiples come out, so that (n - 1) // 2 + 1 and (n + 1) // 2 are one formula.
        if whole := {m: c // b for m, c in _terms(a).items() if c // b and not (m and c % b)}:
            return s._of(whole) + (a - s._of(whole) * b) // b
    corners = [x // max(y, 1) for x in _bounds(a) for y in _bounds(b)]
    return s.applied(operator.floordiv, "(({}) // ({}))", (a, b), min(corners), max(corners))


def _extreme(s: Symbols, a: Length, b: Length, pick: Any) -> Length:
    low, high = _bounds(a - b)
    if low >= 0 or high <= 0:
        return a if (low >= 0) is (pick is max) else b
    return s.applied(pick, pick.__name__ + "({}, {})", (a, b), *map(pick, _bounds(a), _bounds(b)))


def _compared(s: Symbols, a: Length, b: Length, relation: str, opposite: str) -> bool:
    low, high = _bounds(rest := a - b)
    holds = Dim.hint(rest) < 0 if relation == "<" else Dim.hint(rest) == 0
    if not (low == high or high < 0 or low > 0 or (low == 0 and relation == "<")):
        s.guards.append(Guard(a, relation if holds else opposite, b, s.asker))
    return holds


def _operator(plain: Any, formula: Any, *settings: Any, swapped: bool = False) -> Any:
    """A method that does `plain` on numbers, and remembers what `formula` makes of Dims."""

    def method(self: Dim, other: Any) -> Any:
        symbols, kind = self._symbols, type(other)
        if formula and bound.get()[0] is not symbols:
            if kind is not int and (kind is not Dim or other._symbols is not symbols):
                other = int(other) if isinstance(other, numbers.Integral) else other
            if type(other) in (int, Dim):
                key = (plain, other, self) if swapped else (plain, self, other)
                if key not in symbols.known:
                    symbols.known[key] = formula(symbols, *key[1:], *settings)
                return symbols.known[key]
        if not isinstance(other, Dim | numbers.Number | np.generic | np.ndarray):
            return NotImplemented
        pair = int(self), int(other) if type(other) is Dim else other
        return plain(*pair[:: -1 if swapped else 1])

    return method


def _operators(plain: Any, formula: Any = None, *settings: Any) -> tuple[Any, Any]:
    return _operator(plain, formula, *settings), _operator(plain, formula, *settings, swapped=True)


class _Arithmetic(Protocol):
    @overload
    def __call__(self, other: Length, /) -> Length: ...
    @overload
    def __call__(self, other: float, /) -> float | Dim: ...


class _Comparison(Protocol):
    def __call__(self, other: float | Dim, /) -> bool: ...


# The same function, with the types of the methods that it makes.
_arithmetic: Callable[..., tuple[_Arithmetic, _Arithmetic]] = _operators
_comparisons: Callable[..., tuple[_Comparison, _Comparison]] = _operators


class Dim:
    """A free length: a formula of symbols that computes, compares and prints like an integer.

    A comparison is answered for the call that is being traced, and what is built holds for the
    lengths that give the same answer. `int(dim)` thus ties it to one number; but while a compiled
    graph runs, that is the number in that call. As a key, a Dim matches only its own formula.
    """

    __slots__ = ("_evaluate", "_high", "_hint", "_low", "_symbols", "_terms")

    def __init__(self, symbols: Symbols, terms: Polynomial) -> None:
        self._symbols, self._terms = symbols, terms
        self._evaluate: Callable[[Numbers], Numbers] | None = None
        self._hint = self._low = self._high = 0
        for monomial, hint in terms.items():
            ends = [hint]
            for atom in map(symbols._atoms.__getitem__, monomial):
                hint, ends = hint * atom.hint, [x * y for x in ends for y in (atom.low, atom.high)]
            self._hint += hint
            self._low, self._high = self._low + min(ends), self._high + max(ends)

    __add__, __radd__ = _arithmetic(operator.add, _sum)
    __sub__, __rsub__ = _arithmetic(operator.sub, _sum, -1)
    __mul__, __rmul__ = _arithmetic(
        operator.mul, lambda s, a, b: s._of(polynomials.multiply(_terms(a), _terms(b)))
    )
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, _quotient)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda _, a, b: a - a // b * b)
    __divmod__, __rdivmod__ = _operators(divmod, lambda _, a, b: (a // b, a % b))
    __lt__, __gt__ = _comparisons(operator.lt, _compared, "<", ">=")
    __ge__, __le__ = _comparisons(operator.ge, lambda _, a, b: not a < b)
    __eq__ = _operator(operator.eq, _compared, "==", "!=")
    __hash__ = object.__hash__
    # So that NumPy's scalars leave their operators to it, and keep their dtypes.
    __array_priority__ = 1
    # These need the number.
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __pow__, __rpow__ = _operators(operator.pow)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __and__, __rand__ = _operators(operator.and_)
    _min: _Arithmetic = _operator(min, _extreme, min)
    _max: _Arithmetic = _operator(max, _extreme, max)

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Length:
        return 0 - self

    def __pos__(self) -> Dim:
        return self

    def __abs__(self) -> Length:
        return Dim.max(self, -self)

    def __index__(self) -> int:
        symbols, given = bound.get()
        if symbols is not self._symbols:
            self.__eq__(self._hint)  # notes the guard
            return self._hint
        self._evaluate = self._evaluate or symbols.function([self])
        return self._evaluate(given)[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(int(self), dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(int, name):
            raise AttributeError(f"A Dim has no attribute {name!r}.")
        return getattr(int(self), name)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)

    @override
    def __repr__(self) -> str:
        if bound.get()[0] is self._symbols:
            return str(int(self))
        text = ""
        for monomial, c in sorted(self._terms.items(), key=lambda term: (not term[0], term[0])):
            atoms = (self._symbols._atoms[i] for i in reversed(monomial))
            names = [atom.text.format(*atom.operands) for atom in atoms]
            text += (" - " if c < 0 else " + ") + "*".join(
                [str(abs(c))] * (abs(c) != 1 or not names) + names
            )
        return text[3:] if text[1] == "+" else f"-{text[3:]}"

    @staticmethod
    def hint(length: Length) -> int:
        """The number in the call that is being traced, for choices that are right at any length."""
        return length._hint if isinstance(length, Dim) else length

    @staticmethod
    def same(a: Any, b: Any) -> bool:
        """Whether two lengths, or tuples of them, are the same formulas. It adds no guard."""
        return hash(a) == hash(b) and bool(a == b)

    @staticmethod
    def is_one(length: Length) -> bool:
        """For a shortcut, where the other way is right at 1 too. Only the shortcut adds a guard."""
        return Dim.hint(length) == 1 and length == 1

    @overload
    @staticmethod
    def min(a: int, b: int) -> int: ...
    @overload
    @staticmethod
    def min(a: Length, b: Length) -> Length: ...
    @staticmethod
    def min(a: Length, b: Length) -> Length:
        """As a formula, where Python's own would compare them."""
        return a._min(b) if type(a) is Dim else b._min(a) if type(b) is Dim else min(a, b)

    @overload
    @staticmethod
    def max(a: int, b: int) -> int: ...
    @overload
    @staticmethod
    def max(a: Length, b: Length) -> Length: ...
    @staticmethod
    def max(a: Length, b: Length) -> Length:
        """As a formula, where Python's own would compare them."""
        return a._max(b) if type(a) is Dim else b._max(a) if type(b) is Dim else max(a, b)

    def guards_for_speed(self) -> str:
        """Which guards are worth a faster kernel: "any", only those it has "needed", or "none"."""
        return self._symbols.guards_for_speed

    def least(self) -> int:
        """A bound that holds with no further guard."""
        return self._low

    def last_step(self) -> tuple[str, Length, Length]:
        """For a compiler of formulas: "+", "*", "floordiv", "min" or "max", and its operands.

        A free length itself is "length", its place among them, and 0.
        """
        *others, (monomial, c) = self._terms.items()
        if others:
            return "+", self._symbols._of(dict(others)), self._symbols._of({monomial: c})
        if c != 1:
            return "*", self._symbols._of({monomial: 1}), c
        if len(monomial) > 1:
            return "*", self._symbols._of({monomial[1:]: 1}), self._symbols._of({monomial[:1]: 1})
        function, operands, *_ = self._symbols._atoms[monomial[0]]
        if function is None:
            return "length", operands[0], 0
        return function.__name__, operands[0], operands[1]

    @staticmethod
    def evaluator(lengths: Sequence[Length]) -> Callable[[], Numbers]:
        """A faster `tuple(map(int, lengths))`, to call while a compiled graph runs."""
        function = next(dims_in(tuple(lengths)), Dim(Symbols(), {}))._symbols.function(lengths)
        return lambda: function(bound.get()[1])


Length: TypeAlias = int | Dim
numbers.Integral.register(Dim)
_SYMBOLIC: dict[Any, Callable[..., Length]] = {
    operator.floordiv: operator.floordiv,
    min: Dim.min,
    max: Dim.max,
}
# `np.arange`, typed for Dims. NumPy needs their numbers, so it fixes them.
fixed_range: Callable[..., np.ndarray[Any, Any]] = np.arange


def with_numbers(symbols: Symbols, given: Numbers, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, during which `symbols` are bound to the `given` numbers."""
    token = bound.set(bound.get())
    try:
        bound.set((symbols, given))
        return function(*args)
    finally:
        bound.reset(token)


def integer(given: Any) -> Length:
    """`operator.index`, which leaves a Dim free."""
    return given if type(given) is Dim else operator.index(given)


def dims_in(given: Any) -> Iterator[Dim]:
    """Those in a number or in nested tuples."""
    if type(given) is Dim:
        yield given
    elif isinstance(given, tuple):
        for item in given:
            yield from dims_in(item)


def has_dims(given: Any) -> bool:
    return next(dims_in(given), None) is not None


def map_dims(convert: Callable[[Dim], Length], given: Any) -> Any:
    """A number or nested tuples, with each Dim converted."""
    if type(given) is tuple:
        return tuple([map_dims(convert, item) for item in given])
    return convert(given) if type(given) is Dim else given


def current(dim: Dim) -> Length:
    """Its number, if its plan is running."""
    return int(dim) if bound.get()[0] is dim._symbols else dim
