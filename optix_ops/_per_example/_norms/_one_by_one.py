"""The careful way: build one example's gradient, and take both its norm and its share from that.

Nothing can cancel in the norm of a built gradient, and dividing it by a power of two first keeps
every square in range. Only the examples that are in doubt pay for this, in the memory of one.

On a mesh each device adds its examples up in *parts* of its own, which meet once at the end.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._documents import merge_first_axes
from optix_ops._dtypes import promoted
from optix_ops._per_example._arithmetic import settled, sum_of_squares
from optix_ops._per_example._norms._factored import Holder
from optix_ops._per_example._norms._holders import Built, LookedUp, weighted
from optix_ops._varying import count_devices, vary_with

# (length, scale) -> scale * weight, for gradients of the norm length * scale. The two are apart
# because neither the norm nor the weight need fit a float. It is a pytree: a `tree_util.Partial`.
Weigh = Callable[[jax.Array, jax.Array], jax.Array]
# Scaled entries are at most 4, so only a marker makes a norm this large. Its square overflows, but
# that is no test: XLA turns sqrt(x * x) into |x|.
_LARGEST_SIZE = 2.0**60


class Results(NamedTuple):
    """For each subtree, its examples' norms, and its holders' sums or an empty list."""

    norms: list[jax.Array]
    totals: list[list[jax.Array]]


class _Inputs(NamedTuple):
    subtrees: Sequence[Sequence[Holder]]
    weighs: Sequence[Weigh]
    is_doubtful: jax.Array  # (devices, examples on each)
    factors: jax.Array | None


def times(factors: jax.Array | None, weights: jax.Array) -> jax.Array:
    """Each example's weight times its factor, if there is one. Rounding cannot raise it."""
    return weights if factors is None else weights * factors.astype(weights.dtype)


def add_one_by_one(
    subtrees: Sequence[Sequence[Holder]],
    weighs: Sequence[Weigh],
    is_doubtful: jax.Array,
    factors: jax.Array | None,
    results: Results,
) -> Results:
    """`results` with the doubtful examples' norms put right, and their gradients added."""
    if not len(is_doubtful):
        return results
    # Each device takes one of its own examples at a time, so that no factor has to move.
    devices = math.gcd(len(is_doubtful), count_devices(subtrees))
    inputs = _Inputs(subtrees, weighs, is_doubtful.reshape(devices, -1), factors)
    return _add_doubtful(inputs, vary_with(results, inputs))


@jax.custom_jvp
def _add_doubtful(inputs: _Inputs, results: Results) -> Results:
    is_wanted = inputs.is_doubtful.any(0)
    positions = jnp.arange(len(is_wanted), dtype=np.int32)

    def first_after(position: jax.Array | int) -> jax.Array:
        return jnp.where(is_wanted & (positions > position), positions, len(positions)).min()

    def add(state: tuple[jax.Array, Results]) -> tuple[jax.Array, Results]:
        return first_after(state[0]), _add_position(inputs, *state)

    def add_all(results: Results) -> Results:
        start = first_after(-1), results
        return jax.lax.while_loop(lambda state: state[0] < len(positions), add, start)[1]

    if len(inputs.is_doubtful) == 1:
        return add_all(results)
    # A loop that runs at most once. A branch would copy the sums where it is not taken.
    return jax.lax.while_loop(
        lambda state: state[0],
        lambda state: (jnp.zeros_like(state[0]), _through_parts(add_all, inputs, state[1])),
        (is_wanted.any(), results),
    )[1]


@_add_doubtful.defjvp
def _derivative(
    primals: tuple[_Inputs, Results], tangents: tuple[_Inputs, Results]
) -> tuple[Results, Results]:
    """`jax.grad` takes no loop of unknown length, so this one visits every position."""

    def add_all(inputs: _Inputs, results: Results) -> Results:
        def visit(position: jax.Array, results: Results) -> Results:
            add = functools.partial(_add_position, inputs, position)
            return jax.lax.cond(inputs.is_doubtful[:, position].any(), add, lambda x: x, results)

        devices, length = inputs.is_doubtful.shape
        loop = functools.partial(jax.lax.fori_loop, 0, length, jax.checkpoint(visit))
        return loop(results) if devices == 1 else _through_parts(loop, inputs, results)

    return jax.jvp(add_all, primals, tangents)


