"""The squared norm of a sum of terms, with a margin for all that rounding can hide.

The square of a sum is each term's square and twice each pair's inner product. For T rows,
`|a^T d|^2 = sum((a a^T) * (d d^T))`, so two T x T Gram matrices give the dense term's. When rows or
terms nearly cancel, the error is as large as the result. So each piece comes with a bound on its
error: a count of roundings, times the size that one rounding is relative to. `docs/clipping.md`
derives them under "Rounding".

Arrays here are (examples, groups, ...), and each piece is one number for an example and group.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example import _arithmetic
from optix_ops._per_example._arithmetic import (
    CHUNK,
    LONGEST_SUM,
    Format,
    kept_apart,
    long_sum,
    long_sum_roundings,
    sum_of_squares,
    sum_over,
)
from optix_ops._per_example._norms._dense import Dense
from optix_ops._per_example._norms._form import Form, Role
from optix_ops._per_example._norms._holders import LookedUp, Squares

# Single multiplications and additions, of which no piece has nearly as many.
_SPARE_ROUNDINGS = 32
# A tensor core truncates, which counts as two roundings, and does so 6 times for 4 products.
_TRUNCATING = 3.0

# A matrix, and its coefficients.
_Shared = tuple[jax.Array, jax.Array]


class _Piece(NamedTuple):
    """A part of the squared norm, and a bound on its error in unit roundoffs."""

    value: jax.Array
    error: jax.Array


class _Rows(NamedTuple):
    """The squared lengths of a dense term's rows."""

    left: jax.Array
    right: jax.Array


def squares(
    dense: Dense | None,
    looked_up: LookedUp | None,
    shared: Sequence[_Shared],
    form: Form,
    format: Format,
) -> Squares:
    """For settled terms."""
    pieces = [_explicit_square(looked_up, shared, form)] if looked_up or shared else []
    # The squares of the factors, by which an underflow in another factor can be multiplied.
    factor_squares = []
    for matrix, k in shared:
        ones = jnp.ones_like(k, shape=(1, *k.shape[1:]))
        factor_squares.append(sum_of_squares(k, 2) + _shared_by_shared(matrix, ones, matrix, ones))
    if looked_up:
        factor_squares.append(sum_of_squares(looked_up.entries, 2))
    if dense:
        piece, lengths = _dense_square(dense, format, is_alone=not pieces)
        pieces.append(piece)
        factor_squares.append((lengths.left + lengths.right).sum(2))
        if looked_up:
            pieces.append(_dense_by_looked_up(dense, lengths, looked_up, format))
        pieces += [_dense_by_shared(dense, lengths, *pair, form, format) for pair in shared]

    value, error = (_added(column) for column in zip(*pieces, strict=True))
    limits = jnp.finfo(value.dtype)
    worst = jax.lax.platform_dependent(cpu=lambda: 1.0, default=lambda: _TRUNCATING)
    for_rounding = error * (worst * float(limits.epsneg))
    # A product that underflows loses at most `tiny`.
    rows = (dense.left.shape[2] if dense else 0) + (looked_up.ids.shape[2] if looked_up else 0)
    products = (rows + len(shared)) ** 2 * (sum(form.standard_shape[1:]) + 1)
    for_underflow = (1 + _added(factor_squares)) * (products * float(limits.tiny))
    margin = jax.lax.stop_gradient(for_rounding + for_underflow)
    return Squares((value + margin).sum(1), margin.sum(1))


def _explicit_square(looked_up: LookedUp | None, shared: Sequence[_Shared], form: Form) -> _Piece:
    """The squared norm of all terms but the dense one."""
    own = [_shared_by_shared(*pair, *pair) for pair in shared]
    inner = [2 * _shared_by_shared(*a, *b) for a, b in itertools.combinations(shared, 2)]
    roundings = sum(map(long_sum_roundings, form.standard_shape[1:])) if shared else 0
    if looked_up:
        own.append(sum_of_squares(looked_up.entries, 2))
        inner += [2 * _looked_up_by_shared(looked_up, *pair) for pair in shared]
        roundings += sum(looked_up.entries.shape[2:])
    # By Cauchy and Schwarz, the terms' norms bound every partial sum of their products.
    norms = _added([jnp.sqrt(square) for square in own])
    return _Piece(_added(own + inner), (roundings + len(inner) + _SPARE_ROUNDINGS) * norms**2)


def _dense_square(dense: Dense, format: Format, *, is_alone: bool) -> tuple[_Piece, _Rows]:
    """`|left^T right|^2`, and the squared lengths of the rows, which the cross terms need.

    With the Gram matrices `A = left left^T` and `D = right right^T`, that is `sum(A * D)`. The rows
    `left = (1), (2)` and `right = (3), (-1)` have the gradient 1, and give 9 - 6 - 6 + 4. A single
    row needs only its two lengths, and cannot cancel unless other terms are beside it.

    The error: every partial sum of a Gram matrix is below the whole in the semidefinite order, and
    so in Frobenius norm. Each rounding therefore moves the result by at most the unit roundoff
    times the product of the two Frobenius norms.
    """
    rows = dense.left.shape[2]
    widths = sum(_gram_roundings(x.shape[3]) for x in dense[:2])
    # 2 * rows for the two sums below, and 2 * sqrt(rows) for weighting a factor afterwards.
    roundings = widths + 2 * rows + 2 * math.sqrt(rows) + _SPARE_ROUNDINGS
    if rows == 1:
        lengths = _Rows(*(sum_of_squares(x, 3) for x in dense[:2]))
        value = (lengths.left * lengths.right)[..., 0]
        return _Piece(value, jnp.zeros_like(value) if is_alone else roundings * value), lengths

    left, right = (_gram(x, format) for x in dense[:2])
    if dense.experts is not None:
        is_same = dense.experts[..., None] == dense.experts[..., None, :]
        left, right = jnp.where(is_same, left, 0), jnp.where(is_same, right, 0)
    lengths = _Rows(*(jnp.diagonal(x, axis1=2, axis2=3) for x in (left, right)))
    # Moving a number from a row of one factor to that of the other changes neither the gradient
    # nor the relative errors. The bound is tightest when the two rows are equally long.
    tiny = jnp.finfo(left.dtype).tiny
    roots = [jnp.sqrt(jnp.sqrt(x + tiny)) for x in jax.lax.stop_gradient(lengths)]
    frobenius = _frobenius(left, roots[1] / roots[0]) * _frobenius(right, roots[0] / roots[1])
    by_row = kept_apart(sum_over(left * right, 3))
    return _Piece(by_row.sum(2), roundings * frobenius), lengths


