"""Devices that compute in int8 or float16, and the tools for bringing them up."""

import json

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend
from support import quantized_definitions, quantized_models
from support.mock_backend import batch_matmul, routes_of
from support.onnx_models import floats, one_node, onnx_runtime, parsed
from support.oracles import assert_close


def integer_matmul(a, b, **attrs):
    return batch_matmul(np.float64(a), np.float64(b), **attrs).astype(np.int32)


def by_name(npu, kernel, function, **options):
    @kr.register_kernel(kernel, npu.name, **options)
    def run(call):
        arrays = {name: npu.buffers[x.data] for name, x in call.inputs.items()}
        return npu.allocate(function(**arrays, **call.attrs))


def off_by(levels, sums=0):
    def matmul(**call):
        y = quantized_definitions.matmul(**call)
        return y + sums if y.dtype == np.int32 else np.where(y > 50, y - levels, y + levels)

    return matmul


@pytest.fixture(params=["QDQ", "QOperator"])
def quantized(request, tmp_path):
    make = quantized_models.statically
    return quantized_models.made(tmp_path, quantized_models.images, make, form=request.param)


def report_of(kernelry, command, path, *options, status=0):
    done = kernelry(command, path, "--backend", "npu", "--json", *options)
    assert done.status == status, done.out + done.err
    return json.loads(done.out)


@pytest.mark.parametrize("dtypes", [["int8"], ["uint8"], {"a": ["uint8"], "b": ["int8"]}], ids=str)
def test_one_kernel_does_every_product(npu, quantized, dtypes):
    path, feeds = quantized
    npu.implement("IntegerMatMul", integer_matmul, dtypes=dtypes)
    assert check_backend("npu", ["IntegerMatMul", "QuantizedConv2D"], any_route=True)
    got, routes = routes_of(kr.load(path).run, feeds)
    np.testing.assert_array_equal(got["y"], kr.load(path, backend="reference").run(feeds)["y"])
    products = [route for route in routes if route[2] != "decomposed" and "MatMul" in route[0]]
    assert products == [("IntegerMatMul", "npu", "native")] * 6
    assert not any("Conv" in name and route != "decomposed" for name, _, route in routes)


def test_a_signed_kernel_gets_unsigned_levels_flipped(npu, quantized):
    path, feeds = quantized
    dtypes = {"x": ["int8"], "filter": ["int8"], "y_zero": ["int8"]}
    by_name(npu, "QuantizedConv2D", quantized_definitions.conv2d, dtypes=dtypes)
    assert check_backend("npu")
    got, routes = routes_of(kr.load(path).run, feeds)
    np.testing.assert_array_equal(got["y"], kr.load(path, backend="reference").run(feeds)["y"])
    assert routes.count(("QuantizedConv2D", "npu", "native")) == 3


def test_a_kernel_that_saturates_its_pairs_fails(npu):
    def saturating(a, b, transpose_a, transpose_b):
        a, b = np.int32(a.mT if transpose_a else a), np.int32(b.mT if transpose_b else b)
        terms = a[..., None] * b[:, None]
        terms = np.pad(terms, ((0, 0), (0, 0), (0, terms.shape[2] % 2), (0, 0)))
        return (terms[:, :, ::2] + terms[:, :, 1::2]).clip(-32768, 32767).sum(2, np.int32)

    npu.implement("IntegerMatMul", saturating, dtypes={"a": ["uint8"], "b": ["int8"]})
    assert check_backend("npu").kernels[0].verdict == "FAILED"


@pytest.mark.parametrize(
    ("kernel", "levels", "passes"),
    [(off_by(1), 1, True), (off_by(1), 0, False), (off_by(2), 1, False), (off_by(0, 1), 5, False)],
)
def test_levels_have_a_tolerance_and_sums_none(npu, kernel, levels, passes):
    by_name(npu, "QuantizedMatMul", kernel, dtypes=["int8", "uint8"])
    assert bool(check_backend("npu", levels=levels)) == passes


@pytest.mark.parametrize("has_nan", [False, True])
def test_a_device_may_have_no_nan(make_backend, has_nan):
    npu = make_backend(has_nan=has_nan)
    for name, function in (("Log", np.log), ("Neg", np.negative)):
        npu.implement(name, lambda x, f=function: np.nan_to_num(f(x)), dtypes=["float32"])
    assert bool(check_backend("npu")) != has_nan
    npu.implement("Abs", np.negative, dtypes=["float32"])
    assert not check_backend("npu", ["Abs"])


def test_the_ranking_names_the_kernel_that_would_carry_a_quantized_model(npu, kernelry, quantized):
    missing = {m["name"]: m for m in report_of(kernelry, "profile", quantized[0])["missing"]}
    assert "IntegerMatMul for int8" in missing["QuantizedConv2D"]["reason"]
    assert "FusedConv2D" not in missing


def test_compare_lists_every_layer_in_levels(npu, kernelry, quantized):
    by_name(npu, "QuantizedMatMul", off_by(2), supports=lambda call: "a_zero" in call.inputs)
    report = report_of(kernelry, "compare", quantized[0], status=1)
    wrong = [layer for layer in report["layers"] if not layer["agrees"]]
    assert len(wrong) > 1 and wrong[0]["node"] == report["divergence"]["node"]
    assert all(layer["largest"] == 2 and 10 < layer["signal_to_noise"] < 40 for layer in wrong)
    assert "signal to noise" in kernelry("compare", quantized[0], "--backend", "npu").out


def test_compare_gives_a_float16_device_its_own_graph(npu, kernelry, tmp_path):
    path, _ = quantized_models.made(tmp_path, quantized_models.tokens, quantized_models.halved)

    def in_halves(a, b, **attrs):
        return batch_matmul(np.float32(a), np.float32(b), **attrs).astype(np.float16)

    npu.implement("BatchMatMul", in_halves, dtypes=["float16"])
    layers = report_of(kernelry, "compare", path, "--shape", "ids=1,9")["layers"]
    assert len(layers) >= 4
    assert all("float16" in x["result"] and float(x["signal_to_noise"]) > 50 for x in layers)


def test_a_float_device_gets_one_product_for_each_dynamic_layer(npu):
    text = """(float[5, 700] x) => (y) {
        q, scale, zero = DynamicQuantizeLinear(x) sums = MatMulInteger(q, w, zero)
        f = Cast<to=1>(sums) y = Mul(f, scale)
    }"""
    data, feeds = parsed(text, w=np.int8(floats(700, 24) * 9)), {"x": floats(5, 700)}
    npu.implement("BatchMatMul", batch_matmul, dtypes=["float32"])
    got, routes = routes_of(kr.load(data).run, feeds)
    assert_close(got["y"], onnx_runtime(data, feeds)[0])
    assert routes.count(("BatchMatMul", "npu", "native")) == 1


def test_compare_allows_a_product_to_round_its_rows(kernelry, tmp_path):
    x = floats(8, 256)
    x[3, ::32] = 300  # which leaves the rest of each block few levels
    levels = np.random.default_rng(0).integers(0, 256, (64, 8, 16), np.uint8)
    attrs = {"K": 256, "N": 64, "block_size": 32, "accuracy_level": 4, "domain": "com.microsoft"}
    (tmp_path / "m.onnx").write_bytes(one_node("MatMulNBits", x, levels, floats(64, 8), **attrs)[0])
    np.save(tmp_path / "x.npy", x)
    given = "--input", f"x0={tmp_path / 'x.npy'}"
    assert kernelry("compare", tmp_path / "m.onnx", "--backend", "cpu", *given).status == 0
