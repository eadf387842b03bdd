"""Time the wasm backend beside onnxruntime-web under Node: `wasm.py MODEL.onnx ...`.

Needs `node` and `npm`; the peer is installed into a temporary folder.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from models import seeded_inputs
from timing import interleave, processor, require_agreement

import kernelry as kr

# V8 starts with a quick compiler, and replaces hot functions in the background.
_WARM_UP_RUNS = 10


def compare(path: Path, folder: Path) -> None:
    model = kr.load(path, backend="wasm")
    feeds = seeded_inputs(model)
    ((name, image),) = feeds.items()
    image.tofile(folder / "input")
    script = Path(__file__).with_name("wasm_peer.cjs")
    command = [
        "node",
        script,
        path,
        name,
        json.dumps(image.shape),
        folder / "input",
        folder / "out",
    ]
    environment = os.environ | {"NODE_PATH": str(folder / "node_modules")}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as node:

        def peer() -> None:
            print(file=node.stdin, flush=True)
            if not node.stdout.readline():
                raise SystemExit("Node stopped.")

        version = node.stdout.readline().strip()
        ours = next(iter(model.run(feeds).values()))
        require_agreement(path.stem, ours.ravel(), np.fromfile(folder / "out", np.float32))
        for _ in range(_WARM_UP_RUNS):
            peer()
        timings = interleave({"ours": lambda: model.run(feeds), "peer": peer}, seconds=8)
    cells = " | ".join(f"{timings.median(who) * 1e3:.1f}" for who in ("ours", "peer"))
    print(
        f"| {path.stem} | {cells} | {timings.ratio('ours', 'peer'):.2f} | {version} |", flush=True
    )


def main(models: list[str]) -> None:
    kr.flags.fallback = "error"
    print(f"{processor()}, one thread, wasm_relaxed_simd={kr.flags.wasm_relaxed_simd}\n")
    print("| Model | kernelry, ms | Peer, ms | Time ratio | Peer |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        install = ["npm", "install", "--silent", "--ignore-scripts", "--prefix", folder]
        subprocess.run([*install, "onnxruntime-web"], check=True)
        for model in models:
            compare(Path(model), Path(folder))


if __name__ == "__main__":
    main(sys.argv[1:] or sys.exit(__doc__))
