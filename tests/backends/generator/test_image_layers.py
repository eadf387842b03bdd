"""The layers around convolutions run within each backend's own plan."""

import pytest

from support.image_cases import IMAGE_CASES
from support.layer_cases import run_compiled
from support.oracles import assert_close


@pytest.mark.parametrize("name", IMAGE_CASES)
@pytest.mark.parametrize("backend", ["cpu", "gpu", "wasm"], indirect=True)
def test_layers_match_float64(backend, name, rng):
    case = IMAGE_CASES[name](rng)
    assert_close(run_compiled(case), case.expected)
