"""A new op, snake(x) = x + sin(alpha x)^2 / alpha, with a gradient and a kernel on cpu."""

from collections.abc import Iterator
from typing import Any

import numpy as np

import kernelry as kr
from kernelry.testing import check_backend


def infer(inputs: Any, attrs: Any) -> Any:
    x = inputs["x"]
    if x.dtype.kind != "f":
        raise kr.DTypeError(f"Snake: x is {x.dtype}. Convert it to a floating-point dtype.")
    return x.shape, x.dtype


def gradient(dy: kr.Tensor, inputs: Any, outputs: Any, attrs: Any) -> dict[str, kr.Tensor]:
    """Written in ops, so it runs on every backend and can be differentiated again."""
    return {"x": dy * (1 + kr.sin(2 * attrs["alpha"] * inputs["x"]))}


def by_parts(inputs: Any, attrs: Any) -> Any:
    """For the backends that have no kernel, and what `check_backend` compares with."""
    x, alpha = inputs["x"], attrs["alpha"]
    return x + kr.square(kr.sin(alpha * x)) / alpha


def samples(rng: np.random.Generator) -> Iterator[Any]:
    for shape, alpha in (((3, 17), 1.0), ((), 0.5), ((0, 2), 2.0)):
        yield {"x": rng.standard_normal(shape, np.float32)}, {"alpha": alpha}
    yield {"x": np.float32([np.nan, np.inf, -0.0])}, {}


kr.register_op(
    "Snake",
    inputs=("x",),
    attrs={"alpha": 1.0},
    infer=infer,
    grad=gradient,
    decompositions=[kr.Decomposition(by_parts, needs=("Sin",))],
    samples=samples,
    doc="x + sin(alpha x)^2 / alpha.",
)


@kr.register_kernel("Snake", backend="cpu", dtypes=["float32"])
def snake_on_cpu(call: kr.Call) -> Any:
    x, alpha = call.inputs["x"].data, call.attrs["alpha"]
    return x + (1 - np.cos(2 * alpha * x)) / (2 * alpha)


def snake(x: Any, alpha: float = 1.0) -> Any:
    return kr.run_kernel("Snake", {"x": x}, {"alpha": alpha})


if __name__ == "__main__":
    x, step = np.linspace(-2, 2, 5), 1e-6
    slope = kr.jit(kr.grad(lambda x: kr.sum(snake(x, 2.0))))(x)
    np.testing.assert_allclose(
        slope, (snake(x + step, 2.0) - snake(x - step, 2.0)) / (2 * step), rtol=1e-6
    )
    report = check_backend("cpu", ["Snake"])
    print(slope, report, sep="\n\n")
    assert report
