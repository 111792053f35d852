"""A jaxpr with its calls inlined, which can be run for any of its intermediate values.

A jaxpr lists equations, and gives only its outputs. Here it becomes a graph, in which each `Value`
points to the `Step` that makes it. So the rules can walk back from a gradient to its factors, and
a run computes only what those depend on. For the gradient of a dense layer:

    y = dot(x, w);   d = cos(y);   gradient = dot(x, d)

`evaluate([x, d], example)` runs the first two steps, and never builds `gradient`. `w` is a constant
of the program, and so is shared. The other four are the example's own.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._per_example._trace._substitutes import replay

# A call with a rule for its derivative stays whole, in case a clipped sum is itself differentiated.
_OPENED = (_jaxpr.CallKind.PLAIN, _jaxpr.CallKind.REMAT)

# A JAX abstract value or a `jax.ShapeDtypeStruct`. JAX's own annotations promise it no shape.
ArrayType = Any


# No repr: it would print every path through the program, of which there are exponentially many.
@dataclasses.dataclass(eq=False, repr=False)
class Value:
    """An array of the program: the result of a step, a constant, or an input.

    Attributes:
      aval: its shape and dtype.
      step: the step that makes it, or None for a constant or an input.
      constant: its array, if the program closes over it, as over the parameters.
      is_literal: whether that constant was written into the jaxpr, and so is known while tracing.
      is_own: whether it may depend on the example. If not, all examples share it.
      notes: what the readers of the program have worked out about it, each under its own key.
    """

    aval: ArrayType
    step: "Step | None" = None
    constant: jax.Array | None = None
    is_literal: bool = False
    is_own: bool = False
    notes: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape


Arrays = MutableMapping[Value, jax.Array]


@dataclasses.dataclass(eq=False, repr=False)
class Step:
    """One primitive, under the name and with the parameters that a printed jaxpr shows."""

    name: str
    params: Mapping[str, Any]
    inputs: list[Value]
    apply: Callable[..., Sequence[jax.Array]]
    has_effects: bool = False
    outputs: list[Value] = dataclasses.field(default_factory=list)

    def add_output(self, aval: ArrayType, *, is_own: bool = False) -> Value:
        self.outputs.append(Value(aval, self, is_own=is_own))
        return self.outputs[-1]

    def mark_own(self) -> None:
        """Marks the outputs that depend on an input that is marked."""
        for output in self.outputs:
            output.is_own = self.has_effects or any(x.is_own for x in self.inputs)

    def add_needs(self, needed: "Needed") -> None:
        """Adds whatever the outputs that are in `needed` depend on."""
        needed.update(self.inputs)

    def run(self, arrays: Arrays, needed: "Needed") -> None:
        """Adds the outputs to `arrays`, which holds the inputs."""
        results = self.apply(*_look_up(arrays, self.inputs))
        arrays.update(zip(self.outputs, results, strict=True))


class Needed(set[Value]):
    """The values that one run must compute, and whether it must have the side effects too."""

    with_effects = True

    def includes(self, step: Step) -> bool:
        return (self.with_effects and step.has_effects) or not self.isdisjoint(step.outputs)


class Barrier(Step):
    """Stops XLA from keeping what `jax.checkpoint` was asked to compute again.

    Each output is one of the inputs and depends on no other, so a weight that passes beside an
    example's data stays shared.
    """

    def __init__(self, inputs: list[Value]) -> None:
        super().__init__("barrier", {}, inputs, jax.lax.optimization_barrier)
        self.input_of = {self.add_output(x.aval): x for x in inputs}

    def mark_own(self) -> None:
        for output, source in self.input_of.items():
            output.is_own = source.is_own

    def add_needs(self, needed: Needed) -> None:
        needed.update([source for output, source in self.input_of.items() if output in needed])

    def run(self, arrays: Arrays, needed: Needed) -> None:
        outputs = [output for output in self.outputs if output in needed]
        results = self.apply(_look_up(arrays, map(self.input_of.__getitem__, outputs)))
        arrays.update(zip(outputs, results, strict=True))


class Carry(NamedTuple):
    """One array that a loop carries. `before` and `after` belong to the body."""

    first: Value  # What the loop starts from.
    before: Value  # What an iteration gets.
    after: Value  # What it hands on.
    last: Value  # What the loop ends with.


class Loop(Step):
    """A `lax.scan`. It computes only what is needed, and can stack any value of its body.

    A scan's inputs are fixed, then carried, then sliced. Its outputs are carried, then stacked.

    Attributes:
      body: the steps of one iteration. They read the fixed inputs directly.
      carries: the arrays that go from one iteration to the next.
      sliced_from: for each slice that the body gets, the whole array outside.
      stacked_from: for each stacked output, the value of the body that it collects.
    """

    def __init__(self, eqn: core.JaxprEqn, inputs: list[Value]) -> None:
        super().__init__("scan", eqn.params, inputs, jax.lax.scan, bool(eqn.effects))
        body, *parts = _jaxpr.loop_parts(eqn, inputs)
        fixed, carried, _ = map(len, parts)
        whole = fixed + carried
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

    def holds(self, value: Value) -> bool:
        """Whether `value` belongs to the body, and so may change from one iteration to the next."""
        is_carried = any(value is carry.before for carry in self.carries)
        return is_carried or value in self.sliced_from or value.step in self.body

    def stacked(self, inner: Value) -> Value:
        """The value outside the loop that holds `inner` of every iteration."""
        if inner in self.sliced_from:
            return self.sliced_from[inner]
        for outer, source in self.stacked_from.items():
            if source is inner:
                return outer
        shape = (self.params["length"], *inner.shape)
        outer = self.add_output(jax.ShapeDtypeStruct(shape, inner.aval.dtype), is_own=inner.is_own)
        self.stacked_from[outer] = inner
        return outer

    def mark_own(self) -> None:
        for inner, outer in self.sliced_from.items():
            inner.is_own = outer.is_own
        for carry in self.carries:
            carry.before.is_own |= carry.first.is_own
        # What is own spreads from carry to carry, one iteration at a time, until nothing changes.
        while True:
            for step in self.body:
                step.mark_own()
            new = [c for c in self.carries if c.after.is_own and not c.before.is_own]
            if not new:
                break
            for carry in new:
                carry.before.is_own = True
        for carry in self.carries:
            carry.last.is_own = carry.before.is_own
        for outer, inner in self.stacked_from.items():
            outer.is_own = inner.is_own

    def add_needs(self, needed: Needed) -> None:
        needed.update(inner for outer, inner in self.stacked_from.items() if outer in needed)
        # A needed carry needs its `after`, which may need another carry: repeat until none is new.
        size = None
        while size != len(needed):
            size = len(needed)
            for carry in self._live_carries(needed):
                needed.update((carry.first, carry.after))
            _add_needs(self.body, needed)
        needed.update(outer for inner, outer in self.sliced_from.items() if inner in needed)

    def run(self, arrays: Arrays, needed: Needed) -> None:
        carries = self._live_carries(needed)
        slices = [inner for inner in self.sliced_from if inner in needed]
        stacks = [outer for outer in self.stacked_from if outer in needed]

        def body(
            carried: list[jax.Array], sliced: list[jax.Array]
        ) -> tuple[list[jax.Array], list[jax.Array]]:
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

    def _live_carries(self, needed: Needed) -> list[Carry]:
        return [carry for carry in self.carries if carry.before in needed or carry.last in needed]


class Program:
    """The steps of a jaxpr whose arguments are one example's arrays."""

    def __init__(self, jaxpr: core.ClosedJaxpr) -> None:
        self._steps: list[Step] = []
        self._inputs = [Value(var.aval, is_own=True) for var in jaxpr.jaxpr.invars]
        self.outputs = _inline(jaxpr.jaxpr, jaxpr.consts, self._inputs, self._steps)
        for step in self._steps:
            step.mark_own()

    def append(self, step: Step, shape: Sequence[int]) -> Value:
        """Adds a last step, whose one result has `shape` and the dtype of its first input."""
        result = step.add_output(jax.ShapeDtypeStruct(tuple(shape), step.inputs[0].aval.dtype))
        step.mark_own()
        self._steps.append(step)
        return result

    def steps_for(self, wanted: Sequence[Value]) -> list[Step]:
        """The steps that `wanted` depends on, those in loops too."""
        needed, steps = self._needed(wanted, with_effects=False), list(self._steps)
        for step in steps:
            steps += step.body if isinstance(step, Loop) else []
        return list(filter(needed.includes, steps))

    def evaluate(
        self, wanted: Sequence[Value], example: Sequence[jax.Array] | None
    ) -> dict[Value, jax.Array]:
        """Runs the steps that `wanted` depends on, and those with side effects.

        With no example there are no side effects, and only shared values can be had.
        """
        arrays = {} if example is None else dict(zip(self._inputs, example, strict=True))
        _run(self._steps, arrays, self._needed(wanted, with_effects=example is not None))
        return dict(zip(wanted, _look_up(arrays, wanted), strict=True))

    def _needed(self, wanted: Sequence[Value], *, with_effects: bool) -> Needed:
        needed = Needed(wanted)
        needed.with_effects = with_effects
        _add_needs(self._steps, needed)
        return needed


