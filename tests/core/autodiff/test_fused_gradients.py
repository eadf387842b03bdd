"""Gradients of products and their activations: TF.js's numbers, known traps, and the routes."""

import math

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.fused_cases import CASES, array
from support.onnx_models import parsed
from support.oracles import assert_close
from support.routes import PRODUCTS, assert_route

WITH_GRADIENTS = [case for case in CASES if "grads" in case]
OPS = {name: getattr(kr.fused, name) for name in kr.fused.__all__}
OPS["batch_norm"] = kr.nn.batch_norm
FROM_OUTPUT = ("linear", "relu", "relu6", "elu", "sigmoid")


def floats(data):
    return np.array(data, np.float32)


def products_of(profile):
    return [record for record in profile.records if record.name in PRODUCTS]


def gradients(f, *args):
    """Of the sum of `f`, for every argument."""
    found = kr.grad(lambda args: kr.sum(f(*args)))([floats(x) for x in args])
    return [gradient.numpy() for gradient in found]


def test_the_cases_are_there():
    assert len(WITH_GRADIENTS) == 51


@pytest.mark.parametrize("mode", ["eager", "jit"])
@pytest.mark.parametrize("case", WITH_GRADIENTS, ids=lambda case: case["name"])
def test_gradients_match_tfjs(backend, case, mode):
    def loss(inputs, dy):
        return kr.sum(OPS[case["op"]](**inputs, **case["attrs"]) * dy)

    function = kr.jit(kr.grad(loss)) if mode == "jit" else kr.grad(loss)
    with kr.profile() as profile:
        found = function({k: array(x) for k, x in case["inputs"].items()}, array(case["dy"]))
    assert set(found) == set(case["grads"])
    for name, want in case["grads"].items():
        assert (found[name].dtype, found[name].device) == (kr.float32, backend)
        assert_close(found[name].numpy(), array(want), 1e-5)
    assert len(products_of(profile)) >= 2 or case["op"] == "batch_norm"
    for record in products_of(profile):
        assert_route(record)
    if backend in ("gpu", "wasm"):
        assert not [record for record in profile.records if record.route == "forwarded"]


def activated(fused, z, activation, alpha=0.2, weights=None):
    """`activation(z)` for a vector `z`, at the end of a product or alone."""
    if fused:
        parameters = {"leakyrelu_alpha": alpha, "prelu_weights": weights}
        return kr.fused.matmul(z, np.eye(len(z), dtype="f"), activation=activation, **parameters)
    if activation == "leakyrelu":
        return kr.nn.leaky_relu(z, alpha)
    return kr.nn.prelu(z, weights) if activation == "prelu" else getattr(kr.nn, activation)(z)


@pytest.mark.parametrize("fused", [True, False])
class TestActivations:
    @pytest.mark.parametrize(
        ("activation", "z", "want"),
        [
            ("elu", [-1, 0.5, 0], [math.exp(-1), 1, 1]),
            ("relu6", [0, 3, 6, -1, 1e9], [0, 1, 0, 0, 0]),
            ("relu", [-1, 0, 2], [0, 0, 1]),
            ("leakyrelu", [-1, 0, 2], [0.2, 0.2, 1]),
            ("sigmoid", [-200, 0, 200], [0, 0.25, 0]),
        ],
    )
    def test_slopes_and_kinks(self, backend, fused, activation, z, want):
        assert_close(gradients(lambda z: activated(fused, z, activation), z)[0], want, 1e-6)

    @pytest.mark.parametrize("slope", [-0.5, 0.0])
    def test_a_slope_that_hides_the_sign(self, backend, fused, slope):
        (dz,) = gradients(lambda z: activated(fused, z, "leakyrelu", alpha=slope), [-2, 1])
        assert dz.tolist() == [slope, 1]
        dz, d_slope = gradients(
            lambda z, w: activated(fused, z, "prelu", weights=w), [-2, 1], slope
        )
        assert (dz.tolist(), d_slope.tolist()) == ([slope, 1], -2)

    def test_an_infinite_gradient_stops_at_a_closed_relu(self, backend, fused):
        (dz,) = gradients(lambda z: kr.sqrt(activated(fused, z, "relu")), [-1, 4])
        assert dz.tolist() == [0, 0.25]


