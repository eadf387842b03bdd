"""Each function beside NumPy's of the same name: eagerly, under jit, and differentiated."""

import math

import numpy as np
import pytest

import kernelry as kr

_rng = np.random.default_rng(0)
X, Y = _rng.standard_normal((2, 3, 4, 5))
A = _rng.standard_normal((2, 4, 4))
ARRAYS = {
    "x": X,
    "y": Y,
    "v": X[0, 0],
    "u": np.tanh(Y),
    "a": A,
    "p": A @ A.mT + np.eye(4),
    "z": X + 1j * Y,
    "i": _rng.integers(-9, 10, (4, 5)),
    "j": _rng.integers(1, 5, (4, 5)),
    "m": X > 0,
}
ONE_ARGUMENT = (
    "sin cos tan asin acos atan sinh cosh asinh atanh sign ceil trunc round signbit isnan isinf "
    "isfinite positive reciprocal conj real imag"
)
CASES = [
    *(f"xp.{name}(u * 0.9)" for name in ONE_ARGUMENT.split()),
    *(f"xp.{name}(1.1 + abs(x))" for name in ("acosh", "log2", "log10")),
    *(
        f"xp.{name}(z)"
        for name in [
            "abs",
            "sign",
            "conj",
            "real",
            "imag",
            "sqrt",
            "expm1",
            "acos",
            "acosh",
            "asinh",
            "var",
        ]
    ),
    *(f"xp.{name}(x, y[0])" for name in ["atan2", "hypot", "logaddexp", "copysign", "remainder"]),
    *(f"xp.logical_{name}(m, i)" for name in ("and", "or", "xor")),
    "x // y, i // j, i % -j, i & j, i | 3, 5 ^ i, ~i, ~m, i << j, i >> j, xp.logical_not(i)",
    "xp.nextafter(x, y) - x > 0",
    "xp.clip(x, y, 1.0), xp.clip(i, 0, j), x.clip(-1, 1)",
    "x.sum(1), x.mean((0, 2), keepdims=True), x.max(0), x.min(), x.prod(-1), m.sum(), i.prod(0)",
    "x.std(1, ddof=1), x.var(), xp.var(x, axis=0, correction=2)",
    "x.round(2), (i * 7).round(-1), i.round(1), i.mean(dtype=xp.float64), x.swapaxes(0, -1)",
    "x.argmax(), x.argmin(1), xp.argmax(i, axis=0, keepdims=True), x.argmin(keepdims=True)",
    "m.all(0), m.any((1, 2)), xp.count_nonzero(i, axis=1), m[:0].all(), m[:0].any()",
    "x.cumsum(1), x.cumprod(2), i.cumsum(), (x * m).cumprod(1), (x * m).prod(0)",
    "xp.cumulative_sum(v, include_initial=True), xp.cumulative_prod(v, include_initial=True)",
    "xp.diff(x, axis=1, n=2, prepend=y, append=1.0), xp.diff(m)",
    "x.T, x.mT, x.transpose(1, 0, 2), x.reshape(6, -1), x.flatten(), x[:1].squeeze(), z.real",
    "xp.stack([x, y], axis=-2), *xp.unstack(x, axis=1), xp.moveaxis(x, (0, 1), (2, 0))",
    "xp.flip(x), xp.flip(x, axis=1), xp.roll(x, 7), xp.roll(x, (1, -2), axis=(0, 2))",
    "xp.repeat(x, 2), xp.repeat(x, [2, 0, 1], axis=0), xp.tril(x, k=1), xp.triu(x, k=-1)",
    "*xp.meshgrid(v, v[:2], v[:3]), *xp.meshgrid(v, v[:2], indexing='ij')",
    "*xp.broadcast_arrays(x[:, :1], v)",
    *(f"xp.pad(x, (1, 6), '{mode}')" for mode in ("edge", "reflect", "symmetric", "wrap")),
    "xp.pad(v, [(1, 2)], constant_values=x.sum()), xp.pad(i, 1, constant_values=7)",
    "xp.sort(x, axis=1), xp.argsort(i, stable=True), xp.take_along_axis(x[0], j - 3, axis=0)",
    "xp.searchsorted(xp.sort(i[0]), i, side='right'), xp.isin(i, j), xp.isin(i, j[:0])",
    "xp.searchsorted(v, y, sorter=xp.argsort(v)), xp.isin(j, 2, invert=True)",
    "xp.arange(5), xp.arange(9, -3, -4), xp.arange(0, 1, 0.3, dtype=xp.float64)",
    "xp.eye(3, 4, k=1, dtype=xp.int8), xp.full_like(i, 3), xp.zeros_like(m), xp.ones_like(z)",
    "xp.linspace(v[0], v[1], 4, endpoint=False), xp.linspace(0, 1, 7, dtype=xp.float64)",
    "xp.vecdot(z, z[0] + 1, axis=-2), xp.tensordot(x, y.T, axes=1)",
    "xp.tensordot(x, y, axes=((2, 0), (2, 0))), xp.tensordot(v, v, axes=0)",
    "xp.einsum('bij,bkj->bki', x, y), xp.einsum('bii->ib', a), xp.einsum('...ii', a)",
    "xp.einsum('ij,kj,kl,l', x[0], y[0], y[1], v), xp.einsum('ba', i), xp.einsum('ijk->', x)",
    "xp.einsum('...j,...j->...', x[:, :1], y[0]), xp.einsum('ij,ij->j', x[0, :1], y[0])",
    "xp.einsum('i,,j->ij', v, v[0], v), xp.einsum('iii->i', x[:, :3, :3])",
    "xp.einsum('bij,bkj->ik', m, ~m), xp.einsum('ij,kj', i, j)",
    "la.det(a), *la.slogdet(a), la.inv(a), la.solve(a, x[0]), la.solve(a, v[:4])",
    "la.det(z[..., :4]), *la.slogdet(z[..., :4]), la.inv(z[..., :4])",
    "la.cholesky(p), la.cholesky(p, upper=True), *la.eigh(p), la.eigvalsh(p)",
    "la.cholesky(z @ z.mT.conj()), abs(la.eigh(z @ z.mT.conj()).eigenvectors)",
    "*la.qr(x), *la.qr(z.mT), *la.svd(x, full_matrices=False), la.svdvals(z)",
    "la.eigvals(a) + 0j, la.eig(z[..., :4]).eigenvectors",
    "la.pinv(x), la.pinv(z), la.pinv(z.mT), la.matrix_rank(x.mT @ x)",
    "*(la.matrix_power(a, n) for n in (0, 1, 6, -3))",
    "la.trace(x, offset=1), *(la.diagonal(x, offset=k) for k in (-9, -1, 0, 2, 5))",
    "la.outer(v, v[:2]), la.cross(x, y[:, :1], axis=-3)",
    "*(la.vector_norm(x, axis=(0, 2), ord=o) for o in (0, 1, 2, 3, -1.5, inf, -inf))",
    "*(la.matrix_norm(z, ord=o, keepdims=True) for o in ('fro', 'nuc', 1, -1, 2, -2, inf))",
    "la.norm(x), la.norm(x, 1, (2, 0), True), la.norm(x, axis=1), la.norm(x[0], 2)",
    *(
        f"*(xp.fft.{name}(x, n=n, axis=1, norm=norm) for n, norm in SIZES)"
        for name in ("fft", "rfft", "ihfft")
    ),
    *(
        f"*(xp.fft.{name}(z, n=n, norm=norm) for n, norm in SIZES)"
        for name in ("ifft", "irfft", "hfft")
    ),
    "xp.fft.fftn(z), xp.fft.ifftn(z, s=(2, 7), axes=(2, 0)), xp.fft.rfftn(x), xp.fft.irfftn(z)",
    "xp.fft.fftshift(x), xp.fft.ifftshift(x, axes=2)",
]
DATA_DEPENDENT = [
    "*xp.nonzero(m), *xp.nonzero(i[0])",
    "*xp.unique_all(i), *xp.unique_counts(j), *xp.unique_inverse(m), xp.unique_all(x).values",
    "x[m], x[:, m[0]]",
    "xp.repeat(v, j[0])",
]
SIZES = [(None, "backward"), (3, "ortho"), (12, "forward")]
SINCE_NUMPY_2_1 = ("cumulative_sum", "unstack")


