"""A kernel is checked in every dtype that it takes, on values that are hard for each."""

import re

import numpy as np
import pytest

import kernelry as kr
from kernelry.testing import check_backend, samples
from support.mock_backend import batch_matmul

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS, COMPLEX = ["float16", "float32", "float64"], ["complex64", "complex128"]
NUMBERS = [*INTEGERS, *FLOATS, *COMPLEX]
EVERY = [*NUMBERS, "bool"]


def total(x, axes, keep_dims):
    return x.sum(axes, x.dtype, keepdims=keep_dims)


def take(x, indices, axis):
    return x.take(indices.astype(np.int64), axis)


def cast(x, dtype):
    return (x if dtype.kind in "cb" else x.real).astype(dtype)


RIGHT = {
    "Add": (np.add, NUMBERS),
    "BatchMatMul": (batch_matmul, NUMBERS),
    "Sum": (total, NUMBERS),
    "NextAfter": (np.nextafter, FLOATS),
    "Exp": (np.exp, FLOATS + COMPLEX),
    "Less": (np.less, [*INTEGERS, *FLOATS, "bool"]),
    "BitwiseXor": (np.bitwise_xor, [*INTEGERS, "bool"]),
    "Transpose": (lambda x, perm: x.transpose(perm), EVERY),
    "GatherV2": (take, EVERY),
    "Select": (np.where, EVERY),
    "SearchSorted": (np.searchsorted, EVERY),
    "Cast": (cast, EVERY),
    "Solve": (np.linalg.solve, ["float32", "float64", *COMPLEX]),
}


def problems(npu, kernel, function, **options):
    npu.implement(kernel, function, **options)
    report = check_backend("npu")
    kr.unregister_kernel(kernel, "npu")
    assert not report
    return [failure.problem for failure in report.kernels[0].failures]


@pytest.mark.parametrize("kernel", RIGHT)
def test_numpy_passes_in_every_dtype_and_a_sample_counts_once(npu, kernel):
    right, dtypes = RIGHT[kernel]
    seen = set()

    def noted(*arrays, **attrs):
        seen.add(arrays[kernel == "Select"].dtype.name)
        return right(*arrays, **attrs)

    npu.implement(kernel, noted)
    report = check_backend("npu")
    assert report, report
    assert (seen, report.kernels[0].passed) == (set(dtypes), len(samples(kernel)))


@pytest.mark.parametrize("dtype", EVERY)
def test_a_fault_in_one_dtype_is_named(npu, dtype):
    def wrong(x, perm):
        return (np.flip(x) if x.dtype == dtype else x).transpose(perm)

    assert {text.split(",")[0] for text in problems(npu, "Transpose", wrong)} == {f"in {dtype}"}


@pytest.mark.parametrize("kernel", RIGHT)
def test_zeros_fail_in_each_dtype(npu, kernel):
    right, dtypes = RIGHT[kernel]
    found = problems(npu, kernel, lambda *arrays, **attrs: np.zeros_like(right(*arrays, **attrs)))
    assert all("elements are wrong" in problem for problem in found)
    assert set(re.findall(r"\w+", " ".join(found))) >= set(dtypes)


def through(narrow, function):
    def kernel(*arrays, **attrs):
        y = function(*(x.astype(narrow) for x in arrays), **attrs)
        return y.astype(function(*arrays, **attrs).dtype)

    return kernel


def untransposed(a, b, transpose_a, transpose_b):
    return batch_matmul(a, b.reshape(b.mT.shape) if transpose_b else b, transpose_a, False)


SUBTLE = {
    "saturates": ("Add", "int8", lambda a, b: np.int8((np.int16(a) + b).clip(-128, 127))),
    "int32 as float32": ("Maximum", "int32", through("float32", np.maximum)),
    "int64 as float64": ("Less", "int64", through("float64", np.less)),
    "int64 as int32": ("Sum", "int64", through("int32", total)),
    "unsigned as signed": ("Less", "uint16", through("int16", np.less)),
    "shifts in the sign": ("RightShift", "uint8", through("int8", np.right_shift)),
    "float64 as float32": ("Neg", "float64", through("float32", np.negative)),
    "compares as float32": ("Less", "float64", through("float32", np.less)),
    "rounds as float32": ("Floor", "float64", through("float32", np.floor)),
    "complex128 as complex64": ("Neg", "complex128", through("complex64", np.negative)),
    "conjugates": ("BatchMatMul", "complex64", lambda a, b, **f: batch_matmul(a.conj(), b, **f)),
    "drops NaN": ("Relu", "float16", lambda x: np.fmax(x, 0)),
    "ignores a flag": ("BatchMatMul", "uint8", untransposed),
    "takes no step": ("NextAfter", "float32", lambda a, b: a),
    "never equal": ("Equal", "complex64", lambda a, b: (a == b) & False),
    "equal in one part": ("Equal", "complex128", lambda a, b: a.real == b.real),
    "finite in one part": ("IsFinite", "complex64", lambda x: np.isfinite(x.real)),
    "counts truths": ("Maximum", "bool", np.bitwise_xor),
}


@pytest.mark.parametrize("fault", SUBTLE)
def test_a_fault_that_only_some_values_show(npu, fault):
    kernel, dtype, function = SUBTLE[fault]
    assert "elements are wrong" in problems(npu, kernel, function, dtypes=[dtype])[0]


def test_indices_and_results_come_in_every_dtype_too(npu):
    def first(x, indices, axis):
        return take(x, indices * (indices.dtype != np.uint16), axis)

    def unsigned(x, dtype):
        return cast(x, dtype) * ((x.dtype, dtype) != (np.int16, np.uint64))

    assert "in float32" in problems(npu, "GatherV2", first, dtypes=["float32"])[0]
    assert "in int16" in problems(npu, "Cast", unsigned, dtypes=["int16"])[0]


@pytest.mark.parametrize(("undone", "passes"), [(-1j, True), (1j, False)])
def test_singular_vectors_may_have_any_phase_that_cancels(npu, undone, passes):
    @kr.register_kernel("Svd", "npu", ["complex128"])
    def svd(call):
        u, s, vh = np.linalg.svd(call.inputs["x"].numpy(), **call.attrs)
        return tuple(map(npu.allocate, (u * 1j, s, vh * undone)))

    assert bool(check_backend("npu")) == passes


def test_the_code_of_a_long_call_repeats_it_in_its_dtype(npu):
    def past_a_tile(a, b, **flips):
        return batch_matmul(a, b, **flips) + np.int8(a.shape[1] > 64)

    npu.implement("BatchMatMul", past_a_tile, dtypes=["int8", "int16"])
    (failure,) = check_backend("npu").kernels[0].failures
    exec(failure.code, pasted := {})
    assert failure.problem.endswith("It fails in int16 too.")
    assert pasted["result"].dtype == np.int8
    np.testing.assert_array_equal(pasted["result"], pasted["expected"].numpy() + 1)


@pytest.mark.parametrize(("power", "passes"), [(3, True), (2, False)])
def test_a_custom_op_is_checked_in_dtypes_that_its_samples_lack(npu, declare_op, power, passes):
    cube = kr.Decomposition(lambda inputs, attrs: inputs["x"] * kr.square(inputs["x"]))
    declare_op("Cube", decompositions=[cube], samples=lambda rng: [({"x": [2.0, -3.0]}, {})])
    npu.implement("Cube", lambda x: x ** (power if x.dtype == np.int16 else 3))
    assert bool(check_backend("npu")) == passes
