"""Transformers from both of PyTorch's exporters, and as ONNX Runtime's optimizers rewrite them.

    tox -e exporters -- [--backend NAME] [PART_OF_A_NAME ...]

Each must trace to its layers' names and agree with ONNX Runtime. It is no part of the test suite,
which does without PyTorch.
"""

import argparse
import contextlib
import io
import itertools
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import transformers

import kernelry as kr
from support import no_telemetry  # noqa: F401
from support.onnx_models import runtime_session

DEPTH, HEADS, WIDTH = 2, 4, 64
SIZES = {"num_hidden_layers": DEPTH, "num_attention_heads": HEADS, "hidden_size": WIDTH}
ENCODER = {"Attention": DEPTH, "LayerNorm": 2 * DEPTH + 1, "Gelu": DEPTH}
LAYERS = (*ENCODER, "RMSNorm")
_rng = np.random.default_rng(0)


def tokens(batch, length):
    mask = np.arange(length) < np.linspace(length, length / 2, batch)[:, None]
    return {"input_ids": _rng.integers(0, 99, mask.shape), "attention_mask": mask.astype(np.int64)}


def floats(name, *shape):
    return lambda batch, _: {name: _rng.standard_normal((batch, *shape), np.float32)}


def built(family, **settings):
    def build(attention):
        config = transformers.AutoConfig.for_model(family, **SIZES, **settings)
        model = transformers.AutoModel.from_config(config, attn_implementation=attention)
        return model.encoder if family == "whisper" else model

    return build


TEXT = {"vocab_size": 99, "use_cache": False, "bos_token_id": 0, "eos_token_id": 0}
SPEECH = {"max_source_positions": 20, "decoder_attention_heads": HEADS, "decoder_layers": 1}
# How to build it, its inputs, its layers, and its kind for ONNX Runtime's transformer optimizer.
MODELS = {
    "bert": (built("bert", intermediate_size=96, **TEXT), tokens, ENCODER, "bert"),
    "gpt2": (built("gpt2", **TEXT), tokens, ENCODER, "gpt2"),
    "vit": (
        built("vit", intermediate_size=96, image_size=32, patch_size=8),
        floats("pixel_values", 3, 32, 32),
        ENCODER,
        "vit",
    ),
    "whisper": (
        built("whisper", encoder_ffn_dim=96, **SPEECH),
        floats("input_features", 80, 40),
        ENCODER | {"Gelu": DEPTH + 2},
        "bart",
    ),
    "llama": (
        built("llama", intermediate_size=96, num_key_value_heads=2, **TEXT),
        tokens,
        {"Attention": DEPTH, "RMSNorm": 2 * DEPTH + 1},
        "gpt2",
    ),
}
EXPORTERS = [("torchscript", 14), ("torchscript", 20), ("dynamo", 18), ("dynamo", 23)]


class States(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        return self.model(**dict(zip(self.names, inputs, strict=True))).last_hidden_state


def export(model, feeds, exporter, opset, path):
    for weight in model.parameters():  # or biases are 0 and scales 1, and hide mistakes
        weight.data += 0.1 * torch.randn_like(weight)
    free = {name: range(2 if x.dtype.kind == "i" else 1) for name, x in feeds.items()}
    if exporter == "dynamo":
        shapes = tuple(dict.fromkeys(axes, torch.export.Dim.DYNAMIC) for axes in free.values())
        settings = {"dynamic_shapes": (shapes,), "external_data": False}
    else:
        named = {name: {i: ("batch", "length")[i] for i in axes} for name, axes in free.items()}
        settings = {"dynamic_axes": named}
    torch.onnx.export(
        States(model, list(feeds)).eval(),
        tuple(map(torch.from_numpy, feeds.values())),
        path,
        input_names=list(feeds),
        opset_version=opset,
        dynamo=exporter == "dynamo",
        **settings,
    )


def rewritten(path, kind):
    """The file itself, and what each of ONNX Runtime's optimizers makes of it."""
    import onnxruntime
    from onnxruntime.transformers import optimizer

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath, options.log_severity_level = f"{path}.session", 4
    onnxruntime.InferenceSession(path, options)
    files = {"as exported": path, "from a session": options.optimized_model_filepath}
    with contextlib.suppress(Exception):  # it fails on many files of the newer exporter
        fused = optimizer.optimize_model(str(path), kind, HEADS, WIDTH, opt_level=0)
        fused.save_model_to_file(f"{path}.fused")
        runtime_session(f"{path}.fused")
        files["fused"] = f"{path}.fused"
    return files


def check(path, inputs, layers, backend):
    model, session = kr.load(path, backend=backend), runtime_session(path)
    for sizes in ((2, 9), (1, 16), (3, 5)):
        feeds = inputs(*sizes)
        (expected,), (got,) = session.run(None, feeds), model.run(feeds).values()
        np.testing.assert_allclose(got, expected, 1e-4, 1e-4, strict=True)
        found = Counter(str(node.op) for node in model.trace(feeds).nodes if node.op in LAYERS)
        assert found == layers, dict(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--backend", default="cpu")
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    for family, attention, exporter in itertools.product(MODELS, ("eager", "sdpa"), EXPORTERS):
        name = " ".join(map(str, (family, attention, *exporter)))
        # There the exporter writes rotations that ONNX Runtime refuses for a batch.
        if (family, exporter[1]) == ("llama", 23) or not any(x in name for x in options.names):
            continue
        build, inputs, layers, kind = MODELS[family]
        with tempfile.TemporaryDirectory() as folder:
            with contextlib.redirect_stdout(io.StringIO()):
                export(build(attention), inputs(2, 7), *exporter, path := Path(folder, "m.onnx"))
                files = rewritten(path, kind)
            for form, file in files.items():
                try:
                    check(file, inputs, layers, options.backend)
                    print(f"passed: {name}, {form}", flush=True)
                except (AssertionError, kr.KernelryError) as error:
                    failures += 1
                    print(f"FAILED: {name}, {form}: {' '.join(str(error).split())[:400]}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
