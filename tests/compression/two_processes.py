"""One of the two processes of test_processes.py. It saves its results for the test to check."""

import pathlib
import sys

import jax
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optix_ops as ox
from tests.compression.reference import normal

OPTIONS = {"learning_rate": 0.1, "sparsity": (0.99,), "rampup_begin_step": 2, "min_size": 100}
PARAMS = normal(0, {"w": (40, 30), "b": (1, 30)})
STEPS, SAVED_AFTER, BAD_STEP = 8, 4, 5


def batch_at(t):
    batch = normal(t + 1, {"x": (8, 40), "y": (8, 30)})
    if t == BAD_STEP:
        batch["x"][-1, 0] = np.nan
    return batch


def loss(params, batch):
    return ((batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2).mean()


def main(folder):
    import orbax.checkpoint as ocp

    mesh, rank = jax.make_mesh((2,), ("workers",)), jax.process_index()
    tx, grad = ox.dgc_momentum(**OPTIONS, workers=mesh), ox.local_grad(loss, mesh)

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(grad(params, batch), state)
        return optax.apply_updates(params, updates), state

    def run(carry, steps):
        for t in steps:
            own = jax.tree.map(lambda x: np.split(x, 2)[rank], batch_at(t))
            batch = jax.make_array_from_process_local_data(NamedSharding(mesh, P("workers")), own)
            carry = step(*carry, batch)
        return carry

    def write(name, carry):
        leaves = [np.asarray(x.addressable_data(0)) for x in jax.tree.leaves(carry)]
        np.savez(folder / f"{name}_{rank}.npz", *leaves)

    start = jax.device_put(PARAMS, NamedSharding(mesh, P())), tx.init(PARAMS)
    halfway = run(start, range(SAVED_AFTER))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", jax.block_until_ready(halfway))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(folder / "checkpoint", start)
    write("straight", run(halfway, range(SAVED_AFTER, STEPS)))
    write("resumed", run(restored, range(SAVED_AFTER, STEPS)))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
