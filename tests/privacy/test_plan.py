import functools
import math
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import prv_accountant
import pytest
from scipy import optimize, stats

import optix_ops as ox
from optix_ops._privacy._schemes._poisson import Poisson
from tests.optimizers.checkpoints import round_trips
from tests.privacy.reference import assert_close, normal

SETTINGS = {"num_examples": 200, "batch_size": 20, "clip_norm": 1.0, "delta": 1e-5}
PEOPLE = {"num_examples": None, "num_people": 200, "rows_per_person": 2}
X = normal(200, 3)


def make_plan(**changes):
    return ox.PrivacyPlan(**SETTINGS | {"noise_multiplier": 2.0, "steps": 6} | changes)


def first_state(plan):
    return plan.optimizer(optax.sgd(0.1, 0.9), key=0).init(jnp.ones(3))


def indices_in(batch):
    """For data that is its own index."""
    data, mask = ox.reveal((batch.data, batch.mask))
    return data[mask]


def loss(mean, x):
    return jnp.sum((x - mean[None]) ** 2) / 2


@functools.cache
def compiled_step():
    tx, grad = make_plan().optimizer(optax.sgd(0.1, 0.9)), make_plan().clipped_grad(loss)

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(plan, params, state, steps=None):
    for batch in plan.load(X, state)[:steps]:
        params, state = compiled_step()(params, state, batch)
    return params, state


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("examples", "batch", "noise", "steps", "delta"),
    [(60_000, 2048, 2.15, 1172, 1e-5), (50_000, 250, 1.1, 500, 1e-6), (1000, 500, 5.0, 20, 1e-4)],
)
def test_epsilon_agrees_with_prv_accountant(examples, batch, noise, steps, delta):
    plan = make_plan(
        num_examples=examples, batch_size=batch, noise_multiplier=noise, steps=steps, delta=delta
    )
    mechanism = prv_accountant.PoissonSubsampledGaussianMechanism(batch / examples, noise)
    theirs = prv_accountant.PRVAccountant([mechanism], 0.01, delta / 1000, [steps])
    lower, estimate, _ = theirs.compute_epsilon(delta, [steps])
    assert lower <= plan.epsilon == pytest.approx(estimate, rel=0.003)


def test_full_batches_give_the_gaussian_mechanisms_closed_form():
    mu = math.sqrt(6) / 2.0

    def delta(epsilon):  # Balle and Wang, ICML 2018, Theorem 8.
        cdf = stats.norm.cdf
        return cdf(mu / 2 - epsilon / mu) - math.exp(epsilon) * cdf(-mu / 2 - epsilon / mu)

    exact, plan = optimize.brentq(lambda e: delta(e) - 1e-5, 0, 20), make_plan(batch_size=200)
    assert exact <= plan.epsilon <= exact + 1e-3
    batch = plan.load(np.arange(200), first_state(plan))[0]
    np.testing.assert_array_equal(indices_in(batch), np.arange(200))


@pytest.mark.sweep
@pytest.mark.parametrize(("target", "epochs"), [(0.1, 1), (1.0, 10), (2.0, 0.1), (5.0, 40)])
def test_calibration_is_tight_and_never_above_the_target(target, epochs):
    plan = ox.PrivacyPlan(**SETTINGS, epsilon=target, epochs=epochs)
    assert plan.steps == epochs * 10
    assert 0.99 * target < plan.epsilon <= target
    assert (
        plan.epsilon == make_plan(noise_multiplier=plan.noise_multiplier, steps=plan.steps).epsilon
    )
    again = ox.PrivacyPlan(**SETTINGS, epsilon=target, epochs=epochs)
    assert again.noise_multiplier == plan.noise_multiplier


