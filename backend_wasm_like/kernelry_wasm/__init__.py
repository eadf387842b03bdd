"""The `wasm` backend: generated WebAssembly with 128-bit SIMD, run by wasmtime."""

import kernelry_cpu.impl  # noqa: F401 - first, as its docstring explains
from kernelry_wasm.backend import WasmBackend
from kernelry_wasm.user_modules import Module

__all__ = ["Module", "WasmBackend"]
