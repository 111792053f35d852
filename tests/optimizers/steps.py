"""Runs an optimizer over a given sequence of gradients."""

import jax
import optax


def run(tx, params, grads, **fields):
    """Each step's parameters and updates, and the last state, from a state with `fields` set."""

    def step(carry, grad):
        params, state = carry
        updates, state = tx.update(grad, state, params)
        params = optax.apply_updates(params, updates)
        return (params, state), (params, updates)

    @jax.jit
    def loop(params, grads):
        state = optax.tree.set(tx.init(params), **fields)
        (_, state), (history, updates) = jax.lax.scan(step, (params, state), grads)
        return history, updates, state

    return jax.device_get(loop(params, grads))
