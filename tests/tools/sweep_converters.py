"""Models from skl2onnx and the XGBoost and LightGBM converters, beside ONNX Runtime.

    tox -e converters -- [--backend NAME] [PART_OF_A_NAME ...]

It is no part of the test suite, which does without those packages.
"""

import argparse
import sys
import warnings

import numpy as np

import kernelry as kr
from support import no_telemetry  # noqa: F401
from support.estimators import models
from support.onnx_models import runtime_session


def compare(got, expected):
    if isinstance(expected, list):
        assert [list(row) for row in got] == [list(row) for row in expected], "the keys differ"
        got, expected = (np.array([[*row.values()] for row in rows]) for rows in (got, expected))
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (got.shape, got.dtype)
    if expected.dtype.kind != "f":
        return np.testing.assert_array_equal(got, expected)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    return np.testing.assert_allclose(got, expected, rtol=1e-4, atol=2e-5 * scale)


def outcome(convert, backend):
    try:
        proto, x = convert()
        data = proto.SerializeToString()
        session = runtime_session(data)
        batches = [{"x": x[:count]} for count in (len(x), 1, 7)]
        answers = [session.run(None, feeds) for feeds in batches]
    except Exception as error:
        return "skipped", error
    try:
        model = kr.load(data, backend=backend)
        for feeds, answer in zip(batches, answers, strict=True):
            for got, expected in zip(model.run(feeds).values(), answer, strict=True):
                compare(got, expected)
    except (AssertionError, kr.KernelryError) as error:
        return "failed", error
    return "passed", None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[""])
    parser.add_argument("--backend", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    counts = dict.fromkeys(("passed", "failed", "skipped"), 0)
    for name, convert in models():
        if any(part in name for part in options.names):
            verdict, error = outcome(convert, options.backend)
            counts[verdict] += 1
            if error is not None:
                reason = " ".join(str(error).split())[: 400 if verdict == "failed" else 100]
                print(f"{verdict}: {name}: {reason}", flush=True)
    print(counts)
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
