"""A scan that takes the derivatives of its cell's weights out of the loop.

The gradient of `lax.scan` adds a weight-sized array to a running sum at every step. With few lanes
that costs more than the step's arithmetic, and for an embedding table far more. Here each use of a
large weight, `f(factor, W)`, has a nudge of zero added to it. Changing `W` by `dW` is the same as
nudging by `f(factor, dW)`, which is one operation on many steps together, and so is its transpose.

Take `h = tanh(h @ W)` with `W` of shape (512, 512), for 32 steps in 8 lanes. The loop runs
`h = tanh(h @ W + nudge[t])`, and stores the factors `h`, of shape (32 * 8, 512). Its gradient gives
the nudges' cotangents, of the same shape. One product of the two is the gradient of `W`, where
`lax.scan` makes 32 arrays of that size and adds them up.
"""

import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._documents import merge_first_axes
from optix_ops._trees import PyTree
from optix_ops.ragged import _program
from optix_ops.ragged._cells import Cell, refuse_shared_draws
from optix_ops.ragged._weights import BoundUse, Use, is_perturbed

# `step(cell, carry, x)` gives the new carry and `y`, by a cell that takes all lanes at once.
Body = Callable[[Cell, PyTree, PyTree], tuple[PyTree, PyTree]]
# A loop's last carry, and its stacked outputs.
Results = tuple[PyTree, PyTree]
# By the `id` of a use's equation.
Nudges = dict[int, jax.Array]
# By the keys in `Use.keys`.
Factors = dict[int, jax.Array]
# The transposes of the matrices, by their places among the constants.
Flipped = dict[int, jax.Array]
# For one lane: `(uses, constants, nudges, carry, row)` gives the cell's results and its factors.
NudgedCell = Callable[
    [Mapping[int, BoundUse], list[jax.Array], Nudges, PyTree, PyTree], tuple[Results, Factors]
]

# Enough rows for an efficient product, and few enough that their nudges stay in cache.
_CHUNK_ROWS = 256
# The gradient redoes these and stores the rest, since fresh memory costs more than they do.
_CHEAP = frozenset(
    {"add", "add_any", "sub", "mul", "neg", "integer_pow", "one_minus_square", "select_n"}
    | {
        "convert_element_type",
        "broadcast_in_dim",
        "reshape",
        "slice",
        "split",
        "squeeze",
        "transpose",
    }
)


