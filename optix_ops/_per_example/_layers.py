"""The steps in which a layer's gradient is made, each as a product of two factors."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import widen
from optix_ops._per_example import _convolution
from optix_ops._per_example._products import Axes, Axis, Factor, NoProduct, Product, new_axes
from optix_ops._per_example._program import Step, Value


def matrix_product(step: Step) -> Product:
    """`dot_general`: dense layers, attention projections and any einsum."""
    left, right = _real(*step.inputs)
    (left_summed, right_summed), (left_batch, right_batch) = step.params["dimension_numbers"]
    left_axes, right_axes = new_axes(left.shape), list(new_axes(right.shape))
    for i, j in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right_axes[j] = left_axes[i]
    layout = [left_axes[i] for i in left_batch]
    layout += [axis for axis in left_axes if axis not in right_axes]
    layout += [axis for axis in right_axes if axis not in left_axes]
    return Product(Factor((left,), left_axes), Factor((right,), tuple(right_axes)), _each(layout))


def absorbed(step: Step, side: int, inner: Product) -> Product:
    """`dot_general` of the product `inner`, at `side`, with an array that joins one factor.

    That turns `(x^T d) b^T`, the gradient of `a` in `x @ (w + a @ b)`, into `x^T (d b^T)`.
    """
    (other,) = _real(step.inputs[1 - side])
    summed, batch = step.params["dimension_numbers"]
    own_paired, other_paired = ((*summed[i], *batch[i]) for i in (side, 1 - side))
    dimensions = list(_each(new_axes(other.shape)))
    for i, j in zip(own_paired, other_paired, strict=True):
        dimensions[j] = tuple(axis for axis in inner.layout[i] if axis.size > 1)
    other_axes = [axis for dimension in dimensions for axis in dimension]
    if inner.left.one_hot in other_axes:
        raise NoProduct("the rows of a table are mixed before they are looked up")
    gone = {axis for j in summed[1 - side] for axis in dimensions[j]}

    def joined(factor: Factor, partner: Factor) -> Factor | None:
        if factor.one_hot or not gone <= set(factor.axes) - set(partner.axes):
            return None
        known = list(dict.fromkeys((*factor.axes, *other_axes)))
        kept = tuple(axis for axis in known if axis not in gone)
        first, second, result = (list(map(known.index, x)) for x in (factor.axes, other_axes, kept))

        def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
            y = widen(y).reshape([axis.size for axis in other_axes])
            return jnp.einsum(x, first, y, second, result)

        return dataclasses.replace(factor.then(multiply, other), axes=kept)

    right = joined(inner.right, inner.left)
    left = inner.left if right else joined(inner.left, inner.right)
    if not left:
        raise NoProduct("it is summed over both factors of another product")
    free = [
        [axes for i, axes in enumerate(inner.layout) if i not in own_paired],
        [axes for j, axes in enumerate(dimensions) if j not in other_paired],
    ]
    layout = (*(inner.layout[i] for i in batch[side]), *free[side], *free[1 - side])
    return Product(left, right or inner.right, layout, slow_as_written=True)


def convolution(step: Step) -> Product:
    """A kernel's gradient, as the input's patches times the output's cotangent."""
    inputs, cotangent = _real(*step.inputs)
    if step.params["feature_group_count"] != 1:
        raise NoProduct("the convolution's kernel differs from input to input")
    _, cotangent_order, kernel_order = step.params["dimension_numbers"]
    features_in, _, *taps = new_axes(step.outputs[0].shape[i] for i in kernel_order)
    all_out, examples, *positions = new_axes(cotangent.shape[i] for i in cotangent_order)
    group = Axis(step.params["batch_group_count"])
    features_out = Axis(all_out.size // group.size)

    def patches(x: jax.Array) -> jax.Array:
        x = _convolution.patches(step.params, x, *([a.size for a in s] for s in (positions, taps)))
        return x.reshape(*x.shape[:-1], group.size, features_in.size)

    def grouped(x: jax.Array) -> jax.Array:
        x = _convolution.features_last(x, cotangent_order)
        return x.reshape(*x.shape[:-1], group.size, features_out.size)

    dimensions = [(features_in,), (group, features_out), *_each(taps)]
    return Product(
        Factor((inputs,), (examples, *positions, *taps, group, features_in), patches),
        Factor((cotangent,), (examples, *positions, group, features_out), grouped),
        tuple(dimensions[i] for i in np.argsort(kernel_order)),
        not _convolution.suits_taps(step.params, *(x.aval for x in step.inputs + step.outputs)),
    )


def scattered_rows(step: Step) -> Product:
    """What `scatter-add` adds to its operand: the gradient of an embedding look-up."""
    table, indices, updates = step.inputs
    numbers = step.params["dimension_numbers"]
    if numbers.operand_batching_dims:
        raise NoProduct("each of its rows is indexed separately")
    update_axes = new_axes(updates.shape)
    windows = iter(update_axes[i] for i in numbers.update_window_dims)
    window = [
        Axis(1) if i in numbers.inserted_window_dims else next(windows)
        for i in range(len(table.shape))
    ]
    indexed = list(numbers.scatter_dims_to_operand_dims)
    dimension = _row_dimension(table, window)
    if dimension not in indexed:
        raise NoProduct("a fixed slice of it is added to")
    last_start = np.array([table.shape[i] - window[i].size for i in indexed], np.int32)

    def row_numbers(starts: jax.Array) -> jax.Array:
        row = jnp.clip(starts[..., indexed.index(dimension)].astype(int), 0, last_start.max())
        return row.astype(np.int32)

    def rows(updates: jax.Array, starts: jax.Array) -> jax.Array:
        if step.params["mode"] == jax.lax.GatherScatterMode.CLIP:
            return widen(updates)
        inside = ((starts >= 0) & (starts <= np.broadcast_to(last_start, starts.shape))).all(-1)
        return jnp.where(jnp.expand_dims(inside, numbers.update_window_dims), widen(updates), 0)

    look_ups = tuple(axis for axis in update_axes if axis not in window)
    window[dimension] = Axis(table.shape[dimension])
    return Product(
        Factor((indices,), look_ups, row_numbers, one_hot=window[dimension]),
        Factor((updates, indices), update_axes, rows),
        _each(window),
    )


def written_row(step: Step) -> Product:
    """What `dynamic_update_slice` writes: the gradient of a look-up of a single row."""
    table, update, *starts = step.inputs
    axes = new_axes(update.shape)
    dimension = _row_dimension(table, axes)
    rows = Axis(table.shape[dimension])

    def row_number(start: jax.Array) -> jax.Array:
        return jnp.clip(jnp.asarray(start, int), 0, rows.size - 1).astype(np.int32)

    return Product(
        Factor((starts[dimension],), (), row_number, one_hot=rows),
        Factor((update,), axes),
        _each([*axes[:dimension], rows, *axes[dimension + 1 :]]),
    )


def _row_dimension(table: Value, window: Sequence[Axis]) -> int:
    """The one dimension in which the window takes a single entry of the table, not all."""
    partial = [i for i, size in enumerate(table.shape) if window[i].size != size]
    if len(partial) != 1 or window[partial[0]].size != 1:
        raise NoProduct("it is not looked up in whole rows")
    return partial[0]


def _real(*values: Value) -> tuple[Value, ...]:
    if not all(jnp.issubdtype(value.aval.dtype, jnp.floating) for value in values):
        raise NoProduct("a factor is not a real floating-point array")
    return values


def _each(axes: Sequence[Axis]) -> tuple[Axes, ...]:
    return tuple((axis,) for axis in axes)
