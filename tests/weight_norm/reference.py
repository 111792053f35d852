"""Weight normalization in NumPy float64, from the formula."""

import numpy as np


def double(x):
    return np.asarray(x).astype(np.complex128 if np.iscomplexobj(x) else np.float64)


def norm(v, g_shape):
    axes = tuple(axis for axis, size in enumerate(g_shape) if size == 1)
    return np.sqrt(np.sum(np.abs(double(v)) ** 2, axes, keepdims=True))


def weight(v, g):
    return double(g) * double(v) / norm(v, g.shape)


def gradients(v, g, cotangent):
    """The gradients of sum(weight * cotangent) for v and g."""
    axes = tuple(axis for axis, size in enumerate(g.shape) if size == 1)
    n = norm(v, g.shape)
    grad_g = np.sum(double(cotangent) * double(v) / n, axes, keepdims=True)
    return double(g) / n * (double(cotangent) - grad_g * double(v) / n), grad_g
