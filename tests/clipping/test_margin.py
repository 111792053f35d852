"""The margin for rounding is the one that docs/clipping.md derives, and it covers the error."""

import math

import jax
import numpy as np
import pytest

from optix_ops._per_example import _arithmetic
from optix_ops._per_example._norms import _squares
from optix_ops._per_example._norms._dense import Dense
from optix_ops._per_example._norms._form import Form, Role
from optix_ops._per_example._norms._holders import LookedUp
from tests.privacy.reference import normal, wide

UNIT, SPARE, TINY = 2.0**-24, 32, 2.0**-126
length = np.linalg.norm


def squares(shape, dense=None, looked_up=None, shared=()):
    """The upper bound and the margin of one example, from arrays with no leading axes."""
    form = Form(shape, tuple(zip((Role.LEFT, Role.RIGHT), shape, strict=True)))

    def of(dense, looked_up, shared):
        dense = dense and Dense(*(x[None, None] for x in dense))
        looked_up = looked_up and LookedUp(*(x[None, None] for x in looked_up), form)
        shared = [(matrix[None], k[None, None]) for matrix, k in shared]
        return _squares.squares(dense, looked_up, shared, form, _arithmetic.FULL)

    return [float(x[0]) for x in jax.jit(of)(dense, looked_up, shared)]


def gram_roundings(width):
    chunks = math.ceil(width / 1024)
    return math.sqrt(width) + (width + 1 if width <= 2048 else 1024 * math.sqrt(chunks) + chunks)


def dense_error(a, d):
    balance = np.sqrt(length(wide(d), axis=1) / length(wide(a), axis=1))[:, None]
    a, d, rows = a * balance, d / balance, len(a)
    roundings = sum(gram_roundings(x.shape[1]) for x in (a, d)) + 2 * rows + 2 * math.sqrt(rows)
    return (roundings + SPARE) * length(a @ a.T) * length(d @ d.T)


@pytest.mark.parametrize("widths", [(40, 24), (2048, 8), (8, 3071), (8, 5000)])
def test_a_dense_term(widths):
    a, d = normal(7, widths[0]) * np.float32(10 ** normal(7, 1)), normal(7, widths[1])
    upper, margin = squares(widths, (a, d))
    assert margin == pytest.approx(UNIT * dense_error(a, d), rel=1e-5)
    assert upper - margin == pytest.approx(length(wide(a).T @ wide(d)) ** 2, rel=1e-6)


def test_a_tensor_core_counts_three_times(platform):
    a, d = normal(7, 40), normal(7, 24)
    times = 1 if platform == "cpu" else 3
    assert squares((40, 24), (a, d))[1] == pytest.approx(times * UNIT * dense_error(a, d), rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("k_shape", [(1, 24), (40, 1)])
@pytest.mark.parametrize("rows", [1, 7])
def test_all_three_kinds_of_term(k_shape, rows):
    a, d, looked_up = normal(rows, 40), normal(rows, 24), normal(3, 24)
    ids, table = np.int32([5, 0, 39]), np.zeros((40, 24))
    table[ids] = looked_up
    shared = [(normal(40, 24, seed=i), normal(*k_shape, seed=i)) for i in (1, 2)]
    explicit = [wide(matrix) * k for matrix, k in shared] + [table]
    upper, margin = squares((40, 24), (a, d), (ids, looked_up), shared)

    spread = length(wide(a), axis=1) @ length(wide(d), axis=1)
    tied = length(wide(d), axis=1) @ np.abs(a[:, ids]) @ length(wide(looked_up), axis=1)
    pairs, sides = 3, 40 + 24
    errors = [
        dense_error(a, d),
        *(2 * (rows + sides + SPARE) * spread * length(term) for term in explicit[:2]),
        2 * (24 + rows + len(ids) + SPARE) * tied,
        (sides + len(ids) + 24 + pairs + SPARE) * sum(map(length, explicit)) ** 2,
    ]
    assert margin == pytest.approx(UNIT * sum(errors), rel=1e-5)
    true = length(wide(a).T @ wide(d) + sum(explicit)) ** 2
    assert upper - margin == pytest.approx(true, rel=1e-6)


def test_squares_that_underflow_beside_large_ones_are_covered():
    a, d = np.full((1, 40), 1e-20, np.float32), np.full((1, 24), 1e18, np.float32)
    upper, margin = squares((40, 24), (a, d))
    assert margin == pytest.approx((40 + 24 + 1) * TINY * length(wide(d)) ** 2, rel=1e-5)
    assert upper >= length(wide(a).T @ wide(d)) ** 2


def test_the_margin_for_underflow_grows_with_the_factors_of_every_term():
    a, d = np.full((1, 40), 1e-20, np.float32), np.zeros((1, 24), np.float32)
    entries = np.full((1, 24), 1e10, np.float32)
    with pytest.MonkeyPatch.context() as patch:  # Leaves only the margin for underflow.
        patch.setattr(jax.lax, "platform_dependent", lambda **_: 0.0)
        _, margin = squares((40, 24), (a, d), (np.int32([3]), entries))
    assert margin == pytest.approx(2**2 * 65 * TINY * length(wide(entries)) ** 2, rel=1e-5, abs=0)


def test_the_margin_covers_rows_of_equal_entries_whose_roundings_all_agree():
    for first in np.float32([1.1, 1.37, 1.9]):
        a = np.outer(np.float32([first, 1.7, -first - 1.7]), np.ones(2048, np.float32))
        d = np.full((3, 8), 1.3, np.float32)
        upper, margin = squares((2048, 8), (a, d))
        assert upper - 2 * margin <= length(wide(a).T @ wide(d)) ** 2 <= upper