@pytest.mark.parametrize(("shape", "want"), [((2,), [3, 1]), ((3, 1), [[1], [2], [1]]), ((), 4)])
def test_the_bias_gradient_is_masked_then_summed(backend, shape, want):
    z, identity = floats([[1, -5], [2, 3], [4, -6]]), floats(np.eye(2))
    (found,) = gradients(
        lambda bias: kr.fused.matmul(z, identity, bias, activation="relu"), np.zeros(shape)
    )
    assert found.tolist() == want


def test_a_broadcast_operand_sums_over_the_batch(backend):
    da, db = gradients(kr.matmul, np.ones((2, 3, 2)), [[1, 2], [3, 4]])
    assert db.tolist() == [[6, 6], [6, 6]]
    assert da.tolist() == [[[3, 7]] * 3] * 2


def test_convolution_honours_dilation(backend):
    dx, d_filter = gradients(
        lambda x, w: kr.nn.conv2d(x.reshape(1, 5, 1), w.reshape(1, 2, 1, 1), dilations=2),
        [1, 2, 3, 4, 5],
        [1, 2],
    )
    assert (dx.tolist(), d_filter.tolist()) == ([1, 1, 3, 2, 2], [6, 12])


def test_a_pool_gives_each_gradient_to_the_first_of_its_peaks(backend):
    x = floats([[0, 5, 1, 1], [5, 5, 1, 1]])[:, :, None]
    (dx,) = gradients(lambda x: kr.nn.max_pool(x, 2), x)
    assert dx[:, :, 0].tolist() == [[0, 1, 1, 0], [0, 0, 0, 0]]


def assert_matches_oracle(f, oracle, arrays, rng):
    """`f`'s float32 gradients, along a random direction, against differences of `oracle`."""
    dy = rng.standard_normal(oracle(*arrays).shape)
    with kr.profile() as profile:
        found = gradients(lambda *args: f(*args) * floats(dy), *arrays)
    for record in products_of(profile):
        assert_route(record)
    for i, (x, gradient) in enumerate(zip(arrays, found, strict=True)):
        step = 1e-6 * rng.standard_normal(x.shape)
        ahead, behind = (oracle(*arrays[:i], x + s, *arrays[i + 1 :]) for s in (step, -step))
        assert gradient.shape == x.shape
        error = ((ahead - behind) * dy).sum() / 2 - (gradient * step).sum()
        assert abs(error) <= 2e-5 * np.linalg.norm(gradient * step) + 1e-12


def random_geometry(rng):
    window, strides, dilations = (tuple(map(int, rng.integers(1, n, 2))) for n in (4, 5, 4))
    padding = tuple(tuple(map(int, rng.integers(0, 5, 2) * rng.integers(2))) for _ in range(2))
    reaches = [(k - 1) * d + 1 - sum(p) for k, d, p in zip(window, dilations, padding, strict=True)]
    size = [max(reach, 1) + int(rng.integers(6)) for reach in reaches]
    return size, window, {"strides": strides, "dilations": dilations, "padding": padding}


def check_random_convolution(seed):
    rng = np.random.default_rng(seed)
    size, window, geometry = random_geometry(rng)
    batch, depth, outputs, groups = map(int, rng.integers(1, 4, 4))
    name, groups = ("conv2d", groups) if seed % 2 else ("depthwise_conv2d", 1)
    geometry |= {"groups": groups} if name == "conv2d" else {}
    shapes = (batch, *size, depth * groups), (*window, depth, outputs * groups)
    arrays = [*map(rng.standard_normal, shapes)]
    arrays += [rng.standard_normal(getattr(oracles, name)(*arrays, **geometry).shape[3])] * 2

    def oracle(x, filter, bias, slopes):
        return oracles.activate(
            getattr(oracles, name)(x, filter, **geometry) + bias, "prelu", slopes
        )

    def f(x, filter, bias, slopes):
        # Every third in NCHW, and without a batch axis where that is possible.
        options = {"activation": "prelu", "prelu_weights": slopes, **geometry}
        if seed % 3:
            return OPS[name](x, filter, bias, **options)
        x = kr.moveaxis(x[0] if batch == 1 else x, -1, -3)
        return kr.moveaxis(OPS[name](x, filter, bias, data_format="NCHW", **options), -3, -1)

    assert_matches_oracle(f, oracle, arrays, rng)


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_of_any_geometry(backend, seed):
    check_random_convolution(seed)


