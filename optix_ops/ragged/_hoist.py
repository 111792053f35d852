"""A scan that takes the derivatives of its cell's weights out of the loop.

The gradient of `lax.scan` adds a weight-sized array to a running sum at every step. With few lanes
that costs more than the step's arithmetic, and for an embedding table far more. Here each use of a
large weight, `f(factor, W)`, has a nudge of zero added to it. Changing `W` by `dW` is the same as
nudging by `f(factor, dW)`, which is one operation on many steps together, and so is its transpose.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from optix_ops.ragged import _program
from optix_ops.ragged._cells import Cell
from optix_ops.ragged._weights import Use, moves

Step = Callable[[Cell, Any, Any], tuple[Any, Any]]

# Enough rows for an efficient product, and few enough that their nudges stay in cache.
_CHUNK_ROWS = 256
# The gradient redoes these and stores the rest, since fresh memory costs more than they do.
_CHEAP = frozenset(
    {"add", "add_any", "sub", "mul", "neg", "integer_pow", "select_n", "convert_element_type"}
    | {"broadcast_in_dim", "reshape", "slice", "split", "squeeze", "transpose"}
)


def hoisted_scan(
    step: Step, cell: Cell, example: tuple[Any, Any], init: Any, xs: Any
) -> tuple[Any, Any]:
    """The values and derivatives of `lax.scan(partial(step, jax.vmap(cell)), init, xs)`.

    Args:
        step: Calls its first argument once, and closes over no traced value.
        cell: The function whose weights are hoisted.
        example: Arguments of `cell`, for their types.
        init: The loop's carry.
        xs: Arrays of shape (steps, lanes, ...).
    """
    traced, shapes = jax.make_jaxpr(cell, return_shape=True)(*example)
    # Effects must happen once a step, and JAX cannot batch a `custom_vjp` inside a `custom_jvp`.
    if traced.effects or _program.contains(traced.jaxpr, "custom_vjp_call"):
        return jax.lax.scan(functools.partial(step, jax.vmap(cell)), init, xs)
    closed = _program.inlined(traced, jax.tree.leaves(example))
    jaxpr = closed.jaxpr
    eqns, invariant = _program.split(jaxpr.eqns, jaxpr.invars)
    fixed = _program.run(invariant, dict(zip(jaxpr.constvars, closed.consts, strict=True)))
    used = _program.variables([*(atom for eqn in eqns for atom in eqn.invars), *jaxpr.outvars])
    constants = {var: i for i, var in enumerate(var for var in used if var in fixed)}
    steps, lanes = jax.tree.leaves(xs)[0].shape[:2]
    uses = {id(eqn): use for eqn in eqns if (use := Use.find(eqn, constants, lanes))}

    # The derivative's rule outlives this trace, so it must not hold `jaxpr` and its tracers.
    arguments, outputs = [*constants, *jaxpr.invars], jaxpr.outvars

    def nudged_cell(
        bound: Any, values: Any, nudges: Any, carry: Any, row: Any
    ) -> tuple[Any, dict[int, jax.Array]]:
        factors: dict[int, jax.Array] = {}

        def apply(eqn: core.JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
            if (key := id(eqn)) not in uses:
                return _program.apply(eqn, args)
            own = uses[key].factors(args)
            if key not in nudges:
                return [bound[key](own)]
            factors.update(zip(uses[key].keys, own, strict=True))
            return [bound[key](own) + nudges[key]]

        inputs = zip(arguments, jax.tree.leaves((values, carry, row)), strict=True)
        results = _program.read(_program.run(eqns, dict(inputs), apply), outputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results), factors

    run = functools.partial(_loop(step, nudged_cell, uses), _program.read(fixed, constants))
    sizes = (n for n in range(-(-_CHUNK_ROWS // lanes), steps) if steps % n == 0)
    chunk = next(sizes, steps)
    if not uses or chunk == steps:
        return run(init, xs)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(steps // chunk, chunk, *leaf.shape[1:]), xs)
    carry, ys = jax.lax.scan(run, init, chunks)
    return carry, merge_leading_axes(ys)


def merge_leading_axes(tree: Any) -> Any:
    """Makes one axis of the first two."""
    return jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), tree)


def _loop(
    step: Step, nudged_cell: Callable[..., tuple[Any, Any]], uses: dict[int, Use]
) -> Callable[[Any, Any, Any], tuple[Any, Any]]:
    """The scan as a function of `(constants, init, xs)`, with its own rule for the derivative."""

    def nudged(weights: Any, nudges: Any, constants: Any, init: Any, xs: Any) -> tuple[Any, Any]:
        bound = {key: use.bind(weights[use.weight]) for key, use in uses.items()}
        cell = jax.vmap(functools.partial(nudged_cell, bound, constants))

        def body(carry: Any, inputs: Any) -> tuple[Any, Any]:
            (x, nudges), factors = inputs, {}

            def lanes(states: Any, rows: Any) -> tuple[Any, Any]:
                results, found = cell(nudges, states, rows)
                factors.update(found)
                return results

            carry, y = step(lanes, carry, x)
            return carry, (y, factors)

        lean = jax.checkpoint(body, prevent_cse=False, policy=_worth_storing)
        carry, (ys, factors) = jax.lax.scan(lean, init, (xs, nudges))
        return (carry, ys), merge_leading_axes(factors)

    @jax.custom_jvp
    def run(constants: Any, init: Any, xs: Any) -> tuple[Any, Any]:
        return nudged(constants, {}, constants, init, xs)[0]

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def run_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        (weights, _, xs), changes = primals, tangents[0]
        leaves, tree = jax.tree.flatten(primals)
        moving = {i: leaf for i, leaf in enumerate(jax.tree.leaves(tangents)) if moves(leaf)}

        def moved(nudges: Any, new: Any) -> tuple[Any, Any]:
            args = jax.tree.unflatten(tree, [new.get(i, leaf) for i, leaf in enumerate(leaves)])
            return nudged(weights, nudges, *args)

        grid = jax.tree.leaves(xs)[0].shape[:2]
        trained = {key: use for key, use in uses.items() if moves(changes[use.weight])}
        zeros = {key: use.zeros(grid) for key, use in trained.items()}
        results, linear, factors = jax.linearize(
            moved, zeros, {i: leaves[i] for i in moving}, has_aux=True
        )
        nudges = {
            key: use.change(factors, weights[use.weight], changes[use.weight])
            for key, use in trained.items()
        }
        nudges = jax.tree.map(lambda nudge, zero: nudge.reshape(zero.shape), nudges, zeros)
        return results, linear(nudges, moving)

    return run


def _worth_storing(primitive: core.Primitive, *_: Any, **__: Any) -> bool:
    return primitive.name not in _CHEAP
