"""Layers that enlarge, pad or normalize an image, at sizes that change from call to call."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.formats.program import Step
from support.onnx_models import floats, onnx_runtime, parsed

WEIGHTS = {
    "w": floats(19, 3, 1, 1),
    "v": floats(5, 19, 1, 1),
    "scales": np.float32([1, 1, 2, 1.5]),
    "front": [1, 19],
    "extra": [7, 4],
    "one_group": [0, 1, -1],
    "gain": floats(1),
    "two": [2],
    "four": [4],
    "pads": [0, 0, 2, 0, 0, 0, 1, 3],
    **{f"w{k}": floats(19, 19, k, k) for k in (2, 3, 4)},
    "few": floats(19, 3, 6, 4),
}
# Each makes b from a, between two convolutions.
LAYERS = {
    "nearest": 'b = Resize<mode="nearest">(a, , scales)',
    "linear": 'b = Resize<mode="linear">(a, , scales)',
    "cubic to a computed size": """
        shape = Shape(x)
        size = Slice(shape, two, four)
        larger = Add(size, extra)
        sizes = Concat<axis=0>(front, larger)
        b = Resize<mode="cubic", coordinate_transformation_mode="align_corners">(a, , , sizes)""",
    "reflect": 'b = Pad<mode="reflect">(a, pads)',
    "edge": 'b = Pad<mode="edge">(a, pads)',
    "group norm": """
        groups = Reshape(a, one_group)
        normal = InstanceNormalization(groups, gain, gain)
        shape = Shape(a)
        b = Reshape(normal, shape)""",
    "blocks": "b = ConvTranspose<strides=[2, 2]>(a, w2)",
    "overlapping": "b = ConvTranspose<strides=[2, 2], pads=[1, 1, 1, 1]>(a, w4)",
    "uneven": "b = ConvTranspose<strides=[2, 2], pads=[1, 1, 0, 0]>(a, w3)",
    "few channels": """
        c = ConvTranspose<strides=[3, 2], pads=[4, 1, 0, 2], output_padding=[2, 1]>(a, few)
        b = Conv(c, w)""",
}


def model_of(layer):
    text = f"(float[1, 3, H, W] x) => (y) {{ a = Conv(x, w) {LAYERS[layer]} y = Conv(b, v) }}"
    return parsed(text, **WEIGHTS)


@pytest.mark.parametrize("layer", LAYERS)
def test_new_sizes_match_onnx_runtime_and_are_not_traced(layer, monkeypatch):
    data, traced, apply = model_of(layer), [], Step.apply
    model = kr.load(data)
    for number, size in enumerate([(9, 10), (12, 14), (7, 22), (15, 8)]):
        if number == 2:
            monkeypatch.setattr(Step, "apply", lambda *given: traced.append(1) or apply(*given))
        feeds = {"x": floats(1, 3, *size)}
        (expected,) = onnx_runtime(data, feeds)
        tolerance = 1e-5 * np.abs(expected).max()
        np.testing.assert_allclose(model.run(feeds)["y"], expected, 0, tolerance, strict=True)
    assert not traced


@pytest.mark.parametrize("layer", LAYERS)
def test_the_image_stays_channels_last(layer):
    nodes = kr.load(model_of(layer)).trace({"x": floats(1, 3, 9, 10)}).nodes
    assert sum(node.op == "Transpose" and len(node.output.shape) == 4 for node in nodes) == 2


@pytest.mark.parametrize(("layer", "taps"), [("blocks", 4), ("overlapping", 16), ("uneven", 9)])
def test_a_transposed_convolution_multiplies_no_inserted_zeros(layer, taps):
    nodes = kr.load(model_of(layer)).trace({"x": floats(1, 3, 9, 10)}).nodes
    inner = [node for node in nodes if "Conv" in node.op][1:-1]
    work = sum(n.inputs["filter"].spec.size * np.prod(n.output.shape[:3]) for n in inner)
    assert work == 9 * 10 * taps * 19 * 19


@pytest.mark.parametrize("mode", ["edge", "reflect", "symmetric", "wrap"])
def test_borders_of_every_width_match_numpy(mode):
    with kr.use_backend("reference"):
        for length, before, after in np.ndindex(4, 6, 6):
            x = np.arange(length + 1)
            np.testing.assert_array_equal(
                kr.pad(x, (before, after), mode), np.pad(x, (before, after), mode)
            )
