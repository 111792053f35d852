"""Every `init` takes `jax.ShapeDtypeStruct`s, as Optax's do, and gives the state of real arrays."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import optix_ops as ox

PARAMS = {"w": jnp.ones((4, 2), jnp.bfloat16), "b": jnp.ones(3), "z": jnp.ones(2, jnp.complex64)}
PRIVATE = {"clip_norm": 1.0, "noise_multiplier": 2.0, "batch_size": 5}


def plan(**options):
    return ox.PrivacyPlan(**PRIVATE, num_examples=60, delta=1e-5, steps=6, **options)


OPTIMIZERS = {
    "decayed_adagrad": lambda: ox.decayed_adagrad(0.1),
    "scale_by_decayed_adagrad": ox.scale_by_decayed_adagrad,
    "heavy_ball": lambda: ox.heavy_ball(0.1, 0.9),
    "privatize": lambda: ox.privatize(**PRIVATE, key=0),
    "dpsgd": lambda: ox.dpsgd(0.1, **PRIVATE, momentum=0.9, key=0),
    "dpadam": lambda: ox.dpadam(0.1, **PRIVATE, key=0),
    "plan.optimizer": lambda: plan().optimizer(plan().corrected_adam(0.1), key=0),
    "plan.optimizer with bands": lambda: plan(bands=3).optimizer(optax.adam(0.1), key=0),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_state_is_that_of_real_parameters(name):
    tx = OPTIMIZERS[name]()
    chex.assert_trees_all_equal(
        tx.init(jax.eval_shape(lambda: PARAMS)), tx.init(PARAMS), strict=True
    )


def test_each_init_draws_its_own_run_id_or_key():
    params = jax.ShapeDtypeStruct((3,), np.float32)
    checked, unchecked = plan().optimizer(optax.sgd(0.1)), ox.privatize(**PRIVATE)
    assert not np.array_equal(checked.init(params).run_id, checked.init(params).run_id)
    assert not np.array_equal(unchecked.init(params).key, unchecked.init(params).key)


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_the_state_is_sharded_as_optaxs(axis_type):
    mesh = jax.make_mesh((2,), ("x",), (axis_type,))
    params = jax.ShapeDtypeStruct((4,), "f4", sharding=NamedSharding(mesh, PartitionSpec("x")))
    with jax.set_mesh(mesh):
        states = ox.heavy_ball(0.1, 0.9).init(params), optax.sgd(0.1, 0.9).init(params)
    ours, theirs = (optax.tree.get(state, "trace").sharding for state in states)
    assert ours.is_equivalent_to(theirs, 1)


def test_local_steps_gives_a_state_to_restore_into():
    """Its state holds the parameters' values, so that is abstract too."""
    tx, params = ox.local_steps(optax.adam(0.1), 2, every=2), ox.replicate(PARAMS["w"], 2)
    abstract = tx.init(ox.replicate(jax.eval_shape(lambda: PARAMS["w"]), 2))
    chex.assert_trees_all_equal_shapes_and_dtypes(abstract, tx.init(params))
