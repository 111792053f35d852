"""Between padded arrays with lengths and a `Ragged`."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import leaf_name
from optix_ops._documents import Array
from optix_ops._trees import PyTree
from optix_ops.ragged._lengths import (
    Lengths,
    as_counts,
    as_levels,
    check_lengths,
    namespace,
    offsets,
    require,
)
from optix_ops.ragged._ragged import Ragged, limits_from, unchecked
from optix_ops.ragged._rows import count_rows, nan_unless, owners, take_rows
from optix_ops.ragged._segments import Segments
from optix_ops.ragged._shards import is_sharded, joined


def from_padded(padded: PyTree, lengths: ArrayLike | Sequence[ArrayLike]) -> Ragged:
    """Makes a `Ragged` of padded arrays, also under `jit` and `vmap`.

    Shapes cannot depend on traced lengths, so the result has room for a full batch and `scan` does
    the work of one. To skip that work, use `pack`.

    Args:
        padded: A pytree of arrays of shape `(documents, pieces, rows, ...)`, with one axis for each
            level and one for rows. For one level that is `(sequences, rows, ...)`.
        lengths: A tuple of integer arrays, outermost first: here of shapes `(documents,)` and
            `(documents, pieces)`. Whatever lies beyond a length is ignored, inner lengths included.
            One level may be given as a bare array.

    Example:
        >>> import numpy as np
        >>> import optix_ops as ox
        >>> xs = ox.ragged.from_padded(np.array([[1, 2, 9], [3, 9, 9]]), np.array([2, 1]))
        >>> xs.values.tolist()
        [1, 2, 3, 0, 0, 0]
    """
    levels = as_levels("from_padded", lengths)
    shape = _padded_shape(padded, levels)
    # `source` is each item's flat index in the padded array, for one level after another.
    source, real, packed = np.arange(shape[0]), np.ones(shape[0], bool), []
    for k, level in enumerate(levels):
        width, counts = shape[k + 1], as_counts(level).reshape(-1)
        xp = namespace(counts, source)
        counts = xp.where(real, xp.take(counts, source, mode="clip"), 0)
        _check_width(k, counts, source, shape)
        packed.append(counts.astype(np.int32))
        edges = xp.cumulative_sum(counts, include_initial=True)
        position = np.arange(len(counts) * width)
        owner = (
            np.searchsorted(edges[1:], position, "right")
            if xp is np
            else owners(edges, len(position))
        )
        real = position < edges[-1]
        source = xp.take(source * width - edges[:-1], owner, mode="clip") + position
    rows = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), padded)
    result = Lengths(packed, limits_from("from_padded", shape[1:], len(levels)))
    valid = check_lengths("from_padded", result, math.prod(shape))
    return unchecked(nan_unless(valid, take_rows(rows, source, real)), result)


def _padded_shape(padded: PyTree, levels: list[Array]) -> tuple[int, ...]:
    """The leading axes that all leaves share, checked against the lengths."""
    count_rows("from_padded", "padded", padded)
    depth = len(levels)
    shape = jax.tree.leaves(padded)[0].shape[: depth + 1]
    for path, leaf in jax.tree.leaves_with_path(padded):
        if leaf.ndim <= depth or leaf.shape[: depth + 1] != shape:
            raise ValueError(
                f"from_padded: padded leaf '{leaf_name(path)}' has shape {leaf.shape}. With "
                f"{depth} levels of lengths, all leaves must share {depth + 1} leading axes. Give "
                "lengths as a tuple with one array for each level."
            )
    for k, level in enumerate(levels):
        if level.shape != shape[: k + 1]:
            raise ValueError(
                f"from_padded: lengths[{k}] must have shape {shape[: k + 1]}, the leading axes of "
                f"padded, got {level.shape}."
            )
    return shape


def _check_width(k: int, counts: Array, source: Array, shape: tuple[int, ...]) -> None:
    fits = (counts >= 0) & (counts <= shape[k + 1])

    def message() -> str:
        index = np.unravel_index(source[fits.argmin()], shape[: k + 1])
        return (
            f"from_padded: lengths[{k}]{list(map(int, index))} is {counts[fits.argmin()]}, but "
            f"must be from 0 to {shape[k + 1]}, the size of axis {k + 1} of padded."
        )

    require(fits, message)


def to_padded(
    xs: Ragged, *, max_lengths: Sequence[int] | None = None
) -> tuple[PyTree, tuple[jax.Array, ...]]:
    """The zero-padded arrays and the lengths that `from_padded` takes.

    Args:
        xs: The rows.
        max_lengths: The size to pad each level to. By default its longest segment, or if the
            lengths are traced, the limit that `xs` has from `pack` or `from_padded`. A longer
            segment is an error, and is never cut short.

    Example:
        >>> import optix_ops as ox
        >>> xs = ox.ragged.pack([[1, 2], [3]])
        >>> padded, (lengths,) = ox.ragged.to_padded(xs, max_lengths=(3,))
        >>> padded.tolist(), lengths.tolist()
        ([[1, 2, 0], [3, 0, 0]], [2, 1])
    """
    if is_sharded(xs):
        xs = joined("to_padded", xs)
    segments = Segments.of("to_padded", "xs", xs, 0)
    if max_lengths is None:
        max_lengths = _widths(xs.lengths)
    limited = Lengths(xs.lengths, limits_from("to_padded", max_lengths, len(xs.lengths)))
    valid = segments.valid & check_lengths("to_padded", limited, segments.rows)
    index, real, lengths = np.arange(len(segments)), np.ones(len(segments), bool), []
    for level, width in zip(xs.lengths, max_lengths, strict=True):
        starts = offsets([level], 0)[0][:-1]
        start, count = take_rows((starts, as_counts(level)), index, real)
        lengths.append(count)
        position = np.arange(width).reshape(*[1] * index.ndim, width)
        index, real = start[..., None] + position, position < count[..., None]
    return nan_unless(valid, (take_rows(xs.values, index, real), tuple(lengths)))


def _widths(lengths: Lengths) -> list[int]:
    if namespace(*lengths) is np:
        return [int(as_counts(level).max(initial=0)) for level in lengths]
    if lengths.limits is None:
        raise TypeError(
            "to_padded: the lengths of xs are traced and have no limits, so the padded shape is "
            "unknown. Pass max_lengths."
        )
    return [limits[0] for limits in lengths.limits]