def _through_parts(
    add_all: Callable[[Results], Results], inputs: _Inputs, results: Results
) -> Results:
    """Has `add_all` fill blank parts in place of the totals, and adds those up.

    A part is a total for each device. That of a table, which may be too large for one, holds the
    weighted rows of each example.
    """
    devices, length = inputs.is_doubtful.shape

    def blank(holder: Holder, total: jax.Array) -> jax.Array:
        if isinstance(holder, LookedUp):
            return jnp.zeros_like(total, shape=(devices, length, *holder.entries.shape[1:]))
        return jnp.zeros_like(total, shape=(devices, *total.shape))

    def added(holder: Holder, total: jax.Array, part: jax.Array) -> jax.Array:
        if isinstance(holder, LookedUp):
            return dataclasses.replace(holder, entries=merge_first_axes(part)).added_to(total)
        return total + part.sum(0)

    subtrees = list(zip(inputs.subtrees, results.totals, strict=True))
    norms, parts = add_all(results._replace(totals=[list(map(blank, *x)) for x in subtrees]))
    pairs = zip(subtrees, parts, strict=True)
    return Results(norms, [list(map(added, *subtree, own)) for subtree, own in pairs])


def _add_position(inputs: _Inputs, position: jax.Array, results: Results) -> Results:
    """Handles the example at `position` on each device, if it is in doubt."""
    devices, length = inputs.is_doubtful.shape

    def pick(x: jax.Array) -> jax.Array:
        if devices == 1:  # XLA may copy the whole batch for a reshape.
            return jax.lax.dynamic_slice_in_dim(x, position, 1, allow_negative_indices=False)
        x = x.reshape(devices, length, *x.shape[1:])
        return jax.lax.dynamic_index_in_dim(x, position, 1, keepdims=False)

    is_kept = inputs.is_doubtful[:, position]
    is_here = (inputs.is_doubtful & (jnp.arange(length)[None] == position)).ravel()
    measured, norms = [], []
    for holders, old in zip(inputs.subtrees, results.norms, strict=True):
        explicit = [holder.of_examples(pick).explicit() for holder in holders]
        scale = _scale([x.entries for x in explicit], pick(old))
        scaled = [dataclasses.replace(x, entries=_divided(x.entries, scale)) for x in explicit]
        squares = [sum_of_squares(x.entries) for x in scaled]
        size = jnp.sqrt(sum(promoted([jnp.zeros_like(scale), *squares])))
        is_finite = size < _LARGEST_SIZE
        is_kept &= is_finite
        norm = jnp.where(is_finite, scale * size, jnp.inf)
        norms.append(jnp.where(is_here, jnp.repeat(norm, length), old))
        measured.append((scaled, size, scale))

    def add(example: Built | LookedUp, total: jax.Array, weight: jax.Array) -> jax.Array:
        if devices == 1:
            return example.add_to(total, weight)
        more = weighted(example.entries, weight).astype(total.dtype)
        if isinstance(example, LookedUp):
            return jax.lax.dynamic_update_index_in_dim(total, more, position, 1)
        return total + more

    totals, factors = [], jax.tree.map(pick, inputs.factors)
    for (scaled, size, scale), weigh, sums in zip(
        measured, inputs.weighs, results.totals, strict=True
    ):
        weight = settled(jnp.where(is_kept & (size > 0), times(factors, weigh(size, scale)), 0))
        totals.append([add(x, total, weight) for x, total in zip(scaled, sums, strict=False)])
    return Results(norms, totals)


def _scale(arrays: Sequence[jax.Array], like: jax.Array) -> jax.Array:
    """For each example, a power of two near its largest entry. It and its reciprocal are normal."""
    largest = [jnp.abs(x).max(range(1, x.ndim), initial=0) for x in arrays]
    tiny = jnp.finfo(like.dtype).tiny
    top = jnp.stack(promoted([jnp.full_like(like, tiny), *largest])).max(0)
    top = jax.lax.stop_gradient(jnp.where(top < 1 / tiny, top, 1 / tiny))
    return jax.lax.reduce_precision(top, jnp.finfo(like.dtype).nexp, mantissa_bits=0)


def _divided(x: jax.Array, scale: jax.Array) -> jax.Array:
    limits = jnp.finfo(x.dtype)
    # With float64 beside it, the scale can be out of a float32 leaf's range.
    reciprocal = jnp.minimum(1 / scale, float(limits.max)).astype(x.dtype)
    return settled(x * jnp.expand_dims(reciprocal, range(1, x.ndim)))
