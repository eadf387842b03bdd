"""The instruction sets. They differ in this table, not in code."""

from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kernelry_cpu.simd.elements import INT32, INT64, DType

LINE_BYTES = 64


class Tile(NamedTuple):
    """`rows` by `vectors` accumulators, which must leave a few registers free."""

    rows: int
    vectors: int

    @property
    def fewer_rows(self) -> int:
        """The height of the tiles that finish a block of rows."""
        return self.rows * 5 // 6


# Compared by identity, since every lookup of a kernel hashes its target.
@dataclass(frozen=True, eq=False)
class Target:
    name: str
    architecture: str
    features: tuple[str, ...]
    # Of float32.
    lanes: int
    # Matrix tiles, best first; the number of columns decides between them.
    tiles: tuple[Tile, ...]
    # The most output pixels that a sliding window computes at once.
    pixels: int
    # Steps of the reduction in one turn of the inner loop.
    unroll: int = 1
    # Whether a masked load or store costs no more than a whole one.
    free_masks: bool = False
    prefetches: bool = True
    # In bytes: how far ahead a tile asks for its own panel, where the first-level cache would not
    # fetch it fast enough. Such a core has few requests to spare for other prefetches.
    panel_lead: int = 0
    # Whether to load a whole vector and spread its lanes, where broadcasting loads are slow. That
    # reads up to a vector past a buffer's end, which the runtime must allow for.
    spreads_lanes: bool = False
    # The integer as wide as an address.
    word: DType = INT64
    # In bytes: the second-level cache that such processors can be relied on to have.
    cache: int = 512 << 10
    # The instruction that tells the core that a thread is spinning.
    pause: str = ""
    # Whether it has a multiply-add that always rounds once, and instructions that round to whole
    # numbers and convert float16. Elsewhere LLVM would call a library for those, and we link none.
    full_floats: bool = False
    # Its best instruction for products of bytes: see `dots`.
    dot: Literal["portable", "madd", "maddubs", "vnni", "sdot", "wasm", "relaxed"] = "portable"
    registers: int = 16

    def lanes_for(self, itemsize: int) -> int:
        """How many elements fill a register, but no more than of float32: code grows with them."""
        return self.lanes * 4 // max(itemsize, 4)

    @property
    def triple(self) -> str:
        """For compiling away from the machine that will run the code."""
        system = "unknown" if self.architecture == "wasm32" else "linux-gnu"
        return f"{self.architecture}-unknown-{system}"


_X86_PAUSE = "llvm.x86.sse2.pause()"

AVX512 = Target(
    "avx512",
    "x86_64",
    ("avx512f", "avx512vl", "avx512dq", "avx512bw", "fma", "f16c"),
    lanes=16,
    tiles=(Tile(6, 4), Tile(8, 3), Tile(10, 2), Tile(12, 1)),
    pixels=8,
    unroll=2,
    free_masks=True,
    panel_lead=1536,
    cache=1 << 20,
    pause=_X86_PAUSE,
    full_floats=True,
    dot="maddubs",
    registers=32,
)
AVX2 = Target(
    "avx2",
    "x86_64",
    ("avx2", "fma", "f16c"),
    lanes=8,
    # LLVM gives each row of a tile one vector wide a second register.
    tiles=(Tile(6, 2), Tile(4, 3), Tile(7, 1)),
    pixels=8,
    unroll=4,
    pause=_X86_PAUSE,
    full_floats=True,
    dot="maddubs",
)
SSE = Target(
    "sse",
    "x86_64",
    ("sse2",),
    lanes=4,
    tiles=(Tile(4, 2), Tile(8, 1)),
    pixels=4,
    pause=_X86_PAUSE,
    dot="madd",
)
NEON = Target(
    "neon",
    "aarch64",
    ("neon",),
    lanes=4,
    tiles=(Tile(5, 4), Tile(7, 3), Tile(10, 2), Tile(12, 1)),
    pixels=8,
    pause="llvm.aarch64.hint(i32 1)",
    full_floats=True,
    registers=32,
)
# wasmtime keeps all of a turn's loads in registers at once, so a larger tile or turn would spill.
WASM = Target(
    "wasm",
    "wasm32",
    ("simd128",),
    lanes=4,
    tiles=(Tile(3, 2), Tile(6, 1)),
    pixels=4,
    unroll=2,
    prefetches=False,
    spreads_lanes=True,
    word=INT32,
    dot="wasm",
)
# Its multiply-add rounds once or twice, as the machine prefers.
WASM_RELAXED = replace(
    WASM, name="wasm-relaxed", features=("simd128", "relaxed-simd"), dot="relaxed"
)

# These differ only in products of bytes.
AVX512_VNNI = replace(
    AVX512, name="avx512-vnni", features=(*AVX512.features, "avx512vnni"), dot="vnni"
)
AVX2_VNNI = replace(AVX2, name="avx2-vnni", features=(*AVX2.features, "avxvnni"), dot="vnni")
NEON_DOT = replace(NEON, name="neon-dot", features=("neon", "dotprod"), dot="sdot")

NATIVE_TARGETS = {target.name: target for target in (AVX512, AVX2, SSE, NEON)}
# Best first.
ALL_TARGETS = {
    target.name: target for target in (AVX512_VNNI, AVX512, AVX2_VNNI, AVX2, SSE, NEON_DOT, NEON)
}
