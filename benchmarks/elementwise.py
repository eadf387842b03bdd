"""Time elementwise ops and reductions on 4 million floats: `python benchmarks/elementwise.py`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

import kernelry as kr
from timing import interleave, processor, require_agreement

# Each takes a namespace, NumPy's or kernelry's, and two arrays.
Case = Callable[[Any, Any, Any], Any]
CHAINS: dict[str, Case] = {
    "(x * y + 2 * x - y) / (1 + x * x)": lambda xp, x, y: (x * y + 2 * x - y) / (1 + x * x),
    "tanh(x * y + 1) * exp(-x * x) + y": lambda xp, x, y: xp.tanh(x * y + 1) * xp.exp(-x * x) + y,
}
EAGER: dict[str, Case] = {
    "x + y": lambda xp, x, y: x + y,
    "x * 2.5": lambda xp, x, y: x * 2.5,
    "x ** 2": lambda xp, x, y: x**2,
    "exp(x)": lambda xp, x, y: xp.exp(x),
    "sin(x)": lambda xp, x, y: xp.sin(x),
    "maximum(x, y)": lambda xp, x, y: xp.maximum(x, y),
    "clip(x, -1, 1)": lambda xp, x, y: xp.clip(x, -1, 1),
    "where(x > y, x, y)": lambda xp, x, y: xp.where(x > y, x, y),
    "sum(x)": lambda xp, x, y: xp.sum(x),
    "sum(x, axis=0)": lambda xp, x, y: xp.sum(x, axis=0),
    "mean(x, axis=1)": lambda xp, x, y: xp.mean(x, axis=1),
    "max(x)": lambda xp, x, y: xp.max(x),
    "argmax(x, axis=1)": lambda xp, x, y: xp.argmax(x, axis=1),
    "std(x)": lambda xp, x, y: xp.std(x),
}


def compare(name: str, threads: int, ours: Callable[[], Any], peer: Callable[[], Any]) -> None:
    with kr.flags.override(num_threads=threads):
        require_agreement(name, ours(), peer())
        timings = interleave({"ours": ours, "peer": peer}, seconds=0.8, turn=0.015)
    cells = " | ".join(f"{timings.median(who) * 1e3:.2f}" for who in ("ours", "peer"))
    print(f"| {name} | {threads} | {cells} | {timings.ratio('ours', 'peer'):.2f} |", flush=True)


def main() -> None:
    print(f"{processor()}, cpu_target={kr.flags.cpu_target}, NumPy {np.__version__}\n")
    print("| Call | Threads | kernelry, ms | NumPy, ms | Time ratio |\n|---|---|---|---|---|")
    arrays = list(np.random.default_rng(0).standard_normal((2, 2000, 2000), np.float32))
    tensors = [kr.asarray(array, copy=False) for array in arrays]  # both read the same memory
    for name, case in CHAINS.items():
        jitted = partial(kr.jit(partial(case, kr)), *tensors)
        for threads in (1, 2):
            compare(f"jitted `{name}`", threads, jitted, partial(case, np, *arrays))
    for name, case in EAGER.items():
        compare(f"`{name}`", 1, partial(case, kr, *tensors), partial(case, np, *arrays))


if __name__ == "__main__":
    main()
