"""Finds the random draws of an example's program whose keys owe nothing to the example.

Such a draw is *loose*: mapped over a batch, it gives all examples the same numbers. To find them,
every variable gets the set of things that it depends on, equation by equation:

    key  = fold_in(KEY, step)        nothing
    mask = random_bits(key)          the draw at this place, which is loose
    y    = select_n(mask, 0, x)      the example. Here that draw meets its data

Only values count, and not which branch is taken or how long a loop runs. A backward pass gets its
keys out of the branches of the forward pass, and the two must agree on what is loose.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend import core, source_info_util

from optix_ops import _jaxpr

# The way to an equation: its number, and if it has programs inside, the program's number, and so
# on. No object can stand for it, since JAX gives all calls of one function the same body.
Place = tuple[int, ...]
# A draw that meets the data in one of these is a mask or noise. In a product it is a fixed weight.
ENTRY_BY_ENTRY = ("add", "sub", "mul", "div", "select_n")


class _Iteration(NamedTuple):
    """What differs between the iterations of a scan depends on this."""

    place: Place
    length: int


_EXAMPLE = "the example"
# Some of `_EXAMPLE`, iterations, and loose draws.
_Sources = frozenset["str | _Iteration | Draw"]


@dataclasses.dataclass(eq=False)
class Draw:
    """A loose draw.

    Attributes:
      line: where the program asks for it.
      calls: the names of the functions of JAX that it is made in, such as `_bernoulli`.
      shape: that of its result.
      numbers: how many different ones it gives, over all iterations of the scans around it.
      meets_data_in: the primitive in which it first meets something of the example, if it does.
    """

    line: str
    calls: tuple[str, ...]
    shape: tuple[int, ...]
    numbers: int = 0
    meets_data_in: str | None = None


class _Scope(NamedTuple):
    """Where a program is. Inside a function of JAX, `caller` is the equation that called it."""

    place: Place = ()
    caller: core.JaxprEqn | None = None
    calls: tuple[str, ...] = ()

    def inside(self, eqn: core.JaxprEqn, number: int, program: core.Jaxpr) -> "_Scope":
        place = (*self.place, number)
        if _jaxpr.is_function_of_jax(eqn, program):
            return _Scope(place, self.caller or eqn, (*self.calls, eqn.params["name"]))
        return self._replace(place=place)


def loose_draws(jaxpr: core.Jaxpr) -> dict[Place, Draw]:
    """The loose draws in the order of the program, all of whose inputs are the example's."""
    if not any(eqn.primitive.name in _jaxpr.DRAWS for eqn in _jaxpr.with_inner(jaxpr.eqns)):
        return {}
    search = _Search()
    search.program(jaxpr, [frozenset([_EXAMPLE])] * len(jaxpr.invars), _Scope())
    return search.draws


class _Search:
    """Each method takes the sources of some inputs, and gives those of the outputs."""

    def __init__(self) -> None:
        self.draws: dict[Place, Draw] = {}

    def program(
        self, jaxpr: core.Jaxpr, inputs: Sequence[_Sources], scope: _Scope
    ) -> list[_Sources]:
        known = dict(zip(jaxpr.invars, inputs, strict=True))

        def read(atoms: Sequence[_jaxpr.Atom]) -> list[_Sources]:
            none: _Sources = frozenset()
            return [known.get(x, none) if isinstance(x, core.Var) else none for x in atoms]

        for number, eqn in enumerate(jaxpr.eqns):
            here = scope._replace(place=(*scope.place, number))
            known.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars), here), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: core.JaxprEqn, inputs: list[_Sources], here: _Scope) -> list[_Sources]:
        name, programs = eqn.primitive.name, _jaxpr.inner_programs(eqn)
        if name in _jaxpr.DRAWS:
            return [self._draw(eqn, inputs, here)] * len(eqn.outvars)
        if name == "optimization_barrier":  # Each output is one of the inputs.
            return inputs
        if name in ("scan", "while"):
            return self._loop(eqn, inputs, here)
        if name in ("cond", "shard_map", "custom_vmap_call") or _jaxpr.kind_of_call(eqn):
            operands = inputs[1:] if name == "cond" else inputs
            results = [
                self.program(program, operands, here.inside(eqn, number, program))
                for number, program in enumerate(programs)
            ]
            return [_union(column) for column in zip(*results, strict=True)]
        sources = _union(inputs)
        for number, program in enumerate(programs):
            self.program(
                program, [sources] * len(program.invars), here.inside(eqn, number, program)
            )
        if _EXAMPLE in sources:
            for draw in (x for x in sources if isinstance(x, Draw)):
                draw.meets_data_in = draw.meets_data_in or name
            sources = frozenset([_EXAMPLE])  # Nothing else about it matters any more.
        return [sources] * len(eqn.outvars)

    def _draw(self, eqn: core.JaxprEqn, inputs: list[_Sources], here: _Scope) -> _Sources:
        key = inputs[0]
        if _EXAMPLE in key:
            self.draws.pop(here.place, None)  # An earlier round of a loop took it for loose.
            return frozenset([_EXAMPLE])
        if here.place not in self.draws:
            line = source_info_util.summarize((here.caller or eqn).source_info)
            shape = getattr(eqn.outvars[0].aval, "shape", ())
            self.draws[here.place] = Draw(line, here.calls, shape)
        draw = self.draws[here.place]
        # A scan repeats the same numbers, unless the key changes.
        lengths = [x.length for x in key if isinstance(x, _Iteration)]
        draw.numbers = math.prod([*lengths, *draw.shape])
        return _union(inputs) | {draw}

    def _loop(self, eqn: core.JaxprEqn, inputs: list[_Sources], here: _Scope) -> list[_Sources]:
        body, fixed, carried, sliced = _jaxpr.loop_parts(eqn, inputs)
        iteration = frozenset([_Iteration(here.place, eqn.params.get("length", 1))])
        carried, sliced = ([x | iteration for x in part] for part in (carried, sliced))
        # Sources spread from carry to carry, one iteration at a time, until nothing changes.
        while True:
            inside = here.inside(eqn, 0, body.jaxpr)
            results = self.program(body.jaxpr, fixed + carried + sliced, inside)
            spread = [before | after for before, after in zip(carried, results, strict=False)]
            if spread == carried:
                break
            carried = spread
        if test := eqn.params.get("cond_jaxpr"):
            operands = inputs[: eqn.params["cond_nconsts"]] + carried
            self.program(test.jaxpr, operands, here.inside(eqn, 1, test.jaxpr))
        return [x - iteration for x in carried + results[len(carried) :]]


def _union(sets: Sequence[_Sources]) -> _Sources:
    none: _Sources = frozenset()
    return none.union(*sets)
