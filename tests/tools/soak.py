"""Ten thousand calls, in a process of their own. It prints how much its memory grew."""

import functools
import gc
import mmap
import sys
from itertools import count
from pathlib import Path
from pkgutil import resolve_name
from unittest.mock import patch

import numpy as np

FUNCTIONS = ("abs", "negative", "square", "floor")
# What holds a kernel on cpu, wasm and gpu.
LOADED_CODE = ("Code", "InstanceExports", "Program")
# The real limits of the caches would take a minute to reach, so the warm-up meets small ones.
LIMIT = 16
_lru_cache = functools.lru_cache


def small_lru_cache(maxsize=128, typed=False):
    """A cache that has no limit keeps none."""
    return _lru_cache(min(maxsize, LIMIT) if type(maxsize) is int else maxsize, typed)


def shrink_caches():
    functools.lru_cache = small_lru_cache
    for limit in (
        "kernelry.engine.execution.dispatch._MAX_ROUTES",
        "kernelry.model.plans._MOST_BREAKS",
        "kernelry_cpu.runtime.eager._MAX_PROGRAMS",
        "kernelry_gpu.pool._MAX_SPARE_BUFFERS",
        "kernelry_gpu.programs._MAX_PROGRAMS",
        "kernelry_wasm.sandbox.Sandbox.max_instances",
    ):
        patch(limit, LIMIT).start()
    resolve_name("kernelry.graph.plans.cache.PlanCache").__init__.__defaults__ = (LIMIT,)


def main():
    shrink_caches()
    import kernelry as kr
    from support import served
    from support.oracles import assert_close

    forms, shapes, kernels, small = served.forms(), count(), count(), served.image(0, 2, 2)

    def run_a_new_kernel(number):
        def chain(x):
            for place in range(4):
                x = getattr(kr, FUNCTIONS[number >> 2 * place & 3])(x) + x
            return x

        kr.jit(chain)(np.zeros(9, np.float32)).numpy()

    def serve(calls, new_shapes, new_kernels):
        for call in range(calls):
            if call % (calls // new_kernels) == 0:
                run_a_new_kernel(next(kernels))
            if call % (calls // new_shapes) == 0:
                height, width = divmod(next(shapes) * 37 % 144, 12)
                x = served.image(call, 1 + height, 1 + width)
                expected = served.expected(x)
                for form in forms:
                    assert_close(form(x), expected)
            forms[call % 3](small)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        loaded = sum(type(x).__name__ in LOADED_CODE for x in gc.get_objects())
        return np.array([*kr.memory(), loaded, sys.getallocatedblocks(), pages * mmap.PAGESIZE])

    # A program takes gpu a second to build, and is two objects.
    first, later = (10, 10) if kr.get_backend() == "gpu" else (20, 32)
    warm = serve(40, 40, first)
    print(*serve(10_000, 80, later) - warm)


if __name__ == "__main__":
    main()
