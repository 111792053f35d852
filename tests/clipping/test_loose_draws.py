"""A key that is no argument gives each example its own dropout, and leaves fixed features alone."""

import functools
import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.privacy.checked import make_plan, rows
from tests.privacy.reference import assert_close, check_against_loop, normal
from tests.test_calls import spelling  # noqa: F401

KEY = jax.random.key(0)
ROWS, WIDTH = 8, 64  # Two fair masks of this width are the same once in 2^64.
W, X = np.ones(WIDTH, np.float32), np.ones((ROWS, WIDTH), np.float32)
primitives_only = pytest.mark.parametrize("spelling", [False], ids=["primitives"], indirect=True)


def load(data, people=None, **settings):
    """Two steps, each with all the examples."""
    plan = make_plan(**{"num_examples": ROWS, "batch_size": ROWS, "steps": 2} | settings)
    state = plan.optimizer(optax.sgd(0.1), key=3).init(W)
    return list(plan.load(data, state, people=people))


@functools.cache
def batches():
    return load(X)


def dropout(x, key=KEY):
    return x * jax.random.bernoulli(key, 0.5, x.shape)


def masks_and_sum(layer):
    """With inputs of ones, an example's gradient is its mask."""

    def loss(w, x):
        y = layer(x * w[None])
        return y.sum(), y[0]

    def run(batch):
        grads, masks = ox.clipped_grad(loss, 1e3, has_aux=True)(W, batch)
        return ox.reveal((masks, grads.value))

    return jax.jit(run)


def distinct(masks):
    return len(np.unique(np.reshape(masks, (-1, WIDTH)), axis=0))


def from_the_step(x):
    return dropout(x, jax.random.fold_in(jax.random.PRNGKey(0), jnp.int32(7) + 1))


def in_a_scan(x):
    def layer(x, i):
        return jnp.where(i == 1, dropout(x, jax.random.fold_in(KEY, i)), x), None

    return lax.scan(jax.checkpoint(layer), x, jnp.arange(2))[0]


def in_a_while_loop(x):
    def redraw(state):
        return state[0] + 1, dropout(jnp.ones_like(state[1]), jax.random.fold_in(KEY, state[0]))

    return x * lax.while_loop(lambda state: state[0] < 2, redraw, (0, jnp.zeros(x.shape)))[1]


def in_a_branch(x):
    return lax.cond((x > 0).any(), jax.checkpoint(dropout), lambda x: x, x)


def in_a_checkpoint(x):
    return jax.checkpoint(lambda x, key: jax.jit(dropout)(x, key))(x, jax.random.key(1))


def drawn_again_by_custom_vjp(x):
    layer = jax.custom_vjp(lambda x: dropout(x))
    layer.defvjp(lambda x: (layer(x), None), lambda _, d: (dropout(d),))
    return layer(x)


def in_a_custom_jvp(x):
    layer = jax.custom_jvp(lambda x: dropout(x))
    layer.defjvp(lambda x, t: (layer(*x), dropout(*t)))
    return layer(x)


def split_and_mapped(x):
    return jax.vmap(dropout)(x, jax.random.split(KEY, len(x)))


def split_and_looped(x):
    return lax.map(lambda pair: dropout(*pair), (x, jax.random.split(KEY, len(x))))


def flattened(x):
    return dropout(x.ravel()).reshape(x.shape)


def by_poisson(x):
    return x * jax.random.poisson(KEY, 2.0, x.shape)


def by_xlas_generator(x):
    return dropout(x, jax.random.key(0, impl="rbg"))


def through_a_barrier(x):
    return dropout(*jax.lax.optimization_barrier((x, jax.random.key(0))))


def from_a_generator_that_the_loss_seeds(x):
    return dropout(x, Generator().next())


class Generator:
    """As torchax keeps its key."""

    def __init__(self):
        self.key = jax.random.key(0)

    def next(self):
        self.key, key = jax.random.split(self.key)
        return key


def check_own_draws(layer):
    run, (first, second) = masks_and_sum(layer), batches()
    (masks, total), (later, _) = run(first), run(second)
    assert distinct([masks, later]) == 2 * ROWS
    np.testing.assert_array_equal(total, masks.sum(0), "The backward pass has other masks.")
    np.testing.assert_array_equal(run(rows(first, np.arange(ROWS)[::-1]))[0], masks[::-1])


def each_of(*functions):
    return pytest.mark.parametrize("layer", functions, ids=lambda f: f.__name__)


@pytest.mark.sweep
@each_of(in_a_checkpoint, drawn_again_by_custom_vjp, through_a_barrier)
def test_the_backward_pass_sees_each_examples_own_mask(layer):
    check_own_draws(layer)


