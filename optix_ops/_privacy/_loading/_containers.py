"""Finds the `Reader` for each container that users keep data in.

Libraries are known by the attributes that they have, so that none is imported. Their `[]` is not
trusted to go by position: that of pandas goes by label.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._documents import is_packed
from optix_ops._privacy._loading import _arrow
from optix_ops._privacy._loading._numbers import LOAD, batch_dtype, missing, types_within, widest
from optix_ops._privacy._loading._readers import ArrayReader
from optix_ops._privacy._loading._sources import SourceReader
from optix_ops._trees import PyTree, is_array

# What holds rows, from any library.
Container = Any
Path = jax.tree_util.KeyPath


# No mean of so few examples would show through its noise.
_MOST_COLUMNS_IN_A_LIST = 16


def is_whole(length: int, node: PyTree) -> bool:
    """Whether `node` holds the rows itself, though JAX would go into it: a list of examples."""
    return is_packed(node) or (isinstance(node, list) and len(node) == length)


def with_dicts(data: PyTree, length: int) -> PyTree:
    """`data`, with a dict of its columns for each table, and for each mapping that JAX lacks."""

    def opened(node: Container) -> PyTree:
        columns = _columns(node, length)
        return node if columns is None else with_dicts(columns, length)

    return jax.tree.map(opened, data, is_leaf=lambda node: is_whole(length, node))


def _columns(node: Container, length: int) -> dict[object, Container] | None:
    if isinstance(node, Mapping):
        has_examples = len(node) == length and all(i in node for i in range(length))
        return None if has_examples else dict(node)
    if isinstance(node, np.ndarray):
        names: Sequence[object] | None = node.dtype.names
    elif hasattr(type(node), "column_names") and hasattr(type(node), "to_pylist"):
        names = node.column_names  # Arrow
    elif hasattr(type(node), "columns") and hasattr(type(node), "__array__"):
        names = list(node.columns)  # pandas, polars
    else:
        names = None
    if names is None:
        return None
    if len(set(names)) < len(names) or len({isinstance(name, str) for name in names}) > 1:
        raise ValueError(
            f"{LOAD}: a table becomes a dict of its columns, so their names must differ and be of "
            f"one type, got {list(names)}. Rename them."
        )
    return {name: node[name] for name in names}


def count_rows(node: Container) -> int | None:
    """None if `node` has no rows that could be read by position."""
    if isinstance(node, str | bytes) or not (is_packed(node) or hasattr(node, "__getitem__")):
        return None
    try:
        return len(node)
    except TypeError:
        return None


def count_examples_in(data: PyTree) -> int:
    """How many rows the first column has, where no plan says how many to expect.

    A list is taken for the examples, unless it is a few arrays that are each longer than it.
    """
    node = data
    while _holds_columns(node):
        node = next(iter(node.values())) if isinstance(node, Mapping) else _children(node)[0]
    if not (length := count_rows(node)):
        raise ValueError(
            f"{LOAD}: the data must have rows, got {type(node).__name__} with {length or 'none'}. "
            "Pass arrays with one row for each example, or a source with __len__ and __getitem__."
        )
    return length


def _holds_columns(node: Container) -> bool:
    if isinstance(node, Mapping):
        return not all(i in node for i in range(len(node)))
    if isinstance(node, list):
        lengths = (getattr(x, "shape", ())[:1] for x in node)
        return 0 < len(node) <= _MOST_COLUMNS_IN_A_LIST and min(lengths) > (len(node),)
    return not is_packed(node) and bool(_children(node))


def _children(node: Container) -> list[Container]:
    return [x for x in jax.tree.leaves(node, lambda x: x is not node) if x is not node]


def readers_of(path: Path, node: Container, keeps_64_bits: bool) -> PyTree:
    """A `Reader` for `node`, which has rows and is no table, or a dict of them for its fields."""
    name = leaf_name(path)
    if hub := _arrow.hub_reader(path, node, keeps_64_bits):
        return hub
    if _arrow.is_hub_dataset(node) and (columns := _arrow.shown_columns(node)):
        # Some must be decoded. The others are still read as they are stored.
        paths = {key: (*path, jax.tree_util.DictKey(key)) for key in columns}
        return {key: readers_of(paths[key], node[key], keeps_64_bits) for key in columns}
    node = from_series(name, node)
    if _arrow.is_arrow_array(node):
        return _arrow.arrow_readers(path, node, keeps_64_bits)
    if isinstance(node, np.ndarray) and node.dtype == object:
        node = node.tolist()
    if type(node) is list:
        node = _from_python_numbers(node)
    if not is_array(node):
        return SourceReader(path, node, keeps_64_bits)
    batch_dtype(name, node.dtype, keeps_64_bits)  # JAX's keys would refuse to become NumPy's.
    array = node if np.ma.isMaskedArray(node) else np.asarray(node)
    return ArrayReader(name, [array], keeps_64_bits)


def from_series(name: str, node: Container) -> Container:
    """A column of pandas or polars as an array of NumPy or of Arrow. Anything else as it is."""
    if hasattr(node, "isna") and hasattr(node, "dtype"):
        if hasattr(node.dtype, "pyarrow_dtype"):
            return (node.array if hasattr(node, "array") else node).__arrow_array__()
        # In NumPy's own dtypes, what pandas calls missing is a NaN like any other.
        is_null = np.zeros(0, bool) if isinstance(node.dtype, np.dtype) else node.isna()
    elif hasattr(node, "is_null") and hasattr(node, "to_arrow"):
        if node.dtype.is_nested():
            return node.to_arrow()
        is_null = node.is_null()
    else:
        return node
    if is_null.any():
        raise missing(name, int(np.asarray(is_null).argmax()))
    return np.asarray(node)


def _from_python_numbers(examples: list[object]) -> list[object] | np.ndarray:
    """An array, if NumPy can make one exactly. Else a `SourceReader` reads or refuses them."""
    if python_type := widest(types_within(examples)):
        with contextlib.suppress(OverflowError, ValueError):
            return np.array(examples, python_type)
    return examples
