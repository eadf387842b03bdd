"""The function library. Each use of a function gets a copy of its nodes, under names of its own.

In a function, `x` is an argument, and `top:indices:0` is entry 0 of the output `indices` of the
node `top`. A Const there has its weight in the model's one manifest, under the node's name.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from kernelry.engine.errors import ModelError
from kernelry.formats.limits import refuse_nesting
from kernelry.formats.tfjs.control.blocks import (
    BRANCHES,
    LOOPS,
    Block,
    Budget,
    Nested,
    alias,
    ancestors,
    follows,
    output_of,
)
from kernelry.formats.tfjs.nodes import WEIGHT, FileNode, decode_nodes, split_reference

CALLS = ("PartitionedCall", "StatefulPartitionedCall")
# The attributes that name an op's functions.
_FUNCTIONS = {
    **dict.fromkeys(LOOPS, ("cond", "body")),
    **dict.fromkeys(BRANCHES, ("then_branch", "else_branch")),
}
# The names of the outputs, for the ops that have more than one name.
_OUTPUTS = {
    op: names.split()
    for ops, names in {
        "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3": "y batch_mean batch_variance",
        "ListDiff": "out idx",
        "MaxPoolWithArgmax": "output argmax",
        "Merge": "output value_index",
        "NonMaxSuppressionV4": "selected_indices valid_outputs",
        "NonMaxSuppressionV5": "selected_indices selected_scores valid_outputs",
        "Switch": "output_false output_true",
        "TensorArrayConcatV3": "value lengths",
        "TensorArrayV3": "handle flow",
        "TensorListConcat TensorListConcatV2": "tensor lengths",
        "TensorListPopBack": "output_handle tensor",
        "TopKV2": "values indices",
        "Unique": "y idx",
    }.items()
    for op in ops.split()
}


class _Function(NamedTuple):
    name: str
    arguments: list[str]
    nodes: dict[str, FileNode]
    results: list[str]

    def value(self, reference: str) -> str:
        """In the spelling of a graph."""
        name, *parts = reference.split(":")
        # The converter puts the function's name before a Const's, but not in every reference.
        if name not in self.nodes and name not in self.arguments:
            name = f"{self.name}/{name}" if f"{self.name}/{name}" in self.nodes else name
        output, index = split_reference(":".join(parts))
        if not parts or output.isdecimal():
            return ":".join([name, *parts])
        if name in self.nodes and (known := _OUTPUTS.get(self.nodes[name].op)):
            if output not in known:
                raise ModelError(
                    f"the function {self.name!r} uses {reference!r}, but of "
                    f"{self.nodes[name].label} only the outputs {', '.join(known)} are read."
                )
            index += known.index(output)
        return output_of(name, index)


class Library:
    def __init__(self, library: Any, budget: Budget) -> None:
        self._library, self._budget = library, budget
        self._decoded: dict[str, _Function] = {}
        # The functions' weights, as nodes for the main graph.
        self.constants: dict[str, FileNode] = {}

    def expanded(
        self, nodes: Iterable[FileNode], callers: tuple[str, ...] = ()
    ) -> dict[str, FileNode]:
        """With calls inlined, and with blocks in place of the names of other functions."""
        return {each.name: each for node in nodes for each in self._expansion(node, callers)}

    def _expansion(self, node: FileNode, callers: tuple[str, ...]) -> Iterator[FileNode]:
        if node.op in CALLS:
            block = self._block(node, "f", len(node.inputs), callers)
            yield from map(alias, block.inputs, node.inputs)
            yield from block.nodes.values()
            yield FileNode(node.name, "IdentityN", block.outputs, runs_after=node.runs_after)
        elif node.op in _FUNCTIONS:
            count = len(node.inputs) - (node.op in BRANCHES)
            blocks = tuple(self._block(node, key, count, callers) for key in _FUNCTIONS[node.op])
            given = [len(block.outputs) for block in blocks]
            wanted = [1, count] if node.op in LOOPS else given[:1] * 2
            if given != wanted:
                raise ModelError(
                    f"the {' and '.join(_FUNCTIONS[node.op])} of {node.label} give {given[0]} "
                    f"and {given[1]} results, but must give {wanted[0]} and {wanted[1]}."
                )
            yield Nested(node.name, node.op, node.inputs, {}, node.runs_after, blocks)
        elif node.op == "Const" and (callers or node.runs_after):
            # Its control edges say which branch it is in, and its weight belongs to none.
            name = f"{node.attrs.get(WEIGHT, node.name)} (weight)"
            attrs = {WEIGHT: node.name, **node.attrs}
            self.constants[name] = FileNode(name, "Const", attrs=attrs)
            yield alias(node.name, name, node.runs_after)
        else:
            yield node

    def _block(self, caller: FileNode, key: str, count: int, callers: tuple[str, ...]) -> Block:
        function = self._function(caller, key)
        if function.name in callers:
            raise ModelError(f"the function {function.name!r} calls itself, at {caller.label}.")
        refuse_nesting("its functions call each other", len(callers) + 1)
        if count != len(function.arguments):
            raise ModelError(
                f"{caller.label} passes {count} arguments to the function {function.name!r}, "
                f"which takes {len(function.arguments)}."
            )
        self._budget.spend(len(function.nodes) + count + 1)

        def own(references: Iterable[str]) -> tuple[str, ...]:
            return tuple(f"{caller.name} > {function.value(x)}" for x in references)

        nodes = {}
        for node in function.nodes.values():
            name = f"{caller.name} > {node.name}"
            attrs = {WEIGHT: node.name} if node.op == "Const" else node.attrs
            nodes[name] = replace(
                node,
                name=name,
                inputs=own(node.inputs),
                attrs=attrs,
                runs_after=own(node.runs_after),
            )
        outputs = own(function.results)
        needed = ancestors(nodes, outputs, follows).values()
        return Block(
            own(function.arguments), self.expanded(needed, (*callers, function.name)), outputs
        )

    def _function(self, caller: FileNode, key: str) -> _Function:
        if not isinstance(name := caller.attrs.get(key), str):
            raise ModelError(f"{caller.label} names no function in its attribute {key}.")
        if name not in self._decoded:
            try:
                entries = (self._library or {}).get("function") or ()
                entry = next((e for e in entries if e["signature"]["name"] == name), None)
                if entry is None:
                    raise ModelError(
                        f"{caller.label} needs the function {name!r}, which is not in its "
                        "library. Convert the model again."
                    )
                self._decoded[name] = _decoded(name, entry)
            except ModelError:
                raise
            except (AttributeError, LookupError, TypeError) as error:
                raise ModelError(
                    f"its library is damaged, at or before the function {name!r}: {error!r}."
                ) from None
        return self._decoded[name]


def _decoded(name: str, entry: Mapping[str, Any]) -> _Function:
    arguments, outputs = (
        [str(each["name"]) for each in entry["signature"].get(half) or ()]
        for half in ("inputArg", "outputArg")
    )
    nodes = decode_nodes(entry.get("nodeDef") or ())
    if len({*arguments, *nodes}) < len(arguments) + len(nodes):
        raise ModelError(f"the function {name!r} gives an argument's name twice.")
    return _Function(name, arguments, nodes, [str(entry["ret"][output]) for output in outputs])
