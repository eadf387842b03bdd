"""The k best entries of each row, by a heap whose root is the worst of the best so far.

    for vector in row:
        for lane in where(key(vector) > key(heap[1])):      # soon, none
            replace the root with (key[lane], ~index), and sift it down
    take the root k times, and fill the results from the back

A key is an integer that orders as the entries do. With the index behind it in one wider integer,
a single comparison also settles ties.
"""

from dataclasses import dataclass
from typing import Generic, NamedTuple

from typing_extensions import override

from kernelry_cpu.program.jobs import MOVE_COST, ceil_div
from kernelry_cpu.program.lengths import Length, hint
from kernelry_cpu.program.program import Program
from kernelry_cpu.program.views import View
from kernelry_cpu.simd.abi import Ptr, Template, Word
from kernelry_cpu.simd.elements import FLOAT32, FLOAT64, INT32, INT64, DType, llvm_type
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.loops import each_vector
from kernelry_cpu.simd.pointers import Pointer
from kernelry_cpu.simd.values import Condition, Int, IntLike
from kernelry_cpu.simd.vectors import Vec

# What one level of the heap costs.
_LEVEL_COST = 128
# A heap starts at 1, and ends with two entries that beat all others.
_SPARE_ENTRIES = 3


class Arguments(NamedTuple, Generic[Ptr, Word]):
    x: Ptr
    entries: Ptr
    indices: Ptr
    heaps: Ptr
    heap_stride: Word
    rows: Word
    length: Word
    k: Word
    job_rows: Word


def _resized(x: Int, bits: int, signed: bool = False) -> Int:
    if (own := int(x.type[1:])) == bits:
        return x
    change = "trunc" if own > bits else "sext" if signed else "zext"
    return x.f.emit(Int, f"i{bits}", f"{change} {x} to i{bits}")


class _Heap:
    def __init__(self, memory: Pointer, key: DType) -> None:
        self._f, self._memory, self._half = memory.f, memory.cast(key), 8 * key.itemsize
        self._type = f"i{2 * self._half}"
        self.worst = Int(memory.f, self._type, str(-(1 << 2 * self._half - 1)))
        self.best = self.worst.named(str((1 << 2 * self._half - 1) - 1))

    def __getitem__(self, at: IntLike) -> Int:
        return self.worst.derived(f"load {self._type}, {self._memory + at * 2}, align 8")

    def __setitem__(self, at: IntLike, entry: Int) -> None:
        self._f.do(f"store {entry}, {self._memory + at * 2}, align 8")

    def root_key(self) -> Vec:
        """The upper half of the root, in every lane."""
        return (self._memory + 3).broadcast()

    def entry(self, key: Int, index: Int) -> Int:
        wide = _resized(key, 2 * self._half)
        upper = wide.derived(f"shl {wide}, {self._half}")
        return upper + _resized(_resized(-1 - index, self._half, signed=True), 2 * self._half)

    def index_of(self, entry: Int) -> Int:
        lower = _resized(entry, self._half)
        return -1 - _resized(lower, 8 * self._f.target.word.itemsize, signed=True)

    def replace_root(self, entry: Int, size: Int) -> None:
        def level(places: list[Int]) -> tuple[list[Int], Condition]:
            child = (places[0] * 2).at_most(size + 1)
            left, right = self[child], self[child + 1]
            lesser = left.at_most(right)
            self[places[0]] = lesser.at_most(entry)
            return [(right < left).select(child + 1, child)], lesser < entry

        self._f.iterate([self._f.integer(1)], level)


