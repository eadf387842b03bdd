"""Resizing, recurrent, quantized and fused operators against ONNX Runtime."""

import numpy as np
import pytest

import kernelry as kr
from support.onnx_models import assert_matches, floats, one_node, parsed

IMAGES = floats(2, 3, 7, 10)
COORDINATES = [
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
]


@pytest.mark.parametrize("coordinates", COORDINATES)
@pytest.mark.parametrize(
    "attrs",
    [
        *(
            {"nearest_mode": m}
            for m in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
        ),
        {"mode": "linear"},
        {"mode": "cubic"},
        {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    ],
    ids=str,
)
def test_resize(coordinates, attrs):
    attrs = {"opset": 19, "coordinate_transformation_mode": coordinates, **attrs}
    for scales in ([2.0, 2.0], [0.6, 0.7], [1.0, 1.5], [1.1, 3.0]):
        assert_matches("Resize", IMAGES, None, [1.0, 1.0, *scales], **attrs)
    for sizes in ([1, 1], [21, 4], [10, 25], [6, 14]):
        assert_matches("Resize", IMAGES, None, None, [2, 3, *sizes], **attrs)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_in_early_opsets(mode):
    assert_matches("Upsample", IMAGES, opset=7, mode=mode, scales=[1.0, 1.0, 2.0, 1.5])
    assert_matches("Upsample", IMAGES, [1.0, 1.0, 2.5, 3.0], opset=9, mode=mode)
    assert_matches("Resize", IMAGES, [1.0, 1.0, 0.6, 1.7], opset=10, mode=mode)
    assert_matches("Resize", IMAGES, floats(0), floats(0), [2, 3, 9, 4], opset=11, mode=mode)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "gates", "attrs"),
    [
        ("RNN", 1, {"clip": 0.8}),
        ("GRU", 3, {"clip": 0.8}),
        ("GRU", 3, {"linear_before_reset": 1}),
        ("LSTM", 4, {}),
        ("LSTM", 4, {"input_forget": 1}),
        ("LSTM", 4, {"clip": 0.8}),
        (
            "GRU",
            3,
            {
                "activations": ["HardSigmoid", "LeakyRelu"],
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.4],
            },
        ),
    ],
)
def test_recurrent_layers(direction, op, gates, attrs):
    ways, size = 1 + (direction == "bidirectional"), 5
    attrs = {name: value * ways if "activation" in name else value for name, value in attrs.items()}
    weights = [floats(ways, gates * size, n) / 2 for n in (4, size)]
    states = [floats(ways, 3, size) for _ in range(1 + (op == "LSTM"))]
    rest = [*states, floats(ways, 3 * size)] if op == "LSTM" else states
    settings = {"direction": direction, "hidden_size": size, "outputs": 1 + len(states), **attrs}
    assert_matches(op, floats(6, 3, 4), *weights, **settings)
    for lengths in ([6, 2, 4], [1, 0, 6]):
        given = [floats(ways, 2 * gates * size), np.int32(lengths), *rest]
        assert_matches(op, floats(6, 3, 4), *weights, *given, fed=5, **settings)


