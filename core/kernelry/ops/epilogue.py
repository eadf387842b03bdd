"""The bias and activation that follow the product in a fused kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import cycle, product
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kernelry.engine.data import dtypes
from kernelry.engine.data.spec import Attrs, Inputs, Shape, Spec, map_inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import ArgumentError, ShapeError
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, Samples, register_op
from kernelry.ops import activations
from kernelry.ops.arguments import (
    one_of,
    real_number,
    require_broadcasts_to,
    require_float,
    with_rank,
)
from kernelry.ops.manipulation import broadcast_to, operand_as
from kernelry.ops.promotion import shared_dtype
from kernelry.ops.reduction import sum_to
from kernelry.ops.sample_data import Rng, values

#: Each value of a fused kernel's `activation`, and the kernel that computes it alone.
ACTIVATIONS = {
    "linear": None,
    "relu": "Relu",
    "relu6": "Relu6",
    "elu": "Elu",
    "prelu": "Prelu",
    "leakyrelu": "LeakyRelu",
    "sigmoid": "Sigmoid",
}
# Each product, and its fused kernel.
FUSED_KERNELS: dict[str, str] = {}
PARAMETERS = ("bias", "prelu_weights")
DEFAULT_ATTRS: Attrs = {"activation": "linear", "leakyrelu_alpha": 0.2}
# The gradient of one operand of a product, from dy, both operands and the attributes.
OperandGradient: TypeAlias = Callable[[Tensor, Tensor, Tensor, Attrs], Tensor]


class Epilogue(NamedTuple):
    bias: Tensor | None = None
    activation: str = "linear"
    prelu_weights: Tensor | None = None
    leakyrelu_alpha: float = 0.2

    @staticmethod
    def checked(op: str, inputs: Inputs, activation: Any, leakyrelu_alpha: Any) -> "Epilogue":
        one_of(op, "activation", activation, ACTIVATIONS)
        weights = inputs.get("prelu_weights") if activation == "prelu" else None
        if activation == "prelu" and weights is None:
            raise ArgumentError(f"{op}: activation 'prelu' needs slopes. Pass prelu_weights.")
        alpha = real_number(op, "leakyrelu_alpha", leakyrelu_alpha)
        return Epilogue(inputs.get("bias"), activation, weights, alpha)

    @property
    def inputs(self) -> dict[str, Tensor]:
        return {name: x for name in PARAMETERS if (x := getattr(self, name)) is not None}

    @property
    def attrs(self) -> Attrs:
        return {"activation": self.activation, "leakyrelu_alpha": self.leakyrelu_alpha}

    def apply(self, y: Tensor) -> Tensor:
        """Do it with separate kernels."""
        if self.bias is not None:
            y = y + self.bias
        if self.activation == "prelu":
            return activations.prelu(y, self.prelu_weights)
        if self.activation == "leakyrelu":
            return activations.leaky_relu(y, self.leakyrelu_alpha)
        kernel = ACTIVATIONS[self.activation]
        return y if kernel is None else dispatch(kernel, {"x": y}, {})

    def split(self, op: str, shape: Shape, axis: int | None) -> tuple["Epilogue", "Epilogue"]:
        """The part that the fused kernel can do and the rest, for a result of `shape`.

        The kernel takes parameters that vary only along the channel axis `axis`, along which
        1-D parameters lie.
        """
        plain = axis is not None and (self.bias is None or self.bias.shape == (shape[axis],))
        if plain and self.prelu_weights is None:
            return self, _NOTHING
        aligned, vectors = {}, {}
        for name, x in self.inputs.items():
            own = x.shape
            if x.ndim == 1 and axis is not None:
                own += (1,) * (len(shape) - 1 - axis)
                if x.size not in (1, shape[axis]):
                    raise ShapeError(
                        f"{op}: {name} {x.shape} does not fit the result {shape}, which has "
                        f"{shape[axis]} channels. Use shape ({shape[axis]},)."
                    )
            require_broadcasts_to(op, name, own, "the result", shape)
            aligned[name] = (x, own)
            if axis is not None and with_rank(own, len(shape))[axis] == x.size:
                flat = operand_as(x, (x.size,))
                vectors[name] = flat if x.size == shape[axis] else broadcast_to(flat, shape[axis])
        if len(vectors) == len(aligned):
            return self._with(vectors), _NOTHING
        inside = {"bias": vectors["bias"]} if "bias" in vectors else {}
        rest = {name: operand_as(*pair) for name, pair in aligned.items() if name not in inside}
        return Epilogue(**inside), self._with(rest)  # type: ignore[arg-type]

    def _with(self, parameters: dict[str, Tensor]) -> "Epilogue":
        bias, weights = map(parameters.get, PARAMETERS)
        return Epilogue(bias, self.activation, weights, self.leakyrelu_alpha)


_NOTHING = Epilogue()


def declare_product(
    name: str,
    fused_name: str,
    inputs: tuple[str, str],
    attrs: Attrs,
    *,
    infer: Callable[[str, Inputs, Attrs], Spec],
    gradients: tuple[OperandGradient, OperandGradient],
    samples: Samples,
    doc: str,
    decompositions: Sequence[Decomposition] = (),
) -> None:
    """Declare a product and its fused form, each of which can stand in for the other."""

    def by_fusing(given: Inputs, chosen: Attrs) -> Any:
        return dispatch(fused_name, given, {**chosen, **DEFAULT_ATTRS})

    def by_unfusing(given: Inputs, chosen: Attrs) -> Tensor:
        z = dispatch(name, {k: given[k] for k in inputs}, {k: chosen[k] for k in attrs})
        return Epilogue.checked(name, given, *map(chosen.get, DEFAULT_ATTRS)).apply(z)

    def grad(dy: Tensor, given: Inputs, outputs: Any, chosen: Attrs) -> Inputs:
        a, b = (given[key] for key in inputs)
        if 0 in (dy.size, a.size, b.size):
            return {}
        own = {key: chosen[key] for key in attrs}
        return {k: partial(rule, dy, a, b, own) for k, rule in zip(inputs, gradients, strict=True)}

    def fused_grad(dy: Tensor, given: Inputs, outputs: Any, chosen: Attrs) -> Inputs:
        dz, shares = _epilogue_gradients(fused_name, dy, given, outputs[0], chosen)
        return {**grad(dz, given, outputs, chosen), **shares}

    def infer_fused(given: Inputs, chosen: Attrs) -> Spec:
        result = infer(fused_name, given, chosen)
        _check_epilogue(fused_name, given, chosen, result)
        return result

    def fused_samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        cases = list(samples(rng))
        # Many kernels take only linear and relu, and must still meet every shape.
        pairs = [*zip(cases, cycle(ACTIVATIONS)), *zip(cases, cycle(("linear", "relu")))]
        # A device's own max and min may drop NaN.
        special = [case for case in cases if not np.isfinite(case[0][inputs[0]]).all()]
        pairs += product(special, ("relu", "relu6"))
        for i, ((given, chosen), activation) in enumerate(pairs):
            specs = map_inputs(lambda array: Spec(array.shape, array.dtype), given)
            shape, dtype = infer(name, specs, {**attrs, **chosen})
            activation = activation if dtype.kind == "f" else "linear"
            present = {"bias": i % 3 != 2, "prelu_weights": activation == "prelu"}
            extra = {key: values(rng, shape[-1:], dtype) for key in PARAMETERS if present[key]}
            alpha = float(np.round(rng.uniform(-1, 2), 2))
            yield {**given, **extra}, {**chosen, "activation": activation, "leakyrelu_alpha": alpha}
        # Above 1, leaky relu is not max(z, alpha * z).
        given, chosen = cases[0]
        yield given, {**chosen, "activation": "leakyrelu", "leakyrelu_alpha": 1.5}

    FUSED_KERNELS[name] = fused_name
    register_op(
        name,
        inputs,
        attrs,
        infer=lambda given, chosen: infer(name, given, chosen),
        grad=grad,
        decompositions=[Decomposition(by_fusing, needs=(fused_name,)), *decompositions],
        samples=samples,
        doc=doc,
        kind="product",
        weights=inputs[1:],
    )
    register_op(
        fused_name,
        (*inputs, "bias?", "prelu_weights?"),
        {**attrs, **DEFAULT_ATTRS},
        infer=infer_fused,
        grad=fused_grad,
        decompositions=[Decomposition(by_unfusing, needs=(name,))],
        samples=fused_samples,
        doc=f"activation({name} + bias); bias and prelu_weights have shape [channels].",
        kind="product",
        weights=inputs[1:],
    )


def _epilogue_gradients(
    op: str, dy: Tensor, inputs: Inputs, y: Tensor, attrs: Attrs
) -> tuple[Tensor, Inputs]:
    """The gradient of the value before the activation, and those of the parameters."""
    activation, shares = attrs["activation"], {}
    if activation == "linear":
        dz = dy
    elif activation in activations.GRADIENTS_FROM_OUTPUT:
        dz = activations.GRADIENTS_FROM_OUTPUT[activation](dy, y)
    elif activation == "leakyrelu" and attrs["leakyrelu_alpha"] >= 0:
        dz = activations.sloped_gradient(dy, y, attrs["leakyrelu_alpha"])
    else:
        # Under a slope that may be negative the output hides the input's sign, so recompute it.
        operands = {name: x for name, x in inputs.items() if name != "prelu_weights"}
        z = dispatch(op, operands, {**attrs, **DEFAULT_ATTRS})
        slopes = inputs.get("prelu_weights", attrs["leakyrelu_alpha"])
        dz = activations.sloped_gradient(dy, z, slopes)
        shares["prelu_weights"] = partial(activations.slopes_gradient, dy, z, slopes)
    return dz, {**shares, "bias": partial(sum_to, dz, y.shape[-1:])}


def _check_epilogue(op: str, inputs: Inputs, attrs: Attrs, result: Spec) -> None:
    activation = Epilogue.checked(op, inputs, *map(attrs.get, DEFAULT_ATTRS)).activation
    require_float(op, "leakyrelu_alpha", attrs["leakyrelu_alpha"])
    if "prelu_weights" in inputs and activation != "prelu":
        raise ArgumentError(
            f"{op}: the kernel takes prelu_weights only with activation 'prelu', "
            f"not {activation!r}."
        )
    if activation != "linear":
        allowed = dtypes.REAL if activation in ("relu", "relu6") else dtypes.FLOATING
        shared_dtype(f"{op} with activation {activation!r}", inputs, allowed)
    for name in PARAMETERS:
        if name in inputs and inputs[name].shape != result.shape[-1:]:
            raise ShapeError(
                f"{op}: {name} {inputs[name].shape} does not fit the result {result.shape}. "
                f"The kernel takes shape {result.shape[-1:]}."
            )
