"""The recipe of docs/local-steps.md for a death, in the processes of test_processes.py.

Of three, the last kills itself between two rounds. Started again, two take up what was saved.
"""

import os
import pathlib
import pickle
import signal
import sys

import jax
import optax

import optix_ops as ox
from tests.compression.reference import INNER, OUTER, normal
from tests.compression.two_processes_local_steps import PARAMS, SETTINGS, SHAPES, loss

GRADS = [normal(t + 1, SHAPES, (3,)) for t in range(9)]
DIES_AFTER = 4


def main(folder):
    count, rank = jax.process_count(), jax.process_index()
    mesh = jax.make_mesh((count,), ("workers",))
    tx = ox.local_steps(INNER, mesh, outer=OUTER, **SETTINGS)
    grad = ox.local_grad(loss, mesh, replicas=True)

    @jax.jit
    def step(params, state, batch):
        updates, state = tx.update(grad(params, batch), state, params)
        return optax.apply_updates(params, updates), state

    report = {}
    if saved := [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("survivor_*"))]:
        copies, states = map(list, zip(*saved, strict=True))
        params, state = ox.resize_local_steps_state(states, copies, mesh)
        report["resumed with"] = jax.device_get(ox.shared_params(state, params))
    else:
        params = ox.replicate(PARAMS, mesh)
        state = tx.init(params)

    for t in range(int(state.count), len(GRADS)):
        if rank == 2 and t == DIES_AFTER:
            os.kill(os.getpid(), signal.SIGKILL)
        batch = jax.tree.map(lambda x: x[:count], GRADS[t])
        try:
            params, state = jax.block_until_ready(step(params, state, batch))
        except (jax.errors.JaxRuntimeError, ValueError):
            (folder / f"survivor_{rank}").write_bytes(pickle.dumps(ox.survivor(params, state)))
            os._exit(0)

    report["count"], report["model"] = jax.device_get((state.count, ox.shared_params(state)))
    report["own copy"] = ox.survivor(params, state)[0]
    (folder / f"report_{rank}").write_bytes(pickle.dumps(report))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
