"""Correlated noise with `store_noise=False`, seen from its updates."""

import functools

import chex
import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from scipy import linalg

import optix_ops as ox
from tests.privacy import checked
from tests.privacy.reference import assert_independent, seeded_system, wide
from tests.privacy.test_bands import coefficients, prefix_error

make_plan = functools.partial(checked.make_plan, bands=5, steps=12, store_noise=False)


def block_of(plan):
    """The matrix that makes a block's noise of independent numbers."""
    memory = plan.optimizer(optax.identity()).init(np.zeros(1, "f")).noise_memory
    weights = wide(memory.band_weights).reshape(plan.bands, -1)
    return sum(np.diag(weights[k:, k], -k) for k in range(weights.shape[1]))


def whole_run(plan):
    blocks = [block_of(plan)] * -(-plan.steps // plan.bands)
    return linalg.block_diag(*blocks)[: plan.steps, : plan.steps]


def noise_of(plan, params, counts=(None,), **options):
    """Each step's noise, in units of the multiplier, over loads of so many steps."""
    tx, history = plan.optimizer(optax.identity(), key=0, **options), []
    grad = plan.clipped_grad(
        lambda p, x: sum(0 * w.real.sum() for w in jax.tree.leaves(p)), **options
    )
    step = jax.jit(lambda params, state, batch: tx.update(grad(params, batch), state, params))
    with seeded_system(0):
        state = tx.init(params)
        for count in counts:
            for batch in plan.load(np.zeros(60), state)[:count]:
                update, state = step(params, state, batch)
                history.append(update)
    scale = plan.batch_size / plan.noise_multiplier
    return jax.tree.map(lambda *xs: scale * wide(xs).reshape(len(xs), -1), *history)


def test_redrawn_noise_follows_its_formula_and_each_load_starts_from_zero():
    plan = make_plan()
    expected = whole_run(plan)
    expected[7:, :7] = 0
    assert np.count_nonzero(expected[4]) == 4
    fresh = np.linalg.solve(expected, noise_of(plan, np.zeros(100_000, "f"), counts=(7, 5)))
    np.testing.assert_allclose(np.cov(fresh), np.eye(12), atol=0.015)


@pytest.mark.slow
def test_complex_frozen_and_metrics_have_the_same_law():
    plan = make_plan(metrics={"loss": (0, 1)})
    params = {"a": np.zeros(50_000, np.complex64), "b": np.zeros(3, "f")}
    noise = noise_of(plan, params, wrt={"a": True, "b": False})
    assert not noise["b"].any()
    fresh = np.linalg.solve(whole_run(plan), np.hstack([noise["a"].real, noise["a"].imag]))
    np.testing.assert_allclose(0.98 * np.cov(fresh), np.eye(12), atol=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_mesh_gets_the_noise_of_one_device(kind):
    params = {"large": np.zeros((512, 1024), "f"), "small": np.zeros((3, 8), "f")}
    expected = noise_of(make_plan(), params, counts=[3])
    with jax.set_mesh(jax.make_mesh((4,), ("model",), (kind,))):
        actual = noise_of(make_plan(), jax.device_put(params, P(None, "model")), counts=[3])
    chex.assert_trees_all_close(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_leaves_whose_shapes_change_within_a_block_get_other_numbers():
    """Or an entry could take back the noise of a metric, which is not part of the formula."""
    plan = make_plan()
    one, other = (noise_of(plan, np.zeros(n, "f"), counts=[1])[0] for n in (9000, 9001))
    assert_independent(one, other[:9000])


@pytest.mark.parametrize(("bands", "steps"), [(2, 9), (3, 2), (5, 11), (17, 100), (64, 10**6)])
def test_no_column_of_the_strategy_is_longer_than_one(bands, steps):
    plan = make_plan(num_examples=1000, bands=bands, steps=steps)
    lengths = np.linalg.norm(np.linalg.inv(block_of(plan)), axis=0)
    assert 1 - 1e-5 < lengths.min() <= lengths.max() <= 1


def test_the_accounting_is_that_of_stored_bands_and_the_state_is_small():
    plan, stored = make_plan(), make_plan(store_noise=True)
    assert plan.epsilon == stored.epsilon
    assert "store_noise=False" in repr(plan)
    init = plan.optimizer(optax.identity()).init
    small, large = (init(np.zeros(n, "f")) for n in (1, 10**6))
    assert optax.tree.size(small) == optax.tree.size(large) < 100


def test_the_corrected_adam_knows_its_variance():
    plan = make_plan()
    variance = np.mean(np.sum(whole_run(plan) ** 2, 1)) / 6**2
    adam = plan.corrected_adam(1.0)
    update, _ = adam.update(np.float32(1), adam.init(np.float32(0)))
    assert update == pytest.approx(-1 / np.sqrt(1 - variance), rel=1e-4)


@pytest.mark.slow
def test_auto_comes_within_a_tenth_of_the_error_of_stored_bands():
    settings = {"num_examples": 25_600, "batch_size": 100, "steps": 512, "bands": "auto"}
    settings |= {"noise_multiplier": None, "epsilon": 8.0}
    plan, stored = make_plan(**settings), make_plan(**settings, store_noise=True)
    error = np.mean(np.sum(whole_run(plan).cumsum(0) ** 2, 1))
    least = prefix_error(coefficients(stored), 512)
    assert plan.bands > 16
    assert plan.noise_multiplier * error**0.5 < 1.1 * stored.noise_multiplier * least**0.5


@pytest.mark.parametrize("store_noise", [False, True])
def test_a_run_keeps_its_kind_of_noise(store_noise):
    state = make_plan(store_noise=store_noise).optimizer(optax.identity()).init(np.zeros(1, "f"))
    with pytest.raises(ValueError, match="store_noise= that the run began with"):
        make_plan(store_noise=not store_noise).load(np.zeros(60), state)


def test_store_noise_is_a_flag():
    with pytest.raises(TypeError, match="store_noise"):
        ox.PrivacyPlan(**checked.SETTINGS, noise_multiplier=1.0, steps=1, store_noise="no")
