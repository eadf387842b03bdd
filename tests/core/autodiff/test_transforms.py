"""`grad`, `value_and_grad` and `stop_gradient`: arguments, nesting, memory and errors."""

import gc
import math
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close

X = np.array([1, 2, 3], np.float32)


def cubes(x):
    return kr.sum(x * x * x)


def test_gradients_are_nested_like_the_argument():
    Layer = namedtuple("Layer", "w b")
    parameters = {"layer": Layer(X, None), "rest": [2.0, (np.ones((2, 0)),)]}
    found = kr.grad(lambda p: cubes(p["layer"].w) * p["rest"][0])(parameters)
    assert type(found["layer"]) is Layer
    assert kr.tree_map(lambda x: (x.tolist(), x.dtype), found) == {
        "layer": (([6, 24, 54], kr.float32), None),
        "rest": [(36, kr.float32), (([[], []], kr.float64),)],
    }


def test_argnums_aux_and_keywords():
    def f(a, count, b, *, scale):
        return kr.sum(a * b) * count * scale, {"count": count, "a": a}

    (value, aux), (db, da) = kr.value_and_grad(f, (-1, 0), has_aux=True)(X, 2, 5.0, scale=10)
    assert (value.item(), db.item(), da.tolist()) == (600, 120, [100] * 3)
    assert (aux["count"], aux["a"].tolist()) == (2, [1, 2, 3])
    db, aux = kr.grad(f, 2, has_aux=True)(X, 2, 5.0, scale=1)
    assert (db.item(), aux["count"]) == (12, 2)


@pytest.mark.parametrize("dtype", [kr.float16, kr.float32, kr.float64])
def test_a_gradient_has_its_arguments_dtype(dtype):
    found = kr.grad(lambda x: kr.sum(x * np.float64(2) * X))(X.astype(dtype))
    assert (found.dtype, found.tolist()) == (dtype, [2, 4, 6])


@pytest.mark.parametrize("wrap", [lambda f: f, kr.jit])
def test_one_tensor_passed_twice_and_closed_over(backend, wrap):
    x = kr.asarray(X)
    da, db = wrap(kr.grad(lambda a, b: kr.sum(a * b * b + x * x), (0, 1)))(x, x)
    assert (da.tolist(), db.tolist()) == ([1, 4, 9], [2, 8, 18])


def test_results_are_separate_tensors():
    da, db = kr.grad(lambda a, b: a + b, (0, 1))(1.0, 2.0)
    da += 1
    assert (da.item(), db.item()) == (2, 1)


def test_assigning_and_disposing_leave_the_record_intact():
    def f(x):
        squares = x * x
        x *= 5
        loss = kr.sum(squares * x)
        kr.dispose([x, squares])
        return loss

    x = kr.asarray(X)
    assert kr.grad(f)(x).tolist() == [15, 60, 135]
    assert x.tolist() == [1, 2, 3]


def test_a_loss_that_is_the_argument_or_ignores_it():
    assert kr.grad(lambda x: x)(3.0).item() == 1
    assert kr.grad(lambda x: 7.0)(X).tolist() == [0, 0, 0]


def test_python_may_branch_on_values_outside_jit():
    slope = kr.grad(lambda x: x * x if x > 0 else -x)
    assert (slope(3.0).item(), slope(-3.0).item()) == (6, -1)
    with pytest.raises(kr.KernelryError, match="cannot branch"):
        kr.jit(slope)(3.0)


def test_a_jitted_function_is_inlined_under_grad_and_so_may_branch():
    slope = kr.grad(kr.jit(lambda x: x * x if x > 0 else -x))
    assert (slope(3.0).item(), slope(-3.0).item()) == (6, -1)


@pytest.mark.parametrize("order", ["ggg", "jggg", "gjgg", "ggjg", "gggj", "jgjgjgj"])
def test_jit_and_grad_nest_in_any_order(backend, order):
    def f(x):
        return x * x * x * x

    for letter in reversed(order):
        f = kr.jit(f) if letter == "j" else kr.grad(f)
    assert [f(x).item() for x in (2.0, 3.0)] == [48, 72]


def test_an_inner_gradient_does_not_confuse_its_variable_with_the_outer():
    assert kr.grad(lambda x: x * kr.grad(lambda y: x + y)(x))(3.0).item() == 1
    assert kr.grad(lambda x: x * kr.grad(lambda y: x * y)(x))(3.0).item() == 6