@pytest.mark.sweep
@primitives_only
@each_of(
    split_and_looped,
    dropout,
    from_the_step,
    in_a_while_loop,
    in_a_scan,
    in_a_custom_jvp,
    split_and_mapped,
    flattened,
    in_a_branch,
    by_poisson,
    by_xlas_generator,
    from_a_generator_that_the_loss_seeds,
)
def test_a_draw_that_grows_with_the_batch_is_each_examples_own(layer):
    check_own_draws(layer)


@pytest.mark.slow
@primitives_only
@each_of(dropout, in_a_scan, in_a_branch)
def test_under_shard_map_the_draws_are_the_same(layer):
    def on_device(batch):
        return jax.tree.map(jnp.atleast_2d, masks_and_sum(layer)(batch))

    mesh, spec = jax.make_mesh((2,), ("data",)), PartitionSpec("data")
    batch = jax.device_put(batches()[0], jax.NamedSharding(mesh, spec))
    masks, sums = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=spec, out_specs=spec))(batch)
    expected, total = masks_and_sum(layer)(batches()[0])
    np.testing.assert_array_equal(masks, expected)
    np.testing.assert_array_equal(np.sum(jax.device_get(sums), 0), total)


def features(x):
    phases = jax.random.uniform(jax.random.key(1), (1, WIDTH))
    return jnp.cos(x @ jax.random.normal(KEY, (WIDTH, WIDTH)) / 8 + phases)


def features_row_by_row(x):
    return lax.map(lambda row: features(row[None])[0], x)


def signs(x):
    return x * jax.random.rademacher(KEY, (WIDTH,), np.float32)[None]


def a_sparse_weight(x):
    return x @ (normal(WIDTH, WIDTH) * jax.random.bernoulli(KEY, 0.5, (WIDTH, WIDTH)))


def a_mask_broadcast_on_purpose(x):
    return x * jax.random.bernoulli(KEY, 0.5, (1, WIDTH))


def a_mask_fixed_while_tracing(x):
    with jax.ensure_compile_time_eval():
        mask = jax.random.bernoulli(KEY, 0.5, (WIDTH,))
    return x * mask[None]


def keyed_by_the_data(x):
    return jax.vmap(lambda row: dropout(row, jax.random.key(row[0].astype(int))))(x)


@pytest.mark.sweep
@primitives_only
@each_of(
    features_row_by_row,
    features,
    signs,
    a_sparse_weight,
    keyed_by_the_data,
    a_mask_broadcast_on_purpose,
    a_mask_fixed_while_tracing,
)
def test_what_the_plain_program_fixes_stays_fixed(layer):
    np.testing.assert_allclose(masks_and_sum(layer)(batches()[0])[0], layer(X), atol=1e-5)


@primitives_only
def test_features_stay_fixed_beside_dropout_from_the_same_key():
    found, _ = masks_and_sum(lambda x: dropout(features(x)))(batches()[0])
    assert distinct(found != 0) == ROWS
    np.testing.assert_allclose(found, np.where(found != 0, features(X), 0), atol=1e-5)


@pytest.mark.slow
@primitives_only
def test_plain_arrays_keep_their_features_even_in_a_loss_for_one_example():
    def loss(w, x):
        return jnp.sum(jnp.sin(x.reshape(WIDTH) @ jax.random.normal(KEY, (WIDTH, WIDTH))) * w)

    check_against_loop(loss, W, normal(4, WIDTH))


def refusal(layer, batch):
    with pytest.raises(ValueError, match="clipped_grad: ") as error:
        jax.eval_shape(masks_and_sum(layer), batch)
    return str(error.value)


LINE_OF_DROPOUT = rf"test_loose_draws\.py:{dropout.__code__.co_firstlineno + 1}:"


@primitives_only
def test_a_mask_with_no_axis_for_the_batch_is_refused():
    message = refusal(jax.vmap(dropout), batches()[0])
    assert re.search(f"{LINE_OF_DROPOUT}.*like dropout.*key=.*ensure_compile_time_eval", message)


@primitives_only
def test_noise_in_a_loss_that_takes_only_one_example_is_refused():
    def layer(x):
        return (x.reshape(WIDTH) + jax.random.normal(KEY, (WIDTH,)))[None]

    assert "several rows" in refusal(layer, batches()[0])


@primitives_only
def test_plain_arrays_are_told_to_pass_their_dropout_key():
    assert re.search(rf"{LINE_OF_DROPOUT}.*grad\(\.\.\., key=key\)", refusal(dropout, X))


