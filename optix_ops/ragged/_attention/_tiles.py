"""Attention on the stream of rows as it lies, cut into tiles.

Each query sees one range of keys, so a tile of queries meets only a range of the keys' tiles. With
segments of 5, 1 and 2 rows in tiles of 2:

                    keys
               a a  a a  a b  c c
        a a     x    x    x
        a a     x    x    x           10 of 16 pairs of tiles
        a b     x    x    x
        c c                    x

As in FlashAttention (Dao et al., NeurIPS 2022), a tile of queries keeps a running softmax over the
tiles that it visits, and the gradient computes the scores again.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._devices import is_accelerator
from optix_ops._documents import Array, merge_first_axes
from optix_ops._dtypes import wide_dtype
from optix_ops._loops import most_of_all, repeat
from optix_ops._trees import PyTree
from optix_ops._varying import vary_with
from optix_ops.ragged._rows import owners, places_in, take_rows, where_rows

# The rows of a tile, and the scores in one step of a sweep. A CPU keeps them in its cache, and an
# accelerator needs few steps, since each waits for the host.
_ON_A_CPU, _ON_AN_ACCELERATOR = (64, 2**15), (128, 2**26)
# Up to this many rows, one tile for all costs less than loops take to start and to compile.
_ONE_TILE = 128


class _Ranges(NamedTuple):
    """The keys that each query sees. Padding sees none."""

    start: jax.Array
    end: jax.Array


@functools.partial(jax.jit, static_argnames="causal")
def attend_in_tiles(
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    q_edges: Array,
    k_edges: Array,
    causal: bool,
) -> jax.Array:
    """The result for each row of `q`, which is already scaled."""
    tile, scores_a_step = _ON_AN_ACCELERATOR if is_accelerator() else _ON_A_CPU
    rows, segments = len(q), len(q_edges) - 1
    q_tile, k_tile = (len(q), len(k)) if max(len(q), len(k)) <= _ONE_TILE else (tile, tile)
    q_segment, k_segment = owners(q_edges, len(q)), owners(k_edges, len(k))

    # Within a tile, a weight of zero times NaN would carry it to other segments. So a row that is
    # not finite is replaced by zeros, and its segment's result is made NaN afterwards.
    q_is_finite, k_is_finite = _is_finite(q), _is_finite(k) & _is_finite(v)
    q = where_rows(q_is_finite & (q_segment < segments), q, 0)
    k, v = where_rows(k_is_finite & (k_segment < segments), (k, v), (0, 0))
    spoiled_keys = jnp.cumulative_sum(~k_is_finite, dtype=np.int32, include_initial=True)

    seen = _Ranges(take_rows(k_edges, q_segment), take_rows(k_edges, q_segment + 1))
    if causal:
        place = places_in(q_edges, q_segment)
        seen = seen._replace(end=jnp.minimum(seen.end, seen.start + place + 1))
    tiles = _in_tiles(q, q_tile), _in_tiles(k, k_tile), _in_tiles(v, k_tile)
    ranges = _Ranges(*(_cut(x, q_tile) for x in seen))
    if len(tiles[0]) == len(tiles[1]) == 1:
        result = _in_one_tile(*tiles, ranges)
    else:
        result = _attend(scores_a_step, *vary_with((*tiles, ranges)))
    result = where_rows(seen.end > seen.start, merge_first_axes(result.swapaxes(1, 2))[:rows], 0)

    sees_spoiled = take_rows(spoiled_keys, seen.end) > take_rows(spoiled_keys, seen.start)
    is_spoiled = sees_spoiled | (~q_is_finite & (seen.end > seen.start))
    return result + jnp.where(is_spoiled, jnp.nan, 0).astype(result.dtype)[:, None, None]


def _is_finite(x: jax.Array) -> jax.Array:
    return jnp.isfinite(x).all((1, 2))


def _cut(x: jax.Array, tile: int) -> jax.Array:
    padded = jnp.pad(x, [(0, -len(x) % tile)] + [(0, 0)] * (x.ndim - 1))
    return padded.reshape(-1, tile, *x.shape[1:])


def _in_tiles(x: jax.Array, tile: int) -> jax.Array:
    """From (rows, heads, width) to (tiles, heads, rows of a tile, width)."""
    return _cut(x, tile).swapaxes(1, 2)


def _pairs(own: jax.Array, other: jax.Array) -> jax.Array:
    """The product of each row of a tile with each row of the other."""
    return jnp.einsum("ghad,ghbd->ghab", own, other, preferred_element_type=wide_dtype(own.dtype))


def _weighted(weights: jax.Array, other: jax.Array) -> jax.Array:
    wide = weights.dtype
    return jnp.einsum(
        "ghab,ghbd->ghad", weights.astype(other.dtype), other, preferred_element_type=wide
    )


def _meets(ranges: _Ranges, other_tile: jax.Array, size: int) -> jax.Array:
    """Which rows of each tile meet which of its other tile, in a shape that fits their `_pairs`."""
    row = (other_tile[:, None] * size + jnp.arange(size, dtype=np.int32)[None])[:, None, None]
    return (ranges.start[:, None, :, None] <= row) & (row < ranges.end[:, None, :, None])


def _in_one_tile(q: jax.Array, k: jax.Array, v: jax.Array, seen: _Ranges) -> jax.Array:
    is_seen = _meets(seen, jnp.zeros(1, np.int32), k.shape[2])
    scores = _pairs(q, k)
    weights = jax.nn.softmax(jnp.where(is_seen, scores, jnp.finfo(scores.dtype).min))
    return _weighted(jnp.where(is_seen, weights, 0), v)


class _Visit(NamedTuple):
    """One step of a sweep: a group of the queries' tiles, and a tile of keys for each."""

    queries: PyTree
    keys: PyTree
    key_tiles: jax.Array  # Their numbers, which may be past the end.
    is_seen: jax.Array


