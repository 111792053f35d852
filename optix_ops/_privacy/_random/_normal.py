"""The Gaussian noise of the checked run, as a function of a secret, a step and an entry's place.

A ChaCha block has four rows of four words. Each row gives an angle and a radius, and so two normal
numbers (Box and Muller). The entries of all leaves are numbered through, and each 64 of them are a
*tile*, which takes 8 blocks. The bits of an entry's number say where its noise comes from:

    tile (26 bits)   row of the block (2)   sine or cosine (1)   block of the tile (3)

So entry 219, which is 11 01 1 011 in binary, gets the cosine of row 1 of block 3 of tile 3. That
block's address is the number without its row and side: 11 00 0 011, or 195.

A radius from three words ends at 11.6. With little noise one example could carry an entry that far.
So then the same row of a second block, at 11 00 1 011, gives four more words.

There are two ways to those same numbers. `_in_tiles` runs each block once, for many leaves
together, which is fast to run and to compile. `_entry_by_entry` runs it once for each entry, in an
expression that is sharded as its leaf is and needs no memory.

Stored states resume with this noise, so none of its numbers may change.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from optix_ops._privacy._gaussians import by_real_parts, counters, drawn_once, label_words
from optix_ops._privacy._random import _chacha
from optix_ops._privacy._random._box_muller import box_muller
from optix_ops._splitting import split
from optix_ops._varying import count_devices

# From this noise multiplier on, an example reaches a radius of 11.6 with a chance below 2e-18.
_LEAST_FOR_ONE_BLOCK = 0.4
# Leaves from this size on are numbered after the others, and on a mesh are drawn entry by entry.
_LARGE = 1 << 19
# Leaves are drawn together up to this many entries, which is 64 MB of noise.
_ENTRIES_AT_ONCE = 1 << 24
# A tile has 8 blocks because a CPU's vector has 8 words.
_ROWS, _SIDES, _BLOCKS = 4, 2, 8
_TILE = _ROWS * _SIDES * _BLOCKS


class _Place(NamedTuple):
    """The number of the first entry of leaf number `leaf`, in two words, and how many follow."""

    leaf: int
    low: int
    high: int
    entries: int


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Stream:
    """The blocks of one step. `words` is all of their input but the two words of the address."""

    words: jax.Array
    blocks_per_radius: int = dataclasses.field(metadata={"static": True})

    @jax.jit  # Traced once for all leaves of a shape.
    def rows(self, low: jax.Array, high: ArrayLike) -> list[list[jax.Array]]:
        """The four rows at an address. With a second block, each is 8 words long."""
        *start, step, label = self.words
        addresses = [low, low | np.uint32(_BLOCKS)][: self.blocks_per_radius]
        blocks = [_chacha.block([*start, address, high, step, label]) for address in addresses]
        return [[x for block in blocks for x in block[4 * i : 4 * i + 4]] for i in range(_ROWS)]


def largest_radius(noise_multiplier: float) -> float:
    """Where the noise ends: at 11.6, or with little noise at 17.66."""
    digits = 4 * _blocks_per_radius(noise_multiplier) - 1
    # The uniform number of `radius_from` is at least half of its last digit's unit.
    return math.sqrt(2 * (32 * digits + 1) * math.log(2))


def _blocks_per_radius(noise_multiplier: float) -> int:
    return 1 if noise_multiplier >= _LEAST_FOR_ONE_BLOCK else 2


def gaussian_like(
    secret: jax.Array,
    step: jax.Array,
    leaves: Sequence[jax.Array],
    names: Sequence[str],
    noise_multiplier: float,
) -> list[jax.Array]:
    """Independent standard normal numbers, in the real and imaginary part of each entry.

    `noise_multiplier` says only how long their tail must be.
    """
    label = label_words(names, 1)[0] | np.uint32(1)  # `_in_tiles` needs it odd.
    blocks = _blocks_per_radius(noise_multiplier)
    draw = functools.partial(_draw, blocks, secret, step.astype(np.uint32), label)
    return by_real_parts(draw, leaves)


@functools.partial(jax.jit, static_argnums=0)
def _draw(
    blocks_per_radius: int,
    secret: jax.Array,
    step: jax.Array,
    label: jax.Array,
    leaves: list[jax.Array],
) -> list[jax.Array]:
    # As one array that XLA cannot see into. It would spend seconds on moving constants around.
    words = jnp.stack([*_chacha.first_words(secret), step, label])
    stream = _Stream(jax.lax.optimization_barrier(words), blocks_per_radius)
    noise, together = {}, []
    for place in _places(leaves):
        x = leaves[place.leaf]
        may_be_sharded = x.size >= _LARGE and not jax.typeof(x).sharding.mesh.empty
        if may_be_sharded or x.dtype != np.float32 or x.size >= 2**31:
            noise[place.leaf] = _entry_by_entry(stream, place, x)
        else:
            together.append(place)
    for run in _runs(together):
        sizes = [place.entries for place in run]
        pieces = split(_in_tiles(stream, run[0], sum(sizes), leaves[run[-1].leaf]), sizes)
        for place, piece in zip(run, pieces, strict=True):
            noise[place.leaf] = piece.reshape(leaves[place.leaf].shape)
    return [noise[i] for i in range(len(leaves))]


def _places(leaves: Sequence[jax.Array]) -> Iterator[_Place]:
    """Numbers the leaves' entries through. The high word moves on when the low one would overflow.

    A leaf of 2^32 entries or more is a stack of slabs, as `counters` numbers it. Each slab has
    `entries` entries, and a high word of its own.
    """
    low = high = 0
    for i in sorted(range(len(leaves)), key=lambda i: leaves[i].size >= _LARGE):
        entries = 1
        for length in reversed(leaves[i].shape):
            entries *= length if entries * length < 2**32 else 1
        slabs = leaves[i].size // max(entries, 1)
        if low + entries >= 2**32:
            low, high = 0, high + 1
        yield _Place(i, low, high, entries)
        low, high = (low + entries, high) if slabs <= 1 else (0, high + slabs)


def _runs(places: Sequence[_Place]) -> list[list[_Place]]:
    """Groups leaves whose entries follow each other."""
    runs = [[place] for place in places[:1]]
    for last, place in itertools.pairwise(places):
        follows = (place.low, place.high) == (last.low + last.entries, last.high)
        if follows and place.low + place.entries - runs[-1][0].low <= _ENTRIES_AT_ONCE:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs


def _in_tiles(stream: _Stream, first: _Place, count: int, after: jax.Array) -> jax.Array:
    """The noise of `count` entries from `first` on.

    A CPU draws it once `after` is there, into memory that the gradient no longer needs.
    """
    skipped = first.low % _TILE
    # With a single tile on a device, XLA's simplifier goes round in circles for seconds.
    tiles = max(math.ceil((skipped + count) / _TILE), 2 * count_devices(after))
    shape = tiles, _ROWS, _SIDES, _BLOCKS

    def rows_at(tile: jax.Array, block: jax.Array) -> list[list[jax.Array]]:
        low = np.uint32(first.low - skipped) + tile * np.uint32(_TILE) + block
        return stream.rows(low, np.uint32(first.high))

    def in_one_loop() -> jax.Array:
        # An XLA kernel for a CPU has only one result. So this is written as if each entry ran its
        # own block, and LLVM moves the cipher out of the loops over rows and sides.
        tile, row, side, block = (jax.lax.broadcasted_iota(np.uint32, shape, i) for i in range(4))
        return _normal(rows_at(tile, block), row, side, np.float32)

    def in_a_branch() -> jax.Array:
        # On a CPU an optimization barrier does not hold, but a branch does. The label is odd.
        always = (stream.words[-1] & 1) == 1
        if after.size and jax.typeof(after).sharding.mesh.empty:
            always |= jnp.isnan(after[(0,) * after.ndim])
        never = functools.partial(jnp.full_like, stream.words, np.nan, np.float32, shape)
        return jax.lax.cond(always, in_one_loop, never)

    def in_two_steps() -> jax.Array:
        # Elsewhere one kernel writes all words, and a second makes normal numbers of them.
        tile, block = (jax.lax.broadcasted_iota(np.uint32, (tiles, _BLOCKS), i) for i in range(2))
        written = jax.lax.optimization_barrier(rows_at(tile, block))
        rows = jax.tree.map(lambda x: jax.lax.broadcast_in_dim(x, shape, (0, 3)), written)
        row, side = (jax.lax.broadcasted_iota(np.uint32, shape, i) for i in (1, 2))
        return drawn_once(_normal(rows, row, side, np.float32))

    noise = jax.lax.platform_dependent(cpu=in_a_branch, default=in_two_steps)
    return noise.ravel()[skipped : skipped + count]


def _entry_by_entry(stream: _Stream, place: _Place, like: jax.Array) -> jax.Array:
    entry, slab = counters(like)
    number = entry + np.uint32(place.low)
    rows = stream.rows(number & ~np.uint32(0b11_1_000), slab + np.uint32(place.high))
    return drawn_once(_normal(rows, (number >> 4) & 0b11, (number >> 3) & 1, like.dtype))


def _normal(
    rows: Sequence[Sequence[jax.Array]], row: jax.Array, side: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """Each entry's normal number, from its own row of words."""
    which = row.astype(np.int32)
    angle, *digits = (jax.lax.select_n(which, *column) for column in zip(*rows, strict=True))
    return box_muller(angle, digits, side == 1, dtype)
