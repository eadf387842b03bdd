"""Dot products within a lane. An int32 lane holds four bytes or two shorts, and gets their sum.

| `Target.dot` | Four bytes | Two shorts |
|---|---|---|
| vnni | vpdpbusd: unsigned by signed | vpdpwssd |
| maddubs | vpmaddubsw, which saturates unless one factor has 7 bits; then vpmaddwd | vpmaddwd |
| madd | | pmaddwd |
| sdot | sdot or udot: both signed, or neither | smull, addp |
| relaxed | signed by 0 to 127 | i32x4.dot_i16x8_s |
| wasm | | i32x4.dot_i16x8_s |
"""

from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Value
from kernelry_cpu.simd.vectors import Vec

# By the number of lanes.
_MADD = {16: "avx512.pmaddw.d.512", 8: "avx2.pmadd.wd", 4: "sse2.pmadd.wd"}
_MADDUBS = {16: "avx512.pmaddubs.w.512", 8: "avx2.pmadd.ub.sw"}


def _parts(x: Vec, bits: int) -> Value:
    kind = f"<{x.f.lanes * 32 // bits} x i{bits}>"
    return x.f.emit(Value, kind, f"bitcast {x} to {kind}")


def shorts(total: Vec, a: Vec, b: Vec) -> Vec:
    """`total + a.low * b.low + a.high * b.high`, of signed shorts."""
    f, factors = total.f, (_parts(a, 16), _parts(b, 16))
    if f.target.dot not in ("portable", "sdot"):
        name = "wasm.dot" if f.target.architecture == "wasm32" else f"x86.{_MADD[f.lanes]}"
        return total + total.derived(f.intrinsic(total.type, f"llvm.{name}", *factors))
    kind = f"<{2 * f.lanes} x i32>"
    left, right = (f.emit(Value, kind, f"sext {x} to {kind}") for x in factors)
    products = left.derived(f"mul {left}, {right.name}")
    for first in (0, 1):
        order = ", ".join(f"i32 {lane}" for lane in range(first, 2 * f.lanes, 2))
        total += total.derived(f"shufflevector {products}, {products}, {total.type} <{order}>")
    return total


def sign_of_partner(target: Target, is_signed: bool, peak: float) -> bool | None:
    """For bytes of magnitudes up to `peak`: whether the other factor of `bytes_` must be signed.

    None if the target has no instruction that is exact for them.
    """
    if target.dot == "sdot":
        return is_signed
    has_7_bits = peak <= (64 if is_signed else 127)
    is_exact = {"vnni": True, "maddubs": has_7_bits, "relaxed": has_7_bits and not is_signed}
    return not is_signed if is_exact.get(target.dot) else None


def bytes_(total: Vec, a: Vec, b: Vec, b_is_signed: bool) -> Vec:
    f, dot = total.f, total.f.target.dot
    unsigned, signed = (a, b) if b_is_signed else (b, a)

    def call(name: str, *arguments: Value) -> Vec:
        return total.derived(f.intrinsic(total.type, f"llvm.{name}", *arguments))

    if dot == "vnni":
        return call(f"x86.avx512.vpdpbusd.{32 * f.lanes}", total, unsigned, signed)
    if dot == "sdot":
        name = f"aarch64.neon.{'s' if b_is_signed else 'u'}dot.v4i32.v16i8"
        return call(name, total, _parts(a, 8), _parts(b, 8))
    if dot == "relaxed":
        return call("wasm.relaxed.dot.i8x16.i7x16.add.signed", _parts(a, 8), _parts(b, 8), total)
    kind, factors = f"<{2 * f.lanes} x i16>", (_parts(unsigned, 8), _parts(signed, 8))
    pairs = f.emit(Value, kind, f.intrinsic(kind, f"llvm.x86.{_MADDUBS[f.lanes]}", *factors))
    return shorts(total, total.derived(f"bitcast {pairs} to {total.type}"), total.like(0x10001))


def split(x: Vec, is_signed: bool) -> tuple[Vec, Vec]:
    """The even bytes and the odd ones, each widened to a short."""
    halves = _parts(x, 16)
    shift, eight = "ashr" if is_signed else "lshr", "splat (i16 8)"
    raised = halves.derived(f"shl {halves}, {eight}")
    even, odd = (each.derived(f"{shift} {each}, {eight}") for each in (raised, halves))
    return x.derived(f"bitcast {even} to {x.type}"), x.derived(f"bitcast {odd} to {x.type}")
