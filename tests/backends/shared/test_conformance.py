"""Every backend passes the conformance suite, by the route that it should take.

The suite's oracle is `reference` in float64, which core/ops/test_reference.py holds to outside
definitions. Generated code that only plans reach is in ../generator/test_conformance.py.
"""

import pytest

import kernelry as kr
from kernelry.engine.data.spec import each_input
from kernelry.testing import check_backend, samples
from support.routes import BUILT_IN, NATIVE, run


@pytest.mark.conformance
@pytest.mark.filterwarnings("ignore:.*the device has no float64")
@pytest.mark.parametrize("kernel", sorted(BUILT_IN))
def test_samples(backend, kernel):
    with kr.profile() as profile:
        report = check_backend(backend, [kernel], any_route=True)
    assert report, report
    (result,) = report.kernels
    assert result.passed
    assert not result.declined

    routes = {(r.backend, r.route) for r in profile.records if r.name == kernel}
    if kernel in ("Scan", "While"):
        assert (backend, "native" if backend in ("cpu", "wasm") else "decomposed") in routes
    elif kernel in ("Cond", "CustomGrad"):
        assert not routes  # the core calls their bodies' kernels itself
    elif kernel in {*NATIVE.get(backend, ()), *kr.list_kernels(backend)}:
        assert (backend, "native") in routes
    elif kernel != "Reshape":  # of which the engine makes a view
        # What is checked then is the way there and back. The oracle's own calls are native.
        detours = {route for _, route in routes - {("reference", "native")}}
        assert detours in ({"decomposed"}, {"forwarded"}, {"decomposed", "forwarded"})

    # One sample that ran natively must not vouch for others that were forwarded.
    if backend != "reference" and kernel in NATIVE.get(backend, ()):
        for inputs, attrs in samples(kernel):
            assert_usual_calls_are_native(kernel, inputs, attrs)


def assert_usual_calls_are_native(kernel, inputs, attrs):
    # `run` tells from the operands whether the backend has to take the call.
    run(kernel, lambda *_: kr.run_kernel(kernel, inputs, attrs), *each_input(inputs))
