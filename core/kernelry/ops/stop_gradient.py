"""The identity through which no gradient flows."""

from kernelry.engine.data.spec import Attrs, Inputs
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import Decomposition, register_op
from kernelry.ops.manipulation import movement_samples, reshape

# A kernel, and not a note to the tape, so that a traced graph remembers it.
STOP_GRADIENT = "StopGradient"


def held_constant(x: Tensor) -> Tensor:
    return dispatch(STOP_GRADIENT, {"x": x}, {})


def _by_reshaping(inputs: Inputs, attrs: Attrs) -> Tensor:
    return reshape(inputs["x"], inputs["x"].shape)


register_op(
    STOP_GRADIENT,
    ("x",),
    infer=lambda inputs, attrs: inputs["x"],
    decompositions=[Decomposition(_by_reshaping, needs=("Reshape",))],
    samples=movement_samples(((3, 19), {}), ((), {}), ((0, 2), {})),
    doc="x, which differentiation treats as a constant.",
)
