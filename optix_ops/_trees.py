"""Trees of parameters and batches, whose leaves need not all be arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import leaf_name


def is_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_weight(x: Any) -> bool:
    """Whether `x` is an array that can have a gradient."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def take(tree: Any, wanted: Callable[[Any], bool]) -> tuple[Any, Callable[[Any], Any]]:
    """`tree` with `None` for unwanted leaves, and a function that puts those leaves back."""
    leaves, structure = jax.tree.flatten(tree)

    def fill(taken: Any) -> Any:
        new = iter(jax.tree.leaves(taken))
        return jax.tree.unflatten(structure, [next(new) if wanted(x) else x for x in leaves])

    return jax.tree.unflatten(structure, [x if wanted(x) else None for x in leaves]), fill


def check_has_weights(function: str, params: Any) -> None:
    if not any(map(is_weight, jax.tree.leaves(params))):
        raise TypeError(
            f"{function}: params holds no floating-point array to differentiate, got "
            f"{jax.tree.map(type, params)}. Make the parameters with jax.numpy.array."
        )


def count_examples(function: str, batch: Any) -> int:
    """The length of the leading axis, which all leaves must share."""
    shapes = {leaf_name(path): np.shape(x) for path, x in jax.tree.leaves_with_path(batch)}
    sizes = {shape[:1] for shape in shapes.values()}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(
            f"{function}: the leaves of the batch must share a leading axis of examples, got the "
            f"shapes {shapes}. Pass whatever the loss needs whole as a further argument."
        )
    return sizes.pop()[0]
