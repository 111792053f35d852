"""The smallest run, for the tests that count its steps."""

import functools
import os
import warnings

import jax
import numpy as np
import optax

import optix_ops as ox
from tests.privacy.checked import make_plan

X = np.arange(60, dtype=np.float32)
W = np.zeros((), np.float32)


def init(plan, key=None):
    return plan.optimizer(optax.identity(), key=key).init(W)


@functools.cache
def step_of(bands):
    plan = make_plan(bands=bands)
    tx, grad = plan.optimizer(optax.identity()), plan.clipped_grad(lambda w, x: w * x.mean())
    return jax.jit(lambda state, batch: tx.update(grad(W, batch), state)[1])


def train(batches, state):
    bands = len(state.noise_memory.band_weights) if state.noise_memory else 1
    return functools.reduce(step_of(bands), batches, state)


def take(plan, state, steps=None, data=X):
    return train(plan.load(data, state)[:steps], state)


def covered(plan, state):
    """How many chances the report counts."""
    return getattr(plan.dp_event(state), "count", 0)


def epsilon_of(steps, **changes):
    return make_plan(steps=steps, **changes).epsilon


def in_a_forked_child(f):
    with warnings.catch_warnings(action="ignore"):  # JAX warns of any fork.
        child = os.fork()
    if not child:
        code = 2
        try:
            f()
            code = 0
        except ox.RefusedError:
            code = 1
        finally:
            os._exit(code)
    return ["works", "is refused", "fails"][os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])]
