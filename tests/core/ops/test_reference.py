"""`reference` judges the other backends, so here its kernels meet oracles from outside."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import map_inputs
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.testing import samples
from support.kernel_definitions import DEFINITIONS
from support.oracles import assert_close
from support.routes import BUILT_IN

TOLERANCE = 1e-11


def adjoint(x):
    return x.mT.conj()


def from_lower(x):
    below = np.tril(x, -1)
    return below + adjoint(below) + x.real * np.eye(x.shape[-1])


def orthonormal(q):
    return adjoint(q) @ q, np.broadcast_to(np.eye(q.shape[-1]), q.shape[:-2] + q.shape[-1:] * 2)


def svd_equations(u, s, vh, x, full_matrices):
    count = s.shape[-1]
    yield (u[..., :count] * s[..., None, :]) @ vh[..., :count, :], x
    yield s, -np.sort(-abs(s))
    yield from (orthonormal(u), orthonormal(adjoint(vh)))


# These results are not unique, or have no short formula. Each gives pairs that must be equal.
EQUATIONS = {
    "Solve": lambda x, a, b: [(a @ x, b)],
    "Cholesky": lambda low, x: [(low @ adjoint(low), from_lower(x)), (low, np.tril(low))],
    "Qr": lambda q, r, x, complete: [(q @ r, x), (r, np.triu(r)), orthonormal(q)],
    "Eig": lambda w, v, x: [
        (x @ v, v * w[..., None, :]),
        (w.sum(-1), np.trace(x, 0, -2, -1)),
        ((abs(v) ** 2).sum(-2), np.ones(w.shape)),
    ],
    "Eigh": lambda w, v, x: [
        (from_lower(x) @ v, v * w[..., None, :]),
        (w, np.sort(w)),
        orthonormal(v),
    ],
    "Svd": svd_equations,
}


def calls(kernel):
    """For each sample, in float64: its inputs and attributes by name, and the results."""

    def widened(x):
        is_fixed = kernel.startswith("Quantized")  # a multiplier is float32 by definition
        return x if is_fixed or x.dtype.kind not in "fc" else x.astype(np.result_type(x, float))

    def widened_body(body):
        def replayed(*xs):
            known = dict(zip(body.inputs, xs, strict=True))
            for node in body.nodes:
                inputs = map_inputs(
                    lambda x: widened(x.constant) if x.is_constant else known[x], node.inputs
                )
                known[node.output] = kr.run_kernel(node.op, inputs, node.attrs)
            return [known[y] for y in body.outputs]

        return kr.graph.trace(replayed, *(widened(np.zeros(*x.spec)) for x in body.inputs))

    assert samples(kernel)
    for given, plain in samples(kernel):
        inputs = map_inputs(widened, given)
        attrs = {k: widened_body(x) if type(x) is kr.graph.Graph else x for k, x in plain.items()}
        with kr.use_backend("reference"):
            results = as_tuple(kr.run_kernel(kernel, inputs, attrs))
        yield {**inputs, **attrs}, [y.numpy() for y in results]


def test_every_kernel_has_an_oracle():
    # test_random.py has those of the random kernels.
    expected = {name for name in BUILT_IN if not name.startswith("Random")}
    assert {*DEFINITIONS, *EQUATIONS} == expected


@pytest.mark.filterwarnings("ignore:Mean of empty slice")
@pytest.mark.parametrize("kernel", DEFINITIONS)
def test_samples_match_the_definition(kernel):
    for call, results in calls(kernel):
        with np.errstate(all="ignore"):
            expected = as_tuple(DEFINITIONS[kernel](**call))
        for got, want in zip(results, map(np.asarray, expected), strict=True):
            assert got.shape == want.shape
            if got.dtype.kind in "fc":
                # A sum that cancels keeps the rounding errors of terms of the usual size.
                sizes = abs(want[np.isfinite(want)])
                usual = np.median(sizes) if sizes.size else 0
                np.testing.assert_allclose(got, want, rtol=TOLERANCE, atol=1e-13 * usual)
            else:
                np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("kernel", EQUATIONS)
def test_samples_satisfy_the_equations(kernel):
    for call, results in calls(kernel):
        for left, right in EQUATIONS[kernel](*results, **call):
            assert_close(left, right, TOLERANCE)
