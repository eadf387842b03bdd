"""Time from `kr.load` to the first result, in fresh processes: `first_result.py MODEL.onnx ...`."""

import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import processor

_RUNS = 3
_PROGRAM = """
import sys, time
import numpy as np
import kernelry as kr
start = time.perf_counter()
model = kr.load(sys.argv[1])
model.run({x.name: np.ones([n or 1 for n in x.shape], x.dtype) for x in model.inputs})
print(time.perf_counter() - start)
"""


def seconds_to_first_result(model: str, cache: str) -> float:
    command = [sys.executable, "-c", _PROGRAM, model]
    return float(subprocess.check_output(command, env=os.environ | {"KERNELRY_CACHE_DIR": cache}))


def main(models: list[str]) -> None:
    print(f"{processor()}, median of {_RUNS}\n")
    print("| Model | Nothing cached, s | Disk cache, s |\n|---|---|---|")
    for model in models:
        cold, warm = [], []
        for _ in range(_RUNS):
            with tempfile.TemporaryDirectory() as cache:
                cold.append(seconds_to_first_result(model, cache))
                warm.append(seconds_to_first_result(model, cache))
        cells = " | ".join(f"{statistics.median(times):.2f}" for times in (cold, warm))
        print(f"| {Path(model).stem} | {cells} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
