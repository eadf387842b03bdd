"""Registering ops and kernels, and what a kernel must return."""

import numpy as np
import pytest

import kernelry as kr


def test_a_second_registration_needs_override_and_can_be_undone(npu):
    npu.implement("Add", np.add)
    with pytest.raises(ValueError, match=r"Add is already registered on 'npu'.*override=True"):
        npu.implement("Add", np.subtract)
    assert float(kr.add(1.0, 2.0)) == 3
    npu.implement("Add", np.subtract, dtypes=["float32"], override=True)
    assert (float(kr.add(1.0, 2.0)), int(kr.add(1, 2))) == (-1, 3)
    kr.unregister_kernel("Add", "npu")
    assert (float(kr.add(1.0, 2.0)), kr.list_kernels("npu")) == (3, ["Add"])
    kr.unregister_kernel("Add", "npu")
    assert kr.list_kernels("npu") == []
    with pytest.raises(kr.KernelNotFoundError, match="'npu' has no kernel 'Add'"):
        kr.unregister_kernel("Add", "npu")


def test_kernels_for_different_dtypes_stand_side_by_side(npu):
    npu.implement("Add", np.add, dtypes=["float32"])
    npu.implement("Add", np.multiply, dtypes=["int64"])
    assert (float(kr.add(3.0, 2.0)), int(kr.add(3, 2))) == (5, 6)


def test_a_users_kernel_on_cpu_beats_the_small_route_and_plans_already_made():
    f = kr.jit(kr.tanh)
    with kr.use_backend("cpu"):
        assert float(f(0.0)) == 0
        kr.register_kernel("Tanh", "cpu", override=True)(lambda call: call.inputs["x"].data + 7)
        try:
            assert (float(kr.tanh(0.0)), float(f(0.0))) == (7, 7)
        finally:
            kr.unregister_kernel("Tanh", "cpu")
        assert float(f(0.0)) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("BatchMatmul", "reference"), "Did you mean 'BatchMatMul'"),
        (("Add", "refrence"), "Did you mean 'reference'"),
        (("Add", "reference", ["flaot32"]), "flaot32.*float32"),
    ],
)
def test_a_misspelt_registration_suggests_the_right_name(arguments, words):
    with pytest.raises(kr.KernelryError, match=words):
        kr.register_kernel(*arguments)


def test_an_op_cannot_be_declared_twice(declare_op):
    with pytest.raises(ValueError, match="Add is already declared"):
        declare_op("Add")


def test_optional_and_variadic_inputs_and_several_outputs(npu, declare_op):
    def infer(inputs, attrs):
        return [(inputs["x"].shape, kr.float32), ((), kr.int64)]

    declare_op("Tally", ("x", "bias?", "rest*"), attrs={"gain": 2.0, "tags": ()}, infer=infer)
    seen = []

    @kr.register_kernel("Tally", "npu")
    def tally(call):
        seen.append((list(call.inputs), call.attrs, call.backend))
        scaled = call.inputs["x"].numpy() * call.attrs["gain"]
        return npu.upload(scaled), npu.upload(np.array(len(call.inputs["rest"])))

    y, count = kr.run_kernel("Tally", {"rest": [1, 2], "bias": None, "x": 4.0}, {"tags": [1, [2]]})
    assert (float(y), int(count)) == (8, 2)
    assert seen == [(["x", "rest"], {"gain": 2.0, "tags": (1, (2,))}, npu)]


@pytest.mark.parametrize("result", [None, ((-1,), "float32"), ((1.5,), "float32")])
def test_a_broken_shape_rule_is_named(declare_op, result):
    declare_op("Odd", infer=lambda inputs, attrs: result)
    with pytest.raises(kr.ShapeError, match="Odd"):
        kr.run_kernel("Odd", {"x": 1.0})


@pytest.mark.parametrize(("result", "words"), [(None, "None"), (kr.asarray(1.0), "a Tensor")])
def test_a_kernel_must_return_a_handle(npu, result, words):
    kr.register_kernel("Neg", "npu")(lambda call: result)
    with pytest.raises(kr.BackendError, match=f"Neg on 'npu' returned {words}"):
        kr.negative(1.0)


def test_a_host_result_always_fits_its_shape_rule(make_backend):
    make_backend(host_memory=True)
    kr.register_kernel("Neg", "npu")(lambda call: np.ones((3, 2), np.float64).T)
    with kr.use_backend("npu"):
        with pytest.raises(kr.DTypeError, match=r"Neg on 'npu'.*float64.*float32"):
            kr.negative(np.ones((2, 3), np.float32))
        with pytest.raises(kr.ShapeError, match=r"\(2, 3\).*\(6,\)"):
            kr.negative(np.ones(6))
        with kr.flags.override(strict=False):
            y = kr.negative(np.ones((2, 3), np.float32)).numpy()
            assert (y.dtype, y.flags.c_contiguous, y.flags.writeable) == (np.float32, True, False)
            with pytest.raises(kr.ShapeError, match=r"\(2, 3\).*\(7,\)"):
                kr.negative(np.ones(7))


@pytest.mark.parametrize("wrap", [lambda f: f, kr.jit])
def test_attributes_that_are_equal_but_of_other_types_are_other_calls(declare_op, wrap):
    def dtype_for(by):
        return np.float32 if isinstance(by, float) else np.int32

    @kr.ArrayKernel
    def times(x, *, by):
        return (x * by).astype(dtype_for(by))

    declare_op("Times", attrs={"by": 1}, infer=lambda i, a: (i["x"].shape, dtype_for(a["by"])))
    kr.register_kernel("Times", "reference")(times)
    for by in (2.0, 2):
        y = wrap(lambda x, by=by: kr.run_kernel("Times", {"x": x}, {"by": by}) + 1)(
            np.int32([3, 5])
        )
        assert (y.dtype, y.numpy().tolist()) == (dtype_for(by), [7, 11])
