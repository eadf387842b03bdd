"""Loops and branches that stay so under `jit`, over nested lists, tuples, dicts and dataclasses."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import zip_longest
from typing import Any

import kernelry.graph.nested.ops  # noqa: F401 - declares the kernels
from kernelry.engine.data.conversion import PYTHON_NUMBERS, as_tensor
from kernelry.engine.data.dims import Length, integer
from kernelry.engine.data.dtypes import DType, bool_, complex128, float64
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weak import Weak, plain_cast
from kernelry.engine.errors import ArgumentError, DTypeError, ShapeError
from kernelry.graph.nested.bodies import branched, repeated, scanned
from kernelry.graph.recording import leaving_outer_tensors_alone
from kernelry.graph.trees import Leaves, Tree, is_array, unflatten
from kernelry.ops.manipulation import reshape

_KINDS = "buifc"
_EXACT = {"f": float64, "c": complex128}


def _is_number(item: Any) -> bool:
    return type(item) in PYTHON_NUMBERS or type(item) is Weak


_LEAVES = Leaves(lambda item: is_array(item) or _is_number(item))


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Runs `carry, y = f(carry, x)` for each row `x` of `xs`, or `length` times with None.

    Gives the last carry, and the `y`s stacked. `f` is traced once, whatever the length.
    """
    _require_functions("scan", f=f)
    leaves, rows_tree = _LEAVES.flatten(xs)
    rows, carry = [_tensor("scan", x) for x in leaves], _Carry("scan", init)
    count, ys_tree = _length_of(rows, rows_tree, length), Tree(None)

    def step(*given: Tensor) -> list[Tensor]:
        nonlocal ys_tree
        result = f(carry.holding(given), unflatten(rows_tree, given[len(carry.tensors) :]))
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise DTypeError(
                f"scan: f returned a {type(result).__name__} that is not a pair. "
                "Return (carry, y), with None for y if there is none."
            )
        ys, ys_tree = _LEAVES.flatten(result[1])
        return [*carry.next(result[0]), *(_tensor("scan", y) for y in ys)]

    results = _settled("scan", lambda: scanned(step, carry.converted(), rows, count, bool(reverse)))
    return carry.holding(results), unflatten(ys_tree, results[len(carry.tensors) :])


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], init: Any) -> Any:
    """Runs `carry = body(carry)` for as long as `condition(carry)`, and gives the last carry.

    It has forward derivatives only. For `grad`, use `scan`.
    """
    _require_functions("while_loop", condition=condition, body=body)
    carry = _Carry("while_loop", init)

    def holds(*given: Tensor) -> Tensor:
        return _truth("while_loop: condition gives", condition(carry.holding(given)))

    def step(*given: Tensor) -> list[Tensor]:
        return carry.next(body(carry.holding(given)))

    return carry.holding(_settled("while_loop", lambda: repeated(holds, step, carry.converted())))


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Both are traced, and only one runs."""
    _require_functions("cond", if_true=if_true, if_false=if_false)
    truth, first = _truth("cond: predicate is", predicate), list[_Carry]()
    leaves, tree = Leaves(is_array).flatten(operands)
    given = [as_tensor("cond", x) for x in leaves]

    def branch(f: Callable[..., Any]) -> Any:
        return f(*unflatten(tree, [x.copy() for x in given]))

    def true() -> list[Tensor]:
        dtypes = first[0].dtypes if first else []
        tried = first[0].tried if first else None
        first[:] = [_Carry("cond", branch(if_true), dtypes)]
        first[0].tried = tried or first[0].tried
        return first[0].tensors

    results = _settled(
        "cond", lambda: branched(truth, true, lambda: first[0].next(branch(if_false)))
    )
    return first[0].holding(results)


class _Retyped(Exception):
    """A Python number has taken the dtype of what replaces it, so the trace starts again."""


def _settled(op: str, call: Callable[[], list[Tensor]]) -> list[Tensor]:
    while True:
        with suppress(_Retyped), leaving_outer_tensors_alone(op):
            return call()


class _Carry:
    """Values that others must match: a loop's first carry, or the result of a first branch."""

    def __init__(self, op: str, init: Any, dtypes: Sequence[DType] = ()) -> None:
        self._op, (leaves, self._tree) = op, _LEAVES.flatten(init)
        # Copies, so that the tensors that a branch has assigned to are gone when it returns.
        self._leaves = [x.copy() if isinstance(x, Tensor) else x for x in leaves]
        self.dtypes = [*dtypes]
        self.tried = [{x.dtype} for x in self.converted()]
        # A loop's first trace only finds the dtypes that the Python numbers in its carry take.
        self._is_trial = op != "cond" and any(map(_is_number, self._leaves))

    def converted(self) -> list[Tensor]:
        """Called outside the body's trace, to which a conversion would otherwise belong."""
        pairs = zip_longest(self._leaves, self.dtypes)
        self.tensors = [_tensor(self._op, leaf, dtype) for leaf, dtype in pairs]
        self.dtypes = [x.dtype for x in self.tensors]
        return self.tensors

    def holding(self, tensors: Sequence[Tensor]) -> Any:
        if self._is_trial:
            pairs = zip(self._leaves, tensors, strict=False)
            tensors = [_as_number(x) if _is_number(leaf) else x for leaf, x in pairs]
        return unflatten(self._tree, tensors)

    def next(self, given: Any) -> list[Tensor]:
        leaves, tree = _LEAVES.flatten(given)
        if len(leaves) == len(self._leaves) and _is_alike(tree, self._tree):
            by_name = dict(zip(names_of(tree), leaves, strict=True))
            if self._is_trial:
                self._is_trial, found = False, (by_name[x] for x in names_of(self._tree))
                self.dtypes = [_tensor(self._op, y).dtype for y in found]
                raise _Retyped
            return [
                self._matched(i, name, by_name[name]) for i, name in enumerate(names_of(self._tree))
            ]
        old = unflatten(self._tree, [_Shown(x) for x in self.tensors])
        new = unflatten(tree, [_Shown(_tensor(self._op, x)) for x in leaves])
        raise ArgumentError(
            f"{self._difference('', old, new)} Keep the same structure. Strings, and the Python "
            "numbers in a dataclass, are part of it: use kr.asarray for a number that changes."
        )

    def _matched(self, i: int, name: str, leaf: Any) -> Tensor:
        x = self.tensors[i]
        y = _tensor(self._op, leaf, x.dtype)
        if y.shape != x.shape:
            fix = "Give it its full shape from the start, and fill it with kr.dynamic_update."
            fix = "Give both one shape." if self._op == "cond" else fix
            raise ShapeError(f"{self._difference(name, _Shown(x), _Shown(y))} {fix}")
        if y.dtype != x.dtype:
            if _is_number(self._leaves[i]) and y.dtype not in self.tried[i]:
                self.tried[i].add(y.dtype)
                self.dtypes[i] = y.dtype
                raise _Retyped
            difference = self._difference(name, _Shown(x), _Shown(y))
            raise DTypeError(f"{difference} Convert one of them with kr.astype.")
        return y

    def _difference(self, name: str, old: Any, new: Any) -> str:
        if self._op == "cond":
            return f"cond: result{name} is {old!r} from if_true, but {new!r} from if_false."
        return f"{self._op}: carry{name} starts as {old!r}, but one step makes it {new!r}."


