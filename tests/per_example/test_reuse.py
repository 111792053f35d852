"""A normalized or penalized layer takes its product once, and computes what it did before."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.privacy.reference import (
    assert_close,
    check_against_loop,
    clipped_sum,
    each_gradient,
    normal,
    wide,
)

V, X = normal(128, 96) / 11, normal(5, 2, 128)
GAINS = normal(1, 96)


def lengths(v, axis):
    return jnp.linalg.norm(v, axis=axis, keepdims=True)


def by_rows(v, x):
    """As Equinox writes a layer: the weight comes first, and has its outputs first."""
    return jax.vmap(lambda row: (v / lengths(v, 1)) @ row)(x[0])[None]


LAYERS = {
    "scaled and divided": (V, lambda v, x: x @ (-2 * v / lengths(v, 0))),
    "split": (V, lambda v, x: x @ ox.weight_norm(v, GAINS)),
    "penalized": (V, lambda v, x: x @ v + jnp.sum(v**2) / 100),
    "weight first": (V.T, by_rows),
}


def loss_of(layer):
    return lambda v, x: jnp.sum(jnp.sin(layer(v, x)) * normal(1, 2, 96))


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_and_the_norms_share_one_product(name):
    v, layer = LAYERS[name]
    program = jax.jit(ox.clipped_grad(loss_of(layer), 1.0)).lower(v, X).compile()
    assert len(re.findall(r"f32\[(10,96|96,10)\]\S* dot\(", program.as_text())) == 1


@pytest.mark.sweep
@pytest.mark.parametrize("name", LAYERS)
def test_the_gradient_is_that_of_a_loop(name):
    v, layer = LAYERS[name]
    assert check_against_loop(loss_of(layer), v, X) == {"<root>": "factors"}


def by_largest(v, x):
    v = v / jax.lax.stop_gradient(jnp.abs(v).max(0, keepdims=True))
    return x @ (v / lengths(v, 0))


def looked_up(v, x):
    return ox.weight_norm(v, normal(128, 1))[x.argmax(-1)]


@pytest.mark.parametrize(
    "layer",
    [
        LAYERS["split"][1],
        *(pytest.param(x, marks=pytest.mark.slow) for x in (by_largest, looked_up)),
    ],
)
def test_a_direction_of_any_size_has_its_gradient(layer):
    loss = loss_of(layer)
    gradients = each_gradient(loss, V, X)
    grad = jax.jit(ox.clipped_grad(loss, 1e30))
    for size in 2.0**-80, 2.0**-64, 2.0**60, 2.0**90:
        found = wide(grad(V * np.float32(size), X).value) * size
        assert_close(found, clipped_sum(gradients, 1e30))


def test_a_scale_for_each_input_stays_in_the_product():
    def loss(v, x):
        return jnp.sum(jnp.sin(x @ (v * normal(128, 1) * normal(1, 128)))) + jnp.sum(v**2) / 100

    # Square, so that either scale would fit the outputs.
    assert check_against_loop(loss, normal(128, 128) / 11, X) == {"<root>": "factors"}


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row_alone(bad):
    def loss_of_first_row(v, x):
        return jnp.sum(jnp.tanh(x @ (v / lengths(v, 0)))[:, 0])

    x = X.copy()
    x[1, 0, 7] = x[2, 1, 7] = bad
    losses, _ = jax.jit(ox.clipped_value_and_grad(loss_of_first_row, 1.0))(V, x)
    weight = V / np.linalg.norm(np.float64(V), axis=0)
    expected = np.tanh(X[:, 0] @ weight).sum(1)
    expected[1] = np.nan
    np.testing.assert_allclose(losses, expected, rtol=1e-5, atol=1e-5)
