"""Eager `_FusedMatMul` with a bias and relu, by rows, beside PyTorch and the measured peak."""

import argparse

import numpy as np
import torch

import kernelry as kr
import peaks
from timing import interleave, require_agreement

# PyTorch's threads spin for a while after a call.
_PAUSE_SECONDS = 0.02


def compare(rows: int, size: int, threads: int, seconds: float) -> None:
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(n, np.float32) for n in ((rows, size), (size, size), (size,))]
    ours, (a, b, bias) = list(map(kr.asarray, arrays)), map(torch.from_numpy, arrays)
    transposed, probe = b.T.contiguous(), peaks.multiply_adds(threads)
    contenders = {
        "kernelry": lambda: kr.fused.matmul(*ours, activation="relu"),
        # Which layout of the weights is faster depends on the rows.
        "addmm": lambda: torch.addmm(bias, a, b).relu_(),
        "linear": lambda: torch.nn.functional.linear(a, transposed, bias).relu_(),
        "peak": probe.run,
    }
    require_agreement(f"{rows} rows", contenders["kernelry"](), contenders["addmm"]())
    timings = interleave(contenders, seconds, 0.02, _PAUSE_SECONDS if threads > 1 else 0)
    work, taken = rows * size * size, timings.median("kernelry")
    of_peak = work / probe.amount / timings.ratio("kernelry", "peak")
    ratio = max(timings.ratio("kernelry", peer) for peer in ("addmm", "linear"))
    cells = f"{taken * 1e6:.0f} | {2e-9 * work / taken:.0f} | {of_peak:.0%} | {ratio:.2f}"
    print(f"| {rows} | {threads} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024, help="of the square weights")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 3, 4, 8, 16, 64, 256, 1024])
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    options = parser.parse_args()
    print(f"{peaks.summary(*peaks.rates())}; PyTorch {torch.__version__}\n")
    print("| Rows | Threads | µs | GFLOP/s | Of peak | Ratio to PyTorch |\n" + "|---" * 6 + "|")
    for threads in options.threads:
        kr.flags.num_threads = threads
        torch.set_num_threads(threads)
        for rows in options.rows:
            compare(rows, options.size, threads, options.seconds)


if __name__ == "__main__":
    main()
