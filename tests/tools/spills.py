"""Compiles gpu's tuned kernels for NVIDIA and AMD with no device, and fails if one spills.

It needs Debian 12's clang-15 and libclc-15, and ptxas from PyPI's nvidia-cuda-nvcc-cu12.
"""

import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np

import kernelry as kr
from kernelry.engine.registry.backends import device_of

CLANG = [
    "clang-15",
    "-x",
    "cl",
    "-cl-std=CL1.2",
    "-O3",
    "-S",
    "-o",
    "-",
    "-Xclang",
    "-finclude-default-header",
    "-w",
]
LIBRARY = Path("/usr/lib/clc")


def layers(x, w):
    y = x @ w + w[0]
    return kr.nn.gelu(y) + y


def launch_each_kind():
    ones = lambda *shape, dtype="f": np.full(shape, 1.001).astype(dtype)  # noqa: E731
    for rows in (1, 4, 100, 300, 1000, 8000):
        x, w = ones(rows, 640), ones(640, 640)
        kr.matmul(x, w), kr.matmul(x, w[:, :2]), kr.matmul(x.astype("e"), w.astype("e"))
        kr.jit(layers)(x, w)
        kr.run_kernel(
            "IntegerMatMul", {"a": ones(1, rows, 640, dtype="B"), "b": ones(1, 640, 640, dtype="b")}
        )
        kr.run_kernel(
            "MatMulNBits", {"a": x, "b": ones(640, 20, 16, dtype="B"), "scales": ones(640, 20)}
        )
    for queries in (1, 64, 1024):
        kr.nn.attention(*[ones(1, 8, queries, 128)] * 3)
    image = ones(1, 56, 56, 64)
    (
        kr.nn.depthwise_conv2d(image, ones(3, 3, 64, 1)),
        kr.nn.max_pool(image, 3),
        kr.nn.avg_pool(image, 3),
    )
    (
        kr.nn.softmax(image),
        kr.nn.layer_norm(image),
        kr.sum(image),
        kr.matmul(ones(9, 4096), ones(4096, 9)),
    )


def compiled(text, target, library, *options):
    linked = ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", LIBRARY / library]
    command = [*CLANG, "-target", target, *linked, *options, "-"]
    return subprocess.check_output(command, input=text, text=True)


def on_nvidia(text, folder):
    ptx = compiled(text, "nvptx64-nvidia-nvcl", "nvptx64--nvidiacl.bc", "-march=sm_80")
    (folder / "kernel.ptx").write_text(ptx)
    command = [files("nvidia.cuda_nvcc") / "bin/ptxas", "-v", "-arch=sm_90", "kernel.ptx"]
    log = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    return [
        max(map(int, re.findall(rf"(\d+) {what}", log)))
        for what in ("registers", "bytes spill stores", "bytes stack")
    ]


def on_amd(text):
    code = compiled(text, "amdgcn-mesa-mesa3d", "gfx906-amdgcn-mesa-mesa3d.bc", "-mcpu=gfx906")
    return [
        max(map(int, re.findall(rf"{what}: (\d+)", code))) for what in ("NumVgprs", "ScratchSize")
    ]


def main():
    runtime = device_of("gpu").backend.runtime
    runtime.enqueue = lambda *_: None  # only the programs matter
    runtime.limits = replace(
        runtime.limits, compute_units=132, local_memory=48 << 10, float_lanes=1
    )
    with kr.use_backend("gpu"), kr.flags.override(gpu_tuning="local"):
        launch_each_kind()
    print("| Kernel | NVIDIA: registers, spilled, stack | AMD: registers, scratch |\n|---|---|---|")
    spills = 0
    with tempfile.TemporaryDirectory() as folder:
        for source in runtime.programs._programs:
            if source.kernel_name not in ("map", "probe"):
                nvidia, amd = on_nvidia(source.text(), Path(folder)), on_amd(source.text())
                macros = dict(source.macros)
                shown = [
                    f"{x}={macros[x]}"
                    for x in ("WEIGHT", "ROWS", "SLICES", "QUERIES", "RESULT")
                    if x in macros
                ]
                print(f"| {source.kernel_name} {' '.join(shown)} | {nvidia} | {amd} |", flush=True)
                spills += nvidia[1] + amd[1]
    sys.exit(spills > 0)


if __name__ == "__main__":
    main()
