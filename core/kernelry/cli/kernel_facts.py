"""What there is to know of a kernel name: the data behind `kernelry kernels` and its reference."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import kernelry as kr
from kernelry.engine.data.spec import Spec, each_input, map_inputs
from kernelry.engine.execution.routing import Request, main_route
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.ops import op_named
from kernelry.ops.epilogue import ACTIVATIONS
from kernelry.testing import samples

EVERY_CALL = (
    "Calls arrive checked, with every attribute filled in and dtypes promoted. An input marked ? "
    "has no key when absent, and one marked * is a tuple. Arrays may be empty."
)
# What the ops guarantee to a kernel that has all of these inputs and attributes.
_FORMS = {
    ("strides", "padding", "dilations"): "Images are NHWC. strides and dilations are (height, "
    "width), and padding is ((top, bottom), (left, right)).",
    ("x", "filter"): "The filter is HWIO, and is not flipped.",
    ("transpose_a", "transpose_b"): "a and b have rank 3; a flag swaps the last two axes.",
    ("bias?", "prelu_weights?", "activation"): "bias and prelu_weights have shape [channels], "
    f"and prelu_weights comes only with prelu. activation is one of {', '.join(ACTIVATIONS)}.",
    ("axis",): "axis is not negative.",
    ("axes",): "axes is a tuple with no negative entry.",
    ("perm",): "perm is a tuple with no negative entry.",
    ("shape",): "shape is a tuple with no -1.",
}


@dataclass(frozen=True)
class KernelFacts:
    name: str
    meaning: str
    inputs: tuple[str, ...]
    attrs: dict[str, Any]
    canonical_form: list[str]
    example: str | None
    decompositions: list[tuple[str, ...]]
    has_gradient: bool

    @property
    def defaults(self) -> list[str]:
        return [f"{name}={_literal(value)}" for name, value in self.attrs.items()]

    @property
    def ways(self) -> list[str]:
        return [*dict.fromkeys(" + ".join(needs) or "other ops" for needs in self.decompositions)]


@dataclass(frozen=True)
class RouteFacts:
    """The route that some of an op's samples take."""

    route: str
    backend: str
    reason: str
    samples: int


def kernel_facts(name: str) -> KernelFacts:
    op = op_named(name)
    names = {*op.inputs, *op.attrs}
    forms = [text for needed, text in _FORMS.items() if names.issuperset(needed)]
    # A matrix shows more than a lone number does.
    usual = sorted(_usual(requests_of(name)), key=lambda request: _highest_rank(request) < 2)
    example = _example(usual[0]) if usual else None
    ways = [tuple(parts.needs) for parts in op.decompositions]
    return KernelFacts(name, op.doc, op.inputs, dict(op.attrs), forms, example, ways, bool(op.grad))


def requests_of(name: str) -> list[Request]:
    return [
        Request(name, map_inputs(lambda x: Spec(x.shape, x.dtype), inputs), attrs)
        for inputs, attrs in samples(name)
    ]


def routes_of(requests: list[Request], backend: str) -> list[RouteFacts]:
    """The commonest first, with the small route off."""
    device, counts = device_of(backend), Counter[tuple[str, str, str]]()
    with kr.use_backend(backend):
        for request in requests:
            try:
                route = main_route(request, device, frozenset())
                counts[route.hop, route.device.name, route.reason] += 1
            except kr.KernelNotFoundError:
                counts["none", backend, "no kernel or decomposition takes it"] += 1
    return [RouteFacts(*key, count) for key, count in counts.most_common()]


def usual_route(name: str, requests: list[Request], backend: str) -> str:
    """In a word, for calls like a model's. Two are joined by / where it depends on the call."""
    if not requests:
        return "native" if name in kr.list_kernels(backend) else "unknown"
    return "/".join(dict.fromkeys(facts.route for facts in routes_of(_usual(requests), backend)))


def _usual(requests: list[Request]) -> list[Request]:
    """Those with no empty array and no float but float32, if there are any."""

    def is_usual(request: Request) -> bool:
        specs = [*each_input(request.inputs), *request.outputs]
        floats = {spec.dtype for spec in specs if spec.dtype.kind in "fc"}
        return floats == {kr.float32} and all(spec.size for spec in specs)

    return [request for request in requests if is_usual(request)] or requests


def _highest_rank(request: Request) -> int:
    return max(len(spec.shape) for spec in (*each_input(request.inputs), *request.outputs))


def _example(request: Request) -> str:
    arguments = [
        f"{name}=({', '.join(map(str, given))})" if type(given) is tuple else f"{name}={given}"
        for name, given in request.inputs.items()
    ]
    arguments += [
        f"{name}={_literal(value)}"
        for name, value in request.attrs.items()
        # Floats shape nothing, and those drawn at random may differ between NumPy's versions.
        if repr(value) != repr(request.op.attrs[name]) and not isinstance(value, float)
    ]
    return f"{request.op.name}({', '.join(arguments)}) -> {', '.join(map(str, request.outputs))}"


def _literal(value: Any) -> str:
    return repr(value) if isinstance(value, str) else str(value)
