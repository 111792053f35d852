"""A leaf that tells whether arithmetic has been mapped over a pytree whose integers are structure.

`jax.tree.map(jnp.add, xs, ys)` adds the lengths of two `Ragged` as it adds their rows, and the sums
may look right. Under `jit` those integers must be leaves, so they cannot be hidden from it. But a
further leaf of a known value meets the same fate, and gives it away.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced
from optix_ops._raising import raise_if

# Odd, and above any length or index that a clip would spare. No 16-bit number or float32 holds it.
SEAL = np.int32(2**30 + 1)


def is_broken(seal: np.ndarray | jax.Array, message: str) -> bool | jax.Array:
    """False, or a traced flag, which must be used. Raises `message` wherever that can be done."""
    if jnp.result_type(seal).kind != "i":
        raise TypeError(message)
    if is_traced(seal) or not getattr(seal, "is_fully_addressable", True):
        return raise_if(jnp.any(seal.astype(np.int32) != SEAL), message)
    if np.any(np.asarray(seal) != SEAL):
        raise ValueError(message)
    return False
