"""From LLVM's text to an object file."""

import os
import threading
from functools import cache
from typing import Any, NamedTuple

# Held around every use of LLVM. A child forked in the middle of one would hang.
llvm_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=llvm_lock.acquire,
        after_in_parent=llvm_lock.release,
        after_in_child=llvm_lock.release,
    )


@cache
def llvm() -> Any:
    """llvmlite's binding, which is slow to import."""
    import llvmlite.binding as binding

    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding


class Machine(NamedTuple):
    """What code is compiled for. `cpu` only tunes it; `features` decides what it may use."""

    triple: str
    features: tuple[str, ...]
    cpu: str = ""
    jit: bool = False
    relocation: str = "static"

    def create(self) -> Any:
        features = ",".join(name if name[0] == "-" else f"+{name}" for name in self.features)
        placement = (
            {"jit": True} if self.jit else {"reloc": self.relocation, "codemodel": "default"}
        )
        target = llvm().Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, features, opt=2, **placement)


# Its tables take a millisecond to build.
_shared = cache(Machine.create)


def compile_object(text: str, machine: Machine) -> bytes:
    return bytes(_emit(text, machine, "emit_object"))


def compile_assembly(text: str, machine: Machine) -> str:
    return str(_emit(text, machine, "emit_assembly"))


def _emit(text: str, machine: Machine, method: str) -> Any:
    # A context of its own for each module keeps memory flat.
    with (
        llvm_lock,
        llvm().create_context() as context,
        llvm().parse_assembly(text, context) as module,
    ):
        created = _shared(machine)
        module.triple, module.data_layout = created.triple, str(created.target_data)
        return getattr(created, method)(module)
