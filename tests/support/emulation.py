"""Running a plan for 64-bit Arm anywhere: it becomes a static Linux program, which QEMU runs."""

import subprocess

import numpy as np

from kernelry_cpu.program.words import Linker
from kernelry_cpu.simd.compiler import Machine, compile_object
from kernelry_cpu.simd.function import ENTRY
from kernelry_cpu.simd.runner import ThreadedRunner, call_words
from support.layer_cases import given_array, lowered
from support.requirements import program as installed_program

START = """
.globl _start
_start:
    ldr x0, =call
    mov x1, 0
    mov x2, {steps}
    mov x3, 1 << 40
    bl runner
    mov x0, 1
    ldr x1, =buffer1
    ldr x2, ={result_bytes}
    mov x8, 64 // write
    svc 0
    mov x0, 0
    mov x8, 93 // exit
    svc 0
.data
.balign 64
words: .quad {words}
bases: .quad {bases}
call: .quad 0, words, bases, {steps}, 1
.zero {call_bytes}
"""


def run_on_arm(case, target, folder):
    qemu = installed_program("qemu-aarch64", "qemu-user")
    assembler, linker = (
        installed_program(f"aarch64-linux-gnu-{tool}", "binutils-aarch64-linux-gnu")
        for tool in ("as", "ld")
    )
    graph, program = lowered(case, target)
    layout = Linker(program)
    symbols = {kernel: f"kernel{i}" for i, kernel in enumerate(program.kernels())}
    machine = Machine(target.triple, (*target.features, "-outline-atomics"))
    for generated, symbol in (symbols | {ThreadedRunner(target): "runner"}).items():
        code = compile_object(generated.source().replace(ENTRY, symbol), machine)
        (folder / f"{symbol}.o").write_bytes(code)
    arrays = [np.zeros(layout.arena.size, np.uint8)]
    arrays += [np.zeros(view.shape, view.dtype) for view in program.results]
    arrays += [given_array(buffer, graph, case) for buffer in layout.given]
    source = START.format(
        steps=len(program.steps),
        result_bytes=arrays[1].nbytes,
        words=", ".join(map(str, layout.words(symbols.get))),
        bases=", ".join(f"buffer{i}" for i in range(len(arrays))),
        call_bytes=8 * call_words(len(program.steps), 1),
    )
    for i, array in enumerate(arrays):
        (folder / f"buffer{i}").write_bytes(array.tobytes() + b"\0")
        source += f'.balign 64\nbuffer{i}: .incbin "buffer{i}"\n'
    subprocess.run([assembler, "-o", "start.o"], input=source.encode(), cwd=folder, check=True)
    subprocess.run([linker, "-o", "plan", *folder.glob("*.o")], cwd=folder, check=True)
    with (folder / "result").open("wb") as result:
        subprocess.run([qemu, folder / "plan"], stdout=result, check=True, timeout=60)
    return np.fromfile(folder / "result", arrays[1].dtype).reshape(case.expected.shape)
