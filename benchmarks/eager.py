"""Time eager calls beside NumPy: `python benchmarks/eager.py`."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

# These pin NumPy's BLAS to slower kernels. Its threads must not spin through our turn either.
os.environ.pop("OPENBLAS_CORETYPE", None)
os.environ.pop("OPENBLAS_L2_SIZE", None)
os.environ["OPENBLAS_THREAD_TIMEOUT"] = "20"

import numpy as np
from threadpoolctl import threadpool_limits

import kernelry as kr
from timing import interleave, processor, require_agreement


def compare(
    name: str, threads: int, ours: Callable[[], object], peer: Callable[[], object]
) -> None:
    with kr.flags.override(num_threads=threads), threadpool_limits(threads):
        require_agreement(name, ours(), peer())
        timings = interleave({"ours": ours, "peer": peer}, seconds=2, turn=0.015)
    cells = " | ".join(f"{timings.median(who) * 1e6:.2f}" for who in ("ours", "peer"))
    print(f"| {name} | {threads} | {cells} | {timings.ratio('ours', 'peer'):.2f} |", flush=True)


def filled(x: Any) -> Any:
    """Each row from the one before."""
    for i in range(1, len(x)):
        x[i] = -x[i - 1]
    return x


def read_diagonal(x: Any) -> Any:
    for i in range(len(x)):
        element = x[i, i]
    return element


def write_diagonal(x: Any) -> Any:
    for i in range(len(x)):
        x[i, i] = 1.5
    return x


def main() -> None:
    print(f"{processor()}, cpu_target={kr.flags.cpu_target}, NumPy {np.__version__}\n")
    print("| Call | Threads | kernelry, µs | NumPy, µs | Time ratio |\n|---|---|---|---|---|")
    rng = np.random.default_rng(0)
    arrays = a, b, bias = [rng.standard_normal(s, np.float32) for s in ((512, 512),) * 2 + (512,)]
    for kind, operands in (("tensors", [*map(kr.asarray, arrays)]), ("NumPy arrays", arrays)):
        for threads in (1, 2):
            compare(
                f"`kr.fused.matmul`, 512 by 512, bias, relu, on {kind}",
                threads,
                lambda operands=operands: kr.fused.matmul(*operands, activation="relu"),
                lambda: np.maximum(a @ b + bias, 0),
            )
    u, v = rng.standard_normal((2, 16), np.float32)
    x, y = kr.asarray(u), kr.asarray(v)
    compare("`kr.add`, 16 elements", 1, lambda: kr.add(x, y), lambda: np.add(u, v))
    add = kr.jit(kr.add)
    compare("The same under `jit`", 1, lambda: add(x, y), lambda: np.add(u, v))
    for name, length, loop in (
        ("Reading 1,000 elements one by one", 1000, read_diagonal),
        ("Writing 1,000 elements one by one", 1000, write_diagonal),
        ("Filling 500 by 500, row by row", 500, filled),
        ("Filling 2,000 by 2,000, row by row", 2000, filled),
    ):
        matrix = rng.standard_normal((length, length), np.float32)
        compare(name, 1, partial(loop, kr.asarray(matrix)), partial(loop, matrix))


if __name__ == "__main__":
    main()
