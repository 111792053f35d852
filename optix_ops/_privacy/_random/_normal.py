"""Gaussian noise, as a function of a secret, a step and an entry's place.

Each row of a ChaCha block gives an angle and a radius, and so two normal numbers (Box and Muller).
A radius from three words ends at 11.6. With little noise one example could carry an entry that far,
so then a second block gives four more words.
"""

import functools
import hashlib
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from optix_ops._checks import is_traced
from optix_ops._privacy._random._box_muller import box_muller
from optix_ops._privacy._random._tiles import Kind, draw

# From this noise multiplier on, an example reaches a radius of 11.6 with a chance below 2e-18.
_LEAST_FOR_ONE_BLOCK = 0.4


def gaussian_like(
    secret: jax.Array,
    step: ArrayLike,
    leaves: Sequence[jax.Array],
    names: Sequence[str],
    noise_multiplier: float | jax.Array,
) -> list[jax.Array]:
    """Independent standard normal numbers, in the real and imaginary part of each entry.

    They depend on the leaves' names, so that two parts of a model under one secret get other noise.
    `noise_multiplier` says only how long their tail must be.
    """
    digest = hashlib.shake_256(repr(list(names)).encode()).digest(4)
    label = np.frombuffer(digest, "<u4")[0] | np.uint32(1)
    kind = Kind(2, _blocks_per_radius(noise_multiplier), np.float32, _normal)
    noise = draw(kind, secret, jnp.asarray(step).astype(np.uint32), label, real_parts(leaves))
    return joined_like(leaves, noise)


def largest_radius(noise_multiplier: float) -> float:
    """Where the noise ends: at 11.6, or with little noise at 17.66."""
    digits = 4 * _blocks_per_radius(noise_multiplier) - 1
    # The uniform number of `radius_from` is at least half of its last digit's unit.
    return math.sqrt(2 * (32 * digits + 1) * math.log(2))


def real_parts(leaves: Sequence[jax.Array]) -> list[jax.Array]:
    """The leaves, with the real and the imaginary part in place of a complex one."""
    return [part for x in leaves for part in ([x.real, x.imag] if jnp.iscomplexobj(x) else [x])]


def joined_like(leaves: Sequence[jax.Array], parts: Sequence[jax.Array]) -> list[jax.Array]:
    """The inverse of `real_parts(leaves)`, for other arrays."""
    take = functools.partial(next, iter(parts))
    return [take() + 1j * take() if jnp.iscomplexobj(x) else take() for x in leaves]


def _blocks_per_radius(noise_multiplier: float | jax.Array) -> int:
    return 2 if is_traced(noise_multiplier) or noise_multiplier < _LEAST_FOR_ONE_BLOCK else 1


def _normal(words: Sequence[jax.Array], side: jax.Array, dtype: DTypeLike) -> jax.Array:
    angle, *digits = words
    return box_muller(angle, digits, side == 1, dtype)