@primitives_only
def test_a_global_generator_gives_each_example_its_own():
    generator = Generator()
    check_own_draws(lambda x: dropout(x, generator.next()))


@primitives_only
def test_a_draw_that_cannot_be_reached_is_refused():
    layer = jax.custom_batching.sequential_vmap(lambda x: dropout(x))
    assert "inside custom_vmap" in refusal(lambda x: x * layer(lax.stop_gradient(x)), batches()[0])


@primitives_only
def test_map_gives_each_example_its_own_augmentation_and_the_same_features():
    run = jax.jit(lambda batch: ox.reveal(batch.map(lambda x: (dropout(x), features(x))).data))
    (masks, fixed), (later, _) = map(run, batches())
    assert distinct([masks, later]) == 2 * ROWS
    np.testing.assert_allclose(fixed, features(X), atol=1e-5)
    np.testing.assert_array_equal(run(rows(batches()[0], np.arange(ROWS)[::-1]))[0], masks[::-1])


@primitives_only
def test_each_row_of_a_person_has_its_own_draws():
    sizes = {"num_examples": None, "num_people": 4, "batch_size": 4, "rows_per_person": 3}
    batch, _ = load(X, people=np.array([0, 0, 0, 1, 1, 2, 3, 3]), **sizes)
    is_real, (masks, total) = ox.reveal(batch.mask), masks_and_sum(dropout)(batch)
    assert distinct(masks[is_real]) == ROWS
    means = np.asarray(masks, np.float64).sum(1) / np.maximum(is_real.sum(1, keepdims=True), 1)
    assert_close(total, [means.sum(0)])
    assert distinct(jax.jit(lambda b: ox.reveal(b.map(dropout).data))(batch)[is_real]) == ROWS


@pytest.mark.slow
@primitives_only
def test_each_document_has_its_own_draws():
    def loss(w, xs):
        y = ox.ragged.pool(xs.map(lambda x: dropout(x * w[None])), "sum")
        return y.sum(), y[0]

    batch, _ = load(ox.ragged.pack([X[:2]] * ROWS))
    assert (
        distinct(ox.reveal(jax.jit(ox.clipped_grad(loss, 1.0, has_aux=True))(W, batch)[1])) == ROWS
    )
    mapped = jax.jit(lambda b: b.map(lambda xs: ox.ragged.pool(xs.map(dropout), "sum")))(batch)
    assert distinct(ox.reveal(mapped.data)) == ROWS


def linen():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            attend = nn.MultiHeadDotProductAttention(2, dropout_rate=0.1, deterministic=False)
            return nn.Dropout(0.5, deterministic=False)(attend(x.reshape(len(x), 8, 8)) + 1)

    model = nn.remat(Block)()
    params = jax.jit(model.init)(KEY, X)
    return params, lambda p, x: model.apply(p, x, rngs={"dropout": KEY})


def nnx():
    nnx = import_nnx()
    model, layer = nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(0)), nnx.Dropout(0.5)
    return model, lambda model, x: layer(model(x), rngs=nnx.Rngs(1))


def haiku():
    model = hk.transform(lambda x: hk.dropout(hk.next_rng_key(), 0.5, hk.Linear(WIDTH)(x)))
    return model.init(KEY, X), lambda p, x: model.apply(p, KEY, x)


def equinox():
    def apply(model, x):
        return jax.vmap(model)(x, key=jax.random.split(KEY, len(x)))

    return eqx.nn.Sequential([eqx.nn.Linear(WIDTH, WIDTH, key=KEY), eqx.nn.Dropout(0.5)]), apply


def keras():
    import keras

    layers = keras.Input((WIDTH,)), keras.layers.Dense(WIDTH), keras.layers.Dropout(0.5)
    model = keras.Sequential(layers)
    params, seeds = ([x.value for x in xs] for xs in (model.weights, model.non_trainable_variables))
    return params, lambda p, x, seeds: model.stateless_call(p, seeds, x, training=True)[0], seeds


@pytest.mark.slow
@primitives_only
@pytest.mark.parametrize("make", [linen, nnx, haiku, equinox, keras], ids=lambda f: f.__name__)
def test_the_dropout_of_each_framework(make):
    params, apply, *others = make()

    def loss(params, x, *others):
        y = apply(params, x, *others)
        return jnp.mean(y**2), y != 0

    grad = ox.clipped_grad(loss, 1.0, has_aux=True)
    with jax.numpy_rank_promotion("allow"):
        _, kept = jax.jit(lambda batch: grad(params, batch, *others))(batches()[0])
    assert distinct(ox.reveal(kept)) == ROWS
