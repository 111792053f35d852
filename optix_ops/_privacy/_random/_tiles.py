"""Gives each entry of many arrays its own ChaCha words, in few kernels and under any sharding.

A ChaCha block has four rows of four words. A `Kind` of value takes a row, and makes a few values of
it, its *sides*: two normal numbers, or the four words as they are. The entries of all leaves are
numbered through, and a *tile* is as many of them as 8 blocks serve. The bits of an entry's number
say where its value comes from. With two sides, a tile has 64 entries:

    tile (26 bits)   row of the block (2)   side (1)   block of the tile (3)

So entry 219, which is 11 01 1 011 in binary, gets side 1 of row 1 of block 3 of tile 3. That
block's address is the number without its row and side: 11 00 0 011, or 195. A kind that needs rows
of eight words also gets the same row of a second block, at 11 00 1 011.

There are three ways to those same values. `_in_tiles` runs each block once, for many leaves
together, which is fast to run and to compile. On a mesh, each device must draw only its own part of
a large leaf. `_in_its_shape` does that with each block once too, if whole tiles fill the leaf's
last axes. `_entry_by_entry` takes any leaf, and runs a block for each entry.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from optix_ops._privacy._random import _chacha
from optix_ops._splitting import split
from optix_ops._varying import count_devices

# Leaves from this size on are numbered after the others, and on a mesh are drawn by themselves.
_LARGE = 1 << 19
# Leaves are drawn together up to this many entries, which is 64 MB.
_ENTRIES_AT_ONCE = 1 << 24
# A tile has 8 blocks because a CPU's vector has 8 words.
_ROWS, _BLOCKS = 4, 8
# A large leaf starts at a multiple of this, which is where a tile of any kind does.
_LARGEST_TILE = 128


class Kind(NamedTuple):
    """What is made of a row of words.

    Attributes:
      sides: how many values a row gives: 2 or 4.
      blocks: how many blocks a row is taken from: 1 or 2.
      dtype: that of the leaves which can be drawn together.
      make: (an entry's row of words, its side, its dtype) -> its value
    """

    sides: int
    blocks: int
    dtype: DTypeLike
    make: Callable[[Sequence[jax.Array], jax.Array, DTypeLike], jax.Array]

    @property
    def tile_size(self) -> int:
        return _ROWS * self.sides * _BLOCKS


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
    kind: Kind = dataclasses.field(metadata={"static": True})

    @jax.jit  # Traced once for all leaves of a shape.
    def rows(self, low: jax.Array, high: ArrayLike) -> list[list[jax.Array]]:
        """The four rows at an address. With a second block, each is 8 words long."""
        *start, step, label = self.words
        addresses = [low, low | np.uint32(_BLOCKS)][: self.kind.blocks]
        blocks = [_chacha.block([*start, address, high, step, label]) for address in addresses]
        return [[x for block in blocks for x in block[4 * i : 4 * i + 4]] for i in range(_ROWS)]

    def values(
        self, rows: Sequence[Sequence[jax.Array]], row: jax.Array, side: jax.Array, dtype: DTypeLike
    ) -> jax.Array:
        """Each entry's value, from its own row of words."""
        which = row.astype(np.int32)
        words = [jax.lax.select_n(which, *column) for column in zip(*rows, strict=True)]
        return self.kind.make(words, side, dtype)

    @jax.jit
    def tiles(self, starts: jax.Array, high: jax.Array) -> jax.Array:
        """The values of the tiles that start at these numbers, on two more axes, for accelerators.

        One kernel runs each block and writes all its values. Putting them in order is left to
        whatever reads them, so it costs no pass of its own.
        """
        kind = self.kind
        blocks = jax.lax.broadcasted_iota(np.uint32, (*starts.shape, _BLOCKS), starts.ndim)
        make = jax.jit(kind.make, static_argnums=2)
        rows = self.rows(starts[..., None] + blocks, high)
        sides = [jnp.full_like(blocks, side) for side in range(kind.sides)]
        made = [make(words, side, kind.dtype) for words in rows for side in sides]
        shape = (*starts.shape, len(made), _BLOCKS)
        made = jax.lax.optimization_barrier(made)
        written = [jnp.broadcast_to(x[..., None, :], shape) for x in made]
        return jax.lax.select_n(jax.lax.broadcasted_iota(np.int32, shape, starts.ndim), *written)


@functools.partial(jax.jit, static_argnums=0)
def draw(
    kind: Kind, secret: jax.Array, step: jax.Array, label: jax.Array, leaves: list[jax.Array]
) -> list[jax.Array]:
    """An array like each leaf. Other words as `secret`, `step` or `label` give other values.

    `label` must be odd. That leaves the blocks with an even one for other uses of the secret.
    """
    # As one array that XLA cannot see into. It would spend seconds on moving constants around.
    words = jnp.stack([*_chacha.first_words(secret), step, label])
    stream = _Stream(jax.lax.optimization_barrier(words), kind)
    drawn, together = {}, []
    for place in _places(leaves):
        x = leaves[place.leaf]
        if x.dtype != kind.dtype or x.size >= 2**31:
            drawn[place.leaf] = _entry_by_entry(stream, place, x)
        elif x.size >= _LARGE and jax.typeof(x).sharding.mesh.size > 1:
            drawn[place.leaf] = jax.lax.platform_dependent(
                x,
                cpu=functools.partial(_entry_by_entry, stream, place),
                default=functools.partial(_in_its_shape, stream, place),
            )
        else:
            together.append(place)
    for run in _runs(together):
        sizes = np.diff([place.low for place in run] + [run[-1].low + run[-1].entries]).tolist()
        pieces = split(_in_tiles(stream, run[0], sum(sizes), leaves[run[-1].leaf]), sizes)
        for place, piece in zip(run, pieces, strict=True):
            drawn[place.leaf] = piece[: place.entries].reshape(leaves[place.leaf].shape)
    return [drawn[i] for i in range(len(leaves))]


def _places(leaves: Sequence[jax.Array]) -> Iterator[_Place]:
    """Numbers the leaves' entries through. The high word moves on when the low one would overflow.

    A leaf of 2^32 entries or more is a stack of slabs, as `_counters` numbers it. Each slab has
    `entries` entries, and a high word of its own.
    """
    low = high = 0
    for i in sorted(range(len(leaves)), key=lambda i: leaves[i].size >= _LARGE):
        entries = 1
        for length in reversed(leaves[i].shape):
            entries *= length if entries * length < 2**32 else 1
        slabs = leaves[i].size // max(entries, 1)
        if leaves[i].size >= _LARGE:
            low += -low % _LARGEST_TILE
        if low + entries >= 2**32:
            low, high = 0, high + 1
        yield _Place(i, low, high, entries)
        low, high = (low + entries, high) if slabs <= 1 else (0, high + slabs)


def _runs(places: Sequence[_Place]) -> list[list[_Place]]:
    """Groups leaves whose entries follow each other, but for a gap of less than a tile."""
    runs = [[place] for place in places[:1]]
    for last, place in itertools.pairwise(places):
        follows = place.high == last.high and place.low - last.low - last.entries < _LARGEST_TILE
        if follows and place.low + place.entries - runs[-1][0].low <= _ENTRIES_AT_ONCE:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs


def _in_tiles(stream: _Stream, first: _Place, count: int, after: jax.Array) -> jax.Array:
    """The values of `count` entries from `first` on.

    A CPU draws it once `after` is there, into memory that the gradient no longer needs.
    """
    kind, tile_size = stream.kind, stream.kind.tile_size
    skipped = first.low % tile_size
    # With a single tile on a device, XLA's simplifier goes round in circles for seconds.
    tiles = max(math.ceil((skipped + count) / tile_size), 2 * count_devices(after))
    shape = tiles, _ROWS, kind.sides, _BLOCKS

    def start_of(tile: jax.Array) -> jax.Array:
        return np.uint32(first.low - skipped) + tile * np.uint32(tile_size)

    def in_one_loop() -> jax.Array:
        # An XLA kernel for a CPU has only one result. So this is written as if each entry ran its
        # own block, and LLVM moves the cipher out of the loops over rows and sides.
        tile, row, side, block = (jax.lax.broadcasted_iota(np.uint32, shape, i) for i in range(4))
        rows = stream.rows(start_of(tile) + block, np.uint32(first.high))
        return stream.values(rows, row, side, kind.dtype)

    def in_a_branch() -> jax.Array:
        # On a CPU an optimization barrier does not hold, but a branch does. The label is odd.
        always = (stream.words[-1] & 1) == 1
        if after.size and jax.typeof(after).sharding.mesh.empty:
            always |= after[(0,) * after.ndim] == 0
        spoiled = np.nan if jnp.issubdtype(kind.dtype, np.floating) else 0
        never = functools.partial(jnp.full_like, stream.words, spoiled, kind.dtype, shape)
        return jax.lax.cond(always, in_one_loop, never)

    def elsewhere() -> jax.Array:
        starts = start_of(jax.lax.iota(np.uint32, tiles))
        return stream.tiles(starts, np.uint32(first.high)).reshape(shape)

    values = jax.lax.platform_dependent(cpu=in_a_branch, default=elsewhere)
    return values.ravel()[skipped : skipped + count]


def _in_its_shape(stream: _Stream, place: _Place, like: jax.Array) -> jax.Array:
    """A leaf of (300, 128) is drawn as (300, 2) tiles of 64, which XLA shards like the leaf."""
    tile_size = stream.kind.tile_size
    fitting = [i for i in range(like.ndim) if math.prod(like.shape[i:]) % tile_size == 0]
    if not fitting:
        return _entry_by_entry(stream, place, like)
    grid = (*like.shape[: fitting[-1]], math.prod(like.shape[fitting[-1] :]) // tile_size)

    def values(stream: _Stream) -> jax.Array:
        numbers, _ = _counters(jnp.zeros(grid, np.uint32))
        # Out of XLA's sight, so that leaves of one shape have one kernel.
        first = jax.lax.optimization_barrier(np.uint32(place.low))
        starts = first + numbers * np.uint32(tile_size)
        return stream.tiles(starts, np.uint32(place.high)).reshape(like.shape)

    sharding = jax.typeof(like).sharding
    if axes := sharding.mesh.explicit_axes:
        return jax.sharding.auto_axes(values, axes=axes, out_sharding=sharding)(stream)
    return values(stream) + jnp.zeros_like(like)


def _entry_by_entry(stream: _Stream, place: _Place, like: jax.Array) -> jax.Array:
    entry, slab = _counters(like)
    number, sides = entry + np.uint32(place.low), stream.kind.sides
    row_and_side = np.uint32((_ROWS * sides - 1) * _BLOCKS)  # Their bits in the number.
    rows = stream.rows(number & ~row_and_side, slab + np.uint32(place.high))
    within = (number & row_and_side) >> 3  # The lowest 3 bits are the block.
    row, side = within >> (sides.bit_length() - 1), within & (sides - 1)
    return _drawn_once(stream.values(rows, row, side, like.dtype))


def _counters(like: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Two words that number the entries of `like`, sharded as it is.

    The first counts through the last axes, as many as fit in 32 bits, and the second through the
    others. For the shape (2, 3) they are [[0, 1, 2], [3, 4, 5]] and zeros.
    """
    words, strides = [jnp.zeros_like(like, jnp.uint32)] * 2, [1, 1]
    for axis in reversed(range(like.ndim)):
        word = int(strides[0] * like.shape[axis] >= 2**32)
        position = jax.lax.broadcasted_iota(jnp.uint32, like.shape, axis)
        words[word] += position * np.uint32(strides[word])
        strides[word] *= like.shape[axis]
    return words[0], words[1]


def _drawn_once(values: jax.Array) -> jax.Array:
    """Keeps XLA from running the cipher again for each use of `values`, as Adam has two.

    On a CPU they must end in a division for that, which XLA never repeats there.
    """
    return jax.lax.platform_dependent(values, cpu=lambda x: x, default=jax.lax.optimization_barrier)
