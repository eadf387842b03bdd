"""`check` catches broken kernels, and `compare` names the node that one of them spoils."""

import json

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend
from support import awkward_device, oracles
from support.mock_backend import batch_matmul

SHAPE = ("--shape", "x=2,3,20,20")


def conv(x, filter, bias=0, *, activation, leakyrelu_alpha, **attrs):
    return oracles.activate(oracles.conv2d(x, filter, **attrs) + bias, activation)


def padded_off_by_one(*arrays, padding, **attrs):
    return conv(*arrays, padding=[(a - 1, b + 1) if a else (a, b) for a, b in padding], **attrs)


def conv_ignoring(**defaults):
    def kernel(*arrays, **attrs):
        _, height, width, _ = conv(*arrays, **attrs).shape
        return conv(*arrays, **attrs | defaults)[:, :height, :width]

    return kernel


def past_a_tile(*arrays, **attrs):
    y = conv(*arrays, **attrs)
    y[..., 64:] = 0
    return y


def conv_with_a_flipped_filter(x, filter, *bias, **attrs):
    return conv(x, filter[::-1, ::-1], *bias, **attrs)


def transpose_ignored(a, b, transpose_a, transpose_b):
    return batch_matmul(a, b.reshape(b.mT.shape) if transpose_b else b, transpose_a, False)


def short_sum(a, b, transpose_a, transpose_b):
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    return a[..., :64] @ b[:, :64]


def mean(x, axes, keep_dims):
    return x.sum(axes, keepdims=keep_dims) / (np.prod([x.shape[i] for i in axes]) + 1)


def pool_from_zero(x, window, **attrs):
    return np.maximum(oracles.pool(np.max, x, window, **attrs), 0)


FIRST, DILATED, STRIDED = {"activation": "relu"}, {"dilations": [2, 2]}, {"strides": [2, 2]}
# The kernel, its function, and attributes that single out the first node that it gets wrong.
BROKEN = {
    "bias ignored": ("FusedConv2D", lambda x, w, *_, **attrs: conv(x, w, **attrs), FIRST),
    "activation ignored": ("FusedConv2D", conv_ignoring(activation="linear"), FIRST),
    "padding off by one": ("FusedConv2D", padded_off_by_one, FIRST),
    "filter flipped": ("FusedConv2D", conv_with_a_flipped_filter, FIRST),
    "dilation ignored": ("FusedConv2D", conv_ignoring(dilations=(1, 1)), DILATED),
    "stride ignored": ("FusedConv2D", conv_ignoring(strides=(1, 1)), STRIDED),
    "past a tile's edge": ("FusedConv2D", past_a_tile, STRIDED),
    "transpose ignored": ("BatchMatMul", transpose_ignored, {"transpose_b": True}),
    "sum cut short": ("BatchMatMul", short_sum, DILATED),
    "count off by one": ("Mean", mean, {}),
    "maximum from zero": ("MaxPool", pool_from_zero, {}),
    "crash": ("MaxPool", lambda x, **attrs: x[0, 0, 0, 0, 0], {}),
}


def implement(npu, kernel, function):
    usual = {"activation": ("linear", "relu")}
    npu.implement(
        kernel,
        function,
        dtypes=["float32"],
        supports=lambda call: all(call.attrs.get(k, v[0]) in v for k, v in usual.items()),
    )


def test_right_kernels_pass_both(kernelry, npu, small_model):
    implement(npu, "FusedConv2D", conv)
    implement(npu, "BatchMatMul", batch_matmul)
    for command in (["check"], ["compare", small_model, *SHAPE]):
        done = kernelry(*command, "--backend", "npu", "--json")
        assert (done.status, json.loads(done.out)["ok"]) == (0, True)


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_kernel_is_caught_and_located(kernelry, npu, small_model, fault):
    kernel, function, attrs = BROKEN[fault]
    implement(npu, kernel, function)
    checked = kernelry("check", "--backend", "npu")
    assert checked.status == 1 and f"kr.run_kernel('{kernel}'" in checked.out
    compared = kernelry("compare", small_model, *SHAPE, "--backend", "npu", "--json")
    found = json.loads(compared.out)["divergence"]
    assert (compared.status, found["alone"]) == (1, True)
    assert kernel in (found["kernel"], *(piece["kernel"] for piece in found["ran"]))
    assert kernel == found["kernel"] or kernel == "BatchMatMul"  # a piece of the other products
    assert attrs.items() <= found["attrs"].items()