def test_a_jitted_function_that_closes_over_the_variable():
    slope = kr.grad(lambda w: kr.jit(lambda x: kr.sum(x * w * w))(X))
    assert [slope(w).item() for w in (1.0, 2.0)] == [12, 24]


def test_jit_drops_unused_gradients_and_still_fuses():
    def loss(a, b):
        return kr.sum(kr.nn.relu(a @ b + X))

    graph = kr.graph.trace(lambda *ab: kr.grad(loss, (0, 1))(*ab)[1], *np.ones((2, 3, 3), "f"))
    products = [node for node in kr.graph.optimize(graph).nodes if "MatMul" in node.op]
    assert [node.attrs.get("activation") for node in products] == ["relu", None]


def test_a_gradient_that_nobody_needs_is_not_computed():
    with kr.profile() as profile:
        kr.grad(lambda x: kr.sum(x / X))(X)
    assert [record.name for record in profile.records].count("RealDiv") == 2


def test_stop_gradient_holds_at_every_order_and_in_a_graph(backend):
    def f(x):
        return x * x * kr.stop_gradient({"x": x})["x"]

    for version in (f, kr.jit(f), kr.graph.optimize(kr.graph.trace(f, np.float32(0)))):
        assert kr.grad(version)(3.0).item() == 18
        assert kr.jit(kr.grad(kr.grad(version)))(3.0).item() == 6


def test_a_long_chain():
    def f(x):
        for _ in range(5000):
            x = -x
        return x

    assert kr.grad(f)(1.0).item() == 1


def test_threads_keep_their_own_tapes():
    x = kr.asarray(X)
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda k: kr.grad(lambda x: cubes(x) * k)(x).tolist(), range(100))
    assert list(found) == [[3 * k, 12 * k, 27 * k] for k in range(100)]


def test_the_backward_pass_runs_where_the_forward_pass_did():
    def f(x):
        with kr.use_backend("reference"):
            return kr.sum(x @ x)

    with kr.profile() as profile, kr.flags.override(small_route=False):
        found = kr.grad(f)(np.ones((2, 2), np.float32))
    assert (found.device, found.tolist()) == (kr.get_backend(), [[4, 4], [4, 4]])
    assert [r.backend for r in profile.records if r.name == "BatchMatMul"] == ["reference"] * 3


def test_nothing_outlives_the_call_even_without_the_collector(backend):
    x, w = kr.ones((1, 4, 4, 2)), kr.ones((3, 3, 2, 2))

    def loss(w, fail):
        y = kr.nn.batch_norm(kr.fused.conv2d(x, w, activation="relu"), w[0, 0, 0], X[:2])
        return y if fail else kr.sum(y)

    def call():
        kr.grad(loss)(w, False)
        try:  # pytest.raises would keep the traceback
            kr.grad(loss)(w, True)
        except kr.ShapeError as error:
            assert "scalar" in str(error)
        else:
            pytest.fail("a loss that is no scalar was accepted")

    call()
    gc.collect()
    gc.disable()
    try:
        before = kr.memory()
        call()
        assert kr.memory() == before
    finally:
        gc.enable()


def test_a_users_op_with_optional_and_variadic_inputs_and_two_results(declare_op):
    def rule(dy, inputs, outputs, attrs):
        return {"x": dy[0] * attrs["k"], "rest": (dy[1], None)}

    def parts(inputs, attrs):
        return inputs["x"] * attrs["k"], inputs["rest"][0]

    declare_op(
        "Pair",
        ("x", "absent?", "rest*"),
        attrs={"k": 2.0},
        infer=lambda inputs, attrs: [inputs["x"]] * 2,
        grad=rule,
        decompositions=[kr.Decomposition(parts)],
    )

    def f(x, y, which):
        return kr.run_kernel("Pair", {"x": x, "rest": [y, x]})[which] + 10 * y

    found = [[g.item() for g in kr.grad(f, (0, 1))(1.0, 1.0, which)] for which in (0, 1)]
    assert found == [[2, 10], [0, 11]]


