"""Follows the axis of rows through a program, one operation at a time.

Each value gets a mark. For `x - x.mean(0)` with `x` of shape (rows, width):

    x                  Along(axis=0)
    reduce_sum(x, 0)   Mixed("reduce_sum")
    x - mean           Mixed("reduce_sum")      whatever is computed from it stays so

Only what is sure to mix counts. Where the rows cannot be followed, as through the sort and its
inverse in a mixture of experts, the mark is dropped, so that no right function is refused.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import core

from optix_ops import _jaxpr


@dataclasses.dataclass(frozen=True)
class Along:
    """Place `p` of this axis comes from row `p + offset` alone. A slice has an offset."""

    axis: int
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Mixed:
    operation: str


# `None` is for a value that owes nothing to the rows, or of which that is not known.
Mark = Along | Mixed | None
# The type of a value, of which only `shape` and `dtype` are read.
Type = Any
# The parameters of a primitive.
Params = Mapping[str, Any]


class _Operand(NamedTuple):
    """An operand that has the rows, and the operation that it goes into."""

    number: int
    rows: Along
    shape: tuple[int, ...]
    name: str
    params: Params
    inputs: Sequence[Type]
    result: tuple[int, ...]

    def at(self, axis: int) -> Along:
        return Along(axis, self.rows.offset)

    def without(self, axes: Sequence[int]) -> int:
        """The axis of rows, once these others are gone."""
        return self.rows.axis - sum(axis < self.rows.axis for axis in axes)


def follow(
    name: str,
    params: Params,
    marks: Sequence[Mark],
    inputs: Sequence[Type],
    outputs: Sequence[Type],
) -> list[Mark]:
    """The marks of an operation's results, from those of its operands."""
    if body := _jaxpr.open_body(name, params):
        return _through_program(body.jaxpr, marks)
    if name == "scan":
        return _through_scan(params["jaxpr"].jaxpr, marks, inputs, outputs)
    if name == "optimization_barrier":
        return list(marks)
    if _jaxpr.holds_program(name, params) and name not in _RULES:
        return through_unseen(marks, inputs, outputs)
    if mixed := [mark for mark in marks if isinstance(mark, Mixed)]:
        return [mixed[0]] * len(outputs)
    if name == "split":
        return _split(params, marks[0])

    def of_result(result: Type) -> Mark:
        rule = _RULES.get(name, _entry_by_entry)
        return _joint(
            name,
            [
                rule(_Operand(i, mark, inputs[i].shape, name, params, inputs, result.shape))
                for i, mark in enumerate(marks)
                if isinstance(mark, Along)
            ],
        )

    return list(map(of_result, outputs))


def through_unseen(
    marks: Sequence[Mark], inputs: Sequence[Type], outputs: Sequence[Type]
) -> list[Mark]:
    """A result counts as the first marked operand of its type does, which is right for `relu`."""
    marked = [(x.shape, x.dtype, mark) for x, mark in zip(inputs, marks, strict=True) if mark]
    return [next((m for *kind, m in marked if kind == [y.shape, y.dtype]), None) for y in outputs]


def _joint(name: str, marks: Sequence[Mark]) -> Mark:
    """Operands that bring different rows to one place mix them."""
    known = list(dict.fromkeys(mark for mark in marks if mark))
    return Mixed(name) if len(known) > 1 else next(iter(known), None)


