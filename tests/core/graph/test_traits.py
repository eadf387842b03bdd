"""A user's op that declares traits is optimized as a built-in one is, and no other is."""

import numpy as np
import pytest

import kernelry as kr
from support.rewrites import kernels, normal, optimized, positive

X = normal(2, 3, 4, 5)
AXES = {"axes": (), "keep_dims": False}


def broadcast(inputs, attrs):
    specs = list(inputs.values())
    return np.broadcast_shapes(*(x.shape for x in specs)), specs[0].dtype


def reduced(inputs, attrs):
    (x,) = inputs.values()
    return np.empty(x.shape).sum(attrs["axes"], keepdims=attrs["keep_dims"]).shape, x.dtype


@pytest.fixture
def op(declare_op):
    """Declares an op with a kernel in NumPy, and returns its function."""

    def declare(function, inputs=("x",), name="Mine", infer=broadcast, **traits):
        declare_op(name, inputs, infer=infer, **traits)

        @kr.register_kernel(name, "reference")
        def kernel(call):
            return np.asarray(function(*(x.data for x in call.inputs.values()), **call.attrs))

        return lambda *given, **attrs: kr.run_kernel(
            name, dict(zip(inputs, given, strict=True)), attrs
        )

    return declare


def turned(function):
    return lambda x: kr.permute_dims(function(kr.permute_dims(x, (0, 3, 1, 2))), (0, 2, 3, 1))


def first(inputs, attrs):
    return next(iter(inputs.values()))


@pytest.mark.parametrize(
    ("traits", "expected"), [({"kind": "elementwise"}, "Mine"), ({}, "Transpose Mine Transpose")]
)
def test_transposes_cancel_through_an_elementwise_op(op, traits, expected):
    # These names mean something to built-in ops that are not elementwise.
    mine = op(lambda x, w, axis: x * w + axis, ("x", "weights"), attrs={"axis": 1}, **traits)
    assert kernels(optimized(turned(lambda x: mine(x, normal(5, 1, 4))), X)) == expected


def test_transposes_cancel_through_a_variadic_elementwise_op(declare_op):
    parts = [kr.Decomposition(lambda given, _: given["terms"][0] - 2 * given["terms"][1])]
    infer = lambda inputs, attrs: broadcast(dict(enumerate(inputs["terms"])), attrs)  # noqa: E731
    declare_op("Mine", ("terms*",), infer=infer, decompositions=parts, kind="elementwise")
    f = turned(lambda x: kr.run_kernel("Mine", {"terms": (x, normal(3, 1))}))
    assert kernels(optimized(f, X)) == "Mine"


def test_transposes_cancel_through_an_op_of_any_layout(op):
    def rolled(x, axis, shifts):
        return np.roll(np.cumsum(x, axis), shifts, range(x.ndim))

    mine = op(rolled, attrs={"axis": 0, "shifts": ()}, properties=["any_layout"])
    assert kernels(optimized(turned(lambda x: mine(x, axis=-1, shifts=(0, 1, 2, 3))), X)) == "Mine"


@pytest.mark.parametrize(
    ("axes", "expected"), [((1,), "Mine"), ((2, 3), "Mine"), ((1, 2), "Transpose")]
)
def test_a_reduction_keeps_the_order_of_its_axes(op, axes, expected):
    def position(x, axes, keep_dims):
        rows = np.moveaxis(x, axes, range(len(axes)))
        places = rows.reshape(-1, *rows.shape[len(axes) :]).argmax(0)
        return np.expand_dims(places, axes).astype(x.dtype)

    mine = op(position, ("data",), infer=reduced, attrs=AXES, kind="reduction")
    f = turned(lambda x: mine(x, axes=axes, keep_dims=True))
    assert kernels(optimized(f, X)).startswith(expected)


def test_only_a_stepwise_reduction_over_axes_of_one_is_dropped(op):
    def squares(x, axes, keep_dims):
        return (x * x).sum(axes, keepdims=keep_dims)

    mine = op(squares, infer=reduced, attrs=AXES, kind="reduction")
    f = lambda x: kr.prod(mine(x, axes=(1,), keep_dims=True), axis=1, keepdims=True)  # noqa: E731
    assert kernels(optimized(f, normal(3, 1))) == "Mine"
    zeros = np.zeros((3, 1), np.int64)
    optimized(lambda x: kr.argmax(x, axis=1, keepdims=True), zeros + 7, expected=zeros)


@pytest.mark.parametrize(("commutative", "count"), [(True, 1), (False, 2)])
def test_swapped_calls_of_a_commutative_op_are_one(op, commutative, count):
    mine = op(np.hypot, ("p", "q"), commutative=commutative)
    graph = optimized(lambda a, b: mine(a, b) + mine(b, a), X, X + 1)
    assert kernels(graph).count("Mine") == count


def test_a_broadcast_is_dropped_only_if_the_shape_rule_can_do_without(op):
    def alike(inputs, attrs):
        assert inputs["p"] == inputs["q"]
        return inputs["p"]

    for infer, expected in ((broadcast, "Mine"), (alike, "BroadcastTo Mine")):
        mine = op(np.subtract, ("p", "q"), infer=infer, kind="elementwise")
        f = lambda a, b, mine=mine: mine(kr.broadcast_to(b, a.shape), a)  # noqa: E731
        assert kernels(optimized(f, X, normal(5))) == expected


@pytest.mark.parametrize(("second", "count"), [(1.0, 1), (0.5, 2)])
def test_an_idempotent_call_is_not_repeated(op, second, count):
    mine = op(lambda x, top: np.minimum(x, top), attrs={"top": 1.0}, properties=["idempotent"])
    assert kernels(optimized(lambda x: mine(mine(x), top=second), X)).count("Mine") == count


