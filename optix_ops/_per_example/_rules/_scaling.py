"""Products that are multiplied entry by entry, as normalizing or penalizing a weight has it.

For `w = v * c`, with `c = g / |v|` for each column, the gradient of `v` is

    (a^T d) * c  +  v * k        with  k = -c * sum(a^T d * v, axis=0) / |v|^2

`c` joins the factor `d`. The second term is a matrix that all examples share, times each example's
coefficients `k`. The sum that makes `k` is left to `_shortcuts.py`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optix_ops._dtypes import promoted
from optix_ops._per_example._rules._products import (
    Axes,
    Factor,
    NoProduct,
    Product,
    aligned,
    long_axes,
    new_axes,
    one_each,
)
from optix_ops._per_example._trace._program import Value

# jnp.multiply or jnp.divide
Scale = Callable[[jax.Array, jax.Array], jax.Array]


class Operand(NamedTuple):
    """`value`, which fills the dimensions `spanned` of a step's result and repeats along others."""

    value: Value
    spanned: tuple[int, ...]

    @classmethod
    def of(cls, value: Value) -> "Operand":
        places = list(range(len(value.shape)))
        while value.step and value.step.name == "broadcast_in_dim":
            inner = [places[i] for i in value.step.params["broadcast_dimensions"]]
            if inner != sorted(inner):
                break
            value, places = value.step.inputs[0], inner
        return cls(value, tuple(i for i, size in zip(places, value.shape, strict=True) if size > 1))

    def fills(self, shape: Sequence[int]) -> bool:
        return len(self.spanned) == sum(size > 1 for size in shape)

    def factor(self, layout: Sequence[Axes]) -> Factor:
        return Factor((self.value,), long_axes(layout[i] for i in self.spanned))


class ScaledMatrix(NamedTuple):
    """`scale(matrix, by)`."""

    matrix: Operand
    by: Operand
    scale: Scale


def repeated(operand: Operand, result: Value) -> Product:
    """The operand by itself, with the shape of `result`, as a shared term."""
    axes = new_axes(result.shape)
    ones = Factor.ones((), result), Factor.ones(axes, result)
    return scaled(Product(None, ones[0], one_each(axes), ones[1]), operand, jnp.multiply)


def scaled(product: Product, by: Operand, scale: Scale) -> Product:
    """`scale(product, by)`, entry by entry.

    `by` must join one of the product's factors, since the product itself is never built. These are
    tried in turn, with `a^T d` for a layer's term and `M * k` for a shared one:

        `by` varies along          it comes from                    the result
        anything, and is `m * c`   a normalized weight              first `m`, and then `c`
        one factor's axes          a scale for each input or output `a^T (d * by)`, `M * (k * by)`
        a few more axes than `k`   a second scale of a penalty      `M * (k * by)`
        the side that `k` lacks    two vectors, with `M` all ones   the outer product `k^T by`
        both sides, and is shared  a mask, or the weight itself     `(M * by) * k`, or `a^T d * by`

    The last form is of use only under a sum, as `_shortcuts.py` takes it. If `by` varies along both
    sides and is the example's own, it is as large as the gradient, which is then built.
    """
    has_same_rank = len(by.value.shape) == len(product.layout)
    if scale is jnp.multiply and has_same_rank and (parts := as_scaled_matrix(by)):
        return scaled(scaled(product, parts.matrix, scale), parts.by, parts.scale)
    other = by.factor(product.layout)
    return (
        in_one_factor(product, other, scale)
        or _in_the_coefficients(product, other, scale)
        or _in_the_matrix(product, other, by.value, scale)
    )


def _in_the_coefficients(term: Product, other: Factor, scale: Scale) -> Product | None:
    """`scale(term, other)` for a shared term, if the example's own numbers stay few."""
    everything = set(long_axes(term.layout))
    if term.left or set(other.axes) == everything:
        return None
    assert term.matrix is not None
    if {*other.axes, *term.right.axes} != everything:
        return dataclasses.replace(term, right=_entrywise(term.right, other, scale))
    is_outer_product = not term.matrix.sources and scale is jnp.multiply
    return Product(term.right, other, term.layout) if is_outer_product else None


