"""A weight as a direction and a length."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from optix_ops._dtypes import widen
from optix_ops._trees import PyTree, is_weight


class WeightNormed(NamedTuple):
    """The two parameters that stand for the weight `g*v/|v|` in a parameter tree.

    Attributes:
        v: The direction, with the weight's shape and dtype.
        g: The length. It has the rank of `v`, and size 1 on the axes that the norm runs over.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> pair = ox.WeightNormed(v=jnp.array([[3.0], [4.0]]), g=jnp.array([[10.0]]))
        >>> ox.merge_weight_norm({"kernel": pair})["kernel"].tolist()
        [[6.0], [8.0]]
    """

    v: jax.Array
    g: jax.Array


def is_pair(node: object) -> bool:
    """A `WeightNormed`, or the mapping that a checkpoint with no target and NNX make of one."""
    if isinstance(node, WeightNormed):
        return True
    if not (isinstance(node, Mapping) and set(node) == set(WeightNormed._fields)):
        return False
    v, g = node["v"], node["g"]
    # A layer may have parameters of these names. Its `g` is unlikely to have an axis of size 1.
    return is_weight(v) and is_weight(g) and fits(g.shape, v.shape) and 1 in g.shape


def as_pair(node: PyTree) -> WeightNormed:
    return node if isinstance(node, WeightNormed) else WeightNormed(node["v"], node["g"])


def in_form_of(node: PyTree, pair: WeightNormed) -> PyTree:
    """`pair` in the container that `node` has."""
    if isinstance(node, WeightNormed):
        return pair
    return jax.tree.map_with_path(lambda path, _: getattr(pair, path[0].key), node)


def fits(g_shape: tuple[int, ...], v_shape: tuple[int, ...]) -> bool:
    """Whether a pair can have these shapes."""
    return len(g_shape) == len(v_shape) and all(
        g_size in (1, v_size) for g_size, v_size in zip(g_shape, v_shape, strict=True)
    )


def weight_norm(v: ArrayLike, g: ArrayLike) -> jax.Array:
    """The weight `g*v/|v|`, with the L2 norm over the axes where `g` has size 1.

    The norm is taken in at least float32, of a rescaled `v`, so no square overflows or vanishes.
    A slice of `v` that is all zero gives zeros, and is differentiated as if its norm were 1.

    Args:
        v: The direction, floating or complex.
        g: The length, real and of the rank of `v`. Each axis has size 1 or the size it has in `v`.

    Returns:
        An array with the shape and dtype of `v`.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> v = jnp.array([[3.0, 0.0], [4.0, 2.0]])
        >>> ox.weight_norm(v, g=jnp.array([[10.0, -1.0]])).tolist()
        [[6.0, -0.0], [8.0, -1.0]]

    References:
        Salimans and Kingma, Weight Normalization: A Simple Reparameterization to Accelerate
        Training of Deep Neural Networks, NeurIPS 2016.
    """
    return merge_pair("weight_norm", v, g)


def merge_pair(subject: str, v: ArrayLike, g: ArrayLike) -> jax.Array:
    """`weight_norm`, with errors that begin with `subject`."""
    v, g = jnp.asarray(v), jnp.asarray(g)
    if not (jnp.issubdtype(v.dtype, jnp.inexact) and jnp.issubdtype(g.dtype, jnp.floating)):
        raise TypeError(
            f"{subject}: v must be floating or complex and g floating, got {v.dtype} and "
            f"{g.dtype}. Cast them with astype."
        )
    if not fits(g.shape, v.shape):
        fitting = tuple(n if axis == v.ndim - 1 else 1 for axis, n in enumerate(v.shape))
        raise ValueError(
            f"{subject}: g of shape {g.shape} does not fit v of shape {v.shape}. Reshape g to "
            f"the rank of v, with size 1 on the axes of the norm: {fitting} keeps the last axis."
        )
    return _merge(v, g)


@functools.partial(jax.jit, static_argnames="axes")
def split_array(w: jax.Array, axes: tuple[int, ...]) -> WeightNormed:
    """The pair that stands for `w`, with the norm over `axes`."""
    g = _norm(w, axes)
    # With v = 0 and g = 0 both gradients vanish for good. A constant direction would be as
    # stuck behind a LayerNorm, whose outputs sum to zero.
    direction = _scrambled(w.shape)
    direction *= jax.lax.rsqrt(_sum_of_squares(direction, axes))
    return WeightNormed(jnp.where(g == 0, direction.astype(w.dtype), w), g)


def _scrambled(shape: tuple[int, ...]) -> jax.Array:
    """Non-zero numbers without pattern. `jax.random` takes longer to compile than the split."""
    bits = jnp.arange(1, math.prod(shape) + 1, dtype=jnp.uint32).reshape(shape)
    # Multiplicative hashing: 0x9E3779B1 is a prime near 2^32 over the golden ratio. Each round is
    # one-to-one and keeps 0, so only 0 gives 0.
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * jnp.uint32(0x9E3779B1)
    return jax.lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32)


def norm_axes(g: jax.Array) -> tuple[int, ...]:
    """The axes that the norm of a pair runs over."""
    return tuple(axis for axis, size in enumerate(g.shape) if size == 1)


@jax.jit
def _merge(v: jax.Array, g: jax.Array) -> jax.Array:
    """`g*v/|v|`, which is the same for any positive multiple of `v`."""
    axes = norm_axes(g)
    scaled, _ = _rescale(v, axes)
    squares = _sum_of_squares(scaled, axes)
    return (scaled * (widen(g) / jnp.sqrt(jnp.where(squares == 0, 1, squares)))).astype(v.dtype)


def _norm(v: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    """The L2 norm over `axes`, which keep size 1, in at least float32."""
    scaled, unit = _rescale(v, axes)
    squares = _sum_of_squares(scaled, axes)
    # The inner `where` keeps the root's infinite slope at 0 out of the gradient.
    return jnp.where(squares == 0, 0, unit * jnp.sqrt(jnp.where(squares == 0, 1, squares)))


def _rescale(v: jax.Array, axes: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """`v/unit` and `unit`, a power of two near each slice's largest entry, so nothing rounds.

    The squares of [3e20, 4e20] overflow float32. With a unit of 2^68 they are those of [1.0, 1.4].
    """
    v = widen(v)
    limits = jnp.finfo(v.dtype)
    # Neither the direction nor the norm depends on the unit, so it needs no derivative.
    largest = jnp.max(jnp.abs(jax.lax.stop_gradient(v)), axes, keepdims=True, initial=0)
    unit = jnp.where(largest == 0, 1, jnp.clip(largest, limits.tiny, 1 / limits.tiny))
    # A float with no mantissa is a power of two.
    unit = jax.lax.reduce_precision(unit, exponent_bits=limits.nexp, mantissa_bits=0)
    return v * (1 / unit), unit


def _sum_of_squares(v: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    return jnp.sum((v * v.conj()).real, axes, keepdims=True)
