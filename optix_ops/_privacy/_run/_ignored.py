"""Finds the leaves that the inner optimizer freezes: their updates owe nothing to their gradients.

One step is traced, and each variable gets the set of inputs that it depends on. What goes into the
state comes back as an input of the next step, so those sets are then followed around until they
stop growing. For momentum on `a`, and `optax.set_to_zero` on `b`:

    trace_a'  = grad_a + 0.9 * trace_a      {grad_a, trace_a}
    update_a  = -0.1 * trace_a'             {grad_a, trace_a}
    update_b  = zeros                       {}                     ignored

A product with a constant 0, such as a learning rate, depends on nothing either. Wherever it cannot
be told, a result depends on all operands, so no leaf is taken for ignored that is not.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._documents import fits_numpy
from optix_ops._trees import PyTree, is_array, is_number_array, take

# (gradients, state, other arguments) -> (updates, state)
Update = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]
# These leave an array of zeros as one, and likewise an array of True.
_KEEPS_CONSTANTS = ("broadcast_in_dim", "convert_element_type", "copy", "neg", "pvary", "reshape")


class _Sources(NamedTuple):
    """What is known of a variable.

    Attributes:
      inputs: has bit i set if it depends on input i of the program.
      constant: False if it is all zeros, True if it is all True, and else `None`.
    """

    inputs: int = 0
    constant: bool | None = None


class Use(NamedTuple):
    """What an optimizer does with its gradient.

    Attributes:
      is_ignored: for each leaf, whether its update cannot depend on it.
      is_read: whether anything at all is computed from any leaf.
    """

    is_ignored: list[bool]
    is_read: bool


def use_of(update: Update, gradients: PyTree, state: PyTree, others: PyTree) -> Use | None:
    """`None` if `update` cannot be traced, or gives another tree than that of `gradients`."""
    # All numbers are traced, since one that is 0 now need not be at the next step.
    (state, fill_state), (others, fill_others) = (
        take(state, _is_traceable),
        take(others, _is_traceable),
    )

    def step(gradients: PyTree, state: PyTree, others: PyTree) -> tuple[PyTree, PyTree]:
        updates, new_state = update(gradients, fill_state(state), fill_others(others))
        return updates, take(new_state, _is_traceable)[0]

    try:
        program, (updates, _) = jax.make_jaxpr(step, return_shape=True)(gradients, state, others)
    except Exception:  # It may work only outside `jax.jit`. A real error comes again in the step.
        return None
    if jax.tree.structure(updates) != jax.tree.structure(gradients):  # type: ignore[operator]
        return None

    leaves, stored = jax.tree.leaves(gradients), len(jax.tree.leaves(state))
    inputs = [_Sources(1 << i) for i in range(len(program.in_avals))]
    results = [x.inputs for x in _follow(program, inputs)]
    of_updates, of_state = results[: len(leaves)], results[len(leaves) :]
    if len(of_state) != stored:  # The state changes its tree, so any part may become any other.
        of_state = [_union(of_state)] * stored
    is_ignored = [
        np.size(x) > 0 and not _reaches(1 << i, sources, of_state, len(leaves))
        for i, (x, sources) in enumerate(zip(leaves, of_updates, strict=True))
    ]
    jaxpr = program.jaxpr
    operands = [*jaxpr.outvars, *(x for eqn in jaxpr.eqns for x in eqn.invars)]
    is_read = not set(map(id, jaxpr.invars[: len(leaves)])).isdisjoint(map(id, operands))
    return Use(is_ignored, is_read)


def _is_traceable(x: object) -> bool:
    return is_array(x) or isinstance(x, float)


def _reaches(gradient: int, sources: int, of_state: Sequence[int], first_of_state: int) -> bool:
    """Whether `gradient` is among `sources`, or gets there from an earlier step by the state."""
    while not sources & gradient:
        earlier = (x for i, x in enumerate(of_state, first_of_state) if sources >> i & 1)
        if (grown := sources | _union(list(earlier))) == sources:
            return False
        sources = grown
    return True


def _follow(program: core.ClosedJaxpr, inputs: Sequence[_Sources]) -> list[_Sources]:
    jaxpr = program.jaxpr
    given = [*map(_of_constant, program.consts), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[_jaxpr.Atom]) -> list[_Sources]:
        return [_of_constant(x.val) if isinstance(x, core.Literal) else known[x] for x in atoms]

    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _of_results(eqn, read(eqn.invars)), strict=True))
    return read(jaxpr.outvars)


def _of_results(eqn: core.JaxprEqn, inputs: Sequence[_Sources]) -> list[_Sources]:
    name, constants = eqn.primitive.name, [x.constant for x in inputs]
    if _jaxpr.kind_of_call(eqn):
        return _follow(_jaxpr.body(eqn), inputs)
    if name == "cond":
        branches = [_follow(branch, inputs[1:]) for branch in eqn.params["branches"]]
        return [_choice(inputs[0], cases) for cases in zip(*branches, strict=True)]
    if name == "select_n":
        return [_choice(inputs[0], inputs[1:])]
    if name in _KEEPS_CONSTANTS and constants[0] is not None:
        return [inputs[0]]
    if (name == "mul" and False in constants) or (name == "div" and constants[0] is False):
        return [_Sources(constant=False)]
    return [_Sources(_union([x.inputs for x in inputs]))] * len(eqn.outvars)


def _choice(which: _Sources, cases: Sequence[_Sources]) -> _Sources:
    if which.constant is not None and len(cases) == 2:
        return cases[which.constant]
    if all(case.constant is False for case in cases):
        return cases[0]
    return _Sources(_union([x.inputs for x in (which, *cases)]))


def _of_constant(x: PyTree) -> _Sources:
    if isinstance(x, jax.Array) and not (is_number_array(x) and fits_numpy(x)):
        return _Sources()
    values = np.asarray(x)
    if values.dtype == bool and values.all():
        return _Sources(constant=True)
    return _Sources() if values.any() else _Sources(constant=False)


def _union(sets: Sequence[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)
