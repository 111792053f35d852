"""The rules of operations that move entries to places which an array of indices gives.

Each is brought to one form. There is an *array*, and a *part* that is read from it or written to
it. For each axis of the array, a *coordinate* says where each entry of the part lies on that axis,
or is `None` if that is not known. In `logits[arange(B), y]` the coordinates are `arange(B)` and
`None`. That is enough, since the marks of `logits` do not change along the second axis.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from numpy.typing import NDArray

from optix_ops._clipping._loss_check._arithmetic import has_room_for_each
from optix_ops._clipping._loss_check._layout import placed, values_or_nan
from optix_ops._clipping._loss_check._marks import (
    LOST,
    MIXED,
    MOST_ENTRIES,
    NOTHING,
    PER_COUNT,
    ROWS,
    TABLE,
    WEIGHT,
    CannotTell,
    Compact,
    Entries,
    Marks,
    Operation,
    Rule,
    check_size,
    compact,
    curved,
    flag,
    has,
    has_several_rows,
    is_float,
    joined,
    lost,
    mixed_where,
    multiplied,
    overall,
    rows_change,
    spread,
    summed,
    uniform,
)


class _Axis(NamedTuple):
    """How the part lies on one axis of the array.

    Attributes:
      start: where each window begins, in the part's axes. `None` if it is not known.
      window: the axis of the part that runs along this one, if any.
      width: the length of a window.
    """

    start: NDArray[np.int64] | None
    window: int | None
    width: int


class _Places(NamedTuple):
    """Where the entries of a part lie.

    Attributes:
      shape: the part's.
      is_inside: which windows are not dropped for being out of bounds.
      marks: those of the indices, in the part's axes.
    """

    axes: list[_Axis]
    shape: tuple[int, ...]
    is_inside: NDArray[np.bool_]
    marks: Marks

    def coordinate(self, axis: int) -> NDArray[np.int64]:
        start, window, width = self.axes[axis]
        assert start is not None
        if window is None:
            return start
        along = placed(np.arange(width), [window], len(self.shape))
        check_size(start.shape, along.shape)
        return start + along

    def coordinates(self, array: Compact) -> tuple[NDArray[np.int64], ...]:
        """An index into a compact array."""
        zero = np.zeros((1,) * len(self.shape), np.int64)
        index = [self.coordinate(a) if n > 1 else zero for a, n in enumerate(array.shape)]
        check_size(self.is_inside.shape, *(x.shape for x in index))
        return tuple(index)

    @property
    def unknown(self) -> list[int]:
        return [i for i, axis in enumerate(self.axes) if axis.start is None]


def _places(
    array_shape: Sequence[int],
    part_shape: tuple[int, ...],
    starts: dict[int, Entries],
    windows: dict[int, int],
    drops: bool = False,
) -> _Places:
    """`starts` and `windows` are by axis of the array. The first have the axes of the part."""
    ones = (1,) * len(part_shape)
    axes, is_inside, marks = [], np.ones(ones, bool), uniform(NOTHING, len(ones))
    start: NDArray[np.int64] | None
    for axis, length in enumerate(array_shape):
        window = windows.get(axis)
        width = 1 if window is None else part_shape[window]
        index = starts.get(axis, Entries(uniform(NOTHING, len(ones)), np.zeros(ones)))
        if index.values is not None and index.is_known:
            start = np.clip(index.values, 0, length - width).astype(np.int64)
            is_inside = is_inside & (start == index.values) if drops else is_inside
            marks = joined([marks, index.marks & MIXED])
        else:
            start = np.zeros(ones, np.int64) if width == length else None
            marks = joined([marks, index.marks & (ROWS | MIXED | LOST | TABLE)])
        axes.append(_Axis(start, window, width))
    return _Places(axes, part_shape, is_inside, marks)


def _indexed_places(
    step: Operation,
    part_shape: tuple[int, ...],
    part_windows: Sequence[int],
    collapsed: Sequence[int],
    indexed: Sequence[int],
) -> _Places:
    """The places of a gather or a scatter, whose dimension numbers differ only in their names."""
    array_shape, index_shape = step.shapes[:2]
    numbers, rank = step.eqn.params["dimension_numbers"], len(part_shape)
    index_axes = [axis for axis in range(rank) if axis not in part_windows]
    marks, values = step.marks[1], values_or_nan(step.inputs[1])

    def column(array: Compact, k: int) -> Compact:
        return placed(array[..., min(k, array.shape[-1] - 1)], index_axes, rank)

    starts = {a: Entries(column(marks, k), column(values, k)) for k, a in enumerate(indexed)}
    # The last two of the numbers pair axes of the array with axes of the indices, as `vmap` does.
    for axis, index_axis in zip(numbers[-2], numbers[-1], strict=True):
        own = np.arange(index_shape[index_axis], dtype=np.float64)
        starts[axis] = Entries(uniform(NOTHING, rank), placed(own, [index_axes[index_axis]], rank))
    windowed = [a for a in range(len(array_shape)) if a not in (*collapsed, *numbers[-2])]
    windows = dict(zip(windowed, part_windows, strict=True))
    drops = step.eqn.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP
    return _places(array_shape, part_shape, starts, windows, drops)


def _sliced_places(
    step: Operation, part_shape: tuple[int, ...], starts: Sequence[Entries]
) -> _Places:
    ones = (1,) * len(part_shape)
    by_axis = {
        axis: Entries(x.marks.reshape(ones), values_or_nan(x).reshape(ones))
        for axis, x in enumerate(starts)
    }
    return _places(step.shapes[0], part_shape, by_axis, {axis: axis for axis in by_axis})


def _gather(step: Operation) -> list[Entries]:
    windows, collapsed, indexed, *_ = step.eqn.params["dimension_numbers"]
    return [_read(step, _indexed_places(step, step.result_shape, windows, collapsed, indexed))]


def _dynamic_slice(step: Operation) -> list[Entries]:
    return [_read(step, _sliced_places(step, step.result_shape, step.inputs[1:]))]


def _read(step: Operation, places: _Places) -> Entries:
    array = step.inputs[0]
    if overall(array.marks) & TABLE and overall(places.marks) & (ROWS | LOST):
        array = array._replace(marks=_looked_up(array.marks, places))
    if rows_change(array.marks, places.unknown) or _are_offsets(places.marks):
        return lost([array.marks, places.marks], places.shape)
    marks = summed(array.marks, places.unknown)
    taken = marks[places.coordinates(marks)]
    if rows_change(marks, range(marks.ndim)):
        taken = np.where(places.is_inside, taken, NOTHING)
    values = None
    if array.values is not None and not places.unknown and math.prod(places.shape) <= MOST_ENTRIES:
        values = np.where(places.is_inside, array.values[places.coordinates(array.values)], np.nan)
    # A count that each row looks up is a weight, as in `1 / bincount(y)[y]` or `(1 / counts)[y]`.
    is_by_row = has(places.marks, ROWS)
    if step.on_integers and has_several_rows(taken).any():
        return Entries(joined([taken, places.marks, flag(WEIGHT, is_by_row)]), values)
    is_weight = is_by_row & has(taken, PER_COUNT) & ~has(taken, ROWS)
    return Entries(mixed_where(multiplied(taken, places.marks), is_weight), values)


def _looked_up(marks: Marks, places: _Places) -> Marks:
    """The marks of a table whose rows the batch chooses, which makes them its own data."""
    axes = [axis for axis in places.unknown if places.axes[axis].width == 1]
    is_chosen = (summed(marks, axes) & TABLE == TABLE) & (marks & TABLE != TABLE)
    return compact(np.where(is_chosen, marks & ~TABLE, marks))


def _are_offsets(indices: Marks) -> bool:
    """Whether indices were worked out from several rows, as places in a packed array are."""
    return bool(has_several_rows(indices).any() or overall(indices) & LOST)


def _scatter(step: Operation) -> list[Entries]:
    windows, collapsed, indexed, *_ = step.eqn.params["dimension_numbers"]
    places = _indexed_places(step, step.shapes[2], windows, collapsed, indexed)
    return [_write(step, places, step.inputs[2])]


def _dynamic_update_slice(step: Operation) -> list[Entries]:
    return [_write(step, _sliced_places(step, step.shapes[1], step.inputs[2:]), step.inputs[1])]


def _write(step: Operation, places: _Places, part: Entries) -> Entries:
    array, shape = step.inputs[0], step.shapes[0]
    name = step.eqn.primitive.name.replace("-", "_")
    overwrites = name in ("scatter", "dynamic_update_slice")
    if _are_offsets(places.marks) or rows_change(array.marks, places.unknown):
        raise CannotTell
    written = multiplied(part.marks, places.marks)
    if not shape:  # As NNX counts its keys, with `count.at[...].set(count + 1)`.
        return Entries(summed(written).reshape(()) | (NOTHING if overwrites else array.marks))
    # Along an axis that is not known, any place may get any entry. Along one that is written whole
    # with the same marks, all places get the same.
    full = [
        i
        for i, (start, window, width) in enumerate(places.axes)
        if start is not None
        and (width < shape[i] or array.marks.shape[i] > 1 or _changes(written, window))
    ]
    marks = spread(summed(array.marks, places.unknown), shape, full).copy()
    index, written = _inside(places, marks, written)
    if overwrites and not places.unknown:
        marks[index] = NOTHING
    np.bitwise_or.at(marks, index, written)
    have_met = places.unknown and has_several_rows(marks).any()
    # The indices may yet keep the rows apart, as `arange(B) * K + segment` would.
    has_room = any(has_room_for_each(shape[i], step.size) for i in places.unknown)
    if have_met and not has_several_rows(written).all() and (overwrites or has_room):
        raise CannotTell
    if not (overwrites or step.on_integers or name in ("scatter_add", "scatter_sub")):
        marks = curved(marks)
    is_small = max(math.prod(shape), math.prod(places.shape)) <= MOST_ENTRIES
    is_simple = overwrites or name == "scatter_add"
    if part.values is None or places.unknown or not (is_small and is_simple):
        return Entries(marks)
    values = np.broadcast_to(values_or_nan(array), shape).copy()
    index, numbers = _inside(places, values, np.broadcast_to(part.values, places.shape))
    if overwrites:
        values[index] = numbers
    else:
        np.add.at(values, index, numbers)
    return Entries(marks, values)


def _changes(part: Marks, window: int | None) -> bool:
    return window is not None and part.shape[window] > 1


def _inside(
    places: _Places, array: Compact, part: Compact
) -> tuple[tuple[NDArray[np.int64], ...], Compact]:
    """The entries of `part` that are not dropped, as a vector, and their index into `array`."""
    index = places.coordinates(array)
    check_size(part.shape, places.is_inside.shape, *(x.shape for x in index))
    is_inside, part, *index = np.broadcast_arrays(places.is_inside, part, *index)  # type: ignore[assignment]
    return tuple(x[is_inside] for x in index), part[is_inside]


def _sort(step: Operation) -> list[Entries]:
    """A sort of the batch by floats ranks its examples. One by integers only rearranges them.

    That is how tokens are sent to their experts, and how `random.permutation` draws. Its order is
    not known, so one is made up. A right loss puts the rows back, or keeps them apart, whatever the
    order, and a loss such as mixup shows itself in nearly any.
    """
    axis, count, shape = step.eqn.params["dimension"], step.eqn.params["num_keys"], step.shapes[0]
    keys = step.inputs[:count]
    by_keys = summed(joined([key.marks for key in keys]), [axis])
    are_known = all(key.is_known for key in keys)
    crosses_rows = any(rows_change(x, [axis]) for x in step.marks)
    ranks = overall(by_keys) & ROWS and any(map(is_float, step.eqn.invars[:count]))
    is_shuffle = len(shape) == 1 and not overall(by_keys) & (ROWS | LOST)
    if ranks or not (are_known or crosses_rows or is_shuffle):
        everything = summed(joined(step.marks), [axis])
        return [Entries(everything if step.on_integers else curved(everything))] * len(step.inputs)
    check_size(shape)
    if are_known:
        columns = [np.broadcast_to(values_or_nan(key), shape) for key in reversed(keys)]
        order = np.lexsort(columns, axis)
    elif overall(by_keys) & LOST or any(has_several_rows(key.marks).any() for key in keys):
        raise CannotTell
    else:
        order = placed(np.random.default_rng(0).permutation(shape[axis]), [axis], len(shape))

    def reordered(array: Compact) -> Compact:
        return array if array.shape[axis] == 1 else np.take_along_axis(array, order, axis)

    return [
        Entries(reordered(x.marks))
        if x.values is None
        else Entries(joined([reordered(x.marks), by_keys]), reordered(x.values))
        for x in step.inputs
    ]


_SCATTERS = ("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max")
RULES: dict[str, Rule] = {
    "gather": _gather,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "sort": _sort,
    **dict.fromkeys(_SCATTERS, _scatter),
    **dict.fromkeys((name.replace("-", "_") for name in _SCATTERS), _scatter),
}
