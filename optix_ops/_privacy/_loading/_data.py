"""Reads rows from the user's data: arrays, `Ragged`s, sources, or a tree of them."""

import dataclasses
import math
from typing import Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike, NDArray

from optix_ops._checks import leaf_name
from optix_ops._clipping._stacks import Column, with_columns
from optix_ops._documents import is_packed
from optix_ops._privacy._loading._fingerprint import fingerprint
from optix_ops._trees import PyTree, is_array

_NAME = "PrivacyPlan.load"
# In bytes, as XLA wants its buffers on a CPU.
_ALIGNMENT = 64


class Source(Protocol):
    """Examples that are read one at a time, as from Grain or PyTorch."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> PyTree: ...


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Data:
    """`columns` are the leaves of the user's tree, each an array, documents or a source."""

    columns: list[np.ndarray | Column | Source]
    structure: jax.tree_util.PyTreeDef
    # Whether JAX keeps 64-bit numbers. A worker process may not have been told.
    keeps_64_bits: bool

    @classmethod
    def parse(cls, data: PyTree, length: int, argument: str) -> "Data":
        """`argument` names what says that `data` has `length` rows."""
        leaves, structure = jax.tree.flatten_with_path(
            data, lambda node: is_packed(node) or _is_list_of(length, node)
        )
        lengths = {leaf_name(path): _length(leaf) for path, leaf in leaves}
        if set(lengths.values()) != {length}:
            found = dict(list(lengths.items())[:10])
            raise ValueError(
                f"{_NAME}: each array of data must have {length} rows, as {argument} says. "
                + (f"Got a list of {len(data)} items. " if isinstance(data, list) else "")
                + f"Got the lengths {found}. Pass arrays with one row for each example, or a "
                "source with __len__ and __getitem__, and make the plan for their length."
            )
        for path, leaf in leaves:
            if is_array(leaf) or is_packed(leaf):
                for inner, array in jax.tree.leaves_with_path(leaf):
                    _check_numbers((*path, *inner), array)
        columns = with_columns(_NAME, [_on_host(leaf) for _, leaf in leaves])
        return cls(columns, structure, jax.config.read("jax_enable_x64"))

    def read(self, indices: NDArray[np.int64]) -> PyTree:
        """The rows at `indices`, which may have any shape, in JAX's dtypes. -1 gives zeros."""
        is_real = indices >= 0
        wanted = indices[is_real]

        def padded(rows: np.ndarray) -> np.ndarray:
            with jax.enable_x64(self.keeps_64_bits):
                dtype = jax.dtypes.canonicalize_dtype(rows.dtype.newbyteorder("="))
            result = _aligned_zeros((*indices.shape, *rows.shape[1:]), dtype)
            result[is_real] = rows
            return result

        rows = [_read(x, wanted) for x in self.columns]
        return jax.tree.map(padded, jax.tree.unflatten(self.structure, rows))

    def fingerprint(self) -> bytes | None:
        """32 bytes that change with the order of the rows, or None if that cannot be seen."""
        length = len(self.columns[0])
        has_source = not all(isinstance(x, np.ndarray | Column) for x in self.columns)
        quick_rows = 1024 if has_source else length
        return fingerprint(lambda i: jax.tree.leaves(self.read(i)), length, quick_rows, has_source)


def _on_host(leaf: PyTree) -> PyTree:
    if is_packed(leaf):
        return jax.tree.map(np.asarray, leaf)
    return np.asanyarray(leaf) if is_array(leaf) else leaf


def _read(column: np.ndarray | Column | Source, indices: NDArray[np.int64]) -> PyTree:
    if isinstance(column, Column):
        return column.stack(indices)
    return column[indices] if isinstance(column, np.ndarray) else _from_source(column, indices)


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Zeros that JAX uses on a CPU without copying them.

    It copies any others in the background. A step whose input is still being copied runs in the
    background too, and if it is refused, the error comes only after the call has returned.
    """
    size = math.prod(shape) * dtype.itemsize
    memory = np.zeros(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


def _is_list_of(length: int, node: PyTree) -> bool:
    """Whether `node` is a list of examples, and so a source and not a part of the tree."""
    return isinstance(node, list) and len(node) == length


def _length(column: PyTree) -> int | None:
    if is_array(column):
        return len(column) if column.ndim else None
    return len(column) if hasattr(column, "__len__") and hasattr(column, "__getitem__") else None


def _from_source(source: Source, indices: NDArray[np.int64]) -> PyTree:
    """The examples at `indices`, stacked. If there are none, the first is read for its shapes."""

    def is_list_of_numbers(node: PyTree) -> bool:
        return isinstance(node, list) and all(map(np.isscalar, jax.tree.leaves(node)))

    def stack(path: jax.tree_util.KeyPath, *entries: ArrayLike) -> np.ndarray:
        if len(shapes := set(map(np.shape, entries))) > 1:
            raise ValueError(
                f"{_NAME}: the examples differ in the shape of '{leaf_name(path)}', which is "
                f"{sorted(shapes)}. Pad them to one shape in the source, or make one Ragged of "
                "them all with ragged.pack."
            )
        stacked = np.stack(entries)
        _check_numbers(path, stacked)
        return stacked[: len(indices)]

    examples = [source[i] for i in indices.tolist() or [0]]
    return jax.tree.map_with_path(stack, *examples, is_leaf=is_list_of_numbers)


def _check_numbers(path: jax.tree_util.KeyPath, array: np.ndarray) -> None:
    if not (jax.dtypes.issubdtype(array.dtype, np.number) or array.dtype == bool):
        raise TypeError(
            f"{_NAME}: '{leaf_name(path)}' of the data has the dtype {array.dtype}, but a batch "
            "holds only numbers. Encode it as numbers, or leave it out."
        )
