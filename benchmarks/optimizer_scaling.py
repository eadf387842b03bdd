"""How the optimizer's time grows from a chain of 1,000 nodes to one of 10,000."""

import statistics
import time
from collections.abc import Callable

import numpy as np

import kernelry as kr

Step = Callable[[kr.Tensor], kr.Tensor]
IMAGE = np.ones((1, 3, 3, 4), np.float32)
FILTER = kr.asarray(np.eye(4, dtype=np.float32).reshape(1, 1, 4, 4))
VECTOR = kr.asarray([0.99, 1.0, 1.01, 1.0])
CHAINS: dict[str, Step] = {
    "elementwise": lambda x: kr.nn.relu(x * VECTOR + VECTOR),
    "transposes": lambda x: kr.tanh(kr.permute_dims(x, (0, 2, 1, 3))),
    "layers": lambda x: kr.nn.relu(kr.nn.batch_norm(kr.nn.conv2d(x, FILTER), VECTOR, VECTOR)),
    "residuals": lambda x: x + kr.nn.conv2d(x * VECTOR, FILTER),
}


def chain(step: Step, nodes: int) -> kr.graph.Graph:
    def repeated(x: kr.Tensor) -> kr.Tensor:
        for _ in range(nodes // each):
            x = step(x)
        return kr.nn.conv2d(x, FILTER)

    each = len(kr.graph.trace(step, IMAGE).nodes)
    return kr.graph.trace(repeated, IMAGE)


def seconds(graph: kr.graph.Graph) -> float:
    start = time.process_time()
    kr.graph.optimize(graph)
    return time.process_time() - start


def main() -> None:
    print(f"{'chain':12} {'1,000':>9} {'10,000':>9}  ratio (target: under 15)")
    for name, step in CHAINS.items():
        graphs = chain(step, 1_000), chain(step, 10_000)
        rounds = [[seconds(graph) for graph in graphs] for _ in range(3)]
        short, long = (statistics.median(times) * 1e3 for times in zip(*rounds, strict=True))
        ratio = statistics.median(second / first for first, second in rounds)
        print(f"{name:12} {short:6.0f} ms {long:6.0f} ms  {ratio:5.1f}")


if __name__ == "__main__":
    main()
