"""From ONNX nodes to steps: those of the main graph, of subgraphs and of functions."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, zip_longest
from typing import Any

import numpy as np

from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_nesting
from kernelry.formats.noise import KEYS, key_of_node
from kernelry.formats.onnx import schema_functions
from kernelry.formats.onnx.idioms import with_idioms_replaced
from kernelry.formats.onnx.inlining import NESTED, refuse_runaway
from kernelry.formats.onnx.messages import require_text
from kernelry.formats.onnx.ml.labels import source_of
from kernelry.formats.onnx.registry import IMPORTERS, importer_for
from kernelry.formats.onnx.subgraphs import Body, with_subgraphs
from kernelry.formats.onnx.tensors import read_tensor, tensor_info
from kernelry.formats.program import Step, TensorInfo, refuse_unsupported


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(owner: Any) -> dict[str, int]:
    return {domain_of(entry.domain): entry.version for entry in owner.opset_import}


@dataclass(frozen=True)
class Context:
    """What the nodes of one graph or function mean. `arguments` are the caller's attributes."""

    opsets: Mapping[str, int]
    read: Callable[[Any], Tensor] = field(
        default_factory=lambda: partial(read_tensor, model_file=None)
    )
    functions: Mapping[tuple[str, str, str], Any] = field(default_factory=dict)
    arguments: Mapping[str, Any] = field(default_factory=dict)
    depth: int = 0
    unsupported: Counter[str] = field(default_factory=Counter)
    faults: list[str] = field(default_factory=list)
    calls: Iterator[int] = field(default_factory=count)
    numbers: Iterator[int] = field(default_factory=count)

    def checked_steps(self, nodes: Sequence[Any]) -> list[Step]:
        """The steps, or one error for all that is unsupported, however deep it lies."""
        if self.functions:
            refuse_runaway(nodes, self._function_of)
        steps = self._steps(nodes)
        advice = " You can supply them with kernelry.onnx_backend.register_importer."
        refuse_unsupported(self.unsupported, self.faults, advice)
        return steps

    def _steps(self, nodes: Iterable[Any]) -> list[Step]:
        refuse_nesting(NESTED, self.depth)
        rewritten = with_idioms_replaced(list(nodes), self.opsets)
        return [step for node, opsets in rewritten for step in self._node_steps(node, opsets)]

    def _function_of(self, node: Any) -> Any:
        return self.functions.get((domain_of(node.domain), node.op_type, node.overload))

    def _node_steps(self, node: Any, opsets: Mapping[str, int]) -> list[Step]:
        domain = domain_of(node.domain)
        opset = opsets.get(domain, 0)
        op = f"{domain}.{node.op_type}" if domain else node.op_type
        inputs, outputs = tuple(node.input), tuple(node.output)
        label = f"{op} node {node.name or next(iter(outputs), '')!r}"
        protos = self._attribute_protos(node)
        require_text(domain, node.op_type, *inputs, *outputs, *protos)
        if importer := importer_for(domain, node.op_type, opset):
            read = self._weights if importer.is_class else self._attribute
            attrs = {name: read(proto) for name, proto in protos.items()}
            seed = attrs.pop("seed", None) if importer.is_random else None
            objections = [*importer.objections(inputs, outputs, attrs)]
            if self.depth and source_of(node, protos):
                objections.append("that gives strings or dicts inside a subgraph or function")
            self.unsupported.update(f"{op} {why}" for why in objections)
            if importer.is_class:
                made = tuple if objections else self._made(importer.function, label, attrs)
                return [Step(label, inputs, outputs, made)]
            number, bound = next(self.numbers), importer.bind(outputs)
            if importer.is_random:
                inputs, bound = (KEYS, *inputs), partial(_draw, bound, number, seed)
            return [with_subgraphs(label, inputs, outputs, bound, attrs, number)]
        if function := self._function_of(node):
            return self._inlined(function, label, inputs, outputs, protos)
        if schema := schema_functions.find(domain, node.op_type, opset):
            objections = [*schema_functions.objections(schema, inputs, outputs, protos)]
            self.unsupported.update(f"{op} {why}" for why in objections)
            call = schema_functions.FunctionCall.of(schema, opset, node, protos)
            return [Step(label, inputs, outputs, partial(_expand, call, self.opsets))]
        known = (domain, node.op_type) in {*IMPORTERS, *schema_functions.EXPANDED}
        self.unsupported[f"{op} of opset {opset}" if known else op] += 1
        return [Step(label, inputs, outputs, tuple)]  # never run; it keeps subgraphs whole

    def _attribute_protos(self, node: Any) -> dict[str, Any]:
        given = {
            attr.name: self.arguments.get(attr.ref_attr_name) if attr.ref_attr_name else attr
            for attr in node.attribute
        }
        return {name: attr for name, attr in given.items() if attr is not None}

    def _attribute(self, attr: Any) -> Any:
        match attr.type:
            case attr.FLOAT:
                return attr.f
            case attr.INT:
                return attr.i
            case attr.STRING:
                return attr.s.decode(errors="replace")
            case attr.TENSOR:
                return self._tensor(attr.t)
            case attr.GRAPH:
                return self._subgraph(attr.g)
            case attr.FLOATS:
                return tuple(attr.floats)
            case attr.INTS:
                return tuple(attr.ints)
            case attr.STRINGS:
                return tuple(text.decode(errors="replace") for text in attr.strings)
        return f"<{attr.AttributeType.Name(attr.type).lower()}>"

    def _weights(self, attr: Any) -> Any:
        """Numbers as an array and strings as a list of bytes, since there may be millions."""
        match attr.type:
            case attr.FLOATS:
                return np.array(attr.floats, np.float32)
            case attr.INTS:
                return np.array(attr.ints, np.int64)
            case attr.STRINGS:
                return attr.strings[:]
            case attr.TENSOR:
                return attr.t.string_data[:] or self._tensor(attr.t).numpy().ravel()
        return self._attribute(attr)

    def _made(self, kind: Callable[..., Any], label: str, attrs: Mapping[str, Any]) -> Any:
        try:
            with np.errstate(all="ignore"):
                return kind(**attrs)
        except ModelError as error:
            self.faults.append(f"{label}: {error}")
        except (TypeError, ValueError) as error:
            self.faults.append(f"{label} has an attribute of the wrong type: {error}")
        return tuple

    def _tensor(self, proto: Any) -> Tensor:
        """A fault is noted and a stand-in given, so that the nodes after it are checked too."""
        try:
            return self.read(proto)
        except ModelError as error:
            self.faults.append(str(error))
            return as_tensor("load", 0)

    def _output_info(self, value: Any) -> TensorInfo:
        try:
            return tensor_info(value, "subgraph's output")
        except ModelError as error:
            self.faults.append(str(error))
            return TensorInfo(value.name, None, None)

    def _subgraph(self, graph: Any) -> Body:
        return Body.of(
            [value.name for value in graph.input],
            [self._output_info(value) for value in graph.output],
            {proto.name: self._tensor(proto) for proto in graph.initializer},
            replace(self, depth=self.depth + 1)._steps(graph.node),
        )

    def _inside(self, function: Any, arguments: Mapping[str, Any]) -> "Context":
        require_text(*function.input, *function.output)
        defaults = {attr.name: attr for attr in function.attribute_proto}
        opsets = {**self.opsets, **opsets_of(function)}
        return replace(
            self, opsets=opsets, arguments={**defaults, **arguments}, depth=self.depth + 1
        )

    def _inlined(
        self,
        function: Any,
        label: str,
        inputs: Sequence[str],
        outputs: Sequence[str],
        arguments: Mapping[str, Any],
    ) -> list[Step]:
        """A function of the model, with its values renamed to be unique to this call."""
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise ModelError(f"{label} has more inputs or outputs than its function.")
        prefix = f"{function.name}#{next(self.calls)}/"
        passed = {"": "", KEYS: KEYS, **dict(zip_longest(function.input, inputs, fillvalue=""))}

        def renamed(names: Iterable[str]) -> tuple[str, ...]:
            return tuple(passed.get(name, prefix + name) for name in names)

        steps = [
            Step(f"{label}: {s.label}", renamed(s.inputs), renamed(s.outputs), s.function)
            for s in self._inside(function, arguments)._steps(function.node)
        ]
        results = zip(renamed(function.output), outputs, strict=False)
        return steps + [Step(label, (own,), (name,), lambda x: x) for own, name in results if name]


def _draw(
    importer: Callable[..., Any], node: int, seed: Any, keys: Tensor, /, *inputs: Any, **attrs: Any
) -> Any:
    return importer(*inputs, random_key=key_of_node(keys, node, seed), **attrs)


def _expand(
    call: schema_functions.FunctionCall, opsets: Mapping[str, int], *inputs: Tensor | None
) -> list[Tensor | None]:
    """An operator by its schema's function, whose body may depend on the inputs' types."""
    function = call.function(inputs)
    steps = Context(opsets)._inside(function, call.arguments).checked_steps(function.node)
    values: dict[str, Any] = dict(zip_longest(function.input, inputs[: len(function.input)]))
    for step in steps:
        step.apply(values)
    return [values.get(name) for name in function.output]
