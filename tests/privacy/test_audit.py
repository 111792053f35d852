"""Attacks whole runs with a canary, and turns the attack's success into a lower bound on epsilon.

The canary's gradient is far above the bound, flips its sign at every step, and has entries that
sum to zero. So noise that is repeated over steps or over entries cancels in the attack's score.
"""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import optix_ops as ox
from optix_ops._privacy._run._metrics import Extras
from optix_ops._privacy._schemes import _banded
from optix_ops._privacy._schemes._poisson import Poisson
from tests.privacy.reference import seeded_system

RUNS, CONFIDENCE = 10_000, 0.99
PLAN = ox.PrivacyPlan(
    num_examples=2, batch_size=1, clip_norm=1.0, delta=1e-2, noise_multiplier=2.0, steps=4
)
W = np.zeros((16, 32), np.float32)
DIRECTION = np.resize(np.float32([1, -1]), W.shape) / np.float32(np.sqrt(W.size))
SIZES = np.float32([0, 1000])  # Of the gradients of an ordinary example, and of the canary.


def audit(scores_in, scores_out):
    epsilon = ox.audit(scores_in, scores_out, delta=PLAN.delta, confidence=CONFIDENCE)
    print(f"Lower bound: {epsilon:.2f}")
    return epsilon


def loss(w, sizes, sign):
    return sign * jnp.sum((sizes[:, None] * np.ones((1, 16), "f")) @ w * DIRECTION[:1])


TX = ox.privatize(1.0, PLAN.noise_multiplier, 1)


def honest(state, *batch, mask):
    return TX.update(PLAN.clipped_grad(loss)(W, *batch, mask=mask), state)


def half_the_noise(state, *batch, mask):
    tx = ox.privatize(1.0, PLAN.noise_multiplier / 2, 1)
    return tx.update(PLAN.clipped_grad(loss)(W, *batch, mask=mask), state)


def no_clipping(state, sizes, sign, mask):
    return TX.update(ox.Clipped(jax.grad(loss)(W, sizes * mask, sign), 1.0), state)


def noise_reused_between_steps(state, *batch, mask):
    return honest(state, *batch, mask=mask)[0], state


def one_noise_value_for_all_entries(state, *batch, mask):
    noise, state = honest(state, *batch, mask=mask & False)
    return PLAN.clipped_grad(loss)(W, *batch, mask=mask).value + noise[0, 0], state


@functools.cache
def runs(with_canary):
    """The first state of each run of `privatize`, and the plan's samples for it."""
    keys, secrets = np.random.default_rng(with_canary).integers(
        2**32, size=(2, RUNS, 8), dtype="u4"
    )
    states = TX.init(W)._replace(count=np.zeros(RUNS, np.int32), key=keys)
    scheme, masks = Poisson(2, 1, max_batch_size=2), np.zeros((RUNS, PLAN.steps, 2), bool)
    for run, step in np.ndindex(RUNS, PLAN.steps):
        masks[run, step, scheme.sample(secrets[run], secrets[run], step)] = True
    return states, np.broadcast_to(SIZES * with_canary, masks.shape), masks


def audited_epsilon(step):
    def score(run):
        def observe(state, inputs):
            sizes, mask, sign = inputs
            update, state = step(state, sizes, sign, mask=mask)
            return state, sign * jnp.vdot(update, DIRECTION)

        return jax.lax.scan(observe, run[0], (*run[1:], np.float32([1, -1, 1, -1])))[1].sum()

    scores = jax.jit(lambda runs: jax.lax.map(score, runs, batch_size=500))
    return audit(scores(runs(True)), scores(runs(False)))


@pytest.mark.slow
def test_the_attack_comes_near_the_claimed_epsilon_and_stays_under_it():
    assert 0.5 * PLAN.epsilon < audited_epsilon(honest) < PLAN.epsilon


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [half_the_noise, no_clipping, noise_reused_between_steps, one_noise_value_for_all_entries],
)
def test_the_attack_exposes_a_planted_fault(step):
    assert audited_epsilon(step) > PLAN.epsilon


# The checked run. Its plans sample everyone in a group, so one run's clipped sum serves for many:
# it is copied to each entry of a long leaf, and an entry stands for a run with noise of its own.
# The attack knows when the canary takes part, and learns the law of what it sees from other runs.
SETTINGS = {"clip_norm": 1.0, "delta": PLAN.delta, "noise_multiplier": 3.0}
EXAMPLES = {"num_examples": 2, "batch_size": 2, "steps": 4}
BANDS = {"num_examples": 4, "batch_size": 1, "steps": 16, "bands": 4}
PEOPLE = {"num_people": 2, "rows_per_person": 3, "batch_size": 2, "steps": 4}
ENTRIES = 2 * 5 * RUNS  # Half for the attack to learn from.
GRAD = jax.jit(ox.clipped_grad(lambda w, sizes, sign: sign * jnp.sum(sizes * w), 1.0))


