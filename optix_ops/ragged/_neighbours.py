"""Where a row is in its segment, and which rows are beside it."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced
from optix_ops.ragged._ragged import Ragged
from optix_ops.ragged._rows import owners, places_in, take_rows
from optix_ops.ragged._segments import Segments
from optix_ops.ragged._shards import is_sharded, over_shards


def positions(xs: Ragged, *, level: int = -1) -> Ragged:
    """Each row's place in its segment, from 0, for a table of positions or a rotary embedding.

    Args:
        xs: Gives the lengths. Its values are not read.
        level: The level at whose segments the count restarts; 0 is the outermost.

    Returns:
        A `Ragged` of int32, laid out as `xs` is, with zeros as padding.

    Example:
        >>> import optix_ops as ox
        >>> places = ox.ragged.positions(ox.ragged.pack([[7, 8, 9], [5, 6]]))
        >>> [row.tolist() for row in ox.ragged.unpack(places)]
        [[0, 1, 2], [0, 1]]
    """
    if is_sharded(xs):
        return over_shards("positions", lambda shard, *_: positions(shard, level=level), xs, level)
    segments = Segments.of("positions", "xs", xs, level)
    segment = owners(segments.edges, segments.rows)
    place = places_in(segments.edges, segment)
    return segments.per_row(jnp.where(segment < len(segments), place, 0))


def windows(xs: Ragged, offsets: Sequence[int], *, level: int = -1) -> Ragged:
    """Each row's neighbours in its segment, and zeros where they would lie beyond it.

    A dense layer on the flattened windows is a convolution that never crosses a segment's end.

    Args:
        xs: The rows.
        offsets: Which neighbours, such as `(-1, 0, 1)`, or `(-4, -2, 0)` for a causal dilated one.
        level: The level whose segments a window stays within; 0 is the outermost.

    Returns:
        A `Ragged` laid out as `xs` is, with values of shape `(rows, len(offsets), ...)`.

    Example:
        >>> import optix_ops as ox
        >>> pairs = ox.ragged.windows(ox.ragged.pack([[1, 2], [3]]), (-1, 0))
        >>> [row.tolist() for row in ox.ragged.unpack(pairs)]
        [[[0, 1], [1, 2]], [[0, 3]]]
    """
    shifts = np.asarray(None if is_traced(offsets) else offsets)
    if shifts.ndim != 1 or not len(shifts) or shifts.dtype.kind not in "iu":
        raise TypeError(
            f"windows: offsets must be a sequence of integers, such as (-1, 0, 1), got {offsets!r}."
        )
    if is_sharded(xs):
        return over_shards("windows", lambda own, *_: windows(own, offsets, level=level), xs, level)
    segments = Segments.of("windows", "xs", xs, level)
    segment = owners(segments.edges, segments.rows)[:, None]
    # Padding gets the last edge as both its start and its end.
    start, end = take_rows(segments.edges, segment), take_rows(segments.edges, segment + 1)
    shifts = np.clip(shifts.tolist(), -segments.rows, segments.rows).astype(np.int32)
    source = jnp.arange(segments.rows, dtype=np.int32)[:, None] + shifts[None]
    return segments.per_row(take_rows(xs.values, source, (start <= source) & (source < end)))
