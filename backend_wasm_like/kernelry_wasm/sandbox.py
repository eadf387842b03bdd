"""One linear memory, and the WebAssembly instances that share it. One thread at a time.

From address 0, the memory holds the static data of a user's module, the stack, then the heap.
"""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any

import wasmtime

import kernelry as kr
from kernelry_wasm.heap import ALIGNMENT, Block, Heap

PAGE = 1 << 16
STATIC_BYTES = 2 << 20
_STACK_TOP = STATIC_BYTES + (1 << 20)
_LIMIT = 1 << 32
_GROWTH = 16 << 20


class Sandbox:
    # A store never frees an instance, so past this many it is exchanged for a new one.
    max_instances = 2000

    def __init__(self) -> None:
        config = wasmtime.Config()
        config.parallel_compilation = False  # its threads would hang a forked child
        self.engine = wasmtime.Engine(config)
        # The last page stays free, so that an address just past a block is still an address.
        self.heap = Heap(_STACK_TOP, _LIMIT - PAGE)
        # Changes when table indices from `index_of` cease to be valid.
        self.generation = 0
        self._open(_STACK_TOP)

    def _open(self, size: int) -> None:
        store = wasmtime.Store(self.engine)
        pages = wasmtime.Limits(size // PAGE, _LIMIT // PAGE)
        memory = wasmtime.Memory(store, wasmtime.MemoryType(pages))
        self._store, self._memory, self._size = store, memory, size
        pointer_type = wasmtime.GlobalType(wasmtime.ValType.i32(), True)
        self._stack = wasmtime.Global(store, pointer_type, _STACK_TOP)
        table_type = wasmtime.TableType(wasmtime.ValType.funcref(), wasmtime.Limits(1, None))
        self._table = wasmtime.Table(store, table_type, None)
        self._exports: dict[Hashable, Any] = {}
        self._indices: dict[Hashable, int] = {}
        self._locate()

    def _locate(self) -> None:
        self._base = ctypes.addressof(self._memory.data_ptr(self._store).contents)

    def renew_if_crowded(self) -> None:
        if len(self._exports) >= self.max_instances:
            old_store, old_base = self._store, self._base
            self._open(self._size)
            ctypes.memmove(self._base, old_base, self._size)
            old_store.close()
            self.generation += 1

    def allocate(self, nbytes: int) -> Block:
        block = self.heap.allocate(nbytes)
        if block is None:
            raise kr.BackendError(
                f"wasm: out of memory: {nbytes:,} bytes do not fit beside the "
                f"{self.heap.bytes_in_use():,} in use, since WebAssembly's memory ends at 4 GiB. "
                "Dispose of tensors, use smaller ones, or switch to the cpu backend."
            )
        # Products load whole vectors, of which the last may reach past its block.
        end = block.address + nbytes + ALIGNMENT
        if end > self._size:
            self._grow(min(_LIMIT, -(-end // _GROWTH) * _GROWTH))
        return block

    def _grow(self, size: int) -> None:
        try:
            self._memory.grow(self._store, (size - self._size) // PAGE)
        except wasmtime.WasmtimeError as error:
            raise kr.BackendError(
                f"wasm: out of memory: the system refused {size:,} bytes. "
                "Dispose of tensors, or use smaller ones."
            ) from error
        self._size = size
        self._locate()

    def write(self, address: int, source: Any, nbytes: int) -> None:
        """Copy from the host's `source`: an address, bytes, or a ctypes array."""
        ctypes.memmove(self._base + address, source, nbytes)

    def read(self, address: int, target: Any, nbytes: int) -> None:
        ctypes.memmove(target, self._base + address, nbytes)

    def exports(self, key: Hashable, module: Callable[[], wasmtime.Module]) -> Any:
        """The exports of the instance of `module()`, which is made once for each key."""
        if key not in self._exports:
            compiled = module()
            given: list[Any] = [self._import(wanted) for wanted in compiled.imports]
            instance = wasmtime.Instance(self._store, compiled, given)
            self._exports[key] = instance.exports(self._store)
        return self._exports[key]

    def has_instance(self, key: Hashable) -> bool:
        return key in self._exports

    def _import(self, wanted: wasmtime.ImportType) -> object:
        if isinstance(wanted.type, wasmtime.MemoryType):
            return self._memory
        return self._table if isinstance(wanted.type, wasmtime.TableType) else self._stack

    def index_of(self, key: Hashable, function: Callable[[], wasmtime.Func]) -> int:
        """What generated code takes for a pointer to `function()`."""
        if key not in self._indices:
            self._indices[key] = self._table.grow(self._store, 1, function())
        return self._indices[key]

    def call(self, what: str, function: wasmtime.Func, *arguments: Any) -> Any:
        try:
            return function(self._store, *arguments)
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            self._stack.set_value(self._store, _STACK_TOP)
            cause = str(error).strip().splitlines()[-1].strip()
            # It is part of a reference cycle, which would keep the callers' blocks alive.
            error.__traceback__ = None
        raise kr.BackendError(
            f"wasm: {what} stopped: {cause}. Its result is lost; the backend still works."
        )

    def locate_again(self) -> None:
        """After foreign code, which may have grown the memory."""
        self._size = self._memory.data_len(self._store)
        self._locate()

    def parameters_of(self, function: wasmtime.Func) -> list[str]:
        return [str(kind) for kind in function.type(self._store).params]


def as_i32(value: int) -> int:
    """wasmtime takes an address from 2 GiB up as a negative number."""
    return value - _LIMIT if value >= _LIMIT // 2 else value
