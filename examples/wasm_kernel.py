"""A new op whose kernel on the wasm backend is a function in a WebAssembly file."""

import math
from pathlib import Path
from typing import Any

import numpy as np

import kernelry as kr
import kernelry_wasm

module = kernelry_wasm.Module(Path(__file__).with_name("softsign.wat"))

kr.register_op("Softsign", ("x",), infer=lambda inputs, attrs: inputs["x"])


@kr.register_kernel("Softsign", backend="wasm", dtypes=["float32"])
def softsign(call: kr.Call) -> Any:
    x = call.inputs["x"]
    y = call.backend.allocate(x.shape, x.dtype)
    module.call(call.backend, "softsign", x.data, y, math.prod(x.shape))
    return y


x = np.linspace(-3, 3, 7, dtype=np.float32)
with kr.use_backend("wasm"), kr.profile() as profile:
    y = kr.run_kernel("Softsign", {"x": x})
print(y, profile, sep="\n")
np.testing.assert_allclose(y, x / (1 + abs(x)), rtol=1e-6)
