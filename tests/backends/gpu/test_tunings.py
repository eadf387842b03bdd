"""Both tunings of the products, and every tile that a device's limits can select."""

import re
from dataclasses import replace

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend, runner, samples
from kernelry.testing.cases import cases
from support import oracles
from support.oracles import assert_close

TUNED = [
    *("_FusedMatMul", "FusedConv2D", "FusedDepthwiseConv2D", "AvgPool", "Attention"),
    *("QuantizedMatMul", "QuantizedConv2D", "MatMulNBits", "Softmax", "LayerNorm", "Mean", "Max"),
]
# The flag, the limits, and then the kernel, work-group and slices of a 100 by 230 product.
DEVICES = {
    "wide vectors": ("registers", {"float_lanes": 16}, ("product_registers", 1, None)),
    "narrow vectors": ("registers", {"float_lanes": 4}, ("product_registers", 1, None)),
    "one compute unit": ("local", {"compute_units": 1}, ("product_local", 256, 1)),
    "a few": ("local", {"compute_units": 20}, ("product_local", 256, 4)),
    "many": ("local", {"compute_units": 80}, ("product_local", 128, 8)),
    "little local memory": ("local", {"local_memory": 4500}, ("product_local", 64, 1)),
    "small work-groups": ("local", {"work_group": 32}, ("product_local", 16, 1)),
}


def require_work_groups(runtime, size):
    """A driver may allow a kernel fewer work-items than its device."""
    programs = runtime.programs._programs.values()
    if any(x.name == "product_local" and x.work_group < size for x in programs):
        pytest.skip(f"this driver allows the product fewer than {size} work-items")


