"""`Budget.mean` follows its formula."""

import chex
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import optix_ops as ox
from tests.privacy.reference import normal, wide

X, Y = normal(600, 3), np.arange(600) % 2


def mean(f, data, bounds, epsilon=50.0, **options):
    return ox.Budget(100.0, 1e-5).mean(f, data, bounds=bounds, epsilon=epsilon, **options)


def assert_near(found, expected):
    chex.assert_trees_all_equal_shapes(found.value, found.noise, expected)
    assert np.all(abs(found.value - expected) < 6 * found.noise) and np.all(found.noise < 0.01)


@pytest.mark.parametrize(
    ("f", "data"),
    [
        (lambda x: x.mean(0), X),
        (lambda batch: batch[0], [X, Y]),
        (
            lambda row: jnp.stack([row[name] for name in "abc"], 1),
            pd.DataFrame(X, columns=[*"abc"]),
        ),
        (lambda batch: batch["x"].sum(0), [{"x": x} for x in X]),
    ],
    ids=["mean", "rows of a list of columns", "table", "list of examples"],
)
def test_each_number_is_clipped_to_its_bounds(f, data):
    low, high = np.array([-1, 0, -3]), 0.5
    assert_near(mean(f, data, (low, high)), np.clip(wide(X), low, high).mean(0))


def test_a_tree_of_results_with_a_tree_of_bounds():
    bounds = {"square": 0, "hits": 0}, {"square": [1, 2, 3], "hits": 1}
    found = mean(lambda b: {"square": b[0] ** 2, "hits": b[1] == 1}, (X, Y), bounds)
    expected = {"square": np.minimum(wide(X) ** 2, [1, 2, 3]).mean(0), "hits": np.float64(0.5)}
    for name in expected:
        assert_near(ox.NoisyMean(found.value[name], found.noise[name]), expected[name])


def test_a_nan_counts_as_the_middle_and_infinity_as_an_end():
    data = np.float32([np.nan, np.inf, -np.inf, 1e30, 1, 1] * 100)
    assert_near(mean(lambda x: x.mean(), data, (0, 4)), np.float64(12 / 6))


def test_a_person_counts_once_with_the_mean_of_their_rows():
    people = np.random.default_rng(0).permutation(np.minimum(np.arange(600), 299))
    found = mean(lambda x: x.mean(), np.float32(people == 299), (0, 1), people=people.astype(str))
    assert_near(found, np.float64(1 / 300))
    assert found.noise == pytest.approx(2 * mean(lambda x: x.mean(), Y, (0, 1)).noise)


def test_the_noise_is_that_of_the_gaussian_mechanism_for_all_numbers_together():
    found = [mean(lambda x: x, np.zeros((10, 2500)), (-2, 2), 1.0) for _ in range(2)]
    assert not np.any(found[0].value == found[1].value)
    value, noise = found[0]
    assert stats.kstest(value / noise, "norm").pvalue > 1e-6
    # One example moves the mean by 2 / 10 in each of 2500 entries. Balle and Wang give the delta.
    shift = 0.2 * 50 / float(noise[0])
    delta = stats.norm.cdf(shift / 2 - 1 / shift) - np.e * stats.norm.cdf(-shift / 2 - 1 / shift)
    assert 0.9e-5 < delta <= 1e-5


@pytest.mark.parametrize(
    ("f", "data", "bounds", "message"),
    [
        (lambda x: x.std(0), X, (0, 1), "mixes its examples"),
        (lambda x: 1j * x, X, (0, 1), "real numbers"),
        (lambda x: None, X, (0, 1), "real numbers"),
        (lambda x: x, X, (0, [1, 2]), "bounds must be"),
        (lambda x: x, X, 1, "bounds must be"),
        (lambda x: x, X, (1, 0), "low below high"),
        (lambda x: x, X, (0, np.inf), "finite"),
        (lambda x: x, X[:0], (0, 1), "must have rows"),
        (lambda x: x, (X, Y[:5]), (0, 1), "must have 600 rows"),
    ],
    ids=range(9),
)
def test_bad_input_is_an_error_and_costs_nothing(f, data, bounds, message):
    budget = ox.Budget(1.0, 1e-5)
    with pytest.raises((TypeError, ValueError), match=f"Budget.mean: .*{message}"):
        budget.mean(f, data, bounds=bounds, epsilon=0.5)
    assert budget.epsilon_spent == 0
