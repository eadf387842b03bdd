"""Polynomials with whole coefficients: the normal form in which equal formulas look the same.

    3 * x0 * x2 - x1 + 5    is    {(2, 0): 3, (1,): -1, (): 5}

A monomial lists the numbers of its variables in descending order. No coefficient is 0.
"""

from collections import Counter
from collections.abc import Iterable, Mapping

Monomial = tuple[int, ...]
Polynomial = Mapping[Monomial, int]


def total(terms: Iterable[tuple[Monomial, int]]) -> Polynomial:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in terms:
        sums[monomial] = sums.get(monomial, 0) + coefficient
    return {monomial: c for monomial, c in sums.items() if c}


def add(a: Polynomial, b: Polynomial, factor: int = 1) -> Polynomial:
    return total([*a.items(), *((monomial, c * factor) for monomial, c in b.items())])


def multiply(a: Polynomial, b: Polynomial) -> Polynomial:
    return total((tuple(sorted(m + n)[::-1]), c * d) for m, c in a.items() for n, d in b.items())


def quotient(a: Polynomial, b: Polynomial) -> Polynomial | None:
    """By long division. None if there is a remainder."""
    result, lead = {}, max(b)
    while a:
        top = max(a)
        rest = tuple((Counter(top) - Counter(lead)).elements())
        if len(rest) + len(lead) != len(top) or a[top] % b[lead]:
            return None
        result[rest] = a[top] // b[lead]
        a = add(a, multiply({rest: result[rest]}, b), -1)
    return result