def _frobenius(gram: jax.Array, scales: jax.Array) -> jax.Array:
    """The Frobenius norm that `gram` would have if its rows were multiplied by `scales`."""
    scaled = gram * scales[..., None] * scales[..., None, :]
    return jnp.sqrt(sum_over(scaled * scaled, 2, 3))


def _gram(x: jax.Array, format: Format) -> jax.Array:
    def of(columns: jax.Array) -> jax.Array:
        return _arithmetic.einsum("bgsw,bgtw->bgst", columns, columns, format)

    if x.shape[3] <= LONGEST_SUM:
        return of(x)

    def add_chunk(i: jax.Array, total: jax.Array) -> jax.Array:
        return total + of(jax.lax.dynamic_slice_in_dim(x, i * CHUNK, CHUNK, 3))

    count = (x.shape[3] - 1) // CHUNK
    return jax.lax.fori_loop(0, count, add_chunk, of(x[..., count * CHUNK :]))


def _gram_roundings(width: int) -> float:
    """A Gram matrix's error over `width` columns, in unit roundoffs of its Frobenius norm."""
    length = width if width <= LONGEST_SUM else CHUNK
    chunks = math.ceil(width / length)
    # The norms of k semidefinite matrices add up to at most sqrt(k) times the norm of their sum.
    return math.sqrt(width) + length * math.sqrt(chunks) + chunks


def _dense_by_looked_up(
    dense: Dense, lengths: _Rows, looked_up: LookedUp, format: Format
) -> _Piece:
    """Twice `sum_st left[s, ids[t]] * (right[s] . rows[t])`, as a tied embedding has it."""
    pick = jax.vmap(jax.vmap(lambda left, ids: left.at[:, ids].get(mode="promise_in_bounds")))
    left = widen(pick(dense.left, looked_up.ids))
    right = _arithmetic.einsum("bgsw,bgtw->bgst", dense.right, looked_up.entries, format)
    row_lengths = jnp.sqrt(sum_over(jnp.square(widen(looked_up.entries)), 3))
    sizes = sum_over(jnp.abs(left) * row_lengths[:, :, None], 3) * jnp.sqrt(lengths.right)
    by_row = kept_apart(sum_over(left * right, 3))
    roundings = dense.right.shape[3] + sum(left.shape[2:]) + _SPARE_ROUNDINGS
    return _Piece(2 * by_row.sum(2), 2 * roundings * sizes.sum(2))


def _dense_by_shared(
    dense: Dense, lengths: _Rows, matrix: jax.Array, k: jax.Array, form: Form, format: Format
) -> _Piece:
    """Twice `sum(left^T right * matrix * k)`."""
    is_by_column = k.shape[2] == 1 and matrix.shape[1] == form.standard_shape[1]
    sums = dense.against(matrix, Role.LEFT if is_by_column else Role.RIGHT, form, format)
    # What the dense term's norm would be if none of its rows cancelled.
    spread = (jnp.sqrt(lengths.left) * jnp.sqrt(lengths.right)).sum(2)
    size = spread * jnp.sqrt(_shared_by_shared(matrix, k, matrix, k))
    roundings = dense.left.shape[2] + sum(form.standard_shape[1:]) + _SPARE_ROUNDINGS
    return _Piece(2 * sum_over(sums * k, 2, 3), 2 * roundings * size)


def _looked_up_by_shared(looked_up: LookedUp, matrix: jax.Array, k: jax.Array) -> jax.Array:
    def at_ids(x: jax.Array) -> jax.Array:
        if x.shape[2] == 1:
            return widen(x)
        return widen(jnp.take_along_axis(x, looked_up.ids[..., None], 2, mode="promise_in_bounds"))

    return sum_over(widen(looked_up.entries) * at_ids(matrix[None]) * at_ids(k), 2, 3)


def _shared_by_shared(
    matrix: jax.Array, k: jax.Array, other_matrix: jax.Array, other_k: jax.Array
) -> jax.Array:
    entries, coefficients = widen(matrix) * widen(other_matrix), k * other_k
    if k.shape[2] == 1:  # One coefficient for each column.
        by_coefficient = long_sum(entries, 1)[None] * coefficients[:, :, 0]
    else:
        by_coefficient = long_sum(entries, 2)[None] * coefficients[..., 0]
    return long_sum(by_coefficient, 2)


def _added(arrays: Sequence[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, arrays)
