"""A product that is multiplied by one more matrix, which joins one of its factors.

In `x @ (w + a @ b)`, the gradient of `a` is `(x^T d) b^T`, and `x^T d` is as large as `w`. It is
also `x^T (d b^T)`, where nothing is. In axes:

    inner: x (row, in), d (row, out)     other: b (rank, out)     summed: out
    result: x (row, in), d b^T (row, rank)                        layout: ((in,), (rank,))
"""

import dataclasses

import jax
import jax.numpy as jnp

from optix_ops._dtypes import promoted
from optix_ops._per_example._rules._products import (
    Axes,
    Factor,
    NoProduct,
    Product,
    long_axes,
    new_axes,
    one_each,
)
from optix_ops._per_example._trace._program import Step


def absorbed(step: Step, side: int, inner: Product) -> Product:
    """The `dot_general` of `step`, whose operand number `side` is `inner`."""
    summed, batch = step.params["dimension_numbers"]
    inner_paired, other_paired = ((*summed[i], *batch[i]) for i in (side, 1 - side))

    # The other operand takes the axes of `inner` in the dimensions that the two share.
    dimensions = list(one_each(new_axes(step.inputs[1 - side].shape)))
    for i, j in zip(inner_paired, other_paired, strict=True):
        dimensions[j] = inner.layout[i]
    other = Factor((step.inputs[1 - side],), long_axes(dimensions))
    gone = long_axes(dimensions[j] for j in summed[1 - side])

    # As `dot_general` orders them: the batch, then what is left of each operand.
    inner_free = [axes for i, axes in enumerate(inner.layout) if i not in inner_paired]
    other_free = [axes for j, axes in enumerate(dimensions) if j not in other_paired]
    free = inner_free + other_free if side == 0 else other_free + inner_free
    layout = (*(inner.layout[i] for i in batch[side]), *free)

    def with_other(factor: Factor, over: Axes) -> Factor:
        return _multiplied(factor, other, over, step.params["precision"])

    result = dataclasses.replace(inner, layout=layout, slow_as_written=True)
    left, right, matrix = inner.left, inner.right, inner.matrix
    if any(set(factor.one_hot) & set(other.axes) for factor in inner.factors):
        raise NoProduct("the rows of a table are mixed before they are looked up")
    if matrix and not left and not other.is_own:
        if set(gone).isdisjoint(right.axes):
            return dataclasses.replace(result, matrix=with_other(matrix, gone))
        # The coefficients lie along what is summed, so the matrix becomes an ordinary factor.
        return dataclasses.replace(result, left=matrix, right=with_other(right, ()), matrix=None)
    if left and not matrix:
        if set(gone) <= set(right.axes) - set(left.axes):
            return dataclasses.replace(result, right=with_other(right, gone))
        if set(gone) <= set(left.axes) - set(right.axes) and not left.one_hot:
            return dataclasses.replace(result, left=with_other(left, gone))
    raise NoProduct("it is summed over both factors of another product")


def _multiplied(one: Factor, other: Factor, over: Axes, precision: jax.lax.PrecisionLike) -> Factor:
    """The einsum of two factors, summed `over` these axes."""
    known = list(dict.fromkeys((*one.axes, *other.axes)))
    kept = tuple(axis for axis in known if axis not in over)
    first, second, result = (list(map(known.index, x)) for x in (one.axes, other.axes, kept))

    def multiply(x: jax.Array, y: jax.Array) -> jax.Array:
        x, y = promoted([x, y])
        return jnp.einsum(x, first, y, second, result, precision=precision)

    return one.joined(other, multiply, kept)
