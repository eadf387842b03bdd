"""The manual's table of ONNX operators. Run this file to write it into docs/onnx.md."""

from itertools import groupby
from pathlib import Path

import kernelry.formats.onnx.importers  # noqa: F401 - fills the table
from kernelry.formats.onnx.registry import IMPORTERS
from kernelry.formats.onnx.schema_functions import EXPANDED

MANUAL = Path(__file__).parents[2] / "docs" / "onnx.md"
HEADING = "## Operators\n"


def operators():
    """How it is run, for each (domain, operator) that loads."""
    ways = dict.fromkeys(IMPORTERS, "importer") | dict.fromkeys(EXPANDED, "function")
    return dict(sorted(ways.items()))


def table():
    def row(item):
        (domain, op), way = item
        return domain or "ai.onnx", way, op[0] if way == "importer" and not domain else ""

    lines = ["| Domain | Run by | Operators |", "|---|---|---|"]
    for (domain, way, _), items in groupby(sorted(operators().items(), key=row), row):
        lines.append(f"| `{domain}` | {way} | {', '.join(op for (_, op), _ in items)} |")
    return "\n".join(lines) + "\n"


def updated_manual():
    before, after = MANUAL.read_text().split(HEADING)
    return before + HEADING + after.split("| Domain |")[0] + table()


if __name__ == "__main__":
    MANUAL.write_text(updated_manual())
