"""One model under load, beside ONNX Runtime: `serving.py MODEL.onnx`."""

import argparse
import multiprocessing
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.metadata import version
from multiprocessing.synchronize import Semaphore
from pathlib import Path

import numpy as np

import kernelry as kr
from models import seeded_inputs
from peers import Feeds, run_onnx_runtime
from timing import interleave, processor, require_agreement

Contenders = Mapping[str, Callable[[], object]]
_TURN_SECONDS = 0.5


def contenders(path: Path, model: kr.Model, feeds: Feeds, threads: int) -> Contenders:
    def ours() -> list[np.ndarray]:
        with kr.flags.override(num_threads=threads):
            return list(model.run(feeds).values())

    theirs = run_onnx_runtime(path, threads, feeds)
    for pair in zip(ours(), theirs(), strict=True):
        require_agreement(path.stem, *pair)
    return {"kernelry": ours, "onnxruntime": theirs}


def latencies_until(run: Callable[[], object], end: float) -> list[float]:
    latencies = []
    while (start := time.perf_counter()) < end:
        run()
        latencies.append(time.perf_counter() - start)
    return latencies


def serve(runs: Contenders, callers: int, seconds: float) -> list[str]:
    """Calls a second, then the 99th percentile, for each contender. Callers never pause."""
    latencies: dict[str, list[float]] = {name: [] for name in runs}
    spent, order = dict.fromkeys(runs, 0.0), list(runs)
    with ThreadPoolExecutor(callers) as threads:
        while sum(spent.values()) < seconds:
            for name in order:
                start = time.perf_counter()
                end = start + _TURN_SECONDS
                for some in threads.map(latencies_until, [runs[name]] * callers, [end] * callers):
                    latencies[name] += some
                spent[name] += time.perf_counter() - start
            order.reverse()
    rates = [len(latencies[name]) / spent[name] for name in runs]
    return [f"{x:.0f}" for x in (*rates, *(np.percentile(latencies[n], 99) * 1e3 for n in runs))]


def spin(started: Semaphore) -> None:
    started.release()
    while multiprocessing.parent_process().is_alive():
        sum(range(1 << 20))


@contextmanager
def busy_processes(count: int) -> Iterator[None]:
    context = multiprocessing.get_context("spawn")
    started = context.Semaphore(0)
    processes = [context.Process(target=spin, args=[started], daemon=True) for _ in range(count)]
    try:
        for process in processes:
            process.start()
        for _ in processes:
            started.acquire()
        yield
    finally:
        for process in filter(lambda process: process.is_alive(), processes):
            process.kill()
            process.join()


def idle_milliseconds(run: Callable[[], object]) -> float:
    """Processor time in the second after a call."""
    run()
    start = time.process_time()
    time.sleep(1)
    return (time.process_time() - start) * 1e3


def print_header(*titles: str) -> None:
    print(f"\n| {' | '.join(titles)} |\n{'|---' * len(titles)}|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--callers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=6, help="for each row")
    options = parser.parse_args()
    cores, model = kr.flags.num_threads, kr.load(options.model)
    feeds = seeded_inputs(model)
    runs = {n: contenders(options.model, model, feeds, n) for n in (1, cores, 4 * cores)}
    peer = f"onnxruntime {version('onnxruntime')}"
    print(f"{options.model.stem}, {cores} cores of {processor()}, {peer}")

    figures = [f"{name}, {unit}" for unit in ("calls/s", "99th percentile, ms") for name in runs[1]]
    print_header("Callers", "Threads", *figures)
    for threads in sorted({1, cores}):
        cells = serve(runs[threads], options.callers, options.seconds)
        print(f"| {options.callers} | {threads} | {' | '.join(cells)} |", flush=True)

    print_header("Busy processes", "Threads", *(f"{name}, ms" for name in runs[1]))
    for busy in sorted({0, cores // 2, cores}):
        named = {f"{name} {n}": run for n in runs for name, run in runs[n].items()}
        with busy_processes(busy):
            rounds = interleave(named, options.seconds, turn=0.1).rounds
        for threads in runs:
            # Means, since a median would hide the turns in which a thread lost its core.
            cells = [f"{np.mean(rounds[f'{name} {threads}']) * 1e3:.1f}" for name in runs[threads]]
            print(f"| {busy} | {threads} | {' | '.join(cells)} |", flush=True)

    idle = idle_milliseconds(runs[cores]["kernelry"])
    print(f"\nIn the second after a call, the process used {idle:.1f} ms of processor time.")


if __name__ == "__main__":
    main()
