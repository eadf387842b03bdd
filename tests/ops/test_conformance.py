"""Every backend passes the conformance suite."""

import pytest

import kernelry as kr
from kernelry.testing import check_backend
from routes import BUILT_IN, NATIVE


@pytest.mark.parametrize("kernel", sorted(BUILT_IN))
def test_samples(backend, kernel):
    report = check_backend(backend, [kernel], any_route=True)
    assert report, report
    (result,) = report.kernels
    assert result.passed
    assert not result.declined


def test_the_required_kernels_are_registered(backend):
    assert set(NATIVE.get(backend, ())) <= set(kr.list_kernels(backend))