def by_example(batch, sign):
    return GRAD(jnp.zeros(()), batch, sign)


def by_row(batch, sign):
    data, mask = ox.reveal((batch.data, batch.mask))
    value = GRAD(jnp.zeros(()), data.ravel(), sign, mask=mask.ravel()).value
    return dataclasses.replace(by_example(batch, sign), value=value)


class Attacked:
    """A plan whose first example or person is the canary, or is zeroed out."""

    def __init__(self, settings, update, with_canary, grad):
        self.plan, self.update, self.grad = ox.PrivacyPlan(**SETTINGS, **settings), update, grad
        self.people = np.arange(8) // 4 if self.plan.num_people else None
        owners = np.arange(self.plan.num_examples) if self.people is None else self.people
        self.data, self.seen = SIZES[1] * with_canary * np.float32(owners == 0), []

    def train(self, state, steps=None, sign=1.0):
        for batch in self.plan.load(self.data, state, people=self.people)[:steps]:
            clipped = self.grad(batch, sign)
            copies = dataclasses.replace(clipped, value=jnp.full(ENTRIES, clipped.value))
            update, state = self.update(copies, state)
            self.seen.append(update)
        return state


def straight(run, state):
    return run.train(state)


def resumed(run, state):
    return run.train(run.train(state, steps=7))


def forked(run, state):
    """The canary pulls one fork up and the other down, so noise that they shared would cancel."""
    checkpoint = run.train(state, steps=run.plan.steps // 2)
    run.train(checkpoint)
    return run.train(checkpoint, sign=-1.0)


def with_the_state_published(run, state):
    state = run.train(state)
    [past_noise] = state.noise_memory.past_noise
    run.seen += list(np.nan_to_num(np.asarray(past_noise).view(np.float32)).clip(-10, 10))
    return state


def audited_checked_run(settings, program=straight, grad=by_example, key=None):
    """The claim for the last state, and the lower bound."""
    tx = ox.PrivacyPlan(**SETTINGS, **settings).optimizer(optax.identity(), key=key)
    update, seen = jax.jit(tx.update), []
    with seeded_system(0):
        first = tx.init(jnp.zeros(ENTRIES))
        for with_canary in False, True:
            run = Attacked(settings, update, with_canary, grad)
            claim = run.plan.epsilon_spent(program(run, first))
            seen.append(np.array(run.seen, float))
    print(f"Claim: {claim:.2f}")
    return claim, audited_by_the_best_linear_test(*seen)


def audited_by_the_best_linear_test(seen_out, seen_in):
    """Each has a row for each number that a run shows, and a column for each run."""
    (known_out, unknown_out), (known_in, unknown_in) = (
        np.split(seen, 2, axis=1) for seen in (seen_out, seen_in)
    )
    covariance = np.cov(known_out) + 1e-3 * np.eye(len(known_out))
    weights = np.linalg.solve(covariance, known_in.mean(1) - known_out.mean(1))
    return audit(weights @ unknown_in, weights @ unknown_out)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "program"),
    [
        (EXAMPLES | {"runs": 2}, forked),
        (EXAMPLES, straight),
        (PEOPLE, straight),
        (BANDS, straight),
        (BANDS, with_the_state_published),
        (BANDS, resumed),
        (BANDS | {"runs": 2}, forked),
        (BANDS | {"store_noise": False}, straight),
        (BANDS | {"store_noise": False}, resumed),
    ],
    ids=[
        "forks",
        "examples",
        "people",
        "bands",
        "published",
        "resumed",
        "banded forks",
        "redrawn",
        "redrawn and resumed",
    ],
)
def test_the_attack_on_a_checked_run_comes_near_its_claim_and_stays_under_it(settings, program):
    claimed, found = audited_checked_run(settings, program)
    assert 0.5 * claimed < found < claimed


