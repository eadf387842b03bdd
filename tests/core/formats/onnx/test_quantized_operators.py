"""Blocks, narrow weights, and parameters that no quantizer would write."""

import ml_dtypes
import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import assert_matches, floats, one_node, onnx_runtime, parsed
from support.oracles import assert_close

MICROSOFT = {"domain": "com.microsoft"}


def octets(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("zeros", [None, "packed", "floats"])
@pytest.mark.parametrize(("bits", "block"), [(4, 16), (4, 64), (4, 256), (8, 32), (2, 32)])
def test_matmul_n_bits(rng, bits, block, zeros):
    if zeros == "floats" and bits != 4:
        zeros = None  # ONNX Runtime lacks these
    count = -(-80 // block)
    given = {"packed": octets(rng, 7, -(-count * bits // 8)), "floats": floats(7, count) + 8}
    b, scales = octets(rng, 7, count, block * bits // 8), floats(7 * count) / 2**bits / 9
    operands = floats(2, 3, 80), b, scales, given.get(zeros), None, floats(7)
    assert_matches("MatMulNBits", *operands, K=80, N=7, bits=bits, block_size=block, **MICROSOFT)


@pytest.mark.parametrize(
    ("b", "scales", "zeros", "named"),
    [((3, 2, 7), 6, 3, "B"), ((3, 2, 8), 5, 3, "scales"), ((3, 2, 8), 6, 2, "zero_points")],
)
def test_a_packed_tensor_of_the_wrong_size_is_named(rng, b, scales, zeros, named):
    operands = floats(1, 32), octets(rng, *b), floats(scales), octets(rng, zeros)
    data, feeds = one_node("MatMulNBits", *operands, K=32, N=3, block_size=16, **MICROSOFT)
    with pytest.raises(kr.ModelError, match=f"{named} is .* need"):
        kr.load(data).run(feeds)


@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
def test_gather_blocks(rng, dtype, has_zeros):
    packs = 1 + (dtype == np.uint8)
    table, zeros = (octets(rng, 5, n).astype(dtype) for n in (48 // packs, 1 + 2 // packs))
    indices = np.int64([[4, 0], [-1, 2]])
    operands = table, indices, floats(5, 3), zeros if has_zeros else None
    assert_matches("GatherBlockQuantized", *operands, fed=0, block_size=16, opset=21, **MICROSOFT)


LAYER = """(float[3, 40] x) => (float[3, 20] y) {
    q = QuantizeLinear(x, x_scale, zero) a = DequantizeLinear(q, x_scale, zero)
    b = DequantizeLinear(w, w_scale) p = MatMul(a, b) r = Relu(p)
    s = QuantizeLinear(r, y_scale, zero) y = DequantizeLinear(s, y_scale, zero)
}"""


@pytest.mark.parametrize("odd", [0.0, -0.0625, np.nan, np.inf, 2.0**-140])
@pytest.mark.parametrize("name", ["x_scale", "w_scale", "y_scale"])
def test_odd_scales(rng, name, odd):
    scales = {"x_scale": 2.0**-5, "w_scale": 2.0**-7, "y_scale": 2.0**-4, name: odd}
    w = rng.integers(-60, 60, (40, 20), np.int8)
    data, feeds = parsed(LAYER, zero=np.uint8(100), w=w, **scales), {"x": floats(3, 40)}
    np.testing.assert_array_equal(kr.load(data)(**feeds), onnx_runtime(data, feeds)[0])


def test_sums_beyond_int32_wrap_as_in_onnx_runtime():
    a, b = np.full((2, 40000), 255, np.uint8), np.full((40000, 3), 255, np.uint8)
    assert_matches("MatMulInteger", a, b)


def test_a_float_product_whose_sums_could_pass_int32_stays_in_floats():
    text = """(uint8[1, 40000] x) => (float[1, 2] y) {
        a = DequantizeLinear(x, scale) b = DequantizeLinear(w, scale) y = MatMul(a, b)
    }"""
    x, w = np.full((1, 40000), 255, np.uint8), np.full((40000, 2), 255, np.uint8)
    got = kr.load(parsed(text, w=w, scale=1 / 256))(x).numpy()
    assert_close(got, np.full((1, 2), 40000 * (255 / 256) ** 2), 1e-4)


@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16])
def test_half_weights(backend, dtype):
    text = """(float[5, 64] x, float[1, 8, 6, 6] image) => (y, z) {
        wide = Cast<to=1>(w) y = MatMul(x, wide) filter = Cast<to=1>(f) z = Conv(image, filter)
    }"""
    w, f = floats(64, 48).astype(dtype), floats(24, 8, 1, 1).astype(dtype)
    x, image = floats(5, 64), floats(1, 8, 6, 6)
    with kr.profile() as profile:
        y, z = kr.load(parsed(text, w=w, f=f))(x, image)
    assert {(r.backend, r.reason) for r in profile.records} == {(backend, "compiled")}
    assert_close(y.numpy(), x @ w.astype(float))
    assert_close(z.numpy(), np.einsum("nchw,oc->nohw", image, f[..., 0, 0].astype(float)))


def assert_as_runtime(text, feeds, **weights):
    data = parsed(text, opset=21, ir_version=10, **weights)
    model = kr.load(data)
    assert_close(model.run(feeds)["y"], onnx_runtime(data, feeds)[0])
    return [node.op for node in model.trace(feeds).nodes]


@pytest.mark.parametrize("moved", ["Identity(grid)", "Transpose(grid)"])
def test_a_bias_keeps_its_order_and_its_scales(rng, moved):
    bias = f"grid = DequantizeLinear<axis=0>(c, c_scale) m = {moved} v = Reshape(m, flat)"
    text = LAYER.replace("r = Relu(p)", f"{bias} r = Add(p, v)")
    scales = {"x_scale": 2.0**-5, "w_scale": 2.0**-7, "y_scale": 0.25, "c_scale": [0.25, 0.125]}
    w, c = (rng.integers(-60, 60, shape, np.int8) for shape in ((40, 20), (2, 10)))
    assert_as_runtime(text, {"x": floats(3, 40)}, zero=np.uint8(99), w=w, c=c, flat=[20], **scales)


@pytest.mark.parametrize(("depth", "block"), [(300, 0), (32, 0), (576, 128), (100, 32), (64, 16)])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_weights_stay_narrow_at_any_depth(rng, depth, block, is_transposed):
    axis, order = int(is_transposed == bool(block)), -1 if is_transposed else 1
    text = f"""(float[3, {depth}] x) => (y) {{
        b = DequantizeLinear<axis={axis}, block_size={block}>(w, scale, zero)
        y = Gemm<transB={int(is_transposed)}>(x, b)
    }}"""
    table = (-(-depth // block), 20)[::order] if block else (20,)
    w, zero = (octets(rng, *x).astype(ml_dtypes.int4) for x in ((depth, 20)[::order], table))
    kernels = assert_as_runtime(text, {"x": floats(3, depth)}, w=w, scale=floats(*table), zero=zero)
    assert "MatMulNBits" in kernels


def test_four_bit_results_saturate():
    text = "(float[99] x) => (y) {{ {} y = DequantizeLinear(q, scale) }}"
    zero, feeds = np.zeros((), ml_dtypes.int4), {"x": floats(99)}
    for node in ("QuantizeLinear(x, scale, zero)", "QuantizeLinear<output_dtype=22>(x, scale)"):
        assert_as_runtime(text.format(f"q = {node}"), feeds, scale=0.1, zero=zero)
    computed = text.format("z = Transpose(zero) q = QuantizeLinear(x, scale, z)")
    with pytest.raises(kr.ModelError, match="'z', which has 4 bits and is computed"):
        assert_as_runtime(computed, feeds, scale=0.1, zero=zero)


def test_a_float16_scale_divides_in_float32():
    x = np.float16(floats(999) * 8)
    assert_matches("QuantizeLinear", x, np.float16(0.001), np.uint16(30000), opset=21)
