"""Reads Arrow's arrays, and the Hugging Face data sets that are made of them.

`numpy.asarray` will not do. It gives floats for integers with a null, one object for each row of
a list, and for a null of a chunked dictionary some other entry. So an array is taken apart by its
own methods, down to flat numbers, which NumPy then views without a copy:

    [{"x": [1, 2]}, {"x": [3, 4]}]  ->  "x": [[1, 2], [3, 4]]  ->  [1, 2, 3, 4], as (2, 2)
"""

import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._privacy._loading._numbers import (
    RowOf,
    batch_dtype,
    checked,
    first_row,
    missing,
    not_numbers,
    other_shape,
)
from optix_ops._privacy._loading._readers import CHECKED_ENTRIES, ArrayReader, Indices, Reader
from optix_ops._privacy._loading._spread import spread
from optix_ops._trees import PyTree

# Objects of pyarrow and of datasets, which the package does not import.
ArrowArray = Any
ArrowType = Any
HubDataset = Any
HubColumn = Any
Path = jax.tree_util.KeyPath

# A shuffled data set takes about 10 microseconds to find a row.
_CHECKED_HUB_ROWS, _QUICK_HUB_ROWS = 2**16, 2**14
# Its rows are checked in blocks of about that many entries, to bound the memory.
_ENTRIES_AT_ONCE = 2**20


def is_arrow_array(node: object) -> bool:
    return all(hasattr(type(node), name) for name in ("type", "null_count", "to_pylist"))


def is_hub_dataset(node: object) -> bool:
    return _is_of_hub(node, "Dataset")


def _is_of_hub(node: object, name: str) -> bool:
    # By its class, since a subclass or a wrapper of the user's may change what is stored.
    return (type(node).__module__.partition(".")[0], type(node).__name__) == ("datasets", name)


def chunks_of(array: ArrowArray) -> list[ArrowArray]:
    """Its chunks that hold something, with dictionaries decoded."""
    chunks = [x for x in getattr(array, "chunks", [array]) if len(x)]
    return [x.dictionary_decode() if hasattr(x, "dictionary_decode") else x for x in chunks]


def arrow_readers(path: Path, array: ArrowArray, keeps_64_bits: bool) -> PyTree:
    """An `ArrayReader`, or for a struct a dict of them."""
    if not _holds_numbers(array.type):
        raise not_numbers(leaf_name(path), f"has the type {array.type}")
    starts, parts = [0], []
    for chunk in chunks_of(array):
        parts.append(_to_numpy(path, chunk, range(starts[-1], len(array)).__getitem__))
        starts.append(starts[-1] + len(chunk))

    def reader(inner: Path, *chunks: np.ndarray) -> ArrayReader:
        name = leaf_name((*path, *inner))
        for chunk, start in zip(chunks, starts, strict=False):
            if chunk.shape[1:] != chunks[0].shape[1:]:
                raise other_shape(name, start)
        return ArrayReader(name, chunks, keeps_64_bits)

    return jax.tree.map_with_path(reader, *parts)


def _holds_numbers(kind: ArrowType) -> bool:
    for inner in "storage_type", "value_type":
        if hasattr(kind, inner):
            return _holds_numbers(getattr(kind, inner))
    if str(kind).startswith("struct"):
        return all(_holds_numbers(field.type) for field in kind)
    # A column with nothing but nulls has the type "null", and is refused for those.
    return bool(re.fullmatch(r"u?int\d+|halffloat|float|double|bool|null", str(kind)))


