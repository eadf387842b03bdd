"""Chat with a language model in the terminal. It needs `pip install ".[chat]"`.

python examples/chat.py [FOLDER] [--temperature 0.7] [--backend cpu]

Without a folder, it fetches SmolLM2-135M-Instruct (270 MB) from Hugging Face. A folder has
tokenizer.json, a chat template, and either a model.onnx or a Llama's safetensors. End with Ctrl-D.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

import kernelry as kr

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A longer prompt is read in parts, since the model gives logits for each of its tokens.
PART = 256


class ContextError(Exception):
    pass


def fetched() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(DEFAULT_MODEL, allow_patterns=["*.json", "model.safetensors"]))


def load_model(folder: Path) -> kr.Model:
    for path in (folder / "model.onnx", folder / "onnx" / "model.onnx"):
        if path.exists():
            return kr.load(path)
    if not any(folder.glob("*.safetensors")):
        raise ValueError("it has no model.onnx and no safetensors. Pass a model's folder.")
    from llama import Decoder

    return kr.load(Decoder(folder).serialized())


def settings(folder: Path, name: str) -> dict:
    path = folder / f"{name}.json"
    return json.loads(path.read_bytes()) if path.exists() else {}


class Text:
    """Between messages and tokens."""

    def __init__(self, folder: Path):
        if not (folder / "tokenizer.json").exists():
            raise ValueError("it has no tokenizer.json. Pass a folder with the tokenizer's files.")
        tokenizer = Tokenizer.from_str(
            json.dumps(settings(folder, "tokenizer") | {"truncation": None})
        )
        # From tokenizers 1.0 on, only a compiled one encodes.
        self.tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        own, file = settings(folder, "tokenizer_config"), folder / "chat_template.jinja"
        template = file.read_text("utf-8-sig") if file.exists() else own.get("chat_template")
        if not isinstance(template, str):
            raise ValueError("it has no chat template. Use a model that is tuned for chat.")
        environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True)
        self.template = environment.from_string(template)
        self.special = {
            name: token["content"] if isinstance(token := own.get(name), dict) else token or ""
            for name in ("bos_token", "eos_token")
        }
        config = settings(folder, "config") | settings(folder, "generation_config")
        config |= settings(folder, "genai_config").get("model", {})
        self.ends = {self.tokenizer.token_to_id(self.special["eos_token"])}
        self.ends.update(np.ravel(config.get("eos_token_id")).tolist())
        limits = [config.get("context_length"), config.get("max_position_embeddings")]
        self.context = next(filter(None, [*limits, own.get("model_max_length")]), math.inf)

    def prompt(self, messages: list[dict]) -> list[int]:
        text = self.template.render(messages=messages, add_generation_prompt=True, **self.special)
        tokens = [*map(int, self.tokenizer.encode(text, add_special_tokens=False).ids)]
        if len(tokens) >= self.context:
            raise ContextError(
                f"With that, the conversation has {len(tokens)} tokens, and the model's context "
                f"holds {self.context}, the answer included. Write less, or start again."
            )
        return tokens


class Reader:
    """A session, with the tokens that its cache holds."""

    def __init__(self, model: kr.Model):
        self.session, self.tokens = model.session(), []
        self.takes_positions = any(info.name == "position_ids" for info in model.inputs)

    def read(self, tokens: list[int]) -> np.ndarray:
        """The logits of the token after these."""
        seen, total = len(self.tokens), len(self.tokens) + len(tokens)
        inputs = {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, total), np.int64)}
        if self.takes_positions:
            inputs["position_ids"] = np.arange(seen, total)[None]
        logits = self.session.run(inputs, ["logits"])["logits"]
        self.tokens += tokens
        return logits[0, -1]

    def catch_up(self, tokens: list[int]) -> np.ndarray:
        """Reads what is new in the whole text, or all of it if an earlier part has changed."""
        if tokens[:-1][: len(self.tokens)] != self.tokens:
            self.session.reset()
            self.tokens = []
        for start in range(len(self.tokens), len(tokens), PART):
            logits = self.read(tokens[start : start + PART])
        return logits


def sample(logits: np.ndarray, options: argparse.Namespace, rng: np.random.Generator) -> int:
    if not options.temperature:
        return int(logits.argmax())
    best = np.argpartition(logits, -min(options.top_k, logits.size))[-options.top_k :]
    # The largest after Gumbel noise is a draw from the softmax.
    return int(best[np.argmax(logits[best] + options.temperature * rng.gumbel(size=best.size))])


def answer(reader: Reader, text: Text, prompt: list[int], options, rng, times: list[float]) -> str:
    """Printed as it comes. Ctrl-C cuts it short."""
    tokens, pieces = [], []
    most = min(options.max_tokens, text.context - len(prompt))
    try:
        token = sample(reader.catch_up(prompt), options, rng)
        while token not in text.ends:
            tokens.append(int(token))
            # A letter may take several tokens, and until the last it decodes as U+FFFD.
            whole = text.tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd")
            pieces.append(whole[sum(map(len, pieces)) :])
            print(pieces[-1], end="", flush=True)
            if len(pieces) == most:
                print(f" [cut off after {most} tokens]", end="", file=sys.stderr, flush=True)
                break
            start = time.perf_counter()
            token = sample(reader.read([token]), options, rng)
            times.append(time.perf_counter() - start)
    except KeyboardInterrupt:
        reader.tokens = [-1]  # which no text starts with
    print(flush=True)
    return "".join(pieces)


def questions():
    while True:
        try:
            if question := input("> " if sys.stdin.isatty() else "").strip():
                yield question
        except (EOFError, KeyboardInterrupt):
            return


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--temperature", type=float, default=0.7, help="0 takes the likeliest")
    parser.add_argument("--top-k", type=int, default=40, help="the tokens to sample from")
    parser.add_argument("--max-tokens", type=int, default=512, help="in one answer")
    parser.add_argument("--seed", type=int)
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    if min(options.top_k, options.max_tokens) < 1:
        parser.error("--top-k and --max-tokens must be 1 or more")
    if not (options.temperature >= 0 and (options.seed or 0) >= 0):
        parser.error("--temperature and --seed must be 0 or more")
    return options


def main() -> int:
    options = parse_arguments()
    sys.stdin.reconfigure(errors="replace")
    sys.stdout.reconfigure(errors="replace")
    try:
        kr.set_backend(options.backend)
        folder = options.folder or fetched()
        text, reader = Text(folder), Reader(load_model(folder))
    except Exception as error:  # each of the libraries has its own
        sys.exit(f"Cannot load {options.folder or DEFAULT_MODEL}: {error}")
    rng, messages, times, status = np.random.default_rng(options.seed), [], [], 0
    for question in questions():
        asked = [*messages, {"role": "user", "content": question}]
        try:
            reply = answer(reader, text, text.prompt(asked), options, rng, times)
            messages = [*asked, {"role": "assistant", "content": reply}]
        except (ContextError, kr.ModelError) as error:
            print(error, file=sys.stderr)
            status = 1
    if times:  # the median leaves out compiling
        print(f"\n{len(times)} tokens, at {1 / np.median(times):.0f} tokens a second")
    return status


if __name__ == "__main__":
    sys.exit(main())
