"""What every kind of data becomes, a `Reader`; and the readers of arrays and of documents."""

import abc
import dataclasses
import sys
from collections.abc import Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from optix_ops._clipping._stacks import ALL_ROWS, Column
from optix_ops._privacy._loading._memory_maps import ByReference, may_be_in_a_file
from optix_ops._privacy._loading._numbers import batch_dtype, check_exact, checked, marks_missing
from optix_ops._trees import PyTree

Indices = NDArray[np.int64]
# Of a leaf that may be in a file, `load` checks up to so many entries: 512 MB of float64. Those of
# a larger one are checked as they are read. Memory is checked whole, at about 8 GB a second.
CHECKED_ENTRIES = 2**26


class Reader(abc.ABC):
    """Reads one part of the user's tree by position. It pickles, and uses no device."""

    # How many rows it can be expected to read in about 0.2 s, if they are small.
    quick_rows: int = sys.maxsize
    # Whether it runs the user's code, which may be slow and may give other values each time.
    is_source: bool = False

    @abc.abstractmethod
    def take(self, indices: Indices) -> PyTree:
        """The rows at `indices`, of which there may be none. A batch can hold them exactly.

        A leaf in which NaN marks what is missing is a masked array with nothing masked.
        """

    def contents(self, indices: Indices) -> list[np.ndarray]:
        """Arrays that hold those rows and nothing else, one row after another."""
        return list(map(np.asarray, jax.tree.leaves(self.take(indices))))

    def find_nan(self, indices: Indices) -> PyTree:
        """For each leaf, which of those rows have a NaN that is not declared as a marker."""

        def find(rows: np.ndarray) -> NDArray[np.bool_]:
            if np.ma.isMaskedArray(rows):
                return np.zeros(len(rows), bool)
            return (rows != rows).any(tuple(range(1, rows.ndim)))

        return jax.tree.map(find, self.take(indices))


class ArrayReader(Reader):
    """An array, which may be in chunks as Arrow's are. It copies only the rows that are taken."""

    def __init__(self, name: str, chunks: Sequence[np.ndarray], keeps_64_bits: bool) -> None:
        self.name = name
        self.dtype = batch_dtype(name, chunks[0].dtype, keeps_64_bits)
        self.chunks = [ByReference(chunk) for chunk in chunks]
        self.starts = np.cumsum([0, *map(len, chunks)])
        self.row_shape = chunks[0].shape[1:]
        self.marks_missing = marks_missing(chunks[0])
        self.is_checked = sum(x.size for x in chunks if may_be_in_a_file(x)) <= CHECKED_ENTRIES
        if self.is_checked:
            for chunk, start in zip(chunks, self.starts.tolist(), strict=False):
                check_exact(name, chunk, self.dtype, start)

    def take(self, indices: Indices) -> np.ndarray:
        if len(self.chunks) == 1:
            rows = self.chunks[0].array[indices]
        else:
            rows = np.empty((len(indices), *self.row_shape), self.chunks[0].array.dtype)
            owners = np.searchsorted(self.starts, indices, "right") - 1
            for i in np.unique(owners):
                rows[owners == i] = self.chunks[i].array[indices[owners == i] - self.starts[i]]
        if not self.is_checked or isinstance(rows, np.ma.MaskedArray):
            rows = checked(self.name, rows, self.dtype, indices.item)
        return np.ma.array(rows) if self.marks_missing else rows


@dataclasses.dataclass(eq=False, repr=False)
class DocumentReader(Reader):
    """The outermost segments of a `Ragged`."""

    column: Column

    def take(self, indices: Indices, own: slice = ALL_ROWS) -> PyTree:
        return self.column.stack(indices, own)

    def contents(self, indices: Indices) -> list[np.ndarray]:
        documents = self.column.documents
        arrays = [np.asarray(documents.levels[0])[indices]]
        for level, items in enumerate([*documents.levels[1:], documents.values]):
            places = self._items_below(level, indices)
            arrays += [np.asarray(x)[places] for x in jax.tree.leaves(items)]
        return arrays

    def find_nan(self, indices: Indices) -> NDArray[np.bool_]:
        documents = self.column.documents
        places = self._items_below(-1, indices)
        owners = np.repeat(np.arange(len(indices)), np.asarray(documents.counts[-1])[indices])
        found = np.zeros(len(indices), bool)
        for values in jax.tree.leaves(documents.values):
            if not marks_missing(values):
                rows = np.asarray(values)[places]
                found[owners[(rows != rows).any(tuple(range(1, rows.ndim)))]] = True
        return found

    def _items_below(self, level: int, indices: Indices) -> Indices:
        """Where those documents' items are. The starts (7, 2) and counts (2, 1) give (7, 8, 2)."""
        documents = self.column.documents
        starts = np.asarray(documents.starts[level])[indices]
        counts = np.asarray(documents.counts[level])[indices]
        return np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
