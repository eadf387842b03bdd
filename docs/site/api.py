"""The API reference, as Markdown: each public name with its signature and its docstring.

It reads the imported package, not the source, because many functions are made from tables.
"""

import html
import inspect
import re
import textwrap
from functools import cached_property
from importlib import import_module

import kernelry as kr
from kernelry.engine.data.storage import Operand
from kernelry.engine.execution.profile import Profile, Record
from kernelry.formats.program import TensorInfo
from kernelry.model.session import Session

SUBMODULES = ("nn", "fused", "random", "linalg", "fft", "graph", "onnx_backend", "testing")
MODULES = ("kernelry", *(f"kernelry.{x}" for x in SUBMODULES), "kernelry_gpu", "kernelry_wasm")
PAGES = {**{name: name for name in MODULES}, "others": "Other objects"}
# What users meet without importing it from one of those modules.
OTHERS = {
    "kr.flags": type(kr.flags),
    "kr.memory()": type(kr.memory()),
    "kr.profile()": Profile,
    "profile.records[i]": Record,
    "call.inputs[name]": Operand,
    "model.inputs[i]": TensorInfo,
    "model.session()": Session,
}
NOT_CONSTRUCTED = (kr.Tensor, kr.Model, kr.Call, kr.graph.Value, *OTHERS.values())


def page(name):
    if name == "others":
        blocks = ["# Other objects", "Each is listed under the expression that gives it."]
        entries = {**OTHERS, "kernelry_cpu.NumbaKernel": import_module("kernelry_cpu").NumbaKernel}
    else:
        module = import_module(name)
        blocks = [f"# {name}", _prose(module)]
        entries = {x: getattr(module, x) for x in sorted(module.__all__, key=str.lower)}
        entries = {x: value for x, value in entries.items() if not inspect.ismodule(value)}
        if constants := [x for x, value in entries.items() if not callable(value)]:
            blocks.append(f"Constants and objects: {_names(constants)}.")
    for title, value in entries.items():
        if callable(value):
            blocks += _entry("##", title, value)
    return "\n\n".join(blocks) + "\n"


def _entry(level, title, value):
    yield f"{level} `{title}`"
    if inspect.isclass(value) and issubclass(value, Exception):
        yield f"Derives from {_names(base.__name__ for base in value.__bases__)}."
    elif callable(value) and value not in NOT_CONSTRUCTED:
        call = textwrap.fill(title + _signature(value), 88, subsequent_indent="    ")
        yield f"```python\n{call}\n```"
    yield _prose(value)
    if inspect.isclass(value):
        yield from _members(title, value)


def _members(title, kind):
    names = dict.fromkeys([*inspect.get_annotations(kind), *vars(kind)])
    members = {x: getattr(kind, x, None) for x in names if x == "__call__" or x[0] != "_"}
    described = {
        name: value
        for name, value in members.items()
        if inspect.isroutine(value) or isinstance(value, property | cached_property)
    }
    if attributes := [name for name in members if name not in described]:
        yield f"Attributes: {_names(attributes)}."
    for name in sorted(described):
        yield from _entry("###", f"{title}.{name}", described[name])


def _signature(function):
    """Without annotations, which name private types."""
    parameters = [
        p.replace(annotation=p.empty)
        for p in inspect.signature(function).parameters.values()
        if p.name != "self"
    ]
    return re.sub(r"=<[^>]*>+", "=...", str(inspect.Signature(parameters)))


def _prose(value):
    """Docstrings mark code with backticks or by indenting. Elsewhere `*` and `<` are themselves."""
    pieces = re.split(r"(`[^`]*`|(?<=\n\n)(?: {4}.*\n?)+)", inspect.getdoc(value) or "")
    pieces[::2] = [re.sub(r"([*_\[])", r"\\\1", html.escape(x, quote=False)) for x in pieces[::2]]
    return "".join(pieces)


def _names(names):
    return ", ".join(f"`{name}`" for name in names)
