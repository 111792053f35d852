"""An example's weight applies after clipping, and cannot carry it over the bound."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.privacy.checked import make_plan, opened
from tests.privacy.reference import normal

WEIGHTS = np.float32([1, 10, 50, -3, np.nan, np.inf, 0, 2.5, 1e-12, 5])
FACTORS = np.array([0.1, 1, 1, 0, 0, 1, 0, 0.25, 1e-13, 0.5])
W = jnp.zeros((32, 32))


def loss(w, batch):
    """Each example's gradient is the outer product of its two vectors."""
    return jnp.einsum("bi,ij,bj->", batch[0], w, batch[1])


def weighted(clip_norm=1.0, **options):
    return ox.clipped_grad(loss, clip_norm, weight=lambda b: b[2], max_weight=10, **options)


def expected(a, b, factors, automatic=False):
    each = np.float64(a)[:, :, None] * np.float64(b)[:, None]
    norms = np.linalg.norm(each, axis=(1, 2))
    scales = 1 / (norms + 0.01) if automatic else np.minimum(1, 1 / norms)
    return np.tensordot(scales * factors, each, 1)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"automatic": True}, {"microbatch_size": 4}])
def test_weights_scale_the_clipped_gradients_of_any_size(options):
    # Within the bound, above it, and so large that they are built one by one.
    grad, b = jax.jit(weighted(**options)), normal(10, 32, seed=1)
    for size in 1e-3, 1, 1e25:
        a = np.float32(size * normal(10, 32))
        sums = expected(a, b, FACTORS, options.get("automatic", False))
        np.testing.assert_allclose(grad(W, (a, b, WEIGHTS)).value, sums, atol=1e-6)


def test_an_example_that_is_not_finite_adds_nothing_whatever_its_weight():
    a, b = np.full((10, 32), np.nan, np.float32), normal(10, 32)
    assert not jax.jit(weighted())(W, (a, b, WEIGHTS)).value.any()


def test_a_person_has_the_mean_weight_of_their_rows():
    a, ids = np.ones((60, 32), np.float32), np.arange(60) % 25
    weights = np.linspace(0, 20, 60, dtype=np.float32)
    plan = make_plan(num_examples=None, num_people=25, rows_per_person=3)
    batch = plan.load((a, a, weights), plan.optimizer(optax.sgd(1)).init(W), people=ids)[0]
    (_, _, taken), mask = opened(batch)
    factors = (np.minimum(taken / 10, 1) * mask).sum(1) / np.maximum(mask.sum(1), 1)
    np.testing.assert_allclose(jax.jit(weighted())(W, batch).value, factors.sum() / 32, rtol=1e-5)


def test_a_weight_that_reads_the_other_examples_is_an_error():
    labels, plan = jnp.arange(60) % 3, make_plan()
    batch = plan.load(labels, plan.optimizer(optax.sgd(1)).init(W))[0]
    grad = plan.clipped_grad(
        lambda w, y: jnp.mean(w.sum() * y),
        weight=lambda y: jnp.mean(y[:, None] != labels[None], 1),
        max_weight=1,
    )
    with pytest.raises(ValueError, match=r"weight=.*one row for each example"):
        jax.eval_shape(grad, W, batch)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight": len}, "go together, got only weight="),
        ({"max_weight": 1}, "go together, got only max_weight="),
        ({"weight": WEIGHTS, "max_weight": 1}, "weight must be a function"),
        ({"weight": len, "max_weight": 0}, "max_weight must be a finite number"),
        ({"weight": len, "max_weight": np.nan}, "max_weight must be a finite number"),
        ({"weight": lambda b: b[0], "max_weight": 1}, "weight must return one real number"),
        ({"weight": lambda b: None, "max_weight": 1}, "weight must return one real number"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(ox.clipped_grad(loss, 1.0, **options), W, (normal(2, 32), normal(2, 32)))
