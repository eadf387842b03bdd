"""Graph models with loops and branches, from one description in either of TensorFlow's forms.

    g = Builder("frames")
    x = g.input("x", [3])
    (y,) = g.loop(lambda v: g.Less(g.Sum(v, 0), 9.0), lambda v: [g.AddV2(v, v)], x)

An operand is a value's name, or else a constant. As in TensorFlow, what a body uses from around it
comes in through an Enter or a Switch, or as one more argument of its function.
"""

from functools import partial
from itertools import count

from support.tfjs.graph_models import node, placeholder, write

FORMS = ("frames", "functions")
_OUTPUTS = {
    "TopKV2": ("values", "indices"),
    "TensorArrayV3": ("handle", "flow"),
    "TensorListPopBack": ("output_handle", "tensor"),
}


class _Scope:
    """`bring(value)` gives the name under which a value from around it is known inside."""

    def __init__(self, nodes, bring, pivot=None):
        self.nodes, self.bring, self.pivot = nodes, bring, pivot
        self.names = {}


class Builder:
    def __init__(self, form):
        self.form, self.nodes, self.weights, self.functions = form, [], {}, []
        self._scopes, self._numbers = [_Scope(self.nodes, None)], count()

    def __getattr__(self, op):
        return partial(self.add, op)

    def input(self, name, shape, dtype="float32"):
        self.nodes.append(placeholder(name, shape, dtype))
        return self._own(name)

    def add(self, op, *operands, outputs=1, **attrs):
        inputs = [self._inside(x, len(self._scopes) - 1) for x in operands]
        made = [*map(self._own, self._node(self._scopes[-1], op, inputs, outputs, attrs))]
        return made[0] if outputs == 1 else made

    def parts(self, y):
        """The nodes, the weights, and the library. The output is `y`."""
        return [*self.nodes, node("y", "Identity", y)], self.weights, {"function": self.functions}

    def written(self, folder, y):
        return write_parts(folder, *self.parts(y))

    def loop(self, holds, step, *first):
        if self.form == "functions":
            return self._holder("While", [], first, {"cond": lambda *v: [holds(*v)], "body": step})
        outer, frame = self._scopes[-1], f"frame{next(self._numbers)}"

        def enter(x, **attrs):
            return self._node(outer, "Enter", [x], 1, {"frame_name": frame, **attrs})[0]

        entered = [enter(self.Identity(x)) for x in first]
        self._scopes.append(scope := _Scope(self.nodes, partial(enter, is_constant=True)))
        merges = [self._node(scope, "Merge", [x, f"{x}/next"])[0] for x in entered]
        scope.pivot = merges[0]
        test = self.LoopCond(holds(*map(self._own, merges)))
        switches = [self.Switch(x, test, outputs=2) for x in merges]
        state = [self.Identity(going) for _, going in switches]
        scope.pivot = state[0]
        for x, following in zip(entered, [*map(self.Identity, step(*state))], strict=True):
            self.nodes.append(node(f"{x}/next", "NextIteration", following, f"^{scope.pivot}"))
        self._scopes.pop()
        return [self._own(self._node(outer, "Exit", [ended])[0]) for ended, _ in switches]

    def cond(self, predicate, then, other):
        if self.form == "functions":
            return self._holder("If", [predicate], [], {"then_branch": then, "else_branch": other})
        outer, predicate, sides = self._scopes[-1], self.Identity(predicate), []

        def switched(side, x):
            return self._node(outer, "Switch", [x, predicate], 2)[side]

        for side, function in enumerate((other, then)):
            pivot = self._node(outer, "Identity", [switched(side, predicate)])[0]
            self._scopes.append(_Scope(self.nodes, partial(switched, side), pivot))
            sides.append([*map(self.Identity, function())])
            self._scopes.pop()
        return [self._own(self._node(outer, "Merge", two)[0]) for two in zip(*sides, strict=True)]

    def called(self, function, *operands):
        return self._holder("StatefulPartitionedCall", [], operands, {"f": function})

    def _holder(self, op, before, operands, functions):
        captured, attrs, made = {}, {}, []
        arguments = [f"arg{next(self._numbers)}" for _ in operands]
        for key, function in functions.items():
            name = f"{key}{next(self._numbers)}"
            scope = _Scope([], lambda x: captured.setdefault(x, f"arg{next(self._numbers)}"))
            self._scopes.append(scope)
            results = [*map(self.Identity, function(*map(self._own, arguments)))]
            self._scopes.pop()
            attrs[key] = {"func": {"name": name}}
            made.append((key, name, scope.nodes, results))
        for key, name, nodes, own in made:
            results = [*own, *(captured.values() if key == "body" else ())]
            ret = {f"out{i}": y for i, y in enumerate(results)}
            halves = {"inputArg": [*arguments, *captured.values()], "outputArg": ret}
            signature = {k: [{"name": x, "type": "DT_FLOAT"} for x in v] for k, v in halves.items()}
            entry = {"signature": {"name": name, **signature}, "nodeDef": nodes, "ret": ret}
            self.functions.append(entry)
        inputs = [
            *(self._inside(x, len(self._scopes) - 1) for x in (*before, *operands)),
            *captured,
        ]
        return [*map(self._own, self._node(self._scopes[-1], op, inputs, len(made[-1][3]), attrs))]

    def _own(self, name):
        self._scopes[-1].names[name] = name
        return name

    def _inside(self, operand, depth):
        scope = self._scopes[depth]
        if not isinstance(operand, str):
            self.weights[name := f"constant{next(self._numbers)}"] = operand
            scope.nodes.append(node(name, "Const", *([f"^{scope.pivot}"] if scope.pivot else [])))
            return name if scope.nodes is self.nodes else f"{name}:output:0"
        if operand not in scope.names:
            scope.names[operand] = scope.bring(self._inside(operand, depth - 1))
        return scope.names[operand]

    def _node(self, scope, op, inputs, outputs=1, attrs=None):
        name = f"{op}{next(self._numbers)}"
        scope.nodes.append(node(name, op, *inputs, **attrs or {}))
        if scope.nodes is self.nodes:
            return [name, *(f"{name}:{i}" for i in range(1, outputs))]
        if op in _OUTPUTS:
            return [f"{name}:{output}:0" for output in _OUTPUTS[op][:outputs]]
        return [f"{name}:output:{i}" for i in range(outputs)]


def write_parts(folder, nodes, weights, library):
    def edit(document):
        document["modelTopology"] |= {"node": nodes, "library": library}

    return write(folder, nodes, weights, edit, signature={"outputs": {"y": {"name": "y:0"}}})
