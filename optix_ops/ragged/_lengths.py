"""Lengths, their static limits, and what makes them right or wrong.

The arithmetic here stays in NumPy while its inputs are concrete, even under `jit`, so that a
mistake raises whenever it can.
"""

from collections.abc import Callable, Iterable, Sequence
from types import ModuleType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import is_traced
from optix_ops._documents import Array, Limits, fits_numpy, replicated
from optix_ops._raising import raise_if
from optix_ops._seal import SEAL, is_broken

Verdict = bool | jax.Array  # True, or a traced boolean: a concrete False has already raised.
# An array of integers, or whatever `jax.tree.map` has put in its place, such as a sharding.
_Leaf = Any


@jax.tree_util.register_pytree_with_keys_class
class Lengths(tuple[_Leaf, ...]):
    """A tuple of length vectors that keeps its static limits through `jit`.

    No segment of level `k` spans more than `limits[k][d]` items `d + 1` levels below it. So
    `limits[k][0]` bounds its length and `limits[k][-1]` its rows.

    From `pack(shards=n)`, each level has a leading axis of `n` shards, and `order[s, i]` is the
    place in the batch of the `i`-th document of shard `s`.

    The `seal` has the shape of the outermost level, so that it is cut and sharded as that is. It
    needs a look only if these lengths `were_leaves`, and so may have been through `jax.tree.map`.
    """

    limits: Limits | None
    order: _Leaf = None
    shards: int | None = None
    seal: _Leaf = None
    were_leaves: bool = False

    def __new__(
        cls,
        levels: Iterable[Array],
        limits: Limits | None = None,
        order: Array | None = None,
        shards: int | None = None,
        seal: Array | None = None,
    ) -> Self:
        self = super().__new__(cls, levels)
        if seal is None and self:
            seal = _seal_for(self[0])
        self.limits, self.order, self.shards, self.seal = limits, order, shards, seal
        return self

    def with_levels(self, levels: Iterable[Array]) -> "Lengths":
        """Other arrays for the same segments. Call it only on lengths that have been checked."""
        return Lengths(levels, self.limits, self.order, self.shards, self.seal)

    def above(self, level: int) -> "Lengths":
        """The outer levels, with the segments of `level` as their rows."""
        limits = self.limits and tuple(self.limits[k][: level - k] for k in range(level))
        return Lengths(self[:level], limits, seal=self.seal)

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, Array]], "_Static"]:
        children = [(jax.tree_util.SequenceKey(k), level) for k, level in enumerate(self)]
        if self.shards:
            children.append((jax.tree_util.GetAttrKey("order"), self.order))
        children.append((jax.tree_util.GetAttrKey("seal"), self.seal))
        return children, (self.limits, self.shards)

    @classmethod
    def tree_unflatten(cls, static: "_Static", children: Iterable[Array]) -> Self:
        *levels, seal = children
        order = levels.pop() if static[1] else None
        self = tuple.__new__(cls, levels)
        self.limits, self.shards = static
        self.order, self.seal, self.were_leaves = order, seal, True
        return self

    def __reduce__(self) -> tuple[Callable[..., "Lengths"], tuple["_Static", list[_Leaf]]]:
        children, static = self.tree_flatten_with_keys()
        return Lengths.tree_unflatten, (static, [leaf for _, leaf in children])


_Static = tuple[Limits | None, int | None]  # The limits, and the number of shards.


def _seal_for(outermost: Array) -> Array:
    if is_traced(outermost):  # Its type says how it lies on a mesh, which a loop's carry must keep.
        return jnp.full_like(outermost, SEAL, np.int32)
    return np.full(outermost.shape, SEAL)


def as_levels(function: str, lengths: ArrayLike | Sequence[ArrayLike]) -> list[Array]:
    """One integer array for each level. A bare array is a single level."""
    levels = lengths if isinstance(lengths, tuple | list) else [lengths]
    if not levels:
        raise ValueError(f"{function}: lengths must have at least one level, got {lengths!r}.")
    arrays: list[Array] = []
    for k, level in enumerate(levels):
        if isinstance(level, jax.Array):
            array = level
        else:
            array = namespace(*jax.tree.leaves(level)).asarray(level)
            array = array if array.size else array.astype(np.int32)  # `[]` would be floats.
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{function}: lengths[{k}] must hold integers, got {array.dtype}.")
        arrays.append(array)
    return arrays


def namespace(*arrays: object) -> ModuleType:
    """`jax.numpy` if any of the arrays is traced, and otherwise NumPy."""
    return jnp if any(map(is_traced, arrays)) else np


def as_counts(level: Array) -> Array:
    """Lengths in a type that can add them up. Those too large for it stay too large."""
    if not is_traced(level):
        return np.asarray(level).astype(np.int64)
    counts = level.astype(jnp.int32)
    return jnp.where(counts.astype(level.dtype) == level, counts, -1)


def require(holds: Array | bool, message: Callable[[], str]) -> Verdict:
    """Raises if `holds` is known to be false anywhere."""
    if is_traced(holds):
        return jnp.all(holds)
    if not np.all(holds):
        raise ValueError(message())
    return True


