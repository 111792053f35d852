"""Powers of two to divide by, so that no square overflows or vanishes. Dividing by one is exact."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np


def scale_of(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The largest magnitude, rounded down to a power of two. It keeps the rank of `x`."""
    largest = jnp.abs(x).max(tuple(axes), keepdims=True, initial=0)
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    exponent_bits = np.array(np.inf, x.dtype).view(integer)
    exponent = jax.lax.bitcast_convert_type(largest, integer) & exponent_bits
    return invertible(jax.lax.bitcast_convert_type(exponent, x.dtype))


def invertible(scale: jax.Array) -> jax.Array:
    """`scale`, lowered where its reciprocal would be flushed to zero."""
    return jnp.minimum(scale, 1 / jnp.finfo(scale.dtype).tiny)


def divided(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`, where a scale of 0 belongs to zeros and leaves them so."""
    return x / jnp.where(scale > 0, scale, 1)


def finite_ratio(x: jax.Array, scale: jax.Array) -> jax.Array:
    """`x / scale`. NaN and infinity become a number whose square is infinite, but which 0 cancels.

    XLA does not repeat a division, so the norms and the sums share one copy of the result.
    """
    finite, huge = jnp.isfinite(x), 2.0 ** (jnp.finfo(x.dtype).maxexp * 3 // 4)
    return jnp.where(finite, x, huge) / jnp.where(finite & (scale > 0), scale, 1)
