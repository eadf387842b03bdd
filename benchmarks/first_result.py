"""Time and peak memory from process start to a first result: `first_result.py MODEL.onnx ...`.

Each figure is of a fresh process, with its interpreter and imports. The compiler's fixed cost is
what our process takes beyond ONNX Runtime's for a model of one small convolution.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import kernelry as kr
import peers  # noqa: F401 - the processes below inherit its settings
from models import seeded_inputs, tolerance_of
from timing import processor, require_agreement

_START = """
import json, sys, time
import numpy as np
model, feeds, threads = sys.argv[1], dict(np.load(sys.argv[2])), int(sys.argv[3])
"""
_CONTENDERS = {
    "kernelry": """
import kernelry as kr
kr.flags.num_threads = threads
y = next(iter(kr.load(model).run(feeds).values()))
""",
    "onnxruntime": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
y = onnxruntime.InferenceSession(model, options).run(None, feeds)[0]
""",
}
# getrusage would include the memory of the process that started this one.
_END = """
end = time.time()
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([end, int(peak.split()[1]) / 1024, y.tolist()]))
"""
_TINY = """<ir_version: 8, opset_import: ["": 17]>
tiny (float[1, 1, 16, 16] x) => (float[1, 1, 16, 16] y) <float[1, 1, 1, 1] w = {2}> {
    y = Conv(x, w)
}"""


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


def measure(model: Path, scratch: Path, options: argparse.Namespace) -> dict[str, Cost]:
    """Medians. `cold` starts with no compiled kernels, and `warm` with those that it left."""
    inputs = seeded_inputs(kr.load(model))
    np.savez(feeds := scratch / "feeds.npz", **inputs)
    tolerance = tolerance_of(model, inputs)
    # An installed package has its bytecode, so the first round, which writes it, is not counted.
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(scratch), "PYTHONDONTWRITEBYTECODE": ""}
    turns = {"onnxruntime": "onnxruntime", "cold": "kernelry", "warm": "kernelry"}
    costs, results = defaultdict(list), {}
    for _ in range(1 + options.rounds):
        environment["KERNELRY_CACHE_DIR"] = tempfile.mkdtemp(dir=scratch)
        for turn, contender in turns.items():
            code = _START + _CONTENDERS[contender] + _END
            command = [sys.executable, "-c", code, model, feeds, str(options.threads)]
            start = time.time()
            end, peak, results[turn] = json.loads(subprocess.check_output(command, env=environment))
            costs[turn].append(Cost(end - start, peak))
        for turn in ("cold", "warm"):
            require_agreement(model.stem, results[turn], results["onnxruntime"], tolerance)
    return {k: Cost(*map(statistics.median, zip(*v[1:], strict=True))) for k, v in costs.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{processor()}, {options.threads} threads, median of {options.rounds}\n")
    titles = ["Nothing cached", "Disk cache", "onnxruntime"]
    print(f"| Model | {' | '.join(f'{t}, {unit}' for unit in ('s', 'MiB') for t in titles)} |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_TINY), tiny := Path(folder, "tiny.onnx"))
        for model in (*options.models, tiny):
            costs = measure(model, Path(folder), options)
            shown = [costs[turn] for turn in ("cold", "warm", "onnxruntime")]
            cells = [f"{c.seconds:.2f}" for c in shown] + [f"{c.mebibytes:.0f}" for c in shown]
            print(f"| {model.stem} | {' | '.join(cells)} |", flush=True)
    cold, warm = (
        costs[turn].mebibytes - costs["onnxruntime"].mebibytes for turn in ("cold", "warm")
    )
    print(f"\nThe fixed cost: {cold:.0f} MiB with nothing cached, {warm:.0f} with the disk cache")


if __name__ == "__main__":
    main()
