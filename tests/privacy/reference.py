"""Clipping and ChaCha as their formulas say them, in NumPy. Norms and sums are float64."""

import types
from unittest import mock

import jax
import numpy as np

import optix_ops as ox
from optix_ops._privacy._random import _keys

# The margin for rounding takes up to 1e-5 off the gradient of a small layer.
TOLERANCE = 2e-5


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def tokens(*shape, below):
    return np.random.default_rng(shape).integers(below, size=shape, dtype=np.int32)


def wide(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def norm(leaves):
    return np.sqrt(sum(np.sum(np.abs(wide(x)) ** 2) for x in leaves))


def each_gradient(loss, params, batch):
    """For each example, the leaves of the gradient of its loss."""
    grad = jax.jit(jax.grad(loss))
    rows = range(len(jax.tree.leaves(batch)[0]))
    examples = (jax.tree.map(lambda x, i=i: np.asarray(x)[i : i + 1], batch) for i in rows)
    return [list(map(wide, jax.tree.leaves(grad(params, example)))) for example in examples]


def clipped_sum(gradients, bound):
    clipped = [[x * bound / max(norm(leaves), bound) for x in leaves] for leaves in gradients]
    return [sum(column) for column in zip(*clipped, strict=True)]


def assert_close(actual, expected, tolerance=TOLERANCE):
    """Each leaf is within `tolerance` of its own norm, unless it is rounding noise in the tree."""
    floor = 1e-6 * norm(expected)
    for i, (got, wanted) in enumerate(zip(jax.tree.leaves(actual), expected, strict=True)):
        assert got.shape == wanted.shape
        assert norm([wide(got) - wanted]) <= tolerance * norm([wanted]) + floor, f"leaf {i}"


def check_against_loop(loss, params, batch, tolerance=TOLERANCE, **options):
    """Compares, at a bound that clips about half the examples, and returns each leaf's way."""
    gradients = each_gradient(loss, params, batch)
    bound = float(np.median([norm(leaves) for leaves in gradients])) or 1.0
    grad = ox.clipped_grad(loss, bound, **options)
    assert_close(jax.jit(grad)(params, batch), clipped_sum(gradients, bound), tolerance)
    return {name: leaf.way for name, leaf in grad.explain(params, batch).leaves.items()}


def assert_independent(x, y):
    for one, other in [(x, y), (x**2, y**2)]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 4 / np.sqrt(x.size)


def seeded_system(seed):
    """Within this, the operating system's secrets follow from `seed`, and no run needs `key=`."""
    source = types.SimpleNamespace(token_bytes=np.random.default_rng(seed).bytes)
    return mock.patch.object(_keys, "secrets", source)


def chacha8(key, *address):
    """The blocks of a key of 8 words, as rows of 16. Each of the 4 last words may be a vector."""
    start = np.broadcast_arrays(*np.frombuffer(b"expand 32-byte k", "<u4"), *key, *address)
    start = np.array(start, np.uint32).reshape(16, -1)
    x = start.copy()
    for round_, column in np.ndindex(8, 4):
        a, b, c, d = (4 * row + (column + row * (round_ % 2)) % 4 for row in range(4))
        for p, q, r, bits in (a, b, d, 16), (c, d, b, 12), (a, b, d, 8), (c, d, b, 7):
            x[p] += x[q]
            x[r] ^= x[p]
            x[r] = x[r] << bits | x[r] >> (32 - bits)
    return (x + start).T
