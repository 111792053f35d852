"""What is known of each entry of an array: the rows that it comes from, and how.

A mark is an integer. Bit `i` is set if the entry depends on row `i` of the batch, and the bits
above those are flags. An entry with several rows and no `MIXED` is a sum of one term for each row,
which is what a loss must be. On three rows:

    l = (x @ w - y) ** 2      001  010  100
    l.mean()                  111
    l - l.mean()              111  111  111
    jnp.sqrt(l.mean())        111 | MIXED

Arrays of marks are *compact*: an axis along which they do not change has the length 1. So the marks
of activations of the shape (17, 512, 768) have the shape (17, 1, 1).
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from optix_ops._jaxpr import shape_of

Marks = NDArray[np.int32]
# The numbers in an array, compact too, with NaN for each that is not known.
Values = NDArray[np.float64]
# Marks or values.
Compact = NDArray[Any]

ROWS = np.int32((1 << 20) - 1)
# It is no sum of one term for each row. The loss is refused if this reaches it.
MIXED = np.int32(1 << 20)
# Its rows could not be followed, so nothing that is computed from it becomes `MIXED`.
LOST = np.int32(1 << 21)
# It is no mask. A sum of masks over several rows is a *count*, and may divide the loss.
WEIGHT = np.int32(1 << 22)
# It is a mask times a constant, such as `4 * y`: one step short of the weight `1 + 4 * y`.
SCALED = np.int32(1 << 23)
# It is a float of which the batch has one for each example. That is taken for a weight, unless its
# sum is guarded as a count is, by `maximum(total, 1)`.
GIVEN = np.int32(1 << 24)
# It was divided by a count, whose rows it does not list. Only linear steps may follow.
PER_COUNT = np.int32(1 << 25)
# It comes from an even or an odd row of a *table*, an array with a row for each example of the data
# set. Only an index from the batch takes these off, and only from an entry that has not both.
EVEN, ODD = np.int32(1 << 26), np.int32(1 << 27)
TABLE = EVEN | ODD
# What a test takes off, since its result is a mask.
NO_MASK = WEIGHT | SCALED | GIVEN
NOTHING = np.int32(0)

# An operation on a compact array of this many entries takes about a millisecond, which is what
# compiling one takes. Larger arrays are not followed.
MOST_ENTRIES = 1 << 20


class CannotTell(Exception):
    """A rule does not know where the rows go. The walk then marks its results `LOST`."""


class Site(NamedTuple):
    """An equation, and the calls, loops and choices around it, from the outside in."""

    eqn: core.JaxprEqn
    around: tuple[core.JaxprEqn, ...]


class History(NamedTuple):
    """Where an array got its marks. `_history.py` keeps it.

    Attributes:
      moved: where its rows changed places.
      met: where several came into one entry.
      bent: where it became `MIXED`.
      table: the type of the table that it comes from.
      read: where that was used for more than to compute another table.
    """

    moved: Site | None = None
    met: Site | None = None
    bent: Site | None = None
    table: str | None = None
    read: Site | None = None


class Entries(NamedTuple):
    """What is known of one array.

    Attributes:
      marks: those of its entries.
      values: its numbers, or `None` if none of them is known.
      history: where it got its marks.
      squared: if it is a square root, the marks of its square. So `norm(errors) ** 2` is a sum.
    """

    marks: Marks
    values: Values | None = None
    history: History = History()
    squared: Marks | None = None

    @property
    def is_known(self) -> bool:
        return self.values is not None and not np.isnan(self.values).any()


@dataclasses.dataclass(frozen=True)
class Operation:
    """An equation with what is known of its inputs, in a trace on a batch of `size` rows."""

    eqn: core.JaxprEqn
    inputs: Sequence[Entries]
    size: int

    @property
    def marks(self) -> list[Marks]:
        return [x.marks for x in self.inputs]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape_of(atom) for atom in self.eqn.invars]

    @property
    def result_shape(self) -> tuple[int, ...]:
        return shape_of(self.eqn.outvars[0])

    @property
    def on_integers(self) -> bool:
        """Whether no input is a float, as when offsets are worked out from lengths."""
        return not any(map(is_float, self.eqn.invars))


# Gives what is known of an equation's results.
Rule = Callable[[Operation], Sequence[Entries]]


def is_float(atom: core.Var | core.Literal) -> bool:
    return _is_inexact(getattr(atom.aval, "dtype", np.dtype(bool)))


@functools.cache
def _is_inexact(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, np.inexact)


def uniform(mark: np.int32, ndim: int) -> Marks:
    """The same mark for every entry."""
    return np.full((1,) * ndim, mark, np.int32)


def compact(array: Compact) -> Compact:
    """`array` with the length 1 for each axis along which it does not change."""
    array = np.asarray(array)
    for axis, length in enumerate(array.shape):
        if length > 1:
            first = array[(slice(None),) * axis + (slice(1),)]
            if ((array == first) | ((array != array) & (first != first))).all():
                array = first
    return array


def check_size(*shapes: Sequence[int]) -> None:
    """Raises if arrays of these shapes broadcast to one that is too large to follow."""
    if math.prod(np.broadcast_shapes(*shapes)) > MOST_ENTRIES:
        raise CannotTell


def spread(array: Compact, shape: Sequence[int], axes: Iterable[int]) -> Compact:
    """`array` with the full length that `shape` gives to each of `axes`."""
    axes = set(axes)
    wanted = [shape[axis] if axis in axes else n for axis, n in enumerate(array.shape)]
    check_size(wanted)
    return np.broadcast_to(array, wanted)


def has(marks: Marks, bits: np.int32) -> NDArray[np.bool_]:
    return (marks & bits) != 0


def flag(bits: np.int32, where: NDArray[np.bool_]) -> Marks:
    return bits * where


def has_several_rows(marks: Marks) -> NDArray[np.bool_]:
    rows = marks & ROWS
    return (rows & (rows - 1)) != 0


def is_count(marks: Marks) -> NDArray[np.bool_]:
    return has_several_rows(marks) & ~has(marks, WEIGHT | GIVEN | MIXED)


def rows_change(marks: Marks, axes: Iterable[int]) -> bool:
    """Whether entries along any of these axes come from different rows."""
    return any(marks.shape[a] > 1 and np.diff(marks & ROWS, axis=a).any() for a in axes)


def joined(marks: Sequence[Marks]) -> Marks:
    """The marks of a sum of arrays, entry by entry."""
    if math.prod(x.size for x in marks) > MOST_ENTRIES:
        shape = np.broadcast_shapes(*(x.shape for x in marks))
        if math.prod(shape) > max(MOST_ENTRIES, *(x.size for x in marks)):  # A table may be longer.
            raise CannotTell
    return functools.reduce(np.bitwise_or, marks)


def summed(marks: Marks, axes: Iterable[int] | None = None) -> Marks:
    """The marks of a sum over `axes`, which keep the length 1."""
    return np.bitwise_or.reduce(marks, None if axes is None else tuple(axes), keepdims=True)


def overall(marks: Marks) -> np.int32:
    """All the bits that any entry has."""
    return np.bitwise_or.reduce(marks, None)


def lost(inputs: Sequence[Marks], shape: Sequence[int]) -> Entries:
    """A result of which any entry may come from any entry of the inputs.

    It is `MIXED` only if all of some input is: the operation may have left out the mixed entries.
    """
    mark = functools.reduce(np.bitwise_or, map(overall, inputs), LOST)
    if not any(has(x, MIXED).all() for x in inputs):
        mark &= ~MIXED
    return Entries(uniform(mark, len(shape)))


def mixed_where(marks: Marks, where: NDArray[np.bool_]) -> Marks:
    return marks | flag(MIXED, where & ~has(marks, LOST))


def curved(marks: Marks) -> Marks:
    """The marks of a function that is not linear, of entries with these."""
    depends_on_count = has(marks, PER_COUNT) & has(marks, ROWS)
    return mixed_where(marks, has_several_rows(marks) | depends_on_count)


def multiplied(a: Marks, b: Marks) -> Marks:
    """The marks of a product: it mixes if both factors have rows, unless that is the same one."""
    both = joined([a, b])
    return mixed_where(both, has(a, ROWS) & has(b, ROWS) & has_several_rows(both))
