"""`kernels` and `profile`, and the options that the commands share."""

import json
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from kernelry.cli import progress
from support.fresh_process import output_of
from support.onnx_models import parsed

TINY = ("--import", "tiny.py")
SHAPE = ("--shape", "x=2,3,20,20")
ROOT = Path(__file__).resolve().parents[3]


@pytest.fixture(autouse=True)
def tiny(tmp_path):
    return Path(
        shutil.copy(Path(__file__).parents[2] / "support" / "matmul_only.py", tmp_path / "tiny.py")
    )


def test_the_kernel_reference_is_current():
    printed = output_of("from kernelry.cli import main; main(['kernels', '--markdown'])")
    is_current = (ROOT / "docs/kernels.md").read_text().strip() == printed
    assert is_current, "run: kernelry kernels --markdown > docs/kernels.md"


def test_kernels_lists_signatures_and_routes(kernelry):
    done = kernelry("kernels", *TINY, "--backend", "tiny")
    rows = {line.split()[0]: line for line in done.out.splitlines() if line}
    routes = [rows[name].split()[1] for name in ("BatchMatMul", "FusedConv2D", "Exp")]
    assert (done.status, routes) == (0, ["native", "decomposed", "forwarded"])
    assert "a, b; transpose_a, transpose_b: a[i] @ b[i]" in rows["BatchMatMul"]


def test_kernels_shows_one_in_full(kernelry):
    done = kernelry("kernels", "FusedConv2D", *TINY, "--backend", "tiny")
    for words in ("bias?", "groups=1", "NHWC", "HWIO", "decomposed", "has no FusedConv2D kernel"):
        assert words in done.out


def test_kernels_covers_custom_ops_and_passes_over_a_missing_device(kernelry, declare_op, tiny):
    declare_op("Custom", attrs={"limit": float("inf"), "dtype": np.dtype("int8")}, doc="Mine.")
    tiny.write_text(tiny.read_text() + "kr.register_backend('unplugged', lambda: 1 / 0)\n")
    result = json.loads(kernelry("kernels", "Custom", *TINY, "--json").out)
    (kernel,) = result["kernels"]
    assert (kernel["meaning"], kernel["attrs"]) == ("Mine.", {"limit": "inf", "dtype": "int8"})
    assert kernel["routes"]["tiny"] == "unknown" and "unplugged" in result["unavailable"]


def test_profile_ranks_the_missing_kernels_and_writes_a_trace(kernelry, resnet18):
    done = kernelry("profile", resnet18[0], *TINY, "--runs", 1, "--trace", "t.json", "--json")
    result = json.loads(done.out)
    assert (done.status, result["inputs"]) == (0, {"image": [1, 3, 224, 224]})
    (product,) = (kernel for kernel in result["kernels"] if kernel["route"] == "native")
    assert (product["name"], product["calls"]) == ("BatchMatMul", 21)
    first, *others = result["missing"]
    assert (first["name"], first["calls"]) == ("FusedConv2D", 20)
    assert "Slice" in first["forwarded_pieces"] and first["bytes_moved"] > 0
    assert {"Slice", "Conv2D", "Reshape", "BatchMatMul"}.isdisjoint(m["name"] for m in others)
    events = json.loads(Path("t.json").read_text())["traceEvents"]
    assert sum(event["name"] == "BatchMatMul" for event in events) == 21
    ends = []
    for event in events:  # each lies after or wholly inside the earlier ones
        start, end = event["ts"], event["ts"] + event["dur"]
        ends = [earlier for earlier in ends if earlier > start]
        assert event["ph"] == "X" and all(end <= earlier for earlier in ends)
        ends.append(end)


def test_profile_prints_tables(kernelry, small_model):
    ran, missing = kernelry("profile", small_model, *SHAPE, *TINY).out.split("Missing kernels")
    assert "BatchMatMul" in ran and "bytes moved" in ran and "MaxPool" in missing
    done = kernelry("profile", small_model, *SHAPE, "--backend", "reference")
    assert "No kernel is missing" in done.out


def test_inputs_that_are_not_given_are_seeded(kernelry, npu):
    text = (
        "(float[N, 2] a, float[2] b, int64[N] i) => (float[N] y) { c = Sub(a, b) y = Gather(c, i) }"
    )
    Path("m.onnx").write_bytes(parsed(text))
    np.save("b.npy", np.float32([7, 8]))
    seen = []
    npu.implement("Sub", lambda a, b: seen.append((a.tolist(), b.tolist())) or a - b)
    for seed in (0, 0, 1):
        options = ("--input", "b=b.npy", "--shape", "a=3,2", "--seed", seed, "--runs", 1)
        assert kernelry("profile", "m.onnx", *options).status == 0
    first, same, other = seen[::2]
    assert first == same != other and len(first[0]) == 3 and other[1] == [7, 8]


