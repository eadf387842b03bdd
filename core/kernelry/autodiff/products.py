"""Products of a function's Jacobian with a vector, from either side."""

from collections.abc import Callable, Sequence
from typing import Any

from kernelry.autodiff.alignment import aligned, outline
from kernelry.autodiff.sources import Sources, require_function
from kernelry.autodiff.tangents import Tangents
from kernelry.autodiff.tape import Sparse, Tape, dense, storages_of
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, exact_of, weakened
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.engine.execution.scope import intercept
from kernelry.graph.nested.functions import names_of
from kernelry.graph.trees import Tree, flatten, is_array, unflatten
from kernelry.ops.promotion import cast


def vjp(f: Callable[..., Any], *primals: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """`f(*primals)`, and a function from a gradient of that to a tuple of the primals' gradients.

    The function may be called any number of times, and keeps what it needs until it is dropped.
    """
    require_function("vjp", f)
    sources = Sources("vjp", dict(enumerate(primals)), kinds="fc")
    results, pull = recorded("vjp", f, sources)

    def pull_back(cotangent: Any) -> tuple[Any, ...]:
        dys = _vectors("vjp", "cotangent", cotangent, "result", results.tree, results.storages)
        return sources.holding(pull(dys))  # type: ignore[no-any-return]

    return results.value(), pull_back


def jvp(f: Callable[..., Any], primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative in the direction of `tangents`, which are nested alike."""
    require_function("jvp", f)
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise DTypeError(
            f"jvp: primals is a {type(primals).__name__} and tangents a {type(tangents).__name__}. "
            "Pass a tuple of each, as in kr.jvp(f, (x,), (dx,))."
        )
    sources = Sources("jvp", dict(enumerate(primals)), kinds="fc")
    dxs = _vectors("jvp", "tangents", tangents, "primals", sources.tree, sources.storages)
    results, dys = pushed_through("jvp", f, sources, dxs)
    return results.value(), unflatten(results.tree, weakened(dys, results.weak))


class Results:
    """What a function has returned, taken apart."""

    def __init__(self, op: str, value: Any) -> None:
        leaves, self.tree = flatten(value, _is_numeric)
        self.tensors = [Weak.of(y) if type(y) is float else as_tensor(op, y).copy() for y in leaves]
        self.weak = [type(y) is Weak for y in self.tensors]
        self.storages = storages_of(map(exact_of, self.tensors))

    def value(self) -> Any:
        return unflatten(self.tree, [y.copy() for y in self.tensors])


def recorded(
    op: str, f: Callable[..., Any], sources: Sources
) -> tuple[Results, Callable[[Sparse], list[Tensor]]]:
    """The results, and a function from their gradients to those of the sources."""
    tape = Tape(sources.storages)
    with intercept(tape):
        results = Results(op, f(*sources.holding()))

    def pull(dys: Sparse) -> list[Tensor]:
        seeds = [(results.storages[i], dy) for i, dy in dys.items()]
        return dense(tape.walk_back(seeds, sources.storages, keep=True), sources.storages)

    return results, pull


def pushed_through(
    op: str, f: Callable[..., Any], sources: Sources, dxs: Sparse
) -> tuple[Results, list[Tensor]]:
    """The results, and their tangents."""
    tape = Tangents()
    tape.watch(sources.storages, dxs)
    with intercept(tape):
        results = Results(op, f(*sources.holding()))
    return results, dense(tape.of(results.storages), results.storages)


def _is_numeric(item: Any) -> bool:
    return is_array(item) or type(item) in PYTHON_NUMBERS


def _vectors(
    op: str, noun: str, given: Any, other: str, tree: Tree, like: Sequence[Storage]
) -> Sparse:
    """The leaves of `given`, checked against the values that they belong to. None is zero."""

    def misfit(part: Tree, found: Any) -> ArgumentError:
        return ArgumentError(
            f"{op}: there is {outline(part)} in the {other}, but not at its place in the {noun}, "
            f"where a {type(found).__name__} stands. Nest both alike."
        )

    vectors, leaves = {}, aligned(tree, given, misfit)
    for i, (name, leaf, x) in enumerate(zip(names_of(tree), leaves, like, strict=True)):
        shape, dtype = x.spec
        if leaf is None or dtype.kind not in "fc":
            continue
        if not _is_numeric(leaf):
            raise DTypeError(
                f"{op}: {noun}{name} is a {type(leaf).__name__}, but {other}{name} is {x.spec}. "
                "Pass an array like that."
            )
        v = as_tensor(op, leaf, None if is_array(leaf) else dtype)
        if v.shape != shape or (v.dtype.kind, dtype.kind) == ("c", "f"):
            raise (ShapeError if v.shape != shape else DTypeError)(
                f"{op}: {noun}{name} is {v._storage.spec}, but {other}{name} is {x.spec}. "
                "Pass an array like that."
            )
        vectors[i] = cast(v, dtype)
    return vectors
