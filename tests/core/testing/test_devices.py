"""Real models on devices with few kernels."""

import gc
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernelry as kr
from kernelry.testing import check_backend
from support import awkward_device, oracles
from support.mock_backend import batch_matmul, routes_of


def multiply_adds(path):
    """For one image, counted from the file alone."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    weights = {tensor.name: tensor.dims for tensor in graph.initializer}
    pixels = {
        value.name: np.prod([d.dim_value for d in value.type.tensor_type.shape.dim[2:]], dtype=int)
        for value in (*graph.value_info, *graph.output)
    }
    products = [node for node in graph.node if node.op_type in ("Conv", "Gemm", "MatMul")]
    return sum(np.prod(weights[node.input[1]]) * pixels[node.output[0]] for node in products)


def test_under_30_lines_run_resnet18_in_batch_matmul(resnet18):
    path, images, expected = resnet18
    source = Path(__file__).parents[2] / "support" / "matmul_only.py"
    assert len(source.read_text().splitlines()) < 30
    device = runpy.run_path(source)["Tiny"]
    got = kr.load(path, backend="tiny")(images[:1]).numpy()
    np.testing.assert_allclose(got, expected[:1], atol=1e-4 * np.abs(expected).max())
    assert kr.list_kernels("tiny") == ["BatchMatMul"]
    assert 0.95 <= device.multiply_adds / multiply_adds(path) <= 1


def test_an_awkward_device_runs_resnet18(resnet18):
    path, images, expected = resnet18
    gc.collect()  # or earlier tests' tensors may go while this one counts
    device, before = awkward_device.register(), kr.memory()
    model = kr.load(path, backend="awkward")
    for rows in (slice(0, 1), slice(1, 2), slice(0, 2)):
        (got,) = model.run({"image": images[rows]}).values()
        np.testing.assert_allclose(got, expected[rows], atol=5e-3 * np.abs(expected).max())
    assert list(device.conversions.values()) == [1] * 21  # 20 convolutions and the classifier
    device.uploads.clear()
    _, routes = routes_of(model.run, {"image": images[:1]})
    # Those with a stride of 2 are refused, and run as products.
    assert routes.count(("FusedConv2D", "awkward", "native")) == 13
    assert routes.count(("BatchMatMul", "awkward", "native")) == 8
    del model
    assert {buffer.frees for buffer in device.buffers} == {1}
    assert kr.memory() == before


def test_an_awkward_device_passes_at_its_own_precision(kernelry, small_model):
    awkward_device.register()
    assert not check_backend("awkward")
    for command in (["check"], ["compare", small_model, "--shape", "2,3,20,20"]):
        done = kernelry(*command, "--backend", "awkward", "--stored-as", "float16")
        assert done.status == 0, done.out
    assert kernelry(*command, "--backend", "awkward", "--tolerance", "1e-5").status == 1


CONVOLUTIONS = {
    "plain": ("conv2d", (3, 3, 4, 6), {}),
    "grouped": ("conv2d", (3, 3, 2, 6), {"groups": 2}),
    "depthwise": ("depthwise_conv2d", (3, 3, 4, 2), {}),
}


@pytest.mark.parametrize("kind", CONVOLUTIONS)
def test_a_decomposed_node_uploads_and_converts_its_weights_once(npu, rng, kind):
    name, shape, options = CONVOLUTIONS[kind]
    converted, uploaded, upload = [], [], npu.upload
    npu.upload = lambda array: uploaded.append(array.size) or upload(array)

    @kr.register_kernel("BatchMatMul", "npu")
    def product(call):
        a, b = call.inputs.values()
        packed = b.cached("packed", lambda: converted.append(1) or npu.allocate(b.numpy()))
        return npu.allocate(batch_matmul(npu.buffers[a.data], npu.buffers[packed], **call.attrs))

    npu.implement("Add", np.add)
    filter = kr.asarray(rng.standard_normal(shape, np.float32))
    bias = kr.asarray(rng.random(8 if kind == "depthwise" else 6, np.float32))
    f = kr.jit(lambda x: getattr(kr.fused, name)(x, filter, bias, activation="relu", **options))
    for size in (5, 5, 7, 9):
        x = rng.standard_normal((1, size, size, 4), np.float32)
        y, routes = routes_of(f, x)
        want = getattr(oracles, name)(x, filter.numpy(), **options) + bias.numpy()
        oracles.assert_close(y.numpy(), np.maximum(want, 0))
        assert routes[0][2] == "decomposed" and ("BatchMatMul", "npu", "native") in routes
    assert (converted, uploaded.count(bias.size)) == ([1], 1)


def test_a_decomposition_that_reads_data_still_runs_in_a_plan(npu, declare_op):
    def by_reading(inputs, attrs):
        return inputs["x"] * float(inputs["x"].numpy().max()) + inputs["offset"]

    declare_op("Stretch", ("x", "offset"), decompositions=[kr.Decomposition(by_reading)])
    f = kr.jit(lambda x: kr.run_kernel("Stretch", {"x": x, "offset": 1.0}))
    assert [f(np.float32(x)).numpy().tolist() for x in ([1, 2], [1, 3])] == [[3, 5], [4, 10]]


class TestWithoutReshape:
    A, B = np.float32([[1, 2, 3], [4, 5, 6]]), np.eye(3, dtype=np.float32)[::-1]

    @pytest.fixture(autouse=True)
    def kernels(self, npu):
        npu.implement("BatchMatMul", batch_matmul)
        npu.implement("Sum", lambda x, axes, keep_dims: x.sum(axes, keepdims=keep_dims))

    @pytest.mark.parametrize("wrap", [lambda f: f, kr.jit], ids=["eager", "jit"])
    def test_products_of_matrices_stay_on_the_device(self, npu, wrap):
        with kr.flags.override(fallback="error"):
            y, routes = routes_of(wrap(lambda a, b: kr.matmul(a, b) @ b), self.A, self.B)
        assert (routes, npu.downloads) == ([("BatchMatMul", "npu", "native")] * 2, 0)
        assert y.numpy().tolist() == self.A.tolist()

    def test_a_result_counts_once_and_is_freed_once(self, npu):
        before = kr.memory()
        y = kr.matmul(self.A, self.B)
        assert tuple(np.subtract(kr.memory(), before)) == (1, self.A.nbytes)
        del y
        assert not npu.buffers and len(npu.freed) == 3

    def test_a_round_trip_through_the_host_is_a_forwarded_reshape(self):
        with kr.profile() as profile:
            y = kr.sum(kr.matmul(self.A, self.B), axis=0)
        assert y.numpy().tolist() == [9, 7, 5]
        assert [(r.name, r.route, r.bytes_moved) for r in profile.records[1:]] == [
            ("Reshape", "forwarded", self.A.nbytes),
            ("Sum", "native", self.A.nbytes),
        ]
        with kr.flags.override(fallback="error"), pytest.raises(kr.BackendError, match="Reshape"):
            kr.sum(kr.matmul(self.A, self.B), axis=0)

    def test_another_backend_reads_the_new_shape(self, make_backend):
        y = kr.reshape(kr.matmul(self.A, self.B), (3, 2))
        make_backend("other").implement("Neg", np.negative)
        with kr.use_backend("other"), kr.flags.override(fallback="error"):
            assert (-y).numpy().tolist() == [[-3, -2], [-1, -6], [-5, -4]]
