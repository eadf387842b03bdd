import numpy as np

import kernelry as kr
from support.oracles import assert_close


def test_python_floats_need_no_float64_on_the_device(backend):
    f = kr.jit(lambda x, rate: (x * (1 - rate) + rate, rate))
    for rate in (0.25, 2.0):
        with kr.flags.override(fallback="error"), kr.profile() as profile:
            y, same = f(np.float32([1, 2]), rate)
        assert y.numpy().tolist() == [1, 2 - rate]
        assert (float(same), same.dtype, same.device) == (rate, kr.float32, backend)
        assert profile.records[-1].backend == backend


def test_plans_share_a_numpy_weight_until_it_changes(rng):
    w = rng.standard_normal((128, 128), np.float32)
    f = kr.jit(lambda x: x @ w)
    f(np.ones((1, 128), np.float32))
    memory = kr.memory()
    for rows in (2, 3):
        f(np.ones((rows, 128), np.float32))
    assert kr.memory() == memory
    w[0, 1] += 100
    assert_close(f(np.ones((4, 128), np.float32)).numpy()[0], np.float64(w).sum(0))
