"""Finds the k entries of largest magnitude in every group of rows, exactly and without sorting.

A group is a leaf for Deep Gradient Compression, and a single row for local steps. Of equal
magnitudes the earliest wins, so padding is never chosen. NaN ranks above infinity, and infinity
above every number.

`lax.top_k` would be one operation for each leaf and stage, and on CPU it costs up to a thousand
momentum updates. Here one radix selection serves all groups at once.

If a leaf is divided among the devices along `axes`, they exchange only counts, and each gets its
own share of the answer.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from optix_ops._compression._layout import Layout

_WORD = 32  # A set of entries is the bits of uint32 words. A block is the entries of one word.
_PLACES = np.arange(_WORD, dtype=np.uint32)
# For each of the five bits of a place in a word, the set of the places that lack that bit.
_PLACES_WITHOUT_BIT = np.array([0x55555555, 0x33333333, 0x0F0F0F0F, 0x00FF00FF, 0xFFFF], np.uint32)


class _Search(NamedTuple):
    bit: jax.Array  # The bit of the keys that is looked at next.
    missing: jax.Array  # How many more entries each group needs.
    chosen: jax.Array  # The set of the entries that are known to be among the largest.
    candidates: jax.Array  # The set of those that still may be.


def largest_mask(
    buffer: jax.Array, layout: Layout, k: ArrayLike, axes: tuple[str, ...] = ()
) -> jax.Array:
    """Whether each entry is among the `k[i]` largest of its leaf `i`. `k` may be traced."""
    rows = _bits(buffer).reshape(-1, layout.row)
    words = _largest(rows, jnp.asarray(layout.leaf_of_row), k, axes)
    # Without the barrier, XLA fuses the reshape and divides each index by 32 in scalar code.
    return lax.optimization_barrier(words[:, None] >> _PLACES[None, :] & 1 != 0).ravel()


def largest_positions(
    buffer: jax.Array, layout: Layout, k: Sequence[int], axes: tuple[str, ...] = ()
) -> jax.Array:
    """Where in the buffer the `k[i]` largest entries of each leaf `i` are, in increasing order.

    There are `sum(k)` positions. A device that holds fewer ends its list with `len(buffer)`.

    Where `k` is small, a first search of the blocks' maxima rules most blocks out. With blocks of
    2, the 2 largest of `1 4 | 9 8 | 2 3 | 5 0` lie in the 2 blocks with the largest maxima, so only
    `9 8 | 5 0` is searched.
    """
    leaf_of_row, blocks_in_row = jnp.asarray(layout.leaf_of_row), layout.row // _WORD

    def search(rows: jax.Array, leaf_of_row: jax.Array) -> tuple[jax.Array, jax.Array]:
        words = _largest(rows, leaf_of_row, np.array(k), axes)
        return _list_set_bits(words, sum(k)), jnp.arange(sum(k)) < _count(words).sum()

    blocks_needed = np.minimum(k, layout.rows * blocks_in_row)
    # Two searches take longer than one unless the first rules out some three quarters.
    if blocks_needed.sum() * _WORD > layout.size // 4:
        positions, is_here = search(_bits(buffer).reshape(-1, layout.row), leaf_of_row)
    else:
        blocks = buffer.reshape(-1, _WORD)
        bits = _bits(blocks)
        magnitudes = bits & jnp.iinfo(bits.dtype).max  # Without the sign bit.
        maxima = magnitudes.max(axis=1).reshape(-1, blocks_in_row)
        best = _list_set_bits(_largest(maxima, leaf_of_row, blocks_needed), blocks_needed.sum())
        found, is_here = search(_bits(blocks[best]), leaf_of_row[best // blocks_in_row])
        positions = best[found // _WORD] * _WORD + found % _WORD
    return jnp.where(is_here, positions, len(buffer)) if axes else positions


def largest_in_rows(rows: jax.Array, k: jax.Array, width: int) -> jax.Array:
    """The places of the `k[i]` largest entries of each row `i`, in `width` columns.

    A row with fewer than `width` repeats its last place, and one with none gets any places. The
    rows `[1, -5, 0, 3]` and `[7, 0, 2, 0]`, with `k = [2, 1]`, give `[1, 3]` and `[0, 0]`.
    """
    words = _largest(_bits(rows), jnp.arange(len(rows), dtype=jnp.int32), k)
    positions = _list_set_bits(words, len(rows) * width)
    in_earlier_rows = jnp.cumsum(k) - k
    rank_in_row = jnp.minimum(jnp.arange(width, dtype=jnp.int32)[None], k[:, None] - 1)
    return positions[in_earlier_rows[:, None] + rank_in_row] % rows.shape[1]


def _bits(x: jax.Array) -> jax.Array:
    """A float's bits. Without the sign bit, they are integers in the order of `|x|`."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def _largest(
    rows: jax.Array, group_of_row: jax.Array, k: ArrayLike, axes: tuple[str, ...] = ()
) -> jax.Array:
    """The set of the `k[i]` largest entries in the rows of each group `i`, ignoring the sign bit.

    An entry's key is its bits, followed by the inverted bits of its position. From the top bit
    down, the candidates that have the bit are all chosen if at least that many are missing, and
    otherwise they alone stay candidates. For the 2 largest of 110, 011, 010 and 001: only 110 has
    the first bit, and is chosen. 011 and 010 have the second, which is one too many, so 001 drops
    out. The third bit chooses 011.
    """
    blocks = rows.reshape(len(rows), -1, _WORD)
    shape = blocks.shape[:2]
    # Positions count on from one device to the next.
    devices, device = (lax.axis_size(axes), lax.axis_index(axes)) if axes else (1, 0)
    position_bits = max(devices * rows.size - 1, _WORD).bit_length()

    def have_value_bit(bit: jax.Array) -> jax.Array:
        ones = (blocks >> (bit - position_bits).astype(blocks.dtype) & 1).astype(jnp.uint32)
        return (ones << _PLACES[None, None, :]).sum(axis=2, dtype=jnp.uint32)

    def lack_position_bit(bit: jax.Array) -> jax.Array:
        firsts = device * rows.size + jnp.arange(0, rows.size, _WORD, dtype=jnp.int32)
        # A higher bit is the same throughout a block. As a uint32, 0 - 1 is the set of all places.
        all_or_none = (firsts.reshape(shape) >> bit & 1).astype(jnp.uint32) - 1
        by_place = jnp.asarray(_PLACES_WITHOUT_BIT)[bit]
        return jnp.where(bit < len(_PLACES_WITHOUT_BIT), by_place, all_or_none)

    def have_any_bit(bit: jax.Array) -> jax.Array:
        return lax.cond(bit >= position_bits, have_value_bit, lack_position_bit, bit)

    def narrow(have: Callable[[jax.Array], jax.Array], search: _Search) -> _Search:
        bit, missing, chosen, candidates = search
        high = candidates & have(bit)
        in_row = _count(high).sum(axis=1, dtype=jnp.int32)
        in_group = jax.ops.segment_sum(in_row, group_of_row, len(missing), indices_are_sorted=True)
        in_group = lax.psum(in_group, axes)
        fits = in_group <= missing
        taken = jnp.where(fits[group_of_row, None], high, 0)
        candidates = jnp.where(fits[group_of_row, None], candidates ^ high, high)
        return _Search(bit - 1, missing - jnp.where(fits, in_group, 0), chosen | taken, candidates)

    def until_done(start: _Search) -> _Search:
        step = functools.partial(narrow, have_any_bit)
        return lax.while_loop(lambda x: (x.bit >= 0) & x.missing.any(), step, start)

    def through_all_bits(start: _Search) -> _Search:
        """An accelerator would wait for its host at each branch, and at each test for the end."""
        by_value = lax.fori_loop(0, value_bits, lambda _, x: narrow(have_value_bit, x), start)
        return lax.fori_loop(0, position_bits, lambda _, x: narrow(lack_position_bit, x), by_value)

    value_bits, nobody = jnp.iinfo(rows.dtype).bits - 1, jnp.zeros(shape, jnp.uint32)  # No sign.
    top_bit = jnp.int32(value_bits + position_bits - 1)
    _, missing, chosen, candidates = lax.platform_dependent(
        _Search(top_bit, jnp.asarray(k, jnp.int32), nobody, ~nobody),
        cpu=until_done,
        default=through_all_bits,
    )
    # Keys differ, so a group that still misses an entry has exactly one candidate left.
    return jnp.where(missing[group_of_row, None] > 0, chosen | candidates, chosen).ravel()


