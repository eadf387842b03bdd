"""Every op's gradient rule against central differences in float64, on the op's own samples."""

import math

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input, map_inputs
from kernelry.engine.execution.dispatch import as_tuple
from kernelry.engine.registry.ops import op_named
from kernelry.testing import samples
from support.routes import BUILT_IN

STEP = 1e-6
TOLERANCE = 1e-6
# Ops from floats to floats that have no rule on purpose.
WITHOUT_RULE = {"StopGradient"}
# Those that are differentiated through their decompositions.
BY_PIECES = {"MaxPoolGrad", "NonMaxSuppression", "TreeEnsemble", "Dequantize", "MatMulNBits"}
BY_PIECES |= {"UpdateCache"}
# Their samples' graphs are for float32 alone. `test_loops.py` has their rules.
NESTED = {"Scan", "While", "Cond", "CustomGrad"}
# Ops whose results, or whose inputs, are never floats.
DISCRETE = {
    *("Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual"),
    *("IsFinite", "IsInf", "SignBit", "All", "Any", "ArgMax", "ArgMin", "ArgSort", "SearchSorted"),
    *("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor", "LeftShift", "RightShift"),
    *("RandomPermutation", "RandomSplit", "RandomStandardNormal", "RandomUniformInt"),
    *("Quantize", "IntegerMatMul", "QuantizedMatMul"),
    *("QuantizedConv2D", "QuantizedDepthwiseConv2D"),
}
# A sample may lie outside its op's domain. It is moved by the first of these that brings it in.
INTO_DOMAIN = (lambda x: x, lambda x: np.abs(x) + 1.1, lambda x: 0.5 + 0.4 * np.sin(x))


def widened(dtype):
    return np.result_type(dtype, np.float64) if dtype.kind in "fc" else dtype


def ordinary(x, rng):
    """Away from ties and kinks, and without the extreme values at which a step tells nothing."""
    kept = (x == 0) | ((np.abs(x) > 1e-5) & (np.abs(x) < 50))
    return np.where(kept, x, 3 * rng.standard_normal(x.shape)) + rng.uniform(0.1, 0.11, x.shape)


class Problem:
    """A sample as a scalar function of real float64 arrays: two for each complex input."""

    def __init__(self, name, inputs, attrs, rng):
        self.name, self.inputs = name, inputs
        self.attrs = {k: widened(v) if isinstance(v, np.dtype) else v for k, v in attrs.items()}
        parts = [
            part
            for x in each_input(inputs)
            for part in {"f": [x], "c": [x.real, x.imag]}.get(x.dtype.kind, [])
        ]
        usual = [ordinary(np.float64(x), rng) for x in parts]
        for move in INTO_DOMAIN:
            self.point = [np.asarray(move(x)) for x in usual]
            outputs = self.outputs(self.point)
            if all((np.abs(y.numpy()) < 1e15).all() for y in outputs):
                break
        else:
            self.point = []
        self.weights = [rng.standard_normal(y.shape) for y in outputs]

    def outputs(self, point):
        """The op's inexact results, as real tensors."""
        parts = map(kr.asarray, point)

        def given(x):
            if x.dtype.kind == "c":
                return next(parts) + 1j * next(parts)
            return next(parts) if x.dtype.kind == "f" else x

        results = as_tuple(kr.run_kernel(self.name, map_inputs(given, self.inputs), self.attrs))
        real = [y for y in results if y.dtype.kind == "f"]
        return real + [f(y) for y in results if y.dtype.kind == "c" for f in (kr.real, kr.imag)]

    def loss(self, point):
        # Not linear, so that the gradient which reaches the op depends on its inputs too.
        pairs = zip(self.outputs(point), self.weights, strict=True)
        return sum(kr.sum(w * (y + kr.sqrt(1 + y * y) / 2)) for y, w in pairs)


def problems(name, rng, most=math.inf):
    cases = list(enumerate(samples(name)))
    for index, (inputs, attrs) in cases[:: 1 + int(len(cases) / most)]:
        if any(x.dtype.kind in "fc" for x in each_input(inputs)):
            problem = Problem(name, inputs, attrs, rng)
            if problem.point and problem.weights:
                yield index, problem


def check(f, point, rng, label):
    """Along a random direction in each array alone, so that no gradient hides behind another."""
    value, gradients = kr.value_and_grad(f)(point)
    for i, (x, gradient) in enumerate(zip(point, gradients, strict=True)):
        assert (gradient.shape, gradient.dtype) == (x.shape, x.dtype), label
        direction = rng.standard_normal(x.shape)
        terms = gradient.numpy() * direction
        scale = np.sqrt(np.square(terms).sum()) + 1
        # A step may cross a kink or be too long for the curvature; a shorter one loses digits.
        for step in (STEP, STEP / 32):
            ahead, behind = (
                float(f([*point[:i], x + sign * step * direction, *point[i + 1 :]]))
                for sign in (1, -1)
            )
            error = abs((ahead - behind) / (2 * step) - terms.sum())
            allowed = TOLERANCE * scale + 2e-15 * abs(float(value)) / step
            if error <= allowed:
                break
        assert error <= allowed, f"{label}, array {i}: off by {error:.3g} at scale {scale:.3g}"


def test_only_the_listed_ops_have_no_rule():
    lacking = {name for name in BUILT_IN if op_named(name).grad is None}
    assert lacking == WITHOUT_RULE | BY_PIECES | NESTED | DISCRETE


@pytest.mark.parametrize("name", sorted(DISCRETE))
def test_a_discrete_op_has_no_sample_to_differentiate(name):
    assert samples(name)
    for inputs, attrs in samples(name):
        with kr.use_backend("reference"):
            results = as_tuple(kr.run_kernel(name, inputs, attrs))
        sides = each_input(inputs), results
        assert not all(any(x.dtype.kind in "fc" for x in side) for side in sides)


@pytest.mark.parametrize("name", sorted(BUILT_IN - WITHOUT_RULE - NESTED - DISCRETE))
def test_first_and_second_derivatives(name, rng):
    with kr.use_backend("reference"):
        cases = list(problems(name, rng))
        assert cases, "no sample exercises the rule"
        for index, problem in cases:
            check(problem.loss, problem.point, rng, f"sample {index}")
        # A rule is made of ops that are checked themselves, so some of the samples will do.
        for index, problem in cases[:: 1 if len(cases) < 12 else 4]:
            weights = [rng.standard_normal(x.shape) for x in problem.point]

            def slope(point, problem=problem, weights=weights):
                gradients = kr.grad(problem.loss)(point)
                return sum(kr.sum(g * w) for g, w in zip(gradients, weights, strict=True))

            check(slope, problem.point, rng, f"sample {index}, second order")


@pytest.mark.parametrize("name", sorted(BUILT_IN - WITHOUT_RULE - NESTED - DISCRETE))
def test_forward_derivatives(name, rng):
    with kr.use_backend("reference"):
        for index, problem in problems(name, rng, most=5):
            pairs = [(x, rng.standard_normal(x.shape)) for x in problem.point]
            value, slope = map(
                float, kr.jvp(problem.loss, (problem.point,), ([d for _, d in pairs],))
            )
            for step in (STEP, STEP / 32):
                ahead, behind = (
                    float(problem.loss([x + sign * step * d for x, d in pairs])) for sign in (1, -1)
                )
                error = abs((ahead - behind) / (2 * step) - slope)
                allowed = TOLERANCE * (abs(slope) + 1) + 2e-15 * abs(value) / step
                if error <= allowed:
                    break
            assert error <= allowed, f"sample {index}: {slope} is off by {error:.3g}"