def test_epsilon_grows_from_zero_and_goes_on_in_a_longer_plan():
    plan, longer = make_plan(), make_plan(steps=9)
    run = jnp.ones(3), first_state(plan)
    spent = [plan.epsilon_spent(run[1])]
    for current, steps in (plan, 1), (plan, 5), (longer, 3):
        run = train(current, *run, steps)
        spent.append(current.epsilon_spent(run[1]))
    assert 0 == spent[0] < spent[1] < spent[2] == make_plan().epsilon < spent[3]
    # A shorter plan tells what the state has spent, and has no more batches for it.
    assert spent[3] == make_plan(steps=9).epsilon == make_plan().epsilon_spent(run[1])
    assert "9 steps" in make_plan().report(run[1])
    assert list(make_plan().load(X, run[1])) == []


def test_no_noise_is_no_privacy():
    assert make_plan(noise_multiplier=0).epsilon == math.inf


def test_the_report_states_the_guarantee():
    plan = make_plan()
    report = plan.report()
    stated = float(report.split("epsilon = ")[1].split()[0])
    assert plan.epsilon <= stated < plan.epsilon + 0.001
    for words in ("delta = 1e-05", "one example", "Poisson sample at rate 0.1 ", "PLD", "6 steps"):
        assert words in report
    assert "too large" in make_plan(delta=0.01).report()


@pytest.mark.parametrize(
    ("changes", "earlier"),
    [({}, None), ({"bands": 3}, None), ({}, {"bands": 3}), (PEOPLE, None), ({}, PEOPLE)],
    ids=["plain", "bands", "after bands", "people", "after people"],
)
def test_every_report_says_zeroed_out(changes, earlier):
    plan = make_plan(**changes, spent=make_plan(**earlier).dp_event() if earlier else ())
    unit = "one person, with all their rows" if plan.num_people else "one example"
    for report in plan.report(), plan.report(first_state(plan)):
        assert f"The unit of privacy is {unit}, zeroed out." in report
        assert "added" not in report and "removed" not in report


def test_with_a_key_a_resumed_run_repeats_the_straight_one_bit_for_bit(tmp_path):
    plan = make_plan()
    start = jnp.ones(3), first_state(plan)
    straight = train(plan, *start)
    assert compiled_step()._cache_size() == 1
    assert plan.epsilon_spent(straight[1]) == plan.epsilon
    for restored in round_trips(train(make_plan(), *start, steps=2), start, tmp_path):
        chex.assert_trees_all_equal(train(make_plan(), *restored), straight)


@pytest.mark.parametrize("changes", [{"noise_multiplier": 3.0}, {"batch_size": 10}])
def test_a_plan_that_would_under_report_a_state_refuses_it(changes):
    plan, state = make_plan(**changes), first_state(make_plan())
    for method in plan.epsilon_spent, plan.report, plan.dp_event, functools.partial(plan.load, X):
        with pytest.raises(ValueError, match=f"of another plan, with {next(iter(changes))}="):
            method(state)


def test_a_tree_without_exactly_one_state_is_refused():
    plan = make_plan()
    assert plan.epsilon_spent((ox.WeightNormed(X, X), first_state(plan))) == 0
    for state in optax.sgd(0.1).init(None), [first_state(plan), first_state(plan)]:
        with pytest.raises(ValueError, match="exactly one"):
            plan.epsilon_spent(state)


@pytest.mark.parametrize("make", [ox.dpsgd, ox.dpadam, lambda _, *numbers: ox.privatize(*numbers)])
def test_an_optimizer_without_a_plan_gets_no_epsilon(make):
    plan, state = make_plan(), make(0.1, 1.0, 2.0, 20).init(X[0])
    for method in plan.epsilon_spent, plan.report, plan.dp_event, functools.partial(plan.load, X):
        with pytest.raises(ValueError, match=r"plan\.optimizer"):
            method(state)


