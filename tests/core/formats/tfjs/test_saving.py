import base64
import errno
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from kernelry.cli import main
from support.image_models import model_path
from support.onnx_models import onnx_runtime, parsed
from support.tfjs.graph_models import node, placeholder, sample, write
from support.tfjs.real_tfjs import assert_close, run_in_tfjs

_rng = np.random.default_rng(0)
X = _rng.standard_normal((1, 4, 6, 6), np.float32)
WEIGHTS = {
    name: _rng.standard_normal(shape, np.float32)
    for name, shape in {
        "full": (4, 4, 3, 3),
        "each": (4, 1, 3, 3),
        "dense": (144, 5),
        "bias": (4,),
        "slopes": (4, 1, 1),
        "five": (5,),
    }.items()
}
NETWORK = parsed(
    """(float[N, 4, 6, 6] x) => (float[N, 5] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, full, bias)  b = PRelu(a, slopes)
    c = Conv<pads = [2, 0, 0, 2], group = 4>(b, each)  d = PRelu(c, slopes)
    e = Flatten(d)  f = MatMul(e, dense)  y = PRelu(f, five) }""",
    **WEIGHTS,
)
SHAPES = {"x": X.shape}


def document(folder):
    return json.loads((folder / "model.json").read_text())


def fusions(folder):
    return Counter(
        (
            node["op"],
            *(base64.b64decode(s).decode() for s in node["attr"]["fused_ops"]["list"]["s"]),
        )
        for node in document(folder)["modelTopology"]["node"]
        if "fused_ops" in node.get("attr", ())
    )


def contents(folder):
    return {
        str(path.relative_to(folder)): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
    }


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        (
            "mobilenet_v2",
            {
                ("_FusedConv2D", "BiasAdd", "Relu6"): 18,
                ("_FusedConv2D", "BiasAdd"): 17,
                ("FusedDepthwiseConv2dNative", "BiasAdd", "Relu6"): 17,
                ("_FusedMatMul", "BiasAdd"): 1,
            },
        ),
        (
            "resnet18",
            {
                ("_FusedConv2D", "BiasAdd", "Relu"): 9,
                ("_FusedConv2D", "BiasAdd"): 11,
                ("_FusedMatMul", "BiasAdd"): 1,
            },
        ),
    ],
)
def test_converted_image_models_give_onnx_runtimes_answers_in_tfjs(tmp_path, rng, name, fused):
    source, folder = model_path(name), tmp_path / "web"
    assert main(["convert", str(source), str(folder), "--shape", "image=1,3,224,224"]) == 0
    assert fusions(folder) == fused
    assert max(path.stat().st_size for path in folder.iterdir()) == 4 << 20
    feeds = {"image": rng.standard_normal((1, 3, 224, 224), np.float32)}
    (expected,) = onnx_runtime(source, feeds)
    (results,) = run_in_tfjs([(folder, feeds, ["logits"])], "wasm")
    assert_close(results["logits"], expected, 1e-4)


def test_prelu_is_fused_and_quantized_weights_mean_the_same_in_tfjs(tmp_path):
    model, (expected,) = kr.load(NETWORK, optimize=False), onnx_runtime(NETWORK, {"x": X})
    errors = {None: 1e-5, "float16": 2e-3, "uint8": 3e-2}
    for quantize in errors:
        model.save(tmp_path / str(quantize), SHAPES, quantize=quantize)
    assert fusions(tmp_path / "None") == {
        ("_FusedConv2D", "BiasAdd", "Prelu"): 1,
        ("FusedDepthwiseConv2dNative", "NoOp", "Prelu"): 1,
        ("_FusedMatMul", "BiasAdd", "Prelu"): 1,
    }
    jobs = [(tmp_path / str(quantize), {"x": X}, ["y"]) for quantize in errors]
    for backend in ("cpu", "wasm"):
        for (folder, _, _), results, error in zip(
            jobs, run_in_tfjs(jobs, backend), errors.values(), strict=True
        ):
            assert_close(results["y"], expected, error)
            assert_close(kr.load(folder)(X).numpy(), results["y"])
    whole, half, quarter = (next(job[0].glob("*.bin")).stat().st_size for job in jobs)
    assert half < 0.52 * whole
    assert quarter < 0.32 * whole


