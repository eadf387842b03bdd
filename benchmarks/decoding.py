"""A language model's tokens a second, beside its peers: `decoding.py FOLDER ... [--gguf FILE]`.

Each folder has a model.onnx. In each round, every contender reads a prompt of a new length and
then the same tokens, one at a time. onnxruntime-genai takes part where a folder has its
configuration, and llama.cpp, on the GGUF file, where the folder's weights have 4 bits.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import kernelry as kr
import peaks
from new_shapes import resident_mebibytes
from peers import Feeds, onnx_runtime
from timing import Timings, disagreement, processor

# From the next tokens to the logits after the last. A contender starts a new text with each call.
Feed = Callable[[list[int]], np.ndarray]
Contender = Callable[[], Feed]
_PAST = "past_key_values"
# Rounding activations to 8 bits makes any two engines differ by this much of the largest logit.
_TOLERANCES = {False: 1e-4, True: 0.08}


def feeding(run: Callable[[Feeds], np.ndarray], names: list[str]) -> Feed:
    seen = 0

    def feed(tokens: list[int]) -> np.ndarray:
        nonlocal seen
        seen += len(tokens)
        feeds = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, seen), np.int64)}
        if "position_ids" in names:
            feeds["position_ids"] = np.arange(seen - len(tokens), seen)[None]
        return run(feeds)[0, -1]

    return feed


def passing_the_cache(run: Callable[[Feeds], Feeds], empty: Feeds, names: list[str]) -> Feed:
    cache = dict(empty)
    presents = [name.replace(_PAST, "present") for name in cache]

    def step(feeds: Feeds) -> np.ndarray:
        results = run(feeds | cache)
        cache.update(zip(empty, map(results.get, presents), strict=True))
        return results["logits"]

    return feeding(step, names)


def empty_cache(model: kr.Model) -> Feeds:
    session, names = model.session(), [info.name for info in model.inputs]
    feeding(lambda feeds: session.run(feeds)["logits"], names)([0, 0])
    return {name: array[:, :, :0] for name, array in session.state.items()}


def in_a_session(model: kr.Model) -> Feed:
    session = model.session()
    return feeding(lambda feeds: session.run(feeds)["logits"], [x.name for x in model.inputs])


def runtime_decoder(path: Path, threads: int, empty: Feeds) -> Contender:
    session = onnx_runtime(path, threads)
    outputs, names = (
        [x.name for x in side] for side in (session.get_outputs(), session.get_inputs())
    )

    def run(feeds: Feeds) -> Feeds:
        return dict(zip(outputs, session.run(None, feeds), strict=True))

    return partial(passing_the_cache, run, empty, names)


def genai_decoder(folder: Path, threads: int, longest: int) -> Contender:
    import onnxruntime_genai as genai

    config = genai.Config(str(folder))
    config.overlay(
        f'{{"model": {{"decoder": {{"session_options": {{"intra_op_num_threads": {threads}}}}}}}}}'
    )
    model = genai.Model(config)
    parameters = genai.GeneratorParams(model)
    parameters.set_search_options(max_length=longest)

    def start() -> Feed:
        generator = genai.Generator(model, parameters)

        def feed(tokens: list[int]) -> np.ndarray:
            generator.append_tokens(tokens)
            return generator.get_logits().ravel()

        return feed

    return start


def llama_decoder(path: Path, threads: int, longest: int) -> Contender:
    import llama_cpp

    settings = {"n_threads": threads, "n_threads_batch": threads, "n_ctx": longest}
    model = llama_cpp.Llama(str(path), verbose=False, **settings)

    def feed(tokens: list[int]) -> np.ndarray:
        model.eval(tokens)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(model.ctx), (model.n_vocab(),))

    return lambda: model.reset() or feed


def timed_text(contender: Contender, prompt: list[int], rest: list[int]) -> tuple[float, float]:
    """Seconds a token, in the prompt and after it."""
    time.sleep(0.3)  # for the others' threads to stop spinning
    feed, start = contender(), time.perf_counter()
    feed(prompt)
    between = time.perf_counter()
    for token in rest:
        feed([token])
    return (between - start) / len(prompt), (time.perf_counter() - between) / len(rest)


def text_of(count: int) -> list[int]:
    return np.random.default_rng(count).integers(100, 5000, count).tolist()


def contenders_of(folder: Path, options: argparse.Namespace) -> tuple[dict[str, Contender], int]:
    """With the bytes of the file's weights. Their answers are compared here."""
    path, threads = folder / "model.onnx", options.threads
    model, longest = kr.load(path), options.prompt + options.rounds + options.tokens + 8
    empty, names = empty_cache(model), [info.name for info in model.inputs]
    contenders = {
        "session": partial(in_a_session, model),
        "plain run": partial(passing_the_cache, model.run, empty, names),
        "onnxruntime": runtime_decoder(path, threads, empty),
    }
    if (folder / "genai_config.json").exists():
        contenders["genai"] = genai_decoder(folder, threads, longest)
    with kr.profile() as profile:
        contenders["session"]()([1, 2])
    has_levels = any("MatMulNBits" in record.name for record in profile.records)
    answers = {}
    for name, contender in contenders.items():
        # Two prompts, since a model's first shapes are compiled on their own.
        contender()(text_of(41))
        feed = contender()
        answers[name] = [feed(text_of(count)).copy() for count in (50, 1, 1, 1)]
    for name, logits in answers.items():
        if not (error := disagreement(logits, answers["onnxruntime"])) <= _TOLERANCES[has_levels]:
            raise SystemExit(f"{folder.name}: {name} differs by {error:.2g} of the largest logit.")
    if has_levels and options.gguf:  # other levels, so its answers are its own
        contenders["llama.cpp"] = llama_decoder(options.gguf, threads, longest)
        contenders["llama.cpp"]()(text_of(50))
    return contenders, sum(file.stat().st_size for file in folder.glob("model.onnx*"))


