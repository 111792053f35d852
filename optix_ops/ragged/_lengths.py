"""Lengths, their static limits, and what makes them right or wrong.

The arithmetic here stays in NumPy while its inputs are concrete, even under `jit`, so that a
mistake raises whenever it can.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced

Limits = tuple[tuple[int, ...], ...]
Verdict = bool | jax.Array  # True, or a traced boolean: a concrete False has already raised.


@jax.tree_util.register_pytree_with_keys_class
class Lengths(tuple[Any, ...]):
    """A tuple of length vectors that keeps its static limits through `jit`.

    No segment of level `k` spans more than `limits[k][d]` items `d + 1` levels below it. So
    `limits[k][0]` bounds its length and `limits[k][-1]` its rows.
    """

    limits: Limits | None

    def __new__(cls, levels: Iterable[Any], limits: Limits | None = None) -> Self:
        self = super().__new__(cls, levels)
        self.limits = limits
        return self

    def above(self, level: int) -> "Lengths":
        """The outer levels, with the segments of `level` as their rows."""
        if self.limits is None:
            return Lengths(self[:level])
        return Lengths(self[:level], tuple(self.limits[k][: level - k] for k in range(level)))

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[Any, Any]], Limits | None]:
        return [(jax.tree_util.SequenceKey(k), level) for k, level in enumerate(self)], self.limits

    @classmethod
    def tree_unflatten(cls, limits: Limits | None, levels: Iterable[Any]) -> Self:
        return cls(levels, limits)


def as_levels(function: str, lengths: Any) -> list[Any]:
    """One integer array for each level. A bare array is a single level."""
    levels = lengths if isinstance(lengths, tuple | list) else [lengths]
    if not levels:
        raise ValueError(f"{function}: lengths must have at least one level, got {lengths!r}.")
    arrays = []
    for k, level in enumerate(levels):
        array = level
        if not isinstance(level, jax.Array):
            array = namespace(*jax.tree.leaves(level)).asarray(level)
            array = array if array.size else array.astype(np.int32)
        if not jnp.issubdtype(array.dtype, jnp.integer):
            raise TypeError(f"{function}: lengths[{k}] must hold integers, got {array.dtype}.")
        arrays.append(array)
    return arrays


def namespace(*arrays: Any) -> Any:
    """`jax.numpy` if any of the arrays is traced, and otherwise NumPy."""
    return jnp if any(map(is_traced, arrays)) else np


def as_counts(level: Any) -> Any:
    """Lengths in a type that can add them up. Those too large for it stay too large."""
    if not is_traced(level):
        return np.asarray(level).astype(np.int64)
    counts = level.astype(jnp.int32)
    return jnp.where(counts.astype(level.dtype) == level, counts, -1)


def require(holds: Any, message: Callable[[], str]) -> Verdict:
    """Raises if `holds` is known to be false anywhere."""
    if is_traced(holds):
        return holds.all()
    if not np.all(holds):
        raise ValueError(message())
    return True


def offsets(lengths: Sequence[Any], level: int) -> list[Any]:
    """Where the segments of `level` start, and the last one ends, in each level below it."""
    found: list[Any] = []
    for counts in map(as_counts, lengths[level:]):
        xp = namespace(counts, *found)
        edges = xp.cumulative_sum(counts, include_initial=True)
        found.append(xp.take(edges, found[-1], mode="clip") if found else edges)
    return found


def check_lengths(function: str, lengths: Lengths, rows: int) -> Verdict:
    """Whether the lengths fit each other, their limits and the rows. Raises if known not to."""
    for k, level in enumerate(lengths):
        if level.ndim != 1:
            raise ValueError(
                f"{function}: lengths[{k}] must be a vector, got shape {level.shape}. Write one "
                "level as (lengths,), and use jax.vmap for a batch of Ragged."
            )
    valid: Verdict = True
    for k in reversed(range(len(lengths))):
        valid &= _check_level(function, lengths, k, rows)
    for k, limits in enumerate(lengths.limits or ()):
        for edges, limit in zip(offsets(lengths, k), limits, strict=True):
            valid &= _check_limit(function, k, edges[1:] - edges[:-1], limit)
    return valid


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


def _check_limit(function: str, k: int, spans: Any, limit: int) -> Verdict:
    return require(
        spans <= limit,
        lambda: (
            f"{function}: segment {spans.argmax()} of level {k} has length {spans.max()}, above "
            f"the limit of {limit}. Raise max_lengths."
        ),
    )