def test_weights_that_float16_cannot_hold_are_kept_whole(tmp_path):
    data = parsed("(float[1, 2] x) => (float y) { y = MatMul(x, w) }", w=[[1e6], [0.1]])
    kr.load(data).save(tmp_path, quantize="float16")
    assert_close(kr.load(tmp_path)([[1, 0]]).numpy(), np.array([[1e6]]))


def test_any_name_is_kept_and_narrow_integers_wrap(tmp_path):
    data = parsed(
        """(uint8[3] "in:0", float[1] "in") => (uint8[3] "onnx::Add_1", float "in", float[1] "7")
        { "onnx::Add_1" = Add("in:0", "in:0")  "7" = Neg(w) }""",
        w=[2.0],
    )
    kr.load(data).save(tmp_path)
    feeds = {"in:0": np.array([1, 128, 255], np.uint8), "in": np.array([5], np.float32)}
    expected = {"onnx::Add_1": [2, 0, 254], "in": [5], "7": [-2]}
    for results in (
        kr.load(tmp_path).run(feeds),
        *run_in_tfjs([(tmp_path, feeds, list(expected))]),
    ):
        assert {name: y.tolist() for name, y in results.items()} == expected


def test_the_keys_of_a_signature_are_kept(tmp_path):
    folder, feeds, _, _ = sample("facemesh")
    kr.load(folder).save(tmp_path, {"input_1:0": feeds["input_1"].shape})
    before, after = (document(each)["signature"]["outputs"] for each in (folder, tmp_path))
    assert [(key, entry["name"]) for key, entry in after.items()] == [
        (key, entry["name"]) for key, entry in before.items()
    ]