def _list_set_bits(words: jax.Array, size: int) -> jax.Array:
    """The positions of the first `size` bits that are set. Any beyond the last mean nothing.

    `jnp.nonzero` would visit every bit, and this visits each word and each result. With words of
    eight bits, written from place 0 on, 01001000 00000000 00100000 gives 1, 4 and 18:

        results in earlier words     0  2  2      for each word
        word of the result           0  0  2      for each result
        rank within that word        0  1  0
        place of that set bit        1  4  2
    """
    counts = _count(words)
    earlier = jnp.cumsum(counts) - counts
    # The word of result i is the last of those that have at most i results before them.
    word = jnp.cumsum(jnp.zeros(size, jnp.int32).at[earlier].add(1, mode="drop")) - 1
    bits, rank = words[word], jnp.arange(size, dtype=jnp.int32) - earlier[word]
    # A binary search for the last place that has at most `rank` set bits below it.
    place = jnp.zeros(size, jnp.uint32)
    for step in (16, 8, 4, 2, 1):
        below = (1 << (place + step)) - 1
        place = jnp.where(_count(bits & below) <= rank, place + step, place)
    return word * _WORD + place.astype(jnp.int32)


def _count(words: jax.Array) -> jax.Array:
    return lax.population_count(words).astype(jnp.int32)
