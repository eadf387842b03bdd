"""Products fill a device of any size, long sums stay accurate, and no launch is long."""

from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
from kernelry_gpu.kernels.tiles import Product, candidates
from kernelry_gpu.limits import Tuning
from support import oracles
from support.image_models import minilm_path, model_path
from support.oracles import assert_close

GPUS = {
    "large": {"compute_units": 132, "work_group": 1024, "local_memory": 48 << 10},
    "laptop": {"compute_units": 24, "work_group": 256, "local_memory": 64 << 10},
    "phone": {"compute_units": 4, "work_group": 128, "local_memory": 16 << 10},
}
tunings = pytest.mark.parametrize("tuning", ["local", "registers"])


@pytest.fixture(scope="module")
def products():
    tokens = dict.fromkeys(
        ("input_ids", "attention_mask", "token_type_ids"), np.ones((1, 128), int)
    )
    feeds = {
        model_path("resnet50"): {"image": np.ones((1, 3, 224, 224), "f")},
        minilm_path(): tokens,
    }
    found = []
    for path, given in feeds.items():
        for node in kr.load(path, backend="cpu").trace(given).nodes:
            if node.traits.kind == "product":
                weights, columns = [*node.operands()][1], node.output.shape[-1]
                sizes = node.output.size // columns, weights.size // columns, columns
                found.append(Product(1, *sizes, "Conv" in node.op))
    assert len(found) == 54 + 36
    return found


@pytest.mark.download
@pytest.mark.parametrize("gpu", GPUS)
def test_each_product_has_a_work_group_for_every_compute_unit(runtime, products, gpu):
    limits = replace(runtime.limits, is_cpu=False, **GPUS[gpu])
    for product in products:
        for tile in candidates(Tuning(limits, False, 4, True), np.dtype("f"), product):
            assert tile.work_groups(product) >= limits.compute_units, (product, tile)
            assert 64 <= tile.work_items <= limits.work_group


@tunings
@pytest.mark.parametrize(("rows", "columns"), [(1, 21), (3, 2), (11, 9)])
def test_a_deep_narrow_product_is_split(pretend, poisoned, launches, rng, tuning, rows, columns):
    pretend(compute_units=40, work_group=64)
    depth = 9001 if columns == 2 else 1100
    a, b = rng.standard_normal((2, rows, depth), "f"), rng.standard_normal((2, depth, columns), "f")
    with kr.flags.override(gpu_tuning=tuning):
        y = kr.jit(lambda a, b: kr.abs(a @ b) + 1)(a, b).numpy()
    assert launches[-1]["kernel"] == "sum_parts"
    assert_close(y, abs(oracles.matmul(a, b)) + 1)


@tunings
def test_split_windows(pretend, poisoned, launches, rng, tuning):
    pretend(compute_units=40, work_group=64)
    x, filter = rng.standard_normal((1, 9, 8, 6), "f"), rng.standard_normal((9, 11, 3, 6), "f")
    edges = {"padding": ((2, 0), (1, 3))}
    with kr.flags.override(gpu_tuning=tuning):
        grouped = kr.nn.conv2d(x, filter, groups=2, **edges)
        depthwise = kr.nn.depthwise_conv2d(x, filter[:, :, 0, :, None], **edges)
        assert [each["kernel"] for each in launches].count("sum_parts") == 2
        for pool, reduce in ((kr.nn.avg_pool, np.mean), (kr.nn.max_pool, np.max)):
            y = pool(x, (9, 11), strides=1, **edges).numpy()
            assert_close(y, oracles.pool(reduce, x, (9, 11), **edges))
            assert "reduce" in [each["kernel"] for each in launches[-3:]]
    assert_close(grouped.numpy(), oracles.conv2d(x, filter, groups=2, **edges))
    assert_close(depthwise.numpy(), oracles.depthwise_conv2d(x, filter[:, :, 0, :, None], **edges))


@tunings
def test_long_sums_stay_accurate(runtime, tuning):
    if tuning == "registers" and "llvmpipe" in runtime.limits.name:
        pytest.skip("llvmpipe ends a work-item's loops after 65,535 turns")
    x = kr.full((1, 1024, 1024, 1), 0.1, dtype=kr.float32)
    rows = x.reshape(1, -1)
    with kr.flags.override(gpu_tuning=tuning):
        means = [kr.nn.avg_pool(x, 1024), kr.mean(x), 2**20 * kr.nn.softmax(rows) / 10]
        means += [rows @ kr.ones((2**20, columns)) / 2**20 for columns in (1, 5)]
    for y in means:
        np.testing.assert_allclose(y.numpy(), 0.1, rtol=1e-4)


@tunings
def test_long_vectors_are_not_padded_to_a_tile(runtime, monkeypatch, tuning):
    sizes, block, x = [], runtime.block, np.ones(100_000, np.float32)
    monkeypatch.setattr(runtime, "block", lambda *a: sizes.append(y := block(*a)) or y)
    with kr.flags.override(gpu_tuning=tuning):
        assert kr.matmul(x[None], x[:, None]).item() == x.size
    assert max(each.stored_bytes for each in sizes) == x.nbytes


def test_work_items_can_be_numbered_in_32_bits(runtime, pretend, monkeypatch):
    pretend(float_lanes=4)
    counts, a = [], np.zeros((1, 4096, 2052), np.float32)
    monkeypatch.setattr(runtime, "enqueue", lambda kernel, items, *_: counts.append(items))
    inputs = {"a": a, "b": np.zeros((2048, 3, 2052), np.float32)}
    with kr.flags.override(gpu_tuning="local"):
        kr.run_kernel("BatchMatMul", inputs, {"transpose_a": False, "transpose_b": True})
    assert 0 < max(counts) < 2**31


@tunings
def test_much_work_is_cut_into_several_launches(runtime, pretend, monkeypatch, rng, tuning):
    import pyopencl as cl

    pretend(compute_units=1, work_group=64)
    offsets, enqueue = [], cl.enqueue_nd_range_kernel
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *a: offsets.append(a[4]) or enqueue(*a)
    )
    monkeypatch.setattr("kernelry_gpu.runtime._MAX_LAUNCH_WORK", {True: 9000, False: 9000})
    x = rng.standard_normal((1, 2, 45, 16), np.float32) / 2
    with kr.flags.override(gpu_tuning=tuning):
        y = kr.sum(kr.nn.attention(x, x, x, scale=1.0) @ x.mT, axis=-1).numpy()
    assert len([*filter(None, offsets)]) > 6
    assert_close(y, (oracles.attention(x, x, x, scale=1.0) @ x.mT).sum(-1))