def _to_numpy(path: Path, array: ArrowArray, row_of: RowOf) -> PyTree:
    """One chunk as an array, or for a struct as a dict of them."""
    if hasattr(array, "dictionary_decode"):
        return _to_numpy(path, array.dictionary_decode(), row_of)
    if array.null_count:
        raise missing(leaf_name(path), row_of(first_row(np.asarray(array.is_null()))))
    if hasattr(array, "storage"):  # An extension type. That of tensors stores them flat.
        stored = _to_numpy(path, array.storage, row_of)
        return array.to_numpy_ndarray() if hasattr(array, "to_numpy_ndarray") else stored
    if hasattr(array, "value_lengths"):
        widths = np.asarray(array.value_lengths())
        width = int(widths[0]) if len(widths) else 0
        if (differs := widths != width).any():
            raise other_shape(leaf_name(path), row_of(first_row(differs)))
        # Unlike `values`, `flatten` leaves out what a slice has cut off.
        items = _to_numpy(path, array.flatten(), lambda i: row_of(i // width))
        return jax.tree.map(lambda x: x.reshape(len(array), width, *x.shape[1:]), items)
    if hasattr(array, "field"):
        return {
            field.name: _to_numpy((*path, jax.tree_util.DictKey(field.name)), x, row_of)
            for field, x in zip(array.type, array.flatten(), strict=True)
        }
    return array.to_numpy(zero_copy_only=False)


class HubReader(Reader):
    """Columns of numbers of a Hugging Face data set, as they are stored.

    Its formats are not exact: for NumPy it makes NaN of a null, and for JAX it wraps integers. It
    is asked for each batch's rows, since only it knows where a shuffle or a filter has put them.
    """

    quick_rows = _QUICK_HUB_ROWS

    def __init__(
        self, path: Path, stored: HubDataset, keys: Sequence[str], keeps_64_bits: bool
    ) -> None:
        """`stored` has the format "arrow". `keys` lead to one column or field, if there are any."""
        self.path, self.stored, self.keys = path, stored, keys

        def no_rows(inner: Path, x: np.ndarray) -> np.ndarray:
            dtype = batch_dtype(leaf_name((*path, *inner)), x.dtype, keeps_64_bits)
            return np.zeros((0, *x.shape[1:]), dtype)

        first = self._as_stored(np.arange(1))
        self.no_rows = jax.tree.map_with_path(no_rows, first)
        width = max(sum(x.size for x in jax.tree.leaves(first)), 1)
        rows = spread(len(stored), min(_CHECKED_HUB_ROWS, CHECKED_ENTRIES // width + 1))
        block = _ENTRIES_AT_ONCE // width + 1
        for start in range(0, len(rows), block):
            self.take(rows[start : start + block])

    def take(self, indices: Indices) -> PyTree:
        def converted(inner: Path, like: np.ndarray, rows: np.ndarray) -> np.ndarray:
            name = leaf_name((*self.path, *inner))
            if rows.shape[1:] != like.shape[1:]:
                raise other_shape(name, indices[0])
            return checked(name, rows, like.dtype, indices.item)

        rows = self._as_stored(indices) if len(indices) else self.no_rows
        return jax.tree.map_with_path(converted, self.no_rows, rows)

    def _as_stored(self, indices: Indices) -> PyTree:
        is_range = (np.diff(indices) == 1).all()  # It finds a range at once, and others one by one.
        rows = range(indices[0], indices[-1] + 1) if is_range else indices.tolist()
        [array] = chunks_of(self.stored[rows].to_struct_array().combine_chunks())
        return _to_numpy(self.path, field_at(array, self.keys), indices.item)


def field_at(array: ArrowArray, keys: Sequence[str]) -> ArrowArray:
    """The field of nested structs to which `keys` lead. It is null where any of them is."""
    for key in keys:
        array = array.flatten()[array.type.get_field_index(key)]
    return array


def shown_columns(dataset: HubDataset) -> list[str] | None:
    """The columns of its examples, or None if a transform or a dtype of the user's changes them."""
    form = dataset.format
    if form["format_kwargs"].keys() & {"transform", "dtype"}:
        return None
    return dataset.column_names if form["output_all_columns"] else form["columns"]


def find_stored(node: HubDataset | HubColumn) -> tuple[HubDataset, list[str]] | None:
    """For a data set or a lazy column whose values are as stored: `HubReader`'s arguments."""
    keys: list[str] = []
    while _is_of_hub(node, "Column"):
        node, keys = node.source, [node.column_name, *keys]
    if not is_hub_dataset(node) or not (columns := shown_columns(node)):
        return None
    return node.with_format("arrow").select_columns(keys[:1] or columns), keys


def hub_reader(path: Path, node: object, keeps_64_bits: bool) -> HubReader | None:
    """None if `node` is something else, or has values that it must decode, such as images."""
    if (found := find_stored(node)) is None:
        return None
    stored, keys = found
    if not all(map(_holds_numbers, stored.data.schema.types)):
        return None
    return HubReader(path, stored, keys, keeps_64_bits)