def evaluate(case, xp, arrays):
    if xp is np and any(name in case and not hasattr(np, name) for name in SINCE_NUMPY_2_1):
        pytest.skip("the oracle came with NumPy 2.1")
    names = {"xp": xp, "la": xp.linalg, "inf": math.inf, "SIZES": SIZES}
    return eval(f"[{case}]", names | arrays)


def assert_same(results, case, arrays=ARRAYS, tolerance=1e-9):
    for got, want in zip(results, evaluate(case, np, arrays), strict=True):
        assert isinstance(got, kr.Tensor)
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got.numpy() * 1, want * 1, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("case", CASES + DATA_DEPENDENT)
def test_values(case):
    assert_same(evaluate(case, kr, kr.tree_map(kr.asarray, ARRAYS)), case)


@pytest.mark.parametrize("case", CASES)
def test_under_jit(case):
    assert_same(kr.jit(lambda arrays: evaluate(case, kr, arrays))(ARRAYS), case)


@pytest.mark.parametrize("case", DATA_DEPENDENT)
def test_a_shape_cannot_depend_on_traced_data(case):
    with pytest.raises(kr.KernelryError, match=r"depends on data.*outside jit"):
        kr.jit(lambda arrays: evaluate(case, kr, arrays))(ARRAYS)


