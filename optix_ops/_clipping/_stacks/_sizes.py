"""The size of each document, and the shapes of the batches that hold them.

The rows of a batch are as wide as the largest size that is ordinary in the data. Larger documents
are outliers, and a batch has room for those that it holds, rounded up so that few shapes occur.
With 20,000 documents of 20 words and one of 200,000, in batches of 1,184 rows:

    the batch          width    spill      sizes that are compiled
    without that one     32     none       32
    with it              32     262,144    32 and 262,144
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced
from optix_ops._documents import Array, Documents
from optix_ops._trees import PyTree

# Each size is compiled by itself, and smaller ones would save too little work to repay that.
SMALLEST = 32
# Tokens are the exception: their models are large, and sentences short. Those of SST-2 have 13
# tokens on average, and take 34 rows with sizes from 32, and 19 with sizes from 8.
_SMALLEST_FOR_TOKENS = 8
# A document has a quarter of the room at each level further out: size 32 holds 32 words in up to 8
# sentences. One with shorter sentences takes a larger size. The data's own ratio would be private.
_ROWS_A_PIECE = 4
# The rows are at most this many times as wide as the mean size. Outliers cost more compiling, and
# keep a batch from being cut, so this lets lengths be log-normal with a sigma of nearly 1.
_WIDEST = 16
# Each room of the spill is another compilation, and is this many times the one before.
_SPILL_GROWTH = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Sizes:
    """Those of a data set's examples.

    Attributes:
      of_examples: the size of each.
      possible: those that may occur, in rising order.
      width: the largest that is no outlier's.
      mean: about the mean of those up to `width`.
      spilled: a bound on the sum of the outliers' sizes.
      longest: if the documents are flat and their lengths are known, the largest.
    """

    of_examples: Array
    possible: tuple[int, ...]
    width: int
    mean: int
    spilled: int
    longest: int | None = None

    @classmethod
    def of(cls, columns: Sequence[Documents]) -> "Sizes":
        """An example has a document in each column, and the size of its largest."""
        needs = [need for documents in columns for need in _needs(documents.counts)]
        smallest = _SMALLEST_FOR_TOKENS if all(map(_holds_tokens, columns)) else SMALLEST
        if any(map(is_traced, needs)):
            return cls._of_traced(columns, functools.reduce(jnp.maximum, needs), smallest)
        need = np.max(needs, axis=0)
        ladder = _sizes_up_to(need.max(initial=0), smallest)
        sizes = ladder[np.searchsorted(ladder, need)]
        possible = tuple(np.unique(sizes).tolist()) or (smallest,)
        width = max(size for size in possible if size <= _WIDEST * _mean_up_to(size, sizes))
        spilled = int(sizes.sum(where=sizes > width, dtype=np.int64))
        is_flat = all(len(documents.levels) == 1 for documents in columns)
        longest = int(need.max(initial=0)) if is_flat else None
        return cls(sizes, possible, width, _mean_up_to(width, sizes), spilled, longest)

    @classmethod
    def _of_traced(cls, columns: Sequence[Documents], need: Array, smallest: int) -> "Sizes":
        """Any size may occur that the static limits allow."""
        limit = max(max(_needs(documents.rooms_for(1))) for documents in columns)
        ladder = _sizes_up_to(limit, smallest)
        sizes = jnp.take(ladder, jnp.searchsorted(ladder, need), mode="clip")
        needed = sum(sum(_needs(documents.rooms_for(len(need)))) for documents in columns)
        mean = max(needed // max(len(need), 1), SMALLEST)
        width = int(ladder[ladder <= _WIDEST * mean][-1])
        # A size is less than twice the need.
        spilled = 2 * needed if width < ladder[-1] else 0
        return cls(sizes, tuple(ladder.tolist()), width, mean, spilled)

    def spill_room(self, sizes: Array) -> int:
        """How many rows the spill has in a batch of these `sizes`: 0 if it has no outlier."""
        if is_traced(sizes):
            return self.spilled
        needed = int(sizes.sum(where=sizes > self.width, dtype=np.int64))
        if not needed:
            return 0
        # To start below what the rest of the batch holds would add compilations, and save little.
        room = max(sizes.size * self.mean, self.width)
        while room < needed:
            room *= _SPILL_GROWTH
        return min(room, self.spilled)


def rooms_of(size: int, depth: int) -> list[int]:
    """The room below each level, for a document of that size."""
    return [max(size // _ROWS_A_PIECE**above, 1) for above in reversed(range(depth))]


def _needs(counts: Sequence[PyTree]) -> list[PyTree]:
    """The size that so many items below each level call for: the inverse of `rooms_of`."""
    return [count * _ROWS_A_PIECE**above for above, count in enumerate(reversed(counts))]


def _holds_tokens(documents: Documents) -> bool:
    """By types alone, so that no document has a say in the size of another."""
    rows = jax.tree.leaves(documents.values)
    return len(documents.levels) == 1 and all(x.ndim == 1 and x.dtype.kind in "iub" for x in rows)


def _sizes_up_to(need: int, smallest: int) -> np.ndarray:
    """The sizes up to the first that is at least `need`: 32, 64 and 128 for 70."""
    sizes = [smallest]
    while sizes[-1] < need:
        sizes.append(2 * sizes[-1])
    return np.array(sizes, np.int32)


def _mean_up_to(size: int, sizes: np.ndarray) -> int:
    """The mean of the `sizes` up to `size`. It leaves one of that size out, as the one on trial."""
    counted = sizes[sizes <= size]
    if len(counted) < 2:
        return size
    return (int(counted.sum(dtype=np.int64)) - size) // (len(counted) - 1)
