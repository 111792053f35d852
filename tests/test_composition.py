"""The parts of the library, used together. Compression's share is in compression/."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.privacy.reference import assert_close, clipped_sum, each_gradient, norm, normal, wide
from tests.weight_norm import reference as weight_norm


def test_weight_normalization_under_clipping():
    def loss(split, x):
        return jnp.sum((x @ ox.merge_weight_norm(split)) ** 2) / 2

    v, g, x = normal(20, 30), normal(1, 30), normal(6, 20)
    kernel = weight_norm.weight(v, g)
    gradients = [weight_norm.gradients(v, g, np.outer(row, row @ kernel)) for row in wide(x)]
    bound = np.median(list(map(norm, gradients)))
    actual = jax.jit(ox.clipped_grad(loss, bound))(ox.WeightNormed(v, g), x)
    assert_close(actual, clipped_sum(gradients, bound), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("level", [-1, 0])
def test_a_ragged_recurrence_with_a_document_as_the_unit_of_privacy(level):
    def cell(w, h, row):
        return jnp.tanh(h @ w["h"] + row @ w["x"])

    def loss(w, batch):
        documents = ox.ragged.from_padded(*batch)
        _, ys = ox.ragged.scan(lambda *a: (cell(w, *a),) * 2, jnp.zeros(24), documents, level=level)
        return jnp.sum(ox.ragged.pool(ys, "sum", level=0) ** 2)

    def by_loops(w, document):
        """The same loss, on a document of three pieces with at most two rows each."""
        (rows,), ((pieces,), (lengths,)) = document
        total = h = jnp.zeros(24)
        for i, j in np.ndindex(3, 2):
            h = jnp.zeros(24) if level == -1 and j == 0 else h
            is_real = (i < pieces) & (j < lengths[i])
            h = jnp.where(is_real, cell(w, h, jnp.nan_to_num(rows[i, j])), h)
            total += is_real * h
        return jnp.sum(total**2)

    w, rows = {"h": normal(24, 24) / 6, "x": normal(30, 24) / 6}, normal(4, 3, 2, 30)
    lengths = np.array([3, 1, 0, 2]), np.array([[2, 0, 1], [1, 0, 0], [0, 0, 0], [2, 2, 0]])
    rows[np.arange(2) >= lengths[1][..., None]] = np.nan
    gradients = each_gradient(by_loops, w, (rows, lengths))
    bound = np.median(list(map(norm, gradients)))
    actual = jax.jit(ox.clipped_grad(loss, bound))(w, (rows, lengths))
    assert_close(actual, clipped_sum(gradients, bound))


def decayed_adagrad(p, g, m, v, t):
    v = 0.95 * v + 0.05 * g**2
    return p - 0.1 * g / (np.sqrt(v) + 1e-6), m, v


def heavy_ball(p, g, m, v, t):
    m = 0.9 * m - 0.1 * (g + 0.01 * p)
    return p + m, m, v


def adamw(p, g, m, v, t):
    m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
    return p - 0.1 * (m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-8) + 0.01 * p), m, v


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("optimizer", "reference"),
    [
        (ox.decayed_adagrad(0.1), decayed_adagrad),
        (ox.heavy_ball(0.1, 0.9, 0.01), heavy_ball),
        (optax.adamw(0.1, b2=0.99, weight_decay=0.01), adamw),
    ],
    ids=["decayed_adagrad", "heavy_ball", "adamw"],
)
def test_privatize_in_front_of_an_optimizer(optimizer, reference):
    private, x = ox.privatize(2.0, 0.5, 6, key=0), normal(6, 4)
    tx, grad = optax.chain(private, optimizer), ox.clipped_grad(lambda w, x: (x @ w) ** 2 / 2, 2.0)

    @jax.jit
    def step(w, state):
        noise, _ = private.update(ox.Clipped(jnp.zeros(4), 2.0), state[0])
        updates, state = tx.update(grad(w, x), state, w)
        return w + updates, state, noise

    w = normal(4)
    state, p, m, v = tx.init(w), wide(w), 0, 0
    for t in range(1, 6):
        w, state, noise = step(w, state)
        (total,) = clipped_sum([[row * (row @ p)] for row in wide(x)], 2.0)
        p, m, v = reference(p, total / 6 + wide(noise), m, v, t)
        np.testing.assert_allclose(w, p, atol=1e-5)