def hoisted_scan(
    step: Body, cell: Cell, example: tuple[PyTree, PyTree], init: PyTree, xs: PyTree
) -> Results:
    """The values and derivatives of `lax.scan(partial(step, jax.vmap(cell)), init, xs)`.

    Args:
        step: Calls its first argument once, and closes over no traced value.
        cell: The function whose weights are hoisted.
        example: Arguments of `cell`, for their types.
        init: The loop's carry.
        xs: Arrays of shape (steps, lanes, ...).
    """
    traced, shapes = jax.make_jaxpr(cell, return_shape=True)(*example)
    refuse_shared_draws(traced.jaxpr)
    calls = map(_jaxpr.kind_of_call, _jaxpr.with_inner(traced.eqns))
    # Effects must happen once a step, and JAX cannot batch a `custom_vjp` inside a `custom_jvp`.
    if traced.effects or _jaxpr.CallKind.CUSTOM_VJP in calls:
        return jax.lax.scan(functools.partial(step, jax.vmap(cell)), init, xs)
    # The other kinds of call stay whole, since they say how to differentiate.
    closed = _jaxpr.inlined(traced, {_jaxpr.CallKind.PLAIN})
    jaxpr = closed.jaxpr

    # What depends on neither carry nor row, such as a cast weight, is computed once. The part of it
    # that the steps read are the loop's constants, and some of those are weights.
    eqns, invariant = _program.split(jaxpr.eqns, jaxpr.invars)
    fixed = _jaxpr.run(invariant, dict(zip(jaxpr.constvars, closed.consts, strict=True)))
    used = _program.variables([*(atom for eqn in eqns for atom in eqn.invars), *jaxpr.outvars])
    constants = {var: i for i, var in enumerate(var for var in used if var in fixed)}
    steps, lanes = jax.tree.leaves(xs)[0].shape[:2]
    uses = {id(eqn): use for eqn in eqns if (use := Use.find(eqn, constants, lanes))}

    # The derivative's rule outlives this trace, so it must not hold `jaxpr` and its tracers.
    arguments, outputs = [*constants, *jaxpr.invars], jaxpr.outvars

    def nudged_cell(
        bound: Mapping[int, BoundUse],
        values: list[jax.Array],
        nudges: Nudges,
        carry: PyTree,
        row: PyTree,
    ) -> tuple[Results, Factors]:
        factors: Factors = {}

        def apply(eqn: core.JaxprEqn, args: Sequence[jax.Array]) -> Sequence[jax.Array]:
            if (key := id(eqn)) not in uses:
                return _jaxpr.bind(eqn, args)
            own = uses[key].factors(args)
            if key not in nudges:  # No derivative is taken with respect to this weight.
                return [bound[key](own)]
            factors.update(zip(uses[key].keys, own, strict=True))
            return [bound[key](own) + nudges[key]]

        inputs = zip(arguments, jax.tree.leaves((values, carry, row)), strict=True)
        results = _jaxpr.read(_jaxpr.run(eqns, dict(inputs), apply), outputs)
        return jax.tree.unflatten(jax.tree.structure(shapes), results), factors

    values = _jaxpr.read(fixed, constants)
    # Here, or the gradient would make and store them anew for each chunk.
    flipped = {
        use.weight: values[use.weight].T for use in uses.values() if use.summed_axis is not None
    }
    run = functools.partial(_loop(step, nudged_cell, uses), values, flipped)
    chunk = _steps_in_a_chunk(steps, lanes)
    if not uses or chunk == steps:
        return run(init, xs)
    chunks = jax.tree.map(lambda leaf: leaf.reshape(steps // chunk, chunk, *leaf.shape[1:]), xs)
    carry, ys = jax.lax.scan(run, init, chunks)
    return carry, merge_first_axes(ys)


def _steps_in_a_chunk(steps: int, lanes: int) -> int:
    """The least divisor of `steps` that gives `_CHUNK_ROWS` rows: 48 for 96 steps in 6 lanes."""
    least = -(-_CHUNK_ROWS // lanes)
    return next((n for n in range(least, steps) if steps % n == 0), steps)


def _loop(
    step: Body, nudged_cell: NudgedCell, uses: Mapping[int, Use]
) -> Callable[[list[jax.Array], Flipped, PyTree, PyTree], Results]:
    """The scan as a function of `(constants, flipped, init, xs)`, with its own derivative."""

    def nudged(
        weights: list[jax.Array],
        flipped: Flipped,
        nudges: Nudges,
        constants: list[jax.Array],
        init: PyTree,
        xs: PyTree,
    ) -> tuple[Results, Factors]:
        """`weights` and `constants` are the same arrays, but the uses read the first.

        So a derivative with respect to `constants` has only what does not go through a use.
        """
        bound = {
            key: use.bind(weights[use.weight], flipped.get(use.weight)) for key, use in uses.items()
        }
        cell = jax.vmap(functools.partial(nudged_cell, bound, constants))

        def body(carry: PyTree, inputs: tuple[PyTree, Nudges]) -> tuple[PyTree, PyTree]:
            (x, nudges), factors = inputs, {}

            def lanes(states: PyTree, rows: PyTree) -> Results:
                # A copy is not `_CHEAP`, so the gradient stores these states. It would otherwise
                # store all that `step` chose them from, and choose again. `checkpoint_name` would
                # say so better, but with `jax_remat3` it cannot be mapped in jax 0.10.
                results, found = cell(nudges, jax.tree.map(jnp.copy, states), rows)
                factors.update(found)  # `step` knows nothing of factors, so they go around it.
                return results

            carry, y = step(lanes, carry, x)
            return carry, (y, factors)

        lean = jax.checkpoint(body, prevent_cse=False, policy=_worth_storing)
        carry, (ys, factors) = jax.lax.scan(lean, init, (xs, nudges))
        return (carry, ys), merge_first_axes(factors)

    @jax.custom_jvp
    def run(constants: list[jax.Array], flipped: Flipped, init: PyTree, xs: PyTree) -> Results:
        return nudged(constants, flipped, {}, constants, init, xs)[0]

    @functools.partial(run.defjvp, symbolic_zeros=True)
    def run_jvp(primals: PyTree, tangents: PyTree) -> tuple[Results, Results]:
        # The tangents of `flipped` say nothing that those of the weights do not.
        (weights, flipped, init, xs), (changes, _, *others) = primals, tangents
        leaves, tree = jax.tree.flatten((weights, init, xs))
        all_tangents = jax.tree.leaves((changes, others))
        perturbed = {i: x for i, x in enumerate(all_tangents) if is_perturbed(x)}

        def loop(nudges: Nudges, new: dict[int, jax.Array]) -> tuple[Results, Factors]:
            args = jax.tree.unflatten(tree, [new.get(i, leaf) for i, leaf in enumerate(leaves)])
            return nudged(weights, flipped, nudges, *args)

        # Run the loop, linearized in the nudges and in the arguments that are perturbed.
        grid = jax.tree.leaves(xs)[0].shape[:2]
        trained = {key: use for key, use in uses.items() if is_perturbed(changes[use.weight])}
        zeros = {key: use.zeros(grid) for key, use in trained.items()}
        results, linear, factors = jax.linearize(
            loop, zeros, {i: leaves[i] for i in perturbed}, has_aux=True
        )
        # Then turn each weight's tangent into nudges, for all steps at once.
        nudges = {
            key: use.change(factors, weights[use.weight], changes[use.weight])
            for key, use in trained.items()
        }
        nudges = jax.tree.map(lambda nudge, zero: nudge.reshape(zero.shape), nudges, zeros)
        return results, linear(nudges, perturbed)

    return run


def _worth_storing(primitive: core.Primitive, *_: object, **__: object) -> bool:
    return primitive.name not in _CHEAP
