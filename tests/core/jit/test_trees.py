"""Dataclasses, and subclasses of dict, list and tuple, as arguments and results."""

import pickle
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import numpy as np
import pytest

import kernelry as kr

X = kr.asarray([1.0, 2.0, 3.0])


@dataclass
class Layer:
    w: object
    rate: float = 0.5
    sizes: list = field(default_factory=lambda: [3])

    def __call__(self, x):
        return x * self.w * (self.rate if self.rate > 0 else self.sizes[0])


@dataclass(frozen=True, slots=True)
class Stack:
    layers: tuple
    name: str = "stack"

    def __post_init__(self):
        assert len(self.layers) == 2


def test_a_dataclass_has_traced_arrays_and_static_numbers():
    traces = []
    f = kr.jit(lambda layer: traces.append(1) or layer(X))
    assert [f(Layer(X * i))[2].item() for i in range(3)] == [0, 4.5, 9]
    assert len(traces) == 1
    assert f(Layer(np.ones(3, "f"), -1.0)).tolist() == [3, 6, 9]


def test_a_training_step_on_dataclasses():
    def loss(stack):
        return kr.sum(stack.layers[1](stack.layers[0](X)))

    @kr.jit
    def step(stack):
        return kr.tree_map(lambda p, g: p - g, stack, kr.grad(loss)(stack))

    new = step(Stack((Layer(kr.ones(3)), Layer(kr.ones(3) * 2, 2.0))))
    assert [layer.w.tolist() for layer in new.layers] == [[-1, -3, -5], [1, 0, -1]]
    assert (new.name, new.layers[1].rate, new.layers[1].sizes) == ("stack", 2.0, [3])


def test_custom_and_stopped_gradients_of_a_dataclass():
    @kr.custom_grad
    def total(layer):
        return kr.sum(layer.w), lambda dy: replace(layer, w=dy * X)

    assert kr.grad(total)(Layer(X)).w.tolist() == [1, 2, 3]
    assert kr.grad(lambda a: kr.sum(a.w * kr.stop_gradient(a).w))(Layer(X)).w.tolist() == [1, 2, 3]


def test_a_dataclass_without_arrays_is_a_leaf_of_tree_map_and_static_in_jit():
    assert kr.tree_map(lambda layer: layer.rate, [Layer(1), Layer(2, 0.25)]) == [0.5, 0.25]
    assert kr.tree_map(lambda x, layer: layer.rate, [X], [Layer(X)]) == [0.5]
    layer, f = Layer(2), kr.jit(lambda layer: layer(X))
    assert f(layer)[0] == 1
    layer.w = 4
    assert f(layer)[0] == 2


def test_a_dataclass_that_the_function_changes():
    @kr.jit
    def grow(layer):
        layer.w = layer.w * 2
        return kr.sum(layer.w)

    layer = Layer(X)
    assert [grow(layer).item() for _ in range(3)] == [12, 24, 48]


def test_a_dataclass_known_by_identity_may_be_read_by_python():
    @dataclass(eq=False)
    class Picker:
        mask: np.ndarray
        parent: object = None

    picker = Picker(np.array([True, False, True]))
    picker.parent = picker
    f = kr.jit(lambda picker, x: x[picker.parent.mask] * len(np.flatnonzero(picker.mask)))
    assert f(picker, X).tolist() == [2, 6]
    picker.mask[0] = False
    assert f(picker, X).tolist() == [3]


class Scaled(dict):
    def __init__(self, scale, **items):
        super().__init__(items)
        self.scale = scale


class Row(list):
    pass


class Pair(tuple):
    __slots__ = ()


def row(scale):
    made = Row([X])
    made.scale = scale
    return made


@pytest.mark.parametrize("make", [lambda scale: Scaled(scale, w=X), row])
def test_attributes_of_a_subclass(make):
    def f(held):
        return kr.asarray(held.scale) * held["w" if isinstance(held, dict) else 0], held

    jitted = kr.jit(f)
    for scale in (2, 3, 3.0, X, -X, [1, 2, 3], [3, 2, 1], np.float64(0.1)):
        y, returned = jitted(make(scale))
        np.testing.assert_array_equal(y, f(make(scale))[0], strict=True)
        np.testing.assert_array_equal(returned.scale, scale)


def test_grad_and_tree_map_carry_attributes_along():
    held = Scaled(np.arange(3), w=X)
    gradient = kr.grad(lambda held: kr.sum(held["w"] * held.scale))(held)
    assert gradient["w"].tolist() == [0, 1, 2]
    assert kr.tree_map(kr.add, held, gradient).scale is held.scale


