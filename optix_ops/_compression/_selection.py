"""Finds the k entries of largest magnitude in every leaf of a buffer, exactly and without sorting.

Of equal magnitudes the earliest wins, so padding is never chosen. NaN ranks above infinity, and
infinity above every number.

`lax.top_k` would be one operation for each leaf and stage, and on CPU it costs up to a thousand
momentum updates. Here one radix selection serves all leaves at once.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optix_ops._compression._layout import ROW, Layout

_WORD = 32  # A set of entries is the bits of uint32 words. A block is the entries of one word.
_PLACES = np.arange(_WORD, dtype=np.uint32)


class _Search(NamedTuple):
    bit: jax.Array
    room: jax.Array  # How many more entries each leaf needs.
    chosen: jax.Array
    candidates: jax.Array


def largest_mask(buffer: jax.Array, layout: Layout, k: ArrayLike) -> jax.Array:
    """Whether each entry is among the `k[i]` largest of its leaf `i`. `k` may be traced."""
    words = _largest(_bits(buffer).reshape(-1, ROW), jnp.asarray(layout.leaf_of_row), k)
    # Without the barrier, XLA fuses the reshape and divides each index by 32 in scalar code.
    return lax.optimization_barrier(words[:, None] >> _PLACES[None, :] & 1 != 0).ravel()


def largest_positions(buffer: jax.Array, layout: Layout, k: Sequence[int]) -> jax.Array:
    """Where in the buffer the `k[i]` largest entries of each leaf `i` are, in increasing order."""

    def search(rows: jax.Array, leaf_of_row: jax.Array, k: ArrayLike) -> jax.Array:
        return _members(_largest(rows, leaf_of_row, k), int(np.sum(k)))

    leaf_of_row, blocks_in_row = jnp.asarray(layout.leaf_of_row), ROW // _WORD
    blocks_needed = np.minimum(k, layout.rows * blocks_in_row)
    if blocks_needed.sum() * _WORD > layout.size // 4:
        return search(_bits(buffer).reshape(-1, ROW), leaf_of_row, np.array(k))

    # The k largest entries lie in the k blocks with the largest maxima, so search only those.
    blocks = buffer.reshape(-1, _WORD)
    bits = _bits(blocks)
    maxima = (bits & jnp.iinfo(bits.dtype).max).max(axis=1)
    best = search(maxima.reshape(-1, blocks_in_row), leaf_of_row, blocks_needed)
    found = search(_bits(blocks[best]), leaf_of_row[best // blocks_in_row], np.array(k))
    return best[found // _WORD] * _WORD + found % _WORD


def _bits(x: jax.Array) -> jax.Array:
    """A float's bits. Without the sign bit, they are integers in the order of `|x|`."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def _largest(rows: jax.Array, leaf_of_row: jax.Array, k: ArrayLike) -> jax.Array:
    """The set of the `k[i]` largest entries in the rows of each leaf `i`, ignoring the sign bit.

    An entry's key is its bits, followed by the inverted bits of its position. From the top bit
    down, the candidates that have the bit are all chosen if there is room for them, and otherwise
    they alone stay candidates.
    """
    blocks = rows.reshape(len(rows), -1, _WORD)
    shape = blocks.shape[:2]
    position_bits = max(rows.size - 1, _WORD).bit_length()

    def have_value_bit(bit: jax.Array) -> jax.Array:
        ones = (blocks >> (bit - position_bits).astype(blocks.dtype) & 1).astype(jnp.uint32)
        return (ones << _PLACES[None, None, :]).sum(axis=2, dtype=jnp.uint32)

    def lack_position_bit(bit: jax.Array) -> jax.Array:
        firsts = jnp.arange(0, rows.size, _WORD, dtype=jnp.int32).reshape(shape)
        by_place = np.array([0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0xFFFF], np.uint32)
        by_word = (firsts >> bit & 1).astype(jnp.uint32) - 1
        return jnp.where(bit < len(by_place), jnp.asarray(by_place)[bit], by_word)

    def narrow(search: _Search) -> _Search:
        bit, room, chosen, candidates = search
        high = candidates & lax.cond(bit >= position_bits, have_value_bit, lack_position_bit, bit)
        in_row = _count(high).sum(axis=1, dtype=jnp.int32)
        in_leaf = jax.ops.segment_sum(in_row, leaf_of_row, len(room), indices_are_sorted=True)
        fits = in_leaf <= room
        taken = jnp.where(fits[leaf_of_row, None], high, 0)
        candidates = jnp.where(fits[leaf_of_row, None], candidates ^ high, high)
        return _Search(bit - 1, room - fits * in_leaf, chosen | taken, candidates)

    top_bit = jnp.int32(jnp.iinfo(rows.dtype).bits - 2 + position_bits)
    nobody = jnp.zeros(shape, jnp.uint32)
    _, room, chosen, candidates = lax.while_loop(
        lambda search: (search.bit >= 0) & search.room.any(),
        narrow,
        _Search(top_bit, jnp.asarray(k, jnp.int32), nobody, ~nobody),
    )
    # Keys differ, so a leaf that still has room has one place and one candidate left.
    return jnp.where(room[leaf_of_row, None] > 0, chosen | candidates, chosen).ravel()


def _members(words: jax.Array, size: int) -> jax.Array:
    """The positions in a set that has `size` of them."""
    counts = _count(words)
    starts = jnp.cumsum(counts) - counts
    word = jnp.cumsum(jnp.zeros(size, jnp.int32).at[starts].add(1, mode="drop")) - 1
    bits, earlier = words[word], jnp.arange(size, dtype=jnp.int32) - starts[word]
    place = jnp.zeros(size, jnp.uint32)
    for step in (16, 8, 4, 2, 1):
        place = jnp.where(_count(bits & (1 << place + step) - 1) <= earlier, place + step, place)
    return word * _WORD + place.astype(jnp.int32)


def _count(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)
