"""Normal numbers from random words: the coordinates of a point with a random angle and radius."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def box_muller(
    angle: jax.Array, digits: Sequence[jax.Array], is_cosine: jax.Array, dtype: DTypeLike
) -> jax.Array:
    """One of the two coordinates, from a word for the angle and some for the radius."""
    # The high 24 bits give half of an angle in (-pi/2, pi/2), and the lowest bit mirrors it.
    half = (jax.lax.bitcast_convert_type(angle, jnp.int32) >> 8).astype(dtype) + 0.5
    half *= math.pi * 2.0**-25
    sine, cosine, denominator = jax.lax.platform_dependent(
        half, cpu=_by_pade, default=lambda x: (jnp.sin(2 * x), jnp.cos(2 * x), jnp.ones_like(x))
    )
    cosine = jnp.where((angle & 1) == 1, -cosine, cosine)
    # The division comes last, since XLA never repeats one for each use of its result.
    return radius_from(digits, dtype) * jnp.where(is_cosine, cosine, sine) / denominator


def _by_pade(half: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sine and cosine of `2 * half`, as two numerators and their denominator.

    `tan(half)` is p / q to within 2e-8, by the [5/4] Pade approximant. XLA's own sine and cosine
    are not vectorized on a CPU, and this point lies on the circle whatever the error.
    """
    square = half * half
    p = half * (945 + square * (square - 105))
    q = 945 + square * (15 * square - 420)
    return 2 * p * q, (q - p) * (q + p), p * p + q * q


def radius_from(digits: Sequence[jax.Array], dtype: DTypeLike) -> jax.Array:
    """`sqrt(-2 log u)` for the number `u` in (0, 1) that has these 3 or 7 digits in base 2^32.

    Such a `u` can be too small for a float. So leading zeros are skipped, two digits at a time,
    and come back as a term of the logarithm. The digits (0, 0, 5, 9, 7, ...) give
    `log u = log(5 / 2^32 + 9 / 2^64 + 7.5 / 2^96) - 2 * log(2^32)`.
    """
    leading, skipped = digits[-3:], jnp.full_like(digits[0], len(digits) - 3, dtype)
    for start in reversed(range(0, len(digits) - 3, 2)):
        is_here = (digits[start] | digits[start + 1]) != 0
        leading = [jnp.where(is_here, digits[start + i], leading[i]) for i in range(3)]
        skipped = jnp.where(is_here, start, skipped)
    fraction: jax.Array | float = 0.5
    for digit in reversed(leading):
        fraction = (digit.astype(dtype) + fraction) * 2.0**-32
    return jnp.sqrt(-2 * (jnp.log(fraction) - skipped * (32 * math.log(2))))
