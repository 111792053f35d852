import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import jax.test_util
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.steps import run
from tests.paddle import recorded


def reference(moment, grads, rates, decay=0.95, eps=1e-6):
    moment, updates = np.float64(moment), []
    grads = np.asarray(grads).astype(np.complex128 if np.iscomplexobj(grads) else np.float64)
    for g, rate in zip(grads, np.broadcast_to(rates, len(grads)), strict=True):
        moment = decay * moment + (1 - decay) * np.abs(g) ** 2
        updates.append(-rate * g / (np.sqrt(moment) + eps))
    return np.stack(updates), moment


@pytest.mark.parametrize("options", [{"decay": 0.8, "eps": 1e-8}, {}])
def test_paddles_own_test(options):
    param, grad = np.random.default_rng(0).random((2, 123, 321), np.float32)
    params, _, state = run(ox.decayed_adagrad(0.01, **options), param, grad[None])
    updates, moment = reference(np.zeros_like(param), grad[None], 0.01, **options)
    chex.assert_trees_all_close(params[0], param + updates[0], atol=1e-7)
    chex.assert_trees_all_close(optax.tree.get(state, "moment"), moment, rtol=1e-6)


@pytest.mark.parametrize("case", ["explicit", "default"])
def test_recorded_numbers(case):
    r = recorded("decayed_adagrad", case)
    options = {"decay": r.decay, "eps": r.epsilon} if case == "explicit" else {}
    tx = ox.decayed_adagrad(r.lr, **options)
    params, _, state = run(tx, r.param0, r.grads, moment=r.moment0)
    chex.assert_trees_all_close(params, r.params, atol=2e-6)
    chex.assert_trees_all_close(optax.tree.get(state, "moment"), r.moments[-1], rtol=2e-6)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16, jnp.complex64])
def test_updates_are_the_formula_rounded_once(dtype):
    rng = np.random.default_rng(1)
    grads = rng.normal(size=(6, 50)) * np.logspace(-2, 3, 50)
    if dtype == jnp.complex64:
        grads = grads * np.exp(1j * rng.normal(size=grads.shape))
    grads, moment = grads.astype(dtype), rng.random(50, np.float32)
    tx = ox.decayed_adagrad(lambda step: 3 / (step + 1), decay=0.9, eps=1e-3)
    _, updates, state = run(tx, np.ones(50, dtype), grads, moment=moment)
    expected, moment = reference(moment, grads, 3 / np.arange(1, 7), 0.9, 1e-3)
    assert updates.dtype == dtype
    half_ulp = float(jnp.finfo(dtype).eps) / 2
    chex.assert_trees_all_close(updates.astype(expected.dtype), expected, rtol=half_ulp + 5e-7)
    chex.assert_type(optax.tree.get(state, "moment"), jnp.float32)
    chex.assert_trees_all_close(optax.tree.get(state, "moment"), moment, rtol=1e-6)


def test_float64_keeps_its_precision():
    grads = np.random.default_rng(2).normal(size=(4, 9))
    with jax.enable_x64():
        _, updates, _ = run(ox.decayed_adagrad(0.1), np.ones(9), grads)
    chex.assert_trees_all_close(updates, reference(np.zeros(9), grads, 0.1)[0], rtol=1e-14)


@hypothesis.given(
    rate=st.floats(2**-20, 8, width=32),
    decay=st.floats(0, 1 - 2**-10, width=32),
    eps=st.floats(2**-30, 1, width=32),
    seed=st.integers(0, 99),
)
def test_float32_is_rmsprop(rate, decay, eps, seed):
    grads = np.random.default_rng(seed).standard_normal((5, 7), np.float32)
    chex.assert_trees_all_close(*_ours_and_rmsprop(rate, decay, eps, grads), rtol=1e-6)


@jax.jit
def _ours_and_rmsprop(rate, decay, eps, grads):
    rivals = (
        ox.decayed_adagrad(rate, decay, eps),
        optax.rmsprop(rate, decay, eps, eps_in_sqrt=False),
    )
    return [
        jax.lax.scan(lambda s, g, tx=tx: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
        for tx in rivals
    ]


def test_the_core_has_no_rate_or_sign():
    grads = np.random.default_rng(3).standard_normal((3, 5), np.float32)
    _, updates, state = run(ox.scale_by_decayed_adagrad(0.7, 0.1), grads[0], grads)
    assert isinstance(state, ox.ScaleByDecayedAdagradState)
    chex.assert_trees_all_close(
        (updates, state.moment), reference(np.zeros(5), grads, -1, 0.7, 0.1), rtol=1e-6
    )


def test_the_bfloat16_moment_does_not_stall():
    grads = np.ones((10_000, 1), jnp.bfloat16)
    *_, state = run(ox.scale_by_decayed_adagrad(0.999), grads[0], grads)
    chex.assert_trees_all_close(state.moment, np.array([1 - 0.999**10_000]), rtol=1e-5)


def test_float16_gradients_neither_overflow_nor_vanish():
    grads = np.array([[300, 60_000, 1e-7, 0]], np.float16)
    _, updates, _ = run(ox.decayed_adagrad(0.01, eps=1e-8), grads[0], grads)
    expected, _ = reference(np.zeros(4), grads, 0.01, eps=1e-8)
    chex.assert_trees_all_equal(updates, expected.astype(np.float16))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
@pytest.mark.parametrize(("eps", "slope"), [(0.25, -2.0), (0.0, 0.0)])
def test_derivative_at_a_zero_gradient(dtype, eps, slope):
    tx = ox.decayed_adagrad(0.5, eps=eps)

    def total(g):
        return tx.update(g, tx.init(g))[0].real.sum()

    zeros = np.zeros(2, dtype)
    value, first = jax.jit(jax.value_and_grad(total))(zeros)
    second = jax.jit(jax.grad(lambda g: jax.grad(total)(g).real.sum()))(zeros)
    assert value == 0
    chex.assert_trees_all_close(first, np.full(2, slope))
    chex.assert_tree_all_finite(second)


@pytest.mark.slow
def test_derivatives_to_second_order():
    @jax.jit
    def updates(grads, rate, decay, eps):
        tx = ox.decayed_adagrad(rate, decay, eps)
        return jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]

    grads = np.random.default_rng(4).normal(size=(3, 4))
    grads[1, 0] = 0
    with jax.enable_x64():
        jax.test_util.check_grads(updates, (grads, 0.1, 0.8, 0.5), order=2, eps=1e-6)


def test_nan_is_not_hidden():
    grads = np.array([[np.nan, 1], [1, 1]], np.float32)
    _, updates, _ = run(ox.decayed_adagrad(0.1), np.ones(2, np.float32), grads)
    chex.assert_trees_all_equal(np.isnan(updates), np.array([[True, False]] * 2))


@pytest.mark.parametrize("unit", [np.float32(1), np.complex64(1j)])
def test_an_entry_recovers_from_a_gradient_whose_square_overflows(unit):
    tx = ox.decayed_adagrad(1.0, decay=0.75)
    grads = unit * np.array([[1e20]] + [[1.0]] * 400, np.float32)
    updates = jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], tx.init(grads[0]), grads)[1]
    np.testing.assert_allclose(updates[np.array([0, -1]), 0], [-2 * unit, -unit], rtol=1e-5)
    stuck = optax.tree.set(tx.init(grads[0]), moment=jnp.full(1, np.inf))
    assert np.isfinite(optax.tree.get(tx.update(grads[1], stuck)[1], "moment")).all()
