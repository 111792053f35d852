"""Turns what a private optimizer is given into sums with a known bound, or refuses it."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import is_traced, leaf_name
from optix_ops._clipped import Clipped, Selection
from optix_ops._clipping._bounds import Bounds, clipped_sums
from optix_ops._clipping._masks import parse_mask
from optix_ops._documents import count_examples
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar
from optix_ops._per_example import Gradients
from optix_ops._trees import PyTree, is_weight, name_of
from optix_ops._varying import varying_axes

Shapes = Mapping[jax.tree_util.KeyPath, tuple[int, ...]]
Leaves = Sequence[tuple[jax.tree_util.KeyPath, PyTree]]


class BoundedSums(NamedTuple):
    """A clipped gradient, ready for its noise.

    Attributes:
      values: each leaf's sum over the examples, in at least float32.
      dtypes: each leaf's parameter's dtype.
      bound: the most that one example adds to all of them together.
    """

    values: list[jax.Array]
    dtypes: list[np.dtype]
    bound: Scalar

    def noised_means(
        self, noise: Sequence[jax.Array], multiplier: ArrayLike, batch_size: ArrayLike
    ) -> list[jax.Array]:
        """`(sum + multiplier * bound * noise) / batch_size`, each in its parameter's dtype."""
        scale = jnp.asarray(multiplier * self.bound)
        return [
            ((total + scale.astype(z.real.dtype) * z) / batch_size).astype(dtype)
            for total, z, dtype in zip(self.values, noise, self.dtypes, strict=True)
        ]


def flatten_gradients(gradients: PyTree) -> tuple[Leaves, jax.tree_util.PyTreeDef]:
    """The leaves with their paths, and the tree's structure. A `Clipped` is one leaf."""
    return jax.tree.flatten_with_path(gradients, lambda x: isinstance(x, Clipped))


def with_frozen_zeros(tree: PyTree, selection: Selection | None) -> PyTree:
    """`tree`, which has a gradient's structure, with zeros where `wrt=` has left `None`."""
    if selection is None:
        return tree
    frozen = {leaf.name: leaf for leaf in selection.frozen}

    def filled(path: jax.tree_util.KeyPath, x: PyTree) -> PyTree:
        leaf = frozen.get(name_of(path)) if x is None else None
        return jnp.zeros(leaf.shape, leaf.dtype) if leaf else x

    return jax.tree.map_with_path(filled, tree, is_leaf=lambda x: x is None)


def shapes_of(params: PyTree) -> Shapes:
    return {path: np.shape(x) for path, x in jax.tree.leaves_with_path(params)}


def from_clipped(
    leaves: Leaves, bounds: Bounds, shapes: Shapes, mask: ArrayLike | None
) -> BoundedSums:
    """From the result of `clipped_grad`."""
    function = bounds.function
    if mask is not None:
        raise TypeError(
            f"{function}: these gradients are summed already, so it is too late for a mask. "
            "Pass mask= to the function that clipped_grad returned."
        )
    for path, leaf in leaves:
        if not isinstance(leaf, Clipped):
            raise TypeError(
                f"{function}: gradient '{leaf_name(path)}' is a plain array among Clipped ones. "
                "Compute all gradients with one optix_ops.clipped_grad."
            )
        if shapes.get(path, leaf.value.shape) != leaf.value.shape:
            raise ValueError(
                f"{function}: the clipped sum '{leaf_name(path)}' has shape {leaf.value.shape}, "
                f"but its parameter has shape {shapes[path]}. Add up chunks; do not stack them."
            )
    bound, limit = _joint_bound([leaf for _, leaf in leaves]), bounds.total
    if not is_traced(limit) and not bound <= limit * (1 + bounds.rounding):
        raise ValueError(
            f"{function}: one example can move these gradients by {bound:g}, but the noise is "
            f"sized for clip_norm={limit:g}. Give clipped_grad the same clip_norm, and clip all "
            "parameters in one call."
        )
    values = [widen(leaf.value) for _, leaf in leaves]
    dtypes = [leaf.value.dtype if leaf.dtype is None else leaf.dtype for _, leaf in leaves]
    return BoundedSums(values, dtypes, jnp.maximum(limit, bound))


def _joint_bound(leaves: Sequence[Clipped]) -> float:
    """The bound on leaves that may come from several trees, each clipped by itself.

    Each leaf says how many were clipped with it. Six leaves that say "4 leaves, to a bound of 1"
    are from at least two trees, so one example can move them by sqrt(2).
    """
    bounds = []
    for (bound, per_tree), found in collections.Counter(
        (x.bound, x.leaves) for x in leaves
    ).items():
        trees = math.ceil(found / per_tree) if per_tree else 1
        bounds.append(bound * math.sqrt(trees))
    return math.hypot(*bounds)


def from_examples(
    gradients: PyTree,
    bounds: Bounds,
    shapes: Shapes,
    mask: ArrayLike | None,
) -> BoundedSums:
    """From gradients with a leading axis of examples."""
    for path, leaf in jax.tree.leaves_with_path(gradients):
        _check_per_example(
            f"{bounds.function}: gradient '{leaf_name(path)}'", leaf, shapes.get(path)
        )
    size = count_examples(bounds.function, gradients)
    mask = parse_mask(bounds.function, mask, size)
    leaves = [Gradients.stacked(jnp.asarray(leaf)) for leaf in jax.tree.leaves(gradients)]
    _, values = clipped_sums(leaves, bounds.values, bounds.group_sizes(gradients), mask)
    return BoundedSums(values, [leaf.dtype for leaf in leaves], bounds.total)


def check_summed_over_shards(function: str, sums: BoundedSums) -> None:
    if axes := varying_axes(sums.values):
        raise ValueError(
            f"{function}: the gradients differ along the shard_map axes {sorted(axes)}, and every "
            "shard would get the same noise. Sum the Clipped tree over them with jax.lax.psum "
            "first, or run the optimizer outside shard_map."
        )


def _check_per_example(subject: str, leaf: PyTree, shape: tuple[int, ...] | None) -> None:
    if not is_weight(leaf):
        raise TypeError(f"{subject} must be a floating-point array, got {leaf!r}.")
    if shape is None:
        raise ValueError(
            f"{subject} is not Clipped, and without its parameter there is no telling whether it "
            "has an axis of examples. Call update(grads, state, params)."
        )
    if leaf.ndim == 0 or leaf.shape[1:] != shape:
        found = f"has shape {leaf.shape}, which does not fit its parameter's shape {shape}"
        if leaf.shape == shape:
            found = f"has the parameter's shape {shape}, so it was not clipped per example"
        raise ValueError(
            f"{subject} {found}. Compute gradients with optix_ops.clipped_grad, or pass "
            f"per-example gradients of shape ({', '.join(map(str, ('batch', *shape)))}). "
            "optax.MultiSteps loses both: add up Clipped chunks instead."
        )
