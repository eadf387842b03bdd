import pytest

import kernelry as kr
from support.command_line import kernelry  # noqa: F401 - a fixture
from support.onnx_models import parsed


@pytest.fixture(params=[False, True], ids=["plain", "optimized"])
def load(request):
    """Loads a graph in ONNX's text syntax, with the optimizer off and then on."""
    return lambda text, **weights: kr.load(parsed(text, **weights), optimize=request.param)
