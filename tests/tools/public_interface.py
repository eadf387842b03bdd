"""Lists the public names and their signatures. Run it to write public_interface.txt anew."""

import dis
import inspect
from functools import cached_property
from importlib import import_module
from pathlib import Path

import kernelry as kr
from kernelry.engine.data.storage import Operand
from kernelry.engine.execution.profile import Profile, Record
from kernelry.formats.program import TensorInfo
from support.fresh_process import output_of

PINNED = Path(__file__).parents[1] / "public_interface.txt"
SUBMODULES = ("fft", "fused", "graph", "linalg", "nn", "onnx_backend", "random", "testing")
MODULES = (
    "kernelry",
    *(f"kernelry.{name}" for name in SUBMODULES),
    "kernelry_gpu",
    "kernelry_wasm",
)
# Classes that have no public name, by where a user meets their instances.
UNNAMED = {
    "kernelry.flags": type(kr.flags),
    "kernelry.memory()": type(kr.memory()),
    "kernelry.profile()": Profile,
    "kernelry.profile().records[0]": Record,
    "kernelry.Call.inputs['x']": Operand,
    "kernelry.Model.inputs[0]": TensorInfo,
}
_NOT_CONSTRUCTED = (kr.Tensor, kr.Model, kr.Call, kr.graph.Value)


def public_objects():
    """Each public name in full, with what it stands for."""
    for module in map(import_module, MODULES):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                yield from _members(f"{module.__name__}.{name}", value)
    for place, kind in UNNAMED.items():
        yield from _members(place, kind)


def has_code(value):
    return (
        callable(value) or inspect.ismodule(value) or isinstance(value, property | cached_property)
    )


def _members(place, kind):
    """Those that the class itself defines; a field that has no default stands as None."""
    names = {*vars(kind), *inspect.get_annotations(kind)}
    if kind in (kr.Model, kr.graph.Graph):
        names |= {x.argval for x in dis.get_instructions(kind.__init__) if x.opname == "STORE_ATTR"}
    for name in sorted(names):
        if not name.startswith("_"):
            yield f"{place}.{name}", getattr(kind, name, None)


def _signature(function):
    """Without annotations, which each version of Python prints in its own way."""
    parameters = [
        p.replace(annotation=p.empty, default=... if _is_opaque(p.default) else p.default)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def _is_opaque(default):
    return default is not inspect.Parameter.empty and repr(default).startswith("<")


def _line(name, value):
    if inspect.isclass(value) and issubclass(value, Exception):
        return f"{name}: {', '.join(base.__name__ for base in value.__bases__)}"
    if callable(value) and value not in _NOT_CONSTRUCTED:
        return name + _signature(value)
    return name


def listing():
    # In a process of their own, since tests define flags too.
    flags = output_of("import kernelry as kr; print(*dir(kr.flags))").split()
    lines = [_line(*pair) for pair in public_objects()]
    return list(
        dict.fromkeys(
            [*lines, *(f"kernelry.flags.{n}" for n in flags if not callable(getattr(kr.flags, n)))]
        )
    )


if __name__ == "__main__":
    PINNED.write_text("\n".join(listing()) + "\n")
