"""A function of exported code that asks an x86 processor whether it has a target's instructions.

Its two helpers are machine code, since LLVM comes with an assembler for the host alone.
"""

from collections import Counter

from kernelry_cpu.exporting.driver import constant
from kernelry_cpu.simd.function import Function
from kernelry_cpu.simd.targets import Target
from kernelry_cpu.simd.values import Int

NAME = "runs_here"
_CPUID = (
    "53 89f8 89f1 89d6 0fa2"  # push rbx; eax = leaf; ecx = subleaf; esi = register; cpuid
    "83fe01 0f44c3 0f47c1"  # eax = ebx if the register is 1, and ecx if it is 2
    "5b c3"  # pop rbx; ret
)
_XGETBV = "31c9 0f01d0 c3"  # ecx = 0; xgetbv; ret
# The leaf, subleaf and register that report a feature, and its bit.
_BITS = {
    "osxsave": ((1, 0, 2), 27),
    "fma": ((1, 0, 2), 12),
    "f16c": ((1, 0, 2), 29),
    "avx2": ((7, 0, 1), 5),
    "avx512f": ((7, 0, 1), 16),
    "avx512dq": ((7, 0, 1), 17),
    "avx512bw": ((7, 0, 1), 30),
    "avx512vl": ((7, 0, 1), 31),
    "avx512vnni": ((7, 0, 2), 11),
    "avxvnni": ((7, 1, 0), 4),
}
# The registers that the system must save, by the lanes of a vector.
_SAVED = {8: 0x06, 16: 0xE6}


def parts(target: Target, attributes: str) -> list[str]:
    """None for a target that every processor of its kind has."""
    if target.architecture != "x86_64" or target.lanes not in _SAVED:
        return []
    f, masks = Function(target, ()), Counter[tuple[int, int, int]]()
    for feature in ("osxsave", *target.features):
        place, bit = _BITS[feature]
        masks[place] += 1 << bit

    def require(call: str, mask: int) -> None:
        f.return_if(~(f.emit(Int, "i64", f"call i64 @{call}") & mask).equals(mask), f.integer(0))

    # A processor with XSAVE has leaf 7, and only such a one has XGETBV.
    for place, mask in sorted(masks.items()):
        require(f"cpuid({', '.join(f'i32 {n}' for n in place)})", mask)
    require("xgetbv()", _SAVED[target.lanes])
    helpers = {"cpuid(i32 %a, i32 %b, i32 %c)": _CPUID, "xgetbv()": _XGETBV}
    return f.parts(NAME, attributes, f.integer(1), "internal") + [
        f"define internal i64 @{head} naked nounwind prologue {constant(bytes.fromhex(code))} "
        "{ unreachable }"
        for head, code in helpers.items()
    ]