@dataclass(frozen=True)
class TopK(Template[Arguments[View, Length], Arguments[Pointer, Int]]):
    largest: bool
    # Whether keys and indices have 64 bits each, and not 32.
    is_wide: bool

    @override
    def emit(self, f: Function, a: Arguments[Pointer, Int], job: Int, thread: Int) -> None:
        key = INT64 if self.is_wide else INT32
        heap, first = _Heap(a.heaps + thread * a.heap_stride, key), job * a.job_rows
        with f.loop(first, (first + a.job_rows).at_most(a.rows)) as row:
            x, start = a.x + row.index * a.length, row.index * a.k
            with f.loop(1, a.k + 1) as place:
                heap[place.index] = heap.worst
            heap[a.k + 1] = heap[a.k + 2] = heap.best
            self._scan(x, a.length, a.k, heap, key)
            with f.loop(0, a.k) as taken:
                left = a.k - taken.index - 1
                index, last = heap.index_of(heap[1]), heap[left + 1]
                f.do(f"store {(x + index).scalar()}, {a.entries + (start + left)}")
                f.do(f"store {_resized(index, 64)}, {a.indices + (start + left)}")
                heap[left + 1] = heap.best
                heap.replace_root(last, left)

    def _scan(self, x: Pointer, length: Int, k: Int, heap: _Heap, key: DType) -> None:
        f, spilled = x.f, x.f.stack(x.f.lanes, key)
        word_bits = 8 * f.target.word.itemsize

        def vector(at: Int, mask: Condition | None) -> None:
            keys = self._keys((x + at).load(mask), key)
            beats = f.emit(Int, f"i{f.lanes}", f"bitcast {keys > heap.root_key()} to i{f.lanes}")
            # Until the heap is full, even the least of all keys goes in.
            hits = (at < k).select(f.integer((1 << f.lanes) - 1), _resized(beats, word_bits))
            if mask is not None:
                hits &= hits.derived(f"shl {f.integer(1)}, {(length - at).name}") - 1

            def lowest(pending: list[Int]) -> tuple[list[Int], Condition]:
                (bits,) = pending
                lane = bits.derived(f.intrinsic(bits.type, f"llvm.cttz.{bits.type}", bits, "i1 1"))
                own = Int(f, llvm_type(key), (spilled + lane).scalar().name)
                entry = heap.entry(own, at + lane)
                with f.when(entry > heap[1]):
                    heap.replace_root(entry, k)
                rest = bits & (bits - 1)
                return [rest], rest > 0

            with f.when(hits > 0):
                spilled.store(keys)
                f.iterate([hits], lowest)

        each_vector(f, length, vector)

    def _keys(self, x: Vec, key: DType) -> Vec:
        highest = (1 << 8 * key.itemsize - 1) - 1
        if x.dtype.kind == "f":
            # Adding 0 turns -0 into 0. The bits of negative numbers order backwards.
            bits = (x.astype(FLOAT64 if self.is_wide else FLOAT32) + 0.0).bitcast(key)
            keys = x.is_nan().select(bits.like(highest), (bits < 0).select(bits ^ highest, bits))
        elif x.dtype.kind == "u" and x.dtype.itemsize == key.itemsize:
            keys = x.astype(key) ^ ~highest
        else:
            keys = x.astype(key)
        return keys if self.largest else ~keys


def top_k(program: Program, x: View, k: Length, largest: bool) -> tuple[View, View]:
    """Along the last axis of a dense `x`."""
    length, shape = x.shape[-1], (*x.shape[:-1], k)
    entries, indices = program.new(shape, x.dtype), program.new(shape, INT64)
    if not entries.size:
        return entries, indices
    rows, template = x.size // length, TopK(largest, x.dtype.itemsize == 8 or length >= 1 << 31)
    heaps = program.per_thread((k + _SPARE_ENTRIES) * (1 + template.is_wide), INT64)
    # In a shuffled row, about k * ln(length / k) entries go in after the first k.
    sifts = k * (1 + hint(length // k).bit_length())
    cost = x.size * MOVE_COST // 2 + rows * sifts * hint(k).bit_length() * _LEVEL_COST
    job_rows = ceil_div(rows, program.wanted_jobs(cost))
    arguments = Arguments(x, entries, indices, heaps, heaps.shape[1], rows, length, k, job_rows)
    lanes = program.target.lanes_for(x.dtype.itemsize)
    program.launch(template, arguments, lanes=lanes, jobs=ceil_div(rows, job_rows), cost=cost)
    return entries, indices
