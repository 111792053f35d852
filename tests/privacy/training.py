"""A short private run, on one device, on a mesh, or as a script in several processes."""

import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import optix_ops as ox
from tests.privacy.reference import normal, tokens

PARAMS = {"b": normal(32), "table": normal(64, 32) / 3, "w": normal(32, 32) / 6}
DATA = tokens(100, 3, below=64)
PLAN = ox.PrivacyPlan(
    num_examples=100, batch_size=10, clip_norm=1.0, delta=1e-5, noise_multiplier=2.0, steps=3
)


def loss(params, ids):
    hidden = jnp.tanh(params["table"][ids] @ params["w"] + params["b"][None, None])
    return jax.nn.logsumexp(hidden @ params["table"].T, 2).mean()


def optimizer(key):
    return optax.chain(PLAN.privatize(key), optax.sgd(0.1, 0.9))


def step_of(tx, grad):
    @jax.jit
    def step(params, state, ids, mask):
        updates, state = tx.update(grad(params, ids, mask=mask), state, params)
        return optax.apply_updates(params, updates), state

    return step


def train(step, params, state, mesh=None):
    """The last parameters and state, and the step as it was compiled."""
    compiled = None
    for indices, mask in PLAN.batches(state, multiple_of=4):
        batch = DATA[indices], mask
        if mesh:
            batch = jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))
        compiled = compiled or step.lower(params, state, *batch).compile()
        params, state = step(params, state, *batch)
    return params, state, compiled


if __name__ == "__main__":
    mesh, tx = jax.make_mesh((2,), ("data",)), optimizer(None)
    params = jax.device_put(PARAMS, NamedSharding(mesh, PartitionSpec()))
    params, state, _ = train(step_of(tx, PLAN.clipped_grad(loss)), params, tx.init(params), mesh)
    path = pathlib.Path(sys.argv[1]) / f"{jax.process_index()}.npz"
    np.savez(path, key=state[0].key, epsilon=PLAN.epsilon_spent(state), **params)
