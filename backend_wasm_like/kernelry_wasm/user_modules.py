"""WebAssembly modules that users bring."""

import ctypes
import numbers
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import kernelry as kr
from kernelry_wasm.backend import WasmBackend
from kernelry_wasm.heap import Block

if TYPE_CHECKING:
    from kernelry_wasm.sandbox import Sandbox

# The module whose static data is now at the start of each sandbox's memory.
_residents: "WeakKeyDictionary[Sandbox, Module]" = WeakKeyDictionary()


class Module:
    """A `.wasm` or `.wat` file whose functions work on the tensors of the `wasm` backend.

    It must import its memory, under any name, and nothing else.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        try:
            self._source = self._path.read_bytes()
        except OSError as error:
            raise kr.BackendError(f"wasm: cannot read {path}: {error.strerror}.") from None
        # Compilers put every module's static data at the same addresses, so modules take turns.
        self._static: Any = ctypes.create_string_buffer(0)

    def call(self, backend: WasmBackend, name: str, *arguments: Block | float) -> Any:
        """Run the exported function `name`, from a kernel. A handle is passed as its address."""
        import wasmtime

        sandbox, what = backend.sandbox, f"{name} of {self._path.name}"
        exports = self._enter(sandbox)
        function = exports.get(name)
        if not isinstance(function, wasmtime.Func):
            names = [key for key, value in exports.items() if isinstance(value, wasmtime.Func)]
            raise kr.BackendError(
                f"wasm: {self._path.name} exports no function {name!r}. "
                f"Valid choices: {', '.join(names) or 'none'}."
            )
        kinds = sandbox.parameters_of(function)
        values = list(map(_as_parameter, kinds, arguments))
        if len(kinds) != len(arguments) or None in values:
            raise kr.BackendError(
                f"wasm: {what} takes ({', '.join(kinds)}), but was given {arguments}. "
                "Pass a handle or an int for each integer, and a number for each float."
            )
        try:
            return sandbox.call(what, function, *values)
        finally:
            sandbox.locate_again()

    def _enter(self, sandbox: "Sandbox") -> Any:
        import wasmtime

        sandbox.renew_if_crowded()
        resident = _residents.get(sandbox)
        if resident is not self or not sandbox.has_instance(self):
            if resident is not None:
                sandbox.read(0, resident._static, len(resident._static))
                del _residents[sandbox]
            if sandbox.has_instance(self):
                sandbox.write(0, self._static, len(self._static))
        try:
            exports = sandbox.exports(self, lambda: self._compile(sandbox))
        except (wasmtime.WasmtimeError, wasmtime.Trap) as error:
            cause = " ".join(str(error).split())
            raise kr.BackendError(f"wasm: cannot load {self._path}: {cause}") from None
        _residents[sandbox] = self
        return exports

    def _compile(self, sandbox: "Sandbox") -> Any:
        import wasmtime

        from kernelry_wasm.sandbox import PAGE, STATIC_BYTES

        is_binary = self._source.startswith(b"\0asm")
        source = self._source if is_binary else self._source.decode("utf-8-sig", "replace")
        module = wasmtime.Module(sandbox.engine, source)
        kinds = [wanted.type for wanted in module.imports]
        if len(kinds) != 1 or not isinstance(kinds[0], wasmtime.MemoryType):
            found = ", ".join(f"{wanted.module}.{wanted.name}" for wanted in module.imports)
            raise kr.BackendError(
                f"wasm: {self._path} imports {found or 'nothing'}, but must import one memory and "
                'nothing else. Write (import "env" "memory" (memory 0)), or link with '
                "--import-memory."
            )
        size = kinds[0].limits.min * PAGE
        if size > STATIC_BYTES:
            raise kr.BackendError(
                f"wasm: {self._path} wants {size:,} bytes of its own, and {STATIC_BYTES:,} are "
                "reserved. Make its stack and data smaller, or pass tables as tensors."
            )
        # All of it, since a module's data may lie beyond the size that it asks for.
        self._static = ctypes.create_string_buffer(STATIC_BYTES)
        sandbox.write(0, self._static, STATIC_BYTES)
        return module


def _as_parameter(kind: str, given: Block | float) -> float | None:
    from kernelry_wasm.sandbox import as_i32

    number = given.address if isinstance(given, Block) else given
    if kind in ("f32", "f64"):
        return float(given) if isinstance(given, numbers.Real) else None
    if kind not in ("i32", "i64") or not isinstance(number, numbers.Integral):
        return None
    bits = int(kind[1:])
    if not -(1 << bits - 1) <= int(number) < 1 << bits:
        return None
    return as_i32(int(number)) if kind == "i32" else int(number)
