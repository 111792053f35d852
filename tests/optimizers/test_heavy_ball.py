import chex
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.steps import run
from tests.paddle import recorded


def reference(buffer, params, grads, rates, momentum, weight_decay):
    """The updates, given the parameters before each step."""
    wide = np.complex128 if np.iscomplexobj(grads) else np.float64
    updates = [buffer.astype(wide)]
    for p, g, rate in zip(params.astype(wide), grads.astype(wide), rates, strict=True):
        updates.append(momentum * updates[-1] - rate * (g + weight_decay * p))
    return np.stack(updates[1:])


def test_recorded_numbers():
    r = recorded("momentum", "plain")
    tx = ox.heavy_ball(r.lrs[0], r.mu, r.l2)
    params, updates, _ = run(tx, r.param0, r.grads, trace=-r.lrs[0] * r.velocity0)
    chex.assert_trees_all_close(params, r.params, atol=2e-6)
    chex.assert_trees_all_close(updates, -r.lrs[0] * r.velocities, atol=2e-6)


def test_paddles_newer_op_is_optax_sgd_and_differs_under_a_schedule():
    r = recorded("momentum", "varying_lr")

    def schedule(step):
        return jnp.asarray(r.lrs)[step]

    sgd = optax.chain(optax.add_decayed_weights(r.l2), optax.sgd(schedule, r.mu))
    theirs, *_ = run(sgd, r.param0, r.grads, trace=r.velocity0)
    tx = ox.heavy_ball(schedule, r.mu, r.l2)
    ours, *_ = run(tx, r.param0, r.grads, trace=-r.lrs[0] * r.velocity0)
    chex.assert_trees_all_close(theirs, r.params, atol=2e-6)
    chex.assert_trees_all_close(ours[0], r.params[0], atol=2e-6)
    assert np.abs(ours[-1] - r.params[-1]).max() > 1e-2


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_updates_are_the_formula_rounded_once(dtype):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(8, 50))
    if dtype == jnp.complex64:
        values = values + 1j * rng.normal(size=values.shape)
    buffer = values[0].astype(np.complex64 if dtype == jnp.complex64 else np.float32)
    param, grads = values[1].astype(dtype), values[2:].astype(dtype)
    tx = ox.heavy_ball(lambda step: 0.3 / (step + 1), 0.9, 0.03)
    params, updates, state = run(tx, param, grads, trace=buffer)
    before = np.concatenate([param[None], params[:-1]])
    expected = reference(buffer, before, grads, 0.3 / np.arange(1, 7), 0.9, 0.03)
    assert updates.dtype == dtype
    half_ulp = float(jnp.finfo(dtype).eps) / 2
    chex.assert_trees_all_close(updates.astype(expected.dtype), expected, rtol=half_ulp, atol=5e-7)
    chex.assert_trees_all_close(optax.tree.get(state, "trace"), expected[-1], atol=5e-7)


def test_the_bfloat16_buffer_does_not_stall():
    grads = np.ones((10_000, 1), jnp.bfloat16)
    _, updates, _ = run(ox.heavy_ball(0.001, 0.999), grads[0], grads)
    assert updates[-1] == -1


def test_the_defaults_are_plain_sgd_and_need_no_parameters():
    grads = np.array([1.0, -2.0], np.float32)
    for tx in ox.heavy_ball(0.5), optax.inject_hyperparams(ox.heavy_ball)(0.5):
        updates, _ = tx.update(grads, tx.update(grads, tx.init(grads))[1])
        chex.assert_trees_all_equal(updates, -0.5 * grads)


def test_weight_decay_needs_the_parameters():
    tx = ox.heavy_ball(0.1, weight_decay=0.1)
    with pytest.raises(ValueError, match=r"heavy_ball: weight_decay needs .* params=None"):
        tx.update(np.ones(2), tx.init(np.ones(2)))


@pytest.mark.slow
def test_derivatives_to_second_order():
    @jax.jit
    def updates(param, grads, *hyperparams):
        tx = ox.heavy_ball(*hyperparams)
        return jax.lax.scan(lambda s, g: tx.update(g, s, param)[::-1], tx.init(param), grads)[1]

    values = np.random.default_rng(1).normal(size=(4, 3))
    values[1] = 0
    with jax.enable_x64():
        jax.test_util.check_grads(updates, (values[0], values[1:], 0.1, 0.8, 0.5), order=2)


@pytest.mark.parametrize("passes_params", [True, False])
@pytest.mark.parametrize(
    "tx",
    [ox.heavy_ball(1e-9, 0.9), ox.decayed_adagrad(1e-9, 0.0, 0.0), ox.dgc_momentum(1e-9)],
    ids=["heavy_ball", "decayed_adagrad", "dgc_momentum"],
)
def test_a_small_step_from_a_float16_gradient_reaches_a_float32_parameter(tx, passes_params):
    params = jnp.zeros(2)
    updates, _ = tx.update(
        jnp.ones(2, jnp.float16), tx.init(params), params if passes_params else None
    )
    np.testing.assert_allclose(optax.apply_updates(params, updates), -1e-9, rtol=1e-6)
