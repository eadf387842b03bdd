"""The programs of benchmarks/programs.py, at small sizes, run wholly in generated code."""

import runpy
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from support.plan_steps import BACKENDS

SOURCE = Path(__file__).resolve().parents[3] / "benchmarks" / "numpy_programs.py"
PROGRAMS = runpy.run_path(str(SOURCE))["PROGRAMS"]


@pytest.mark.parametrize("backend", BACKENDS, indirect=True)
@pytest.mark.parametrize("size", [3, 37])
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_numpys_answer(backend, name, size):
    function, inputs = PROGRAMS[name].function, PROGRAMS[name].inputs(size)
    with kr.profile() as profile:
        got = kr.jit(partial(function, kr))(*inputs)
    got, want = (y if isinstance(y, tuple) else (y,) for y in (got, function(np, *inputs)))
    for ours, theirs in zip(got, want, strict=True):
        if theirs.dtype.kind == "f":
            bound = 1e-11 * np.abs(theirs).max()
            np.testing.assert_allclose(ours.numpy(), theirs, rtol=0, atol=bound, strict=True)
        else:
            np.testing.assert_array_equal(ours.numpy(), theirs, strict=True)
    assert {(r.backend, r.reason) for r in profile.records} == {(backend, "compiled")}
