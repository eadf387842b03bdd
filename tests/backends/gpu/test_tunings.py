"""Both tunings of the products, and every tile that a device's limits can select."""

import re

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend, samples
from support import oracles
from support.oracles import assert_close

# The flag, the limits, and then the kernel, rows and work-group of a 100 by 130 product.
DEVICES = {
    "wide vectors": ("registers", {"float_lanes": 16}, ("product_registers", 8, 1)),
    "narrow vectors": ("registers", {"float_lanes": 4}, ("product_registers", 6, 1)),
    "large tiles": ("local", {"compute_units": 1}, ("product_local", 8, 256)),
    "many compute units": ("local", {"compute_units": 80}, ("product_local", 4, 256)),
    "little local memory": ("local", {"local_memory": 4096}, ("product_local", 4, 64)),
    "small work-groups": ("local", {"work_group": 32}, ("product_local", 4, 16)),
}


def random(rng, *shape):
    return rng.standard_normal(shape, np.float32)


@pytest.mark.parametrize("device", DEVICES)
def test_each_tile(pretend, poisoned, launches, rng, device):
    tuning, limits, expected = DEVICES[device]
    pretend(**limits)
    a, b, bias = random(rng, 100, 19), random(rng, 19, 130), random(rng, 130)
    x, filter = random(rng, 2, 7, 8, 3), random(rng, 2, 2, 3, 97)
    with kr.flags.override(gpu_tuning=tuning):
        y = kr.fused.matmul(a, b, bias, activation="relu")
        assert tuple(map(launches[-1].get, ("kernel", "ROWS", "group"))) == expected
        image = kr.fused.conv2d(x, filter, padding="same", activation="elu")
    assert_close(y.numpy(), oracles.matmul(a, b, bias, activation="relu"))
    assert_close(image.numpy(), oracles.activate(oracles.conv2d(x, filter, padding="same"), "elu"))


@pytest.mark.parametrize("tuning", ["local", "registers"])
@pytest.mark.parametrize("kernel", ["_FusedMatMul", "FusedConv2D", "FusedDepthwiseConv2D"])
def test_each_tuning_conforms(poisoned, pretend, launches, tuning, kernel):
    pretend(work_group=64)  # the same code as larger tiles, and quicker to simulate
    with kr.flags.override(gpu_tuning=tuning):
        report = check_backend("gpu", [kernel])
    assert report, report
    dtypes = [next(iter(inputs.values())).dtype for inputs, _ in samples(kernel)]
    assert report.kernels[0].passed == sum(dtype.kind == "f" for dtype in dtypes)
    assert {launch["kernel"] for launch in launches} - {"map", "slide"} <= {f"product_{tuning}"}


@pytest.mark.parametrize(("is_cpu", "tuning"), [(True, "registers"), (False, "local")])
def test_the_device_chooses_the_tuning(pretend, launches, is_cpu, tuning):
    pretend(is_cpu=is_cpu, work_group=64)
    assert kr.matmul([[2.0]], [[3.0]]).numpy().tolist() == [[6]]
    assert launches[-1]["kernel"] == f"product_{tuning}"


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
