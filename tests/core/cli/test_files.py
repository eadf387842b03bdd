"""Ordinary files go in, and no command writes over a file that it reads."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

import kernelry as kr
from support.onnx_models import parsed
from support.requirements import require_symbolic_links

ONE = "(float[2] x) => (float[2] y) { y = Neg(x) }"
TWO = "(float[2] a, float[2] b) => (float[2] y) { y = Sub(a, b) }"


@pytest.fixture
def run(kernelry):
    """Gives the model's output as a list, or the error's line."""
    np.savez("both.npz", b=[1, 2], a=[10, 30])
    np.savez_compressed("unnamed.npz", [4, 5])
    np.savez("labelled.npz", labels=[0, 1], x=[6, 7])
    np.savez("empty.npz")
    np.savez("objects.npz", x=np.array([None]))
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:300])
    Path("lr=0.1").mkdir()
    for i, name in enumerate(("lr=0.1.npy", "lr=0.1/x.npy", "x=5.npy", "1.npy", "x=1.npy")):
        np.save(name, [i, 9])

    def run(text, inputs):
        Path("model.onnx").write_bytes(parsed(text) if isinstance(text, str) else text)
        options = [f"--input={item}" for item in inputs.split()]
        done = kernelry("run", "model.onnx", *options, "--output", "y.npz")
        if done.status:
            assert done.err.count("\n") == 1
            return done.err
        with np.load("y.npz") as saved:
            return next(iter(saved.values())).tolist()

    return run


def renamed(name):
    model = onnx.load_from_string(parsed(ONE))
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return model.SerializeToString()


@pytest.mark.parametrize(
    ("model", "inputs", "expected"),
    [
        (TWO, "both.npz", [9, 28]),
        (TWO, "a=unnamed.npz b=both.npz", [3, 3]),
        (ONE, "unnamed.npz", [-4, -5]),
        (ONE, "labelled.npz", [-6, -7]),
        (ONE, "x=labelled.npz", [-6, -7]),
        (ONE, "lr=0.1.npy", [0, -9]),
        (ONE, "x=lr=0.1.npy", [0, -9]),
        (ONE, "lr=0.1/x.npy", [-1, -9]),
        (ONE, "x=5.npy", [-2, -9]),
        (ONE, "x=./1.npy", [-3, -9]),
        (ONE, "./x=1.npy", [-4, -9]),
    ],
)
def test_arrays_reach_their_inputs(run, model, inputs, expected):
    assert run(model, inputs) == expected


def test_an_inputs_name_may_hold_an_equals_sign(run, kernelry):
    assert run(renamed("k=2"), "k=2=lr=0.1.npy") == [0, -9]
    assert kernelry("profile", "model.onnx", "--shape", "k=2=2").status == 0


@pytest.mark.parametrize(
    ("model", "inputs", "words"),
    [
        (ONE, "both.npz", "holds 'b', 'a', but not 'x'"),
        (ONE, "empty.npz", "holds no arrays"),
        (TWO, "unnamed.npz", "holds 'arr_0', and so names no input"),
        (TWO, "both.npz a=1.npy", "'a' twice"),
        (TWO, "lr=0.1.npy", "names no input"),
        (ONE, "cut.npz", "not a whole .npz file"),
        (ONE, "objects.npz", "not a whole .npz file of numbers"),
        (ONE, "lr=0.2.npy", "'lr=0.2.npy': No such file"),
        (ONE, "x=1.npy", "may mean the file '1.npy' or 'x=1.npy'"),
    ],
)
def test_a_refusal_names_the_cause(run, model, inputs, words):
    assert words in run(model, inputs)


def test_an_array_that_no_input_takes_is_mentioned(run, kernelry):
    run(ONE, "1.npy")
    assert "no input takes 'labels'" in kernelry("run", "model.onnx", "--input", "labelled.npz").err


@pytest.fixture
def files(kernelry):
    """Two models with weights in other files, and inputs. Gives a function that reads them all."""
    text = "(float[1,1,5,6] x) => (float[1,1,5,6] y) { y = Mul(x, w) }"
    model = onnx.load_from_string(parsed(text, w=np.arange(6, dtype=np.float32)))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    kr.load("m.onnx").save("web")
    np.save("x.npy", np.ones((1, 1, 5, 6)))
    Image.new("L", (2, 2)).save("x.png")
    Path("plugin.py").write_text("")
    return lambda: {p: p.read_bytes() for p in Path().rglob("*.*") if p.suffix != ".pyc"}


def linked(link):
    return lambda path: link(Path(path).resolve(), "alias.npz") or "alias.npz"


SPELLINGS = {
    "itself": str,
    "roundabout": lambda path: Path.cwd() / "web" / ".." / path,
    "symbolic link": linked(os.symlink),
    "hard link": linked(os.link),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("writer", ["run --output", "profile --trace"])
@pytest.mark.parametrize(
    ("arguments", "victim", "words"),
    [
        ("m.onnx --input x=x.npy", "x.npy", "an input"),
        ("m.onnx --image x.png", "x.png", "an input"),
        ("m.onnx --input x.npy", "m.data", "weight files"),
        ("web --input x.npy", "web/model.json", "is the model"),
        ("web --input x.npy", "web/group1-shard1of1.bin", "weight files"),
        ("web --input x.npy --import plugin.py", "plugin.py", "imported code"),
    ],
)
def test_what_is_read_is_not_written(kernelry, files, arguments, victim, words, writer, spelling):
    if spelling == "symbolic link":
        require_symbolic_links()
    (command, option), destination = writer.split(), SPELLINGS[spelling](victim)
    before = files()
    done = kernelry(command, *arguments.split(), option, destination)
    assert (done.status, words in done.err, files()) == (1, True, before)


@pytest.mark.parametrize("model", ["m.onnx", "web"])
def test_an_earlier_result_is_replaced(kernelry, files, model):
    Path("web/y.npz").write_text("old")
    assert kernelry("run", model, "--input", "x.npy", "--output", "web/y.npz").status == 0
    with np.load("web/y.npz") as saved:
        assert saved["y"][0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "command",
    [
        "run web --input x.npy --output web/model.json.gz",
        "run web --input x.npy --output web/group1-shard1of1.bin.gz",
        "convert web web",
    ],
)
def test_a_gzipped_model_is_not_written_either(kernelry, files, command):
    for file in list(Path("web").iterdir()):
        Path(f"{file}.gz").write_bytes(gzip.compress(file.read_bytes()))
        file.unlink()
    before = files()
    done = kernelry(*command.split())
    assert (done.status, "Name another" in done.err, files()) == (1, True, before)


def test_a_full_disk_leaves_the_earlier_result(kernelry, files, monkeypatch):
    def fail(member, array):
        member.write(b"half")
        raise OSError(28, "No space left on device")

    Path("y.npz").write_text("old")
    before = files()
    monkeypatch.setattr(np.lib.format, "write_array", fail)
    done = kernelry("run", "m.onnx", "--input", "x.npy", "--output", "y.npz")
    assert (done.status, "No space left" in done.err, files()) == (1, True, before)


def test_convert_keeps_the_shards_of_its_source(kernelry, files):
    document = json.loads(Path("web/model.json").read_text())
    document["weightsManifest"][0]["paths"] = ["web/group1-shard1of1.bin"]
    Path("outer.json").write_text(json.dumps(document))
    before = files()
    done = kernelry("convert", "outer.json", "web")
    assert (done.status, "the source's weights" in done.err, files()) == (1, True, before)
    shutil.copy("web/model.json", "web/inner.json")
    for source in ("web/inner.json", "m.onnx", "outer.json"):
        assert kernelry("convert", source, "web").status == 0


@pytest.mark.parametrize("encoding", ["cp1252", "ascii"])
def test_a_console_that_lacks_a_letter_gets_its_escape(tmp_path, encoding):
    (tmp_path / "模型.onnx").write_bytes(renamed("λ"))
    command = [sys.executable, "-m", "kernelry", "profile", "模型.onnx", "--backend", "reference"]
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.startswith(rb"\u6a21\u578b.onnx on 'reference', with \u03bb [2].")


def test_a_reader_that_leaves_early_is_no_error():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "kernelry", "kernels"]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
