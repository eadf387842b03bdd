"""A Llama or Qwen2 checkpoint in safetensors, written as an ONNX decoder. chat.py uses it.

Its inputs and outputs are those of onnxruntime-genai's builder, and its weights keep their type.
"""

import json
from pathlib import Path

import numpy as np
import safetensors
from onnx import TensorProto, helper, numpy_helper

TYPES = {"F32": TensorProto.FLOAT, "F16": TensorProto.FLOAT16, "BF16": TensorProto.BFLOAT16}


class Decoder:
    def __init__(self, folder: Path):
        self.config = config = json.loads((folder / "config.json").read_bytes())
        self.rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        files = sorted(folder.glob("*.safetensors"))
        is_plain = self.rope.get("rope_type", self.rope.get("type", "default")) == "default"
        is_known = config.get("model_type") in ("llama", "qwen2") and is_plain
        if not is_known or sum(file.stat().st_size for file in files) > 2e9:
            raise ValueError(
                "only Llama and Qwen2 checkpoints under 2 GB, with plain rotation, are converted "
                "here. Export it with `python -m onnxruntime_genai.models.builder`."
            )
        self.weights = dict(x for file in files for x in safetensors.deserialize(file.read_bytes()))
        self.heads = config["num_attention_heads"]
        self.kv_heads = config.get("num_key_value_heads", self.heads)
        self.depth = config.get("head_dim") or config["hidden_size"] // self.heads
        opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
        self.model = helper.make_model(
            helper.make_graph([], "decoder", [], []), opset_imports=opsets
        )
        self.graph = self.model.graph

    def node(self, op, *inputs, outputs=None, **attrs):
        outputs = outputs or [f"{op}_{len(self.graph.node)}"]
        self.graph.node.append(helper.make_node(op, inputs, outputs, **attrs))
        return outputs[0]

    def constant(self, name, array):
        self.graph.initializer.append(numpy_helper.from_array(array, name))
        return name

    def weight(self, name):
        stored = self.weights.pop(name)
        self.graph.initializer.add(
            name=name,
            data_type=TYPES[stored["dtype"]],
            dims=stored["shape"],
            raw_data=bytes(stored["data"]),
        )
        return self.node("Cast", name, to=TensorProto.FLOAT)

    def linear(self, x, name):
        y = self.node("MatMul", x, self.node("Transpose", self.weight(f"{name}.weight")))
        has_bias = f"{name}.bias" in self.weights
        return self.node("Add", y, self.weight(f"{name}.bias")) if has_bias else y

    def norm(self, x, name):
        scale, epsilon = self.weight(f"{name}.weight"), self.config["rms_norm_eps"]
        return self.node("RMSNormalization", x, scale, epsilon=epsilon)

    def declare(self, side, name, dtype, shape):
        side.append(helper.make_tensor_value_info(name, dtype, shape))
        return name

    def cache(self, side, prefix, layer, length):
        shape = "batch", self.kv_heads, length, self.depth
        names = (f"{prefix}.{layer}.{part}" for part in ("key", "value"))
        return [self.declare(side, name, TensorProto.FLOAT, shape) for name in names]

    def lengths_and_angles(self, mask):
        """The inputs that every layer's attention shares."""
        one = self.constant("one", np.int64([1]))
        last = self.node("Sub", self.node("ReduceSum", mask, one, keepdims=0), one)
        total = self.node("Shape", mask, start=1)
        base = self.rope.get("rope_theta") or self.config.get("rope_theta", 1e4)
        speeds = base ** -np.arange(0, 1, 2 / self.depth)
        angles = np.outer(np.arange(self.config["max_position_embeddings"]), speeds)
        return [
            *(self.node("Cast", x, to=TensorProto.INT32) for x in (last, total)),
            *(self.constant(f.__name__, f(angles).astype(np.float32)) for f in (np.cos, np.sin)),
        ]

    def layer(self, x, number, shared):
        name = f"model.layers.{number}"
        y = self.norm(x, f"{name}.input_layernorm")
        y = self.node(
            "GroupQueryAttention",
            *(self.linear(y, f"{name}.self_attn.{part}_proj") for part in "qkv"),
            *self.cache(self.graph.input, "past_key_values", number, "past"),
            *shared,
            outputs=[f"{name}.mixed", *self.cache(self.graph.output, "present", number, "total")],
            domain="com.microsoft",
            num_heads=self.heads,
            kv_num_heads=self.kv_heads,
            do_rotary=1,
        )
        x = self.node("Add", x, self.linear(y, f"{name}.self_attn.o_proj"))
        y = self.norm(x, f"{name}.post_attention_layernorm")
        gate, up = (self.linear(y, f"{name}.mlp.{part}_proj") for part in ("gate", "up"))
        y = self.node("Mul", self.node("Mul", gate, self.node("Sigmoid", gate)), up)
        return self.node("Add", x, self.linear(y, f"{name}.mlp.down_proj"))

    def serialized(self) -> bytes:
        tokens = self.declare(self.graph.input, "input_ids", TensorProto.INT64, ("batch", "new"))
        mask = self.declare(
            self.graph.input, "attention_mask", TensorProto.INT64, ("batch", "total")
        )
        self.declare(self.graph.output, "logits", TensorProto.FLOAT, None)
        table, shared = self.weight("model.embed_tokens.weight"), self.lengths_and_angles(mask)
        x = self.node("Gather", table, tokens)
        for number in range(self.config["num_hidden_layers"]):
            x = self.layer(x, number, shared)
        table = self.weight("lm_head.weight") if "lm_head.weight" in self.weights else table
        self.node(
            "MatMul", self.norm(x, "model.norm"), self.node("Transpose", table), outputs=["logits"]
        )
        return self.model.SerializeToString()
