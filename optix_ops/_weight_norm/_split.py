"""Weight normalization of whole parameter trees."""

from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._trees import PyTree, is_array, is_weight
from optix_ops._weight_norm import _nnx
from optix_ops._weight_norm._layouts import output_axes
from optix_ops._weight_norm._reparameterize import (
    WeightNormed,
    as_pair,
    is_pair,
    merge_pair,
    split_array,
)
from optix_ops._weight_norm._selection import Where, chosen_leaves

FeatureAxes = int | Sequence[int] | Literal["auto"] | None


def split_weight_norm(
    params: PyTree, where: Where = None, feature_axes: FeatureAxes = "auto"
) -> PyTree:
    """Replaces chosen weights `w` by `WeightNormed(v=w, g=|w|)`.

    Train the result, and call `merge_weight_norm` inside the loss. The split does not change the
    model's function: `g` is kept in at least float32, and a slice of `w` that is all zero gets
    `g = 0` and a fixed pseudo-random unit vector in `v`, from which it can learn.

    Args:
        params: Any pytree: Flax or Haiku parameters, an NNX state, an NNX or Equinox model.
        where: A tree of booleans (or a prefix of one), or a function that is given the JAX key
            path and the value of each array. By default, every floating or complex array of
            rank 2 or more, but for the biases of Equinox's layers.
        feature_axes: The axes that are kept, with one norm for each of their entries, or `None`
            for one norm over the whole weight. By default the output features: the last axis,
            but 0 in Equinox's dense, convolutional and recurrent layers, and -2 in Haiku's
            transposed convolutions.

    Returns:
        `params` with pairs in place of the chosen leaves. In an NNX variable, a pair is an
        `nnx.State` of `v` and `g`.

    Raises:
        ValueError: If nothing is chosen, a chosen leaf is already split, or an axis is out of
            range.
        TypeError: If a chosen leaf is not a floating or complex array.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> params = {"kernel": jnp.array([[3.0, 0.0], [4.0, 2.0]]), "bias": jnp.zeros(2)}
        >>> ox.split_weight_norm(params)["kernel"].g
        Array([[5., 2.]], dtype=float32)

    References:
        Salimans and Kingma, Weight Normalization, NeurIPS 2016.
    """
    outputs = output_axes(params)

    def is_chosen_by_default(path: jax.tree_util.KeyPath, leaf: PyTree) -> bool:
        # A pair is chosen so that splitting it again raises.
        return is_pair(leaf) or (is_weight(leaf) and leaf.ndim >= 2 and outputs[path] is not None)

    def axes_of(path: jax.tree_util.KeyPath) -> FeatureAxes:
        is_auto = isinstance(feature_axes, str) and feature_axes == "auto"
        return (outputs[path] or 0) if is_auto else feature_axes

    flags = chosen_leaves("split_weight_norm", params, where, is_chosen_by_default)
    leaves, treedef = jax.tree.flatten_with_path(params, is_leaf=is_pair)
    new_leaves = [
        _split_leaf(path, leaf, axes_of(path)) if chosen else leaf
        for (path, leaf), chosen in zip(leaves, flags, strict=True)
    ]
    return _nnx.as_nnx_keeps_it(params, jax.tree.unflatten(treedef, new_leaves))


def merge_weight_norm(split: PyTree) -> PyTree:
    """Replaces every `WeightNormed(v, g)` in a tree by the weight `g*v/|v|`.

    Call it inside the loss to train, and once at the end to export plain weights. A merged NNX
    model shares all variables but its `Param`s with the split one, so dropout and BatchNorm
    update the split model.

    Args:
        split: Any pytree. A dictionary of just `v` and `g` in a pair's shapes is merged too, since
            that is how a checkpoint is restored without a target. All else passes through.

    Returns:
        A tree with the structure, shapes and dtypes that it had before `split_weight_norm`.

    Example:
        >>> import jax, jax.numpy as jnp, optix_ops as ox
        >>> split = ox.split_weight_norm({"kernel": jnp.ones((4, 1))})
        >>> loss = lambda split: ox.merge_weight_norm(split)["kernel"].sum()
        >>> jax.grad(loss)(split)["kernel"].g
        Array([[2.]], dtype=float32)
    """

    def merge(path: jax.tree_util.KeyPath, leaf: PyTree) -> PyTree:
        if not is_pair(leaf):
            return leaf
        return merge_pair(f"merge_weight_norm: '{leaf_name(path)}'", *as_pair(leaf))

    return _nnx.sharing_state(split, jax.tree.map_with_path(merge, split, is_leaf=is_pair))


def _split_leaf(
    path: jax.tree_util.KeyPath, leaf: PyTree, feature_axes: FeatureAxes
) -> WeightNormed:
    subject = f"split_weight_norm: '{leaf_name(path)}'"
    if is_pair(leaf):
        raise ValueError(
            f"{subject} is already split. Call merge_weight_norm first, or leave it out with where."
        )
    if not is_weight(leaf):
        found = f"has dtype {leaf.dtype}" if is_array(leaf) else f"is {leaf!r}"
        raise TypeError(
            f"{subject} {found}, but must be a floating or complex array. Leave it out with where."
        )
    return split_array(leaf, _other_axes(subject, leaf.shape, feature_axes))


def _other_axes(subject: str, shape: tuple[int, ...], feature_axes: FeatureAxes) -> tuple[int, ...]:
    """The axes that the norm runs over: (0, 1) for a shape of rank 3 and `feature_axes=-1`."""
    rank = len(shape)
    if feature_axes is None:
        return tuple(range(rank))
    axes: Sequence[PyTree] = (
        feature_axes if isinstance(feature_axes, tuple | list) else (feature_axes,)
    )
    if any(isinstance(axis, bool) or not isinstance(axis, int | np.integer) for axis in axes):
        raise TypeError(
            "split_weight_norm: feature_axes must be an integer, a tuple of them, 'auto' or None, "
            f"got {feature_axes!r}."
        )
    if any(not -rank <= axis < rank for axis in axes):
        raise ValueError(
            f"{subject} has shape {shape}, for which feature_axes={feature_axes} is out of range. "
            "Name axes that it has, or leave it out with where."
        )
    kept = {axis % rank for axis in axes}
    if len(kept) < len(axes):
        raise ValueError(
            f"{subject} has shape {shape}, for which feature_axes={feature_axes} repeats an axis. "
            "Name each once, or leave it out with where."
        )
    return tuple(axis for axis in range(rank) if axis not in kept)
