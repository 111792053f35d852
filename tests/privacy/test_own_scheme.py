"""A new way to sample and add noise is one subclass of `Scheme`, and a line that chooses it."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from optix_ops._privacy._accounting._losses import GaussianStep
from optix_ops._privacy._schemes import _choice
from optix_ops._privacy._schemes._scheme import Scheme
from tests.privacy.test_accounting import by_dp_accounting, gaussian_epsilon

SETTINGS = {"num_examples": 12, "batch_size": 4, "clip_norm": 1.0, "delta": 1e-5, "steps": 7}


@dataclasses.dataclass(frozen=True)
class InOrder(Scheme):
    """Fixed batches in turn, with twice the noise. An epoch is one Gaussian release."""

    name = "in order"

    def sample(self, secret, run_id, step):
        return np.arange(step % self.cycle, self.population, self.cycle)

    def release(self, noise_multiplier):
        return GaussianStep(2 * noise_multiplier)

    def limited(self, noise_multiplier, delta):
        return dataclasses.replace(self, max_batch_size=-(-self.population // self.cycle))

    def describe(self, steps, cycles, units):
        return f"{steps} steps in {cycles} passes over {self.population} {units} in order."

    def variance(self, steps):
        return 4.0

    def init_memory(self, params, steps):
        return jnp.zeros((), np.int32)

    def is_intact(self, memory, step):
        return memory == step

    def noise(self, fresh, memory, moment, is_accepted):
        return [2 * z for z in fresh], memory + is_accepted


@pytest.fixture
def plan(monkeypatch):
    def choose(population, batch_size, *_):
        return InOrder(population, batch_size, cycle=population // batch_size)

    with monkeypatch.context() as patch:
        patch.setattr(_choice, "choose", choose)
        return ox.PrivacyPlan(**SETTINGS, epsilon=2.0)


def test_a_scheme_of_its_own_trains_accounts_and_reports(plan):
    def exact(passes):
        return gaussian_epsilon(math.sqrt(passes) / (2 * plan.noise_multiplier), plan.delta)

    assert 0.99 * 2.0 < exact(3) <= plan.epsilon <= 2.0

    # Example i pulls on entry i, and only the first 12 entries have one.
    w, tx = np.zeros(40_000, "f"), plan.optimizer(optax.identity(), key=0)
    grad = plan.clipped_grad(lambda w, i: 5 * w[i].sum())
    step = jax.jit(lambda state, batch: (g := grad(w, batch), *tx.update(g, state)))
    state = tx.init(w)
    for t, batch in enumerate(plan.load(np.arange(12), state)):
        clipped, update, state = step(state, batch)
        np.testing.assert_allclose(clipped.value[:12], np.arange(12) % 3 == t % 3, atol=1e-5)
        assert np.std(update) == pytest.approx(2 * plan.noise_multiplier / 4, rel=0.015)
        assert plan.epsilon_spent(state) == pytest.approx(exact(t // 3 + 1), rel=1e-4)
    assert state.noise_memory == 7

    assert "zeroed out. 7 steps in 3 passes over 12 examples in order." in plan.report(state)
    event = plan.dp_event(state)
    assert by_dp_accounting(event) == pytest.approx(plan.epsilon, rel=1e-6)
    with pytest.raises(ox.RefusedError, match="room for 0 more steps"):
        plan.load(np.arange(12), tx.init(w))[0]


def test_a_run_of_one_scheme_cannot_go_on_under_another(plan):
    state = plan.optimizer(optax.identity()).init(np.zeros(3, "f"))
    banded = ox.PrivacyPlan(**SETTINGS, noise_multiplier=plan.noise_multiplier, bands=3)
    with pytest.raises(ValueError, match="of another plan, with another kind of noise"):
        banded.load(np.arange(12), state)
