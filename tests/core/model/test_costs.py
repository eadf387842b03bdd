"""What a model spends on its first call, on a new shape and on a repeat: counted, not timed."""

import gc
import itertools
import tracemalloc

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph import constants
from kernelry_cpu.native import loader
from support.fresh_process import output_of
from support.onnx_models import floats, onnx_runtime, parsed

LAYERS = """(float[1, 16, H, W] x) => (y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, w)
    b = BatchNormalization(a, scale, scale, scale, scale)
    c = Relu(b)
    y = Conv(c, v)
}"""


def layers(channels=64):
    w, v = floats(channels, 16, 3, 3), floats(128, channels, 1, 1)
    return parsed(LAYERS, w=w, v=v, scale=floats(channels) ** 2 + 1)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def calls_to(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or function(*given))
    return calls


def test_a_warm_run_on_cpu_allocates_only_its_outputs():
    model, feeds = kr.load(layers(), backend="cpu"), {"x": floats(1, 16, 64, 64)}
    size = model.run(feeds)["y"].nbytes
    assert size <= peak_bytes(lambda: model.run(feeds)) < size + 16_000


def test_results_share_memory_with_nothing(backend):
    text = """(float[64, 128] x) => (a, b, c, d, e, f) {
        a = Relu(x)
        b = Identity(a)
        c = Exp(x)
        wide = Cast<to=11>(c)
        d = Reshape(wide, flat)
        e = Identity(wide)
        f = Reshape(x, flat)
    }"""
    data, feeds = parsed(text, flat=[-1]), {"x": floats(64, 128)}
    model, expected = kr.load(data), onnx_runtime(data, feeds)
    for _ in range(2):
        results = list(model.run(feeds).values())
        for one, other in itertools.combinations([*results, feeds["x"]], 2):
            assert not np.shares_memory(one, other)
        for y, right in zip(results, expected, strict=True):
            np.testing.assert_allclose(y, right, 1e-5)
            y[...] = 7


def test_a_result_on_cpu_that_a_later_kernel_may_view_is_copied():
    data = parsed("(float[64, 128] x) => (a, b) { a = Exp(x) b = Reshape(a, flat) }", flat=[-1])
    kr.register_kernel("Reshape", "cpu", override=True)(lambda c: c.inputs["x"].data.ravel())
    try:
        a, b = kr.load(data, backend="cpu").run({"x": floats(64, 128)}).values()
    finally:
        kr.unregister_kernel("Reshape", "cpu")
    assert not np.shares_memory(a, b)


def test_new_shapes_on_cpu_seldom_compile_or_pack_and_memory_stays_bounded(monkeypatch):
    model = kr.load(layers(), backend="cpu")
    sizes = itertools.product(range(24, 44), range(24, 34))

    def run(count):
        for size in itertools.islice(sizes, count):
            model.run({"x": np.zeros((1, 16, *size), np.float32)})
        gc.collect()
        return kr.memory().num_bytes, len(gc.get_objects())

    held, objects = run(80)
    compiles = calls_to(monkeypatch, loader, "cached_object")
    packs = calls_to(monkeypatch, constants, "_evaluate")
    later = run(120)
    assert len(compiles) <= 4
    assert len(packs) <= 1
    assert later[0] <= held + 2**20
    assert later[1] <= objects + 2000


@pytest.mark.parametrize("threads", [1, 2])
def test_a_first_call_on_cpu_packs_each_weight_once_and_keeps_no_folded_copy(threads, monkeypatch):
    w, scale = floats(2048, 1024), floats(2048)
    text = "(float[N, 1024] x) => (y) { t = Transpose(w) p = MatMul(x, t) y = Mul(p, scale) }"
    model, x = kr.load(parsed(text, w=w, scale=scale), backend="cpu"), floats(24, 1024)
    packs = calls_to(monkeypatch, constants, "_evaluate")
    monkeypatch.setattr(loader, "is_loaded", lambda kernel: False)
    gc.collect()
    before = kr.memory().num_bytes
    with kr.flags.override(num_threads=threads):
        y = model.run({"x": x})["y"]
    np.testing.assert_allclose(y, x.astype(float) @ w.T * scale, atol=1e-3)
    assert len(packs) == 1
    assert kr.memory().num_bytes - before < 1.05 * w.nbytes


def test_a_first_result_on_cpu_imports_nothing_heavy(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(layers())
    code = f"""
        import sys, numpy as np, kernelry as kr
        kr.load({str(path)!r}, backend="cpu").run({{"x": np.ones((1, 16, 8, 8), np.float32)}})
        print(*{{"onnx", "numba", "pyopencl", "wasmtime", "numpy.random"}} & set(sys.modules))
    """
    assert output_of(code) == ""
