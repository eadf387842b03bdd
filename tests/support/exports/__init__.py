"""Running exported models: under Node, and from C on this machine or under QEMU.

Each runner takes a list of calls, and gives for each its outputs or else its error.
"""

import json
import platform
import re
import subprocess
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import kernelry as kr
from kernelry_cpu.simd.targets import ALL_TARGETS
from support.requirements import missing, program

HERE = Path(__file__).parent
_BLOCK = re.compile(r'(inputs|outputs)\[\d+\]: (".*"), (\w+)(?:\[(.*)\])?')


def exported(source, folder, target, **options):
    """A function from calls to their results. `target` may also be an instruction set."""
    if target == "wasm":
        kr.export(source, folder, target="wasm", **options)
        return partial(run_in_node, folder)
    instructions = None if target == "native" else target
    kr.export(source, folder, target="native", instructions=instructions, **options)
    architecture = instructions and ALL_TARGETS[instructions].architecture
    return partial(run_in_c, folder, architecture=architecture)


def for_targets(*targets):
    return pytest.mark.parametrize("target", [*map(target_case, targets)])


def target_case(target, *more):
    backend = "wasm" if target == "wasm" else "cpu"
    return pytest.param(target, *more, marks=getattr(pytest.mark, backend))


def run_in_node(folder, calls, relaxed=False, name="model"):
    node, job = program("node", "nodejs"), folder.parent / f"{folder.name}.job"
    job.mkdir(exist_ok=True)
    listed = [
        [
            (key, x.dtype.name, x.shape, _saved(job / f"{i}.{j}", x))
            for j, (key, x) in enumerate(call.items())
        ]
        for i, call in enumerate(calls)
    ]
    (job / "calls.json").write_text(json.dumps(listed))
    # Node has had it since 21, and then lost the flag. Before, its quick compiler has it wrong.
    version = subprocess.check_output([node, "--version"], text=True)
    is_old = int(version[1:].split(".")[0]) < 21
    flags = ["--experimental-wasm-relaxed-simd", "--no-liftoff"] * (relaxed and is_old)
    command = [node, *flags, HERE / "runner.mjs", folder / f"{name}.mjs", job, json.dumps(relaxed)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [
        result
        if isinstance(result, str)
        else {key: np.fromfile(file, dtype).reshape(shape) for key, dtype, shape, file in result}
        for result in json.loads(done.stdout)
    ]


def _saved(path, array):
    array.tofile(path)
    return str(path)


def toolchain(architecture=None):
    """A C compiler, and the emulator that its programs need here, if any."""
    if platform.system() != "Linux":
        missing("needs Linux, for an ELF object")
    architecture, gcc = architecture or platform.machine(), program("gcc", "gcc")
    # Under QEMU, gcc is the host's and Python is not.
    if subprocess.check_output([gcc, "-dumpmachine"], text=True).startswith(architecture):
        return gcc, []
    package = f"gcc-{architecture.replace('_', '-')}-linux-gnu"
    gcc = program(f"{architecture}-linux-gnu-gcc", package)
    return gcc, [program(f"qemu-{architecture}", "qemu-user")]


def compiled(folder, architecture=None, source=HERE / "runner.c", *more):
    """The command that starts a C program, linked with the export."""
    gcc, emulator = toolchain(architecture)
    compiler = [gcc, "-static"] if emulator else [gcc]
    executable = folder.parent / f"{folder.name}.run"
    strict = ["-std=gnu99", "-Wall", "-Wextra", "-Werror", "-Wl,--fatal-warnings"]
    files = [source, *folder.glob("*.o"), *more]
    subprocess.run([*compiler, *strict, "-I", folder, "-o", executable, *files], check=True)
    return [*emulator, executable]


def run_in_c(folder, calls, architecture=None, emulator=()):
    """It learns of the model from the header's comment, as a user does."""
    ports = _BLOCK.findall((folder / "model.h").read_text())
    inputs = {json.loads(key): shape for kind, key, _, shape in ports if kind == "inputs"}
    outputs = {json.loads(key): np.dtype(x) for kind, key, x, _ in ports if kind == "outputs"}
    job = [np.int64([x.itemsize for x in outputs.values()]).tobytes()]
    for call in calls:
        lengths = {
            int(axis[8:-1]): n
            for key, shape in inputs.items()
            for axis, n in zip(shape.split(", "), call[key].shape, strict=False)
            if axis.startswith("lengths")
        }
        job.append(np.int64([1, *(n for _, n in sorted(lengths.items()))]).tobytes())
        job += [np.int64(call[key].nbytes).tobytes() + call[key].tobytes() for key in inputs]
    command = [*emulator, *compiled(folder, architecture), folder / "weights.bin"]
    done = subprocess.run(command, input=b"".join(job), capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    at = 0

    def read(dtype, count):
        nonlocal at
        array = np.frombuffer(done.stdout, dtype, count, at)
        at += array.nbytes
        return array

    def output(dtype):
        shape = read(np.int64, read(np.int64, 1)[0])
        return read(dtype, shape.prod()).reshape(shape)

    return [
        int(read(np.int64, 1)[0]) or {key: output(dtype) for key, dtype in outputs.items()}
        for _ in calls
    ]
