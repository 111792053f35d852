"""Notices what happens to the copies outside the optimizer, which only returns their updates.

Two things can. A user may *set* the copies, as by loading weights. Taken for a worker's move, that
would be compressed and mostly held back. But no copy can be farther from the anchor than its own
updates add up to, which is its *reach*. A leaf beyond that was set, and the next round averages it
exactly. What stays within reach, as a projection after each step does, counts as a move.

Or the copies may *part*, because something changed the update that joins them. So in the first step
after a round each worker sums its copy up in a *sketch*, and the next round compares those. Copies
meet only up to a rounding, so a checksum will not do. A sketch adds the entries with fixed random
signs, and roundings move it by about the root of their number.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optix_ops._compression._local._stacks import Stacks

PARTED = (
    "local_steps: the workers' copies differed at the first step or after a round, so they are not "
    "one model. Apply the updates as they are, and put every other transformation, such as "
    "clipping, scaling or a schedule, inside inner. Set weights with optix_ops.replicate, from the "
    "same values in every process. To go on from one of the copies, replicate it and call init."
)

# An entry counts in units of 2^-22, so that the sum is of integers, and exact in any order.
_UNITS = 2.0**22
# The sum wraps around here, below which a float32 holds every integer.
_MODULUS = 2**24
# A rounding changes an entry by a unit at most. The slack is this many standard deviations of that.
_DEVIATIONS = 8


def sketch_of(stacks: Stacks, copy: Sequence[jax.Array], jumps: jax.Array) -> jax.Array:
    """The sum over a copy, and its slack. `jumps` bounds each leaf's last, which may be rounded."""
    total = sum(map(_signed_sum, stacks.stack(copy)), jnp.zeros((), np.uint32)) % _MODULUS
    sizes = np.array([x.size for x in copy], np.float32)
    slack = _DEVIATIONS * jnp.sqrt(jnp.sum(sizes * jnp.square(1 + jumps)))
    return jnp.stack([total.astype(np.float32), jnp.minimum(slack, _MODULUS)])


def differ(sums: jax.Array, slack: jax.Array) -> jax.Array:
    """Whether the workers' sums are too far apart for copies that are equal."""
    gaps = jnp.abs(sums - sums[:1])
    return jnp.minimum(gaps, _MODULUS - gaps).max() > slack


def distances(stacks: Stacks, starts: Sequence[jax.Array], ends: Sequence[jax.Array]) -> jax.Array:
    """For each leaf of two lists of stacks, the largest difference in any entry."""
    return stacks.by_leaf(list(map(_distances, starts, ends)))


@jax.jit
def _signed_sum(x: jax.Array) -> jax.Array:
    # Squashed to (-1, 1), so that the rounding of a huge entry is no larger than any other's.
    squashed = jnp.where(jnp.isfinite(x), x / (1 + jnp.abs(x)), 0)
    units = lax.round(squashed * _UNITS).astype(np.int32).astype(np.uint32)
    place = jnp.zeros_like(units)
    for axis in range(x.ndim):
        stride = math.prod(x.shape[axis + 1 :]) % 2**32
        place += lax.broadcasted_iota(np.uint32, x.shape, axis) * np.uint32(stride)
    # Multiplicative hashing, by a prime near 2^32 over the golden ratio. The top bit is the sign.
    bits = place * np.uint32(0x9E3779B1)
    is_negative = (bits ^ (bits >> 15)) * np.uint32(0x9E3779B1) >> 31 == 1
    sides = jnp.where(is_negative, 0, units), jnp.where(is_negative, units, 0)
    return lax.sub(*reduce_both(lax.add, *sides, range(x.ndim)))


@jax.jit
def _distances(starts: jax.Array, ends: jax.Array) -> jax.Array:
    """NaN comes from an entry that is spoiled, or that is and was minus infinity."""
    gaps = lax.stop_gradient(jnp.where(jnp.isnan(starts - ends), 0, starts - ends))
    return lax.max(*reduce_both(lax.max, gaps, -gaps, range(1, ends.ndim)))


def reduce_both(
    combine: Callable[[jax.Array, jax.Array], jax.Array], x: jax.Array, y: jax.Array, axes: range
) -> tuple[jax.Array, jax.Array]:
    """Two reductions from zero. A CPU compiles them as one kernel, and either alone as three."""
    zero = np.zeros((), x.dtype)
    return lax.reduce((x, y), (zero, zero), lambda a, b: tuple(map(combine, a, b)), axes)
