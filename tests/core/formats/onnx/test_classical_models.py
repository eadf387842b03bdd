"""The operators of ai.onnx.ml, beside ONNX Runtime. `tox -e converters` tries real converters."""

import pickle

import numpy as np
import pytest
from onnx import helper, numpy_helper

import kernelry as kr
from kernelry import onnx_backend
from kernelry.cli import main
from kernelry.formats.onnx.registry import IMPORTERS
from support.classical_models import DOMAIN, forest, model, node, numbers, rows
from support.onnx_models import floats, onnx_runtime

X, HOLES, WHOLE = floats(9, 4), rows(60), np.int64([[3, 0], [7, 3], [1, 1]])
TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO")
CASES = []


def case(op, x=X, opset=3, **attrs):
    outputs = ["label", "y"] if op.endswith("Classifier") else ["y"]
    CASES.append(pytest.param(node(op, outputs=outputs, **attrs), x, opset, id=op))


def share(rng):
    return rng.random() / 7


case("Scaler", offset=numbers(4), scale=numbers(4))
case("Scaler", WHOLE, offset=[1.0], scale=[0.5])
for norm in ("MAX", "L1", "L2"):
    case("Normalizer", np.vstack([abs(X), 0 * X]), norm=norm)
case("Binarizer", threshold=0.5)
case("Imputer", HOLES, imputed_value_floats=numbers(4), replaced_value_float=np.nan)
case("Imputer", WHOLE, imputed_value_int64s=[9], replaced_value_int64=3)
case("FeatureVectorizer", inputdimensions=[6])
case("OneHotEncoder", WHOLE, cats_int64s=[7, 3, 0])
case("OneHotEncoder", WHOLE, cats_int64s=[7, 3, 0, 1], zeros=0)
case("LabelEncoder", WHOLE, keys_int64s=[7, 3], values_floats=[0.5, 2.0], default_float=9.0)
case("LabelEncoder", HOLES, 4, keys_floats=[np.nan, 0.5], values_int64s=[4, 5], default_int64=8)
case("LabelEncoder", WHOLE, keys_int64s=[7, 3], values_strings=["a", "é"], default_string="?")
case("ZipMap", classlabels_int64s=[4, 9, -1, 2])
case("ZipMap", classlabels_strings=[*"abcd"])
case("LinearRegressor", coefficients=numbers(2, 4), intercepts=numbers(2), targets=2)
for transform in TRANSFORMS:
    linear = {"coefficients": numbers(3, 4), "intercepts": numbers(3), "post_transform": transform}
    case("LinearClassifier", classlabels_ints=[5, 3, 9], **linear)
    voting = {"post_transform": transform, "base_values": numbers(3), **forest("class", range(3))}
    case("TreeEnsembleClassifier", HOLES, classlabels_strings=["x", "y", "z"], **voting)
for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
    settings = {"aggregate_function": aggregate, "n_targets": 2, "base_values": numbers(2)}
    for x in (HOLES, HOLES.astype(np.float64)):
        case("TreeEnsembleRegressor", x, **settings, **forest("target", range(2)))
case("TreeEnsembleRegressor", HOLES, n_targets=1, **forest("target", [0, 0]))
chances = forest("target", [0], weight=share)
case("TreeEnsembleRegressor", HOLES, n_targets=1, post_transform="PROBIT", **chances)
two = {"classlabels_int64s": [0, 1]}
case("TreeEnsembleClassifier", HOLES, **two, **forest("class", [0], weight=share))
margins = {"post_transform": "LOGISTIC", "base_values": [0.3], **forest("class", [0])}
case("TreeEnsembleClassifier", HOLES, **two, **margins)
case(
    *("TreeEnsemble", HOLES * 2, 5),
    n_targets=2,
    aggregate_function=1,
    tree_roots=[0, 2],
    nodes_modes=numpy_helper.from_array(np.uint8([1, 6, 2])),
    nodes_featureids=[0, 1, 2],
    nodes_splits=numpy_helper.from_array(np.float32([0.5, 0, 0])),
    membership_values=numpy_helper.from_array(np.float32([-1, 0, 1, np.nan])),
    nodes_truenodeids=[1, 0, 3],
    nodes_trueleafs=[0, 1, 1],
    nodes_missing_value_tracks_true=[1, 0, 1],
    nodes_falsenodeids=[2, 1, 4],
    nodes_falseleafs=[1, 1, 1],
    leaf_targetids=[0, 0, 1, 1, 0],
    leaf_weights=numpy_helper.from_array(floats(5)),
)
for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
    machine = {"kernel_type": kernel, "kernel_params": [0.3, 0.5, 3.0]}
    machine["support_vectors"] = numbers(6, 4)
    one = {"coefficients": numbers(6), "rho": numbers(1), **machine}
    case("SVMRegressor", n_supports=6, **one)
    case("SVMRegressor", n_supports=6, one_class=1, **one)
    case("SVMClassifier", vectors_per_class=[2, 4], classlabels_strings=["no", "yes"], **one)
    three = {"vectors_per_class": [1, 3, 2], "classlabels_ints": [4, 5, 6], **machine}
    three |= {"coefficients": numbers(2, 6), "rho": numbers(3)}
    case("SVMClassifier", **three)
    case("SVMClassifier", prob_a=[-1.0, -0.5, -2.0], prob_b=numbers(3), **three)


def assert_same(got, expected):
    if isinstance(expected, list):
        assert type(got) is list and [{*row} for row in got] == [{*row} for row in expected]
        got, expected = (np.array([[r[k] for k in sorted(r)] for r in x]) for x in (got, expected))
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(got, expected, 2e-5, 2e-5, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)


