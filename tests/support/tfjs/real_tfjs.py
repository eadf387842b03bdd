"""TF.js itself, under Node. It is installed once, outside the repository."""

import base64
import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from support.npm import installed
from support.requirements import program

PACKAGES = ("@tensorflow/tfjs@4.22.0", "@tensorflow/tfjs-backend-wasm@4.22.0")
_NARROWED = {"f": np.float32, "i": np.int32, "u": np.int32, "b": np.bool_}


def printed_by_node(*arguments):
    command = [program("node", "nodejs"), *arguments]
    environment = os.environ | {"NODE_PATH": str(installed("npm", PACKAGES))}
    return subprocess.check_output(command, env=environment, text=True, timeout=240)


def run_in_tfjs(jobs, backend="cpu"):
    """For each (folder, feeds, output names), the outputs by name or else TF.js's complaint."""
    listed = [
        {
            "folder": str(folder),
            "inputs": {k: _encoded(x) for k, x in feeds.items()},
            "outputs": out,
        }
        for folder, feeds, out in jobs
    ]
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "jobs.json")
        file.write_text(json.dumps(listed))
        printed_by_node(Path(__file__).with_name("run_models.cjs"), backend, file)
        results = json.loads(Path(f"{file}.out").read_text())
    return [
        result if isinstance(result, str) else {name: _decoded(**y) for name, y in result.items()}
        for result in results
    ]


def assert_close(got, want, tolerance=1e-5):
    """The error is relative to the largest finite magnitude, or to 1."""
    assert got.shape == want.shape
    if want.dtype.kind not in "fc":
        np.testing.assert_array_equal(got, want)
        return
    scale = np.abs(want[np.isfinite(want)]).max(initial=1)
    np.testing.assert_allclose(got, want, rtol=0, atol=tolerance * scale)


def _encoded(x):
    x = np.asarray(x, _NARROWED[x.dtype.kind])
    return {"shape": x.shape, "dtype": x.dtype.name, "data": base64.b64encode(x.tobytes()).decode()}


def _decoded(shape, dtype, data):
    return np.frombuffer(base64.b64decode(data), dtype).reshape(shape)
