"""Norms and weighted sums of gradients that are held as factors.

For T rows, `|a^T d|^2 = sum((a a^T) * (d d^T))`, so two T x T Gram matrices give the norm. Here
the factors have shape (groups, examples, rows, width).
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from optix_ops._per_example._scales import divided, finite_ratio, scale_of
from optix_ops._per_example._terms import Form, Term, is_one_hot

_LONGEST_SUM = 1024
_CHUNK = 256


class _Scaled(NamedTuple):
    """A term whose rows were each divided down to about 1, and what they have to be scaled by."""

    term: Term
    row_scales: jax.Array


class Factored:
    """Terms that have the examples on their first axis."""

    def __init__(self, form: Form, terms: Sequence[Term]) -> None:
        self._form, self._terms = form, [_scale_rows(term) for term in terms]
        row_scales = jnp.concatenate([scaled.row_scales for scaled in self._terms], 2)
        self.scales = jax.lax.collapse(row_scales.swapaxes(0, 1), 1)

    def squares(self, scale: jax.Array) -> jax.Array:
        terms = self._relative_to(scale)
        if len(terms) == 1 and terms[0].row_scales.shape[2] == 1:
            return _squares_of_one_row(terms[0])
        return _squares(terms, self._form)

    def weighted_sums(self, scale: jax.Array, factor: jax.Array) -> list[jax.Array]:
        return [_weighted_sum(self._relative_to(scale), factor, self._form)]

    def _relative_to(self, scale: jax.Array) -> list[_Scaled]:
        return [
            _Scaled(term, divided(rows, scale[None, :, None]).astype(rows.dtype))
            for term, rows in self._terms
        ]


@jax.jit
def _scale_rows(term: Term) -> _Scaled:
    factors, scales = [], []
    for x in term:
        x = x.swapaxes(0, 1)
        if not is_one_hot(x):
            scale = scale_of(x, [3])
            scales.append(scale[..., 0])
            x = finite_ratio(x, scale)
        factors.append(x)
    return _Scaled(Term(*factors), functools.reduce(jnp.multiply, scales))


def _squares_of_one_row(scaled: _Scaled) -> jax.Array:
    sums = [jnp.square(x).sum(3) for x in scaled.term if not is_one_hot(x)]
    return functools.reduce(jnp.multiply, sums, scaled.row_scales**2).sum((0, 2))


@functools.partial(jax.jit, static_argnames="form")
def _squares(terms: Sequence[_Scaled], form: Form) -> jax.Array:
    """The squared norm, plus a bound on the rounding error, so that it is never too small.

    Rows that nearly cancel make the error as large as the result. Every partial sum of a Gram
    matrix is below the whole in the semidefinite order, and so in Frobenius norm. Each rounding
    therefore moves the result by at most the unit roundoff times the two Frobenius norms.
    """
    inner = left_squares = right_squares = jnp.zeros((), terms[0].row_scales.dtype)
    for one, other in itertools.combinations_with_replacement(terms, 2):
        weights = jnp.sqrt(one.row_scales)[..., None] * jnp.sqrt(other.row_scales)[..., None, :]
        left = _gram(one.term.left, other.term.left, weights)
        right = _gram(one.term.right, other.term.right, weights)
        count = 1 if one is other else 2  # A tied weight's cross term, and its transpose.
        inner += count * (left * right).sum((2, 3))
        left_squares += count * (left * left).sum((2, 3))
        right_squares += count * (right * right).sum((2, 3))
    roundings = 64.0 + 2 * sum(scaled.row_scales.shape[2] for scaled in terms)
    for side, width in enumerate(form.sizes[1:]):
        if not all(is_one_hot(scaled.term[side]) for scaled in terms):
            roundings += _roundings(width)
    frobenius = jnp.sqrt(left_squares * right_squares)
    return (inner + roundings * jnp.finfo(inner.dtype).epsneg * frobenius).sum(0)


def _gram(x: jax.Array, y: jax.Array, weights: jax.Array) -> jax.Array:
    """The inner product of each row of `x` with each row of `y`, times `weights`."""
    if is_one_hot(x) and is_one_hot(y):
        return jnp.where(x == y.mT, weights, 0)
    if is_one_hot(x):
        return _gram(y, x, weights.mT).mT
    if is_one_hot(y):
        pick = jax.vmap(jax.vmap(lambda rows, i: rows.at[:, i].get(mode="promise_in_bounds")))
        return pick(x, y[..., 0]) * weights
    if x.shape[3] <= _LONGEST_SUM:
        return _row_products(x, y) * weights

    # Short sums keep the margin small. Weighting each one stops XLA from joining them again.
    def add_chunk(i: Any, total: jax.Array) -> jax.Array:
        chunks = (jax.lax.dynamic_slice_in_dim(z, i * _CHUNK, _CHUNK, 3) for z in (x, y))
        return total + _row_products(*chunks) * weights

    count = (x.shape[3] - 1) // _CHUNK
    last = _row_products(x[..., count * _CHUNK :], y[..., count * _CHUNK :]) * weights
    return jax.lax.fori_loop(0, count, add_chunk, last)


def _row_products(x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.einsum("gbsw,gbtw->gbst", x, y, precision="highest")


def _roundings(width: int) -> float:
    """A Gram matrix's error over `width` columns, in unit roundoffs of its Frobenius norm."""
    length = width if width <= _LONGEST_SUM else _CHUNK
    chunks = math.ceil(width / length)
    # The norms of k semidefinite matrices add up to at most sqrt(k) times the norm of their sum.
    return math.sqrt(width) + length * math.sqrt(chunks) + chunks


@functools.partial(jax.jit, static_argnames="form")
def _weighted_sum(terms: Sequence[_Scaled], factor: jax.Array, form: Form) -> jax.Array:
    """One product over the rows of all examples, as in a step that does not clip."""
    joined = []
    for (left, right), row_scales in terms:
        weights = jnp.where(factor[None, :, None] > 0, row_scales * factor[None, :, None], 0)
        weights = weights.astype(row_scales.dtype)[..., None]
        if is_one_hot(left) or (right.shape[3] < left.shape[3] and not is_one_hot(right)):
            right = right * weights
        else:
            left = left * weights
        joined.append(Term(*(jax.lax.collapse(x, 1, 3) for x in (left, right))))
    return form.multiply(joined)
