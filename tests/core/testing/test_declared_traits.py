"""The kit holds an op to its traits."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input
from kernelry.testing.cases import samples
from kernelry.testing.traits import broken_trait
from support.routes import BUILT_IN

AXES = {"axes": (0, 1), "keep_dims": False}
REDUCTION = {"kind": "reduction", "attrs": AXES}
JOINT = {"kind": "elementwise", "properties": ["jointly_linear"]}


def having(name, **others):
    return {"properties": [name], **others}


def over(function):
    return lambda x, axes, keep_dims: function(x, axis=axes, keepdims=keep_dims)


def weighted_sum(x, axes, keep_dims):
    return over(np.sum)(x * np.arange(x.shape[0])[:, None, None], axes, keep_dims)


def unbroadcast(a, b):
    shape = np.broadcast_shapes(a.shape, b.shape)
    return np.resize(a, shape) + np.resize(b, shape)


# The traits, a function that has them, and one that does not.
CASES = {
    "elementwise": ({"kind": "elementwise"}, np.tanh, lambda x: x - x.mean()),
    "broadcasting": ({"kind": "elementwise"}, lambda a, b: a + b, unbroadcast),
    "commutative": ({"commutative": True}, lambda a, b: a * b, lambda a, b: a - b),
    "reduction": (REDUCTION, over(np.median), weighted_sum),
    "movement": ({"kind": "movement"}, np.flip, lambda x: x * 1.00001),
    "picks": (having("picks"), np.sort, lambda x: np.cumsum(x, 0)),
    "nonnegative": (having("nonnegative"), np.cosh, np.sinh),
    "idempotent": (having("idempotent"), np.sign, np.tanh),
    "shifts": (having("shifts"), lambda x: x + 1, np.flip),
    "stepwise": (having("stepwise", **REDUCTION), over(np.max), over(np.median)),
    "rowwise": (having("rowwise"), lambda x: x - x.max(-1, keepdims=True), np.sort),
    "rows apart": (having("rowwise"), np.exp, lambda x: x - x.max()),
    "any_layout": (having("any_layout"), np.flip, np.sort),
    "jointly": (JOINT, lambda a, b: a - 2 * b, lambda a, b: np.hypot(a, b)),
    "linear": ({"scaling": "linear"}, np.negative, np.abs),
    "positive": ({"scaling": "positive"}, np.abs, lambda x: np.cumsum(x, 0)),
}


@pytest.mark.parametrize("case", CASES)
def test_a_trait_passes_only_if_it_is_true(declare_op, case):
    traits, honest, false = CASES[case]
    names = ("a", "b") if case in ("broadcasting", "commutative", "jointly") else ("x",)

    def report(function):
        def infer(inputs, attrs):
            ones = [np.ones(x.shape, x.dtype) for x in inputs.values()]
            return np.shape(function(*ones, **attrs)), ones[0].dtype

        def draw(rng):
            yield {name: rng.standard_normal((3, 4, 5), np.float32) for name in names}, {}

        declare_op("Mine", names, infer=infer, samples=draw, **traits)

        @kr.register_kernel("Mine", "reference", dtypes=["float32"])
        def kernel(call):
            return np.float32(function(*(x.data for x in call.inputs.values()), **call.attrs))

        return kr.testing.check_backend("reference", ["Mine"])

    assert report(honest)
    failed = report(false)
    assert not failed
    assert "it is declared" in str(failed)


def test_the_built_in_ops_have_their_traits():
    with kr.use_backend("reference"), np.errstate(all="ignore"):
        for name in sorted(BUILT_IN):
            for inputs, attrs in samples(name):
                arrays = list(each_input(inputs))
                if all(x.size and x.dtype != np.float16 for x in arrays):
                    assert broken_trait(name, inputs, attrs, 1e-4) is None, name
