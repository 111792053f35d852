"""The steps in which a layer's gradient is made, each as a product of two factors."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import widen
from optix_ops._per_example._arithmetic import Format, format_of
from optix_ops._per_example._rules._products import (
    Axis,
    Factor,
    NoProduct,
    Product,
    new_axes,
    one_each,
    shape_of,
    size_of,
)
from optix_ops._per_example._trace import _convolution, _ragged_dot
from optix_ops._per_example._trace._program import Step, Value


def matrix_product(step: Step) -> Product:
    """`dot_general`: dense layers, attention projections and any einsum."""
    product = _paired(step, step.params["dimension_numbers"])
    assert product.left is not None
    # JAX puts the cotangent first. It goes on the right, which takes the signs and scalars. So the
    # layer's input stays the same array in all its uses, and its products are taken only once.
    return dataclasses.replace(product, left=product.right, right=product.left)


def routed_product(step: Step) -> Product:
    """`ragged_dot_general`: the gradient of experts, each from the rows that were sent to it."""
    numbers, sizes = step.params["ragged_dot_dimension_numbers"], step.inputs[2]
    if not _ragged_dot.is_weight_gradient(step.params, [x.shape for x in step.inputs]):
        raise NoProduct("no rule for this kind of ragged_dot")
    product = _paired(step, numbers.dot_dimension_numbers)
    assert product.left is not None
    row, expert = product.left.axes[0], Axis(sizes.shape[0])
    route = Factor((sizes,), (row,), lambda x: _ragged_dot.experts_of(x, row.size), (expert,))

    def only_sent(factor: Factor) -> Factor:
        def zeroed(x: jax.Array, experts: jax.Array) -> jax.Array:
            return jnp.where(experts[:, None] < expert.size, x, 0)

        return factor.joined(route, zeroed, factor.axes)

    return dataclasses.replace(
        product,
        left=only_sent(product.left),
        right=only_sent(product.right),
        layout=((expert,), *product.layout),
        route=route.then(lambda experts: jnp.minimum(experts, expert.size - 1), route.axes),
    )


def _paired(step: Step, numbers: jax.lax.DotDimensionNumbers) -> Product:
    left, right = step.inputs[:2]
    (left_summed, right_summed), (left_batch, right_batch) = numbers
    left_axes, right_axes = new_axes(left.shape), list(new_axes(right.shape))
    for i, j in zip((*left_summed, *left_batch), (*right_summed, *right_batch), strict=True):
        right_axes[j] = left_axes[i]
    layout = [left_axes[i] for i in left_batch]
    layout += [axis for axis in left_axes if axis not in right_axes]
    layout += [axis for axis in right_axes if axis not in left_axes]
    factors = Factor((left,), left_axes), Factor((right,), tuple(right_axes))
    return Product(*factors, one_each(layout), format=_format(step))


def convolution(step: Step) -> Product:
    """A kernel's gradient, as the input's patches times the output's cotangent."""
    inputs, cotangent = step.inputs
    if step.params["feature_group_count"] != 1:
        raise NoProduct("the convolution's kernel differs from input to input")
    _, cotangent_order, kernel_order = step.params["dimension_numbers"]
    features_in, _, *taps = new_axes(step.outputs[0].shape[i] for i in kernel_order)
    all_out, examples, *positions = new_axes(cotangent.shape[i] for i in cotangent_order)
    group = Axis(step.params["batch_group_count"])
    features_out = Axis(all_out.size // group.size)

    def patches(x: jax.Array) -> jax.Array:
        return _convolution.patches(step.params, x, shape_of(positions), shape_of(taps))

    def features_last(x: jax.Array) -> jax.Array:
        return _convolution.features_last(x, cotangent_order)

    dimensions = [(features_in,), (group, features_out), *one_each(taps)]
    return Product(
        Factor((inputs,), (examples, *positions, *taps, group, features_in), patches),
        Factor((cotangent,), (examples, *positions, group, features_out), features_last),
        tuple(dimensions[i] for i in np.argsort(kernel_order)),
        format=_format(step),
    )


def scattered_rows(step: Step) -> Product:
    """What `scatter-add` adds to its operand: the gradient of an embedding look-up.

    For `table[ids]`, with 5 ids and a table of 100 x 8:

        left: ids (look-up), one-hot along (100,)     right: updates (look-up, 8)
    """
    table, indices, updates = step.inputs
    numbers, update_axes = step.params["dimension_numbers"], new_axes(updates.shape)
    windows = iter(update_axes[i] for i in numbers.update_window_dims)
    look_ups = tuple(a for i, a in enumerate(update_axes) if i not in numbers.update_window_dims)
    # Under `jax.vmap` there is a stack of tables, and each has its own look-ups.
    stacks = zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims, strict=True)
    fixed = {i: look_ups[j] for i, j in stacks} | {i: Axis(1) for i in numbers.inserted_window_dims}
    window = [fixed.get(i) or next(windows) for i in range(len(table.shape))]

    indexed, dimensions = list(numbers.scatter_dims_to_operand_dims), _picked(table, window)
    if not set(dimensions) <= set(indexed):
        raise NoProduct("a fixed slice of it is added to")
    last_starts = [table.shape[i] - window[i].size for i in indexed]

    def row_numbers(starts: jax.Array) -> jax.Array:
        return _row_number(table, {i: starts[..., indexed.index(i)] for i in dimensions})

    def rows(updates: jax.Array, starts: jax.Array) -> jax.Array:
        if step.params["mode"] == jax.lax.GatherScatterMode.CLIP:
            return widen(updates)
        fits = [starts[..., i] == _clamped(starts[..., i], n) for i, n in enumerate(last_starts)]
        is_inside = jnp.expand_dims(jnp.stack(fits).all(0), numbers.update_window_dims)
        return jnp.where(is_inside, widen(updates), 0)

    for i in dimensions:
        window[i] = Axis(table.shape[i])
    return Product(
        Factor((indices,), look_ups, row_numbers, tuple(window[i] for i in dimensions)),
        Factor((updates, indices), update_axes, rows),
        one_each(window),
    )


