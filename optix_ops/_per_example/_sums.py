"""Sums of examples' gradients, each with a weight that depends on its norms.

All examples get their norms at once, from factors and with a margin for rounding. For nearly all of
them the margin hardly changes the weight, and they are summed together. The others are *in doubt*:
their rows cancel, or they are huge, tiny or not finite. `_one_by_one.py` builds those.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import promoted
from optix_ops._loops import once_if
from optix_ops._per_example import _arithmetic
from optix_ops._per_example._gradients import Gradients
from optix_ops._per_example._norms._factored import Factored, Holder
from optix_ops._per_example._norms._holders import Squares
from optix_ops._per_example._norms._one_by_one import Results, Weigh, add_one_by_one, times
from optix_ops._per_example._packing import Packing

# An example is in doubt if the margin takes more than this share off its weight.
_TOLERANCE = 0.005
# Or if its weight is below this. Above it, what a weighted factor can lose by underflow is less
# than a rounding of what the margin allows for underflow: 2^-126 / 2^-32 against 2^-63.
_LEAST_WEIGHT = 2.0**-32


@jax.jit
def weighted_sums(
    subtrees: Sequence[Sequence[Gradients]],
    weighs: Sequence[Weigh],
    mask: jax.Array,
    onto: Sequence[Sequence[jax.Array]] | None = None,
    factors: jax.Array | None = None,
) -> Results:
    """For each leaf, `onto + sum_i weight_i * g_i` in at least float32; and the `norms`.

    The leaves of a subtree have one norm together. An example's weight there is what that subtree's
    `weigh` gives for a norm that is no less than the true one, times its entry of `factors`, which
    is from 0 to 1. An example adds exactly zero if it is masked out, or not finite in any subtree.
    """
    packed = list(map(Packing, subtrees))
    ontos: Sequence[Sequence[jax.Array] | None] = onto or [None for _ in subtrees]
    starts = list(map(Packing.starts, packed, ontos))
    results = _weigh_and_add([subtree.holders for subtree in packed], weighs, mask, starts, factors)
    return results._replace(totals=list(map(Packing.unpacked, packed, results.totals, ontos)))


@jax.jit
def norms(subtrees: Sequence[Sequence[Gradients]], mask: jax.Array) -> list[jax.Array]:
    """For each subtree, its examples' norms. Infinity stands for one that is not finite."""
    weighs = [jax.tree_util.Partial(_reciprocal)] * len(subtrees)
    return _weigh_and_add(
        [Packing(leaves).holders for leaves in subtrees], weighs, mask, None
    ).norms


def _reciprocal(length: jax.Array, scale: jax.Array) -> jax.Array:
    return 1 / length


def _weigh_and_add(
    subtrees: Sequence[Sequence[Holder]],
    weighs: Sequence[Weigh],
    mask: jax.Array,
    starts: Sequence[Sequence[jax.Array | None]] | None,
    factors: jax.Array | None = None,
) -> Results:
    """With no `starts`, nothing is added up."""
    is_sure, estimates, weights = mask, [], []
    all_finite = jnp.array(True)
    for holders, weigh in zip(subtrees, weighs, strict=True):
        parts = [holder.squares() for holder in holders]
        squares = _total(parts, mask)
        upper = jnp.sqrt(squares.upper)
        estimate = jnp.sqrt(jnp.maximum(squares.upper - squares.margin, 0))
        weight, ideal = (weigh(norm, jnp.ones_like(norm)) for norm in (upper, estimate))
        all_finite &= jnp.isfinite(upper).all()
        is_sure &= jnp.isfinite(upper) & (weight >= (1 - _TOLERANCE) * ideal)
        if starts is not None:
            weight, survives = _allow_for_rounding(holders, parts, weigh, upper, weight, factors)
            adds_nothing = False if factors is None else factors == 0
            is_sure &= (survives & (weight >= _LEAST_WEIGHT)) | adds_nothing
        estimates.append(estimate)
        weights.append(weight)

    if starts is not None:
        subtrees = _marked_unless(all_finite, subtrees)
    totals: list[list[jax.Array]] = [[] for _ in subtrees]
    for i, arrays in enumerate(starts or ()):
        weight = _arithmetic.settled(jnp.where(is_sure, weights[i], 0))
        totals[i] = [h.add_to(start, weight) for h, start in zip(subtrees[i], arrays, strict=True)]
    return add_one_by_one(subtrees, weighs, mask & ~is_sure, factors, Results(estimates, totals))


def _marked_unless(
    all_finite: jax.Array, subtrees: Sequence[Sequence[Holder]]
) -> Sequence[Sequence[Holder]]:
    """Gives the factors that have no markers yet their own, in the rare step that needs them."""
    holders, structure = jax.tree.flatten(subtrees, lambda x: isinstance(x, Holder))
    late = {i: x for i, x in enumerate(holders) if isinstance(x, Factored) and x.is_marked_late}

    def mark(factors: dict[int, Factored]) -> dict[int, Factored]:
        return {i: x.marked() for i, x in factors.items()}

    if late:
        late = once_if(~all_finite, mark, late)
    return jax.tree.unflatten(structure, [late.get(i, x) for i, x in enumerate(holders)])


def _total(parts: Sequence[Squares], mask: jax.Array) -> Squares:
    nothing = jnp.zeros_like(mask, jnp.float32)
    columns = zip(Squares(nothing, nothing), *parts, strict=True)
    return Squares(*(jnp.stack(promoted(column), 1).sum(1) for column in columns))


def _allow_for_rounding(
    holders: Sequence[Holder],
    parts: Sequence[Squares],
    weigh: Weigh,
    upper: jax.Array,
    weight: jax.Array,
    factors: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """The weights for the sum, with `factors`, and whether they keep each example's bound.

    On tensor cores the weighted factor is rounded again, which can undo a cancellation. So the
    weight leaves room for one rounding, and then the norm is taken again, of the very factors that
    are summed.
    """
    formats = [holder.format for holder in holders if isinstance(holder, Factored)]
    coarsest = _arithmetic.Format(*map(min, zip(_arithmetic.FULL, *formats, strict=True)))

    def checked(bits: int) -> tuple[jax.Array, jax.Array]:
        allowed = upper * (1 + 2.0**-bits)
        weight = _arithmetic.settled(times(factors, weigh(allowed, jnp.ones_like(upper))))
        again = list(map(functools.partial(_weighted_squares, weight), holders, parts))
        return weight, jnp.sqrt(_total(again, upper).upper) <= weight * allowed

    def exact() -> tuple[jax.Array, jax.Array]:
        return times(factors, weight), jnp.ones_like(upper, bool)

    return _arithmetic.by_rounding(coarsest, checked, exact)


def _weighted_squares(weight: jax.Array, holder: Holder, squares: Squares) -> Squares:
    def scaled() -> Squares:
        factor = weight.astype(squares.upper.dtype)
        return Squares(*(x * factor * factor for x in squares))

    if not isinstance(holder, Factored):
        return scaled()
    return _arithmetic.by_rounding(
        holder.format, lambda bits: holder.times(weight, bits).squares(), scaled
    )
