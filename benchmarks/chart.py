"""The README's chart, which `models.py --chart` draws."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_STYLES = {
    "kernelry": ("kernelry", "#1f6feb"),
    "onnxruntime": ("ONNX Runtime", "#8c959f"),
    "openvino": ("OpenVINO", "#c9d1d9"),
}


def draw(speeds: Mapping[tuple[str, int], Mapping[str, float]], title: str, path: Path) -> None:
    """`speeds` has each contender's speed, for each model and number of threads."""
    models, thread_counts = (list(dict.fromkeys(key[i] for key in speeds)) for i in (0, 1))
    figure = Figure(figsize=(8, 1.2 + 0.6 * len(models)), layout="constrained")
    (panels,) = figure.subplots(1, len(thread_counts), sharex=True, sharey=True, squeeze=False)
    for panel, threads in zip(panels, thread_counts, strict=True):
        names = list(speeds[models[0], threads])
        thickness = 0.8 / len(names)
        for i, name in enumerate(names):
            places = [row - 0.4 + (i + 0.5) * thickness for row in range(len(models))]
            lengths = [speeds[model, threads][name] for model in models]
            label, color = _STYLES[name]
            bars = panel.barh(places, lengths, thickness, label=label, color=color)
            panel.bar_label(bars, fmt="%.2f", padding=2, fontsize=8)
        panel.set_title(f"{threads} thread{'s' * (threads > 1)}", fontsize=10)
        panel.set(xticks=[], xmargin=0.12)
        panel.set_yticks(range(len(models)), models)
        panel.spines[["top", "right", "bottom"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.suptitle(title, fontsize=10)
    handles, labels = panels[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "kernelry"}):
        figure.savefig(path, metadata={"Date": None})
