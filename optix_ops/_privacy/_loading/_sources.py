"""Reads examples one at a time: from a list, or from a source such as Grain's or PyTorch's.

A batch's structure, shapes and dtypes are fixed at `load`, from a survey of the examples. If they
followed from the examples of each batch, one float32 image would make floats of all the uint8 ones
beside it, and so change their gradients, which no clipping bounds.
"""

import dataclasses
import numbers
import os
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from numpy.typing import ArrayLike

from optix_ops._checks import leaf_name
from optix_ops._documents import is_packed
from optix_ops._privacy._loading._numbers import (
    LOAD,
    PYTHON_NUMBERS,
    batch_dtype,
    checked,
    marks_missing,
    missing,
    not_numbers,
    other_shape,
    too_large,
    types_within,
    widest,
)
from optix_ops._privacy._loading._readers import Indices, Reader
from optix_ops._privacy._loading._spread import spread
from optix_ops._trees import PyTree

# A leaf of an example: a number, a list of them, or an array of any library.
Value = Any
# So many examples of a source are surveyed: fewer than most batches have. All of a list's are.
SURVEYED_ROWS = 64
# An example of a list takes about 20 microseconds. Nothing is known of a source's speed.
_QUICK_LIST_ROWS, _QUICK_SOURCE_ROWS = 2**13, 2**10
# The types of None, pandas.NA and numpy.ma.masked.
_MISSING = {"NoneType", "NAType", "MaskedConstant"}
# By the id of the process.
_LOCKS: dict[int, AbstractContextManager[object]] = {}


class Source(Protocol):
    """Examples that are read by their position."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> PyTree: ...


class _Kind(NamedTuple):
    """The numbers of a leaf: their dtype in a batch, and their type if they are Python's."""

    dtype: np.dtype
    python_type: type | None


@dataclasses.dataclass(eq=False, repr=False)
class _Leaf:
    """What the examples have at one place of their tree."""

    name: str
    shape: tuple[int, ...]
    kind: _Kind
    # The type of the first example's value, if that is one real number.
    number_type: type | None
    marks_missing: bool = False