class _Shown(str):
    def __new__(cls, x: Tensor) -> "_Shown":
        return super().__new__(cls, x._storage.spec)

    __repr__ = str.__str__


def names_of(tree: Tree, name: str = "") -> Iterator[str]:
    """How to reach each leaf, as in `['w'][0]`."""
    if tree.kind is None:
        yield name
    for key, child in _children(tree).items():
        is_field = hasattr(tree.kind, "__dataclass_fields__")
        yield from names_of(child, f"{name}.{key}" if is_field else f"{name}[{key!r}]")


def _children(tree: Tree) -> dict[Any, Tree]:
    children = tree.children or ()
    return dict(zip(tree.static or range(len(children)), children, strict=True)) if children else {}


def _is_alike(a: Tree, b: Tree) -> bool:
    """A dict's keys may come in any order."""
    if a.children is None or b.children is None:
        return a.kind is b.kind and (a.static is b.static or a == b)
    first, second = _children(a), _children(b)
    is_same = a.kind is b.kind and first.keys() == second.keys()
    return is_same and all(_is_alike(child, second[key]) for key, child in first.items())


def _tensor(op: str, leaf: Any, dtype: DType | None = None) -> Tensor:
    """A Python number takes `dtype`, if that is of its own kind or a higher one."""
    x = as_tensor(op, leaf)
    if (
        dtype is None
        or not _is_number(leaf)
        or x.dtype.kind not in _KINDS[: _KINDS.index(dtype.kind.replace("u", "i")) + 1]
    ):
        return Tensor(x._storage, x.device)
    return leaf.converted(dtype) if type(leaf) is Weak else as_tensor(op, leaf, dtype)


def _as_number(x: Tensor) -> Weak:
    return Weak(plain_cast(x, _EXACT.get(x.dtype.kind, x.dtype)))


def _truth(subject: str, given: Any) -> Tensor:
    if not (is_array(given) or _is_number(given)):
        raise DTypeError(f"{subject} a {type(given).__name__}. Use one boolean.")
    if (x := _tensor(subject, given)).size != 1:
        raise ShapeError(f"{subject} {x._storage.spec}. Use one boolean, as from kr.any or kr.all.")
    x = reshape(x, ()) if x.ndim else x
    return x if x.dtype == bool_ else x != 0


def _length_of(rows: Sequence[Tensor], tree: Tree, length: Any) -> Length:
    lengths = {f"xs{name}": x.shape[:1] for name, x in zip(names_of(tree), rows, strict=True)}
    if length is not None:
        if not hasattr(length, "__index__") or integer(length) < 0:
            raise ArgumentError(f"scan: length is {length!r}. Use an int of 0 or more.")
        lengths["length"] = (integer(length),)
    if not lengths:
        raise ArgumentError(
            "scan: xs holds no array, and there is no length. Pass one of them, as in kr.arange(n)."
        )
    first, *others = lengths.values()
    if not first or any(other != first for other in others):
        found = ", ".join(f"{name}: {n[0] if n else 'no axis'}" for name, n in lengths.items())
        raise ShapeError(
            f"scan: the lengths are {found}. Give each the same first axis. A list holds several "
            "xs, so join one of rows with kr.asarray."
        )
    return first[0]  # type: ignore[no-any-return]


def _require_functions(op: str, **functions: Any) -> None:
    for name, f in functions.items():
        if not callable(f):
            raise DTypeError(f"{op}: {name} is a {type(f).__name__}. Pass a function.")