def test_a_depthwise_batch_that_is_summed_in_uneven_parts(rng):
    arrays = [rng.standard_normal(shape) for shape in ((5, 6, 6, 3000), (3, 3, 3000, 1))]
    assert_matches_oracle(kr.nn.depthwise_conv2d, oracles.depthwise_conv2d, arrays, rng)


def test_many_geometries_on_the_reference():
    with kr.use_backend("reference"):
        for seed in range(6, 120):
            check_random_convolution(seed)


@pytest.mark.parametrize(("name", "reduce"), [("max_pool", np.max), ("avg_pool", np.mean)])
def test_pools_of_any_geometry(name, reduce, rng):
    for _ in range(40):
        size, window, geometry = random_geometry(rng)
        x = rng.standard_normal((2, size[0] + 6, size[1] + 6, 3))
        geometry["padding"] = rng.choice(["same", "valid"]).item()
        with kr.use_backend("reference"):
            assert_matches_oracle(
                lambda x: getattr(kr.nn, name)(x, window, **geometry),  # noqa: B023
                lambda x: oracles.pool(reduce, x, window, **geometry),  # noqa: B023
                [x],
                rng,
            )


@pytest.mark.parametrize("transpose_b", [False, True])
@pytest.mark.parametrize("transpose_a", [False, True])
def test_transposes_with_batches_that_broadcast_both_ways(backend, transpose_a, transpose_b, rng):
    flags = {"transpose_a": transpose_a, "transpose_b": transpose_b, "activation": "elu"}
    for a_batch, b_batch in (((2, 1), (3,)), ((4,), ()), ((), (4,))):
        a = rng.standard_normal((*a_batch, *((3, 5) if transpose_a else (5, 3))))
        b = rng.standard_normal((*b_batch, *((2, 3) if transpose_b else (3, 2))))
        assert_matches_oracle(
            lambda a, b: kr.fused.matmul(a, b, **flags),
            lambda a, b: oracles.matmul(a, b, **flags),
            [a, b],
            rng,
        )


@pytest.mark.parametrize("activation", oracles.ACTIVATIONS)
def test_the_forward_pass_stays_fused_and_only_needed_products_run(activation, rng):
    x, w, bias = (floats(rng.standard_normal(s)) for s in ((1, 5, 5, 2), (3, 3, 2, 4), 4))
    options = {"activation": activation, "prelu_weights": bias, "leakyrelu_alpha": -0.5}
    with kr.profile() as profile:
        kr.grad(lambda w: kr.sum(kr.fused.conv2d(x, w, bias, **options)))(w)
    names = [record.name for record in profile.records if record.name != "Reshape"]
    assert names[:2] == ["FusedConv2D", "Sum"]
    recomputed = [] if activation in FROM_OUTPUT else ["FusedConv2D"]
    assert [r.name for r in products_of(profile)] == ["FusedConv2D", *recomputed, "Conv2D"]


@pytest.mark.parametrize(
    ("node", "activation"),
    [("Relu(c)", "relu"), ("LeakyRelu<alpha=-0.5>(c)", "leakyrelu"), ("PRelu(c, s)", "prelu")],
)
def test_a_loaded_model_that_is_already_fused(backend, node, activation, rng):
    x, w, b, s = (
        floats(rng.standard_normal(n)) for n in ((1, 2, 5, 5), (3, 2, 3, 3), 3, (3, 1, 1))
    )
    text = f"(float[1, 2, 5, 5] x) => (float[1, 3, 3, 3] y) {{ c = Conv(x, w, b)  y = {node} }}"
    model = kr.load(parsed(text, w=w, b=b, s=s))
    (fused,) = (node for node in model.trace({"x": x}).nodes if node.op == "FusedConv2D")
    assert fused.attrs["activation"] == activation

    def oracle(x):
        z = oracles.conv2d(x.transpose(0, 2, 3, 1), w.transpose(2, 3, 1, 0)) + b
        return oracles.activate(z, activation, s.ravel(), -0.5).transpose(0, 3, 1, 2)

    model(x)  # a compiled plan must not hide the ops from grad
    assert_matches_oracle(model, oracle, [np.float64(x)], rng)
    gradient = kr.grad(lambda x: kr.sum(model(x) ** 2))
    assert_close(kr.jit(gradient)(x).numpy(), gradient(x).numpy())
    with kr.profile() as profile:
        gradient(x)
    assert len(products_of(profile)) == (2 if activation in FROM_OUTPUT else 3)