def test_per_layer_and_automatic_clipping_work_through_the_plan():
    plan = make_plan(num_examples=20, clip_norm=[3.0, 4.0], noise_multiplier=0.02)
    grad = plan.clipped_grad(lambda p, x: x.sum() * (p[0][0] + p[1][0]), automatic=True)
    params, tx = [np.zeros(40_000, "f")] * 2, plan.optimizer(optax.identity(), key=0)
    state = tx.init(params)
    sums = jax.jit(grad)(params, plan.load(0.03 * np.eye(20, dtype="f")[0], state)[0])
    first = np.eye(1, 40_000)[0] * 0.03 / (0.03 + 0.01)
    assert_close([x.value for x in sums], [3 * first, 4 * first], 1e-5)
    for noised in jax.jit(tx.update)(sums, state)[0]:
        assert noised[1:].std() == pytest.approx(0.02 * 5 / 20, rel=0.015)


@pytest.mark.slow
def test_batches_are_independent_poisson_samples_of_one_shape():
    plan = make_plan(steps=4000)
    chosen = np.zeros((4000, 200), bool)
    batches = list(plan.load(np.arange(200), first_state(plan), multiple_of=7))
    for row, indices in zip(chosen, map(indices_in, batches), strict=True):
        row[indices] = True
        assert row.sum() == len(indices)
    [size] = {len(array) for array in jax.tree.leaves(batches)}
    assert size % 7 == 0
    assert chosen.sum(1).mean() == pytest.approx(20, abs=0.25)
    assert chosen.sum(1).var() == pytest.approx(200 * 0.1 * 0.9, rel=0.08)
    assert stats.kstest((chosen.sum(0) - 400) / math.sqrt(360), "norm").pvalue > 0.01
    for one, other in [(chosen[1:], chosen[:-1]), (chosen[:, 1:], chosen[:, :-1])]:
        assert (one & other).mean() == pytest.approx(0.01, rel=0.04)


def test_truncation_keeps_a_uniform_subset():
    scheme, secret = Poisson(population=20, batch_size=18, max_batch_size=5), np.uint32([1, 2])
    samples = [scheme.sample(secret, secret, step) for step in range(2000)]
    assert {len(set(sample)) for sample in samples} == {5}
    assert stats.chisquare(np.bincount(np.concatenate(samples))).pvalue > 0.01


def test_sampling_from_100_million_examples_needs_the_memory_of_a_batch():
    scheme, secret = Poisson(10**8, 4096, max_batch_size=4512), np.uint32([1, 2])
    tracemalloc.start()
    indices = scheme.sample(secret, secret, 0)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 100 * 4096
    assert stats.kstest(indices / 10**8, "uniform").pvalue > 0.01
    assert abs(len(indices) - 4096) < 4 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bands": 10**4}, "bands must be at most 1024, got 10000"),
        ({"batch_size": 10**13}, "batch_size must be at most 100,000,000, .* smaller batches"),
        (
            {"num_examples": None, "num_people": 10**14, "rows_per_person": 10**7},
            r"batch_size \* rows_per_person must be at most 100,000,000",
        ),
    ],
)
def test_a_size_beyond_the_limits_is_refused_before_any_search(changes, message, monkeypatch):
    monkeypatch.delattr("optix_ops._privacy._settings.calibrate")
    with pytest.raises(ValueError, match=f"PrivacyPlan: {message}"):
        make_plan(**{"num_examples": 10**14, "noise_multiplier": None, "epsilon": 1.0} | changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"batch_size": 201}, "batch_size must be at most num_examples=200"),
        ({"batch_size": 0}, "batch_size must be"),
        ({"delta": 1e-20}, "delta must be .* at least 1e-13"),
        ({"delta": 1.0}, "delta must be"),
        ({"clip_norm": math.nan}, "clip_norm must be"),
        ({"noise_multiplier": -1.0}, "noise_multiplier must be"),
        ({"noise_multiplier": math.nan}, "noise_multiplier must be"),
        ({"noise_multiplier": None, "epsilon": 0.0}, "epsilon must be"),
        ({"epsilon": 1.0}, "give exactly one of epsilon and noise_multiplier"),
        ({"steps": None}, "give exactly one of epochs and steps"),
        ({"steps": None, "epochs": -1}, "epochs must be"),
        ({"runs": 0}, "runs must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises(ValueError, match=f"PrivacyPlan: {message}"):
        make_plan(**changes)
