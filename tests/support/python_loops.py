"""NumPy, with kernelry's loops and updates as plain Python. It stands in for `kr` as an oracle."""

import numpy as np

import kernelry as kr


def __getattr__(name):
    return getattr(np, name)


def scan(f, init, xs=None, *, length=None, reverse=False):
    carry, ys = init, {}
    for i in range(len(xs) if length is None else length)[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, None if xs is None else xs[i])
    return carry, kr.tree_map(lambda *rows: np.stack(rows), *(ys[i] for i in sorted(ys)))


def while_loop(condition, body, carry):
    while condition(carry):
        carry = body(carry)
    return carry


def cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def dynamic_slice(x, start, length):
    return x[start : start + length]


def dynamic_update(x, update, start):
    return np.concatenate([x[:start], update, x[start + len(update) :]])