def test_an_op_with_no_rule_is_named_only_if_the_gradient_needs_it(declare_op):
    declare_op("Opaque")
    kr.register_kernel("Opaque", "reference")(kr.ArrayKernel(lambda x: x * 2))

    def opaque(x):
        return kr.run_kernel("Opaque", {"x": x})

    with pytest.raises(kr.KernelNotFoundError, match="Opaque has no gradient rule"):
        kr.grad(opaque)(1.0)
    assert kr.grad(lambda x: x * opaque(kr.stop_gradient(x)))(3.0).item() == 6
    assert kr.grad(lambda x: x * kr.stop_gradient(opaque(x)))(3.0).item() == 6
    assert kr.grad(lambda x: (x * x, opaque(x)), has_aux=True)(3.0)[0].item() == 6


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda dy: dy, "Faulty: its gradient rule returned Tensor"),
        (lambda dy: {"y": dy}, r"returned keys \['y'\]. Return a dict with keys from: x"),
        (lambda dy: {"x": dy[:1]}, r"Faulty: the gradient for input 0 has shape \(1,\)"),
    ],
)
def test_a_faulty_rule_is_named(declare_op, result, message):
    same = kr.Decomposition(lambda inputs, attrs: inputs["x"])
    declare_op("Faulty", grad=lambda dy, *_: result(dy), decompositions=[same])
    with pytest.raises(kr.KernelryError, match=message):
        kr.grad(lambda x: kr.sum(kr.run_kernel("Faulty", {"x": x})))(X)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: kr.grad(kr.exp)(X), kr.ShapeError, r"loss has shape \(3,\), but must be a scalar"),
        (lambda: kr.grad(kr.argmax)(X), kr.DTypeError, "loss has dtype int64"),
        (lambda: kr.grad(lambda x: (x, x))(1.0), kr.DTypeError, "tuple.*has_aux=True"),
        (lambda: kr.grad(lambda x: None)(1.0), kr.DTypeError, "loss is a NoneType"),
        (lambda: kr.grad(cubes, has_aux=True)(X), kr.DTypeError, "not a pair"),
        (lambda: kr.grad(cubes)(3), kr.DTypeError, "argument 0 holds an integer, 3"),
        (lambda: kr.grad(kr.add, 1)(X, [np.arange(2)]), kr.DTypeError, r"1 holds.* int64\[2\]"),
        (lambda: kr.grad(cubes)({"name": "w"}), kr.DTypeError, "argument 0 holds 'w'"),
        (lambda: kr.grad(cubes)(1j), kr.DTypeError, "only real floating-point"),
        (lambda: kr.grad(cubes)(x=X), ValueError, "argument 0, but the call has 0"),
        (lambda: kr.grad(cubes, (0, -1))(X), ValueError, "repeats an argument"),
        (lambda: kr.grad(cubes, "x"), ValueError, "argnums is 'x'"),
        (lambda: kr.grad(X), TypeError, "Pass a function"),
        (lambda: kr.grad(lambda x: np.exp(x).sum())(X), TypeError, "would drop its gradient"),
        (lambda: kr.grad(lambda x: np.array([x, x]).sum())(1.0), TypeError, "kr.stack"),
        (lambda: kr.grad(lambda x: kr.nn.layer_norm(X, epsilon=x).sum())(1.0), TypeError, "drop"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=message) as caught:
        call()
    assert isinstance(caught.value, kr.KernelryError)
    assert_close(kr.grad(cubes)(X).numpy(), 3 * X * X)


def test_reading_the_data_on_purpose_gives_a_constant():
    assert kr.grad(lambda x: kr.sum(X * x * x.numpy()))(X).tolist() == [1, 4, 9]
    assert kr.grad(lambda x: x * float(kr.stop_gradient(x)))(3.0).item() == 3


@pytest.mark.parametrize("x", [3.0, np.float32(3)])
@pytest.mark.parametrize(
    "read", [float, math.fabs, lambda x: complex(x).real, lambda x: x.item(), lambda x: x.tolist()]
)
def test_a_python_number_warns_that_the_gradient_stops(read, x):
    with pytest.warns(UserWarning, match="gradient stops here") as told:
        assert kr.grad(lambda x: np.float32(2) * x * read(x))(x).item() == 6
    assert [warning.filename for warning in told] == [__file__]


def test_branching_and_printing_do_not_warn():
    def f(x):
        assert (f"{x:.1f}", int(x), round(x)) == ("3.0", 3, 3)
        return x * x if x > 0 and x else x

    assert float(kr.grad(f)(3.0)) == 6