def _sweep(
    scores_a_step: int,
    step: Callable[[_Visit, PyTree, PyTree], tuple[PyTree, PyTree]],
    queries: PyTree,
    keys: PyTree,
    seen: _Ranges,
    own_start: Callable[[PyTree], PyTree],
    shared_start: PyTree = None,
) -> tuple[PyTree, PyTree]:
    """Takes each tile of queries to all keys that it sees, one `step` at a time.

    That is `own, shared = step(visit, own, shared)`.
    `own` is for the group's tiles alone, and `shared` goes through all groups. A group takes as
    many steps as its busiest tile, so the tiles are sorted by that. A step too many sees nothing.
    """
    count, heads, q_size, _ = jax.tree.leaves(queries)[0].shape
    key_count, _, k_size, _ = keys[0].shape
    sees_any = seen.end > seen.start
    first = jnp.where(sees_any, seen.start // k_size, key_count).min(1)
    visits = jnp.maximum(jnp.where(sees_any, -(-seen.end // k_size), 0).max(1) - first, 0)

    groups = -(-count // max(1, scores_a_step // (heads * q_size * k_size)))
    order = jnp.argsort(visits).astype(np.int32)
    spare = -count % groups  # The first group is filled up with tiles that see nothing.
    members = jnp.pad(order, (spare, 0), constant_values=count).reshape(groups, -1)

    def of_group(shared: PyTree, tiles: jax.Array) -> tuple[PyTree, PyTree]:
        own_queries = take_rows(queries, tiles)
        own_seen, own_first, own_visits = take_rows((seen, first, visits), tiles, tiles < count)

        def visit(i: jax.Array, state: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
            # A spare step must write nothing, not even zero times infinity. Under `vmap` the number
            # of steps depends on other examples, which no private gradient may show.
            key_tiles = jnp.where(i < own_visits, own_first + i, key_count)
            is_seen = _meets(own_seen, key_tiles, k_size)
            return step(_Visit(own_queries, take_rows(keys, key_tiles), key_tiles, is_seen), *state)

        state = vary_with((own_start(own_queries), shared), own_queries)
        own, shared = repeat(visit, state, most_of_all(own_visits.max()), at_most=key_count)
        return shared, own

    shared, own = jax.lax.scan(of_group, vary_with(shared_start, queries), members)
    return take_rows(merge_first_axes(own), jnp.argsort(order).astype(np.int32) + spare), shared


class _Softmax(NamedTuple):
    """For each query, over the keys so far. Both sums are in units of `exp(largest)`."""

    largest: jax.Array
    total: jax.Array
    weighted: jax.Array


@functools.partial(jax.custom_vjp, nondiff_argnums=[0])
def _attend(step_size: int, q: jax.Array, k: jax.Array, v: jax.Array, seen: _Ranges) -> jax.Array:
    return _forward(step_size, q, k, v, seen)[0]


def _forward(
    step_size: int, q: jax.Array, k: jax.Array, v: jax.Array, seen: _Ranges
) -> tuple[jax.Array, PyTree]:
    wide = wide_dtype(q.dtype)

    def start(q: jax.Array) -> _Softmax:
        zeros = jnp.zeros((*q.shape[:3], 1), wide)
        weighted = jnp.zeros((*q.shape[:3], v.shape[3]), wide)
        return _Softmax(zeros + jnp.finfo(wide).min, zeros, weighted)

    def step(visit: _Visit, old: _Softmax, _: None) -> tuple[_Softmax, None]:
        k, v = visit.keys
        scores = jnp.where(visit.is_seen, _pairs(visit.queries, k), -jnp.inf)
        largest = jax.lax.stop_gradient(jnp.maximum(old.largest, scores.max(3, keepdims=True)))
        terms, shrink = jnp.exp(scores - largest), jnp.exp(old.largest - largest)
        total = shrink * old.total + terms.sum(3, keepdims=True)
        return _Softmax(largest, total, shrink * old.weighted + _weighted(terms, v)), None

    (largest, total, weighted), _ = _sweep(step_size, step, q, (k, v), seen, start)
    share = 1 / jnp.where(total == 0, 1, total)  # A query may see no key.
    result = weighted * share
    return result, (q, k, v, seen, result, largest, share)


def _backward(step_size: int, saved: PyTree, d_result: jax.Array) -> PyTree:
    """With the weights `p`, the scores' gradient is `p * (d_result @ v.T - d_result . result)`."""
    q, k, v, seen, result, largest, share = saved
    centre = jnp.sum(d_result * result, 3, keepdims=True)

    def step(visit: _Visit, d_q: jax.Array, d_keys: PyTree) -> tuple[jax.Array, PyTree]:
        (q, d_result, largest, share, centre), (k, v) = visit.queries, visit.keys
        weights = jnp.exp(jnp.where(visit.is_seen, _pairs(q, k) - largest, -jnp.inf)) * share
        slopes = jnp.where(visit.is_seen, weights * (_pairs(d_result, v) - centre), 0)
        parts = _weighted(slopes.mT, q), _weighted(weights.mT, d_result)
        d_keys = jax.tree.map(
            lambda total, part: total.at[visit.key_tiles].add(part, mode="drop"), d_keys, parts
        )
        return d_q + _weighted(slopes, k), d_keys

    def zeros(like: jax.Array) -> jax.Array:
        return jnp.zeros(like.shape, result.dtype)

    queries = q, d_result.astype(q.dtype), largest, share, centre
    d_q, (d_k, d_v) = _sweep(
        step_size, step, queries, (k, v), seen, lambda own: zeros(own[0]), (zeros(k), zeros(v))
    )
    return d_q.astype(q.dtype), d_k.astype(k.dtype), d_v.astype(v.dtype), None


_attend.defvjp(_forward, _backward)