@pytest.mark.parametrize(
    ("message", "data", "options"),
    [
        ("free dimensions.*--shape x=1,4,6,6", NETWORK, {}),
        ("no input 'z'", NETWORK, {"input_shapes": {"z": X.shape}}),
        ("must be 'x' float32", NETWORK, {"input_shapes": {"x": (1, 3, 6, 6)}}),
        ("whole numbers", NETWORK, {"input_shapes": {"x": (-1, 4, 6, 6)}}),
        ("Pass a dict", NETWORK, {"input_shapes": X.shape}),
        ("float16, uint8", NETWORK, {"input_shapes": SHAPES, "quantize": "int4"}),
        (
            "Reshape node 'y' depends on the values",
            parsed("(float[4] x, int64[2] s) => (float y) { y = Reshape(x, s) }"),
            {},
        ),
        (
            "integer 1099511627776",
            parsed("(int64[1] x) => (int64 y) { y = Add(x, w) }", w=2**40),
            {},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_save_leaves_nothing(tmp_path, message, data, options):
    with pytest.raises(kr.KernelryError, match=message):
        kr.load(data).save(tmp_path / "web", **options)
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("step", ["write_bytes", "write_text", "rename", "replace"])
def test_a_full_disk_changes_nothing(tmp_path, monkeypatch, exists, step):
    def fail(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    model = kr.load(NETWORK)
    if exists:
        model.save(tmp_path / "web", SHAPES)
    before = contents(tmp_path)
    monkeypatch.setattr(Path, step if exists or step != "replace" else "rename", fail)
    with pytest.raises(kr.ModelError, match="No space left"):
        model.save(tmp_path / "web", SHAPES, quantize="uint8")
    assert contents(tmp_path) == before


def test_saving_again_replaces_the_model_and_spares_other_files(tmp_path):
    (tmp_path / "index.html").write_text("<p>")
    for batch in (1, 2, 3):
        kr.load(NETWORK).save(tmp_path, {"x": (batch, 4, 6, 6)})
        assert kr.load(tmp_path).inputs[0].shape == (batch, 4, 6, 6)
        (group,) = document(tmp_path)["weightsManifest"]
        assert set(contents(tmp_path)) == {"index.html", "model.json", *group["paths"]}


def test_what_is_not_a_model_is_not_overwritten(tmp_path):
    (tmp_path / "model.json").write_text('{"notes": 1}')
    for message, target in (("not a TF.js model", tmp_path), ("a file", tmp_path / "model.json")):
        with pytest.raises(kr.ModelError, match=message):
            kr.load(NETWORK).save(target, SHAPES)
    assert contents(tmp_path) == {"model.json": b'{"notes": 1}'}


def test_the_command_quantizes_and_spares_its_source(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("net.onnx").write_bytes(NETWORK)
    assert (
        main(["convert", "net.onnx", "out/web", "--shape", "2,4,6,6", "--quantize", "uint8"]) == 0
    )
    assert '"quantization": {"dtype": "uint8"' in Path("out/web/model.json").read_text()
    before = contents(tmp_path)
    for message, arguments in (
        ("is the source", ["out/web", "out/../out/web"]),
        ("--shape x=1,4,6,6", ["net.onnx", "other"]),
    ):
        capsys.readouterr()
        assert main(["convert", *arguments]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
    assert contents(tmp_path) == before


def test_a_layers_model_is_not_overwritten(tmp_path):
    before = contents(write(tmp_path, [], modelTopology={"model_config": {}}))
    with pytest.raises(kr.ModelError, match="layers model"):
        kr.load(NETWORK).save(tmp_path, SHAPES)
    assert contents(tmp_path) == before


def test_an_earlier_shard_stays_only_if_another_json_file_names_it(tmp_path):
    model = kr.load(NETWORK)
    model.save(tmp_path, SHAPES)
    (tmp_path / "copy.json").write_text(json.dumps(document(tmp_path)))
    (tmp_path / "labels.json").write_text("[]")
    for _ in range(3):
        model.save(tmp_path, SHAPES)
        assert len(list(tmp_path.glob("*.bin"))) == 2
    assert_close(kr.load(tmp_path / "copy.json")(X).numpy(), kr.load(tmp_path)(X).numpy())


def test_metadata_is_kept_without_the_old_signature(tmp_path):
    kept = {"labels": ["cat", "dog"], "structuredOutputKeys": ["scores"]}
    old = {**kept, "signature": {"outputs": {"y": {}}}, "originalNames": {"gone": "a:b"}}
    write(tmp_path, [placeholder("x", [2]), node("y", "Neg", "x")], userDefinedMetadata=old)
    kr.load(tmp_path).save(tmp_path)
    assert document(tmp_path)["userDefinedMetadata"] == kept


def test_names_like_integers_keep_their_order_in_tfjs(tmp_path):
    text = """(float[1] x, float[1] "1") => (float[1] "20", float[1] "3")
        { "20" = Sub(x, "1")  "3" = Neg(x) }"""
    kr.load(parsed(text)).save(tmp_path)
    five, two = np.float32([5]), np.float32([2])
    feeds = {"x": five, "1": two}
    jobs = [(tmp_path, {"first": five, "second": two}, None), (tmp_path, feeds, ["20", "3"])]
    by_position, by_name = run_in_tfjs(jobs)
    assert [y.tolist() for y in by_position.values()] == [[3], [-5]]
    for results in (by_name, kr.load(tmp_path).run(feeds)):
        assert {name: y.tolist() for name, y in results.items()} == {"20": [3], "3": [-5]}


@pytest.mark.parametrize("engine", ["cpu", "wasm"])
def test_layers_are_written_as_their_pieces(tmp_path, engine):
    w = np.random.default_rng(1).standard_normal((6, 6), np.float32)
    data = parsed(
        """(float[1, 4, 6, 6] x) => (float[1, 4, 6, 6] y) {
        a = LayerNormalization(x, scale, scale)  b = MatMul(a, w)  c = Gelu(b)
        d = Attention<is_causal = 1>(c, a, a)  e = Attention<is_causal = 1>(d, c, a)
        f = Gelu<approximate = "tanh">(e)  y = RMSNormalization(f, scale) }""",
        opset=23,
        ir_version=10,
        w=w,
        scale=w[0],
    )
    model = kr.load(data)
    assert {"LayerNorm", "Gelu", "Attention"} <= {n.op for n in model.trace({"x": X}).nodes}
    model.save(tmp_path)
    (result,) = run_in_tfjs([(tmp_path, {"x": X}, ["y"])], engine)
    assert_close(result["y"], onnx_runtime(data, {"x": X})[0], 1e-4)
