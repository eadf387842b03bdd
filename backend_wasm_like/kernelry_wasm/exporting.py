"""An export for the web: an ES module, its types, its WebAssembly and the weights."""

import json
import re
from collections.abc import Iterator
from importlib.resources import files
from typing import Any

import kernelry as kr
from kernelry.graph import Dim
from kernelry_cpu.exporting.bytecode import Bound
from kernelry_cpu.exporting.driver import Error
from kernelry_cpu.exporting.module import Module, bound
from kernelry_cpu.exporting.weights import Weights
from kernelry_cpu.lowering.lower import lower
from kernelry_cpu.simd.compiler import Machine
from kernelry_cpu.simd.targets import WASM, WASM_RELAXED

_VECTOR_BYTES = 16
_STACK_BYTES = 1 << 20
_ARRAYS = {
    **{
        f"{kind}{bits}": f"{kind.title()}{bits}Array"
        for kind in ("int", "uint")
        for bits in (8, 16, 32)
    },
    "int64": "BigInt64Array",
    "uint64": "BigUint64Array",
    "float32": "Float32Array",
    "float64": "Float64Array",
    # Not every engine has a Float16Array, so these are its bits.
    "float16": "Uint16Array",
    "bool": "Uint8Array",
}


def export(request: kr.ExportRequest) -> dict[str, bytes]:
    if request.instructions is not None:
        raise kr.ModelError("instructions is for target='native'. Leave it out.")
    name, settled = request.name, dict[Any, Any]()
    targets = {f"{name}.wasm": WASM, f"{name}.relaxed.wasm": WASM_RELAXED}
    variants = request.variants(
        lambda graph: [lower(graph, target, 1, settled=settled) for target in targets.values()]
    )
    weights = Weights(request, WASM, [program for each in variants for program in each.built])
    loader = Bound(weights.expand_on_loading())
    data, written, arenas, functions = weights.finish(_VECTOR_BYTES), {}, [], 0
    if len(data) + weights.made >= 1 << 31:
        raise kr.ModelError("its weights take 2 GiB or more, which is too much for WebAssembly.")
    for i, (file, target) in enumerate(targets.items()):
        tables = {"variants": [bound(x, x.built[i]) for x in variants], "loader": [loader]}
        module = Module(request, target, tables, weights)
        entries = [
            *module.driver.run("run", "variants"),
            *module.driver.run("prepare", "loader"),
            *module.driver.arena_bytes("arena_bytes", "variants"),
            *module.driver.output_shape("output_shape", "variants"),
        ]
        code = module.compiled(entries, Machine(target.triple, target.features))
        written[file] = b"".join(_without_custom_sections(code))
        functions = max(functions, len(module.kernels))
        arenas.append(Dim.hint(module.records["loader"][0].arena))
    outputs = [*zip(request.outputs, variants[0].graph.outputs, strict=True)]
    model = {
        "inputs": [_port(x.name, x.dtype) | {"shape": x.shape} for x in request.inputs],
        "outputs": [_port(output, value.dtype) for output, value in outputs],
        "lengths": request.lengths,
        "codeBytes": [*map(len, written.values())],
        "functions": 2 + functions,
        "stack": -(-max(map(len, written.values())) // 64) * 64 + _STACK_BYTES,
        "made": weights.made,
        "kept": weights.kept,
        "bytes": len(data),
        "stamp": [*data[:8]],
        "loaderArena": max(arenas),
        "badIndex": Error.INDEX,
    }
    script = _filled("model.mjs", STEM=name, MANIFEST=json.dumps(model, separators=(",", ":")))
    types = _filled(
        "model.d.ts", INPUTS=_fields(model["inputs"]), OUTPUTS=_fields(model["outputs"])
    )
    # TypeScript looks for the second beside an .mjs file.
    texts = {f"{name}.d.ts": types, f"{name}.d.mts": types, f"{name}.mjs": script}
    return {"weights.bin": data, **written, **texts}


def _port(name: str, dtype: Any) -> dict[str, Any]:
    if dtype.name not in _ARRAYS:
        raise kr.ModelError(f"{name!r} is {dtype}, for which JavaScript has no array.")
    return {"name": name, "dtype": dtype.name, "array": _ARRAYS[dtype.name]}


def _fields(ports: Any) -> str:
    return "".join(f"  {json.dumps(x['name'])}: Tensor<{x['array']}>;\n" for x in ports)


def _filled(template: str, **fields: str) -> bytes:
    """In one pass, so that no name is taken for a field."""
    text = files(__package__).joinpath(template).read_text(encoding="ascii")
    return re.sub(r"__([A-Z]+)__", lambda found: fields[found[1]], text).encode("ascii")


def _without_custom_sections(code: bytes) -> Iterator[bytes]:
    """An object that calls nothing outside itself is a whole module. The rest is for a linker."""
    yield code[: (start := 8)]
    while start < len(code):
        end = next(i for i in range(start + 1, len(code)) if code[i] < 0x80) + 1
        end += sum((byte & 0x7F) << 7 * i for i, byte in enumerate(code[start + 1 : end]))
        if code[start]:
            yield code[start:end]
        start = end
