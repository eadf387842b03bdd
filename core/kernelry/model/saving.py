"""Writing a program as a TF.js graph model."""

import numbers
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from typing_extensions import override

from kernelry.engine.data import dtypes
from kernelry.engine.data.dims import Symbols
from kernelry.engine.data.spec import Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError, choices
from kernelry.engine.execution.routing import Request
from kernelry.formats.limits import count_steps, shared_steps
from kernelry.formats.program import Program, TensorInfo, first_random
from kernelry.formats.purpose import Purpose, tracing_for
from kernelry.formats.shrinking import QUANTIZATIONS
from kernelry.formats.tfjs.folder import write_folder
from kernelry.formats.tfjs.writer import write_tfjs
from kernelry.graph.ir import Graph, Value
from kernelry.graph.nested.bodies import called
from kernelry.graph.nested.nodes import SCAN, split
from kernelry.graph.optimizer import PIPELINE, Pass, optimize
from kernelry.graph.tracing import Trace
from kernelry.model.feeds import Signature
from kernelry.model.stages import Break, StageTrace
from kernelry.ops.arguments import one_of
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import zeros

_ONLY_TENSORS = "Only tensors can be a TF.js model's inputs and outputs."


def save(
    program: Program, folder: Path, input_shapes: Any, quantize: str | None, passes: Sequence[Pass]
) -> None:
    if quantize is not None:
        one_of("save", "quantize", quantize, QUANTIZATIONS)
    for info in (*program.inputs, *program.outputs):
        if info.kind != "tensor":
            raise ModelError(
                f"Cannot save the model to {str(folder)!r}: it has {info}. {_ONLY_TENSORS}"
            )
    specs = _input_specs(program, {} if input_shapes is None else input_shapes)
    inputs = _keys(program.inputs, program.input_aliases)
    outputs = _keys(program.outputs, program.output_aliases)
    try:
        for name in outputs.keys() & program.decoders.keys():
            raise ModelError(
                f"its output {name!r} holds strings or dicts, and only numbers can be written. "
                "Export it with integer labels and no ZipMap."
            )
        if drawing := first_random(program.steps_for(outputs)):
            raise ModelError(
                f"{drawing.label} draws random numbers, which a saved model would repeat on every "
                "run. Export the model with its noise as an input."
            )
        values = {name: Value(spec) for name, spec in specs.items()}
        trace = _UnrollingTrace(Symbols(), False, _refuse_break)
        with tracing_for(Purpose.UNROLLED):
            graph = trace.last_graph(program, values, [*outputs])
        if trace.layout is not None:
            raise ModelError(f"it gives a sequence or an optional. {_ONLY_TENSORS}")
        graph = optimize(graph, [*PIPELINE, *passes])
        metadata = program.metadata.get("userDefinedMetadata")
        document, weights = write_tfjs(graph, inputs, outputs, quantize, metadata)
        write_folder(
            folder, {**document, "convertedBy": f"kernelry {version('kernelry')}"}, weights
        )
    except ModelError as error:
        raise ModelError(f"Cannot save the model to {str(folder)!r}: {error}") from None
    except OSError as error:
        reason = error.strerror or error
        raise ModelError(f"Cannot save the model to {str(folder)!r}: {reason}.") from None


class _UnrollingTrace(StageTrace):
    """The writer knows no loops, so each Scan is recorded as its steps."""

    @override
    def call(self, request: Request, inputs: Inputs) -> Sequence[Tensor]:
        if request.op.name != SCAN or not request.op.run:
            return super().call(request, inputs)
        attrs, carries, rows = request.attrs, [*inputs["carries"]], []
        order = slice(None, None, -1 if attrs["reverse"] else 1)
        with self.recording(), shared_steps():
            count_steps(attrs["length"])
            for i in range(attrs["length"])[order]:
                items = (x[i] for x in inputs["xs"])
                results = called(attrs["body"], *carries, *items, *inputs["captures"])
                carries, row = split(results, len(carries))
                rows.append(row)
            empty = (zeros(y.shape, dtype=y.dtype) for y in request.outputs[len(carries) :])
            return [*carries, *(map(stack, zip(*rows[order], strict=True)) if rows else empty)]


def _refuse_break(graph: Graph, end: Break) -> NoReturn:
    raise ModelError(
        f"{end.label} depends on the values of the inputs, "
        "and only a graph of fixed shapes can be written."
    )


def _keys(infos: Sequence[TensorInfo], aliases: Mapping[str, str]) -> dict[str, str]:
    """Each name with its key in the signature, which a model that had one keeps."""
    own = {name: alias for alias, name in aliases.items() if alias != f"{name}:0"}
    return {info.name: own.get(info.name, info.name) for info in infos}


def _input_specs(program: Program, given: Any) -> dict[str, Spec]:
    if not isinstance(given, Mapping):
        raise ModelError(f"input_shapes is {given!r}. Pass a dict of shapes by the inputs' names.")
    shapes = {program.input_aliases.get(name, name): shape for name, shape in given.items()}
    names = tuple(info.name for info in program.inputs)
    for name in shapes.keys() - names:
        raise ModelError(f"input_shapes: the model has no input {name!r}. {choices(name, names)}")
    specs = {info.name: _spec(info, shapes.get(info.name)) for info in program.inputs}
    tensors = [Trace().tensor_of(Value(spec)) for spec in specs.values()]
    Signature(program).check_shapes(names, tensors)
    return specs


def _spec(info: TensorInfo, shape: Any) -> Spec:
    if shape is None and (info.shape is None or None in info.shape):
        lengths = (1, 224, 224, 3) if info.shape is None else info.shape
        example = tuple(n or (64 if i else 1) for i, n in enumerate(lengths))
        raise ModelError(
            f"The input {info} has free dimensions, which saving needs fixed. Pass, for example, "
            f"input_shapes={{{info.name!r}: {example}}}, or on the command line "
            f"--shape {info.name}={','.join(map(str, example))}."
        )
    shape = info.shape if shape is None else shape
    listed = isinstance(shape, Sequence) or getattr(shape, "ndim", 0) == 1
    if not listed or not all(isinstance(n, numbers.Integral) and int(n) >= 0 for n in shape):
        raise ModelError(f"input_shapes: {shape!r} is no shape for {info}. Use whole numbers.")
    return Spec(tuple(map(int, shape)), info.dtype or dtypes.float32)
