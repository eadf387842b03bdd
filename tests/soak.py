"""Ten thousand calls, in a process of their own. It prints how much its memory grew."""

import functools
import gc
import mmap
import sys
from itertools import count
from pathlib import Path

import numpy as np

FUNCTIONS = ("abs", "negative", "square", "floor")
# The real limits of the caches would take a minute to reach, so the warm-up meets small ones.
LIMIT = 16
_lru_cache = functools.lru_cache


def small_lru_cache(maxsize=128, typed=False):
    """A cache that has no limit keeps none."""
    return _lru_cache(min(maxsize, LIMIT) if type(maxsize) is int else maxsize, typed)


def shrink_caches():
    functools.lru_cache = small_lru_cache
    from pytest import MonkeyPatch

    for limit in (
        "kernelry.engine.dispatch._MAX_ROUTES",
        "kernelry_cpu.kernels.binding._MAX_EAGER_PROGRAMS",
        "kernelry_gpu.pool._MAX_SPARE_BUFFERS",
        "kernelry_wasm.sandbox.Sandbox.max_instances",
    ):
        MonkeyPatch().setattr(limit, LIMIT)
    MonkeyPatch().setattr("kernelry.graph.plan_cache.PlanCache.__init__.__defaults__", (LIMIT,))


def main():
    shrink_caches()
    import kernelry as kr
    import served
    from oracles import assert_close

    forms, shapes, kernels = served.forms(), count(), count()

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
                height, width = divmod(next(shapes) * 37 % 400, 20)
                x = served.image(call, 1 + height, 1 + width)
                for form in forms:
                    assert_close(form(x), served.expected(x))
            forms[call % 3](x)
        gc.collect()
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array([*kr.memory(), sys.getallocatedblocks(), pages * mmap.PAGESIZE])

    warm = serve(120, 60, 20)
    print(*serve(10_000, 100, 40) - warm)


if __name__ == "__main__":
    main()
