"""A whole Jacobian, as a batch of its products with unit vectors."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from kernelry.autodiff.products import Results, pushed_through, recorded
from kernelry.autodiff.sources import Sources, chosen, replaced, require_function
from kernelry.autodiff.tape import Sparse
from kernelry.batching.batcher import mapped
from kernelry.batching.operands import Operand, moved
from kernelry.engine.data.dims import Dim
from kernelry.engine.data.spec import Spec
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak
from kernelry.engine.errors import DTypeError, KernelNotFoundError
from kernelry.graph.nested.functions import names_of
from kernelry.graph.trees import unflatten
from kernelry.ops.arguments import integers
from kernelry.ops.creation import numbered
from kernelry.ops.promotion import cast

_Product: TypeAlias = Callable[[Sparse], Sequence[Tensor]]
# Forward mode runs the function again for each array, so it must save this share of the vectors.
_FORWARD_COST = 2


def jacobian(f: Callable[..., Any], argnums: int | Sequence[int] = 0) -> Callable[..., Any]:
    """The derivative of each element of `f`'s result by each element of argument `argnums`.

    For arrays its shape is `(*result.shape, *argument.shape)`. In general it is nested like the
    result, and then like the argument. Several `argnums` give a tuple there.
    """
    require_function("jacobian", f)
    numbers = integers("jacobian", "argnums", argnums)

    @functools.wraps(f, updated=())
    def derivative(*args: Any, **kwargs: Any) -> Any:
        given = chosen("jacobian", numbers, args)
        sources = Sources("jacobian", given)
        results, blocks = _blocks(lambda *own: f(*replaced(args, given, own), **kwargs), sources)
        rows = []
        for y, row in zip(results.tensors, blocks, strict=True):
            pairs = zip(row, sources.weak, strict=True)
            nested = unflatten(sources.tree, [_by_float(x, y) if weak else x for x, weak in pairs])
            rows.append(nested if isinstance(argnums, Sequence) else nested[0])
        return unflatten(results.tree, rows)

    return derivative


def _blocks(f: Callable[..., Any], sources: Sources) -> tuple[Results, list[list[Tensor]]]:
    """For each result and each source, a block in the source's dtype."""
    results, pull = recorded("jacobian", f, sources)
    xs, ys = sources.storages, results.storages
    for name, y in zip(names_of(results.tree, "result"), ys, strict=True):
        if y.spec.dtype.kind != "f":
            raise DTypeError(
                f"jacobian: {name} is {y.spec}, which has no gradient. Return only real "
                "floating-point values."
            )

    def by_rows() -> list[list[Tensor]]:
        found = [_with_units(pull, i, y.spec) for i, y in enumerate(ys)]
        return [[_block(found[i][j], y, x) for j, x in enumerate(xs)] for i, y in enumerate(ys)]

    def by_columns() -> list[list[Tensor]]:
        def push(dxs: Sparse) -> list[Tensor]:
            return pushed_through("jacobian", f, sources, dxs)[1]

        found = [_with_units(push, j, x.spec) for j, x in enumerate(xs)]
        return [
            [_block(moved(found[j][i], 0, y.spec.ndim), y, x) for j, x in enumerate(xs)]
            for i, y in enumerate(ys)
        ]

    # A while_loop has only forward mode, and some custom rules have only reverse mode.
    columns, rows = (sum(Dim.hint(x.spec.size) for x in side) for side in (xs, ys))
    first, second = (by_columns, by_rows)[:: 1 if _FORWARD_COST * columns < rows else -1]
    with suppress(KernelNotFoundError):
        return results, first()
    return results, second()


def _with_units(product: _Product, place: int, spec: Spec) -> list[Tensor]:
    """The batch of what `product` gives for each unit vector of the value at `place`."""
    size = spec.size
    units = cast(numbered((size, 1)) == numbered((size,)), spec.dtype).reshape((size, *spec.shape))
    found = mapped(lambda unit: product({place: unit}), [Operand(units, True)], size)
    return [y.whole(size) for y in found]


def _block(elements: Tensor, y: Storage, x: Storage) -> Tensor:
    return cast(elements.reshape((*y.spec.shape, *x.spec.shape)), x.spec.dtype)


def _by_float(block: Tensor, y: Tensor) -> Tensor:
    """A derivative by a Python float is one too, or else an array in the dtype of the result."""
    return cast(block, y.dtype) if block.ndim else Weak(block)