def random(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_each_tile(runtime, pretend, poisoned, launches, rng, device):
    tuning, limits, expected = DEVICES[device]
    pretend(**limits)
    a, b, bias = random(rng, 100, 19), random(rng, 19, 230), random(rng, 230)
    x, filter = random(rng, 2, 7, 8, 3), random(rng, 2, 2, 3, 97)
    with kr.flags.override(gpu_tuning=tuning):
        y = kr.fused.matmul(a, b, bias, activation="relu")
        chosen = tuple(map(launches[-1].get, ("kernel", "group", "SLICES")))
        image = kr.fused.conv2d(x, filter, padding="same", activation="elu")
    assert_close(y.numpy(), oracles.matmul(a, b, bias, activation="relu"))
    assert_close(image.numpy(), oracles.activate(oracles.conv2d(x, filter, padding="same"), "elu"))
    require_work_groups(runtime, expected[1])
    assert chosen == expected


@pytest.mark.parametrize("tuning", ["local", "registers"])
@pytest.mark.parametrize("kernel", TUNED)
def test_each_tuning_conforms(runtime, poisoned, pretend, monkeypatch, tuning, kernel):
    monkeypatch.setattr(runner, "cases", lambda *given: [forms[:1] for forms in cases(*given)])
    pretend(work_group=64)  # the same code as larger tiles, and quicker to simulate
    with kr.flags.override(gpu_tuning=tuning):
        report = check_backend("gpu", [kernel])
    assert report, report
    dtypes = [next(iter(inputs.values())).dtype for inputs, _ in samples(kernel)]
    dtypes = [x for x in dtypes if x != np.float64 or runtime.limits.has_float64]
    assert report.kernels[0].passed >= sum(x.kind == "f" or x.itemsize == 1 for x in dtypes)


@pytest.mark.parametrize("tuning", ["local", "registers"])
@pytest.mark.parametrize("window", [0, 2**31 - 1])
def test_the_longest_length_hides_no_key(pretend, rng, tuning, window):
    pretend(work_group=64)
    x = random(rng, 1, 1, 9, 4)
    inputs = {"query": x, "key": x, "value": x, "lengths": np.int32([2**31 - 1])}
    with kr.flags.override(gpu_tuning=tuning):
        y = kr.run_kernel("Attention", inputs, {"scale": 0.5, "causal": True, "window": window})
    assert_close(y.numpy(), oracles.attention(x, x, x, scale=0.5))


def test_zero_points_serve_products_of_different_widths(pretend):
    pretend(work_group=64)
    zeros, ones = kr.asarray(np.uint8([1, 2, 3, 4])), lambda *shape: np.ones(shape, np.uint8)
    image = {"x": ones(1, 1, 1, 2), "filter": 5 * ones(1, 1, 1, 4), "filter_zero": zeros}
    matrices = {"a": ones(2, 1, 1), "b": 5 * ones(2, 1, 4), "b_zero": zeros}
    with kr.flags.override(gpu_tuning="local"):
        grouped = kr.run_kernel("QuantizedConv2D", image, {"groups": 2})
        batched = kr.run_kernel("QuantizedMatMul", matrices)
    assert grouped.numpy().ravel().tolist() == [4, 3, 2, 1]
    assert batched.numpy().tolist() == [[[4, 3, 2, 1]]] * 2


@pytest.mark.parametrize(
    ("is_cpu", "lanes", "tuning"), [(True, 4, "registers"), (True, 1, "local"), (False, 4, "local")]
)
def test_the_device_chooses_the_tuning(pretend, launches, is_cpu, lanes, tuning):
    pretend(is_cpu=is_cpu, float_lanes=lanes, work_group=64)
    assert (kr.matmul(kr.ones((9, 3)), kr.ones((3, 9))).numpy() == 3).all()
    assert launches[-1]["kernel"] == f"product_{tuning}"


def test_a_kernels_own_work_group_limit_is_kept(runtime, monkeypatch, launches, rng):
    get = runtime.programs.get
    monkeypatch.setattr(runtime.programs, "get", lambda x: replace(get(x), work_group=48))
    x = random(rng, 1, 2, 41, 37)
    with kr.flags.override(gpu_tuning="local"):
        y = kr.nn.softmax(kr.nn.attention(x, x, x, scale=0.125) @ x.mT)
    assert max(launch["group"] for launch in launches) == 32
    scores = np.exp(oracles.attention(x, x, x, scale=0.125) @ x.mT)
    assert_close(y.numpy(), scores / scores.sum(-1, keepdims=True), 1e-4)


def test_tiles_are_timed_once_and_the_winner_is_kept(pretend, runtime, launches, tmp_path, rng):
    pretend(is_cpu=False, compute_units=20)
    a, b = random(rng, 150, 200), random(rng, 200, 160)
    counts = []
    for _ in range(2):
        launches.clear()
        runtime.winners.clear()
        with kr.flags.override(cache_dir=str(tmp_path)):
            assert_close(kr.matmul(a, b).numpy(), oracles.matmul(a, b))
        products = [x for x in launches if x["kernel"] == "product_local"]
        counts.append((len({x["SLICES"] for x in products}), products[-1]["SLICES"]))
    require_work_groups(runtime, 256)
    assert counts == [(2, counts[0][1]), (1, counts[0][1])]


def test_rows_in_several_bands(monkeypatch, rng):
    monkeypatch.setattr("kernelry_gpu.kernels.products._BAND_BYTES", 1)
    a, b = random(rng, 2, 70, 3), random(rng, 2, 3, 128)
    with kr.flags.override(gpu_tuning="registers"):
        assert_close(kr.matmul(a, b).numpy(), oracles.matmul(a, b))


def test_no_source_needs_float64_or_drops_nan(runtime):
    from kernelry_gpu import sources
    from kernelry_gpu.kernels import elementwise

    texts = [path.read_text() for path in (sources.files("kernelry_gpu") / "cl").iterdir()]
    texts += [row for table in elementwise.FLOAT_TABLES for row in table.values()]
    code = re.sub(r"//.*", "", "\n".join(texts))
    assert "kernel void" in code
    assert not re.findall(r"\bdouble|\b\d+\.\d*(?![\df])|\b(?:fmax|fmin|clamp|native_\w+)\(", code)
    assert not re.findall("fast|finite|unsafe|mad", " ".join(runtime.programs._options))
