"""Forests of 500 trees on one thread, beside ONNX Runtime: loading, and batches of three sizes.

It needs scikit-learn, skl2onnx, onnxmltools, xgboost and lightgbm to train the models, once.
"""

import argparse
import itertools
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import kernelry as kr
from peers import onnx_runtime
from timing import interleave, require_agreement

_TREES, _FEATURES = 500, 28
_MODELS = ("random forest", "xgboost", "lightgbm")


def _rows(count: int, seed: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal((count, _FEATURES), np.float32)


def _trained(name: str) -> bytes:
    import lightgbm
    import onnxmltools
    import skl2onnx
    import xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from sklearn.ensemble import RandomForestClassifier

    x, noise = _rows(5000, 0), _rows(5000, 1)[:, 0]
    y = np.sin(2 * x[:, :8]).sum(axis=1) + (x[:, 8:14] * x[:, 14:20]).sum(axis=1) / 2 + noise
    types = [("x", FloatTensorType([None, _FEATURES]))]
    if name == "random forest":
        forest = RandomForestClassifier(_TREES, random_state=0).fit(x, np.digitize(y, [-1, 1]))
        proto = skl2onnx.to_onnx(forest, x[:1], options={"zipmap": False})
    elif name == "xgboost":
        boosted = xgboost.XGBClassifier(n_estimators=_TREES, learning_rate=0.05).fit(x, y > 0)
        proto = onnxmltools.convert_xgboost(boosted, initial_types=types)
    else:
        boosted = lightgbm.LGBMRegressor(n_estimators=_TREES, verbose=-1).fit(x, y)
        proto = onnxmltools.convert_lightgbm(boosted, initial_types=types)
    return proto.SerializeToString()


def _on_fresh_rows(run: Callable[[dict], object], name: str, count: int) -> Callable[[], object]:
    """The processor would learn the path of a row that came again and again."""
    batches = _rows(max(count, 2000), 2).reshape(-1, count, _FEATURES)
    feeds = itertools.cycle([{name: batch} for batch in batches])
    return lambda: run(next(feeds))


def _seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def compare(name: str, path: Path, seconds: float) -> None:
    model, session = kr.load(path), onnx_runtime(path, 1)
    feeds = {model.inputs[0].name: _rows(1000, 3)}
    for ours, theirs in zip(model.run(feeds).values(), session.run(None, feeds), strict=True):
        require_agreement(name, ours, theirs, 1e-5)
    one = {key: x[:1] for key, x in feeds.items()}
    loaders = (lambda: kr.load(path).run(one), lambda: onnx_runtime(path, 1).run(None, one))
    ours, theirs = np.min([[_seconds(load) for load in loaders] for _ in range(3)], axis=0)
    print(f"{name:14} {'load':>6} {ours * 1e3:10.3f} {theirs * 1e3:12.3f} {ours / theirs:6.2f}")
    for count in (1, 100, 10000):
        runs = {"ours": model.run, "theirs": lambda feeds: session.run(None, feeds)}
        contenders = {key: _on_fresh_rows(run, *feeds, count) for key, run in runs.items()}
        timings = interleave(contenders, seconds)
        ours, theirs, ratio = *map(timings.median, runs), timings.ratio(*runs)
        print(f"{name:14} {count:6} {ours * 1e3:10.3f} {theirs * 1e3:12.3f} {ratio:6.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the models are kept")
    parser.add_argument("--seconds", type=float, default=2.0)
    options = parser.parse_args()
    kr.flags.num_threads = 1
    options.folder.mkdir(parents=True, exist_ok=True)
    print(f"{'model':14} {'rows':>6} {'ms':>10} {'onnxruntime':>12} {'ratio':>6}")
    for name in _MODELS:
        path = options.folder / f"{name.replace(' ', '_')}.onnx"
        if not path.exists():
            path.write_bytes(_trained(name))
        compare(name, path, options.seconds)


if __name__ == "__main__":
    main()
