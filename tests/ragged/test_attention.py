"""`attention` in each of its layouts, against a loop over segments in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox
from optix_ops.ragged._attention import _attention, _blocks
from tests.ragged import reference as ref

# The lengths of the queries and of the keys.
CASES = {
    "tiles": ([150, 0, 3, 70, 1, 9], [150, 0, 3, 70, 1, 9]),
    "tiles, cross": ([5, 0, 140, 7, 2], [130, 4, 0, 66, 1]),
    "one tile": ([20, 0, 3, 1], [2, 5, 0, 30]),
    "blocks": ([8] * 7 + [7], [8] * 7 + [0]),
}


def attend(q, k, v, causal, scale=None):
    """One segment."""
    if not len(k):
        return np.zeros((*q.shape[:2], v.shape[2]))
    k, v = (np.repeat(x, q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    scores = np.einsum("qhd,khd->hqk", q, k) * (scale or q.shape[2] ** -0.5)
    terms = np.exp(scores) * (np.tri(len(q), len(k)) if causal else 1)
    return np.einsum("hqk,khd->qhd", terms / terms.sum(2, keepdims=True), v)


def packed(seed, lengths, heads=2, width=4, **options):
    rows = ref.normal(seed, sum(lengths), heads, width)
    return ox.ragged.pack(ref.cut(rows, lengths), **options)


def inputs_for(case):
    queries, keys = CASES[case]
    return packed(0, queries, heads=4), packed(1, keys), packed(2, keys, width=3)


def padded_with_nan(xs):
    values = np.array(xs.values)
    values[xs.lengths[-1].sum() :] = np.nan
    return values


def check(xs, causal, scale=None):
    def function(values, lengths):
        result = ox.ragged.attention(
            *map(ox.ragged.Ragged, values, lengths), causal=causal, scale=scale
        )
        return result.values

    def reference(values):
        segments = [ref.cut(x, own.lengths[0]) for x, own in zip(values, xs, strict=True)]
        rows = np.concatenate([attend(*own, causal, scale) for own in zip(*segments, strict=True)])
        return np.pad(rows, [(0, len(values[0]) - len(rows)), (0, 0), (0, 0)])

    values = list(map(padded_with_nan, xs))
    result = ref.with_gradient(function)(values, [x.lengths for x in xs])
    ref.assert_matches(result, reference, values)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_values_and_gradients_are_those_of_each_segment_alone(case, causal, monkeypatch):
    if case == "blocks":
        monkeypatch.delattr(_attention, "attend_in_tiles")
    check(inputs_for(case), causal, scale=0.3 if causal else None)


def test_an_accelerators_tiles_give_the_same(monkeypatch):
    monkeypatch.setattr("optix_ops.ragged._attention._tiles.is_accelerator", lambda: True)
    check([packed(i, [300, 0, 17]) for i in range(3)], causal=True)


@pytest.mark.parametrize("level", [0, 1])
def test_nested_equals_flat(level):
    documents = [
        [ref.normal(10 * i + n, n, 2, 4) for n in d] for i, d in enumerate([[3, 0, 5], [], [4]])
    ]
    sentences = [rows for document in documents for rows in document]
    flat = sentences if level else [np.concatenate([sentences[1], *d]) for d in documents]
    xs = ox.ragged.pack(documents)
    got = jax.jit(lambda xs: ox.ragged.attention(xs, xs, xs, level=level))(xs)
    wanted = np.concatenate([attend(*[np.float64(rows)] * 3, False) for rows in flat])
    np.testing.assert_allclose(got.values[:12], wanted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("case", ["tiles, cross", "one tile", "blocks"])
def test_a_row_that_is_not_finite_stays_in_its_segment(case):
    q, k, v = inputs_for(case)
    attention = jax.jit(ox.ragged.attention)
    spoiled = [ox.ragged.Ragged(x.values.at[0].set(np.inf), x.lengths) for x in (q, k, v)]
    clean, got = (ox.ragged.unpack(attention(*xs)) for xs in ((q, k, v), spoiled))
    assert not np.isfinite(got[0]).any()
    chex.assert_trees_all_equal(got[1:], clean[1:])


def test_bfloat16_with_large_scores_picks_the_best_key():
    q = packed(0, [130, 5]).map(lambda x: (1000 * x).astype(jnp.bfloat16))
    k = packed(1, [130, 5]).map(lambda x: x.astype(jnp.bfloat16))
    got = ox.ragged.attention(q, k, k, scale=1e3)
    assert got.values.dtype == jnp.bfloat16
    for queries, keys, rows in zip(*map(ox.ragged.unpack, (q, k, got)), strict=True):
        best = np.einsum("qhd,khd->qhk", np.float64(queries), np.float64(keys)).argmax(2)
        np.testing.assert_array_equal(rows, keys[best, np.arange(2)[None]])


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_source_and_a_target_that_are_dealt_differently_are_matched(kind):
    queries, keys = [140, 3, 90, 0], [2, 150, 1, 40]

    def loss(w, q, k):
        result = ox.ragged.attention(q, k, k.map(lambda x: w * x), scale=w)
        pooled = ox.ragged.pool(result, "sum")
        return (pooled**2).sum(), pooled

    grad = jax.jit(jax.grad(loss, has_aux=True))
    wanted = grad(0.5, packed(0, queries), packed(1, keys))
    mesh = jax.make_mesh((2,), ("data",), axis_types=(kind,))
    dealt = packed(0, queries, shards=2), packed(1, keys, shards=2)
    assert dealt[0].lengths.order.tolist() != dealt[1].lengths.order.tolist()
    with jax.set_mesh(mesh):
        got = grad(0.5, *jax.device_put(dealt, NamedSharding(mesh, PartitionSpec("data"))))
    chex.assert_trees_all_close(jax.device_get(got), wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.slow
def test_workers_and_private_steps_get_the_gradient_of_long_segments():
    xs, w = packed(0, [300, 20, 140, 5]), np.eye(4, dtype=np.float32)

    def loss(w, xs):
        own = xs.map(lambda x: x @ w)
        return (ox.ragged.pool(ox.ragged.attention(own, own, own, causal=True), "mean") ** 2).mean()

    wanted = jax.grad(loss)(w, xs)
    mesh = jax.make_mesh((2,), ("workers",))
    by_worker = jax.jit(ox.local_grad(loss, mesh))(w, xs)
    np.testing.assert_allclose(np.mean(np.asarray(by_worker), 0), wanted, rtol=1e-4, atol=1e-6)
    total = jax.jit(ox.clipped_grad(loss, 1e6))(w, xs)
    tx = ox.privatize(1e6, noise_multiplier=0.0, batch_size=4)
    np.testing.assert_allclose(tx.update(total, tx.init(w))[0], wanted, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_gradient_has_a_derivative_of_its_own():
    xs = packed(0, [140, 20])

    def slope(w, attention):
        return jax.grad(lambda w: (attention(xs.map(lambda x: w * x)) ** 2).sum())(w)

    def padded(xs):
        x, (lengths,) = ox.ragged.to_padded(xs)
        sizes = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax.nn.dot_product_attention(x, x, x, **sizes)

    curvature = jax.jit(jax.grad(slope), static_argnums=1)
    got = curvature(0.5, lambda xs: ox.ragged.attention(xs, xs, xs).values)
    np.testing.assert_allclose(got, curvature(0.5, padded), rtol=1e-4)


def test_memory_grows_with_the_rows_and_not_with_their_square():
    def temporaries(rows):
        grad = jax.grad(
            lambda x, lengths: ox.ragged.attention(*[ox.ragged.Ragged(x, lengths)] * 3).values.sum()
        )
        shape = jax.ShapeDtypeStruct((rows, 2, 16), np.float32)
        return (
            ref.jit(grad)
            .lower(shape, (np.array([rows]),))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert temporaries(16384) < 4.5 * temporaries(4096) < 16384**2


def test_cudnn_gets_blocks_with_lengths_that_are_not_zero(monkeypatch):
    """XLA's form of the same function of JAX stands in for it."""
    calls, attention = [], jax.nn.dot_product_attention

    def imitation(*arrays, implementation, **options):
        calls.append((implementation, arrays[0].shape))
        return attention(*arrays, **options)

    monkeypatch.setattr(jax.nn, "dot_product_attention", imitation)
    monkeypatch.setattr(_attention, "can_fuse", lambda *_: True)
    check([packed(0, [16, 0, 9]), *[packed(i, [5, 7, 0]) for i in (1, 2)]], causal=True)
    assert calls == [("cudnn", (3, 16, 2, 4))]

    monkeypatch.setattr(_blocks, "has_fused_attention", lambda: True)
    kinds = [(64, jnp.bfloat16), (64, np.float32), (20, np.float16), (256, np.float16)]
    fits = [_blocks.can_fuse(*[np.zeros((1, 1, width), dtype)] * 3) for width, dtype in kinds]
    assert fits == [True, False, False, False]


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_it_lowers_for_accelerators(platform):
    q, k, v = inputs_for("tiles")
    grad = jax.grad(lambda w, q: ox.ragged.attention(q.map(lambda x: w * x), k, v).values.sum())
    assert "while" in jax.export.export(jax.jit(grad), platforms=[platform])(1.0, q).mlir_module()


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_segments_that_disagree_are_an_error(wrap):
    def attention(*xs, **options):
        return jax.block_until_ready(wrap(functools.partial(ox.ragged.attention, **options))(*xs))

    errors = ValueError, jax.errors.JaxRuntimeError
    xs = packed(0, [3, 2])
    with pytest.raises(errors, match="k and v must have the same lengths"):
        attention(xs, xs, packed(0, [2, 3]))
    with pytest.raises(errors, match="Got 2 and 3 documents"):
        attention(xs, *[packed(0, [2, 3, 1])] * 2)
    row = np.ones((1, 2, 4), np.float32)
    ours, theirs = ox.ragged.pack([[row, row], [row]]), ox.ragged.pack([[row], [row, row]])
    with pytest.raises(errors, match="q and k must have the same segments at level 1"):
        attention(ours, theirs, theirs)
    assert np.isfinite(attention(ours, theirs, theirs, level=0).values).all()


