"""A Dim computes as its number would, for all numbers that pass its guards."""

import itertools
import pickle
import random

import pytest

from kernelry.engine.data.dims import Symbols, with_numbers
from kernelry.graph import Dim

OPERATIONS = [
    *(lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b, lambda a, b: abs(a) - b),
    *(lambda a, b: a // (b or 3), lambda a, b: a % (b or 5), lambda a, b: -(-a // 4) * b),
    *(min, max, Dim.min, Dim.max, lambda a, b: a if a == b else b + 1),
]


def formula(seed, *given):
    rng, terms = random.Random(seed), [*given, 2, -3, 7]
    for _ in range(6):
        terms.append(rng.choice(OPERATIONS)(rng.choice(terms[::-1][:3]), rng.choice(terms)))
    return terms[-3:]


def test_random_formulas_are_right_wherever_their_guards_hold():
    reused = 0
    for seed in range(300):
        symbols = Symbols()
        results = formula(seed, symbols.add("a", 2 + seed % 7), symbols.add("b", 2 + seed % 5))
        guards, numbers = symbols.function(symbols.guards), symbols.function(results)
        for pair in itertools.product(range(9), repeat=2):
            try:
                holds = all(guards(pair))
            except ZeroDivisionError:
                continue
            assert not holds or [*numbers(pair)] == formula(seed, *pair), (seed, pair)
            reused += holds
    assert reused > 300 * 20


def test_equal_formulas_are_one_object_and_need_no_guard():
    symbols = Symbols()
    n, m = symbols.add("n", 12), symbols.add("m", 12)
    assert (n - 1) // 2 + 1 is (n + 1) // 2
    assert {(n + m) * (n - m): "found"}[n * n - m * m] == "found"
    assert n * m * 4 // m == 4 * n > n
    assert not Dim.same(n, m)
    assert len(symbols.guards) == 2  # that neither is 0 or 1
    assert f"{2 * n * m - n + 3}" == "-n + 2*n*m + 3"


@pytest.mark.parametrize("use", [int, float, range, lambda n: n / 2, pickle.dumps])
def test_what_needs_the_number_holds_for_it_alone(use):
    symbols = Symbols()
    use(symbols.add("n", 12))
    holds = symbols.function(symbols.guards)
    assert [n for n in range(30) if all(holds((n,)))] == [12]


def test_while_a_plan_runs_a_dim_is_that_calls_number():
    symbols = Symbols()
    rows = symbols.add("n", 12) * 2
    assert with_numbers(symbols, (5,), lambda: (int(rows), rows + 1, rows < 11)) == (10, 11, True)
    assert len(symbols.guards) == 1
