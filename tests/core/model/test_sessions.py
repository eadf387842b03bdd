"""State that stays with a session from run to run."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kernelry as kr
from kernelry.engine.errors import TraceError
from kernelry.model import caches
from support import decoders
from support.decoders import following, turns
from support.onnx_models import floats, parsed, runtime_session
from support.oracles import assert_close, attention

RUNNING_SUM = """(float[N, 3] x, float[N, 3] total, int64 count) => (y, sums, counted) {
    sums = Add(total, x) counted = Add(count, one) n = Cast<to=1>(counted) y = Div(sums, n)
}"""
PAIRS = {"total": "sums", "count": "counted"}
GROWING = """(float[1, T] x, float[1, P] past, int64[1] at) => (y, present) {
    present = Concat<axis=1>(past, x) y = Gather<axis=1>(present, at)
}"""


@pytest.fixture(scope="module")
def decoder():
    data = decoders.grouped_decoder()
    return kr.load(data), runtime_session(data)


def test_any_input_can_be_paired_with_any_output(backend):
    session, xs = kr.load(parsed(RUNNING_SUM, one=1)).session(PAIRS), floats(4, 2, 3)
    for i, x in enumerate(xs):
        results = session.run({"x": x})
        assert list(results) == ["y"]
        assert_close(results["y"], xs[: i + 1].mean(0, float))
    assert session.state["count"] == 4
    assert_close(session.run({"x": xs[0], "count": 0}, ["y"])["y"], xs.sum(0, float) + xs[0])
    session.reset()
    assert_close(session.run({"x": xs[1, :1]})["y"], xs[1, :1])


@pytest.mark.parametrize("batch", [1, 3])
def test_a_buffer_starts_empty_whatever_the_batch(batch):
    text = """(float[N, T] x, float[N, P] past) => (y, kept) {
        y = Concat<axis=1>(past, x) kept = Slice(y, start, end, one)
    }"""
    session = kr.load(parsed(text, start=[-batch], end=[99], one=[1])).session({"past": "kept"})
    np.testing.assert_array_equal(session.run({"x": (x := floats(batch, 3))})["y"], x)


@pytest.mark.parametrize(("steps", "batch"), [(3, 1), (2, 3), (3, 2)])
def test_the_batch_need_not_be_the_first_axis(steps, batch):
    text = """(float[?, ?, 4] x, float[1, ?, 5] h) => (y, last) {
        y, last = RNN<hidden_size=5>(x, w, r, , , h)
    }"""
    data, x = parsed(text, w=floats(1, 5, 4), r=floats(1, 5, 5)), floats(steps, batch, 4)
    expected = runtime_session(data).run(["y"], {"x": x, "h": np.zeros((1, batch, 5), np.float32)})
    assert_close(kr.load(data).session({"h": "last"}).run({"x": x})["y"], expected[0])


@pytest.mark.cpu
def test_a_float16_cache_of_free_depth_grows_in_place():
    text = """(float16[1, 2, T, 16] x, float16[1, 2, P, D] past) => (y, present) {
        present = Concat<axis=2>(past, x) y = Attention(x, present, present)
    }"""
    session = kr.load(parsed(text, opset=23)).session({"past": "present"})
    xs = floats(1, 2, 5, 16).astype(np.float16)
    for i in range(5):
        with kr.profile() as profile:
            y = session.run({"x": xs[:, :, i : i + 1]})["y"]
    assert {record.name for record in profile.records} == {"UpdateCache", "Attention"}
    np.testing.assert_allclose(y, attention(xs[:, :, 4:], xs, xs, scale=0.25), 1e-3, 1e-4)


def test_the_state_is_the_sessions_own():
    session, x = kr.load(parsed(GROWING)).session({"past": "present"}), np.float32([[1, 2]])
    session.run({"x": x, "at": [0]})
    session.state["past"][:] = x[:] = 9
    shown = session.run({"x": [[3]], "at": [0]}, ["present"])["present"]
    twins = copy.copy(session), pickle.loads(pickle.dumps(session))
    shown[:] = 8
    for last, each in enumerate((session, *twins)):
        each.run({"x": [[last]], "at": [0]})
    for last, each in enumerate((session, *twins)):
        assert each.state["past"].tolist() == [[1, 2, 3, last]]


def test_a_run_that_fails_leaves_the_state_as_it_was(backend):
    session, kept = kr.load(parsed(GROWING)).session({"past": "present"}), []
    for count in (3, 1, 60, 1):
        with pytest.raises(kr.IndexingError):
            session.run({"x": floats(1, count), "at": [999]})
        kept += (x := floats(1, count))[0].tolist()
        assert session.run({"x": x, "at": [-1]})["y"] == kept[-1]
        assert session.state["past"].tolist() == [kept]


@pytest.mark.parametrize("backend", ["cpu", "wasm"], indirect=True)
def test_a_cache_is_moved_only_when_it_doubles(backend, monkeypatch):
    moves, moved = [], caches._moved
    monkeypatch.setattr(caches, "_moved", lambda *given: moves.append(1) or moved(*given))
    session = kr.load(parsed(GROWING)).session({"past": "present"})
    for i in range(300):
        session.run({"x": [[i]], "at": [0]})
        if not i:
            moves.clear()
    assert session.state["past"].tolist() == [[*range(300)]]
    assert len(moves) == 3  # to 128, 256 and 512


def test_sessions_on_several_threads_share_one_model(decoder):
    model, peer = decoder

    def converse(prompt):
        session = model.session()
        for feeds, _, expected in following(peer, turns([prompt, *[1] * 20])):
            assert_close(session.run(feeds)["logits"], expected["logits"])

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(converse, (5, 50, 60, 7)))


def test_a_session_follows_a_change_of_backend(decoder):
    (model, peer), names = decoder, ["cpu", "cpu", "reference", "cpu", "cpu"]
    session = model.session()
    for name, (feeds, _, expected) in zip(
        names, following(peer, turns([5, 1, 1, 1, 1])), strict=True
    ):
        with kr.use_backend(name):
            assert_close(session.run(feeds)["logits"], expected["logits"])


def test_a_padded_batch_writes_each_row_at_its_own_place(decoder):
    (model, peer), all_feeds = decoder, [*turns([6, 1, 1, 1], batch=3)]
    for feeds in all_feeds:
        feeds["attention_mask"][1, 4:6] = feeds["attention_mask"][2, 1:6] = 0
    session = model.session()
    for feeds, past, expected in following(peer, all_feeds, batch=3):
        assert_close(session.run(feeds)["logits"], expected["logits"])
        assert_close(model.run(feeds | past)["logits"], expected["logits"])


def test_a_mask_that_does_not_fit_and_a_text_past_the_context_are_refused(decoder):
    model, peer = decoder
    session, steps = model.session(), following(peer, turns([5, 1, 1]))
    for feeds, _, expected in steps:
        for length, message in ((30, "attention mask"), (decoders.CONTEXT + 1, "model's context")):
            with pytest.raises(kr.ModelError, match=message):
                session.run(feeds | {"attention_mask": np.ones((1, length), np.int64)})
        assert_close(session.run(feeds)["logits"], expected["logits"])


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "no input named past_key_values"),
        (["total"], "Pass a dict"),
        ({"totals": "sums"}, "no input 'totals'"),
        ({"total": "sum"}, "no value 'sum'"),
    ],
)
def test_bad_pairs_are_refused(state, message):
    with pytest.raises(kr.ModelError, match=message):
        kr.load(parsed(RUNNING_SUM, one=1)).session(state)


def test_a_session_cannot_be_traced():
    session = kr.load(parsed(RUNNING_SUM, one=1)).session(PAIRS)
    with pytest.raises(TraceError, match="Call the model itself"):
        kr.jit(lambda x: session.run({"x": x}))(floats(1, 3))
