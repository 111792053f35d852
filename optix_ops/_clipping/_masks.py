"""The `mask=` that goes with a batch of plain arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import is_traced


def parse_mask(function: str, mask: ArrayLike | None, size: int) -> jax.Array:
    """Which of `size` rows count. A mask cannot weigh rows: that would change their bound."""
    if mask is None:
        return jnp.ones(size, bool)
    if np.shape(mask) != (size,):
        raise ValueError(
            f"{function}: mask must have shape ({size},), one entry for each row of the batch, "
            f"got {np.shape(mask)}."
        )
    mask = mask if isinstance(mask, jax.Array) else np.asarray(mask)
    if mask.dtype != bool and not is_traced(mask) and not np.isin(mask, (0, 1)).all():
        raise ValueError(
            f"{function}: mask must hold only True and False, or 1 and 0, got {mask}. "
            "Weigh examples inside the loss, where the clipping covers it."
        )
    return jnp.asarray(mask) != 0
