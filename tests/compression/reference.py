"""Deep Gradient Compression in NumPy float64, and what the tests of this folder share."""

import chex
import jax
import numpy as np


def reference_step(
    t, params, grads, u, v, *, learning_rate, momentum=0.9, nesterov=False, sparsity=(0.999,),
    rampup_begin_step=0, rampup_steps=1, min_size=16384, weight_decay=0.0, weight_decay_mask=None,
    clip_norm=None,
):  # fmt: skip
    """The new parameters, `u` and `v`. All are dicts, and all but `params` have a worker axis."""
    params, grads, u, v = jax.tree.map(lambda x: np.array(x, np.float64), (params, grads, u, v))
    workers = len(next(iter(grads.values())))
    rate = float(learning_rate(t)) if callable(learning_rate) else learning_rate
    total = {name: np.zeros(p.size) for name, p in params.items()}
    for w in range(workers):
        norm = np.sqrt(sum(np.sum(g[w] ** 2) for g in grads.values()))
        scale = 1 if clip_norm is None else min(1, clip_norm * np.sqrt(workers) / norm)
        for name, p in params.items():
            decays = weight_decay_mask is None or weight_decay_mask[name]
            g = (scale * grads[name][w] + decays * weight_decay * p).ravel()
            own_u, own_v = u[name].reshape(workers, -1)[w], v[name].reshape(workers, -1)[w]
            own_u[:] = momentum * own_u + g
            own_v += g + momentum * own_u if nesterov else own_u
            sent = np.arange(p.size)
            if t >= rampup_begin_step and p.size >= min_size:
                stage = (t - rampup_begin_step) * len(sparsity) // rampup_steps
                k = max(1, round(p.size * (1 - sparsity[min(stage, len(sparsity) - 1)])))
                sent = np.argsort(-np.abs(own_v), kind="stable")[:k]
                own_u[sent] = 0
            total[name][sent] += own_v[sent]
            own_v[sent] = 0
    new = {name: p - rate * total[name].reshape(p.shape) / workers for name, p in params.items()}
    return new, u, v


def normal(seed, shapes, front=()):
    """A dict of float32 arrays with these shapes, each with `front` before it."""
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(front + shape, np.float32) for name, shape in shapes.items()}


def assert_close(actual, expected):
    """Equal up to float32 rounding, for numbers of about 1."""
    actual, expected = jax.device_get((actual, expected))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=1e-5, atol=5e-6)


def mesh_of(axis_type, **sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])]).reshape([*sizes.values()])
    kinds = (getattr(jax.sharding.AxisType, axis_type),) * len(sizes)
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=kinds)