@pytest.mark.parametrize("case", CASES + DATA_DEPENDENT)
def test_gradients_match_differences_of_numpy(case, rng):
    moves = {k: rng.standard_normal(x.shape) for k, x in ARRAYS.items() if x.dtype.kind in "fc"}
    moves["z"] = moves["z"] + 1j * rng.standard_normal(X.shape)
    weights = [rng.standard_normal((2, *y.shape)) for y in evaluate(case, np, ARRAYS)]

    def loss(xp, t):
        arrays = {k: xp.asarray(x) for k, x in ARRAYS.items()}
        results = evaluate(case, xp, arrays | {k: arrays[k] + t * d for k, d in moves.items()})
        pairs = zip(results, weights, strict=True)
        return sum(xp.sum(xp.real(y * (w[0] + 1j * w[1]))) for y, w in pairs)

    expected = (loss(np, 1e-7) - loss(np, -1e-7)) / 2e-7
    slope = kr.grad(lambda t: loss(kr, t))(np.float64(0))
    assert float(slope) == pytest.approx(expected, rel=1e-5, abs=1e-5)


def test_composed_functions_run_on_every_backend(backend):
    case = (
        "x.std(1), xp.sort(x), xp.roll(xp.sin(x), 2), x[:, [1, 1], ::-2], x[x > 0], xp.tril(x), "
        "xp.einsum('bij,bkj->ik', x, x), la.svdvals(x), xp.fft.irfft(xp.fft.rfft(x))"
    )
    x = np.float32(X)
    results = evaluate(case, kr, {"x": kr.asarray(x)})
    assert {y.device for y in results} == {backend}
    assert_same(results, case, {"x": x}, tolerance=2e-5)


def test_full_factorizations():
    case = "*la.svd(x), *la.qr(x.mT, mode='complete')"
    assert_same(evaluate(case, kr, {"x": kr.asarray(X)}), case)
    with pytest.raises(kr.KernelNotFoundError, match="full_matrices=False"):
        kr.grad(lambda x: kr.linalg.svd(x).S.sum())(X)


def test_descending_order_is_stable():
    assert kr.argsort([1, 3, 1, 3], descending=True).tolist() == [1, 3, 0, 2]
    assert kr.sort([1, 3, 2], descending=True).tolist() == [3, 2, 1]


def test_frequencies():
    for n in (1, 4, 5):
        np.testing.assert_allclose(kr.fft.fftfreq(n, d=0.5), np.fft.fftfreq(n, 0.5), rtol=1e-6)
        np.testing.assert_allclose(kr.fft.rfftfreq(n, d=0.5), np.fft.rfftfreq(n, 0.5), rtol=1e-6)


