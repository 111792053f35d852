"""Works through a batch in pieces, so that memory does not grow with it and padding costs little.

Each device takes its real rows first, and the loop stops once all have run out. With two devices,
and pieces of two rows on each:

    device 0    a . b c . .        a b | c . |
    device 1    d e . . . .        d e | . . |      two pieces of three
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._documents import merge_first_axes
from optix_ops._dtypes import wide_dtype
from optix_ops._loops import repeat
from optix_ops._trees import PyTree
from optix_ops._varying import count_devices

Sums = list[jax.Array]
# (rows, mask, the sums so far or None) -> (results with one entry a row, the sums with these rows)
OnRows = Callable[[PyTree, jax.Array, Sums | None], tuple[PyTree, Sums]]


def in_microbatches(
    function: OnRows,
    rows: PyTree,
    mask: jax.Array,
    size: int,
    sums_like: Sums,
    work: jax.Array | None = None,
    *,
    are_all_real: bool = False,
) -> tuple[PyTree, Sums]:
    """`function` on the real rows, at most `size` at a time, but one at least for each device.

    Unlike `optax.microbatch`, this takes any batch size, skips what is masked, and leaves every row
    on the device that holds it. `function` must give zeros for a masked row. With `work`, which is
    positive for the real rows, those that have the most go first. With `are_all_real` none is
    sorted or skipped, and the loop has a fixed length. The result is the same, whatever the mask.
    """
    if len(mask) <= size:
        return function(rows, mask, None)
    shards = count_shards(rows, mask)
    length, width = len(mask) // shards, max(size // shards, 1)
    count = -(-length // width)
    is_real, order = mask.reshape(shards, length), None
    if not are_all_real:
        priority = is_real.astype(np.int32) if work is None else work.reshape(shards, length)
        order = jnp.argsort(-priority)
    # Traced once, for its shapes and for the loop alike.
    function = jax.jit(function)

    def piece(index: jax.Array) -> tuple[PyTree, jax.Array]:
        ranks = index * width + jnp.arange(width, dtype=np.int32)
        # The last piece is filled up with the last row, which is then masked.
        inside = jnp.minimum(ranks, length - 1)
        own = jax.lax.broadcast(inside, (shards,)) if order is None else order[:, inside]
        own_rows, own_mask = _taken((rows, mask), own)
        return own_rows, own_mask & jnp.tile(ranks < length, shards)

    def add_piece(index: jax.Array, so_far: tuple[PyTree, Sums]) -> tuple[PyTree, Sums]:
        new, sums = function(*piece(index), so_far[1])
        write = functools.partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
        return jax.tree.map(write, so_far[0], new), sums

    def by_device(x: jax.Array) -> jax.Array:
        pieces = x.reshape(count, shards, width, *x.shape[2:])
        return jax.lax.collapse(pieces.swapaxes(0, 1), 1, 3)

    no_sums = [_zeros(x.shape, wide_dtype(x.dtype), mask) for x in sums_like]
    types, _ = function.trace(*piece(jnp.int32(0)), no_sums).out_info
    start = jax.tree.map(lambda t: _zeros((count, *t.shape), t.dtype, mask), types), no_sums
    if order is None:
        numbers = jnp.arange(count, dtype=np.int32)
        (results, sums), _ = jax.lax.scan(lambda x, i: (add_piece(i, x), None), start, numbers)
        return jax.tree.map(lambda x: merge_first_axes(by_device(x)[:, :length]), results), sums
    needed = (is_real.sum(1, dtype=np.int32).max() + width - 1) // width
    results, sums = repeat(add_piece, start, needed, at_most=count)
    in_order = jax.tree.map(lambda x: merge_first_axes(by_device(x)), results)
    return _taken(in_order, jnp.argsort(order)), sums


def count_shards(rows: PyTree, mask: jax.Array) -> int:
    """Into how many equal parts the devices may have cut the batch."""
    return math.gcd(len(mask), count_devices(rows))


def zero_where_not(mask: jax.Array, x: jax.Array) -> jax.Array:
    """`x`, with zeros in the rows that `mask` leaves out."""
    return jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, jnp.zeros_like(x))


def _taken(tree: PyTree, places: jax.Array) -> PyTree:
    """The rows of each device at its line of `places`. None leaves its device."""

    def take(x: jax.Array, line: jax.Array) -> jax.Array:
        return x.at[line].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def leaf(x: jax.Array) -> jax.Array:
        if len(places) == 1:  # XLA may copy the whole batch for a reshape.
            return take(x, places[0])
        by_device = x.reshape(len(places), len(x) // len(places), *x.shape[1:])
        return merge_first_axes(jax.vmap(take)(by_device, places))

    return jax.tree.map(leaf, tree)


def _zeros(shape: tuple[int, ...], dtype: jax.typing.DTypeLike, mask: jax.Array) -> jax.Array:
    # Inside shard_map, zeros must vary over the same axes as what they stand in for.
    return jnp.zeros_like(mask, dtype, shape=shape)
