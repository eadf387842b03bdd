"""Published models, against the results that TF.js gave."""

import pytest

import kernelry as kr
from support.tfjs.graph_models import SAMPLES, looping_sample, sample
from support.tfjs.real_tfjs import assert_close, run_in_tfjs

# The detector ranks and gathers with integers, which are left to other backends.
WHOLLY_COMPILED = set(SAMPLES) - {"centernet"}


@pytest.mark.parametrize("optimize", [True, False], ids=["optimized", "plain"])
@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("backend", ["cpu", "gpu", "wasm"], indirect=True)
def test_sample_matches_tfjs(backend, name, optimize):
    folder, feeds, expected, tolerance = sample(name)
    with kr.profile() as profile:
        results = kr.load(folder, optimize=optimize).run(feeds)
    for output, want in expected.items():
        assert_close(results[output], want, tolerance)
    checked = [
        r for r in profile.records if "Conv" in r.name or (optimize and name in WHOLLY_COMPILED)
    ]
    assert {(r.backend, r.reason) for r in checked} == {(backend, "compiled")}


@pytest.mark.parametrize("backend", ["cpu", "gpu", "wasm"], indirect=True)
def test_a_detector_with_a_loop_matches_tfjs(backend):
    folder, feeds, expected = looping_sample("faceboxes")
    results = kr.load(folder).run(feeds)
    for output, want in expected.items():
        assert_close(results[output], want)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    for name in SAMPLES:
        folder, feeds, _, _ = sample(name)
        kr.load(folder).save(root / name, {key: x.shape for key, x in feeds.items()})
    return root


@pytest.mark.parametrize("name", SAMPLES)
def test_sample_survives_saving_and_loading(saved, name):
    folder, feeds, expected, tolerance = sample(name)
    before, after = kr.load(folder), kr.load(saved / name)
    for old, new in ((before.inputs, after.inputs), (before.outputs, after.outputs)):
        assert [info.name for info in new] == [info.name for info in old]
    results = after.run(feeds)
    for output, want in expected.items():
        assert_close(results[output], want, tolerance)


def test_saved_samples_run_in_tfjs(saved):
    cases = [sample(name) for name in SAMPLES]
    jobs = [(saved / folder.name, feeds, list(want)) for folder, feeds, want, _ in cases]
    for (_, _, expected, tolerance), results in zip(cases, run_in_tfjs(jobs, "wasm"), strict=True):
        assert isinstance(results, dict), results
        for output, want in expected.items():
            assert_close(results[output], want, tolerance)
