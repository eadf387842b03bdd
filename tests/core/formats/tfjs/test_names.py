"""Each name in the manual's table from TF.js to kernelry exists on its side."""

import re
from operator import attrgetter
from pathlib import Path

import kernelry as kr
from support.tfjs.real_tfjs import printed_by_node

PAGE = Path(__file__).resolve().parents[4] / "docs" / "from-tfjs.md"
MISSING_IN_TFJS = """
const tf = require("@tensorflow/tfjs");
const roots = { tf, tensor: tf.Tensor.prototype, model: tf.GraphModel.prototype };
Object.assign(roots, tf.env().flagRegistry);
for (const name of process.argv.slice(1)) {
  const keys = name.split("."), last = keys.pop();
  if (!(last in keys.reduce((owner, key) => owner[key], roots))) console.log(name);
}
"""


def names_in(column):
    rows = [line.split("|") for line in PAGE.read_text().splitlines() if line.startswith("| `")]
    names = [name for row in rows for name in re.findall("`(.+?)`", row[column])]
    assert len(names) > 50
    return names


def test_tfjs_has_its_names():
    assert printed_by_node("-e", MISSING_IN_TFJS, *names_in(1), "tf.absent") == "tf.absent\n"


def test_kernelry_has_its_names():
    roots = {"kr": kr, "tensor": kr.Tensor, "model": kr.Model}
    for name in names_in(2):
        root, rest = name.split(".", 1)
        assert attrgetter(rest)(roots[root]) is not None
