"""Operations on several `Ragged` that have the same documents."""

import functools
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_function
from optix_ops._documents import Array, Limits, ranges
from optix_ops._trees import PyTree
from optix_ops.ragged._lengths import Lengths, as_counts, namespace, offsets
from optix_ops.ragged._ragged import Ragged, checked, map_rows
from optix_ops.ragged._rows import take_rows
from optix_ops.ragged._segments import Segments, fit_edges, same_levels
from optix_ops.ragged._shards import together


def map(f: Callable[..., PyTree], *xs: Ragged) -> Ragged:
    """`f` of the values of several `Ragged`, row by row, as `Ragged.map` is for one.

    Args:
        f: Gets the values of each, and must treat each row by itself.
        *xs: Their lengths must agree at all levels. Their padding and shards need not.

    Returns:
        A `Ragged` laid out as the first is, with zeros as padding.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> xs, ys = ox.ragged.pack([[1, 2], [3]]), ox.ragged.pack([[10, 20], [30]])
        >>> [row.tolist() for row in ox.ragged.unpack(ox.ragged.map(jnp.add, xs, ys))]
        [[11, 22], [33]]
    """
    check_function("map", "f", f)
    if not xs:
        raise TypeError("map: got no Ragged. Call map(f, xs, ys, ...).")
    both = together("map", functools.partial(zipped, "map", "all arguments"), xs)
    return map_rows("map", lambda values: f(*values), both)


def zipped(function: str, names: str, *xs: Ragged) -> Ragged:
    """One `Ragged` whose values are the tuple of theirs, in the room of the first."""
    first, *others = [Segments.of(function, "xs", x, -1) for x in xs]
    valid, values = first.valid, [xs[0].values]
    for x, other in zip(xs[1:], others, strict=True):
        message = f"{function}: {names} must have the same lengths."
        valid &= other.valid & same_levels(first.lengths, other.lengths, message)
        is_alike = other.rows == first.rows
        values.append(x.values if is_alike else take_rows(x.values, np.arange(first.rows)))
    return checked(valid, tuple(values), first.lengths)


def concatenate(sequences: Sequence[Ragged], *, level: int = -1) -> Ragged:
    """Joins several `Ragged` segment by segment, as a prompt and its answer.

    Args:
        sequences: They have the same depth, fields and shape of a row, and the same lengths in the
            levels above `level`.
        level: The level whose segments are joined; 0 is the outermost.

    Returns:
        A `Ragged` with the room of all together, and zeros as padding.

    Example:
        >>> import optix_ops as ox
        >>> xs, ys = ox.ragged.pack([[1, 2], [3]]), ox.ragged.pack([[7], [8, 9]])
        >>> [row.tolist() for row in ox.ragged.unpack(ox.ragged.concatenate([xs, ys]))]
        [[1, 2, 7], [3, 8, 9]]
    """
    if not isinstance(sequences, list | tuple) or not sequences:
        raise TypeError(
            f"concatenate: sequences must be a list of at least one Ragged, got {sequences!r}."
        )
    return together("concatenate", functools.partial(_concatenate, level), sequences)


def _concatenate(level: int, *xs: Ragged) -> Ragged:
    _check_alike(xs)
    first, *others = [Segments.of("concatenate", "sequences", x, level) for x in xs]
    for other in others:
        first, _ = first.beside(other, "all sequences")
    level, count = first.level, len(first)

    # For each of `xs`: where its segments begin in each level below, and the items that are there.
    edges = [[fit_edges(e, count) for e in offsets(x.lengths, level)] for x in xs]
    counts = [[as_counts(lengths) for lengths in x.lengths[level + 1 :]] for x in xs]
    *inner_edges, row_edges = zip(*edges, strict=True)
    own_level = functools.reduce(operator.add, (own[0][1:] - own[0][:-1] for own in edges))
    levels = [own_level]
    for items, starts in zip(zip(*counts, strict=True), inner_edges, strict=True):
        source, is_real = _interleaved(starts, [len(x) for x in items])
        xp = namespace(source, *items)
        levels.append(xp.where(is_real, xp.take(xp.concatenate(items), source, mode="clip"), 0))
    rows = jax.tree.map(lambda *leaves: jnp.concatenate(leaves), *(x.values for x in xs))
    values = take_rows(rows, *_interleaved(row_edges, [first.rows, *(x.rows for x in others)]))

    levels = [*first.lengths[:level], *(lengths.astype(np.int32) for lengths in levels)]
    limits = _joint_limits([x.lengths.limits for x in xs], level)
    return checked(first.valid, values, Lengths(levels, limits, seal=first.lengths.seal))


def _check_alike(xs: Sequence[Ragged]) -> None:
    kinds = [(len(x.lengths), jax.tree.map(lambda leaf: leaf.shape[1:], x.values)) for x in xs]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(
            "concatenate: all sequences must have the same number of levels and the same shape of "
            f"a row, got {kinds}."
        )


def _interleaved(edges: Sequence[Array], rooms: Sequence[int]) -> tuple[Array, Array]:
    """Where each item of the result lies among all inputs' items end to end, and if it is real.

    The edges 0, 2, 3 in a room of 4, and then 0, 1, 3, give the places 0, 1, 4, and 2, 5, 6.
    """
    xp, firsts = namespace(*edges), np.cumsum([0, *rooms[:-1]])
    places = xp.stack([own + int(first) for own, first in zip(edges, firsts, strict=True)], axis=1)
    starts, counts = places[:-1], places[1:] - places[:-1]
    source, is_real = ranges(starts.reshape(1, -1), counts.reshape(1, -1), sum(rooms))
    return source[0], is_real[0]


def _joint_limits(limits: Sequence[Limits | None], level: int) -> Limits | None:
    """What spans the joined segments adds up. What is inside or above them stays as it is."""
    known = [own for own in limits if own is not None]
    if len(known) < len(limits):
        return None

    def limit(k: int, d: int) -> int:
        combine = operator.add if k <= level <= k + d else max
        return functools.reduce(combine, (own[k][d] for own in known))

    return tuple(tuple(limit(k, d) for d in range(len(row))) for k, row in enumerate(known[0]))
