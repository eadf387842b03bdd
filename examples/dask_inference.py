"""Batch inference on Dask's distributed scheduler: `dask_inference.py [MODEL.onnx]`.

Needs `pip install "dask[distributed]"`. For a real cluster, give `Client` its scheduler's address.
"""

import sys
from collections.abc import Iterable

import numpy as np
from distributed import Client, Future, LocalCluster, WorkerPlugin, get_worker

import kernelry as kr


class Served(WorkerPlugin):
    """The scheduler keeps this, and sends it once to each worker, also to one that joins later."""

    name = "kernelry-model"

    def __init__(self, model: kr.Model) -> None:
        self.model = model


def predict(feeds: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    # A worker's threads share its model, and Dask has already given each of them a core.
    with kr.flags.override(num_threads=1):
        return get_worker().plugins[Served.name].model.run(feeds)


def submit(client: Client, batches: Iterable[dict[str, np.ndarray]]) -> list[Future]:
    # Batches are part of their tasks, so the scheduler can run again what a dead worker lost.
    return [client.submit(predict, feeds, pure=False) for feeds in batches]


def local_cluster(workers: int) -> LocalCluster:
    """Reachable from this machine only."""
    return LocalCluster(
        n_workers=workers,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        # The scheduler answers HTTP even with no dashboard, by default on port 8787.
        scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
    )


def small_model() -> bytes:
    import onnx

    return onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17]>
        classifier (float[batch, 2] x) => (float[batch, 3] y)
        <float[2, 3] weights = {1, 0, -1, 0, 1, -1}> {
            logits = MatMul(x, weights)
            y = Softmax(logits)
        }"""
    ).SerializeToString()


def main() -> None:
    model = kr.load(sys.argv[1] if len(sys.argv) > 1 else small_model())
    rng = np.random.default_rng(0)
    batches = [
        {x.name: rng.random([n or 4 for n in x.shape]).astype(x.dtype) for x in model.inputs}
        for _ in range(16)
    ]
    with local_cluster(workers=2) as cluster, Client(cluster) as client:
        client.register_plugin(Served(model))
        results = client.gather(submit(client, batches))
    for output in model.outputs:
        print(output.name, np.concatenate([result[output.name] for result in results]).shape)


if __name__ == "__main__":
    main()
