"""A short private run, on one device, on a mesh, or as a script in several processes."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import optix_ops as ox
from tests.privacy.reference import normal, seeded_system, tokens

PARAMS = {"b": normal(32), "table": normal(64, 32) / 3, "w": normal(32, 32) / 6}
DATA = tokens(100, 3, below=64)


def make_plan():
    return ox.PrivacyPlan(
        num_examples=100, batch_size=10, clip_norm=1.0, delta=1e-5, noise_multiplier=2.0, steps=3
    )


TX = make_plan().optimizer(optax.sgd(0.1, 0.9))


def loss(params, ids):
    hidden = jnp.tanh(params["table"][ids] @ params["w"] + params["b"][None, None])
    return jax.nn.logsumexp(hidden @ params["table"].T, 2).mean()


def step_of(grad):
    @jax.jit
    def step(params, state, batch):
        updates, state = TX.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(step, params, mesh=None):
    """The last parameters, and the step as it was compiled. Each process draws other secrets."""
    plan, compiled = make_plan(), None
    with seeded_system(jax.process_index()):
        state = TX.init(params)
        batches = plan.load(DATA, state, multiple_of=4)
    for batch in batches:
        if mesh:
            sharding = NamedSharding(mesh, PartitionSpec("data"))
            batch = jax.make_array_from_process_local_data(sharding, batch)
        compiled = compiled or step.lower(params, state, batch).compile()
        params, state = step(params, state, batch)
    assert plan.epsilon_spent(state) == plan.epsilon
    return params, compiled


if __name__ == "__main__":
    mesh = jax.make_mesh((2,), ("data",))
    params = jax.device_put(PARAMS, NamedSharding(mesh, PartitionSpec()))
    params, _ = train(step_of(make_plan().clipped_grad(loss)), params, mesh)
    path = pathlib.Path(sys.argv[1]) / f"{jax.process_index()}.npz"
    np.savez(path, key=ox.privatize(1.0, 1.0, 1).init(params).key, **params)
