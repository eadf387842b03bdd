"""Random nestings of the transforms, against the same program in NumPy with Python's loops.

A program is a function of two vectors, `x` and `w`. Each wrapper makes another of it, in both
forms. NumPy's derivatives come from a complex step, or from finite differences around that.
"""

import numpy as np
import pytest

import kernelry as kr

ROWS = np.array([[0.3, -0.2], [-0.5, 0.4], [0.1, 0.6]])
V = np.array([0.7, -0.4])


@kr.custom_grad
def sine(x):
    """Without its rule, the gradient would be 0."""
    return kr.sin(kr.stop_gradient(x)), lambda dy: dy * kr.cos(x)


def slope(f, x, direction):
    if np.iscomplexobj(x):
        return (f(x + 1e-5 * direction) - f(x - 1e-5 * direction)) / 2e-5
    return f(x + 1e-30j * direction).imag / 1e-30


def jacobian(f, x, w):
    """Whether `x` is complex says that a complex step is already in use."""
    x = x + 0 * w
    return np.stack([slope(lambda x: f(x, w), x, unit) for unit in np.eye(2)], axis=1)


def scan(f, g):
    def traced(x, w):
        last, ys = kr.scan(lambda h, row: (f(h + row, w) / 2, h * row), x, ROWS, reverse=True)
        return last + ys[0]

    def plain(x, w):
        for row in ROWS[::-1]:
            x, y = g(x + row, w) / 2, x * row
        return x + y

    return traced, plain


def while_loop(f, g):
    def traced(x, w):
        steps = kr.where(x[0] > 0.2, 2, kr.where(x[1] > 0, 1, 0))
        return kr.while_loop(lambda s: s[0] < steps, lambda s: (s[0] + 1, f(s[1], w)), (0, x))[1]

    def plain(x, w):
        for _ in range(2 if x[0].real > 0.2 else int(x[1].real > 0)):
            x = g(x, w)
        return x

    return traced, plain


def cond(f, g):
    return (
        lambda x, w: kr.cond(x[0] > 0.05, f, lambda x, w: x * w + 1, x, w),
        lambda x, w: g(x, w) if x[0].real > 0.05 else x * w + 1,
    )


def vmap(f, g):
    return (
        lambda x, w: kr.vmap(f, (0, None))(x + ROWS, w).mean(0),
        lambda x, w: np.mean([g(x + row, w) for row in ROWS], 0),
    )


def vmap_of_weights(f, g):
    return (
        lambda x, w: kr.vmap(lambda w: f(x, w), 1, 1)((w + ROWS).T).mean(1),
        lambda x, w: np.mean([g(x, w + row) for row in ROWS], 0),
    )


def jit(f, g):
    return kr.jit(f), g


def grad(f, g):
    return kr.grad(lambda x, w: f(x, w) @ V), lambda x, w: V @ jacobian(g, x, w)


def grad_of_weights(f, g):
    return (
        lambda x, w: kr.vjp(lambda w: f(x, w), w)[1](x)[0],
        lambda x, w: x @ jacobian(lambda w, x: g(x, w), w, x),
    )


def jvp(f, g):
    return (
        lambda x, w: kr.jvp(lambda x: f(x, w), (x,), (w,))[1],
        lambda x, w: jacobian(g, x, w) @ w,
    )


def whole_jacobian(f, g):
    return lambda x, w: kr.jacobian(f)(x, w)[0], lambda x, w: jacobian(g, x, w)[0]


REVERSE = [grad, grad_of_weights]
DERIVATIVES = [*REVERSE, jvp, whole_jacobian]
OTHERS = [scan, while_loop, cond, vmap, vmap_of_weights, jit]


def nesting(rng):
    """Innermost first, with two derivatives at most, and no reverse one around a while_loop."""
    wrappers = []
    for _ in range(4):
        choices = OTHERS + DERIVATIVES * (sum(each in DERIVATIVES for each in wrappers) < 2)
        choices = [each for each in choices if each not in REVERSE or while_loop not in wrappers]
        wrappers.append(choices[rng.integers(len(choices))])
    return wrappers


@pytest.mark.parametrize("seed", range(40))
def test_a_random_nesting_matches_the_unrolled_program(seed):
    rng = np.random.default_rng(seed)
    f, g = lambda x, w: sine(x * w) + x[::-1] / 2, lambda x, w: np.sin(x * w) + x[::-1] / 2
    wrappers = nesting(rng)
    for wrapper in wrappers:
        f, g = wrapper(f, g)
    x, w = rng.uniform(-0.5, 1, (2, 2))
    with kr.use_backend("reference"):
        found = f(kr.asarray(x), kr.asarray(w)).numpy()
    names = " in ".join(each.__name__ for each in wrappers)
    np.testing.assert_allclose(found, g(x, w), rtol=1e-6, atol=1e-8, err_msg=names)
