"""The cases of data/fused_cases.json, whose results came from TF.js."""

import json
from pathlib import Path

import numpy as np

CASES = json.loads((Path(__file__).parents[1] / "data" / "fused_cases.json").read_text())


def array(tensor):
    return np.array(tensor["data"], np.float32).reshape(tensor["shape"])
