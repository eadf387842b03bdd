"""Generated code stays inside its buffers: each lies against a page that cannot be touched."""

import ctypes
import math
import mmap
import os
import subprocess
import sys

import numpy as np
import pytest

from kernelry_cpu import executable
from kernelry_cpu.kernels.views import View
from kernelry_cpu.simd.targets import NATIVE_TARGETS
from support.image_cases import IMAGE_CASES, POSITION_CASES
from support.layer_cases import CASES, given_array, lowered
from support.oracles import assert_close

ALL_CASES = CASES | IMAGE_CASES | POSITION_CASES


def guarded(shape, at_end, dtype=np.float32):
    size, page = math.prod(shape) * np.dtype(dtype).itemsize, mmap.PAGESIZE
    room = -(-size // page) * page
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    pages[:] = 255  # NaN, so that a read of what was never written shows
    for start in (0, page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    return pages[page + (room - size) * at_end :][:size].view(dtype).reshape(shape)


def run_guarded(case, target, at_end):
    graph, program = lowered(case, target, threads=2)
    views = [view for step in program.steps for view in step.arguments if isinstance(view, View)]
    # As outputs, the scratch buffers leave the arena and get memory of their own.
    program.outputs += {v.buffer for v in views if not v.buffer.is_given} - {*program.outputs}
    executable.aligned_empty = lambda shape: guarded(shape, at_end)
    loaded = executable.Executable(program, [(buffer.size,) for buffer in program.outputs])
    arrays = []
    for buffer in loaded.given:
        contents = given_array(buffer, graph, case)
        arrays.append(guarded(contents.shape, at_end, contents.dtype))
        arrays[-1][...] = contents
    result = loaded.run([array.ctypes.data for array in arrays], arrays)[0]
    assert_close(result.reshape(case.expected.shape), case.expected)


@pytest.mark.skipif(os.name != "posix", reason="needs mprotect")
@pytest.mark.parametrize("target", NATIVE_TARGETS)
def test_kernels_touch_only_their_buffers(target):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, __file__, target]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == list(ALL_CASES)


if __name__ == "__main__":
    for name, make in ALL_CASES.items():
        print(name, flush=True)
        for at_end in (False, True):
            run_guarded(make(np.random.default_rng(0)), NATIVE_TARGETS[sys.argv[1]], at_end)
