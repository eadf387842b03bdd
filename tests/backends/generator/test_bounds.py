"""Generated code stays inside its buffers, and uses nothing that it has not written."""

import pytest

from support.image_cases import ARGMAX_CASES, IMAGE_CASES
from support.layer_cases import CASES, run_compiled
from support.oracles import assert_close

ALL_CASES = CASES | IMAGE_CASES | ARGMAX_CASES


@pytest.mark.parametrize("name", ALL_CASES)
def test_kernels_touch_only_their_buffers(guarded, name, rng):
    case = ALL_CASES[name](rng)
    assert_close(run_compiled(case), case.expected)