def _inline(
    jaxpr: core.Jaxpr, consts: Sequence[jax.Array], inputs: Sequence[Value], steps: list[Step]
) -> list[Value]:
    """Appends the steps of `jaxpr` applied to `inputs`, and returns its outputs."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        values[var] = Value(var.aval, constant=const)

    def read(atom: _jaxpr.Atom) -> Value:
        if isinstance(atom, core.Literal):
            return Value(atom.aval, constant=atom.val, is_literal=True)
        return values[atom]

    for eqn in jaxpr.eqns:
        results = _inline_equation(eqn, [read(atom) for atom in eqn.invars], steps)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _inline_equation(eqn: core.JaxprEqn, inputs: list[Value], steps: list[Step]) -> list[Value]:
    """Appends the steps of one equation, and returns its outputs."""
    name, params = eqn.primitive.name, eqn.params
    if _jaxpr.kind_of_call(eqn) in _OPENED:
        if _jaxpr.needs_barrier(eqn):
            inputs = _behind_barrier(inputs, steps)
        body = _jaxpr.body(eqn)
        return _inline(body.jaxpr, body.consts, inputs, steps)
    if name == "scan":
        step: Step = Loop(eqn, inputs)
    elif name == "optimization_barrier":
        step = Barrier(inputs)
    else:
        step = Step(
            name, params, inputs, functools.partial(_replay, eqn, inputs), bool(eqn.effects)
        )
        for var in eqn.outvars:
            step.add_output(var.aval)
    steps.append(step)
    return step.outputs


def _replay(eqn: core.JaxprEqn, inputs: list[Value], *arrays: jax.Array) -> Sequence[jax.Array]:
    return replay(eqn, [x.is_own for x in inputs], arrays)


def _behind_barrier(inputs: list[Value], steps: list[Step]) -> list[Value]:
    """`inputs`, the arrays among them by way of a new barrier. Scalars are not worth hiding."""
    arrays = [x for x in dict.fromkeys(inputs) if type(x.aval) is jax.core.ShapedArray and x.shape]
    steps.append(Barrier(arrays))
    hidden = dict(zip(arrays, steps[-1].outputs, strict=True))
    return [hidden.get(x, x) for x in inputs]


def _add_needs(steps: Sequence[Step], needed: Needed) -> None:
    for step in reversed(steps):
        if needed.includes(step):
            step.add_needs(needed)


def _run(steps: Sequence[Step], arrays: Arrays, needed: Needed) -> None:
    for step in steps:
        if needed.includes(step):
            step.run(arrays, needed)


def _look_up(arrays: Arrays, values: Iterable[Value]) -> list[jax.Array]:
    return [arrays[value] if value.constant is None else value.constant for value in values]
