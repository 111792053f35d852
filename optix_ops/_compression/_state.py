"""The state of Deep Gradient Compression, and the checks on trees that both optimizers make."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optix_ops._checks import leaf_name
from optix_ops._clipped import Clipped
from optix_ops._trees import PyTree


class DGCState(NamedTuple):
    """The state of `scale_by_dgc` and `dgc_momentum`.

    Attributes:
      count: The number of steps so far, skipped ones included.
      skipped: The number of steps skipped because some worker's gradient was not finite.
      velocity: Each worker's momentum `u`, in at least float32, with the worker axis in front.
      residual: What each worker has not sent yet, `v`, laid out as `velocity` is.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx = ox.dgc_momentum(0.1, workers=2)
      >>> grads = jnp.array([[1.0, 2.0], [jnp.nan, 4.0]])
      >>> updates, state = tx.update(grads, tx.init(jnp.ones(2)))
      >>> int(optax.tree.get(state, "skipped")), bool(updates.any())
      (1, False)
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name for it, though tuples have one.
    skipped: jax.Array
    velocity: optax.Updates
    residual: optax.Updates


def check_real(function: str, noun: str, tree: PyTree) -> None:
    """Raises unless every leaf is an ordinary array of real floating-point numbers."""
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf=lambda x: isinstance(x, Clipped)):
        if isinstance(leaf, Clipped):
            raise TypeError(
                f"{function}: {noun} '{leaf_name(path)}' is an optix_ops.Clipped sum that has no "
                "noise yet, and compressing it is not private. Put optix_ops.privatize before "
                f"{function} in the chain, or compute gradients with optix_ops.local_grad."
            )
        dtype = leaf.dtype if hasattr(leaf, "dtype") else np.asarray(leaf).dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(
                f"{function}: {noun} '{leaf_name(path)}' must be real floating point, got {dtype}. "
                "Leave it out of the parameters, and pass it to the loss as a further argument."
            )


def check_structure(function: str, noun: str, tree: PyTree, in_state: PyTree) -> None:
    given, expected = jax.tree.structure(tree), jax.tree.structure(in_state)
    if given != expected:  # type: ignore[operator]
        raise ValueError(
            f"{function}: the {noun} have the structure {given}, but the state has {expected}. "
            "Call init with the parameters that are being trained."
        )


def masked_paths(tree: PyTree) -> list[jax.tree_util.KeyPath]:
    """Where `optax.masked` or `optax.partition` has left something out of `tree`."""

    def is_masked(node: object) -> bool:
        return isinstance(node, optax.MaskedNode)

    return [path for path, x in jax.tree.leaves_with_path(tree, is_masked) if is_masked(x)]