def test_special_values():
    inf, nan = math.inf, math.nan
    assert kr.floor_divide([inf, 2.0, 7.0], [2.0, -inf, 2.0]).tolist() == [inf, 0, 3]
    assert kr.expm1(complex(inf, 0)).item() == inf
    assert kr.unique_counts([nan, 1.0, nan, 1.0]).counts.tolist() == [2, 1, 1]
    assert kr.isin([nan, 1.0, inf], [nan, 1.0]).tolist() == [False, True, False]
    assert kr.arange(2**62, 2**62 + 3).tolist() == [2**62, 2**62 + 1, 2**62 + 2]
    assert kr.clip(np.uint8([3, 200]), -5, 300).tolist() == [3, 200]
    assert kr.std(np.tile(np.float16([-300, 300]), 50_000)).item() == 300


@pytest.mark.parametrize("axes", [(0,), (0, 1), (1,), (0, 2), (1, 3), (0, 1, 3)])
@pytest.mark.parametrize("shape", [(3, 100_003, 2, 2), (2100, 2, 2, 130)])
def test_long_sums_across_rows_stay_accurate(shape, axes, rng):
    x = rng.random(shape, np.float32)
    np.testing.assert_allclose(kr.sum(x, axis=axes), x.sum(axes, np.float64), rtol=2e-6)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (kr.max, [1.0, 3.0, 3.0], [0, 0.5, 0.5]),
        (lambda x: kr.maximum(x, x), [2.0], [1]),
        (kr.abs, [-2.0, 0.0], [-1, 0]),
        (lambda x: kr.clip(x, 0, 6), [0.0, 3.0, 6.0], [0, 1, 0]),
        (lambda x: x**0 + x**2, [0.0, -3.0], [0, -6]),
        (lambda x: 0.0**x, [2.0], [0]),
        (kr.prod, [2.0, 0.0, 3.0], [0, 6, 0]),
        (kr.cumulative_prod, [2.0, 0.0, 3.0], [1, 8, 0]),
        (lambda x: kr.logaddexp(x, -math.inf), [1.0, -math.inf], [1, 0.5]),
        (kr.linalg.vector_norm, [0.0, 0.0], [0, 0]),
        (kr.linalg.eigvalsh, np.eye(2), np.eye(2)),
    ],
)
def test_gradients_at_ties_and_zeros(f, x, expected):
    np.testing.assert_allclose(kr.grad(lambda x: f(x).sum())(kr.asarray(x)), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("la.inv(a * 0)", "Solve: Singular matrix.*pinv"),
        ("la.cholesky(-p)", "not positive definite"),
        ("la.svd(a * inf)", "NaN or infinity"),
        ("la.det(x)", r"\(3, 4, 5\).*square"),
        ("la.solve(a, v)", "does not fit"),
        ("xp.einsum('ij,jk', x[0], x[0])", "'j' has lengths 5 and 4"),
        ("xp.einsum('ij->k', i)", "labels of the operands"),
        ("xp.einsum('ij', x)", "Name each axis"),
        ("xp.einsum('ij,jk', i)", "does not describe 1"),
        ("xp.stack([x, v])", "one shape"),
        ("xp.stack([])", "one or more"),
        ("xp.repeat(v, -1)", "none negative"),
        ("xp.arange(0, 5, 0)", "step other than 0"),
        ("xp.arange(300, dtype=xp.uint8)", "wider dtype"),
        ("xp.fft.rfft(z)", "complex128 is not supported"),
        ("xp.fft.fft(x, n=0)", "0 points"),
        ("xp.pad(x, 1, 'mirror')", "Valid choices"),
        ("xp.cumulative_sum(x)", "axis="),
        ("x & y", "float64 is not supported"),
    ],
)
def test_errors(case, message):
    with pytest.raises(kr.KernelryError, match=message):
        evaluate(case, kr, kr.tree_map(kr.asarray, ARRAYS))