class Itself(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(OrderedDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)
        setattr(self, key, value)


@pytest.mark.parametrize("kind", [Itself, Mirrored])
def test_items_that_are_also_attributes(kind):
    gradient = kr.grad(lambda held: kr.sum(held.w * held["w"]))
    for f in (gradient, kr.jit(gradient)):
        found = f(kind(w=X))
        assert (type(found), found.w.tolist(), found["w"].tolist()) == (kind, [2, 4, 6], [2, 4, 6])


class Named(tuple):
    def __init__(self, items):
        self.w, self.doubled = self[0], self[0] * 2


class Logged(dict):
    def __init__(self, **items):
        self.log = []
        self.update(items.items())

    def update(self, pairs):
        for key, value in pairs:
            self[key] = value
            self.log.append(value)


@pytest.mark.parametrize(
    ("held", "read"),
    [(Named([X]), lambda p: p.w + p.doubled), (Logged(w=X), lambda p: p.log[0] * 3)],
)
def test_attributes_that_a_constructor_makes_of_the_items(held, read):
    gradient = kr.grad(lambda p: kr.sum(read(p)))
    for f in (gradient, kr.jit(gradient)):
        assert read(f(held)).tolist() == [9, 9, 9]


def test_fields_that_no_tensor_can_stand_for():
    f = kr.jit(lambda layer: layer.w * len(layer.sizes[0]) * layer.rate.sum())
    masked = np.ma.array([1.0, 2.0], mask=[False, True])
    assert f(Layer(X, masked, np.array(["cat", "dog"]))).tolist() == [3, 6, 9]


def test_a_dataclass_as_a_key():
    @dataclass(eq=False)
    class Part:
        w: object

    a, b = Part(X), Part(X)
    gains = {a: 2}
    f = kr.jit(lambda part: part.w * gains.get(part, 0))
    assert [f(part)[0].item() for part in (b, b, b, a, b)] == [0, 0, 0, 2, 0]
    assert kr.jit(lambda one, other: X * (one is other))(a, a)[0] == 1


def test_a_step_that_changes_a_dataclass_and_another_object():
    @kr.jit
    def step(layer, optimizer):
        optimizer.steps += 1
        optimizer.log.append(kr.sum(layer.w))
        layer.w = layer.w * (1 + optimizer.steps)

    layer, optimizer = Layer(X), SimpleNamespace(steps=0, log=[])
    for _ in range(4):
        step(layer, optimizer)
    assert (layer.w[0].item(), [x.item() for x in optimizer.log]) == (120, [6, 12, 36, 144])


def test_a_draw_that_would_be_repeated_is_refused():
    def f(layer, rng):
        layer.w = layer.w * rng.random()

    with pytest.raises(kr.KernelryError, match="Return the new values"):
        kr.jit(f)(Layer(X), np.random.default_rng(0))


@dataclass(eq=False)
class Constants:
    a: object
    b: object = None


@pytest.mark.parametrize(
    ("held", "read"),
    [
        (Constants(X, np.sqrt(25.0)), lambda c: X * isinstance(c.b, float)),
        (Constants(X, X), lambda c: X * (c.a is c.b)),
        (Constants(np.uint8([1, 2, 3])), lambda c: X * (c.a * 0.1)),
        (Constants(np.ones(3)), lambda c: X * isinstance(c.a, np.ndarray)),
    ],
)
def test_a_dataclass_that_never_changes_looks_as_it_does_outside(held, read):
    np.testing.assert_array_equal(kr.jit(read)(held), read(held), strict=True)


def test_batches_known_by_identity_share_a_plan():
    traces = []
    f = kr.jit(lambda batch: traces.append(1) or X * batch.a)
    assert [f(Constants(np.full(3, i, "f")))[0].item() for i in range(5)] == [0, 1, 2, 3, 4]
    assert len(traces) == 2


def test_fields_that_only_tree_map_reads():
    box = SimpleNamespace(held=Constants(X))
    f = kr.jit(lambda box: kr.tree_map(kr.negative, box.held))
    for box.held.a in (X, X, X, -X):
        assert f(box).a.tolist() == (-box.held.a).tolist()


def test_other_subclasses():
    f = kr.jit(lambda held: held["missing"] + held["pair"][0])
    assert f(defaultdict(lambda: 1, pair=Pair([X])))[0] == 2
    assert f(defaultdict(lambda: 2, pair=Pair([X])))[0] == 3


def test_a_graph_of_such_arguments_can_be_pickled():
    graph = kr.graph.trace(lambda a, b: Layer(a(b["w"]) * b.scale), Layer(X), Scaled(-X, w=X))
    restored = pickle.loads(pickle.dumps(graph))
    assert restored(Layer(-X), Scaled(X * 2, w=X)).w.tolist() == [-1, -8, -27]


def test_a_graph_pickled_in_form_1_takes_the_arguments_that_it_took():
    restore, (_, state) = kr.graph.trace(kr.negative, X).__reduce__()
    leaf = None, None, None
    arguments = tuple, None, ((OrderedDict, ("w",), (leaf,)), (Layer, Layer(2), None))
    graph = restore(1, {**state, "nesting": (arguments, leaf)})
    assert graph(OrderedDict(w=X), Layer(2)).tolist() == [-1, -2, -3]