def assert_like_the_runtime(loaded, data, x):
    for got, expected in zip(
        loaded.run({"x": x}).values(), onnx_runtime(data, {"x": x}), strict=True
    ):
        assert_same(got, expected)


@pytest.mark.parametrize("backend", ["reference"], indirect=True)
@pytest.mark.parametrize(("operator", "x", "opset"), CASES)
def test_an_operator_at_several_batch_sizes(backend, operator, x, opset):
    data = model([operator], operator.output, x, opset)
    loaded = kr.load(data)
    for count in (len(x), 1, 2):
        assert_like_the_runtime(loaded, data, x[:count])
    assert all(len(y) == 0 for y in loaded.run({"x": x[:0]}).values())


def test_every_importer_has_a_case():
    tried = {each.id for each in CASES} | {"ArrayFeatureExtractor"}  # the pipeline's
    assert {op for domain, op in IMPORTERS if domain == DOMAIN} == tried


def pipeline():
    """As skl2onnx writes one: columns, a scaler, a forest, and dicts of probabilities."""
    labels = {"classlabels_strings": ["cat", "dog", "émeu"]}
    votes = forest("class", range(3), weight=share)
    nodes = [
        helper.make_node("Constant", [], ["order"], value_ints=[3, 0, 2, 1]),
        node("ArrayFeatureExtractor", ["x", "order"], ["columns"]),
        node("Scaler", ["columns"], ["scaled"], offset=[0.25] * 4, scale=[2.0] * 4),
        node("TreeEnsembleClassifier", ["scaled"], ["best", "scores"], **labels, **votes),
        helper.make_node("Identity", ["best"], ["label"]),
        node("ZipMap", ["scores"], ["chances"], **labels),
    ]
    return model(nodes, ["label", "chances"], HOLES)


def test_a_pipeline_on_every_backend(backend):
    loaded = kr.load(data := pipeline())
    with kr.profile() as profile:
        assert_like_the_runtime(loaded, data, HOLES)
    (trees,) = (record for record in profile.records if record.name == "TreeEnsemble")
    if kr.get_backend() == "cpu" and not kr.flags.small_route:
        assert (trees.route, trees.backend) == ("native", "cpu")


def test_labels_and_dicts_reach_every_caller():
    loaded, data = kr.load(pipeline()), pipeline()
    assert_like_the_runtime(pickle.loads(pickle.dumps(loaded)), data, HOLES)
    for results in (loaded(HOLES), onnx_backend.prepare(data).run([HOLES])):
        for got, expected in zip(results, onnx_runtime(data, {"x": HOLES}), strict=True):
            assert_same(got, expected)
    assert loaded.run({"x": HOLES}, ["scores"])["scores"].shape == (60, 3)


def test_the_command_line_prints_and_saves_labels(tmp_path, capsys):
    path, rows_path, saved = (tmp_path / name for name in ("m.onnx", "x.npy", "y.npz"))
    path.write_bytes(pipeline())
    np.save(rows_path, HOLES[:1])
    (label,), (chances,) = onnx_runtime(pipeline(), {"x": HOLES[:1]})
    command = ["run", str(path), "--input", f"x={rows_path}"]
    assert main([*command, "--output", str(saved)]) == 0
    assert label in capsys.readouterr().out
    with np.load(saved) as arrays:
        assert arrays["label"].tolist() == [label]
        np.testing.assert_allclose(arrays["chances"], [[*chances.values()]], 1e-5)
    assert main([*command, "--top", "1"]) == 0
    assert f"class {label}" in capsys.readouterr().out


def test_what_holds_only_numbers_refuses_labels(tmp_path):
    loaded = kr.load(pipeline())
    with pytest.raises(kr.KernelryError, match="holds strings or dicts"):
        kr.jit(loaded)(HOLES)
    with pytest.raises(kr.ModelError, match="holds strings or dicts"):
        loaded.save(tmp_path / "model", {"x": (1, 4)})


def test_computing_with_strings_is_refused():
    words = node("LabelEncoder", keys_int64s=[7], values_strings=["a"])
    data = model([words, helper.make_node("Equal", ["y", "y"], ["same"])], ["same"], WHOLE)
    with pytest.raises(kr.ModelError, match="unsupported type string"):
        kr.load(data)


@pytest.mark.parametrize(
    ("name", "wrong", "words"),
    [
        ("nodes_truenodeids", 0, "is a cycle"),
        ("nodes_falsenodeids", 99, "names node 99 of tree 0"),
        ("nodes_featureids", 4, "read feature 4"),
        ("nodes_featureids", -1, "holds -1"),
        ("nodes_nodeids", 1, "two nodes of id 1"),
        ("nodes_modes", "BRANCH", "holds 'BRANCH'"),
        ("target_ids", 1, "holds 1"),
    ],
)
def test_a_damaged_forest_is_refused(name, wrong, words):
    attrs = forest("target", [0])
    attrs[name][0] = wrong
    data = model([node("TreeEnsembleRegressor", n_targets=1, **attrs)], ["y"], X)
    with pytest.raises(kr.ModelError, match=words):
        kr.load(data).run({"x": X})


def test_an_unknown_category_is_refused_if_the_model_asks():
    data = model([node("OneHotEncoder", cats_int64s=[7, 3], zeros=0)], ["y"], WHOLE)
    with pytest.raises(kr.ModelError, match="a category that it does not know"):
        kr.load(data).run({"x": WHOLE})
