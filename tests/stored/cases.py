"""The checkpoints that must keep opening. `python -m tests.stored.cases` saves those that are new.

A saved file never changes. If a state must change, give its case a new name, and move the old one
to `test_migrate.py`.
"""

import functools
import pathlib

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax

import optix_ops as ox

FOLDER = pathlib.Path(__file__).parent
PARAMS = {"b": np.float32([[0.5, -1, 0, 2]]), "w": np.float32(np.arange(12).reshape(3, 4) / 6 - 1)}
X = np.float32(np.arange(12).reshape(4, 3) % 5 - 2)
DATA = np.float32(np.arange(120).reshape(40, 3) % 7 - 3)
SETTINGS = {"batch_size": 4, "clip_norm": 1.0, "delta": 1e-5, "noise_multiplier": 2.0, "steps": 9}
EXAMPLES = {"num_examples": 40}
BANDS_AND_PEOPLE = {"num_people": 13, "rows_per_person": 2, "bands": 3}
COMPRESSION = {"sparsity": (0.5, 0.75), "rampup_steps": 4, "min_size": 8}


def loss(params, x):
    return jnp.mean(jnp.sin(x @ params["w"] + params["b"]))


def split_loss(split, x):
    return loss(ox.merge_weight_norm(split), x)


def make_plan(**settings):
    return ox.PrivacyPlan(**SETTINGS | settings)


def load(plan, state):
    people = np.arange(40) % 13 if plan.num_people else None
    return plan.load(DATA, state, people=people, multiple_of=1)


def checked(settings):
    """A checked run's optimizer, gradient and loader. The key pins its batches, draws and noise."""
    plan = make_plan(**settings)
    grad = plan.clipped_grad(lambda p, x, key: loss(p, x + jax.random.normal(key, x.shape)))
    inner = plan.corrected_adam(0.1) if "clip_quantile" in settings else optax.sgd(0.1, 0.9)
    return (
        plan.optimizer(inner, key=0),
        grad,
        lambda state: load(make_plan(**settings), state)[0],  # As a new process does.
    )


CLIPPED = ox.clipped_grad(loss, 1.0)
CASES = {
    "decayed_adagrad": (ox.decayed_adagrad(optax.linear_schedule(0.1, 0, 9)), jax.grad(loss)),
    "decayed_adagrad_lazy_4": (
        ox.decayed_adagrad(optax.linear_schedule(0.1, 0, 9), lazy=True),
        ox.sparse_grad(lambda p, x: loss(p | {"w": p["w"][np.array([0, 2, 2])]}, x)),
    ),
    "scale_by_decayed_adagrad": (ox.scale_by_decayed_adagrad(), jax.grad(loss)),
    "heavy_ball": (ox.heavy_ball(0.1, 0.9, 0.01), jax.grad(loss)),
    "dgc_momentum": (ox.dgc_momentum(0.1, workers=2, **COMPRESSION), ox.local_grad(loss, 2)),
    "scale_by_dgc": (ox.scale_by_dgc(**COMPRESSION), jax.grad(loss)),
    "local_steps_4": (
        ox.local_steps(
            optax.adamw(0.1),
            2,
            every=1,
            sparsity=0.75,
            outer=optax.sgd(0.7, 0.9),
            decay=0.95,
            min_size=8,
        ),
        ox.local_grad(loss, 2, replicas=True),
    ),
    "privatize_3": (ox.privatize(1.0, 2.0, 4), CLIPPED),
    "dpsgd_3": (ox.dpsgd(0.1, 1.0, 2.0, 4, momentum=0.9), CLIPPED),
    "dpadam_3": (ox.dpadam(0.1, 1.0, 2.0, 4), CLIPPED),
    "split_weight_norm": (ox.heavy_ball(0.1, 0.9), jax.grad(split_loss)),
    "checked_3": checked(EXAMPLES),
    "checked_metrics_3": checked(EXAMPLES | {"metrics": {"loss": (-1, 1)}, "clip_quantile": 0.5}),
    "checked_bands_people_3": checked(BANDS_AND_PEOPLE),
    "checked_redrawn_3": checked(EXAMPLES | {"bands": 3, "store_noise": False}),
}


def start(name):
    params = PARAMS
    if name == "split_weight_norm":
        params = ox.split_weight_norm(params, {"b": False, "w": True})
    if name == "local_steps_4":
        params = ox.replicate(params, 2)
    return {"params": params, "state": CASES[name][0].init(params)}


def step(name, run):
    _, _, *load = CASES[name]
    return step_on(name, run, load[0](run["state"]) if load else X)


@jax.jit(static_argnums=0)
def step_on(name, run, batch):
    tx, grad, *_ = CASES[name]
    if isinstance(batch, ox.Batch):
        grad = functools.partial(grad.at(run["state"]), key=jax.random.key(0))
    updates, state = tx.update(grad(run["params"], batch), run["state"], run["params"])
    return {"params": optax.apply_updates(run["params"], updates), "state": state}


if __name__ == "__main__":
    for name in CASES:
        if not (path := FOLDER / f"{name}.msgpack").exists():
            saved = step(name, step(name, start(name)))
            both = {"saved": saved, "next": step(name, saved)}
            path.write_bytes(flax.serialization.to_bytes(both))
