"""Write the benchmark models as ONNX files: `make_models.py FOLDER [--models resnet18 ...]`.

Batch norms are left unfolded, as a training framework exports them, so that the optimizer has real
work. ResNet-18, ResNet-50 and MiniLM carry pretrained weights from Hugging Face; MobileNetV2 has
the real architecture and seeded random weights. Needs onnx, safetensors and huggingface_hub.
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

BATCH_NORM_PARTS = ("weight", "bias", "running_mean", "running_var")
# expansion, output channels, repeats, first stride
MOBILENET_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


class Classifier:
    """An image classifier under construction; operands are value names or arrays."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add(self, op: str, *operands: str | np.ndarray, **attrs: object) -> str:
        inputs = [x if isinstance(x, str) else self._constant(x) for x in operands]
        output = f"{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [output], output, **attrs))
        return output

    def conv_bn(
        self, x: str, weight: np.ndarray, norm: list[np.ndarray], stride: int, group: int = 1
    ) -> str:
        size = weight.shape[-1]
        y = self.add("Conv", x, weight, strides=[stride] * 2, pads=[size // 2] * 4, group=group)
        return self.add("BatchNormalization", y, *norm)

    def finish(self, x: str, weight: np.ndarray, bias: np.ndarray) -> onnx.ModelProto:
        pooled = self.add("Flatten", self.add("GlobalAveragePool", x))
        self.add("Gemm", pooled, weight, bias, transB=1)
        self.nodes[-1].output[0] = "logits"
        graph = helper.make_graph(
            self.nodes,
            "classifier",
            [helper.make_tensor_value_info("image", onnx.TensorProto.FLOAT, ["n", 3, 224, 224])],
            [helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ["n", 1000])],
            self.constants,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)

    def _constant(self, array: np.ndarray) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(array.astype(np.float32), name))
        return name


def resnet(repo: str) -> onnx.ModelProto:
    weights = load_file(hf_hub_download(repo, "model.safetensors"))
    net = Classifier()

    def conv_bn(x: str, conv: str, bn: str, stride: int) -> str:
        norm = [weights[f"{bn}.{part}"] for part in BATCH_NORM_PARTS]
        return net.conv_bn(x, weights[f"{conv}.weight"], norm, stride)

    x = net.add("Relu", conv_bn("image", "conv1", "bn1", 2))
    x = net.add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in sorted({name[:8] for name in weights if name.startswith("layer")}):
        stride = 2 if block.endswith(".0") and block != "layer1.0" else 1
        strides = [1, stride, 1] if f"{block}.conv3.weight" in weights else [stride, 1]
        y = x
        for i, conv_stride in enumerate(strides, 1):
            y = conv_bn(y, f"{block}.conv{i}", f"{block}.bn{i}", conv_stride)
            if i < len(strides):
                y = net.add("Relu", y)
        if f"{block}.downsample.0.weight" in weights:
            x = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        x = net.add("Relu", net.add("Add", y, x))
    return net.finish(x, weights["fc.weight"], weights["fc.bias"])


def mobilenet_v2() -> onnx.ModelProto:
    rng = np.random.default_rng(0)
    net = Classifier()

    def conv_bn(x: str, shape: tuple[int, ...], stride: int = 1, group: int = 1) -> str:
        weight = rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]))
        ranges = ((0.8, 1.6), (-0.2, 0.2), (-0.2, 0.2), (0.8, 1.2))
        norm = [rng.uniform(low, high, shape[0]) for low, high in ranges]
        return net.conv_bn(x, weight, norm, stride, group)

    def relu6(x: str) -> str:
        return net.add("Clip", x, np.array(0.0), np.array(6.0))

    x, channels = relu6(conv_bn("image", (32, 3, 3, 3), 2)), 32
    for expansion, width, repeats, stride in MOBILENET_STAGES:
        for i in range(repeats):
            hidden = channels * expansion
            y = x if expansion == 1 else relu6(conv_bn(x, (hidden, channels, 1, 1)))
            y = relu6(conv_bn(y, (hidden, 1, 3, 3), stride if i == 0 else 1, hidden))
            y = conv_bn(y, (width, hidden, 1, 1))
            x, channels = (net.add("Add", y, x) if i else y), width
    x = relu6(conv_bn(x, (1280, channels, 1, 1)))
    return net.finish(x, rng.standard_normal((1000, 1280)) / 36, np.zeros(1000))


def minilm() -> onnx.ModelProto:
    return onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


MODELS = {
    "mobilenet_v2": mobilenet_v2,
    "resnet18": lambda: resnet("timm/resnet18.a1_in1k"),
    "resnet50": lambda: resnet("timm/resnet50.a1_in1k"),
    "minilm": minilm,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.models:
        onnx.save(MODELS[name](), path := options.folder / f"{name}.onnx")
        print(path)


if __name__ == "__main__":
    main()