def print_speeds(folder: Path, options: argparse.Namespace) -> None:
    contenders, size = contenders_of(folder, options)
    rounds, order = {name: [] for name in contenders}, [*contenders]
    bandwidths, probe = [], peaks.memory_reads(options.threads)
    for more in range(options.rounds):
        prompt, rest = text_of(options.prompt + more), text_of(options.tokens)
        for name in order:
            rounds[name].append(timed_text(contenders[name], prompt, rest))
        bandwidths.append(peaks.best_rate(probe))
        order.reverse()
    phases = [Timings({name: [x[i] for x in own] for name, own in rounds.items()}) for i in (0, 1)]
    bandwidth = statistics.median(bandwidths)
    print(f"\n{folder.name}: {size * 1e-6:.0f} MB, with memory at {bandwidth * 1e-9:.0f} GB/s\n")
    titles = ["Prompt, tokens/s", "Session's ratio", "Decoding, tokens/s", "Session's ratio"]
    print(f"| | {' | '.join(titles)} | File / s, of bandwidth |\n{'|---' * 6}|")
    for name in contenders:
        cells = [f"{1 / x.median(name):.0f} | {x.ratio(name, 'session'):.2f}" for x in phases]
        read = options.gguf.stat().st_size if name == "llama.cpp" else size
        share = read / phases[1].median(name) / bandwidth
        print(f"| {name} | {' | '.join(cells)} | {share:.0%} |", flush=True)


def print_memory(folder: Path, engine: str, options: argparse.Namespace) -> None:
    """In a process of its own, with the compiler and the peer both loaded beforehand."""
    path = folder / "model.onnx"
    kr.jit(lambda x: x @ x + 1)(np.ones((64, 64), np.float32))
    before = resident_mebibytes()
    if engine == "session":
        feed = in_a_session(kr.load(path))
    else:
        feed = runtime_decoder(path, options.threads, dict(np.load(options.cache)))()
    feed(text_of(options.prompt))
    for token in text_of(300):
        feed([token])
    print(f"{folder.name}, {engine}: {resident_mebibytes() - before} MiB after 300 tokens")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same model in Q4_0, for llama.cpp")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--prompt", type=int, default=128, help="the first round's, in tokens")
    parser.add_argument("--tokens", type=int, default=128, help="decoded in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", action="store_true", help="measure that, and not speed")
    parser.add_argument("--engine", help=argparse.SUPPRESS)
    parser.add_argument("--cache", help=argparse.SUPPRESS)
    options = parser.parse_args()
    kr.flags.num_threads = options.threads
    if options.engine:
        return print_memory(options.folders[0], options.engine, options)
    print(f"{processor()}, {options.threads} threads")
    for folder in options.folders:
        if not options.memory:
            print_speeds(folder, options)
            continue
        with tempfile.NamedTemporaryFile(suffix=".npz") as cache:
            np.savez(cache.name, **empty_cache(kr.load(folder / "model.onnx")))
            settings = f"--threads={options.threads}", f"--prompt={options.prompt}"
            for engine in ("session", "onnxruntime"):
                own = f"--engine={engine}", f"--cache={cache.name}"
                subprocess.run([sys.executable, __file__, folder, *settings, *own], check=True)
    return None


if __name__ == "__main__":
    main()
