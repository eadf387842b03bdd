import pytest

import kernelry as kr


@pytest.fixture(autouse=True)
def on_wasm():
    with kr.use_backend("wasm"), kr.flags.override(fallback="error"):
        yield


@pytest.fixture
def sandbox():
    from kernelry.engine.registry.backends import device_of

    return device_of("wasm").backend.sandbox
