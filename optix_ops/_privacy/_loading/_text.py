"""Makes a `Ragged` of each column that holds lists of integers of several lengths.

That is what a tokenizer gives, in whichever container it is then kept:

    {"input_ids": [[101, 7, 102], [101, 102]], "label": [1, 0]}
    [{"input_ids": [101, 7, 102], "label": 1}, {"input_ids": [101, 102], "label": 0}]

All else is left as it is, for its reader to take or to refuse. So lists of one length are an array.
"""

import itertools
from collections.abc import Sequence

import jax
import numpy as np

from optix_ops._privacy._loading import _arrow
from optix_ops._privacy._loading._containers import Container, from_series, is_whole
from optix_ops._privacy._loading._sources import is_one_array, plain
from optix_ops._trees import PyTree
from optix_ops.ragged import Ragged


def with_texts(data: PyTree, length: int) -> PyTree:
    """`data`, whose tables are dicts already, with a `Ragged` for each such column."""
    return jax.tree.map(_opened, data, is_leaf=lambda node: is_whole(length, node))


def _opened(node: Container) -> PyTree:
    found, column = None, from_series("", node) if _is_column_of_lists(node) else node
    if stored := _arrow.find_stored(node):
        found = _of_hub(node, *stored)
    elif _arrow.is_arrow_array(column):
        found = _of_arrow(column)
    elif type(column) is list:
        found = _of_list(column)
    elif type(column) is np.ndarray and (column.dtype, column.ndim) == (object, 1):
        found = _of_list(column.tolist())
    return node if found is None else found


def _is_column_of_lists(node: Container) -> bool:
    """Whether `node` is of NumPy, pandas or polars, and may hold lists."""
    kind = str(getattr(node, "dtype", "")).lower()
    return kind == "object" or kind.startswith(("list", "large_list"))


def _of_list(examples: list[PyTree]) -> PyTree | None:
    """The structure of one example with a column for each leaf, if any column is text."""
    if not examples or not any(map(_is_sequence, _flattened(examples[0])[0])):
        return None
    if all(isinstance(x, list | np.ndarray) for x in examples) and _is_sequence(examples[0]):
        return _of_sequences(examples)
    rows, structures = zip(*map(_flattened, examples), strict=True)
    if len(set(structures)) > 1:
        return None
    columns = list(map(list, zip(*rows, strict=True)))
    texts = list(map(_of_sequences, columns))
    if all(text is None for text in texts):
        return None
    merged = (column if text is None else text for column, text in zip(columns, texts, strict=True))
    return jax.tree.unflatten(structures[0], merged)


def _flattened(example: PyTree) -> tuple[list[PyTree], jax.tree_util.PyTreeDef]:
    return jax.tree.flatten(plain(example), is_one_array)


def _is_sequence(x: object) -> bool:
    """Whether `x` is a flat list or a vector of integers. An empty one may have any dtype."""
    if isinstance(x, list):
        return all(issubclass(kind, int | np.integer | np.bool_) for kind in set(map(type, x)))
    return type(x) is np.ndarray and x.ndim == 1 and (x.dtype.kind in "iub" or not len(x))


def _of_sequences(column: Sequence[PyTree]) -> Ragged | None:
    lengths = [len(x) if isinstance(x, list) else np.size(x) for x in column]
    if len(set(lengths)) == 1 or not all(map(_is_sequence, column)):
        return None
    # By way of Python's integers, since NumPy would make floats of int64 beside uint64.
    items = itertools.chain.from_iterable(x if isinstance(x, list) else x.tolist() for x in column)
    return _ragged(np.array(list(items)), np.array(lengths))


def _of_arrow(array: _arrow.ArrowArray) -> Ragged | None:
    if not _is_uneven(array):
        return None
    chunks = _arrow.chunks_of(array)
    # Unlike `values`, `flatten` leaves out what a slice has cut off.
    items = [chunk.flatten() for chunk in chunks]
    if any(x.null_count for x in (*chunks, *items)):
        return None
    values = np.concatenate([x.to_numpy(zero_copy_only=False) for x in items])
    return _ragged(values, np.concatenate([chunk.value_lengths() for chunk in chunks]))


def _is_uneven(array: _arrow.ArrowArray) -> bool:
    """Whether `array` holds lists of integers of several lengths. It reads only their lengths."""
    items = str(getattr(array.type, "value_type", ""))
    if "list" not in str(array.type) or not items.startswith(("int", "uint", "bool")):
        return False
    lengths = (np.unique(chunk.value_lengths()) for chunk in _arrow.chunks_of(array))
    return len(set(itertools.chain.from_iterable(lengths))) > 1


def _of_hub(node: Container, stored: _arrow.HubDataset, keys: Sequence[str]) -> PyTree | None:
    """The arguments after `node` are what `find_stored` gives for it."""
    if len(keys) > 1:
        return None
    # `data` has the rows before any shuffle or filter. Only a slice of all rows puts them in order.
    uneven = [name for name in stored.column_names if _is_uneven(stored.data[name])]
    found = {name: _of_arrow(stored.select_columns(name)[:][name]) for name in uneven}
    texts = {name: text for name, text in found.items() if text is not None}
    if not texts:
        return None
    if keys:
        return texts[keys[0]]
    return {name: texts[name] if name in texts else node[name] for name in stored.column_names}


def _ragged(values: np.ndarray, lengths: np.ndarray) -> Ragged | None:
    if values.dtype.kind not in "iub":  # Integers beyond 64 bits.
        return None
    return Ragged(values, (lengths.astype(np.int32),), max_lengths=(int(lengths.max()),))
