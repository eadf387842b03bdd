"""The keys from which a model draws random numbers.

They are a hidden input, so no plan can hold them. Row 0 comes from the operating system for each
run. Row 1, for nodes that have a seed, counts the model's runs.
"""

import os

import numpy as np

from kernelry.engine.data.conversion import borrow
from kernelry.engine.data.dtypes import uint32
from kernelry.engine.data.tensor import Tensor
from kernelry.ops import random
from kernelry.ops.arrangement import stack
from kernelry.ops.creation import astype

KEYS = "<random keys>"


def keys_of_run(number: int) -> Tensor:
    words = np.frombuffer(os.urandom(16) + number.to_bytes(16, "little"), "<u4")
    return borrow("run", words.astype(uint32).reshape(2, 4))


def key_of_node(keys: Tensor, node: int, seed: float | None) -> Tensor:
    if seed is None:
        return _marked(keys[0], node, 0)
    return _marked(keys[1], node, int(np.float32(seed).view(uint32)))


def keys_of_call(keys: Tensor, node: int, call: int | Tensor) -> Tensor:
    """For one call of a node's subgraph, such as an iteration of a loop."""
    if isinstance(call, Tensor):
        keys, call = keys ^ astype(call, uint32) * np.array([0, 0, 1, 0], uint32), 0
    return stack([random.split(_marked(keys[row], node, call), 1)[0] for row in (0, 1)])


def _marked(key: Tensor, node: int, variant: int) -> Tensor:
    """Keys that differ in any bit give independent numbers."""
    return key ^ np.array([0, 0, variant, node], uint32)
