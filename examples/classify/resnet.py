"""ResNet-18 as a traced function, from 224 by 224 RGB bytes to ImageNet's probabilities.

Its weights (47 MB) and labels come from Hugging Face. It needs `pip install ".[examples]"`.
"""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import kernelry as kr

SIDE = 224
MEAN, DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255


def labels() -> list[str]:
    config = json.loads(Path(hf_hub_download("microsoft/resnet-50", "config.json")).read_bytes())
    return [config["id2label"][str(i)].partition(",")[0] for i in range(1000)]


def traced() -> kr.graph.Graph:
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))

    def layer(x: kr.Tensor, conv: str, norm: str, stride: int = 1) -> kr.Tensor:
        filter = weights[f"{conv}.weight"].transpose(2, 3, 1, 0)
        x = kr.nn.conv2d(x, filter, strides=stride, padding=len(filter) // 2)
        parts = ("running_mean", "running_var", "bias", "weight")
        return kr.nn.batch_norm(x, *(weights[f"{norm}.{part}"] for part in parts), epsilon=1e-5)

    def classify(inputs: dict[str, kr.Tensor]) -> dict[str, kr.Tensor]:
        x = (kr.astype(inputs["pixels"], kr.float32)[None] - MEAN) / DEVIATION
        x = kr.nn.max_pool(kr.nn.relu(layer(x, "conv1", "bn1", 2)), 3, strides=2, padding=1)
        for block in (f"layer{stage}.{i}" for stage in (1, 2, 3, 4) for i in (0, 1)):
            stride = 2 if f"{block}.downsample.0.weight" in weights else 1
            y = kr.nn.relu(layer(x, f"{block}.conv1", f"{block}.bn1", stride))
            if stride == 2:
                x = layer(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            x = kr.nn.relu(x + layer(y, f"{block}.conv2", f"{block}.bn2"))
        logits = kr.mean(x, axis=(1, 2)) @ weights["fc.weight"].T + weights["fc.bias"]
        return {"probabilities": kr.nn.softmax(logits[0])}

    return kr.graph.trace(classify, {"pixels": kr.zeros((SIDE, SIDE, 3), dtype=kr.uint8)})