def _through_program(jaxpr: core.Jaxpr, marks: Sequence[Mark]) -> list[Mark]:
    known = dict(zip(jaxpr.invars, marks, strict=True))

    def read(atoms: Sequence[_jaxpr.Atom]) -> list[Mark]:
        return [known.get(atom) if isinstance(atom, core.Var) else None for atom in atoms]

    for eqn in jaxpr.eqns:
        if any(own := read(eqn.invars)):
            types = [[atom.aval for atom in atoms] for atoms in (eqn.invars, eqn.outvars)]
            results = follow(eqn.primitive.name, eqn.params, own, *types)
            known.update(zip(eqn.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _through_scan(
    body: core.Jaxpr, marks: Sequence[Mark], inputs: Sequence[Type], outputs: Sequence[Type]
) -> list[Mark]:
    """A scan over layers keeps the rows. One over the rows mixes them through what it carries."""
    whole = _jaxpr.count_unsliced((x.shape for x in inputs), body.invars)
    carried = _jaxpr.count_unsliced((x.shape for x in outputs), body.outvars)
    inside = [*marks[:whole], *(_shifted(mark, -1) for mark in marks[whole:])]
    if any(isinstance(mark, Along) and mark.axis == 0 for mark in marks[whole:]):
        for i in range(whole - carried, whole):
            if jnp.issubdtype(inputs[i].dtype, jnp.inexact):  # Not a key or a count.
                inside[i] = Mixed("scan")
    results = _through_program(body, inside)
    return [*results[:carried], *(_shifted(mark, 1) for mark in results[carried:])]


def _shifted(mark: Mark, by: int) -> Mark:
    if not isinstance(mark, Along):
        return mark
    return Along(mark.axis + by, mark.offset) if mark.axis + by >= 0 else None


def _split(params: Params, rows: Mark) -> list[Mark]:
    sizes = params["sizes"]
    if not isinstance(rows, Along) or rows.axis != params["axis"]:
        return [rows] * len(sizes)
    return [Along(rows.axis, rows.offset + int(sum(sizes[:i]))) for i in range(len(sizes))]


# Each rule says where one operand's rows are in the result.


def _entry_by_entry(x: _Operand) -> Mark:
    """Also any other operation that keeps the rank and the number of rows, such as `top_k`."""
    axis = x.rows.axis
    if len(x.result) != len(x.shape):
        return None
    if x.result[axis] == x.shape[axis]:
        return x.rows
    return Mixed(x.name) if x.shape[axis] == 1 else None  # One row goes to all.


def _broadcast(x: _Operand) -> Mark:
    axis = x.params["broadcast_dimensions"][x.rows.axis]
    return x.at(axis) if x.result[axis] == x.shape[x.rows.axis] else Mixed("a broadcast of one row")


def _reshape(x: _Operand) -> Mark:
    before, size = math.prod(x.shape[: x.rows.axis]), x.shape[x.rows.axis]
    for axis, length in enumerate(x.result):
        if (math.prod(x.result[:axis]), length) == (before, size) and not x.params["dimensions"]:
            return x.at(axis)
    return None


def _squeeze(x: _Operand) -> Mark:
    gone = x.params["dimensions"]
    return None if x.rows.axis in gone else x.at(x.without(gone))


def _reduce(x: _Operand) -> Mark:
    axes = x.params["axes"]
    if x.rows.axis not in axes:
        return x.at(x.without(axes))
    return Mixed(x.name) if x.shape[x.rows.axis] > 1 else None


def _along_one_axis(x: _Operand) -> Mark:
    return Mixed(x.name) if x.rows.axis == x.params["axis"] else x.rows


def _sort(x: _Operand) -> Mark:
    return None if x.rows.axis == x.params["dimension"] else x.rows


def _reverse(x: _Operand) -> Mark:
    return None if x.rows.axis in x.params["dimensions"] else x.rows


def _slice(x: _Operand) -> Mark:
    axis, strides = x.rows.axis, x.params["strides"]
    if strides and strides[axis] != 1:
        return None
    return Along(axis, x.rows.offset + x.params["start_indices"][axis])


def _pad(x: _Operand) -> Mark:
    low, _, between = x.params["padding_config"][x.rows.axis]
    return None if between else Along(x.rows.axis, x.rows.offset - low)


def _concatenate(x: _Operand) -> Mark:
    axis = x.params["dimension"]
    if axis != x.rows.axis:
        return x.rows
    return Along(axis, x.rows.offset - sum(other.shape[axis] for other in x.inputs[: x.number]))


def _dot(x: _Operand) -> Mark:
    summed, batch = x.params["dimension_numbers"]
    own_summed, own_batch = summed[x.number], list(batch[x.number])
    if x.rows.axis in own_summed:
        return Mixed("a product that sums over them")
    if x.rows.axis in own_batch:
        return x.at(own_batch.index(x.rows.axis))
    # The result has the axes of the batch, then the left operand's others, then the right one's.
    first = x.inputs[0].ndim - len(summed[0]) if x.number else len(own_batch)
    return x.at(first + x.without([*own_summed, *own_batch]))


def _convolve(x: _Operand) -> Mark:
    image, kernel, result = x.params["dimension_numbers"]
    if x.number or x.params["batch_group_count"] > 1:
        return None
    role = image.index(x.rows.axis)  # The batch, the features, and then the spatial axes.
    if role > 1 and x.inputs[1].shape[kernel[role]] > 1:
        return Mixed("a convolution along them")
    is_kept = role != 1 and x.result[result[role]] == x.shape[x.rows.axis]
    return x.at(result[role]) if is_kept else None


def _window(x: _Operand) -> Mark:
    is_pooled = x.params["window_dimensions"][x.rows.axis] > 1
    return Mixed(x.name) if is_pooled else _entry_by_entry(x)


def _gather(x: _Operand) -> Mark:
    numbers = x.params["dimension_numbers"]
    if x.number:  # The rows are indices, as for an embedding.
        axes = [axis for axis in range(len(x.result)) if axis not in numbers.offset_dims]
        return x.at(axes[x.rows.axis]) if x.rows.axis < len(axes) else None
    gone = [*numbers.collapsed_slice_dims, *numbers.operand_batching_dims]
    if x.rows.axis in gone or x.params["slice_sizes"][x.rows.axis] != x.shape[x.rows.axis]:
        return None
    return x.at(numbers.offset_dims[x.without(gone)])


def _into_first(x: _Operand) -> Mark:
    """Of a scatter or an update, only the array that is written into keeps its axes."""
    return None if x.number else x.rows


_RULES: dict[str, Callable[[_Operand], Mark]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "squeeze": _squeeze,
    "transpose": lambda x: x.at(x.params["permutation"].index(x.rows.axis)),
    "stack": lambda x: x.at(x.rows.axis + (x.params["axis"] <= x.rows.axis)),
    "sort": _sort,
    "rev": _reverse,
    "slice": _slice,
    "pad": _pad,
    "concatenate": _concatenate,
    "dot_general": _dot,
    "conv_general_dilated": _convolve,
    "gather": _gather,
    **{f"reduce_{how}": _reduce for how in ("sum", "prod", "max", "min", "and", "or")},
    **dict.fromkeys(("argmax", "argmin"), _reduce),
    **{f"cum{how}": _along_one_axis for how in ("sum", "prod", "max", "min", "logsumexp")},
    **{f"reduce_window_{how}": _window for how in ("sum", "max", "min")},
    **dict.fromkeys(("scatter", "scatter-add", "dynamic_update_slice"), _into_first),
}
