"""Each example of a `Batch` has random draws of its own, however the key reaches the loss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import optix_ops as ox
from tests.optimizers.frameworks import import_nnx
from tests.privacy.checked import PARAMS, make_plan, optimizer, rows

KEY, RAW = jax.random.key(0), jax.random.PRNGKey(0)


def batches(key=3):
    plan = make_plan(batch_size=60)
    return plan.load(np.arange(60), optimizer(plan, key).init(PARAMS))


def draws(loss, batch, *args, params=1.0, **kwargs):
    """The loss of each row."""
    params = jnp.array(params) if isinstance(params, float) else params
    losses, _ = ox.clipped_value_and_grad(loss, 1.0)(params, batch, *args, **kwargs)
    return np.asarray(ox.reveal(losses))


def uniform(w, _, key):
    return w * jax.random.uniform(key)


def in_a_scan(w, _, key):
    return w * jax.lax.scan(lambda c, _: (jax.jit(jax.random.uniform)(key), None), 0.0, length=2)[0]


def in_an_nnx_model(batch):
    nnx = import_nnx()
    model = nnx.Dict(w=nnx.Param(jnp.ones(())), rngs=nnx.Rngs(0))
    return draws(lambda m, _: m.w[...] * jax.random.uniform(m.rngs()), batch, params=model)


def as_nnx_rngs(batch):
    return draws(lambda w, _, rngs: uniform(w, _, rngs()), batch, import_nnx().Rngs(0))


@pytest.mark.parametrize(
    "drawn",
    [
        lambda b: draws(uniform, b, KEY),
        lambda b: draws(uniform, b, key=KEY),
        lambda b: draws(lambda w, x, rngs: uniform(w, x, rngs["a"]), b, rngs={"a": KEY}),
        lambda b: draws(lambda w, x, keys: uniform(w, x, keys[1]), b, jax.random.split(KEY)),
        lambda b: draws(lambda p, x: uniform(p[0], x, p[1]), b, params=(jnp.ones(()), KEY)),
        lambda b: draws(uniform, b, key=RAW),
        lambda b: draws(in_a_scan, b, RAW),
        in_an_nnx_model,
        as_nnx_rngs,
    ],
    ids=["position", "key=", "tree", "array", "params", "raw", "raw in a scan", "nnx", "rngs"],
)
def test_a_constant_key_gives_each_example_and_step_and_run_its_own(drawn):
    found = np.concatenate([drawn(batch) for batch in (*batches()[:2], batches(4)[0])])
    assert len(set(found)) == 180
    assert stats.kstest(found, "uniform").pvalue > 0.001


def test_removing_an_example_or_reordering_leaves_the_draws_of_the_others():
    batch, kept = batches()[0], np.random.default_rng(0).permutation(60)[1:]
    expected = draws(uniform, batch, key=KEY)[kept]
    np.testing.assert_array_equal(draws(uniform, rows(batch, kept), key=KEY), expected)


def test_an_array_that_only_looks_like_a_raw_key_arrives_as_it_is():
    def loss(w, x, sizes, key):
        return w * sizes[1] + 0 * uniform(w, x, key)

    assert set(draws(loss, batches()[0], np.uint32([3, 4]), RAW)) == {4}


def test_with_plain_arrays_a_positional_key_arrives_as_it_always_has():
    assert set(draws(uniform, np.arange(5), KEY)) == {float(jax.random.uniform(KEY))}


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_xlas_own_generator_draws_from_each_examples_own_key(impl):
    def draw(seed):
        return jax.random.normal(jax.random.key(seed, impl=impl), (3,))

    seeds = np.arange(4)
    grad = ox.clipped_grad(lambda w, seed: w @ draw(seed[0]), 100.0)
    np.testing.assert_allclose(grad(np.zeros(3, "f"), seeds).value, sum(map(draw, seeds)), 1e-6)
