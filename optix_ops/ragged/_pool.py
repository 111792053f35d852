"""From rows to one row a segment, and back, and the softmax that does both."""

import functools
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._trees import PyTree
from optix_ops.ragged._ragged import Ragged
from optix_ops.ragged._rows import owners, take_rows, where_rows
from optix_ops.ragged._segments import Segments
from optix_ops.ragged._shards import is_sharded, over_shards
from optix_ops.ragged._sums import add_up, count_stages, spread

How = Literal["first", "last", "sum", "mean", "sqrt", "max"]


def pool(xs: Ragged, how: How, *, level: int = -1) -> PyTree:
    """Reduces each segment of one level to a single row.

    An empty segment pools to zero. Sums are taken in at least float32.

    Args:
        xs: The rows.
        how: `"first"`, `"last"`, `"sum"`, `"mean"`, `"max"`, or `"sqrt"` for the sum over the
            square root of the number of rows.
        level: The level whose segments are pooled, each over all of its rows; 0 is the outermost.

    Returns:
        One row for each segment: as a `Ragged` of the levels above, or as plain arrays if there are
        none.

    Example:
        >>> import optix_ops as ox
        >>> xs = ox.ragged.pack([[[1.0, 3.0], [8.0]], [[4.0]]])
        >>> ox.ragged.pool(xs, "mean", level=0).tolist()
        [4.0, 4.0]
        >>> ox.ragged.pool(ox.ragged.pool(xs, "mean"), "mean").tolist()
        [5.0, 4.0]
    """
    if not isinstance(how, str) or how not in get_args(How):
        raise ValueError(f"pool: how must be one of {get_args(How)}, got {how!r}.")
    if is_sharded(xs):
        return over_shards("pool", lambda shard, *_: pool(shard, how, level=level), xs, level)
    segments = Segments.of("pool", "xs", xs, level)
    edges, stages = segments.edges, count_stages(segments.longest)
    return segments.per_segment(jax.tree.map(lambda x: _pool(x, edges, how, stages), xs.values))


@functools.partial(jax.jit, static_argnames=("how", "stages"))
def _pool(x: jax.Array, edges: jax.Array, how: How, stages: int) -> jax.Array:
    sizes = jnp.diff(edges)
    if how in ("first", "last"):
        return take_rows(x, edges[:-1] if how == "first" else edges[1:] - 1, sizes > 0)
    if how == "max":
        segment = owners(edges, len(x))  # That of padding is past the end, so it is dropped.
        largest = jax.ops.segment_max(x, segment, len(sizes), indices_are_sorted=True)
        return where_rows(sizes > 0, largest, jnp.zeros_like(largest))
    dtype = jax.eval_shape(jnp.sum if how == "sum" else jnp.mean, x).dtype
    terms = widen(x) if jnp.issubdtype(dtype, jnp.inexact) else x.astype(dtype)
    total = add_up(terms, edges, stages)
    if how != "sum":
        count = jnp.maximum(sizes, 1).astype(total.dtype).reshape(len(sizes), *[1] * (x.ndim - 1))
        total /= count if how == "mean" else jnp.sqrt(count)
    return total.astype(dtype)


def expand(rows: PyTree, like: Ragged, *, level: int = -1) -> Ragged:
    """Repeats each segment's row over all the rows of that segment.

    Args:
        rows: One row for each segment of `level`: what `pool` returns, or plain arrays.
        like: Gives the lengths. Its values are not read.
        level: The level whose segments `rows` describes; 0 is the outermost.

    Returns:
        A `Ragged` laid out as `like` is, with zeros as padding.

    Example:
        >>> import optix_ops as ox
        >>> xs = ox.ragged.pack([[1, 2, 3], [4]])
        >>> totals = ox.ragged.expand(ox.ragged.pool(xs, "sum"), xs)
        >>> [row.tolist() for row in ox.ragged.unpack(totals)]
        [[6, 6, 6], [4]]
    """
    if is_sharded(like):
        return over_shards(
            "expand", lambda shard, own, _: expand(own, shard, level=level), like, level, rows
        )
    segments, rows = Segments.of("expand", "like", like, level).match("rows", rows)
    sizes = segments.rows, count_stages(segments.longest)
    return segments.per_row(jax.tree.map(lambda x: _expand(x, segments.edges, *sizes), rows))


@functools.partial(jax.jit, static_argnames=("rows", "stages"))
def _expand(x: jax.Array, edges: jax.Array, rows: int, stages: int) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        return spread(x, edges, rows, stages=0)
    return spread(widen(x), edges, rows, stages).astype(x.dtype)  # Its gradient is a sum.


def softmax(xs: Ragged, *, level: int = -1) -> Ragged:
    """The softmax over the rows of each segment, for every column and leaf by itself.

    It is computed in at least float32. Padding, even NaN, touches neither values nor gradients.

    Args:
        xs: The scores.
        level: The level whose segments each add up to one; 0 is the outermost.

    Returns:
        A `Ragged` laid out as `xs` is, with zeros as padding.

    Example:
        >>> import optix_ops as ox
        >>> weights = ox.ragged.softmax(ox.ragged.pack([[3.0, 3.0], [-7.0]]))
        >>> [row.tolist() for row in ox.ragged.unpack(weights)]
        [[0.5, 0.5], [1.0]]
    """
    if is_sharded(xs):
        return over_shards("softmax", lambda shard, *_: softmax(shard, level=level), xs, level)
    segments = Segments.of("softmax", "xs", xs, level)
    edges, stages = segments.edges, count_stages(segments.longest)
    return segments.per_row(jax.tree.map(lambda x: _softmax(x, edges, stages), xs.values))


@functools.partial(jax.jit, static_argnames="stages")
def _softmax(x: jax.Array, edges: jax.Array, stages: int) -> jax.Array:
    dtype = jax.eval_shape(jnp.exp, x).dtype
    segment = owners(edges, len(x))
    is_real = segment < len(edges) - 1
    scores = where_rows(is_real, widen(x.astype(dtype)), 0)
    # The result does not depend on the shift, which keeps every exponential at most 1.
    largest = jax.lax.stop_gradient(_pool(scores, edges, "max", stages))
    terms = jnp.exp(scores - take_rows(largest, segment, is_real))
    totals = where_rows(is_real, spread(add_up(terms, edges, stages), edges, len(x), stages), 1)
    return where_rows(is_real, terms / totals, 0).astype(dtype)
