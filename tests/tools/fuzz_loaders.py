"""Loads and runs seeded mutants of small models. Each must give a result or a ModelError.

They run in a child process, under caps on memory and time, which need Linux.
"""

import argparse
import faulthandler
import importlib
import json
import random
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np

import kernelry as kr
from support.fuzz.damage import feeds_for

# Each source's module of mutations, and its function that gives the originals.
SOURCES = {
    "onnx": ("onnx_mutants", "originals"),
    "onnx-standard": ("onnx_mutants", "standard_originals"),
    "onnx-decoders": ("onnx_mutants", "decoding_originals"),
    "tfjs": ("tfjs_mutants", "originals"),
    "tfjs-loops": ("tfjs_mutants", "looping_originals"),
}
SPARE_BYTES = 512 << 20
CPU_SECONDS = 10
WALL_SECONDS = 120
TESTS = Path(__file__).resolve().parents[1]
CHILD = (sys.executable, "-m", "tools.fuzz_loaders", "--child")


def outcomes(source, seeds):
    """Each seed with "ran", "refused at load", "refused at run", or the fault's description."""
    while seeds:
        command = [*CHILD, source, str(seeds.start), str(seeds.stop)]
        with tempfile.TemporaryFile("w+") as log:
            with subprocess.Popen(command, cwd=TESTS, stdout=subprocess.PIPE, stderr=log) as child:
                started = child.stdout.readline()
                for line in child.stdout:
                    yield seeds[0], json.loads(line)
                    seeds = seeds[1:]
            log.seek(0)
            last_words = log.read(3000)
        assert started, last_words
        if seeds:
            yield seeds[0], f"the process ended with {child.returncode}\n{last_words}"
            seeds = seeds[1:]


def is_fault(outcome):
    return outcome not in ("ran", "refused at load", "refused at run")


def _mutant_writer(source):
    module, originals = SOURCES[source]
    mutants = importlib.import_module(f"support.fuzz.{module}")
    groups = getattr(mutants, originals)()

    def write(seed, folder):
        rng = random.Random(seed)
        return mutants.write_mutant(rng, rng.choice(rng.choice(groups)), folder)

    return write


def _outcome(path, feeds, optimize):
    stage = "load"
    try:
        model = kr.load(path, optimize=optimize)
        stage = "run"
        for extra in range(3 if any(None in (x.shape or ()) for x in model.inputs) else 1):
            model.run(feeds_for(model, feeds, extra))
    except kr.ModelError:
        return f"refused at {stage}"
    except Exception:
        return traceback.format_exc(limit=-4)
    return "ran"


def _run_capped(source, seeds):
    write = _mutant_writer(source)
    kr.flags.num_threads = 1
    # The memory that the compiler and NumPy's BLAS take for themselves is outside the cap.
    kr.jit(kr.exp)(kr.ones(5000))
    np.ones((256, 256)) @ np.ones((256, 256))
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    cap = pages * resource.getpagesize() + SPARE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable()
    for timer in (signal.SIGPROF, signal.SIGALRM):
        faulthandler.register(timer, chain=True)
    warnings.simplefilter("error")
    print("started", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for seed in seeds:
            signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
            signal.alarm(WALL_SECONDS)
            outcome = _outcome(*write(seed, Path(folder)), optimize=seed % 4 > 0)
            print(json.dumps(outcome), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", choices=SOURCES, help="the models that are mutated")
    parser.add_argument("start", type=int, help="the first seed")
    parser.add_argument("stop", type=int, help="the seed after the last")
    parser.add_argument("--keep", type=Path, help="write the first seed's mutant into this folder")
    parser.add_argument("--child", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    seeds = range(args.start, args.stop)
    if args.child:
        return _run_capped(args.source, seeds)
    if args.keep:
        args.keep.mkdir(parents=True, exist_ok=True)
        _mutant_writer(args.source)(args.start, args.keep)
    counts = Counter()
    for seed, outcome in outcomes(args.source, seeds):
        counts["faults" if is_fault(outcome) else outcome] += 1
        if is_fault(outcome):
            print(f"Seed {seed}: {outcome}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return counts["faults"] > 0


if __name__ == "__main__":
    sys.exit(main())
