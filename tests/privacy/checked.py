"""A small checked run, with NumPy's answer beside it. As a script it runs in several processes."""

import functools
import pathlib
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

import optix_ops as ox
from tests.privacy.reference import normal

SETTINGS = {"num_examples": 60, "batch_size": 12, "clip_norm": 1.0, "delta": 1e-5}
PARAMS = {"b": normal(1, 4), "w": normal(6, 4) / 2}
DATA = normal(60, 6), normal(60, 4)
KEY = jax.random.key(5)
# A compiled program raises JAX's own error at first, and ValueError once it has run before.
REFUSED = (ValueError, TypeError, jax.errors.JaxRuntimeError)


def make_plan(**changes):
    return ox.PrivacyPlan(**SETTINGS | {"noise_multiplier": 2.0, "steps": 4} | changes)


def loss(params, batch, key=None):
    x, y = batch
    if key is not None:
        x = x * jax.random.bernoulli(key, 0.8, x.shape)
    return jnp.mean(jnp.sum((x @ params["w"] + params["b"] - y) ** 2, 1)) / 2


def optimizer(plan=None, key=3):
    return (plan or make_plan()).optimizer(optax.sgd(0.1, 0.9), key=key)


# Compiled once, for all tests. The gradient has dropout, under a key that never changes.
GRAD = jax.jit(functools.partial(make_plan().clipped_grad(loss), key=KEY))
UPDATE = jax.jit(optimizer().update)


def add(*grads):
    return functools.reduce(functools.partial(jax.tree.map, jnp.add), grads)


def rows(batch, index):
    return jax.tree.map(lambda x: x[index], batch)


def opened(batch):
    """A batch's data and mask."""
    return ox.reveal((batch.data, batch.mask))


def on_four_devices(tree):
    """There a compiled step cannot raise."""
    return jax.device_put(tree, NamedSharding(jax.make_mesh((4,), ("data",)), PartitionSpec()))


def train(batches, state, params=PARAMS, grad=GRAD, update=UPDATE):
    for batch in batches:
        updates, state = update(grad(params, batch), state, params)
        params = optax.apply_updates(params, updates)
    return params, state


def start(key=3):
    """A first state, and its batches."""
    state = optimizer(key=key).init(PARAMS)
    return state, make_plan().load(DATA, state)


@functools.cache
def straight():
    """The parameters and the state that every right use must give."""
    state, batches = start()
    return jax.device_get(train(batches, state))


class Source:
    """`DATA`, one example at a time."""

    def __init__(self):
        self.read = []

    def __len__(self):
        return len(DATA[0])

    def __getitem__(self, i):
        self.read.append(i)
        return DATA[0][i], DATA[1][i]


def refusal_of(data, state, budget=None):
    try:
        make_plan(batch_size=40, budget=budget).load(data, state)
    except ox.RefusedError as error:
        return str(error)
    return ""


def main(folder):
    """A run with a key, which one process can repeat; and one without, on which both must agree."""
    mesh, rank = jax.make_mesh((2,), ("data",)), jax.process_index()
    sharded, replicated = (NamedSharding(mesh, PartitionSpec(*s)) for s in (["data"], []))
    params, source = jax.device_put(PARAMS, replicated), Source()
    # Room for two runs and a small mean.
    room = make_plan(batch_size=40, steps=9).epsilon
    budget = ox.Budget(room, 1e-5, pathlib.Path(folder) / "ledger")

    def run(data, key):
        plan = make_plan(batch_size=40, budget=budget)
        tx = optimizer(plan, key)
        first = tx.init(params)
        local = plan.load(data, first)
        source.read.clear()
        batches = [jax.make_array_from_process_local_data(sharded, batch) for batch in local]
        last, state = train(batches, first, params, update=jax.jit(tx.update))
        _, refused = train(batches[:1], state, last, update=jax.jit(tx.update))
        return last, plan.epsilon_spent(state), refused.refusal

    secret_params, epsilon, refusal = run(DATA, None)
    keyed_params, _, _ = run(source, 3)
    tx = optimizer(make_plan(batch_size=40), None)
    init, state = jax.jit(tx.init), tx.init(PARAMS)
    order = np.random.default_rng(rank).permutation(60)
    np.savez(
        pathlib.Path(folder) / f"{rank}.npz",
        read=source.read,
        run_ids=[state.run_id, *(init(p).run_id for p in (params, params, PARAMS, PARAMS))],
        epsilon=epsilon,
        refusal=refusal,
        secret_w=secret_params["w"],
        mean=budget.mean(lambda b: b[0].mean(0), DATA, bounds=(-1, 1), epsilon=0.1).value,
        no_room=refusal_of(DATA, state, budget).rpartition("says: ")[2],
        shuffled=refusal_of(tuple(x[order] for x in DATA), state),
        other_state=refusal_of(DATA, optimizer(make_plan(batch_size=40), rank).init(PARAMS)),
        **keyed_params,
    )


if __name__ == "__main__":
    main(sys.argv[1])
