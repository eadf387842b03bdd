"""A jitted function gives the eager result, whatever has happened to the objects that it reads."""

import enum
import functools
import itertools
import logging
import operator
import random
import threading
from collections import UserDict, deque
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr

X = kr.asarray([1.0, 2.0, 3.0])
traces = []


@pytest.fixture(autouse=True)
def no_traces_yet():
    traces.clear()


def assert_equal(got, want):
    np.testing.assert_array_equal(np.asarray(got), np.asarray(want), strict=True)


class Dense:
    gain = 1

    def __init__(self):
        self.w, self.b, self.rate = kr.ones(3), np.zeros(3, "f"), 0.5
        self.history = []

    def __call__(self, x):
        traces.append(1)
        return (x * self.w + self.b) * self.rate * self.gain


class Net:
    __slots__ = ("_last", "layers", "training")

    def __init__(self):
        self.layers, self._last, self.training = [Dense()], {"out": Dense()}, False

    @property
    def last(self):
        return self._last["out"]

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return self.last(-x if self.training else x)

    __call__ = forward
    compiled = kr.jit(forward)


WAYS = {
    "a method": lambda net: net.compiled,
    "a bound method": lambda net: kr.jit(net.forward),
    "a callable object": kr.jit,
    "an argument": lambda net: functools.partial(kr.jit(lambda net, x: net(x)), net),
    "a nested argument": lambda net: functools.partial(kr.jit(lambda d, x: d[0](x)), {0: net}),
    "a method as an argument": lambda net: functools.partial(
        kr.jit(lambda f, x: f(x)), net.forward
    ),
    "closed over": lambda net: kr.jit(lambda x: net(x)),
    "in a list closed over": lambda net: (lambda nets: kr.jit(lambda x: nets[0](x)))([net]),
    "a default": lambda net: kr.jit(lambda x, net=net: net(x)),
    "a partial": lambda net: kr.jit(functools.partial(Net.forward, net)),
    "inside another jit": lambda net: (lambda f: kr.jit(lambda x: f(x)))(kr.jit(net)),
}


def double_in_place(net):
    net.last.w *= 2


