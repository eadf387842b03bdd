"""`vmap` of every op against a Python loop, on the op's own samples."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.autodiff.tape import named_like
from kernelry.engine.data.spec import each_input
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.registry.ops import op_named
from kernelry.testing import samples
from support.routes import BUILT_IN

SIZE = 3
# Only these have no rule and no pieces for some operands, so that their batch is a loop.
LOOPED = {"SearchSorted", "NonMaxSuppression", "Scan", "While"}
LOOPED |= {name for name in BUILT_IN if name.startswith("Random")}
# Integers that are not data: a change could make the call invalid or endless.
FIXED = {"nodes", "roots", "starts", "lengths"}


@pytest.fixture(autouse=True)
def on_reference():
    with kr.use_backend("reference"):
        yield


def chosen_samples(name, rng):
    """All of an op's own shapes and attributes, but few of a family's."""
    cases = samples(name)
    most = 4 if op_named(name).traits.kind == "elementwise" else 12
    return [cases[i] for i in rng.permutation(len(cases))[:most]]


def kernel(name, inputs, attrs):
    return lambda *given: as_tuple(kr.run_kernel(name, named_like(inputs, given), attrs))


def examples(key, x, rng):
    """Three of them, which differ and stay in the op's domain."""
    if key in FIXED or not x.size:
        return np.stack([x] * SIZE)
    if x.dtype.kind in "fc":
        return np.stack([x * x.dtype.type(scale) for scale in (1, 0.75, 0.5)])
    if x.ndim == 0:
        return np.stack([x, ~x if x.dtype == bool else x // 2, x])
    return np.stack([x, *(rng.permutation(x.ravel()).reshape(x.shape) for _ in range(SIZE - 1))])


def subsets(count, rng):
    alone = [tuple(i == j for j in range(count)) for i in range(count)]
    return {(True,) * count, *alone, tuple(map(bool, rng.integers(2, size=count)))} - {
        (False,) * count
    }


@pytest.mark.parametrize("name", sorted(BUILT_IN))
def test_vmap_matches_a_loop(name, rng):
    for inputs, attrs in chosen_samples(name, rng):
        f, operands = kernel(name, inputs, attrs), list(each_input(inputs))
        keys = [key for key, given in inputs.items() for _ in each_input({key: given})]
        with np.errstate(all="ignore"):
            batches = [examples(key, x, rng) for key, x in zip(keys, operands, strict=True)]
        for varies in sorted(subsets(len(operands), rng)):
            given = [b if v else x for b, x, v in zip(batches, operands, varies, strict=True)]
            with kr.profile() as profile:
                found = kr.vmap(f, [0 if v else None for v in varies])(*given)
            if varies[0] and not any(varies[1:]) and name not in LOOPED:
                assert "Scan" not in str(profile)
            rows = [
                f(*(x[i] if v else x for x, v in zip(given, varies, strict=True)))
                for i in range(SIZE)
            ]
            for y, column in zip(found, zip(*rows, strict=True), strict=True):
                expected = np.stack([row.numpy() for row in column])
                assert (y.shape, y.dtype) == (expected.shape, expected.dtype), (attrs, varies)
                # Pieces and other products round differently.
                digits = 50 * np.finfo(y.dtype).eps if y.dtype.kind in "fc" else 0
                scale = np.abs(expected[np.isfinite(expected)]).max(initial=1) if digits else 0
                np.testing.assert_allclose(
                    y.numpy(), expected, digits, digits * scale, err_msg=f"{attrs}, {varies}"
                )