def test_a_scale_passes_a_jointly_scaled_op(op):
    mine = op(np.hypot, ("p", "q"), kind="elementwise", properties=["jointly_positive"])

    def f(x, scale):
        return mine(x @ normal(5, 8), x[:1] @ positive(5, 8) + x @ (normal(5, 8) / 3)) * scale

    for scale, left in ((positive(8), False), (-positive(8), True)):
        graph = optimized(lambda x, scale=scale: f(x, scale), normal(1, 5))
        assert ("Multiply" in kernels(graph)) == left


def test_a_shift_folds_after_a_nonnegative_op(op):
    mine = op(np.cosh, properties=["nonnegative"])
    graph = optimized(lambda x: (mine(x) + positive(5)) @ normal(5, 8), normal(3, 5))
    assert kernels(graph) == "Mine _FusedMatMul"


def test_a_jump_keeps_the_product_before_it_exact(op):
    whole = np.arange(12, dtype=np.float32).reshape(3, 4)
    for properties, expected in (
        ((), "BatchMatMul Mine"),
        (["jumps"], "BatchMatMul Multiply Mine"),
    ):
        mine = op(np.floor, properties=properties)
        graph = optimized(lambda x, mine=mine: mine(x @ whole * 3), whole.T)
        assert kernels(graph) == expected


def test_a_product_s_weights_say_whether_it_may_round(op):
    mine = op(np.multiply, ("x", "w"), kind="product", weights=["w"])
    for weights, expected in ((normal(4, 5), True), (np.ones((4, 5), np.float32), False)):
        graph = kr.graph.trace(lambda x, weights=weights: mine(x, weights), X)
        assert graph.may_round(graph.nodes[0]) is expected


def test_a_kernel_sees_which_inputs_are_weights(declare_op):
    declare_op("Mine", ("x", "w"), weights=["w"])
    kr.register_kernel("Mine", "reference")(lambda call: call.inputs[call.traits.weights[0]].data)
    assert kr.run_kernel("Mine", {"x": 1.0, "w": 2.0}).item() == 2


@pytest.mark.parametrize("name", ["Gelu", "LayerNorm", "RMSNorm"])
def test_an_op_with_a_layer_s_name_has_none_of_its_traits(op, name):
    mine = op(lambda x: np.cumsum(x, 1), name=name)
    f = lambda x: kr.nn.gelu(turned(mine)(x)) + turned(kr.nn.gelu)(mine(x))  # noqa: E731
    assert kernels(optimized(f, X)) == f"Transpose {name} Gelu {name} Gelu Transpose Add"


def test_a_scalar_op_of_a_device_stays_there(declare_op, npu):
    declare_op("Mine", kind="elementwise")
    npu.implement("Mine", lambda x: x + 1)
    assert kr.jit(lambda x: x * kr.run_kernel("Mine", {"x": 2.0}))(np.float32([2])).tolist() == [6]


@pytest.mark.parametrize(
    ("inputs", "traits", "message"),
    [
        (("x",), {"kind": "elementwize"}, "Did you mean 'elementwise'"),
        (("x",), {"properties": ["jump"]}, "Did you mean 'jumps'"),
        (("x",), {"properties": "jumps"}, r"Write \('jumps',\)"),
        (("x", "w"), {"weights": "w"}, r"Write \('w',\)"),
        (("x", "w?"), {"weights": ["filter"]}, "Valid choices: x, w"),
        (("x",), {"commutative": True}, "Give it two inputs"),
        (("x", "y?"), {"commutative": True}, "Give it two inputs"),
        (("x", "y"), {"commutative": "no"}, "Pass True or False"),
        (("x",), {"kind": "reduction"}, "axes=.. and keep_dims"),
        (("x*",), {"kind": "reduction", "attrs": AXES}, "Give it one input"),
        (("x",), {"properties": ["stepwise"]}, "needs kind='reduction'"),
        ((), {"kind": "elementwise"}, "needs a first input"),
        (("x",), {"kind": "elementwise", "properties": ["rowwise"]}, "Choose one"),
        (("x",), {"layer": True}, "Give it a decomposition"),
    ],
)
def test_an_impossible_declaration_is_refused(inputs, traits, message):
    with pytest.raises(ValueError, match=message):
        kr.register_op("Mine", inputs, infer=first, **traits)
    with pytest.raises(kr.KernelNotFoundError):
        kr.run_kernel("Mine", {})


@pytest.mark.parametrize(
    ("infer", "traits", "attrs", "message"),
    [
        (lambda i, _: ((2,), i["x"].dtype), {"kind": "elementwise"}, {}, r"but gives \(2,\)"),
        (lambda i, _: [i["x"], i["x"]], {"kind": "elementwise"}, {}, "one result"),
        (lambda i, _: ((2,), i["x"].dtype), {"properties": ["rowwise"]}, {}, "but gives"),
        (first, {"kind": "reduction"}, AXES | {"axes": (1,)}, "but gives"),
        (reduced, {"kind": "reduction"}, AXES | {"axes": (-1,)}, "counted from 0"),
        (first, {"properties": ["any_layout"]}, {"size": (3, 3)}, "an entry for each axis"),
    ],
)
def test_a_call_whose_shapes_belie_a_trait_is_refused(op, infer, traits, attrs, message):
    mine = op(np.copy, infer=infer, attrs=attrs, **traits)
    for run in (mine, kr.jit(mine)):
        with pytest.raises(ValueError, match=message):
            run(X)