@pytest.mark.slow
def test_the_attack_exposes_groups_in_the_wrong_order(monkeypatch):
    sample = _banded.Banded.sample
    monkeypatch.setattr(_banded.Banded, "sample", lambda *a: sample(*a[:-1], a[-1] // 4))
    claimed, found = audited_checked_run(BANDS)
    assert found > claimed


@pytest.mark.slow
def test_the_attack_exposes_forks_that_share_their_noise():
    claimed, found = audited_checked_run(EXAMPLES | {"runs": 2}, forked, key=0)
    assert found > claimed


@pytest.mark.slow
def test_the_attack_exposes_past_noise_that_can_be_read(monkeypatch):
    monkeypatch.setattr(_banded, "with_pads", lambda secret, step, words: words)
    claimed, found = audited_checked_run(BANDS, with_the_state_published)
    assert found > claimed


def test_the_attack_exposes_a_person_who_is_clipped_by_row():
    claimed, found = audited_checked_run(PEOPLE, grad=by_row)
    assert found > claimed


# Metrics and the adaptive bound are single numbers, so here each step of a long run stands for a
# run of one step. Half of the other examples are clipped, which holds the bound nearly still.
OTHERS = np.tile(np.float32([0, 0, 1e9, -1e9]), 50)
EXTRAS = SETTINGS | {
    "num_examples": len(OTHERS) + 1,
    "batch_size": len(OTHERS) + 1,
    "noise_multiplier": 1.5,
    "metrics": {"up": (-1, 1), "down": (-1, 1)},
    "clip_quantile": 0.5,
    "metrics_share": 0.75,
}


def audited_metrics_and_bound():
    """The claim for one step, and the lower bound from all that a step shows."""

    def loss(w, sizes):
        return jnp.sum(sizes * w), {"up": sizes.sum(), "down": -sizes.sum()}

    def observe(state, batch):
        grads, _ = grad.at(state)(jnp.zeros(()), batch)
        update, after = tx.update(grads, state)
        bound, next_bound = plan.current_clip_norm(state), plan.current_clip_norm(after)
        seen = [update / bound, jnp.log(next_bound / bound) * 10, *plan.metrics(after).values()]
        return after, jnp.stack(seen) * plan.batch_size

    plan, seen = ox.PrivacyPlan(**EXTRAS, steps=RUNS, runs=2), []
    tx, grad = plan.optimizer(optax.identity()), plan.clipped_grad(loss, has_aux=True)
    with seeded_system(0):
        for canary in np.nan, 1e9:  # An example whose gradient is NaN is zeroed out.
            state = tx.init(jnp.zeros(()))
            batches = plan.load(np.append(OTHERS, np.float32(canary)), state)
            stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *batches)
            seen.append(np.array(jax.lax.scan(observe, state, stacked)[1], float).T)
    claim = ox.PrivacyPlan(**EXTRAS, steps=1).epsilon
    print(f"Claim: {claim:.2f}")
    return claim, audited_by_the_best_linear_test(*seen)


@pytest.mark.slow
def test_the_attack_on_metrics_and_the_adaptive_bound_comes_near_the_claim_and_stays_under_it():
    claimed, found = audited_metrics_and_bound()
    assert 0.5 * claimed < found < claimed


@pytest.mark.slow
def test_the_attack_exposes_metrics_that_each_take_the_whole_share(monkeypatch):
    monkeypatch.setattr(Extras, "gauge_noise", 1 / math.sqrt(EXTRAS["metrics_share"]))
    claimed, found = audited_metrics_and_bound()
    assert found > claimed


@pytest.mark.parametrize("epsilon", [0, 1])
@pytest.mark.parametrize("ties", [False, True])
def test_a_false_alarm_is_no_more_frequent_than_the_confidence_allows(epsilon, ties):
    """Laplace noise is exactly that private, and at a whole range of thresholds."""
    scores = np.random.default_rng(0).laplace(size=(500, 2, 300))
    scores[:, 0] += epsilon
    scores = np.round(scores) if ties else scores
    found = np.array([ox.audit(a, b[:200], delta=0, confidence=0.8) for a, b in scores])
    assert np.mean(found > epsilon) <= 0.2
    assert np.median(found) >= (0 if ties else 0.4 * epsilon)


def test_scores_that_do_not_overlap_give_nearly_all_that_their_number_can():
    most = math.log(1 / stats.beta.ppf(0.95, 1, 1000))
    assert most - 1.1 < ox.audit(np.ones(1000), np.zeros(1000), delta=0) < most
    assert ox.audit(np.zeros(1000), np.ones(1000), delta=0) == 0
    assert ox.audit(np.ones(1000), np.zeros(1000), delta=0.99) < 0.1
    assert ox.audit([math.inf], [False], delta=0) == 0


def test_a_difference_in_either_tail_shows():
    rare, never = np.arange(2000) < 200, np.zeros(2000)
    assert ox.audit(rare, never, delta=1e-5) == ox.audit(-never, -1.0 * rare, delta=1e-5) > 2.5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scores_in": []}, "scores_in .* not be empty"),
        ({"scores_out": [0, math.nan]}, "scores_out is NaN for run 1"),
        ({"scores_in": [[1, 2]]}, "one score for each run"),
        ({"scores_in": ["1"]}, "must be real numbers"),
        ({"delta": 1}, "delta must be"),
        ({"confidence": 95}, "confidence must be"),
    ],
)
def test_bad_arguments_of_audit(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"audit: .*{message}"):
        ox.audit(**{"scores_in": [1], "scores_out": [0], "delta": 0} | changes)
