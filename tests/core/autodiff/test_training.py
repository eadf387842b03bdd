"""examples/train_digits.py, as its reader would run it."""

import importlib.util
import sys
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from support.oracles import assert_close
from support.requirements import missing


@pytest.fixture
def example():
    if importlib.util.find_spec("sklearn") is None:
        missing("needs scikit-learn")
    path = Path(__file__).parents[3] / "examples" / "train_digits.py"
    spec = importlib.util.spec_from_file_location("train_digits", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_it_learns_with_flat_memory_and_one_trace(example, monkeypatch, capsys):
    traces, loss = [], example.cross_entropy
    monkeypatch.setattr(example, "cross_entropy", lambda *args: traces.append(1) or loss(*args))
    monkeypatch.setattr(sys, "argv", ["train_digits.py", "--epochs", "12"])
    example.main()
    *epochs, last = capsys.readouterr().out.splitlines()
    assert float(last.split()[-1]) >= 0.97
    assert len(epochs) == 12
    assert len({line.split("memory")[1] for line in epochs}) == 1
    assert len(traces) == 1


def test_a_step_matches_float64_and_its_dropout_changes(example, backend):
    batch = [array[:16] for array in example.load()[0]]
    parameters, key = example.initial_parameters(kr.random.key(0)), kr.random.key(1)
    still = kr.tree_map(kr.zeros_like, parameters)
    _, velocity, next_key, loss = example.step(parameters, still, key, *batch, 0.1)
    with kr.use_backend("reference"):
        wide = kr.tree_map(lambda x: np.asarray(x, np.float64), (parameters, *batch))
        want = kr.grad(example.cross_entropy)(*wide, kr.random.split(key)[1])
    kr.tree_map(lambda found, exact: assert_close(found.numpy(), exact), velocity, want)
    assert example.step(parameters, still, key, *batch, 0.2)[3] == loss
    assert example.step(parameters, still, next_key, *batch, 0.1)[3] != loss
