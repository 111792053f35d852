"""Attacks whole runs with a canary, and turns the attack's success into a lower bound on epsilon.

Any test between the runs with and without the canary has `TPR <= exp(epsilon) * FPR + delta`.
The canary's gradient is far above the bound, flips its sign at every step, and has entries that
sum to zero. So noise that is repeated over steps or over entries cancels in the attack's score.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import optix_ops as ox

RUNS, CONFIDENCE = 10_000, 0.99
PLAN = ox.PrivacyPlan(
    num_examples=2, batch_size=1, clip_norm=1.0, delta=1e-2, noise_multiplier=2.0, steps=4
)
THRESHOLDS = np.arange(0.5, 13, 2)
W = np.zeros((16, 32), np.float32)
DIRECTION = np.resize(np.float32([1, -1]), W.shape) / np.float32(np.sqrt(W.size))
SIZES = np.float32([0, 1000])  # Of the gradients of an ordinary example, and of the canary.


def loss(w, sizes, sign):
    return sign * jnp.sum((sizes[:, None] * np.ones((1, 16), "f")) @ w * DIRECTION[:1])


def honest(state, *batch, mask):
    return PLAN.privatize().update(PLAN.clipped_grad(loss)(W, *batch, mask=mask), state)


def half_the_noise(state, *batch, mask):
    tx = ox.privatize(1.0, PLAN.noise_multiplier / 2, 1)
    return tx.update(PLAN.clipped_grad(loss)(W, *batch, mask=mask), state)


def no_clipping(state, sizes, sign, mask):
    return PLAN.privatize().update(ox.Clipped(jax.grad(loss)(W, sizes * mask, sign), 1.0), state)


def noise_reused_between_steps(state, *batch, mask):
    return honest(state, *batch, mask=mask)[0], state


def one_noise_value_for_all_entries(state, *batch, mask):
    noise, state = honest(state, *batch, mask=mask & False)
    return PLAN.clipped_grad(loss)(W, *batch, mask=mask).value + noise[0, 0], state


@functools.cache
def runs(with_canary):
    """The first state and the batches of each run."""
    first = jax.device_get(PLAN.privatize(key=0).init(W))
    states = [first._replace(key=np.uint32([with_canary, i])) for i in range(RUNS)]
    batches = np.array([list(PLAN.batches(state, multiple_of=1)) for state in states])
    indices, masks = batches[:, :, 0], batches[:, :, 1] == 1
    masks &= with_canary | (indices != 1)
    return jax.tree.map(lambda *xs: np.stack(xs), *states), SIZES[indices], masks


def audited_epsilon(step):
    def score(run):
        def observe(state, inputs):
            sizes, mask, sign = inputs
            update, state = step(state, sizes, sign, mask=mask)
            return state, sign * jnp.vdot(update, DIRECTION)

        return jax.lax.scan(observe, run[0], (*run[1:], np.float32([1, -1, 1, -1])))[1].sum()

    scores = jax.jit(lambda runs: jax.lax.map(score, runs, batch_size=500))
    false, true = (np.sum(scores(runs(c))[:, None] > THRESHOLDS[None], 0) for c in (False, True))
    # Clopper-Pearson limits, which hold for both rates at all thresholds at once.
    alpha = (1 - CONFIDENCE) / (2 * len(THRESHOLDS))
    least_true = np.nan_to_num(stats.beta.ppf(alpha, true, RUNS - true + 1))
    most_false = stats.beta.ppf(1 - alpha, false + 1, RUNS - false)
    return np.log(np.max((least_true - PLAN.delta) / most_false))


def test_the_attack_comes_near_the_claimed_epsilon_and_stays_under_it():
    assert 0.5 * PLAN.epsilon < audited_epsilon(honest) < PLAN.epsilon


@pytest.mark.parametrize(
    "step",
    [half_the_noise, no_clipping, noise_reused_between_steps, one_noise_value_for_all_entries],
)
def test_the_attack_exposes_a_planted_fault(step):
    assert audited_epsilon(step) > PLAN.epsilon