def written_row(step: Step) -> Product:
    """What `dynamic_update_slice` writes: the gradient of a look-up of a single row."""
    table, update, *starts = step.inputs
    update_axes = new_axes(update.shape)
    picked = {i: Axis(table.shape[i]) for i in _picked(table, update_axes)}

    def row_number(*starts: jax.Array) -> jax.Array:
        return _row_number(table, dict(zip(picked, map(jnp.asarray, starts), strict=True)))

    return Product(
        Factor(tuple(starts[i] for i in picked), (), row_number, tuple(picked.values())),
        Factor((update,), update_axes),
        one_each(picked.get(i, axis) for i, axis in enumerate(update_axes)),
    )


def _picked(table: Value, window: Sequence[Axis]) -> list[int]:
    """The dimensions in which the window takes a single entry of the table, and not all."""
    partial = [i for i, size in enumerate(table.shape) if window[i].size != size]
    if not partial or size_of(window[i] for i in partial) != 1:
        raise NoProduct("it is not looked up in whole rows")
    if np.prod([table.shape[i] for i in partial], dtype=float) >= 2**31:
        raise NoProduct("its rows cannot be numbered in 32 bits")
    return partial


def _row_number(table: Value, starts: dict[int, jax.Array]) -> jax.Array:
    """One flat index for the `starts` in several dimensions, each moved inside the table."""
    number: jax.Array | int = 0
    for i, start in starts.items():
        number = number * table.shape[i] + _clamped(start, table.shape[i] - 1).astype(np.int32)
    return jnp.asarray(number)


def _clamped(index: jax.Array, last: int) -> jax.Array:
    """In the index's own dtype: a cast first would make a large unsigned one negative."""
    return jnp.clip(index, 0, np.array(min(last, jnp.iinfo(index.dtype).max), index.dtype))


def _format(step: Step) -> Format:
    dtypes = [x.aval.dtype for x in step.inputs[:2]]
    if not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes):
        raise NoProduct("a factor is not a real floating-point array")
    return format_of(step.params["precision"], *dtypes)
