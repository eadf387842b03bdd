"""Running sums and products, and differences between neighbours."""

from collections.abc import Iterator
from typing import Any

from kernelry.engine.data import dtypes
from kernelry.engine.data.conversion import as_tensor
from kernelry.engine.data.dtypes import DType
from kernelry.engine.data.spec import Attrs, Inputs, Spec
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.errors import (
    ArgumentError,
)
from kernelry.engine.execution.dispatch import dispatch
from kernelry.engine.registry.ops import register_op
from kernelry.ops.arguments import (
    integers,
    normalize_axis,
    require_canonical,
)
from kernelry.ops.arrangement import flip
from kernelry.ops.manipulation import (
    along,
    broadcast_to,
    concat,
    pad_along,
    reshape,
)
from kernelry.ops.promotion import fresh, promote, shared_dtype
from kernelry.ops.reduction import accumulable
from kernelry.ops.sample_data import Rng, extremes, values


def cumulative_sum(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running sum along `axis`, after a first 0 if `include_initial`."""
    return _running("Cumsum", x, axis, dtype, 0 if include_initial else None)


def cumulative_prod(
    x: Any, /, *, axis: int | None = None, dtype: Any = None, include_initial: bool = False
) -> Tensor:
    """The running product along `axis`, after a first 1 if `include_initial`."""
    return _running("Cumprod", x, axis, dtype, 1 if include_initial else None)


def _running(kernel: str, x: Any, axis: int | None, dtype: Any, initial: int | None) -> Tensor:
    x = accumulable(kernel, x, dtype)
    if axis is None:
        if x.ndim > 1:
            raise ArgumentError(f"{kernel}: x {x.shape} has several axes. Choose one with axis=.")
        x, axis = reshape(x, x.size), 0
    axis = normalize_axis(kernel, axis, x.ndim)
    y = dispatch(kernel, {"x": x}, {"axis": axis})
    return y if initial is None else pad_along(y, axis, 1, 0, initial)


def diff(
    x: Any, /, *, axis: int = -1, n: int = 1, prepend: Any = None, append: Any = None
) -> Tensor:
    """Each entry along `axis` less the one before it, `n` times over."""
    y = fresh(as_tensor("diff", x))
    axis = normalize_axis("diff", axis, y.ndim)
    if integers("diff", "n", [n])[0] < 0:
        raise ArgumentError(f"diff: n is {n}. Use 0 or more.")
    if prepend is not None or append is not None:
        edge = (*y.shape[:axis], 1, *y.shape[axis + 1 :])
        parts = promote("diff", *(part for part in (prepend, x, append) if part is not None))
        y = concat([part if part.ndim else broadcast_to(part, edge) for part in parts], axis=axis)
    for _ in range(min(n, y.shape[axis])):
        later, earlier = along(y, axis, slice(1, None)), along(y, axis, slice(-1))
        y = later != earlier if y.dtype.kind == "b" else later - earlier
    return y


def declare_along_axis(
    name: str, allowed: tuple[DType, ...], doc: str, result: DType | None = None, **traits: Any
) -> None:
    """Declare a kernel that works along one axis of `x` and keeps its shape."""

    def infer(inputs: Inputs, attrs: Attrs) -> Spec:
        x, dtype = inputs["x"], shared_dtype(name, inputs, allowed)
        require_canonical(name, "axis", attrs["axis"], normalize_axis(name, attrs["axis"], x.ndim))
        return Spec(x.shape, dtype if result is None else result)

    def samples(rng: Rng) -> Iterator[tuple[Inputs, Attrs]]:
        for shape, axis in (((5,), 0), ((2, 3, 4), 1), ((3, 1), 1), ((0, 3), 0), ((0, 3), 1)):
            for dtype in (dtypes.float32, dtypes.int32):
                yield {"x": values(rng, shape, dtype)}, {"axis": axis}
        yield {"x": extremes(rng, (19, 2))}, {"axis": 1}

    register_op(name, ("x",), {"axis": 0}, infer=infer, samples=samples, doc=doc, **traits)


def _cumsum_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    return {"x": flip(cumulative_sum(flip(dy, **attrs), **attrs), **attrs)}


def _cumprod_grad(dy: Tensor, inputs: Inputs, outputs: Any, attrs: Attrs) -> Inputs:
    """Solves `total[i] = dy[i] + x[i + 1] * total[i + 1]` by doubling: an x may be zero."""
    axis = attrs["axis"]

    def ahead(y: Tensor, steps: int) -> Tensor:
        return along(pad_along(y, axis, 0, steps), axis, slice(steps, None))

    total, factor, reach = dy, ahead(inputs["x"], 1), 1
    while reach < dy.shape[axis]:
        total, factor = total + factor * ahead(total, reach), factor * ahead(factor, reach)
        reach *= 2
    return {"x": total * along(pad_along(outputs[0], axis, 1, 0, 1), axis, slice(-1))}


declare_along_axis("Cumsum", dtypes.NUMERIC, "The running sum along axis.", grad=_cumsum_grad)
declare_along_axis("Cumprod", dtypes.NUMERIC, "The running product along axis.", grad=_cumprod_grad)
