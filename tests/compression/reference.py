"""Both optimizers in NumPy float64, and what the tests of this folder share."""

import chex
import jax
import numpy as np
import optax

# What `reference_local_steps` works out by hand.
INNER = optax.chain(optax.clip_by_global_norm(40), optax.adamw(0.05, b2=0.99, weight_decay=0.1))
OUTER = optax.sgd(0.7, 0.5, nesterov=True)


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


def assert_close(actual, expected, tolerance=2e-6):
    """Equal up to float32 rounding, for numbers of about 1."""
    actual, expected = jax.device_get((actual, expected))
    chex.assert_trees_all_equal_shapes(actual, expected)
    chex.assert_trees_all_close(actual, expected, rtol=tolerance, atol=tolerance)


def mesh_of(axis_type, **sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])]).reshape([*sizes.values()])
    kinds = (getattr(jax.sharding.AxisType, axis_type),) * len(sizes)
    return jax.sharding.Mesh(devices, tuple(sizes), axis_types=kinds)


def reference_message(e, sparsity):
    """What one worker sends of a leaf: in each chunk, the signs of the largest times their mean."""
    chunk = next((n for n in (256, 512, 1024, 2048) if n * (1 - sparsity) >= 8), 4096)
    flat, sent = e.ravel(), np.zeros(e.size)
    for start in range(0, e.size, chunk):
        x = flat[start : start + chunk]
        chosen = np.argsort(-np.abs(x), kind="stable")[: max(1, round(len(x) * (1 - sparsity)))]
        if len(chosen := chosen[np.abs(x[chosen]) > np.abs(x).max() / 64]):
            scale = float(np.abs(x[chosen]).mean().astype(jax.numpy.bfloat16))
            sent[start + chosen] = np.sign(x[chosen]) * scale
    return sent.reshape(e.shape)


def reference_local_steps(params, all_grads, *, every, sparsity, decay, min_size):
    """Yields the copies, the anchor and `e` after each step, with `INNER` and `OUTER`."""
    workers = len(next(iter(all_grads[0].values())))
    anchor = {name: np.array(x, np.float64) for name, x in params.items()}
    p = {name: np.stack([x] * workers) for name, x in anchor.items()}
    m, v, e = ({name: np.zeros_like(x) for name, x in p.items()} for _ in range(3))
    trace, counts = dict.fromkeys(p, 0.0), np.zeros(workers)
    for t, grads in enumerate(all_grads, 1):
        for w in range(workers):
            norm = np.sqrt(sum(np.sum(g[w].astype(np.float64) ** 2) for g in grads.values()))
            if not np.isfinite(norm):
                continue
            counts[w] += 1
            for name in p:
                g = grads[name][w].astype(np.float64) * min(1, 40 / norm)
                m[name][w] = 0.9 * m[name][w] + 0.1 * g
                v[name][w] = 0.99 * v[name][w] + 0.01 * g**2
                root = np.sqrt(v[name][w] / (1 - 0.99 ** counts[w])) + 1e-8
                p[name][w] -= 0.05 * (m[name][w] / (1 - 0.9 ** counts[w]) / root + 0.1 * p[name][w])
        for name in p if t % every == 0 else ():
            sent = e[name] = decay * e[name] + anchor[name] - p[name]
            if sparsity and anchor[name].size >= min_size:
                sent = np.stack([reference_message(own, sparsity) for own in e[name]])
            e[name] = e[name] - sent
            trace[name] = 0.5 * trace[name] + sent.mean(axis=0)
            anchor[name] = anchor[name] - 0.7 * (sent.mean(axis=0) + 0.5 * trace[name])
            p[name][:] = anchor[name]
        yield jax.tree.map(np.array, (p, anchor, e))
