"""Operations that only move entries. Each moves marks and values alike, and keeps them compact."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from optix_ops._clipping._loss_check._marks import (
    CannotTell,
    Compact,
    Entries,
    Operation,
    Rule,
    check_size,
    spread,
)
from optix_ops._jaxpr import shape_of

# (the step, a compact array for each input) -> one for each result
_Move = Callable[[Operation, Sequence[Compact]], Sequence[Compact]]

RULES: dict[str, Rule] = {}


def _moves(*names: str) -> Callable[[_Move], _Move]:
    def register(move: _Move) -> _Move:
        def rule(step: Operation) -> list[Entries]:
            marks = move(step, step.marks)
            if any(x.values is not None for x in step.inputs):
                try:
                    values = move(step, [values_or_nan(x) for x in step.inputs])
                    return list(map(Entries, marks, values))
                except CannotTell:
                    pass
            return list(map(Entries, marks))

        RULES.update(dict.fromkeys(names, rule))
        return move

    return register


def values_or_nan(x: Entries) -> Compact:
    return np.full((1,) * x.marks.ndim, np.nan) if x.values is None else x.values


def placed(array: Compact, axes: Sequence[int], ndim: int) -> Compact:
    """`array` with `ndim` axes, of which its own become `axes`."""
    shape = [1] * ndim
    for axis, length in zip(axes, array.shape, strict=True):
        shape[axis] = length
    return array.transpose(sorted(range(len(axes)), key=axes.__getitem__)).reshape(shape)


@_moves(
    "copy", "device_put", "layout_constraint", "mesh_cast", "name", "pvary", "reshard",
    "optimization_barrier", "reduce_precision", "sharding_constraint", "stop_gradient",
)  # fmt: skip
def _identity(step: Operation, arrays: Sequence[Compact]) -> Sequence[Compact]:
    return arrays


@_moves("broadcast_in_dim")
def _broadcast(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    return [placed(arrays[0], step.eqn.params["broadcast_dimensions"], len(step.result_shape))]


@_moves("transpose")
def _transpose(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    return [arrays[0].transpose(step.eqn.params["permutation"])]


@_moves("squeeze")
def _squeeze(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    return [arrays[0].squeeze(tuple(step.eqn.params["dimensions"]))]


@_moves("rev")
def _reverse(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    return [np.flip(arrays[0], tuple(step.eqn.params["dimensions"]))]


@_moves("reshape")
def _reshape(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    """Takes the axes in blocks that have as many entries before as after.

    From (17, 8, 64) to (136, 4, 16), the blocks are (17, 8) -> (136,) and (64,) -> (4, 16). Marks
    of the shape (17, 1, 1) are written out in the first block only, and become (136, 1, 1).
    """
    array, old, new = arrays[0], step.shapes[0], step.result_shape
    if (order := step.eqn.params["dimensions"]) is not None:
        array, old = array.transpose(order), tuple(old[axis] for axis in order)
    before: list[int] = []
    after: list[int] = []
    blocks = _blocks(old, new)
    for old_axes, new_axes in blocks:
        changing = [axis for axis in old_axes if array.shape[axis] > 1]
        leading = range(old_axes.start, changing[-1] + 1) if changing else range(0)
        array = spread(array, old, leading)
        before.append(math.prod(old[axis] for axis in leading))
        # The block's entries come in equal runs. Axes that lie within a run need no length.
        run = math.prod(old[axis] for axis in old_axes) // before[-1]
        after += [new[a] if run % math.prod(new[a : new_axes.stop]) else 1 for a in new_axes]
    check_size(after)
    array = array.reshape(before)
    for block, (_, new_axes) in enumerate(blocks):
        array = array.repeat(math.prod(after[axis] for axis in new_axes) // before[block], block)
    return [array.reshape(after)]


def _blocks(old: Sequence[int], new: Sequence[int]) -> list[tuple[range, range]]:
    old_ends, new_ends = (
        {math.prod(shape[:end]): end for end in range(len(shape) + 1)} for shape in (old, new)
    )
    ends = [(0, 0), *((end, new_ends[n]) for n, end in old_ends.items() if n in new_ends)]
    return [(range(a, c), range(b, d)) for (a, b), (c, d) in itertools.pairwise(ends)]


@_moves("slice")
def _slice(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    [array], params = arrays, step.eqn.params
    strides = params["strides"] or (1,) * array.ndim
    cuts = map(slice, params["start_indices"], params["limit_indices"], strides)
    pairs = zip(cuts, array.shape, strict=True)
    return [array[tuple(cut if length > 1 else slice(None) for cut, length in pairs)]]


@_moves("split")
def _split(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    [array], axis, sizes = arrays, step.eqn.params["axis"], step.eqn.params["sizes"]
    if array.shape[axis] == 1:
        return [array] * len(sizes)
    return np.split(array, np.cumsum(sizes)[:-1], axis)


@_moves("unstack")
def _unstack(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    axis = step.eqn.params["axis"]
    return list(np.moveaxis(spread(arrays[0], step.shapes[0], [axis]), axis, 0))


@_moves("concatenate")
def _concatenate(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    axis = step.eqn.params["dimension"]
    return [concatenated(arrays, [shape[axis] for shape in step.shapes], axis)]


@_moves("stack")
def _stack(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    axis = step.eqn.params["axis"]
    return [concatenated([np.expand_dims(x, axis) for x in arrays], [1] * len(arrays), axis)]


def concatenated(arrays: Sequence[Compact], lengths: Sequence[int], axis: int) -> Compact:
    """The arrays end to end along `axis`, where their full lengths are `lengths`."""
    first = arrays[0]
    if first.shape[axis] == 1 and all(np.array_equal(x, first, equal_nan=True) for x in arrays):
        return first
    common = [max(lengths) for lengths in zip(*(x.shape for x in arrays), strict=True)]

    def with_length(length: int) -> list[int]:
        return [*common[:axis], length, *common[axis + 1 :]]

    check_size(with_length(sum(lengths)))
    pairs = zip(arrays, lengths, strict=True)
    return np.concatenate([np.broadcast_to(x, with_length(n)) for x, n in pairs], axis)


@_moves("tile")
def _tile(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    [array] = arrays
    pairs = zip(step.eqn.params["reps"], array.shape, strict=True)
    times = [count if length > 1 else 1 for count, length in pairs]
    check_size([array.size * math.prod(times)])
    return [np.tile(array, times)]


@_moves("pad")
def _pad(step: Operation, arrays: Sequence[Compact]) -> list[Compact]:
    array, filler = arrays
    are_marks, shape = array.dtype == np.int32, shape_of(step.eqn.invars[0])
    for axis, (low, high, between) in enumerate(step.eqn.params["padding_config"]):
        if (low, high, between) == (0, 0, 0):
            continue
        if are_marks and array.shape[axis] == 1:  # The padding of one example belongs to it.
            array = array | filler
            continue
        source, rest = np.divmod(np.arange(step.result_shape[axis]) - low, between + 1)
        is_real = (rest == 0) & (source >= 0) & (source < shape[axis])
        check_size([array.size // array.shape[axis] * len(source)])
        taken = array.take(source, axis, mode="clip")
        array = np.where(placed(is_real, [axis], array.ndim), taken, filler)
    return [array]