class SourceReader(Reader):
    """Stacks the examples of `source`, each of which must fit what the survey found."""

    def __init__(self, path: jax.tree_util.KeyPath, source: Source, keeps_64_bits: bool) -> None:
        self.path, self.source, self.keeps_64_bits = path, source, keeps_64_bits
        self.is_source = type(source) is not list
        self.quick_rows = _QUICK_SOURCE_ROWS if self.is_source else _QUICK_LIST_ROWS
        with _one_thread():
            values, self.structure = jax.tree.flatten_with_path(plain(source[0]), is_one_array)
            if not values:
                raise missing(leaf_name(path), 0)
            self.leaves = []
            for inner, value in values:
                name = leaf_name((*path, *inner))
                array, kind = self._as_array(name, value, 0)
                number_type = type(value) if isinstance(value, numbers.Real) else None
                self.leaves.append(_Leaf(name, array.shape, kind, number_type))
            self._survey(spread(len(source), SURVEYED_ROWS if self.is_source else len(source)))

    def take(self, indices: Indices) -> PyTree:
        stacks = [np.empty((len(indices), *leaf.shape), leaf.kind.dtype) for leaf in self.leaves]
        with _one_thread():
            for i, row in enumerate(indices.tolist()):
                for leaf, value, stack in zip(self.leaves, self._values(row), stacks, strict=True):
                    # Copied before the next is read, since a source may fill one buffer for all.
                    stack[i : i + 1] = self._converted(leaf, value, row)
        pairs = zip(self.leaves, stacks, strict=True)
        stacks = [np.ma.array(x) if leaf.marks_missing else x for leaf, x in pairs]
        return jax.tree.unflatten(self.structure, stacks)

    def _survey(self, rows: Indices) -> None:
        """Checks those rows, and widens a leaf that began with Python's 1 and goes on with 0.5."""
        in_doubt = []
        for row in rows.tolist():
            for leaf, value in zip(self.leaves, self._values(row), strict=True):
                leaf.marks_missing |= marks_missing(value)
                if leaf.kind.python_type not in (None, type(value)):
                    _, kind = self._as_array(leaf.name, value, row)
                    leaf.kind = kind if self._can_join(leaf.kind, kind) else leaf.kind
                try:
                    self._converted(leaf, value, row)
                except ValueError:
                    if leaf.kind.python_type is not int:
                        raise
                    in_doubt.append((leaf, value, row))  # 2**40 fits, if a float is yet to come.
        for arguments in in_doubt:
            self._converted(*arguments)

    def _values(self, row: int) -> list[Value]:
        """The leaves of one example."""
        example = self.source[row]
        structure: object  # mypy does not know that two `PyTreeDef`s compare.
        values, structure = jax.tree.flatten(example, is_one_array)
        if structure != self.structure:
            values, structure = jax.tree.flatten(plain(example), is_one_array)
        if structure != self.structure:
            raise ValueError(
                f"{LOAD}: the examples of '{leaf_name(self.path)}' differ in their structure, or a "
                f"value is missing: row 0 has {self.structure}, and row {row} has {structure}. "
                "Give every example the same leaves, with no None for a number."
            )
        return values

    def _converted(self, leaf: _Leaf, value: Value, row: int) -> ArrayLike:
        """`value` as one row of a batch."""
        # The usual cases come first, for speed. No dtype is narrowed to less than 32 bits.
        number: Value = value.item() if isinstance(value, np.generic) else value
        if type(value) is leaf.number_type and abs(number) < 2**31:
            return number
        usual = leaf.shape, leaf.kind.dtype
        if type(value) is np.ndarray and (value.shape, value.dtype) == usual:
            return value[None]
        array, kind = self._as_array(leaf.name, value, row)
        if array.shape != leaf.shape:
            raise other_shape(leaf.name, row)
        if not self._can_join(kind, leaf.kind):
            raise TypeError(
                f"{LOAD}: the examples differ in the dtype of '{leaf.name}': it is {kind.dtype} in "
                f"row {row}, and {leaf.kind.dtype} in others. Give all of them one dtype, with "
                "numpy.asarray(x, dtype)."
            )
        return checked(leaf.name, array[None], leaf.kind.dtype, lambda _: row)

    def _can_join(self, kind: _Kind, other: _Kind) -> bool:
        """Whether `kind` may be read as `other`: if it is the same, or as Python's 1 is its 1.0."""
        if kind.dtype == other.dtype or kind.python_type is None:
            return kind.dtype == other.dtype
        wider = PYTHON_NUMBERS[PYTHON_NUMBERS.index(kind.python_type) :]
        return other.dtype in [batch_dtype("", np.dtype(x), self.keeps_64_bits) for x in wider]

    def _as_array(self, name: str, value: object, row: int) -> tuple[np.ndarray, _Kind]:
        if isinstance(value, np.ndarray) and value.dtype == object:
            value = value.tolist()
        types = types_within([value])
        if any(kind.__name__ in _MISSING for kind in types):
            raise missing(name, row)
        python_type = widest(types)
        try:
            array = np.asanyarray(value, python_type)
        except OverflowError:
            raise too_large(name, row, np.dtype(python_type)) from None
        except ValueError:
            raise other_shape(name, row) from None
        if array.dtype.kind in "OSU":
            raise not_numbers(name, f"has a {type(value).__name__} in row {row}")
        return array, _Kind(batch_dtype(name, array.dtype, self.keeps_64_bits), python_type)


def _one_thread() -> AbstractContextManager[object]:
    """The lock under which this process reads all sources. A fork does not inherit it as held.

    A prefetcher's threads read several batches at once. With a source that has one buffer or one
    open file, a row of one batch would get the example of another, which was not sampled for it.
    """
    return _LOCKS.setdefault(os.getpid(), threading.RLock())


def plain(example: PyTree) -> PyTree:
    """`example`, with a dict for each mapping or record that JAX would take for a leaf."""

    def opened(leaf: object) -> PyTree:
        if is_packed(leaf):
            raise TypeError(
                f"{LOAD}: an example of the data is a Ragged of its own. Make one Ragged of all "
                "the documents with ragged.pack, and pass that."
            )
        if isinstance(leaf, Mapping):
            return plain(dict(leaf))
        if isinstance(leaf, np.ndarray | np.void) and leaf.dtype.names:
            return plain({name: leaf[name] for name in leaf.dtype.names})
        return leaf

    return jax.tree.map(opened, example, is_leaf=lambda x: is_one_array(x) or is_packed(x))


def is_one_array(node: object) -> bool:
    """Whether `node` is a list of numbers, such as tokens, and not one such as `[image, label]`."""
    return isinstance(node, list) and all(
        issubclass(kind, numbers.Number | np.generic | str | bytes) or kind.__name__ in _MISSING
        for kind in types_within(node)
    )