def test_what_a_kernel_prints_stays_out_of_the_json(kernelry, tiny):
    tiny.write_text(
        tiny.read_text().replace("    return a @ b", "    print('hi')\n    return a @ b")
    )
    done = kernelry("check", *TINY, "--json")
    assert json.loads(done.out)["ok"] and "hi" in done.err


def test_backends_as_json(kernelry):
    found = {
        b["name"]: b for b in json.loads(kernelry("backends", *TINY, "--json").out)["backends"]
    }
    assert (found["tiny"]["works"], found["tiny"]["kernels"]) == (True, ["BatchMatMul"])


def test_a_failing_call_can_be_pasted_into_a_fresh_process(kernelry, tiny):
    tiny.write_text(tiny.read_text().replace("return a @ b", "return a @ b + 1"))
    text = kernelry("check", *TINY).out.partition("The smallest failing call:")[2]
    printed = output_of(text + "    print(np.allclose(result, expected + 1, atol=1e-4))")
    assert printed.endswith("True")


def test_an_exception_in_a_kernel_names_its_line(kernelry, small_model, tiny):
    source = tiny.read_text().replace("return a @ b", "return np.matmul(a, b)")
    tiny.write_text(source)
    place = f"tiny.py, line {len(source.splitlines())}"
    assert place in kernelry("check", *TINY).out
    done = kernelry("profile", small_model, *SHAPE, *TINY, "--backend", "tiny", "--trace", "t.json")
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert "NameError" in done.err and place in done.err and not Path("t.json").exists()


def test_a_plugin_that_fails_to_import_is_reported(tmp_path):
    metadata = tmp_path / "toy-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[kernelry.backends]\ntoy = toy_driver:Toy\n")
    code = "from kernelry.cli import main; assert main(['backends']) == 0"
    lines = output_of(code, PYTHONPATH=str(tmp_path)).splitlines()
    rows = {line.split()[0]: line for line in lines}
    assert "No module named 'toy_driver'" in rows["toy"] and "works" in rows["cpu"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("kernels FusedConv2d", "Did you mean 'FusedConv2D'"),
        ("kernels --backend cpuu", "Did you mean 'cpu'"),
        ("check Rleu", "Did you mean 'Relu'"),
        ("check --tolerance much", "is not like 1e-2"),
        ("check --tolerance int8=1", "float16, float32"),
        ("check --seed -1", "at least 0"),
        ("check --import nowhere.py", "neither a file"),
        ("check --import syntax.py", "syntax.py, line 1"),
        ("check --import exits.py", "SystemExit: no device"),
        ("check --import twice.py", "override=True"),
        ("check --import two.py", "Choose one with --backend"),
        ("profile nowhere.onnx", "No such file"),
        ("profile small.onnx", "--shape x=1,3,64,64"),
        ("profile small.onnx --shape X=1,3,20,20", "Did you mean 'x'"),
        ("profile small.onnx --shape x=1x3x20x20", "use whole numbers"),
        ("profile small.onnx --shape x=1,4,20,20", "must be 'x' float32[?, 3, ?, ?]"),
        ("profile small.onnx --shape x=1,3,99999999999,99999999999", "Cannot make 'x'"),
        ("profile small.onnx --shape x=1 --shape x=2", "twice"),
        ("profile small.onnx --trace small.onnx", "is the model"),
        ("profile small.onnx --trace no/t.json", "does not exist"),
        ("compare small.onnx --shape 1,3,2,2", "Conv"),
    ],
)
def test_a_mistake_is_one_line(kernelry, small_model, tiny, command, words):
    Path("syntax.py").write_text("def (")
    Path("exits.py").write_text("raise SystemExit('no device')")
    Path("twice.py").write_text(tiny.read_text() + "kr.register_kernel('BatchMatMul', 'tiny')(id)")
    Path("two.py").write_text(tiny.read_text() + "kr.register_backend('second', Tiny)")
    done = kernelry(*command.split())
    assert done.status and (done.out, done.err.count("\n")) == ("", 1)
    assert words in done.err


@pytest.mark.parametrize("terminal", [False, True])
def test_long_work_shows_progress_on_stderr(capsys, monkeypatch, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setattr(progress, "TERMINAL_INTERVAL" if terminal else "LOG_INTERVAL", 0.01)
    shown, deadline = "", time.monotonic() + 30
    with progress.progress("checking") as step:
        step("Relu")
        while "checking: Relu" not in shown and time.monotonic() < deadline:
            time.sleep(0.01)
            shown += capsys.readouterr().err
    assert "checking: Relu" in shown and ("\r" in shown) == terminal
