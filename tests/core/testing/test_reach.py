"""What no sample reaches does not pass, and the report says why."""

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend
from support.mock_backend import batch_matmul


def why_not(*arguments, **options):
    report = check_backend("npu", *arguments, **options)
    assert not report
    return str(report)


def is_tiled(call):
    return call.inputs["a"].shape[2] % 256 == 0


def tiled_samples(rng):
    yield {"a": rng.random((1, 3, 256), np.float32), "b": rng.random((1, 256, 2), np.float32)}, {}


@pytest.mark.parametrize("options", [{}, {"any_route": True}])
@pytest.mark.parametrize("supports", [lambda call: False, is_tiled], ids=["none", "only empty"])
def test_a_kernel_that_declines_the_samples(npu, supports, options):
    npu.implement("BatchMatMul", batch_matmul, supports=supports)
    assert "`supports` declines all that have elements" in why_not("BatchMatMul", **options)


def test_its_own_samples_check_it_in_each_dtype(npu):
    options = {"supports": is_tiled, "samples": tiled_samples, "override": True}
    npu.implement("BatchMatMul", batch_matmul, dtypes=["float32"], **options)
    assert check_backend("npu")
    npu.implement("BatchMatMul", lambda *x, **f: -batch_matmul(*x, **f), dtypes="int8", **options)
    assert "BatchMatMul: in int8" in why_not()


def test_samples_must_be_a_function(npu):
    with pytest.raises(kr.KernelryError, match="Pass a function"):
        kr.register_kernel("Neg", "npu", samples=[])


def test_a_listed_dtype_that_it_always_declines(npu):
    def supports(call):
        return call.inputs["x"].dtype == np.float32

    npu.implement("Neg", np.negative, supports=supports)
    assert check_backend("npu")
    npu.implement("Abs", np.abs, dtypes=["float32", "int8"], supports=supports)
    assert "Abs: no sample reaches the kernel in int8, since" in why_not()


def test_dtypes_that_the_op_or_the_device_lacks(make_backend):
    npu = make_backend(has_float64=False)
    npu.implement("Exp", np.exp, dtypes=["float32", "int8"])
    assert check_backend("npu")
    npu.implement("Log", np.log, dtypes=["int8"])
    assert "Log has none with elements that this device takes in int8" in why_not()


def test_a_dtype_with_nothing_to_compare_with(npu, declare_op):
    declare_op("Flip", samples=lambda rng: [({"x": np.float32([1, 2])}, {})])
    kr.register_kernel("Flip", "reference", ["float32"])(kr.ArrayKernel(np.negative))
    try:
        npu.implement("Flip", np.negative, dtypes=["float32", "int8"])
        assert "in int8, since there is nothing to compare with" in why_not()
    finally:
        kr.unregister_kernel("Flip", "reference")


def test_one_registration_does_not_vouch_for_another(npu):
    npu.implement("Neg", np.negative)
    npu.implement("Neg", np.abs, supports=lambda call: call.inputs["x"].ndim > 5, override=True)
    assert "no sample reaches registration 2 of 2" in why_not()


@pytest.mark.parametrize(("earlier", "passes"), [(np.negative, True), (np.abs, False)])
def test_a_registration_that_gets_only_what_a_later_one_declines(npu, earlier, passes):
    npu.implement("Neg", earlier, dtypes=["float32"])
    npu.implement("Neg", np.negative, supports=lambda c: c.inputs["x"].ndim < 5, override=True)
    report = check_backend("npu")
    assert (bool(report), "in an earlier registration" in str(report)) == (passes, not passes)
    with kr.use_backend("npu"):
        assert float(kr.negative(1.0)) == -1


def test_a_registration_that_is_replaced_for_good(npu):
    npu.implement("Neg", np.abs, dtypes=["float32"])
    npu.implement("Neg", np.negative, override=True)
    assert check_backend("npu")


def test_a_name_with_no_kernel_and_an_op_with_no_samples(npu, declare_op):
    assert "'npu' has no such kernel" in why_not(["Neg"])
    declare_op("Bare")
    npu.implement("Bare", np.negative)
    assert "since Bare declares none" in why_not()


def compile_negation(npu, function, takes):
    npu.can_compile = lambda node: node.op == "Neg" and takes(node.output)
    npu.compile = lambda graph: lambda x: (npu.allocate(np.asarray(function(npu.buffers[x]))),)


def test_a_hook_that_no_sample_reaches(npu):
    compile_negation(npu, np.negative, lambda y: y.spec.size % 4096 == 0)
    assert "`can_compile` accepts no sample" in why_not()
    assert "`can_compile` accepts no sample" in why_not(["Neg"], compiled=True)


def test_a_hook_is_checked_beside_kernels_and_in_any_dtype(npu):
    npu.implement("Abs", np.abs, dtypes=["float32"])
    compile_negation(npu, np.abs, lambda y: y.dtype == np.int16)
    assert "Neg (compiled): in int16" in why_not()
    assert "Neg (compiled): in int16" in why_not(["Neg"])