def insist(holds: Array | bool, message: str) -> Verdict:
    """As `require`, but it raises under `jit` too, where that can be done."""
    return (
        ~raise_if(~jnp.all(holds), message) if is_traced(holds) else require(holds, lambda: message)
    )


def require_equal(ours: Array, theirs: Array, message: str) -> Verdict:
    """Whether two vectors of lengths agree."""
    # Any longer tail is zero, or the level above disagrees.
    shared = min(len(ours), len(theirs))
    same = as_counts(ours)[:shared] == as_counts(theirs)[:shared]
    if not is_traced(same) and not same.all():
        place = same.argmin()
        message += f" Segment {place} has {ours[place]} and {theirs[place]}."
    return insist(same, message)


def offsets(lengths: Sequence[Array], level: int) -> list[Array]:
    """Where the segments of `level` start, and the last one ends, in each level below it.

    For the lengths `[2, 1]` and `[3, 1, 2]`, those of level 0 are `[0, 2, 3]` and `[0, 4, 6]`.
    """
    found: list[Array] = []
    for counts in map(as_counts, lengths[level:]):
        xp = namespace(counts, *found)
        edges = xp.cumulative_sum(counts, include_initial=True)
        found.append(xp.take(edges, found[-1], mode="clip") if found else edges)
    return found


def check_lengths(function: str, lengths: Lengths, rows: int) -> Verdict:
    """Whether the lengths fit each other, their limits and the rows. Raises if known not to."""
    if lengths.were_leaves:
        broken = is_broken(
            lengths.seal,
            f"{function}: the lengths of this Ragged have been changed along with its rows, as "
            "jax.tree.map does. Use xs.map(f), or ragged.map(f, xs, ys) for several.",
        )
        valid = check_lengths(function, lengths.with_levels(lengths), rows)
        return valid if broken is False else jnp.logical_not(broken) & valid
    if lengths.shards:
        return _check_shards(function, lengths, rows)
    for k, level in enumerate(lengths):
        if level.ndim != 1:
            raise ValueError(
                f"{function}: lengths[{k}] must be a vector, got shape {level.shape}. Write one "
                "level as (lengths,), and use jax.vmap for a batch of Ragged."
            )
    valid = True
    for k in reversed(range(len(lengths))):
        valid &= _check_level(function, lengths, k, rows)
    for k, limits in enumerate(lengths.limits or ()):
        for edges, limit in zip(offsets(lengths, k), limits, strict=True):
            valid &= _check_limit(function, k, edges[1:] - edges[:-1], limit)
    return valid


def count_shards(function: str, lengths: Lengths, rows: int) -> int:
    """The number of shards, all of which must be here."""
    shards = lengths.shards
    assert shards is not None
    if any(x.ndim != 2 or len(x) != shards for x in (*lengths, lengths.order)) or rows % shards:
        raise ValueError(
            f"{function}: this Ragged was packed in {shards} shards, but has {rows} rows and "
            f"lengths of the shapes {[level.shape for level in lengths]}. Pass it whole, to jit or "
            "to local_grad. Cut by shard_map or vmap, its documents would part from their labels."
        )
    return shards


def _check_shards(function: str, lengths: Lengths, rows: int) -> Verdict:
    rows //= count_shards(function, lengths, rows)

    def check(levels: Sequence[Array]) -> Verdict:
        return check_lengths(function, Lengths(levels, lengths.limits), rows)

    if all(map(fits_numpy, lengths)):
        return all(map(check, zip(*map(np.asarray, lengths), strict=True)))
    return jnp.all(jax.vmap(check)(tuple(map(replicated, lengths))))


def _check_level(function: str, lengths: Lengths, k: int, rows: int) -> Verdict:
    counts = as_counts(lengths[k])
    innermost = k == len(lengths) - 1
    room = rows if innermost else len(lengths[k + 1])
    items = "rows in values" if innermost else f"entries in lengths[{k + 1}]"
    valid = require(
        counts >= 0,
        lambda: (
            f"{function}: lengths[{k}][{counts.argmin()}] is {counts.min()}. "
            "Lengths cannot be negative; an empty segment has length 0."
        ),
    )
    # Every partial sum, because the total alone can overflow and look right.
    valid &= require(
        (counts <= room) & (counts.cumsum() <= room),
        lambda: (
            f"{function}: lengths[{k}] adds up to {counts.sum()}, but there are only {room} "
            f"{items}. Each level counts the items of the next, outermost first."
        ),
    )
    if innermost:
        return valid
    below = as_counts(lengths[k + 1])
    owned = namespace(counts).arange(room) < counts.sum()
    return valid & require(
        owned | (below == 0),
        lambda: (
            f"{function}: lengths[{k}] adds up to {counts.sum()}, but lengths[{k + 1}] goes on "
            f"after that many entries with {below[~owned]}. Count them in lengths[{k}], or set "
            "them to 0 if they are padding."
        ),
    )


def _check_limit(function: str, k: int, spans: Array, limit: int) -> Verdict:
    return require(
        spans <= limit,
        lambda: (
            f"{function}: segment {spans.argmax()} of level {k} has length {spans.max()}, above "
            f"the limit of {limit}. Raise max_lengths."
        ),
    )