def test_wrong_shapes_are_an_error():
    xs = packed(0, [3, 2])
    with pytest.raises(TypeError, match=r"values of q must be .* got float32\[8, 4\]"):
        ox.ragged.attention(xs.map(lambda x: x[:, 0]), xs, xs)
    with pytest.raises(ValueError, match=r"q has \(2, 4\), k \(3, 4\)"):
        ox.ragged.attention(xs, *[packed(0, [3, 2], heads=3)] * 2)
    with pytest.raises(TypeError, match="must be a Ragged, got ndarray"):
        ox.ragged.attention(xs, np.ones((6, 2, 4)), xs)


def test_under_vmap_a_long_neighbour_changes_no_gradient_even_if_that_is_not_finite():
    def loss(x, lengths):
        xs = ox.ragged.Ragged(x, (lengths,))
        values = ox.ragged.attention(xs, xs, xs).values
        return np.inf * values[0].sum() + values[64:].sum()

    x = ref.normal(0, 192, 1, 2)
    grad = ref.jit(jax.vmap(jax.grad(loss), (None, 0)))
    short, long = (grad(x, np.array([[64, 64], other]))[0] for other in ([1, 1], [192, 0]))
    np.testing.assert_array_equal(short, long)
    assert np.isfinite(long[64:]).all()


