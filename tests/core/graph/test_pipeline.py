"""Every pass has a name, and jit and load run the same ones."""

import pkgutil

import numpy as np
import pytest

import kernelry as kr
from kernelry.graph import PIPELINE, optimizer, passes
from support.onnx_models import parsed
from support.rewrites import kernels, normal, optimized

X = normal(1, 4, 4, 3)


def padded(x):
    x = kr.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
    return kr.maximum(kr.nn.conv2d(x, normal(3, 3, 3, 2), padding="valid"), 0)


def test_each_file_is_a_named_pass():
    files = {module.name for module in pkgutil.iter_modules(passes.__path__)}
    # Inlining needs to be told which nodes.
    assert files - {"inline", "widen_halves"} == {each.__name__ for each in PIPELINE}


def test_a_pass_can_be_left_out():
    others = [each for each in PIPELINE if each.__name__ != "fold_padding"]
    assert kernels(optimized(padded, X, passes=others)) == "PadV2 FusedConv2D:relu"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("fuse", "FusedConv2D:relu"),
        ("simplify", "PadV2 Conv2D Relu"),
        ("fold_padding", "Conv2D Maximum"),
        ("recognize_activations", "PadV2 Conv2D Relu"),
    ],
)
def test_a_name_brings_only_its_companions(name, expected):
    assert kernels(optimized(padded, X, passes=[name])) == expected


def test_jit_and_load_run_the_same_passes(monkeypatch):
    ran = []
    original = optimizer.resolve_passes

    def spy(op, given):
        ran.append([each.__name__ for each in original(op, given)])
        return original(op, given)

    monkeypatch.setattr(optimizer, "resolve_passes", spy)
    model = kr.load(parsed("(float[2] x) => (float[2] y) { y = Exp(x) }"), backend="reference")
    model(np.float32([0, 1]))
    with kr.use_backend("reference"):
        kr.jit(kr.exp)(X)
    names = [each.__name__ for each in PIPELINE]
    assert ran == [["widen_halves", *names], names]
