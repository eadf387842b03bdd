"""examples/chat.py, on a tiny Llama with random weights and a token for each letter."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).resolve().parents[3] / "examples" / "chat.py"
LETTERS, WIDTH, HEADS, CONTEXT = "abcdefghijklmnopqrstuvwxyz<>", 32, 2, 60
DEPTH, LAYER = WIDTH // HEADS, "model.layers.0."
SHAPES = {
    **dict.fromkeys(["model.embed_tokens", "lm_head"], (len(LETTERS), WIDTH)),
    **{f"{LAYER}self_attn.{x}_proj": (DEPTH if x in "kv" else WIDTH, WIDTH) for x in "qkvo"},
    **{f"{LAYER}mlp.{x}_proj": (WIDTH, WIDTH) for x in ("gate", "up", "down")},
    **{f"{LAYER}{x}_layernorm": (WIDTH,) for x in ("input", "post_attention")},
    "model.norm": (WIDTH,),
}


@pytest.fixture
def weights(tmp_path, rng):
    from safetensors.numpy import save_file
    from tokenizers import Tokenizer, decoders, models

    weights = {name: rng.standard_normal(shape, np.float32) / 2 for name, shape in SHAPES.items()}
    save_file({f"{name}.weight": x for name, x in weights.items()}, tmp_path / "model.safetensors")
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(LETTERS)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    config = {"model_type": "llama", "num_hidden_layers": 1, "rms_norm_eps": 1e-5}
    config |= {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_key_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    template = "{% for message in messages %}<{{ message.content }}>{% endfor %}<"
    (tmp_path / "chat_template.jinja").write_text(template)
    return weights


def next_letter(weights, text):
    """The model's definition, in float64."""

    def norm(x, name):
        return x / np.sqrt(np.square(x).mean(-1, keepdims=True) + 1e-5) * weights[name]

    def linear(x, name):
        return x @ weights[f"{LAYER}{name}_proj"].T

    def rotated(x):
        a, b = np.split(x, 2, axis=-1)
        y = (a + 1j * b) * np.exp(
            1j * np.outer(range(len(text)), 1e4 ** -np.arange(0, 1, 2 / DEPTH))
        )
        return np.concatenate([y.real, y.imag], axis=-1)

    x = weights["model.embed_tokens"][[*map(LETTERS.index, text)]].astype(float)
    q, k, v = (linear(norm(x, f"{LAYER}input_layernorm"), f"self_attn.{part}") for part in "qkv")
    powers = np.exp([rotated(k) @ rotated(head)[-1] / DEPTH**0.5 for head in np.split(q, HEADS, 1)])
    x = x[-1] + linear((powers / powers.sum(1, keepdims=True) @ v).ravel(), "self_attn.o")
    y = norm(x, f"{LAYER}post_attention_layernorm")
    gate, up = linear(y, "mlp.gate"), linear(y, "mlp.up")
    x += linear(gate / (1 + np.exp(-gate)) * up, "mlp.down")
    return LETTERS[np.argmax(weights["lm_head"] @ norm(x, "model.norm"))]


def chat(folder, questions, *options):
    command, text = [sys.executable, SCRIPT, folder, *options], "\n".join(questions)
    return subprocess.run(command, input=text, capture_output=True, text=True)


def test_a_conversation_goes_on_after_a_prompt_that_is_too_long(tmp_path, weights):
    done = chat(tmp_path, ["hello", "a" * CONTEXT, "again"], "--temperature=0", "--max-tokens=8")
    text, answers = "", []
    for question in ("hello", "again"):
        text += f"<{question}><"
        for _ in range(8):
            text += next_letter(weights, text)
        answers.append(text[-8:])
        text += ">"
    assert done.stdout.splitlines()[:2] == answers, done.stderr
    assert done.stdout.endswith("tokens a second\n")
    assert f"the model's context holds {CONTEXT}" in done.stderr
    assert done.returncode == 1


def test_a_folder_without_a_model_is_named(tmp_path, weights):
    (tmp_path / "model.safetensors").unlink()
    assert chat(tmp_path, []).stderr.startswith(f"Cannot load {tmp_path}: it has no model.onnx")