CHANGES = {
    "in place": double_in_place,
    "an element": lambda net: net.last.w.__setitem__(1, net.last.w[1] + 1),
    "a new tensor": lambda net: setattr(net.last, "w", net.last.w + X),
    "another dtype": lambda net: setattr(net.last, "w", kr.astype(net.last.w, kr.float64)),
    "tied weights": lambda net: setattr(net.last, "w", net.layers[0].w),
    "a NumPy array": lambda net: net.last.b.__iadd__(1),
    "a float": lambda net: setattr(net.last, "rate", net.last.rate * 3),
    "a flag": lambda net: setattr(net, "training", not net.training),
    "over a class attribute": lambda net: setattr(net.last, "gain", net.last.gain + 1),
    "one more layer": lambda net: net.layers.append(Dense()),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_change_takes_effect(way):
    net = Net()
    f = WAYS[way](net)
    for change in [lambda net: None, *CHANGES.values()] * 2:
        change(net)
        for _ in range(3):  # a trace, a snapshot, and its guards alone
            assert_equal(f(X), net(X))


@pytest.mark.parametrize("seed", range(12))
def test_random_histories_of_changes_and_shapes(seed):
    pick, net = random.Random(seed).choice, Net()
    f = pick(list(WAYS.values()))(net)
    for _ in range(25):
        pick([*CHANGES.values(), *[lambda net: None] * 5])(net)
        x = pick([X, X[None], 0.1])
        assert_equal(f(x), net(x))


def test_training_steps_trace_twice():
    layer = Dense()
    gradient = kr.jit(kr.grad(lambda x: kr.sum(layer(x))))
    for step in range(30):
        assert gradient(X).tolist() == [(1 + step) / 2] * 3
        layer.w += 1
        layer.history.append(step)  # which the function does not read
    assert len(traces) == 2


def test_each_state_keeps_its_plan():
    net = Net()
    for net.training in [False, True] * 20:
        assert net.compiled(X)[0] == (-0.25 if net.training else 0.25)
    assert len(traces) == 4  # two layers


def test_a_number_that_settles_is_compiled_again():
    layer = Dense()
    f = kr.jit(layer)
    for layer.rate in range(30):
        assert f(X)[0] == layer.rate
    f(X)
    traces.clear()
    assert (f(X)[0], traces) == (29, [])


def test_a_class_attribute_and_a_replaced_method(monkeypatch):
    f = kr.jit(Net())
    assert f(X)[0] == 0.25
    monkeypatch.setattr(Dense, "gain", 2)
    assert f(X)[0] == 1
    monkeypatch.setattr(Dense, "__call__", lambda self, x: x + self.w)
    assert f(X)[0] == 3


@pytest.mark.parametrize(
    "read", [float, lambda t: float(t * 2) / 2, lambda t: t.numpy(), lambda t: 1 if t < 2 else t]
)
def test_python_may_read_a_tensor_that_changes(read):
    box = SimpleNamespace(t=kr.asarray(1.0))
    f = kr.jit(lambda box, x: x * read(box.t))
    for step in range(1, 15):
        assert f(box, X)[0] == step
        box.t += 1


def test_a_tensor_that_is_also_closed_over_is_not_confused_with_its_successor():
    box = SimpleNamespace(w=kr.ones(3))
    first = box.w
    f = kr.jit(lambda: box.w - first)
    f()
    first *= 2
    assert f()[0] == 0
    box.w = kr.full(3, 7.0)
    assert f()[0] == 5


def test_a_changing_tensor_as_the_result():
    box = SimpleNamespace(w=X)
    f = kr.jit(lambda box: box.w)
    for box.w in (X, -X, X * 2, X * 3):
        assert_equal(f(box), box.w)


class Mode(enum.IntEnum):
    TRAIN, EVAL = 1, 2


class Reader:
    __match_args__ = ("w",)

    @functools.cached_property
    def cached(self):
        return lambda: self.w

    @functools.singledispatchmethod
    def dispatched(self, x):
        return self.w


def matched(reader):
    match reader:
        case Reader(value):
            return value


GET = operator.attrgetter("w")


@pytest.mark.parametrize("values", [(X, -X), tuple(Mode), (np.float32(1), np.float32(2))])
@pytest.mark.parametrize(
    "read",
    [
        lambda reader: reader.cached(),
        lambda reader: reader.dispatched(0),
        lambda reader: getattr(reader, "w", None),
        lambda reader: GET(reader),
        lambda reader: vars(reader)["w"],
        matched,
    ],
)
def test_ways_to_read_an_attribute(read, values):
    reader, f = Reader(), kr.jit(lambda reader: X * read(reader))
    for reader.w in (values[0], values[0], values[0], values[1]):
        assert_equal(f(reader), X * reader.w)


def test_a_name_that_is_bound_anew():
    layers = [Dense()]
    f = kr.jit(lambda x: layers[0](x))
    assert [f(X)[0].item() for _ in range(3)] == [0.5] * 3
    layers[0] = Net()
    assert [f(X)[0].item() for _ in range(3)] == [0.25] * 3
    layers = [kr.negative]
    assert f(X)[0] == -1


class Sparse:
    __slots__ = ("bias", "w")

    def __getattr__(self, name):
        raise KeyError(name)


def test_a_slot_that_is_not_set():
    sparse, f = Sparse(), kr.jit(lambda sparse, use: sparse.bias if use else sparse.w)
    sparse.w = X
    assert_equal(f(sparse, False), X)


@pytest.mark.parametrize(
    "change",
    [
        lambda box: setattr(box, "__dict__", {**vars(box), "w": -X}),
        lambda box: (delattr(box, "history"), setattr(box, "gain", 2)),
        lambda box: box.b.resize((1, 3), refcheck=False),
    ],
)
def test_changes_that_leave_every_value_read_before_in_place(change):
    layer = Dense()
    f = kr.jit(layer)
    f(X), f(X), change(layer)
    assert_equal(f(X), layer(X))


def test_a_list_that_is_empty_at_first():
    layers = []
    f = kr.jit(lambda x: layers[0](x) if layers else x)
    assert [f(X)[0].item() for _ in range(3)] == [1] * 3
    layers.append(Dense())
    assert f(X)[0] == 0.5


def test_other_packages_and_unread_state_leave_it_compiled():
    from PIL import Image

    class Windowed(Dense):
        def __init__(self):
            super().__init__()
            self.w = kr.asarray(Image.new("F", (3, 1), 1))[0]
            self.batches, self.name = iter(range(9)), "relu"

        def __call__(self, x):
            return getattr(kr.nn, self.name)(super().__call__(x))

    layer = Windowed()
    f = kr.jit(layer)
    for _ in layer.batches:
        assert f(X)[0] == 0.5
    assert len(traces) == 1
    assert kr.jit(lambda x: x * Image.new("F", (3, 1), 1).getpixel((0, 0)))(X).tolist() == [1, 2, 3]


def test_names_that_are_computed():
    box = SimpleNamespace(w0=X, w1=X)
    f = kr.jit(lambda box: sum(getattr(box, f"w{i}") for i in range(2)))
    f(box)
    box.w1 = X * 2
    assert_equal(f(box), X * 3)


@pytest.mark.parametrize("kind", [dict, UserDict, list, deque])
def test_containers_in_objects(kind):
    held = kind({0: X}) if kind in (dict, UserDict) else kind([X])
    f, box = kr.jit(lambda box: box.held[0] * 2), SimpleNamespace(held=held)
    f(box)
    held[0] = -X
    assert_equal(f(box), X * -2)


def test_a_dict_of_tensors_that_is_closed_over():
    parameters = {"layer": {"w": X}}
    f = kr.jit(lambda x: x * parameters["layer"]["w"])
    f(X)
    parameters["layer"]["w"] = -X
    assert_equal(f(X), -X * X)


class Stateful:
    def __init__(self):
        self.h, self.count, self.outputs = kr.zeros(3), 0, []
        self.rng, self.ticks = np.random.default_rng(0), itertools.count()

    def rebind(self, x):
        self.h = self.h + x
        return self.h

    def in_place(self, x):
        self.h += x
        return x * 1

    def counted(self, x):
        self.count += 1
        return x * self.count

    def logged(self, x):
        self.outputs.append(x * 2)
        return x * len(self.outputs)

    def noisy(self, x):
        return x + self.rng.random(3, np.float32)

    def ticking(self, x):
        return x * next(self.ticks)

    def wrapped(self, x):
        return SimpleNamespace(y=x * 2)


@pytest.mark.parametrize("name", ["rebind", "in_place", "counted", "logged", "noisy", "ticking"])
def test_a_function_that_changes_its_object_does_so_at_every_call(name):
    ours, eager = Stateful(), Stateful()
    f = kr.jit(getattr(ours, name))
    for i in range(6):
        assert_equal(f(X + i), getattr(eager, name)(X + i))
        assert_equal([ours.h, *ours.outputs], [eager.h, *eager.outputs])
        assert ours.count == eager.count


def test_an_object_as_the_result():
    f = kr.jit(Stateful().wrapped)
    assert [f(X * i).y[0].item() for i in range(5)] == [0, 2, 4, 6, 8]


def test_weights_made_by_the_first_call():
    class Lazy:
        w = None

        @kr.jit
        def __call__(self, x):
            traces.append(1)
            if self.w is None:
                self.w = kr.ones(x.shape) * 2
            return x * self.w

    lazy = Lazy()
    assert [lazy(X)[2].item() for _ in range(5)] == [6] * 5
    assert (len(traces), lazy.w.tolist()) == (2, [2, 2, 2])


def test_an_object_that_never_changes_is_traced_once():
    class Busy(Dense):
        def __call__(self, x):
            with self.lock:
                self.log.debug("%s", self.mode)
                return super().__call__(x) * len(self.words) * vars(self)["me"].gain

    busy = Busy()
    busy.lock, busy.log, busy.me = threading.Lock(), logging.getLogger("busy"), busy
    busy.mode, busy.words = enum.Enum("Mode", "A B").A, {str(i): i for i in range(50_000)}
    f = kr.jit(busy)
    assert [f(X)[0].item() for _ in range(3)] == [25_000] * 3
    assert len(traces) == 1


def test_other_threads_can_use_a_tensor_while_it_is_traced():
    box, seen = SimpleNamespace(w=kr.ones(3)), deque()

    def use():
        seen.append((box.w * 2).tolist())

    @kr.jit
    def f(x):
        thread = threading.Thread(target=use)
        thread.start(), thread.join()
        return x * box.w

    f(X)
    box.w += 1
    assert (f(X).tolist(), seen[-1]) == ([2, 4, 6], [4, 4, 4])
