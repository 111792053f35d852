"""The precision in which sums, norms and optimizer states are kept."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


def wide_dtype(dtype: DTypeLike) -> np.dtype:
    """`dtype`, raised to at least float32. Complex types stay complex."""
    return jax.dtypes.canonicalize_dtype(jnp.promote_types(dtype, jnp.float32))


def widen(x: ArrayLike) -> jax.Array:
    """`x` in at least float32."""
    return jnp.asarray(x, wide_dtype(jnp.result_type(x)))


def promoted(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Arrays of one kind, all in the widest of their dtypes, even if JAX may not promote."""
    dtype = max((x.dtype for x in arrays), key=lambda dtype: dtype.itemsize)
    return [x.astype(dtype) for x in arrays]


def update_dtype(grad: ArrayLike, param: ArrayLike | None) -> np.dtype:
    """That of the gradient or of the parameter, whichever is wider.

    A small step vanishes in float16, so that is used only where the parameter is known to have it.
    """
    own = jnp.result_type(grad)
    if param is None:
        return wide_dtype(own) if own == np.float16 else own
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(own, param)
