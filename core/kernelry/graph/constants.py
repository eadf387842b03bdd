"""Constants that are computed from other constants: lazily, and once for all graphs.

A folded weight is a recipe. The same recipe gives the same storage, so a plan for a new input
shape finds the packed and uploaded copies that an earlier plan made, and does no arithmetic.
"""

from collections import Counter
from collections.abc import Hashable
from contextvars import Context
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np
from typing_extensions import override

from kernelry.engine.data.dims import has_dims
from kernelry.engine.data.dtypes import Array, float32
from kernelry.engine.data.spec import Attrs, Inputs, Spec, each_input, map_inputs
from kernelry.engine.data.storage import Storage
from kernelry.engine.data.tensor import Tensor
from kernelry.engine.data.weights import Weight
from kernelry.engine.errors import KernelNotFoundError
from kernelry.engine.execution.dispatch import as_tuple, dispatch
from kernelry.engine.execution.routing import Request, main_route
from kernelry.engine.execution.scope import changed, revision
from kernelry.engine.registry.backends import device_of
from kernelry.engine.registry.ops import Op, op_named

_BACKEND = "reference"
# Up to this many elements, a constant is known by its contents and a result is kept.
SMALL = 4096
# The elements that are converted at a time, to see whether they stay the same.
_SCANNED = 1 << 18

_folded = WeakValueDictionary[Hashable, "Folded"]()
_interned = WeakValueDictionary[Hashable, Storage]()
_copies = WeakValueDictionary[Hashable, Storage]()
_exact_types = WeakKeyDictionary[Storage, str]()
_peaks = WeakKeyDictionary[Storage, float]()


class Folded(Storage):
    """Output `index` of a kernel call on constants."""

    __slots__ = ("attrs", "index", "inputs", "op", "readers")

    def __init__(self, spec: Spec, op: str, inputs: Inputs, attrs: Attrs, index: int) -> None:
        super().__init__(spec, None)
        self.op, self.inputs, self.attrs, self.index = op, inputs, attrs, index
        # The live recipes that start from this one. One that several share is kept once computed.
        self.readers: set[ref[Folded]] = set()
        for source in set(each_input(inputs)):
            if isinstance(source, Folded) and index == 0:
                source.readers.add(ref(self, source.readers.discard))

    @override
    def peek(self) -> Array:
        # Whoever peeks makes a copy of their own, so a large result would only double it.
        return self.fetch() if (host := self.host) is None else host

    @override
    def read(self) -> Array:
        if (host := self.host) is None:
            host = self.host = self.fetch()
            if self.spec.size > SMALL:
                self._release_sources(only_weights=True)
        return host

    @override
    def release(self) -> None:
        if self.spec.size > SMALL:
            self._release_sources()
            self.host = None

    def _release_sources(self, only_weights: bool = False) -> None:
        """A recipe that several share stays computed. Chains can be long."""
        pending, seen = [*each_input(self.inputs)], set()
        while pending:
            if (source := pending.pop()) in seen or source.spec.size <= SMALL:
                continue
            seen.add(source)
            if not isinstance(source, Folded):
                source.release()
            elif only_weights and source.host is not None:
                continue
            elif len(source.readers) <= 1 or source.op == "Reshape":
                source.host = None
                pending += each_input(source.inputs)

    @override
    def fetch(self) -> Array:
        # An empty context: no trace, profile or override of the caller's sees these calls.
        return Context().run(_evaluate, self)


def identity(storage: Storage) -> Hashable:
    """Equal for constants that are surely equal. Valid while `storage` is alive."""
    if isinstance(storage, Folded) or storage.spec.size > SMALL:
        return id(storage)
    return storage.spec, storage.read().tobytes()


def interned(array: Array) -> Storage:
    """The one storage with these contents."""
    spec, contents = key = Spec(array.shape, array.dtype), array.tobytes()
    storage = _interned.get(key)
    if storage is None:
        host = np.frombuffer(contents, spec.dtype).reshape(spec.shape)
        storage = _interned[key] = Storage(spec, host)
    return storage


