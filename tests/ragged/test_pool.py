import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given

import optix_ops as ox
from tests.ragged import reference as ref

FORMULAS = {
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / np.sqrt(len(x)),
    "max": lambda x: x.max(0),
}


@functools.cache
def compiled_pools(level):
    def run(values, lengths):
        xs = ox.ragged.Ragged(values, lengths)
        pooled = {how: ox.ragged.pool(xs, how, level=level) for how in FORMULAS}
        expanded = ox.ragged.expand(pooled["mean"], xs, level=level)
        return {how: ref.values_of(rows) for how, rows in pooled.items()}, expanded.values

    return ref.with_gradient(run)


@pytest.mark.sweep
@pytest.mark.parametrize("level", [0, -1])
@given(docs=ref.documents())
@example(docs=[[], [0], []])
def test_values_and_gradients_match_the_formulas(level, docs):
    values, lengths = ref.padded_with_nan(docs, 0)
    sizes = lengths[1] if level else [sum(document) for document in docs]

    def reference(values):
        segments = [x if len(x) else np.zeros((1, ref.WIDTH)) for x in ref.cut(values, sizes)]
        pooled = {how: np.stack([f(x) for x in segments]) for how, f in FORMULAS.items()}
        return pooled, ref.filled(np.repeat(pooled["mean"], sizes, axis=0), ref.ROWS)

    ref.assert_matches(compiled_pools(level)(values, lengths), reference, values)


@pytest.mark.parametrize(
    ("rows", "how", "wanted"),
    [
        (np.ones(1024, jnp.bfloat16), "sum", np.array(1024, jnp.bfloat16)),
        (np.full(4, 60000, np.float16), "mean", np.float16(60000)),
        (np.int8([100, 100]), "sum", np.int32(200)),
        (np.array([True, True]), "sum", np.int32(2)),
        (np.int32([1, 2]), "mean", np.float32(1.5)),
        (np.int32([-5, -3]), "max", np.int32(-3)),
        (np.float32([-np.inf]), "max", np.float32(-np.inf)),
    ],
)
def test_narrow_types_neither_stall_nor_overflow(rows, how, wanted):
    got = ox.ragged.pool(ox.ragged.pack([rows, rows[:0]]), how)
    chex.assert_trees_all_equal(got, np.append(wanted, np.zeros_like(wanted)))
    assert got.dtype == wanted.dtype


PIECES = ox.ragged.pack([[[1, 2], [3]], [[4]]])


@pytest.mark.parametrize("rows", [np.array([7, 8, 9]), ox.ragged.pack([[7, 8], [9]])])
def test_rows_to_expand_need_not_know_the_padding(rows):
    assert ref.jit(ox.ragged.expand)(rows, PIECES).values[:5].tolist() == [7, 7, 8, 9, 0]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (np.ones(2), "one row for each of the 3 segments of level 1, got 2"),
        (ox.ragged.pack([[7.0], [8.0, 9.0]]), "the lengths of the levels above"),
    ],
)
def test_rows_of_other_segments_raise(rows, message):
    with pytest.raises(ValueError, match=f"expand: rows must have {message}"):
        ox.ragged.expand(rows, PIECES)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="expand: rows must have"):
        jax.block_until_ready(ref.jit(ox.ragged.expand)(rows, PIECES))


def test_mistakes_raise():
    with pytest.raises(ValueError, match=r"pool: how must be one of .* got 'average'"):
        ox.ragged.pool(PIECES, "average")
    with pytest.raises(TypeError, match="pool: xs must be a Ragged, got ndarray"):
        ox.ragged.pool(np.ones(3), "sum")
    with pytest.raises(ValueError, match="Use the same level"):
        ox.ragged.expand(PIECES, PIECES, level=0)


def test_sums_over_millions_of_rows_stay_accurate():
    lengths = np.array([3, 2_000_000, 0, 129])
    values = np.append(np.full(lengths.sum(), 0.1, np.float32), np.float32(np.nan))
    xs = ox.ragged.Ragged(values, (lengths,), max_lengths=(2**21,))

    @jax.jit
    def sums(xs):
        def total(rows):
            return (ox.ragged.expand(rows, xs).values * 0.1).sum()

        return ox.ragged.pool(xs, "mean"), jax.grad(total)(jnp.ones(4)), ox.ragged.softmax(xs)

    means, gradient, weights = sums(xs)
    np.testing.assert_allclose(means, [0.1, 0.1, 0, 0.1], rtol=3e-6)
    np.testing.assert_allclose(gradient, 0.1 * lengths, rtol=3e-6)
    np.testing.assert_allclose(weights.values[:-1], 1 / np.repeat(lengths, lengths), rtol=3e-6)
