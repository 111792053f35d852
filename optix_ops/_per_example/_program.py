"""A jaxpr with its calls inlined, which can be run for any of its intermediate values."""

import collections
import dataclasses
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from optix_ops._per_example._substitutes import replay


@dataclasses.dataclass(eq=False)
class Value:
    """An array of the program: the result of a step, a constant, or an input of a loop's body."""

    aval: Any
    step: "Step | None" = None
    constant: Any = None
    is_literal: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape


Arrays = MutableMapping[Value, Any]


@dataclasses.dataclass(eq=False)
class Step:
    """One primitive, under the name and with the parameters that a printed jaxpr shows."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    apply: Callable[..., Sequence[Any]]
    has_effects: bool = False
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def add_output(self, aval: Any) -> Value:
        self.outputs.append(Value(aval, self))
        return self.outputs[-1]

    def add_needs(self, needed: set[Value]) -> None:
        """Adds whatever the outputs that are in `needed` depend on."""
        needed.update(self.inputs)

    def run(self, arrays: Arrays, needed: set[Value]) -> None:
        results = self.apply(*_look_up(arrays, self.inputs))
        arrays.update(zip(self.outputs, results, strict=True))


class Carry(NamedTuple):
    """One array that a loop carries. `before` and `after` belong to the body."""

    first: Value
    before: Value
    after: Value
    last: Value


class Loop(Step):
    """A `lax.scan`. It computes only what is needed, and can stack any value of its body."""

    def __init__(self, eqn: core.JaxprEqn, inputs: list[Value]) -> None:
        super().__init__("scan", eqn.params, inputs, replay(eqn), bool(eqn.effects))
        body = eqn.params["jaxpr"]
        # JAX versions spell the counts differently, but only sliced operands lose an axis.
        carried = _count_unsliced(eqn.outvars, body.jaxpr.outvars)
        whole = _count_unsliced(eqn.invars, body.jaxpr.invars)
        fixed = whole - carried
        inner = inputs[:fixed] + [Value(var.aval) for var in body.jaxpr.invars[fixed:]]
        self.body: list[Step] = []
        results = _inline(body.jaxpr, body.consts, inner, self.body)
        outputs = [self.add_output(var.aval) for var in eqn.outvars]
        self.carries = [
            Carry(inputs[fixed + i], inner[fixed + i], results[i], outputs[i])
            for i in range(carried)
        ]
        self.sliced_from = dict(zip(inner[whole:], inputs[whole:], strict=True))
        self.stacked_from = dict(zip(outputs[carried:], results[carried:], strict=True))

    def stacked(self, inner: Value) -> Value:
        """The value outside the loop that holds `inner` of every iteration."""
        if inner in self.sliced_from:
            return self.sliced_from[inner]
        for outer, source in self.stacked_from.items():
            if source is inner:
                return outer
        shape = (self.params["length"], *inner.shape)
        outer = self.add_output(jax.ShapeDtypeStruct(shape, inner.aval.dtype))
        self.stacked_from[outer] = inner
        return outer

    def add_needs(self, needed: set[Value]) -> None:
        needed.update(inner for outer, inner in self.stacked_from.items() if outer in needed)
        size = None
        while size != len(needed):
            size = len(needed)
            for carry in self._live_carries(needed):
                needed.update((carry.first, carry.after))
            _add_needs(self.body, needed)
        needed.update(outer for inner, outer in self.sliced_from.items() if inner in needed)

    def run(self, arrays: Arrays, needed: set[Value]) -> None:
        carries = self._live_carries(needed)
        slices = [inner for inner in self.sliced_from if inner in needed]
        stacks = [outer for outer in self.stacked_from if outer in needed]

        def body(carried: list[Any], sliced: list[Any]) -> tuple[list[Any], list[Any]]:
            names = [carry.before for carry in carries] + slices
            scope = collections.ChainMap(dict(zip(names, carried + sliced, strict=True)), arrays)
            _run(self.body, scope, needed)
            return (
                _look_up(scope, (carry.after for carry in carries)),
                _look_up(scope, (self.stacked_from[outer] for outer in stacks)),
            )

        last, stacked = jax.lax.scan(
            body,
            _look_up(arrays, (carry.first for carry in carries)),
            _look_up(arrays, (self.sliced_from[inner] for inner in slices)),
            **{name: self.params[name] for name in ("length", "reverse", "unroll")},
        )
        arrays.update(zip([carry.last for carry in carries] + stacks, last + stacked, strict=True))

    def _live_carries(self, needed: set[Value]) -> list[Carry]:
        return [carry for carry in self.carries if carry.before in needed or carry.last in needed]


class Program:
    """The steps of a jaxpr that has no arguments."""

    def __init__(self, jaxpr: core.ClosedJaxpr) -> None:
        self._steps: list[Step] = []
        self.outputs = _inline(jaxpr.jaxpr, jaxpr.consts, [], self._steps)

    def evaluate(self, wanted: Sequence[Value]) -> dict[Value, Any]:
        """Runs the steps that `wanted` depends on, and those with side effects."""
        needed = set(wanted)
        _add_needs(self._steps, needed)
        arrays: Arrays = {}
        _run(self._steps, arrays, needed)
        return dict(zip(wanted, _look_up(arrays, wanted), strict=True))


def _inline(
    jaxpr: core.Jaxpr, consts: Sequence[Any], inputs: Sequence[Value], steps: list[Step]
) -> list[Value]:
    """Appends the steps of `jaxpr` applied to `inputs`, and returns its outputs."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = Value(var.aval, constant=const)

    def read(atom: Any) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, constant=atom.val, is_literal=True)
        return values[atom]

    for eqn in jaxpr.eqns:
        results = _inline_equation(eqn, [read(atom) for atom in eqn.invars], steps)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _inline_equation(eqn: core.JaxprEqn, inputs: list[Value], steps: list[Step]) -> list[Value]:
    name, params = eqn.primitive.name, eqn.params
    if name == "jit":
        return _inline(params["jaxpr"].jaxpr, params["jaxpr"].consts, inputs, steps)
    if name == "remat2":
        if params["differentiated"] and params["prevent_cse"]:
            inputs = _behind_barrier(inputs, steps)
        return _inline(params["jaxpr"], [], inputs, steps)
    if name == "scan":
        step: Step = Loop(eqn, inputs)
    else:
        step = Step(name, params, inputs, replay(eqn), bool(eqn.effects))
        for var in eqn.outvars:
            step.add_output(var.aval)
    steps.append(step)
    return step.outputs


