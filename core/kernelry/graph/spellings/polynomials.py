"""Arithmetic multiplied out, so that the order and the grouping of a spelling do not matter.

    x * 0.5 * (1 + g)       {x: 0.5, x g: 0.5}
    (g * x + x) / 2         the same
    (x - m) / s * w + b     {x w / s: 1, m w / s: -1, b: 1}

`x`, `g`, `m` and `s` are the unknowns that the caller names. Any other value that does not follow
from them by arithmetic, as `w` and `b`, is a symbol too. Like terms are never added up: where they
cancel, the floats' rounding may be the point.
"""

from collections import Counter
from collections.abc import Iterator
from typing import TypeAlias

from kernelry.graph.ir import Graph, Node, Value
from kernelry.graph.spellings.numbers import ONE, Number, number_in

# Symbols, each with its power.
Term: TypeAlias = frozenset[tuple[Value, int]]
Polynomial: TypeAlias = dict[Term, Number]

ARITHMETIC = frozenset({"Add", "Sub", "Multiply", "RealDiv", "Neg", "Square", "Pow"})
_MAX_TERMS, _MAX_DEPTH, _MAX_READERS = 4, 8, 10
_MINUS_ONE: Polynomial = {Term(): Number(-1.0)}


def term(*powers: tuple[Value, int]) -> Term:
    total = Counter[Value]()
    for symbol, power in powers:
        total[symbol] += power
    return Term(pair for pair in total.items() if pair[1])


def equals(polynomial: Polynomial, exact: dict[Term, float]) -> bool:
    same_terms = polynomial.keys() == exact.keys()
    return same_terms and all(polynomial[key].stands_for(exact[key]) for key in exact)


def arithmetic_after(graph: Graph, value: Value) -> Iterator[Node]:
    """The first few nodes that compute on from `value`, nearest first."""
    values = [value]
    for each in values:
        for node in graph.consumers(each):
            if node and node.op in ARITHMETIC and node.output not in values:
                if len(values) > _MAX_READERS:
                    return
                values.append(node.output)
                yield node


class Expansion:
    """The polynomials of values, in some unknowns."""

    def __init__(self, graph: Graph, *unknowns: Value) -> None:
        self._graph = graph
        self._known = {value: _symbol(value) for value in unknowns}
        self._following = set(unknowns)

    def of(self, value: Value, depth: int = _MAX_DEPTH) -> Polynomial:
        if value not in self._known:
            self._known[value] = self._expanded(value, depth) or _symbol(value)
        return self._known[value]

    def _expanded(self, value: Value, depth: int) -> Polynomial | None:
        if number := number_in(value):
            return {Term(): number}
        node = self._graph.producer(value)
        if node is None or node.op not in ARITHMETIC or not depth:
            return None
        operands = [self.of(operand, depth - 1) for operand in node.operands()]
        if self._following.isdisjoint(node.operands()):
            return None
        self._following.add(value)
        result = _apply(node.op, operands[0], operands[-1])
        return result if result and len(result) <= _MAX_TERMS else None


def _symbol(value: Value) -> Polynomial:
    return {Term({(value, 1)}): ONE}


def _apply(op: str, a: Polynomial, b: Polynomial) -> Polynomial | None:
    if op in ("Add", "Sub"):
        other = b if op == "Add" else _product(b, _MINUS_ONE)
        return a | other if other and a.keys().isdisjoint(other) else None
    if op == "Pow":
        exponent = b[Term()].value if b.keys() == {Term()} else None
        if exponent == -1:
            return _inverse(a)
        return _product(_product(a, a), a) if exponent == 3 else None
    return _product(a, _MINUS_ONE if op == "Neg" else _inverse(b) if op == "RealDiv" else b)


def _inverse(a: Polynomial) -> Polynomial | None:
    if len(a) != 1:
        return None
    return {Term((x, -power) for x, power in key): c.inverse() for key, c in a.items()}


def _product(a: Polynomial | None, b: Polynomial | None) -> Polynomial | None:
    if a is None or b is None:
        return None
    # `x / x` is not 1 at 0.
    powers = {(x, power > 0) for key in a for x, power in key}
    if any((x, power < 0) in powers for key in b for x, power in key):
        return None
    result = {term(*s, *t): c.times(d) for s, c in a.items() for t, d in b.items()}
    return result if len(result) == len(a) * len(b) else None
