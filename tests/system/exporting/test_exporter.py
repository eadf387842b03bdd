"""What `kr.export` and `kernelry export` take, refuse and write."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import kernelry as kr
from support.exports import exported, for_targets, run_in_c, tokens
from support.onnx_models import floats, parsed
from support.oracles import assert_close

both = for_targets("wasm", "native")
SQUARES = parsed("(float[b, n] x) => (float[b, n] y) { y = Mul(x, x) }")


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@both
def test_a_traced_function_with_loops(target, tmp_path):
    def f(xs, limit):
        last, sums = kr.scan(lambda total, x: (kr.tanh(total + x), total), xs[0], xs)
        grown = kr.while_loop(lambda x: kr.sum(x) < limit, lambda x: 2 * x, last * last)
        return {"sums": sums, "grown": grown, "same": xs, "fixed": kr.arange(3)}

    xs, limit = floats(30, 5), np.array(100, np.float32)
    run = exported(kr.graph.trace(f, xs, limit), tmp_path / "out", target)
    (got,) = run([{"input0": xs, "input1": limit}])
    sums = [xs[0].astype(float)]
    for x in xs:
        sums.append(np.tanh(sums[-1] + x))
    squares = sums.pop() ** 2
    assert_close(got["sums"], np.array(sums))
    assert_close(got["grown"], squares * 2 ** np.ceil(np.log2(limit / squares.sum())))
    assert (got["same"].tolist(), got["fixed"].tolist()) == (xs.tolist(), [0, 1, 2])


@both
def test_lengths_of_0_and_1(target, tmp_path):
    calls = [{"x": floats(*shape)} for shape in [(0, 3), (3, 0), (0, 0), (1, 1), (1, 9), (9, 1)]]
    results = exported(kr.load(SQUARES), tmp_path / "out", target)(calls)
    for got, call in zip(results, calls, strict=True):
        np.testing.assert_array_equal(got["y"], call["x"] ** 2, strict=True)


@pytest.mark.cpu
def test_constant_indices_along_a_free_axis(tmp_path):
    model = kr.load(parsed("(float[n] x) => (y) { y = Gather(x, at) }", at=np.int64([2, 0, -2])))
    x = floats(9)
    got, too_short = exported(model, tmp_path / "out", "native")([{"x": x}, {"x": x[:1]}])
    assert (got["y"].tolist(), too_short) == (x[[2, 0, -2]].tolist(), 2)
    with pytest.raises(kr.ModelError, match="index 2 is out of range"):
        kr.export(model, tmp_path / "short", target="native", input_shapes={"x": (2,)})


@pytest.mark.cpu
@pytest.mark.parametrize("frame", [7, 441])
def test_a_length_that_must_be_a_multiple(frame, tmp_path):
    text = "(float[n] x) => (y) { frames = Reshape(x, shape) y = MatMul(frames, w) }"
    w, xs = floats(frame, 3), [floats(frame * count) for count in (1, 2, 19, 300, 5001)]
    model = kr.load(parsed(text, shape=np.int64([-1, frame]), w=w))
    calls = [{"x": x} for x in (*xs, floats(frame + 1))]
    *results, uneven = exported(model, tmp_path / "out", "native")(calls)
    for got, x in zip(results, xs, strict=True):
        assert_close(got["y"], x.reshape(-1, frame).astype(float) @ w)
    assert uneven == 2


@pytest.mark.cpu
def test_a_length_that_is_unrolled_must_be_given(tmp_path):
    text = "(float[1, n] x) => (y) { parts = SplitToSequence<axis = 1>(x) "
    text += "y = ConcatFromSequence<axis = 0>(parts) }"
    with pytest.raises(kr.ModelError, match=r"needs the number of n\. Give that length"):
        kr.export(kr.load(parsed(text)), tmp_path / "out", target="native")


@pytest.mark.cpu
def test_a_faulty_loop_is_not_unrolled_for_long_lengths(tmp_path):
    text = """(float[2] start, float[n, 3] x) => (y) {
        y = Scan<num_scan_inputs = 1, body = step (a, b) => (c) { c = Add(a, b) }>(start, x)
    }"""
    with pytest.raises(kr.ModelError, match="do not broadcast"):
        kr.export(kr.load(parsed(text)), tmp_path / "out", target="native")


@both
@pytest.mark.parametrize(("quantize", "share"), [("float16", 0.55), ("uint8", 0.3)])
def test_quantize_shrinks_the_weights_as_saving_does(quantize, share, target, tmp_path):
    weights, x = floats(256, 96), floats(3, 256)
    model = kr.load(parsed("(float[3, 256] x) => (y) { y = MatMul(x, w) }", w=weights))
    (got,) = exported(model, tmp_path / "out", target, quantize=quantize)([{"x": x}])
    assert (tmp_path / "out" / "weights.bin").stat().st_size < share * weights.nbytes
    model.save(tmp_path / "saved", quantize=quantize)
    assert_close(got["y"], kr.load(tmp_path / "saved").run({"x": x})["y"])
    np.testing.assert_allclose(got["y"], x.astype(float) @ weights, atol=0.8)


@both
def test_names_stay_text(target, tmp_path):
    names = ['*/ "\\ `${x}` </script> ??/\n é\u2028', "__proto__", "__STEM__ $name"]
    model = onnx.load_from_string(parsed("(float[n] a, float[n] b) => (c) { c = Sub(a, b) }"))
    graph = model.graph
    for info, name in zip([*graph.input, *graph.output], names, strict=True):
        info.name = name
    for info in graph.input:
        info.type.tensor_type.shape.dim[0].dim_param = f"n {names[0]}"
    graph.node[0].input[:], graph.node[0].output[:] = names[:2], names[2:]
    a, b = floats(2, 5)
    run = exported(kr.load(model.SerializeToString()), tmp_path / "out", target)
    assert run([{names[0]: a, names[1]: b}])[0][names[2]].tolist() == (a - b).tolist()


@both
def test_another_process_writes_the_same_bytes(target, tmp_path):
    kr.export(tokens.model(), tmp_path / "here", target=target)
    code = "import sys, kernelry as kr; from support.exports import tokens; "
    code += "kr.export(tokens.model(), sys.argv[1], target=sys.argv[2])"
    changed = {"PYTHONHASHSEED": "7", "KERNELRY_NUM_THREADS": "3"}
    command = [sys.executable, "-c", code, tmp_path / "there", target]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | changed, check=True)
    assert contents(tmp_path / "here") == contents(tmp_path / "there")


@both
@pytest.mark.parametrize("last", ["NonZero(scores)", "Det(scores)"])
def test_a_node_that_needs_python_is_named_with_where_to_stop(last, target, tmp_path):
    text = f"(float[4, 4] x) => (y) {{ scores = Relu(x) z = {last} y = Neg(z) }}"
    proto = onnx.load_from_string(parsed(text))
    proto.graph.node[1].name = "culprit"
    model = kr.load(proto.SerializeToString())
    with pytest.raises(kr.ModelError, match=r"'culprit'.*outputs=\['scores'\]"):
        kr.export(model, tmp_path / "out", target=target)
    assert [*tmp_path.iterdir()] == []
    x = floats(4, 4)
    (got,) = exported(model, tmp_path / "out", target, outputs=["scores"])([{"x": x}])
    np.testing.assert_array_equal(got["scores"], np.maximum(x, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "web"}, "wasm, native"),
        ({"target": "gpu"}, "wasm, native"),
        ({"name": "../up"}, "name is '../up'"),
        ({"name": "9.1"}, "no C identifier"),
        ({"quantize": "int4"}, "float16"),
        ({"instructions": "avx3"}, "avx2"),
        ({"outputs": ["z"]}, "'z'"),
        ({"input_shapes": {"X": (1, 2)}}, "no input 'X'"),
        ({"input_shapes": {"x": (1, 2, 3)}}, "does not fit"),
        ({"input_shapes": {"x": (1, -2)}}, "is no shape"),
    ],
)
def test_a_wrong_argument_is_named(options, message, tmp_path):
    with pytest.raises(kr.KernelryError, match=message):
        kr.export(kr.load(SQUARES), tmp_path / "out", **{"target": "native"} | options)
    assert [*tmp_path.iterdir()] == []


def test_a_backend_that_cannot_export_is_not_started(make_backend, tmp_path):
    class Unplugged(type(make_backend("unplugged"))):
        def __init__(self):
            raise RuntimeError("no device found")

    kr.register_backend("unplugged", Unplugged)
    with pytest.raises(kr.KernelryError, match="wasm, native"):
        kr.export(kr.load(SQUARES), tmp_path / "out", target="unplugged")


def test_a_full_disk_leaves_things_as_they_were(tmp_path, monkeypatch):
    def write_bytes(path, data, write=Path.write_bytes):
        if path.suffix == ".h":
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(path, data)

    (old := tmp_path / "old").mkdir()
    (old / "notes.txt").write_text("mine")
    kr.export(tokens.model(), old, target="native")
    before = contents(old)
    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    for folder in (old, tmp_path / "new"):
        with pytest.raises(kr.ModelError, match="No space"):
            kr.export(tokens.model(-tokens.WEIGHTS), folder, target="native")
    assert ([*tmp_path.iterdir()], contents(old), before["notes.txt"]) == ([old], before, b"mine")


def test_another_models_weights_are_not_written_over(tmp_path):
    kr.export(tokens.model(), tmp_path, target="native", name="first")
    with pytest.raises(kr.ModelError, match="a folder of its own"):
        kr.export(tokens.model(), tmp_path, target="native", name="second")


def test_the_command(kernelry, tmp_path):
    (tmp_path / "m.onnx").write_bytes(SQUARES)
    done = kernelry("export", "m.onnx", "out", "--target", "native", "--shape", "x=3,?")
    assert (done.status, done.out) == (0, "Wrote out\n")
    assert '"x", float32[3, lengths[0]]' in (tmp_path / "out" / "model.h").read_text()
    x = floats(3, 11)
    np.testing.assert_array_equal(run_in_c(tmp_path / "out", [{"x": x}])[0]["y"], x * x)
    done = kernelry("export", "m.onnx", "m.onnx", "--target", "wasm")
    assert (done.status, "it is a file" in done.err) == (1, True)
