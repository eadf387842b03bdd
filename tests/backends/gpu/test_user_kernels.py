"""A user's own OpenCL C."""

import numpy as np
import pytest

import kernelry as kr
from kernelry_gpu import Kernel

AFFINE = """
kernel void affine(global const float* x, global float* y, int size, float gain, long shift) {
    int i = get_global_id(0);
    if (i < size) y[i] = x[i] * gain + shift + i;
}
"""


@pytest.fixture
def run(declare_op):
    """Runs `affine` on x, with the arguments that `change` makes of the right ones."""
    declare_op("Affine")

    def run(x, change=lambda arguments: arguments, code=AFFINE, name="affine"):
        @kr.register_kernel("Affine", "gpu", override=True)
        def affine(call):
            y = call.backend.allocate(x.shape, "float32")
            arguments = [call.inputs["x"], y, x.size, 0.5, np.int64(3)]
            Kernel(code, name).launch(call.backend, x.size, *change(arguments))
            return y

        return kr.run_kernel("Affine", {"x": x})

    return run


@pytest.mark.parametrize("shape", [(), (3, 5), (2, 3, 32), (0, 3)])
def test_it_sees_plain_rows_and_its_result_feeds_packed_kernels(run, rng, poisoned, shape):
    x = rng.standard_normal(shape, np.float32)
    y = run(-kr.asarray(x)) + x
    np.testing.assert_allclose(y, x / 2 + 3 + np.arange(x.size).reshape(shape), rtol=1e-6)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"change": lambda given: given[:-1]}, "takes 5 arguments, but got 4"),
        ({"change": lambda given: [given[0].data, *given[1:]]}, r"not its \.data"),
        ({"change": lambda given: [*given[:-1], 2**40]}, "32-bit int"),
        ({"change": lambda given: [*given[:-1], 3]}, "INVALID_ARG_SIZE"),
        ({"code": AFFINE.replace("gain +", "gian +")}, "(?s)cannot build.*gian"),
        ({"name": "afine"}, "cannot build the afine kernel"),
    ],
)
def test_a_mistake_is_an_error_and_the_backend_goes_on(run, mistake, words):
    x = np.ones((2, 7), np.float32)
    with kr.flags.override(gpu_pack=True), pytest.raises(kr.BackendError, match=words):
        run(x, **mistake)
    assert run(x).numpy()[0, 0] == 3.5