def test_compare_describes_a_node_of_resnet18(kernelry, npu, resnet18):
    def wrong_when_deep(a, b, **flips):
        return batch_matmul(a, b, **flips) * (1.01 if a.shape[2] > 1000 else 1)

    npu.implement("BatchMatMul", wrong_when_deep)
    done = kernelry("compare", resnet18[0], "--backend", "npu")
    rows = dict(line.split(maxsplit=1) for line in done.out.splitlines() if line)
    assert (done.status, rows["kernel"], rows["strides"]) == (1, "FusedConv2D", "(1, 1)")
    assert rows["x"] == "float32[1, 28, 28, 128]"
    assert rows["filter"] == "float32[3, 3, 128, 128] constant"
    assert rows["ran"].endswith("BatchMatMul")


def test_low_precision_is_no_divergence_in_resnet18(kernelry, resnet18):
    awkward_device.register()
    done = kernelry("compare", resnet18[0], "--backend", "awkward", "--stored-as", "float16")
    assert done.status == 0, done.out


@pytest.fixture
def compile_with(npu):
    """Makes `npu` compile convolutions, and pass each result through `spoil(y, place)`."""

    def install(spoil):
        def compile(graph):
            def run(*handles):
                arrays = {v: npu.buffers[h] for v, h in zip(graph.inputs, handles, strict=True)}
                for place, node in enumerate(graph.nodes):
                    given = [arrays.get(v, v.constant) for v in node.operands()]
                    arrays[node.output] = spoil(conv(*given, **node.attrs), place)
                return tuple(npu.allocate(arrays[value]) for value in graph.outputs)

            return run

        npu.can_compile = lambda node: (
            node.attrs.get("activation") in ("linear", "relu") and (node.op == "FusedConv2D")
        )
        npu.compile = compile

    return install


def test_check_tests_a_compile_hook(kernelry, compile_with):
    compile_with(lambda y, place: y)
    done = kernelry("check", "--compiled", "--backend", "npu", "--json")
    (result,) = json.loads(done.out)["kernels"]
    assert (done.status, result["name"], result["verdict"]) == (0, "FusedConv2D", "ok")
    compile_with(lambda y, place: y + 1)
    done = kernelry("check", "--compiled", "--backend", "npu", "--json")
    pasted = {}
    exec(json.loads(done.out)["kernels"][0]["failures"][0]["code"], pasted)
    assert done.status == 1
    np.testing.assert_allclose(pasted["result"], pasted["expected"] + 1, atol=1e-4)


def test_a_compile_hook_is_checked_without_being_asked(kernelry, npu, compile_with):
    compile_with(lambda y, place: y + 1)
    assert not check_backend("npu")
    npu.implement("Neg", np.negative)
    done = kernelry("check", "--backend", "npu")
    rows = [line.split() for line in done.out.splitlines()[1:3]]
    assert (done.status, rows[0][0], rows[0][-1]) == (1, "Neg", "ok")
    assert (*rows[1][:2], rows[1][-1]) == ("FusedConv2D", "(compiled)", "FAILED")


def test_compare_finds_a_node_that_is_wrong_only_after_another(kernelry, compile_with, small_model):
    compile_with(lambda y, place: y + place)
    done = kernelry("compare", small_model, *SHAPE, "--backend", "npu", "--json")
    found = json.loads(done.out)["divergence"]
    assert (done.status, found["alone"], found["attrs"]["dilations"]) == (1, False, [2, 2])


def test_an_override_on_cpu_is_compared_with_the_reference(kernelry, small_model):
    assert kernelry("compare", small_model, *SHAPE, "--backend", "cpu").status == 0
    zeros = kr.register_kernel("MaxPool", "cpu", override=True)
    zeros(lambda call: np.zeros(*call.outputs[0]))
    try:
        done = kernelry("compare", small_model, *SHAPE, "--backend", "cpu")
    finally:
        kr.unregister_kernel("MaxPool", "cpu")
    assert done.status == 1 and "MaxPool" in done.out and "'reference'" in done.out