_rng = np.random.default_rng(2)
BYTES = _rng.integers(0, 256, (2, 4, 6, 700), np.uint8)
MATRIX = _rng.integers(0, 256, (700, 5), np.uint8)
FILTER = _rng.integers(0, 256, (6, 2, 3, 3), np.uint8)
ZERO, VECTOR, ROWS = np.uint8(121), floats(10), floats(2, 7, 10)
PLACES = _rng.integers(-3, 3, (2, 9, 7, 5))
REGIONS = np.float32([[0, 0, 9, 6], [2.5, 1, 3, 1.2], [-3, 2, 14, 9]])
MICROSOFT = {"domain": "com.microsoft"}
CASES = [
    ("MatMulInteger", [BYTES, MATRIX, ZERO, MATRIX[0]], {}),
    ("MatMulInteger", [BYTES | 240, MATRIX | 240], {}),
    ("ConvInteger", [BYTES, FILTER, ZERO, ZERO], {"group": 2, "pads": [1, 0, 2, 1]}),
    (
        "QLinearConv",
        [
            BYTES,
            0.5,
            ZERO,
            FILTER,
            np.float32(2) ** -np.arange(6, dtype=np.float32),
            ZERO,
            64.0,
            ZERO,
            np.int32(range(6)) * 99,
        ],
        {"group": 2, "pads": [1] * 4},
    ),
    ("QuantizeLinear", [IMAGES * 9, [0.1, 0.5, 0.02], np.int8([0, -9, 100])], {}),
    ("DequantizeLinear", [MATRIX, VECTOR[:5], MATRIX[1]], {"axis": -1}),
    *(("DynamicQuantizeLinear", [x], {"outputs": 3}) for x in (IMAGES, IMAGES * 0, abs(IMAGES))),
    ("GatherElements", [IMAGES, PLACES], {"axis": 1, "fed": 2}),
    *(
        (
            "ScatterElements",
            [IMAGES, PLACES, floats(*PLACES.shape)],
            {"axis": 1, "reduction": how, "opset": 18, "fed": 3},
        )
        for how in ("add", "mul", "max", "min")
    ),
    ("GatherND", [IMAGES, PLACES[..., :2]], {"batch_dims": 1}),
    *(("TopK", [np.round(IMAGES), [4]], {"axis": 2, "largest": n, "outputs": 2}) for n in (0, 1)),
    ("TopK", [np.round(floats(2, 1003, 3) * 3), [7]], {"axis": 1, "outputs": 2}),
    ("TopK", [IMAGES], {"k": 2, "opset": 9, "outputs": 2}),
    *(("Hardmax", [IMAGES], {"axis": 2, "opset": opset}) for opset in (11, 13)),
    ("Unique", [PLACES[0, :, :2, :1] // 2], {"axis": 0, "sorted": 0, "outputs": 4}),
    ("Mod", [PLACES * (2**60 + 1), [-7, 7, 2, -2, 5]], {}),
    ("LRN", [floats(2, 6, 3, 3) * 9], {"size": 5, "alpha": 0.1}),
    ("InstanceNormalization", [ROWS, VECTOR[:7], VECTOR[3:]], {}),
    ("LayerNormalization", [IMAGES, floats(7, 10)], {"axis": 2, "outputs": 3}),
    ("GroupNormalization", [floats(2, 10, 3), VECTOR, VECTOR], {"opset": 21, "num_groups": 2}),
    ("MeanVarianceNormalization", [IMAGES], {"opset": 9}),
    *(
        (
            "GridSample",
            [IMAGES, floats(2, 4, 5, 2) * 2],
            {"mode": mode, "padding_mode": padding, "align_corners": align, "fed": 2},
        )
        for mode in ("nearest", "bilinear", "bicubic")
        for padding, align in (("zeros", 0), ("reflection", 0), ("reflection", 1), ("border", 1))
    ),
    *(
        (
            "RoiAlign",
            [IMAGES, REGIONS, [1, 0, 1]],
            {
                "opset": opset,
                "output_height": 2,
                "output_width": 3,
                "sampling_ratio": ratio,
                "mode": mode,
                "fed": 3,
            },
        )
        for opset, ratio, mode in ((10, 0, "avg"), (16, 0, "avg"), (16, 2, "avg"), (16, 0, "max"))
    ),
    ("NonMaxSuppression", [floats(2, 40, 4), floats(2, 3, 40), [9], [0.2], [0.1]], {"fed": 2}),
    ("SimplifiedLayerNormalization", [ROWS, VECTOR], {}),
    ("Gelu", [ROWS], MICROSOFT),
    *((op, [ROWS, VECTOR], MICROSOFT) for op in ("BiasGelu", "FastGelu")),
    ("QuickGelu", [ROWS], MICROSOFT),
    ("SkipLayerNormalization", [ROWS, floats(2, 7, 10), VECTOR, floats(10), floats(10)], MICROSOFT),
    ("QuantizeLinear", [ROWS, 0.01, ZERO], MICROSOFT),
    ("DequantizeLinear", [MATRIX, 0.01, ZERO], MICROSOFT),
    (
        "MatMulIntegerToFloat",
        [BYTES, MATRIX, 1e-3, VECTOR[:5] / 99, ZERO, MATRIX[0], VECTOR[5:]],
        MICROSOFT,
    ),
    ("DynamicQuantizeMatMul", [ROWS, MATRIX[:10], 0.01, ZERO, VECTOR[:5]], MICROSOFT),
]


@pytest.mark.parametrize(("op", "operands", "settings"), CASES, ids=[case[0] for case in CASES])
def test_operators_match_onnx_runtime(op, operands, settings):
    assert_matches(op, *operands, **settings)


@pytest.mark.parametrize(
    ("op", "operands", "settings"),
    [
        ("ConvTranspose", [IMAGES, floats(3, 4, 4, 4), floats(4)], {"strides": [2, 2]}),
        ("Resize", [IMAGES, None, [1.0, 1.0, 2.0, 2.0]], {"mode": "linear"}),
        ("LSTM", [ROWS, floats(1, 8, 10), floats(1, 8, 2)], {"hidden_size": 2}),
        ("GroupNormalization", [floats(2, 10, 3), VECTOR, VECTOR], {"opset": 21, "num_groups": 2}),
        ("Gelu", [ROWS], {"opset": 20}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
def test_common_layers_are_compiled_whole(backend, op, operands, settings):
    assert_matches(op, *operands, **settings)
    data, feeds = one_node(op, *operands, **settings)
    with kr.profile() as profile:
        kr.load(data).run(feeds)
    ran = [record for record in profile.records if record.route != "decomposed"]
    assert {(record.backend, record.reason) for record in ran} == {(backend, "compiled")}


@pytest.mark.parametrize(("opset", "axes"), [(11, "<axes=[0]>(e)"), (13, "(e, a)"), (18, "(e, a)")])
def test_a_spelt_out_log_sum_exp_keeps_its_digits(opset, axes):
    body = f"e = Exp(x) s = ReduceSum{axes} y = Log(s)"
    model = kr.load(parsed(f"(float[2] x) => (float[1] y, float[1] s) {{ {body} }}", opset, a=[0]))
    for x in ([0, -30], [1, 2], [-np.inf, -np.inf], [np.inf, 0]):
        y, s = model(x)
        np.testing.assert_allclose(y, [np.logaddexp(*np.float64(x))], rtol=1e-5)
        np.testing.assert_allclose(s, [np.exp(x).sum()], rtol=1e-5)


@pytest.mark.parametrize(("mode", "ratio"), [("avg", 0), ("max", 13)])
def test_roi_align_with_many_samples(mode, ratio):
    regions = np.float32([[0, 0, 39, 27], [2.5, 1, 7, 3]])
    assert_matches(
        "RoiAlign", floats(1, 2, 30, 40), regions, [0, 0], mode=mode, sampling_ratio=ratio
    )
