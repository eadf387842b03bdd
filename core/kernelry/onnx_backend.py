"""The standard `onnx.backend` interface, and importers for operators that kernelry lacks."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base
from typing_extensions import override

from kernelry.engine.data.dims import has_dims
from kernelry.engine.data.tables import Table
from kernelry.engine.errors import ArgumentError, KernelryError, ModelError, TraceError
from kernelry.engine.registry.backends import device_of, list_backends, names_a_backend
from kernelry.formats.importer import Function
from kernelry.formats.onnx import reader, registry
from kernelry.formats.onnx.bodies import domain_of
from kernelry.graph.tracing import constant_storage
from kernelry.model.loading import load
from kernelry.model.model import Model

__all__ = [
    "Backend",
    "BackendRep",
    "is_compatible",
    "prepare",
    "register_importer",
    "run_model",
    "run_node",
    "supports_device",
]


def register_importer(
    op: str, *, domain: str = "", since: int = 1
) -> Callable[[Function], Function]:
    """A decorator for the function that stands for `op` in models loaded from now on.

    It takes a node's inputs by position, None if absent, and its attributes as keyword-only
    parameters. It returns a Tensor, or one for each output. It serves opsets from `since` on.
    """
    if not (isinstance(op, str) and isinstance(domain, str) and isinstance(since, int)):
        raise ArgumentError(
            f"register_importer: got op={op!r}, domain={domain!r} and since={since!r}. "
            'Write @register_importer("Name", domain="com.example").'
        )
    register = registry.imports(
        op, since=since, domain=domain_of(domain), max_outputs=None, supplied=True
    )

    def decorate(function: Function) -> Function:
        @functools.wraps(function)
        def with_plain_shapes(*inputs: Any, **attrs: Any) -> Any:
            # A user's code may do anything with a length, so it gets a trace with numbers.
            given = (x for x in inputs if x is not None)
            if any(has_dims(x.shape) or isinstance(constant_storage(x), Table) for x in given):
                raise TraceError("a registered importer is given numbers, and no free lengths")
            return function(*inputs, **attrs)

        register(with_plain_shapes)
        return function

    return decorate


class BackendRep(base.BackendRep):
    """A prepared model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = base.namedtupledict("Outputs", [info.name for info in model.outputs])

    @override
    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """The outputs, by position or name, for a list of inputs, a dict of them or one array.

        A sequence is a list of arrays, and an empty optional is None.
        """
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self.model.inputs]
            inputs = _by_name(names, inputs if isinstance(inputs, list | tuple) else [inputs])
        results = self.model.run({name: _from_proto(x) for name, x in inputs.items()})
        return self._results(*(results[info.name] for info in self.model.outputs))


class Backend(base.Backend):
    """The device "CPU" stands for the current backend. A backend's own name is a device too."""

    @classmethod
    @override
    def supports_device(cls, device: str) -> bool:
        """Whether `device` is "CPU", or the name of a backend that starts."""
        try:
            if (name := _backend_of(device)) is not None:
                device_of(name)
        except KernelryError:
            return False
        return True

    @classmethod
    @override
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether `model` loads, and `device` works."""
        try:
            cls.prepare(model, device, **kwargs)
        except KernelryError:
            return False
        return True

    @classmethod
    @override
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`model` is a ModelProto, or what `kr.load` takes. So is the option `optimize`."""
        source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        optimize = kwargs.get("optimize", True)
        return BackendRep(load(source, optimize=optimize, backend=_backend_of(device)))

    @classmethod
    @override
    def run_model(
        cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any
    ) -> tuple[Any, ...]:
        """`prepare`, then one run."""
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    @override
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """One node's outputs, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        feeds = inputs if isinstance(inputs, Mapping) else _by_name(names, inputs)
        feeds = {name: _from_proto(x) for name, x in feeds.items()}
        graph = onnx.helper.make_graph(
            [node],
            "node",
            [_declared(node, name, feeds.get(name, 0)) for name in dict.fromkeys(names)],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        version = kwargs.get("opset_version", reader.NEWEST_OPSET)
        opsets = [onnx.helper.make_opsetid(node.domain, version)]
        model = onnx.helper.make_model(graph, opset_imports=opsets)
        return cls.run_model(model, feeds, device, **kwargs)


def _from_proto(given: Any) -> Any:
    if isinstance(given, onnx.TensorProto):
        return onnx.numpy_helper.to_array(given)
    if isinstance(given, onnx.SequenceProto):
        return onnx.numpy_helper.to_list(given)
    if isinstance(given, onnx.OptionalProto):
        held = [value for field, value in given.ListFields() if field.name.endswith("_value")]
        return _from_proto(held[0]) if held else None
    return given


def _declared(node: onnx.NodeProto, name: str, given: Any) -> onnx.ValueInfoProto:
    """A list is a sequence where the operator takes one, and else the rows of a tensor."""
    info = onnx.ValueInfoProto(name=name)
    if given is None:
        info.type.optional_type.SetInParent()
    elif isinstance(given, list) and onnx.defs.has(node.op_type, node.domain):
        formal = onnx.defs.get_schema(node.op_type, node.domain).inputs
        types = formal[min([*node.input].index(name), len(formal) - 1)].types if formal else ()
        takes = [each.startswith("seq(") for each in types]
        if any(takes) and (all(takes) or all(isinstance(x, np.ndarray) for x in given)):
            info.type.sequence_type.SetInParent()
    return info


def _by_name(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    if len(inputs) != len(names):
        raise ModelError(f"Got {len(inputs)} inputs, but expected {len(names)}: {list(names)}.")
    return dict(zip(names, inputs, strict=True))


def _backend_of(device: str) -> str | None:
    if device.partition(":")[0] == "CPU":
        return None
    if not names_a_backend(device):
        valid = ", ".join(["CPU", *list_backends()])
        raise ArgumentError(f"onnx_backend: unknown device {device!r}. Valid choices: {valid}.")
    return device


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
