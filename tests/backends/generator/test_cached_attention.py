"""Attention over a partly filled cache, between guard pages, with NaN in what is not filled."""

import numpy as np
import pytest

import kernelry as kr
from support import oracles
from support.layer_cases import normal


@pytest.mark.parametrize(("queries", "depth"), [(1, 16), (2, 21), (30, 16)])
def test_windows_sinks_and_lengths(guarded, rng, queries, depth):
    lengths, attrs = np.int32([150, 31, 0]), {"scale": 0.3, "causal": True, "window": 60}
    inputs = {"query": normal(rng, 3, 6, queries, depth), "lengths": lengths}
    inputs |= {"mask": normal(rng, 3, 1, queries, 150), "sinks": normal(rng, 6)}
    for name in ("key", "value"):
        inputs[name] = normal(rng, 3, 2, 150, depth)
        inputs[name][1, :, 31:] = inputs[name][2] = np.nan
    with kr.profile() as profile:
        y = kr.jit(lambda inputs: kr.run_kernel("Attention", inputs, attrs))(inputs)
    assert {(r.name, r.backend, r.reason) for r in profile.records} == {
        ("Attention", guarded, "compiled")
    }
    oracles.assert_close(y, oracles.attention(**inputs, **attrs))
