"""`map`, `concatenate`, `positions` and `windows`, and arguments that were dealt differently."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from optix_ops import ragged
from tests.ragged import reference as ref

ERRORS = ValueError, jax.errors.JaxRuntimeError
FIRST = [[[1, 2, 3], [], [4]], [], [[5, 6]], [[7], [8]]]
SECOND = [[[11], [12, 13], []], [], [[14, 15, 16, 17, 18, 19]], [[], [20]]]
eager_and_jit = pytest.mark.parametrize("wrap", [lambda f: f, ref.jit], ids=["eager", "jit"])


def lists(xs):
    return jax.tree.map(np.ndarray.tolist, ragged.unpack(xs))


@eager_and_jit
@pytest.mark.parametrize("shards", [(None, None), (2, 2), (2, None), (None, 4)], ids=str)
def test_concatenate_joins_the_segments_of_either_level(wrap, shards):
    def both(*xs):
        return ragged.concatenate([*xs, xs[0]]), ragged.concatenate(xs, level=0)

    inner, outer = wrap(both)(
        ragged.pack(FIRST, shards=shards[0]), ragged.pack(SECOND, shards=shards[1])
    )
    documents = list(zip(FIRST, SECOND, strict=True))
    assert lists(inner) == [[a + b + a for a, b in zip(*pair, strict=True)] for pair in documents]
    assert lists(outer) == [a + b for a, b in documents]


def test_concatenate_keeps_fields_limits_and_gradients():
    xs = ragged.pack([{"x": np.ones(n, np.float32)} for n in (8, 8)])
    joined = ragged.concatenate([xs, xs])
    assert jax.jit(ragged.to_padded)(joined)[0]["x"].shape == (2, 16)

    def last(values):
        joined = ragged.concatenate([xs, ragged.Ragged(values, xs.lengths)])
        return ragged.pool(joined, "last")["x"].sum()

    assert np.flatnonzero(jax.grad(last)(xs.values)["x"]).tolist() == [7, 15]


@eager_and_jit
@pytest.mark.parametrize("options", [{}, {"capacity": 40}, {"shards": 2}], ids=str)
def test_map_pairs_rows_whatever_their_padding_or_shards(wrap, options):
    xs, ys = ragged.pack(FIRST), ragged.pack(jax.tree.map(lambda x: 10 * x, FIRST), **options)
    for pair in ((xs, ys), (ys, xs)):
        got = wrap(lambda *xs: ragged.map(jnp.add, *xs))(*pair)
        assert lists(got) == jax.tree.map(lambda x: 11 * x, FIRST)


@eager_and_jit
def test_lengths_that_disagree_are_an_error(wrap):
    def run(f, *nested):
        return jax.block_until_ready(wrap(f)(*map(ragged.pack, nested)))

    with pytest.raises(ERRORS, match="map: all arguments must have the same lengths"):
        run(lambda *xs: ragged.map(jnp.add, *xs), FIRST, SECOND)
    with pytest.raises(ERRORS, match="concatenate: all sequences must have the same segments"):
        run(lambda *xs: ragged.concatenate(xs), FIRST, FIRST[::-1])
    with pytest.raises(ERRORS, match="Got 4 and 3 documents"):
        run(lambda *xs: ragged.concatenate(xs, level=0), FIRST, FIRST[:3])
    with pytest.raises(ERRORS, match="same number of levels"):
        run(lambda *xs: ragged.concatenate(xs), FIRST, [[1], [2], [3], [4]])


@pytest.mark.parametrize("shards", [None, 2])
def test_positions_and_windows_stay_in_their_segment(shards):
    @ref.jit
    def both(xs):
        return [
            (ragged.positions(xs, level=k), ragged.windows(xs, (-1, 2), level=k)) for k in (1, 0)
        ]

    (places, near), (outer_places, outer_near) = both(ragged.pack(FIRST, shards=shards))
    assert lists(places) == [[[0, 1, 2], [], [0]], [], [[0, 1]], [[0], [0]]]
    assert lists(outer_places) == [[[0, 1, 2], [], [3]], [], [[0, 1]], [[0], [1]]]
    assert lists(near)[0] == [[[0, 3], [1, 0], [2, 0]], [], [[0, 0]]]
    assert lists(outer_near)[0] == [[[0, 3], [1, 4], [2, 0]], [], [[3, 0]]]
    assert lists(outer_near)[3] == [[[0, 0]], [[7, 0]]]


def test_a_dense_layer_on_windows_is_each_segments_convolution():
    lengths, kernel = [5, 0, 1, 3], ref.normal(0, 3)
    values = np.append(ref.normal(1, 9), np.float32([np.nan] * 3))

    def convolved(values, lengths):
        near = ragged.windows(ragged.Ragged(values, lengths), range(-1, 2))
        return near.map(lambda x: x @ kernel).values

    def reference(values):
        padded = [np.pad(rows, 1) for rows in ref.cut(values, lengths)]
        return np.array(
            [*(x[i : i + 3] @ kernel for x in padded for i in range(len(x) - 2)), 0, 0, 0]
        )

    ref.assert_matches(
        ref.with_gradient(convolved)(values, (np.array(lengths),)), reference, values
    )
    with pytest.raises(TypeError, match="offsets must be a sequence of integers"):
        ragged.windows(ragged.pack([[1]]), 3)


@eager_and_jit
def test_a_source_reaches_its_own_target_though_they_are_dealt_differently(wrap):
    source = ragged.pack([[[d] * n] for d, n in enumerate([9, 8, 2, 1])], shards=2)
    target = ragged.pack([[[0] * n] for n in [9, 1, 8, 2]], shards=2)
    assert source.lengths.order.tolist() != target.lengths.order.tolist()

    def decode(source, target):
        pooled = ragged.pool(source, "max")
        finals, _ = ragged.scan(lambda h, x: (h, h), pooled, target, init_per_segment=True)
        return finals, ragged.pool(ragged.expand(pooled, target), "last")

    assert list(map(lists, wrap(decode)(source, target))) == [[[0], [1], [2], [3]]] * 2


@eager_and_jit
@pytest.mark.parametrize(
    "change",
    [
        lambda xs: jax.tree.map(lambda x: x.astype(jnp.bfloat16), xs),
        lambda xs: jax.tree.map(jnp.add, xs, xs),
        lambda xs: jax.tree.map(jnp.subtract, xs, xs),
        lambda xs: jax.tree.map(lambda x: jnp.minimum(x, 300), xs),
    ],
    ids=["cast", "add", "subtract", "clip"],
)
def test_arithmetic_that_is_mapped_over_the_lengths_is_an_error(wrap, change):
    xs = ragged.pack([np.ones(301, np.float32)], capacity=1024)
    with pytest.raises((TypeError, *ERRORS), match=r"pool: the lengths .* as jax\.tree\.map does"):
        jax.block_until_ready(wrap(lambda xs: ragged.pool(change(xs), "sum"))(xs))


def test_a_map_that_spares_the_lengths_and_a_loop_that_carries_them_work():
    xs = ragged.pack([np.ones(301, np.float32), np.ones(2, np.float32)])
    cast = jax.tree.map(lambda x: x.astype(jnp.float16) if x.dtype == np.float32 else x, xs)
    assert ragged.pool(jax.device_get(cast), "sum").tolist() == [301, 2]

    def loss(w, xs):
        deep, _ = jax.lax.scan(lambda xs, _: (xs.map(lambda x: w * x), None), xs, length=2)
        return ragged.pool(deep, "sum").mean()

    grads = jax.jit(ox.local_grad(loss, jax.make_mesh((2,), ("workers",))))(np.float32(1), xs)
    chex.assert_trees_all_close(np.asarray(grads), np.float32([602, 4]))
