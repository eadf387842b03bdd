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


class _Space:
    """A store, and all that belongs to it."""

    def __init__(self, engine: wasmtime.Engine, size: int, generation: int) -> None:
        self.generation = generation
        self.store = store = wasmtime.Store(engine)
        pages = wasmtime.Limits(size // PAGE, _LIMIT // PAGE)
        self.memory = wasmtime.Memory(store, wasmtime.MemoryType(pages))
        pointer_type = wasmtime.GlobalType(wasmtime.ValType.i32(), True)
        self.stack = wasmtime.Global(store, pointer_type, _STACK_TOP)
        table_type = wasmtime.TableType(wasmtime.ValType.funcref(), wasmtime.Limits(1, None))
        self.table = wasmtime.Table(store, table_type, None)
        self.exports: dict[Hashable, Any] = {}
        self.indices: dict[Hashable, int] = {}
        self.locate()

    def locate(self) -> None:
        self.base = ctypes.addressof(self.memory.data_ptr(self.store).contents)
        self.size: int = self.memory.data_len(self.store)


class Sandbox:
    # A store never frees an instance, so past this many it is exchanged for a new one.
    max_instances = 2000

    def __init__(self) -> None:
        config = wasmtime.Config()
        config.parallel_compilation = False  # its threads would hang a forked child
        config.macos_use_mach_ports = False  # a forked child loses them, and keeps signal handlers
        self.engine = wasmtime.Engine(config)
        self.compile("(module (func))")  # so that a system which forbids code stops the start
        # The last page stays free, so that an address just past a block is still an address.
        self.heap = Heap(_STACK_TOP, _LIMIT - PAGE)
        self._space = _Space(self.engine, _STACK_TOP, generation=0)

    def compile(self, code: bytes | str) -> wasmtime.Module:
        """A module of our own making."""
        try:
            return wasmtime.Module(self.engine, code)
        except wasmtime.WasmtimeError as error:
            raise kr.BackendError(
                f"wasmtime cannot load code ({' '.join(str(error).split())}). Use 'cpu', or let "
                "this process make memory executable, which systemd's MemoryDenyWriteExecute and "
                "SELinux can forbid."
            ) from None

    @property
    def generation(self) -> int:
        """Changes when table indices from `index_of` cease to be valid."""
        return self._space.generation

    def renew_if_crowded(self) -> None:
        old = self._space
        if len(old.exports) >= self.max_instances:
            new = _Space(self.engine, old.size, old.generation + 1)
            for start, end in [(0, STATIC_BYTES), *self.heap.ranges_in_use()]:
                ctypes.memmove(
                    new.base + start, old.base + start, max(0, min(end, old.size) - start)
                )
            # Last and all at once, so that Ctrl-C cannot part tensors from their contents.
            self._space = new
            old.store.close()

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
        if end > self._space.size:
            self._grow(min(_LIMIT, -(-end // _GROWTH) * _GROWTH))
        return block

    def _grow(self, size: int) -> None:
        space = self._space
        try:
            space.memory.grow(space.store, max(0, size // PAGE - space.memory.size(space.store)))
        except wasmtime.WasmtimeError as error:
            raise kr.BackendError(
                f"wasm: out of memory: the system refused {size:,} bytes. "
                "Dispose of tensors, or use smaller ones."
            ) from error
        self._space.locate()

    def write(self, address: int, source: Any, nbytes: int) -> None:
        """Copy from the host's `source`: an address, bytes, or a ctypes array."""
        ctypes.memmove(self._space.base + address, source, nbytes)

    def read(self, address: int, target: Any, nbytes: int) -> None:
        ctypes.memmove(target, self._space.base + address, nbytes)

    def exports(self, key: Hashable, module: Callable[[], wasmtime.Module]) -> Any:
        """The exports of the instance of `module()`, which is made once for each key."""
        if key not in self._space.exports:
            compiled = module()
            given: list[Any] = [self._import(wanted) for wanted in compiled.imports]
            instance = wasmtime.Instance(self._space.store, compiled, given)
            self._space.exports[key] = instance.exports(self._space.store)
        return self._space.exports[key]

    def has_instance(self, key: Hashable) -> bool:
        return key in self._space.exports

    def _import(self, wanted: wasmtime.ImportType) -> object:
        if isinstance(wanted.type, wasmtime.MemoryType):
            return self._space.memory
        return (
            self._space.table if isinstance(wanted.type, wasmtime.TableType) else self._space.stack
        )

    def index_of(self, key: Hashable, function: Callable[[], wasmtime.Func]) -> int:
        """What generated code takes for a pointer to `function()`."""
        space = self._space
        if key not in space.indices:
            space.indices[key] = space.table.grow(space.store, 1, function())
        return space.indices[key]

    def call(self, what: str, function: wasmtime.Func, *arguments: Any) -> Any:
        try:
            return function(self._space.store, *arguments)
        except (wasmtime.Trap, wasmtime.WasmtimeError) as error:
            self._space.stack.set_value(self._space.store, _STACK_TOP)
            cause = str(error).strip().splitlines()[-1].strip()
            # It is part of a reference cycle, which would keep the callers' blocks alive.
            error.__traceback__ = None
        raise kr.BackendError(
            f"wasm: {what} stopped: {cause}. Its result is lost; the backend still works."
        )

    def locate_again(self) -> None:
        """After foreign code, which may have grown the memory."""
        self._space.locate()

    def parameters_of(self, function: wasmtime.Func) -> list[str]:
        return [str(kind) for kind in function.type(self._space.store).params]


def as_i32(value: int) -> int:
    """wasmtime takes an address from 2 GiB up as a negative number."""
    return value - _LIMIT if value >= _LIMIT // 2 else value
