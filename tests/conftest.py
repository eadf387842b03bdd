import numpy as np
import pytest

import kernelry as kr

kr.flags.strict = True


@pytest.fixture
def rng():
    return np.random.default_rng(0)