@pytest.mark.slow
def test_a_private_step_takes_a_source_a_target_and_its_tags():
    lengths, table = [3, 12, 0], ref.normal(0, 5, 1, 4)
    data = [
        ox.ragged.pack([np.arange(n) % 5 for n in own]) for own in (lengths[::-1], lengths, lengths)
    ]

    def loss(table, batch):
        source, target, tags = batch
        q, k = (
            xs.map(lambda ids: table[ids])
            for xs in (target, ox.ragged.concatenate([source, target]))
        )
        errors = ox.ragged.map(
            lambda x, tag: (x.sum((1, 2)) - tag) ** 2, ox.ragged.attention(q, k, k), tags
        )
        return ox.ragged.pool(errors, "mean").mean()

    sizes = {"num_examples": 3, "batch_size": 3, "steps": 1}
    plan = ox.PrivacyPlan(noise_multiplier=0.0, delta=1e-5, clip_norm=1e5, **sizes)
    tx, table = plan.optimizer(optax.identity()), jnp.asarray(table)
    state = tx.init(table)
    grads = jax.jit(plan.clipped_grad(loss))(table, plan.load(tuple(data), state)[0])
    np.testing.assert_allclose(
        tx.update(grads, state)[0], jax.jit(jax.grad(loss))(table, data), rtol=1e-5, atol=1e-6
    )
