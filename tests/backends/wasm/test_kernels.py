import hashlib
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import kernelry as kr
from support.layer_cases import CASES, run_compiled
from support.oracles import assert_close

# They change only when the order of a kernel's arithmetic does.
DIGESTS = {
    "matmul": "e8763fb155a9a33f",
    "matmul with a long epilogue": "115e337a49e677f3",
    "matmul in parts": "889024a7ff4739fc",
    "attention": "de927618a83329f6",
    "masked attention": "0ff3fb5e026b725a",
    "normalizations": "1ca6bcb0cc22f0e3",
    "masks and integers": "dafdbcfb7c36d354",
    "first layer": "1e4eca89ac18d694",
    "grouped and dilated": "85b7c779da974e1e",
    "convolution in parts": "478f0ea245921284",
    "few rows": "6f6b04430c2f1838",
    "few rows, transposed": "6a30d41f1f330a1a",
    "one column": "104fd91d6d77a928",
    "two channels a group": "f06f5279f03704f3",
    "winograd, small": "af358ac0b4c77301",
    "winograd, large": "fc0375d7031d5778",
    "winograd, dilated": "2ea24514d8870cab",
    "mostly padding": "e13ad7ef3066051c",
    "small groups": "ea7169add18bbe8b",
    "depthwise": "cbc43c7cf43a8d6e",
    "wide depthwise": "6e827edffe6d1530",
    "long depthwise": "d3ade585464a929d",
    "chain of three": "a2febd7c2b1d8902",
    "chain of two": "60aa64164cf24741",
    "pools": "6f76bcc403a97fff",
    "movement and reductions": "f49c46ee45c43047",
    "functions": "27f36c2d81d2b2af",
}


class PortableRandom:
    """The same values under every NumPy: the fractional parts of a quadratic, in integers."""

    def standard_normal(self, shape):
        i = np.arange(np.prod(shape, dtype=int), dtype=np.int64) % 65521 + sum(shape)
        return ((i * i * 7919 + i * 104729) % 65521 / 16384 - 2).reshape(shape)


@pytest.mark.parametrize("name", CASES)
def test_layers_match_float64(name, rng):
    case = CASES[name](rng)
    assert_close(run_compiled(case), case.expected)


@pytest.mark.parametrize("name", CASES)
def test_bits_are_the_same_on_every_machine_without_relaxed_simd(name):
    case = CASES[name](PortableRandom())
    with kr.flags.override(wasm_relaxed_simd=False):
        result = run_compiled(case)
    assert_close(result, case.expected)
    assert hashlib.sha256(result.tobytes()).hexdigest()[:16] == DIGESTS[name]


def test_each_product_is_rounded_without_relaxed_simd(rng):
    a, b = (rng.standard_normal(shape, np.float32) for shape in ((5, 300), (300, 7)))
    expected = np.zeros((5, 7), np.float32)
    for k in range(300):
        expected += a[:, k, None] * b[k]
    with kr.flags.override(wasm_relaxed_simd=False):
        assert kr.matmul(a, b).numpy().tobytes() == expected.tobytes()


def test_every_nan_has_the_same_bits():
    y = kr.divide([0.0, -0.0, -np.nan], [0.0, 0.0, 1.0]).numpy()
    assert y.view(np.uint32).tolist() == [0x7FC00000] * 3


def test_a_plan_is_one_call(sandbox, monkeypatch, rng):
    case, calls = CASES["attention"](rng), []
    call = sandbox.call
    monkeypatch.setattr(sandbox, "call", lambda *args: calls.append(call(*args)))
    assert_close(kr.jit(case.function)(*case.inputs).numpy(), case.expected)
    assert len(calls) == 1


def test_an_index_out_of_range_is_refused():
    with pytest.raises(IndexError, match="index 3 is out of range"):
        kr.take([1.0, 2.0, 3.0], [0, 3], axis=0)


def test_complex_numbers_are_forwarded():
    with kr.flags.override(fallback="allow"), kr.profile() as profile:
        y = kr.add([1j, 2], [3, 4 + 0j])
    assert (y.numpy().tolist(), y.device) == ([3 + 1j, 6], "wasm")
    assert [record.route for record in profile.records] == ["forwarded"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_compiles_and_keeps_its_own_memory():
    program = """
        import os, signal, kernelry as kr
        kr.set_backend("wasm")
        x = kr.asarray([1.0, 2.0]) * 2
        if os.fork() == 0:
            signal.alarm(30)
            y, x = kr.sum(x * x), None
            os._exit(0 if float(y) == 20 and float(kr.sum(kr.ones(2))) == 2 else 1)
        assert os.wait()[1] == 0 and x.numpy().tolist() == [2, 4]
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], check=True, timeout=60)
