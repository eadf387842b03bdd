"""Running one function of `kr` or `np` both as a plan and in float64."""

import numpy as np

import kernelry as kr
from support.oracles import assert_close

# The backends whose plans are generated code.
BACKENDS = ["cpu", "wasm"]


def run_steps(function, *inputs):
    """The names of the plan's steps, after checking its results and that none left the plan."""
    with kr.profile() as profile:
        got = kr.jit(lambda *given: function(kr, *given))(*inputs)
    with np.errstate(all="ignore"):
        want = function(np, *(np.float64(x) if x.dtype.kind == "f" else x for x in inputs))
    got, want = (y if isinstance(y, tuple) else (y,) for y in (got, want))
    for ours, theirs in zip(got, want, strict=True):
        assert ours.dtype == (kr.bool if theirs.dtype == bool else kr.float32)
        assert_close(np.float32(ours.numpy()), np.float64(theirs))
    assert {(r.backend, r.reason) for r in profile.records} == {(kr.get_backend(), "compiled")}
    return [record.name for record in profile.records]


def compiled(function, *inputs):
    """The results of `function` under `jit` as arrays, and its steps, all of them generated."""
    with kr.profile() as profile:
        got = kr.jit(function)(*inputs)
    assert {(r.backend, r.reason) for r in profile.records} == {(kr.get_backend(), "compiled")}
    arrays = [y.numpy() for y in (got if isinstance(got, tuple | list) else [got])]
    return arrays, [record.name for record in profile.records]


def assert_as_reference(function, *inputs):
    """The plan gives exactly what eager NumPy kernels give. Returns its steps."""
    got, steps = compiled(function, *inputs)
    with kr.use_backend("reference"):
        want = function(*map(kr.asarray, inputs))
    for i, theirs in enumerate(want if isinstance(want, tuple | list) else [want]):
        np.testing.assert_array_equal(got[i], theirs.numpy(), f"output {i}", strict=True)
    return steps
