"""An export for C: a header, an ELF object that needs no library, and the weights."""

import json
import re
from importlib.resources import files
from string import Template
from typing import Any

import kernelry as kr
from kernelry_cpu.exporting import cpuid
from kernelry_cpu.exporting.driver import Error
from kernelry_cpu.exporting.module import Module, bound
from kernelry_cpu.exporting.weights import Weights
from kernelry_cpu.lowering.lower import lower
from kernelry_cpu.native.loader import host_target
from kernelry_cpu.simd.compiler import Machine
from kernelry_cpu.simd.targets import ALL_TARGETS, LINE_BYTES, Target

# The driver must run on any processor, to tell it that the kernels do not.
_BASELINE = {"x86_64": '"target-features"="+sse2"', "aarch64": ""}


def export(request: kr.ExportRequest) -> dict[str, bytes]:
    name, target, settled = request.name, _target(request.instructions), dict[Any, Any]()
    if not re.fullmatch(r"[A-Za-z_]\w*", name):
        raise kr.ModelError(f"the name {name!r} is no C identifier. Use letters, digits and _.")
    # Winograd's filters are too large to make in each run.
    exact = request.quantize is not None
    variants = request.variants(lambda graph: lower(graph, target, 1, (), exact, settled))
    weights = Weights(request, target, [variant.built for variant in variants])
    if request.quantize:
        weights.expand_in_each_run()
    data, baseline = weights.finish(LINE_BYTES), _BASELINE[target.architecture]
    table = [bound(variant, variant.built) for variant in variants]
    module = Module(request, target, {"variants": table}, weights, baseline)
    check = cpuid.parts(target, baseline)
    entries = [
        *check,
        *module.driver.run(f"{name}_run", "variants", cpuid.NAME if check else ""),
        *module.driver.arena_bytes(f"{name}_arena_bytes", "variants"),
        *module.driver.output_shape(f"{name}_output_shape", "variants"),
    ]
    code = module.compiled(entries, Machine(target.triple, target.features, relocation="pic"))
    header = _header(request, variants, target, len(data))
    return {"weights.bin": data, f"{name}.o": code, f"{name}.h": header.encode("ascii")}


def _target(instructions: str | None) -> Target:
    name = kr.flags.cpu_target if instructions is None else instructions
    target = host_target() if name == "host" else ALL_TARGETS.get(str(name))
    if target is None:
        raise kr.ModelError(f"instructions is {name!r}. Valid choices: {', '.join(ALL_TARGETS)}.")
    return target


def _quoted(name: str) -> str:
    """For a comment, which no name may end, not even by a trigraph."""
    return re.sub(r"[*?]", lambda found: f"\\u{ord(found[0]):04x}", json.dumps(name))


def _header(
    request: kr.ExportRequest, variants: list[kr.ExportVariant], target: Target, size: int
) -> str:
    places = {name: f"lengths[{i}]" for i, name in enumerate(request.lengths)}
    outputs = zip(request.outputs, variants[0].graph.outputs, strict=True)
    lines = [f"{place}: {_quoted(name)}" for name, place in places.items()]
    for i, (name, dtype, shape) in enumerate(request.inputs):
        lengths = ", ".join(str(places.get(n, n)) for n in map(str, shape))
        lines.append(f"inputs[{i}]: {_quoted(name)}, {dtype}[{lengths}]")
    for i, (name, value) in enumerate(outputs):
        own = f"{list(value.shape)}" if not places else f" of rank {value.ndim}"
        lines.append(f"outputs[{i}]: {_quoted(name)}, {value.dtype}{own}")
    template = Template(files(__package__).joinpath("model.h").read_text(encoding="ascii"))
    return template.substitute(
        {error.name: error.value for error in Error},
        name=request.name,
        NAME=request.name.upper(),
        target=f"{target.architecture} with {target.name}",
        ports="\n".join(f" *   {line}" for line in lines),
        lengths=len(places),
        inputs=len(request.inputs),
        outputs=len(request.outputs),
        rank=max([1, *(y.ndim for variant in variants for y in variant.graph.outputs)]),
        weights=size,
    )
