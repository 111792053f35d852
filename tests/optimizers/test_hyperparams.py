import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.optimizers.steps import run

ARGUMENTS = [
    (ox.decayed_adagrad, "learning_rate"),
    (ox.decayed_adagrad, "decay"),
    (ox.decayed_adagrad, "eps"),
    (ox.heavy_ball, "learning_rate"),
    (ox.heavy_ball, "momentum"),
    (ox.heavy_ball, "weight_decay"),
]
FRACTIONS = [(ox.decayed_adagrad, "decay"), (ox.heavy_ball, "momentum")]


@pytest.mark.parametrize(("build", "name"), ARGUMENTS)
def test_bad_values_are_refused(build, name):
    numbers = [-0.1, np.inf, jnp.array(-1.0), jnp.array(np.nan, jnp.bfloat16)]
    others = ["0.1", None, True, 1j, jnp.array(1j), np.ones(2), jnp.ones(2), jnp.ones(2, "float16")]
    for error, values in (ValueError, numbers), (TypeError, others):
        for value in values:
            with pytest.raises(error, match=f"{build.__name__}: {name} must be .* got"):
                build(**{"learning_rate": 0.1, name: value})


@pytest.mark.parametrize(("build", "name"), FRACTIONS)
def test_a_fraction_is_below_one(build, name):
    with pytest.raises(ValueError, match=f"{name} must be .* below 1, got 1.0"):
        build(0.1, 1.0)


@pytest.mark.parametrize("fraction", [0.999, 0.997])
@pytest.mark.parametrize(("build", "name"), FRACTIONS)
def test_a_fraction_that_injection_rounds_away_is_an_error(build, name, fraction):
    grads = np.ones((3, 2), jnp.bfloat16)
    injected = optax.inject_hyperparams(build)(0.5, fraction)
    message = f"{name} is so near 1 that bfloat16 cannot hold it.*hyperparam_dtype"
    with pytest.raises(ValueError, match=message):
        injected.init(grads[0])
    state = jax.jit(injected.init)(grads[0])
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=message):
        jax.block_until_ready(jax.jit(injected.update)(grads[0], state, grads[0]))
    advised = optax.inject_hyperparams(build, hyperparam_dtype=jnp.float32)(0.5, 0.999)
    chex.assert_trees_all_equal(
        run(advised, grads[0], grads)[1], run(build(0.5, 0.999), grads[0], grads)[1]
    )


@pytest.mark.parametrize("build", [ox.decayed_adagrad, ox.heavy_ball])
def test_injection_into_a_tree_of_real_and_complex_leaves(build):
    grads = {"z": np.full((3, 2), 3 - 4j, np.complex64), "x": np.ones((3, 2), np.float32)}
    params = jax.tree.map(lambda g: g[0], grads)
    injected = optax.inject_hyperparams(build)(0.5, 0.75, 0.125)
    chex.assert_type(injected.init(params).hyperparams["learning_rate"], jnp.complex64)
    updates = run(injected, params, grads)[1]
    chex.assert_trees_all_equal_dtypes(updates, grads)
    expected = run(build(0.5, 0.75, 0.125), params, grads)[1]
    chex.assert_trees_all_close(updates, expected, rtol=1e-6)
