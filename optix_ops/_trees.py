"""Trees of parameters and batches, whose leaves need not all be arrays."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# A nest of containers, with arrays or anything else as its leaves.
PyTree = Any
# The keys on the way to a leaf, as text. They are the same whatever the containers.
Name = tuple[str, ...]


def is_array(x: object) -> bool:
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def is_weight(x: PyTree) -> bool:
    """Whether `x` is an array that can have a gradient."""
    return is_array(x) and jnp.issubdtype(x.dtype, jnp.inexact)


def is_number_array(x: PyTree) -> bool:
    """Whether `x` is an array to which zeros can be added, which a key is not."""
    return is_array(x) and (x.dtype == bool or jnp.issubdtype(x.dtype, jnp.number))


def name_of(path: jax.tree_util.KeyPath) -> Name:
    """NNX keeps each array as the `value` of a variable, or not, and that is no part of a name."""
    is_in_variable = path[-1:] == (jax.tree_util.GetAttrKey("value"),)
    keys = path[:-1] if is_in_variable else path
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def take(
    tree: PyTree, wanted: Callable[[PyTree], bool]
) -> tuple[PyTree, Callable[[PyTree], PyTree]]:
    """`tree` with `None` for unwanted leaves, and a function that puts those leaves back."""
    leaves, structure = jax.tree.flatten(tree)

    def fill(taken: PyTree) -> PyTree:
        new = iter(jax.tree.leaves(taken))
        return jax.tree.unflatten(structure, [next(new) if wanted(x) else x for x in leaves])

    return jax.tree.unflatten(structure, [x if wanted(x) else None for x in leaves]), fill


def check_has_weights(function: str, params: PyTree) -> None:
    if not any(map(is_weight, jax.tree.leaves(params))):
        raise TypeError(
            f"{function}: params holds no floating-point array to differentiate, got "
            f"{jax.tree.map(type, params)}. Make the parameters with jax.numpy.array."
        )


def nodes_at(structure: PyTree, tree: PyTree) -> list[PyTree]:
    """What `tree` has in the place of each leaf of `structure`, which is a `PyTreeDef`."""
    return structure.flatten_up_to(tree)
