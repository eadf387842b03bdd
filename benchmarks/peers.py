"""Starting ONNX Runtime and OpenVINO, which by default report their use over the network.

No other benchmark imports them, unless in a process that inherits this one's environment.
"""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# Importing OpenVINO sends an event through this package, or to a stub if that cannot be imported.
sys.modules["openvino_telemetry"] = None

import onnxruntime  # noqa: E402

Feeds = dict[str, np.ndarray]
Run = Callable[[], Sequence[np.ndarray]]


def onnx_runtime(path: Path, threads: int, optimized: bool = True) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    # Its threads spin during a run, as by default, but not through our turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def run_onnx_runtime(path: Path, threads: int, feeds: Feeds) -> Run:
    session = onnx_runtime(path, threads)
    return lambda: session.run(None, feeds)


def run_openvino(path: Path, threads: int, feeds: Feeds) -> Run:
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: list(request.infer(feeds, share_inputs=True).values())


PEERS = {"onnxruntime": run_onnx_runtime, "openvino": run_openvino}