def _behind_barrier(inputs: list[Value], steps: list[Step]) -> list[Value]:
    """Stops XLA from keeping what `jax.checkpoint` was asked to compute again."""
    arrays = [x for x in dict.fromkeys(inputs) if type(x.aval) is jax.core.ShapedArray and x.shape]
    steps.append(Step("barrier", {}, arrays, lambda *xs: jax.lax.optimization_barrier(xs)))
    hidden = {x: steps[-1].add_output(x.aval) for x in arrays}
    return [hidden.get(x, x) for x in inputs]


def _count_unsliced(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(o.aval.shape == i.aval.shape for o, i in zip(outer, inner, strict=True))


def _is_needed(step: Step, needed: set[Value]) -> bool:
    return step.has_effects or not needed.isdisjoint(step.outputs)


def _add_needs(steps: Sequence[Step], needed: set[Value]) -> None:
    for step in reversed(steps):
        if _is_needed(step, needed):
            step.add_needs(needed)


def _run(steps: Sequence[Step], arrays: Arrays, needed: set[Value]) -> None:
    for step in steps:
        if _is_needed(step, needed):
            step.run(arrays, needed)


def _look_up(arrays: Arrays, values: Iterable[Value]) -> list[Any]:
    return [arrays[value] if value.constant is None else value.constant for value in values]