def _in_the_matrix(product: Product, other: Factor, like: Value, scale: Scale) -> Product:
    """`scale(product, other)`, with `other` in the matrix that all examples share."""
    if other.is_own:
        raise NoProduct("each example scales it entry by entry")
    if product.matrix and product.matrix.sources:
        return dataclasses.replace(product, matrix=_entrywise(product.matrix, other, scale))
    everything = long_axes(product.layout)
    if scale is not jnp.multiply or set(other.axes) != set(everything):
        other = _entrywise(Factor.ones(everything, like), other, scale)
    return dataclasses.replace(product, matrix=other)


def in_one_factor(product: Product, other: Factor, scale: Scale) -> Product | None:
    """`scale(product, other)`, if `other` varies only along axes that one factor has."""
    needed, left, right = set(other.axes), product.left, product.right
    if needed <= set(right.axes):  # A scale for each output of a layer.
        return dataclasses.replace(product, right=_entrywise(right, other, scale))
    if left and left.one_hot and needed <= {*left.one_hot, *right.axes}:  # For a table's rows.
        return dataclasses.replace(product, right=_entrywise(right, _looked_up(other, left), scale))
    if left and not left.one_hot and needed <= set(left.axes):  # For each input.
        return dataclasses.replace(product, left=_entrywise(left, other, scale))
    return None


def masked(term: Product, which: Operand, number: int) -> Product:
    """A shared term where the shared array `which` is `number`, and zero elsewhere."""
    assert term.matrix is not None

    def chosen(x: jax.Array, which: jax.Array) -> jax.Array:
        return jnp.where(which == number, x, 0)

    matrix = _entrywise(term.matrix, which.factor(term.layout), chosen)
    return dataclasses.replace(term, matrix=matrix)


def as_scaled_matrix(by: Operand) -> ScaledMatrix | None:
    """A shared array `m * c` or `m / c` with few `c`, taken apart.

    Each distinct matrix costs a matrix product, and a normalized weight brings `v`, `2 * v` and
    `v * c`, which are all one.
    """
    step, shape = by.value.step, by.value.shape
    is_whole = by.spanned == Operand.of(by.value).spanned
    if by.value.is_own or not is_whole or not step or step.name not in ("mul", "div"):
        return None
    first, second = map(Operand.of, step.inputs)
    if step.name == "mul" and len(second.spanned) > len(first.spanned):
        first, second = second, first
    # More than one dimension of `c` might belong to both factors.
    is_few = first.fills(shape) and not second.fills(shape) and len(second.spanned) <= 1
    if is_few and not _keeps_in_range(second.value, first.value):
        return ScaledMatrix(first, second, jnp.multiply if step.name == "mul" else jnp.divide)
    return None


def _keeps_in_range(scale: Value, matrix: Value) -> bool:
    """Whether `scale` is made of the largest entries of an array, with no sum over it since.

    `weight_norm` first divides `v` by such a scale, so that no square overflows or vanishes. That
    must stay with the matrix. With entries of 1e25 in `v` the gradient's are 1e-25, and so the
    coefficients of `v` itself would be 1e-50, which is no float32. Those of `v / 1e25` fit.
    """
    waiting, seen = [scale], {scale}
    while waiting:
        if not (step := waiting.pop().step):
            continue
        if step.name == "reduce_max":
            return True
        small = {x for x in step.inputs if math.prod(x.shape) < math.prod(matrix.shape)}
        waiting += small - seen
        seen |= small
    return False


def _entrywise(factor: Factor, other: Factor, scale: Scale) -> Factor:
    axes = tuple(dict.fromkeys((*factor.axes, *other.axes)))

    def apply(x: jax.Array, y: jax.Array) -> jax.Array:
        return scale(*promoted([aligned(x, factor.axes, axes), aligned(y, other.axes, axes)]))

    return factor.joined(other, apply, axes)


def _looked_up(table: Factor, indices: Factor) -> Factor:
    """The rows of `table` at `indices`, with the axes of both but for the one-hot ones."""
    others = tuple(axis for axis in table.axes if axis not in indices.one_hot)
    if set(others) & set(indices.axes):
        raise NoProduct("each of its tables is scaled row by row")

    def look_up(x: jax.Array, rows: jax.Array) -> jax.Array:
        x = aligned(x, table.axes, (*indices.one_hot, *others))
        count = len(indices.one_hot)
        x = jnp.broadcast_to(x, (*(axis.size for axis in indices.one_hot), *x.shape[count:]))
        return jax.lax.collapse(x, 0, count)[rows]

    return table.joined(indices, look_up, (*indices.axes, *others))
