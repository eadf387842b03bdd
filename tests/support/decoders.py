"""A small language model in the style of onnxruntime-genai's builder, and feeding it."""

import numpy as np

from support.onnx_models import parsed

WORDS, HEADS, KV_HEADS, DEPTH, CONTEXT = 29, 4, 2, 16, 400
WIDTH = HEADS * DEPTH
PASTS = [f"past_key_values.{layer}.{part}" for layer in range(2) for part in ("key", "value")]


def _layer(i, attributes):
    return f"""
    n{i} = SimplifiedLayerNormalization<epsilon=1e-5>(x{i}, gain)
    p{i} = MatMul(n{i}, qkv)
    m{i}, "present.{i}.key", "present.{i}.value" = com.microsoft.GroupQueryAttention
        <num_heads={HEADS}, kv_num_heads={KV_HEADS}, do_rotary=1{attributes}>
        (p{i}, , , "{PASTS[2 * i]}", "{PASTS[2 * i + 1]}", last, total, cos, sin)
    x{i + 1} = Add(x{i}, m{i})"""


def grouped_decoder():
    """The second layer has a window and capped scores. As published, the depth is left free."""
    rng, angles = np.random.default_rng(0), np.outer(range(CONTEXT), 0.7 ** np.arange(DEPTH // 2))
    pasts = ", ".join(f'float[batch, {KV_HEADS}, past, depth] "{name}"' for name in PASTS)
    presents = ", ".join(f'"{present_of(name)}"' for name in PASTS)
    shapes = {
        "table": (WORDS, WIDTH),
        "gain": (WIDTH,),
        "qkv": (WIDTH, (HEADS + 2 * KV_HEADS) * DEPTH),
        "vocabulary": (WIDTH, WORDS),
    }
    return parsed(
        f"""(int64[batch, new] input_ids, int64[batch, whole] attention_mask, {pasts})
            => (logits, {presents}) {{
            counts = ReduceSum<keepdims=0>(attention_mask, one)
            places = Sub(counts, one)
            last = Cast<to=6>(places)
            width = Shape<start=1>(attention_mask)
            total = Cast<to=6>(width)
            x0 = Gather(table, input_ids)
            {_layer(0, "")}
            {_layer(1, ", local_window_size=70, softcap=3.0")}
            logits = MatMul(x2, vocabulary)
        }}""",
        **{name: rng.standard_normal(shape, np.float32) / 2 for name, shape in shapes.items()},
        cos=np.cos(angles, dtype=np.float32),
        sin=np.sin(angles, dtype=np.float32),
        one=[1],
    )


def present_of(past):
    return past.replace("past_key_values", "present")


def no_past(batch=1):
    return dict.fromkeys(PASTS, np.zeros((batch, KV_HEADS, 0, DEPTH), np.float32))


def turns(counts, batch=1):
    """The feeds for so many new tokens each time."""
    rng, total = np.random.default_rng(1), 0
    for count in counts:
        total += count
        tokens, mask = rng.integers(0, WORDS, (batch, count)), np.ones((batch, total), np.int64)
        yield {"input_ids": tokens, "attention_mask": mask}


def following(peer, all_feeds, batch=1):
    """Each step's feeds, its past, and ONNX Runtime's results by name."""
    past, names = no_past(batch), [output.name for output in peer.get_outputs()]
    for feeds in all_feeds:
        expected = dict(zip(names, peer.run(None, feeds | past), strict=True))
        yield feeds, past, expected
        past = {name: expected[present_of(name)] for name in PASTS}
