"""The text of a program: a template from the `cl` folder, specialised by macros."""

from functools import cache
from importlib.resources import files
from typing import NamedTuple

from kernelry_gpu.layout import DType

C_TYPES = {
    "bool": "uchar",
    "int8": "char",
    "int16": "short",
    "int32": "int",
    "int64": "long",
    "uint8": "uchar",
    "uint16": "ushort",
    "uint32": "uint",
    "uint64": "ulong",
    "float16": "half",
    "float32": "float",
    "float64": "double",
    # These are only moved, never computed with.
    "complex64": "uint2",
    "complex128": "uint4",
}


class Source(NamedTuple):
    """Equal for equal text. The last template holds the kernel, and gives it its name."""

    templates: tuple[str, ...]
    macros: tuple[tuple[str, object], ...]
    # A user's whole program, which stands in for the templates.
    own_text: str | None = None

    @property
    def kernel_name(self) -> str:
        return self.templates[-1]

    def text(self) -> str:
        if self.own_text is not None:
            return self.own_text
        defines = [f"#define {name} {value}" for name, value in self.macros]
        return "\n".join([*defines, *map(_template, ("prelude", *self.templates))])


def source(*templates: str, dtype: DType, lanes: int = 1, **macros: object) -> Source:
    """A program that computes on type `T`, in vectors `V` of `LANES` of them."""
    return Source(templates, (("TYPE", c_type(dtype)), ("LANES", lanes), *macros.items()))


@cache
def c_type(dtype: DType) -> str:
    return C_TYPES[dtype.name]


@cache
def _template(name: str) -> str:
    return (files("kernelry_gpu") / "cl" / f"{name}.cl").read_text(encoding="utf-8")
