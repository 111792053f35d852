"""Reads rows from the user's data, by position and exactly.

`parse` gives each part of the user's tree a `Reader`, and refuses what cannot be read exactly:

    _containers.py   tells the containers apart, and makes a dict of each table
    _text.py         makes a `Ragged` of a tokenizer's lists
    _readers.py      arrays, memory maps and documents
    _arrow.py        Arrow and Hugging Face
    _sources.py      lists and sources, whose examples are read one at a time
    _numbers.py      a batch's dtypes, and the check that they hold the values
"""

import collections
import dataclasses
import math

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._clipping._stacks import ALL_ROWS, with_columns
from optix_ops._documents import is_packed
from optix_ops._privacy._loading._containers import count_rows, is_whole, readers_of, with_dicts
from optix_ops._privacy._loading._fingerprint import fingerprint
from optix_ops._privacy._loading._numbers import HOW_TO_MARK, LOAD, batch_dtype, check_exact
from optix_ops._privacy._loading._people import People
from optix_ops._privacy._loading._readers import DocumentReader, Indices, Reader
from optix_ops._privacy._loading._sources import SURVEYED_ROWS
from optix_ops._privacy._loading._spread import spread
from optix_ops._privacy._loading._text import with_texts
from optix_ops._trees import PyTree

# In bytes, as XLA wants its buffers on a CPU.
_ALIGNMENT = 64
# So many examples or people give the share that has a NaN to about 0.02. They are read in blocks
# that are smaller than a batch.
_SEARCHED_FOR_NAN, _SEARCHED_AT_ONCE = 1024, 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Data:
    """`readers` are the leaves of the user's tree, each with `length` rows."""

    readers: list[Reader]
    structure: jax.tree_util.PyTreeDef
    length: int
    # Whether JAX keeps 64-bit numbers. A worker process may not have been told.
    keeps_64_bits: bool

    @classmethod
    def parse(
        cls, data: PyTree, length: int, argument: str, people: People | None = None
    ) -> "Data":
        """`argument` names what says that `data` has `length` rows, and `people` whose they are."""
        keeps_64_bits = jax.config.read("jax_enable_x64")
        leaves, structure = jax.tree.flatten_with_path(
            with_texts(with_dicts(data, length), length), lambda node: is_whole(length, node)
        )
        lengths = {leaf_name(path): count_rows(leaf) for path, leaf in leaves}
        if set(lengths.values()) != {length}:
            found = dict(list(lengths.items())[:10])
            raise ValueError(
                f"{LOAD}: each array of data must have {length} rows, as {argument} says. "
                + (f"Got a list of {len(data)} items. " if isinstance(data, list) else "")
                + f"Got the lengths {found}. Pass arrays with one row for each example, or a "
                "source with __len__ and __getitem__, and make the plan for their length."
            )
        # All documents are taken together, since an example has one size for all of its own.
        raggeds = [_checked_ragged(path, x, keeps_64_bits) for path, x in leaves if is_packed(x)]
        documents = map(DocumentReader, with_columns(LOAD, raggeds))
        parts = [
            next(documents) if is_packed(x) else readers_of(path, x, keeps_64_bits)
            for path, x in leaves
        ]
        parsed = cls(*jax.tree.flatten(jax.tree.unflatten(structure, parts)), length, keeps_64_bits)
        parsed._refuse_mostly_nan(people)
        return parsed

    def read(self, indices: Indices, own: slice = ALL_ROWS) -> PyTree:
        """The rows at `indices[own]`, which may have any shape, in JAX's dtypes. -1 gives zeros.

        The other indices are not read, but have a say in the shapes that documents get.
        """
        is_real = indices[own] >= 0
        wanted = indices[own][is_real]
        # A slice casts as it copies, where a mask would take two passes.
        is_padded_last = is_real.ndim == 1 and is_real[: len(wanted)].all()
        places = slice(len(wanted)) if is_padded_last else is_real

        def zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
            return _aligned_zeros(shape, batch_dtype("", dtype, self.keeps_64_bits))

        def padded(rows: np.ndarray) -> np.ndarray:
            result = zeros((*is_real.shape, *rows.shape[1:]), rows.dtype)
            result[places] = rows
            return result

        def copied(rows: np.ndarray) -> np.ndarray:
            result = zeros(rows.shape, rows.dtype)
            result[...] = rows
            return result

        def read(reader: Reader) -> PyTree:
            if isinstance(reader, DocumentReader):  # It does its own padding.
                return jax.tree.map(copied, reader.take(indices, own))
            return jax.tree.map(padded, reader.take(wanted))

        return jax.tree.unflatten(self.structure, map(read, self.readers))

    def fingerprint(self) -> bytes | None:
        """32 bytes that change with the order of the rows, or None if that cannot be seen.

        Compare two with `same_order`, which allows for a container that was too slow to cover.
        """

        def contents(indices: Indices) -> list[np.ndarray]:
            arrays = [x for reader in self.readers for x in reader.contents(indices)]
            return [np.asarray(x, batch_dtype("", x.dtype, self.keeps_64_bits)) for x in arrays]

        quick_rows = min(reader.quick_rows for reader in self.readers)
        return fingerprint(contents, self.length, quick_rows, self._has_source)

    @property
    def _has_source(self) -> bool:
        return any(reader.is_source for reader in self.readers)

    def _refuse_mostly_nan(self, people: People | None) -> None:
        """An example with a NaN adds nothing, nor does a person with one. Most must add something.

        The leaves count together: 20 columns that each lack a tenth leave 12% of the rows whole.
        """
        count = SURVEYED_ROWS if self._has_source else _SEARCHED_FOR_NAN
        # A line of rows for each example or person, filled up with -1.
        lines = people.some_rows(count) if people else spread(self.length, count)[:, None]
        lost, by_leaf = 0, collections.Counter[str]()
        for block in np.split(lines, range(_SEARCHED_AT_ONCE, len(lines), _SEARCHED_AT_ONCE)):
            has_nan, is_real = np.zeros(block.shape, bool), block >= 0
            found = [reader.find_nan(block[is_real]) for reader in self.readers]
            for path, flags in jax.tree.leaves_with_path(jax.tree.unflatten(self.structure, found)):
                has_nan[is_real] |= flags
                by_leaf[leaf_name(path)] += int(flags.sum())
            lost += int(has_nan.any(1).sum())
        if 2 * lost > len(lines):
            raise ValueError(
                f"{LOAD}: most {'people' if people else 'rows'} of the data have a NaN, most often "
                f"in '{by_leaf.most_common(1)[0][0]}'. Those would add nothing, and the model "
                f"would learn from the rest alone. Fill the gaps, or leave that out. {HOW_TO_MARK}"
            )


def _checked_ragged(path: jax.tree_util.KeyPath, ragged: PyTree, keeps_64_bits: bool) -> PyTree:
    """`ragged` in NumPy's arrays, each of which a batch can hold exactly."""

    def on_host(inner: jax.tree_util.KeyPath, array: np.ndarray) -> np.ndarray:
        name = leaf_name((*path, *inner))
        dtype = batch_dtype(name, array.dtype, keeps_64_bits)
        array = np.asanyarray(array)
        check_exact(name, array, dtype, 0)
        return array

    return jax.tree.map_with_path(on_host, ragged)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that JAX uses on a CPU without copying them.

    It copies any others in the background. A step whose input is still being copied runs in the
    background too, and if it is refused, the error comes only after the call has returned.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
