"""Runs a program on one device, with no randomness, no side effect and no endless loop."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr

# Every uniform number is this. Dropout then keeps all entries, and a mask of 15% takes all.
_UNIFORM = 0.1
# A loop may never meet its condition on made-up numbers.
_MOST_TURNS = 1000
# These say where an array lies.
_PLACEMENTS = ("device_put", "layout_constraint", "pvary", "reshard", "sharding_constraint")


def replay(
    jaxpr: core.Jaxpr, consts: Sequence[jax.Array], inputs: Sequence[jax.Array]
) -> list[jax.Array]:
    """The outputs of `jaxpr`. Raises `NotImplementedError` if they need a call back to Python."""
    return _jaxpr.evaluate(jaxpr, consts, inputs, _apply)


def _apply(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    name = eqn.primitive.name
    if not eqn.outvars:  # Such as `jax.debug.print`.
        return []
    if name in _PLACEMENTS:
        return inputs
    if name in _jaxpr.DRAWS:
        return [_constant_draw(eqn)]
    if name == "while":
        return _bounded_loop(eqn, inputs)
    if _jaxpr.can_rebuild(eqn):
        return _jaxpr.rebuilt(eqn, inputs, _run_inner, list)
    if eqn.effects or "callback" in name:
        raise NotImplementedError(f"{name} is not run on made-up numbers.")
    return _jaxpr.bind(eqn, inputs)


def _run_inner(_: int, inner: core.ClosedJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    return replay(inner.jaxpr, inner.consts, inputs)


def _constant_draw(eqn: core.JaxprEqn) -> jax.Array:
    """Real draws depend on their shape, and so on the size of the document."""
    like = eqn.outvars[0].aval
    assert isinstance(like, jax.core.ShapedArray)
    are_bits = jnp.issubdtype(like.dtype, np.unsignedinteger)
    number = int(_UNIFORM * np.iinfo(like.dtype).max) if are_bits else 1
    return jnp.full(like.shape, np.array(number, like.dtype))


def _bounded_loop(loop: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """A `while` that also carries the number of its turns, last."""
    # Under `jax.vmap` each row has its own condition, and needs its own count.
    shape = loop.params["cond_jaxpr"].out_avals[0].shape

    def run(number: int, inner: core.ClosedJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        results, turns = _run_inner(number, inner, inputs[:-1]), inputs[-1]
        is_condition = number == 1
        return [results[0] & (turns < _MOST_TURNS)] if is_condition else [*results, turns + 1]

    return _jaxpr.rebuilt(loop, inputs, run, lambda carry: [*carry, jnp.zeros(shape, np.int32)])[
        :-1
    ]