def shared_copy(storage: Storage) -> Storage:
    """An earlier storage with the same large contents, if one is alive; else `storage`.

    Each trace copies the NumPy arrays that its function closes over.
    """
    array = storage.host
    if array is None or array.size <= SMALL or type(storage) is not Storage:
        return storage
    sample = array.reshape(-1)[:: array.size // 64].tobytes()
    earlier = _copies.setdefault((storage.spec, sample), storage)
    if earlier is storage or np.array_equal(earlier.read().view(np.uint8), array.view(np.uint8)):
        return earlier
    return storage


def call_key(op: str, operands: Inputs, attrs: Attrs) -> Hashable:
    """Equal for calls that give the same result, if `operands` identify the inputs."""
    # repr tells 0.0 from -0.0.
    return op, tuple(operands.items()), repr(attrs), tuple(attrs.values())


def peak(storage: Storage) -> float:
    """A bound on a real constant's magnitudes; NaN if it holds one. A weight is scanned once."""
    if storage not in _peaks:
        source, factor = storage, 1.0
        while isinstance(source, Folded) and source.spec.size > SMALL and source not in _peaks:
            if source.op in ("Transpose", "Reshape"):
                source = source.inputs["x"]
            elif source.op == "Multiply" and not isinstance(source.inputs["b"], Folded):
                source, factor = source.inputs["a"], factor * peak(source.inputs["b"])
            else:
                break
        if source not in _peaks:
            array = source.peek()
            _peaks[source] = max(float(array.max(initial=0)), -float(array.min(initial=0)))
        _peaks[storage] = factor * _peaks[source]
    return _peaks[storage]


def encoding(storage: Storage) -> str:
    """The narrower type in which a constant came: "float16", a `Weight.encoding`, or ""."""
    while isinstance(storage, Folded) and storage.op in ("Transpose", "Reshape", "Cast"):
        if storage.op == "Cast" and storage.spec.dtype.kind != "f":
            return ""
        storage = storage.inputs["x"]
    return "float16" if storage.spec.dtype == np.float16 else getattr(storage, "encoding", "")


def exact_type(storage: Storage) -> str:
    """Either "bfloat16" or "float16" if that holds a constant exactly, else "".

    Most language models are trained in one of them, whatever their files say.
    """
    if (known := encoding(storage)).endswith("float16"):
        return known
    while isinstance(storage, Folded) and storage.op in ("Transpose", "Reshape"):
        storage = storage.inputs["x"]
    if (
        not isinstance(storage, Weight)
        or storage.spec.size <= SMALL
        or storage.spec.dtype != float32
    ):
        return ""
    if storage not in _exact_types:
        _exact_types[storage] = narrowest(storage.peek().reshape(-1))
    return _exact_types[storage]


def narrowest(array: Array) -> str:
    parts = [array[:SMALL], *np.array_split(array, array.size // _SCANNED + 1)]
    if not any(np.bitwise_or.reduce(part.view(np.uint32)) & 0xFFFF for part in parts):
        return "bfloat16"
    with np.errstate(over="ignore"):
        return "float16" * all((part.astype(np.float16) == part).all() for part in parts)


def fold(op: str, inputs: Inputs, attrs: Attrs, outputs: tuple[Spec, ...]) -> list[Storage]:
    """The outputs of a call whose inputs are storages. Nothing is computed until it is read."""
    recipe = op_named(op), call_key(op, map_inputs(identity, inputs), attrs)
    results: list[Storage] = []
    for index, spec in enumerate(outputs):
        known = _folded.get((recipe, index))
        if known is None:
            known = _folded[recipe, index] = Folded(spec, op, inputs, attrs, index)
            if op == "Reshape" and (source := inputs["x"].host) is not None:
                known.host = source.reshape(spec.shape)
        results.append(known)
    return results


def can_evaluate(request: Request) -> bool:
    """False for an op that only some device can run, for a loop, and for free lengths."""
    if request.op.run or has_dims(tuple(request.attrs.values())):
        return False
    inputs, attrs = tuple(request.inputs.items()), tuple(request.attrs.items())
    return _has_route(request.op, inputs, attrs, revision.token)


@lru_cache(maxsize=1024)
def _has_route(op: Op, inputs: tuple[Any, ...], attrs: tuple[Any, ...], token: object) -> bool:
    request = Request.remembered(op.name, dict(inputs), dict(attrs))
    try:
        main_route(request, device_of(_BACKEND), frozenset())
    except KernelNotFoundError:
        return False
    return True


def _evaluate(root: Folded) -> Array:
    order, uses = _missing_ancestry(root)
    known: dict[Storage, Storage] = {}
    with changed(backend=_BACKEND, flags=(("check_numerics", False),)):
        for step in order:
            tensors = map_inputs(lambda s: Tensor(known.get(s) or _lent(s), _BACKEND), step.inputs)
            known[step] = as_tuple(dispatch(step.op, tensors, step.attrs))[step.index]._storage
            if step.spec.size <= SMALL or len(step.readers) > 1:
                step.host = known[step].read()
            uses.subtract(each_input(step.inputs))
            for source in each_input(step.inputs):
                if not uses[source]:
                    known.pop(source, None)
    return known[root].read()


def _lent(storage: Storage) -> Storage:
    """A weight that has left memory does not come back for good."""
    return Storage(storage.spec, storage.peek()) if isinstance(storage, Weight) else storage


def _missing_ancestry(root: Folded) -> tuple[list[Folded], Counter[Storage]]:
    """What must be computed, sources first, and how often each is used. Chains can be long."""
    order: list[Folded] = []
    uses: Counter[Storage] = Counter()
    seen = set()
    pending = [(root, False)]
    while pending:
        step, ready = pending.pop()
        if ready:
            order.append(step)
        elif step not in seen:
            seen.add(step)
            sources = list(each_input(step.inputs))
            uses.update(sources)
            pending.append((step, True))
            pending += [(s, False) for s in sources if isinstance(s, Folded) and s.host is None]
    return order, uses
