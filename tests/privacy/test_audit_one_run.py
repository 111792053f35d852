"""`audit_one_run` on mechanisms whose epsilon is known."""

import numpy as np
import pytest
from scipy import special

import optix_ops as ox
from optix_ops._privacy._audit_one_run import _bound


def randomized_response(rng, epsilon, canaries):
    included = rng.random(canaries) < 0.5
    return included ^ (rng.random(canaries) > special.expit(epsilon)), included


@pytest.mark.parametrize("epsilon", [0.0, 1.0])
def test_false_alarms_are_no_more_frequent_than_promised(epsilon):
    rng = np.random.default_rng(0)
    runs = (randomized_response(rng, epsilon, 400) for _ in range(150))
    alarms = [ox.audit_one_run(*run, delta=0, confidence=0.8) > epsilon for run in runs]
    assert np.mean(alarms) <= 0.2


def test_a_leak_that_delta_allows_is_no_alarm():
    """Each canary is given away with the chance delta, which is (0, delta)-private."""
    rng = np.random.default_rng(0)
    included = rng.random(5000) < 0.5
    scores = np.where(rng.random(5000) < 0.02, 2 * included - 1, 0)
    assert ox.audit_one_run(scores, included, delta=0.02) == 0
    assert ox.audit_one_run(scores, included, delta=0) > 1.5


@pytest.mark.parametrize("epsilon", [0.5, 2.0, 4.0])
def test_it_comes_near_the_epsilon_of_randomized_response(epsilon):
    run = randomized_response(np.random.default_rng(1), epsilon, 50_000)
    assert 0.88 * epsilon < ox.audit_one_run(*run, delta=1e-8) <= epsilon


def test_the_bound_is_the_papers():
    """Its Appendix D has 0.702 for 75 right guesses of 100, and 0.673 with 1000 canaries."""
    assert _bound(100, 75, 0, 0.05) == pytest.approx(0.702, abs=1e-3)
    assert _bound(100, 75, 1000 * 1e-4, 0.05) == pytest.approx(0.673, abs=1e-3)


def test_the_order_of_the_canaries_is_of_no_account_even_in_ties():
    scores, included = randomized_response(np.random.default_rng(2), 1.0, 1000)
    order = np.argsort(included)
    in_order = ox.audit_one_run(list(scores[order]), list(included[order] * 1), delta=0)
    assert in_order == ox.audit_one_run(scores, included, delta=0)
    assert ox.audit_one_run(np.zeros(1000), included[order], delta=0) == 0


@pytest.mark.parametrize(
    ("scores", "included", "message"),
    [
        ([1, np.nan], [0, 1], "NaN for canary 1"),
        ([1, 2], [0, 1, 1], "for each of the 2 scores"),
        ([1, 2], [0, 2], "True or False"),
        (np.zeros(1000), np.arange(1000) < 100, "fair coin"),
    ],
)
def test_bad_input(scores, included, message):
    with pytest.raises(ValueError, match=f"audit_one_run: .*{message}"):
        ox.audit_one_run(scores, included, delta=0)
