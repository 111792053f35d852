import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.ragged import reference as ref

ROWS = np.arange(1.0, 7.0, dtype=np.float32)
WRONG = [
    (([2, 1], [3, 2, 2]), r"lengths\[1\] adds up to 7, but there are only 6 rows"),
    (([2, 1], [3, -1, 2]), r"lengths\[1\]\[1\] is -1"),
    (([4, -1], [3, 1, 2]), r"lengths\[0\]\[1\] is -1"),
    (([2, 2], [3, 1, 2]), r"lengths\[0\] adds up to 4, but there are only 3 entries"),
    (([1, 1], [3, 1, 2]), r"lengths\[1\] goes on after that many entries with \[2\]"),
    (([2, 1], [2**31 - 1, 2**31 - 1, 4]), "adds up to 4294967298"),
    (([2, 1], [5, 0, 1]), "segment 0 of level 1 has length 5, above the limit of 4"),
]


@pytest.mark.parametrize(("lengths", "message"), WRONG)
def test_wrong_concrete_lengths_raise_even_under_jit(lengths, message):
    def build(values):
        return ox.ragged.Ragged(values, lengths, max_lengths=(4, 4) if "limit" in message else None)

    with pytest.raises(ValueError, match=f"^Ragged: .*{message}"):
        jax.jit(build)(ROWS)


@ref.jit
def everything(scale, lengths):
    xs = ox.ragged.Ragged(ROWS, lengths, max_lengths=(4, 4))

    def cell(h, x):
        return h + scale * x, scale * x

    finals, ys = ox.ragged.scan(cell, 0.0, xs)
    state, zs, inner_ys = ox.ragged.scan_nested(cell, cell, 0.0, xs)
    scaled = ox.ragged.Ragged(scale * ROWS, xs.lengths)
    others = (
        ox.ragged.pool(scaled, "last", level=0),
        ox.ragged.expand(scale * jnp.ones(3), xs),
        ox.ragged.to_padded(scaled)[0],
    )
    return [ref.values_of(result) for result in (finals, ys, state, zs, inner_ys, *others)]


@pytest.mark.parametrize("lengths", [lengths for lengths, _ in WRONG])
def test_wrong_traced_lengths_make_every_result_nan(lengths):
    assert all(np.isnan(result).all() for result in everything(2.0, tuple(map(np.int32, lengths))))


def test_right_traced_lengths_do_not():
    chex.assert_tree_all_finite(everything(2.0, (np.int32([2, 1]), np.int32([3, 1, 2]))))


def test_wrong_traced_lengths_spoil_integers_and_the_lengths_that_remain():
    pool = ref.jit(lambda *lengths: ox.ragged.pool(ox.ragged.Ragged(np.arange(6), lengths), "sum"))
    pooled = pool(np.array([2]), np.array([5, 5]))
    assert pooled.values.tolist() == [-(2**31)] * 2
    with pytest.raises(ValueError, match="unpack: lengths"):
        ox.ragged.unpack(pooled)


def test_small_integer_types_do_not_overflow():
    pool = ref.jit(lambda lengths: ox.ragged.pool(ox.ragged.Ragged(np.ones(400), lengths), "sum"))
    assert pool(np.uint8([200, 200])).tolist() == [200, 200]


def test_rows_cut_short_by_a_tree_map_are_caught_on_use():
    xs = jax.tree.map(lambda leaf: leaf[:2], ox.ragged.pack([[1, 2], [3]]))
    with pytest.raises(ValueError, match=r"pool: lengths\[0\] adds up to 3"):
        ox.ragged.pool(xs, "sum")


@pytest.mark.parametrize(
    ("values", "lengths", "options", "error", "message"),
    [
        (ROWS, ([1.0, 2.0],), {}, TypeError, "must hold integers, got float64"),
        (ROWS, ([True],), {}, TypeError, "must hold integers, got bool"),
        (ROWS, [3, 3], {}, ValueError, r"Write one level as \(lengths,\)"),
        (ROWS, (), {}, ValueError, "at least one level"),
        ({"a": ROWS, "b": ROWS[1:]}, ([1],), {}, ValueError, "6 in 'a', 5 in 'b'"),
        ([1.0, 2.0], ([2],), {}, TypeError, "leaf '0' is 1.0, which has no rows"),
        (ROWS, ([1],), {"max_lengths": 3}, ValueError, "max_lengths must be a tuple"),
        (ROWS, ([1],), {"max_lengths": (2.5,)}, TypeError, r"max_lengths\[0\] must be an integer"),
    ],
)
def test_malformed_arguments_raise(values, lengths, options, error, message):
    with pytest.raises(error, match=f"^Ragged: .*{message}"):
        ox.ragged.Ragged(values, lengths, **options)


def test_it_survives_pickling_with_its_limits():
    xs = ox.ragged.pack([[[1, 2], [3]], [[4]]])
    copy = pickle.loads(pickle.dumps(xs))
    assert jax.tree.structure(copy) == jax.tree.structure(xs)
    chex.assert_trees_all_equal(copy, xs)
