"""Which leaves of a parameter tree a `where` argument chooses."""

from collections.abc import Callable

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._trees import PyTree, is_array, nodes_at
from optix_ops._weight_norm._reparameterize import as_pair, is_pair

# A function of an array's key path and value, a tree of booleans, or None for the default choice.
Where = Callable[[jax.tree_util.KeyPath, jax.Array], bool] | PyTree

# How many of the parameters' names an error lists.
_MAX_NAMES = 8


def chosen_leaves(
    function: str,
    params: PyTree,
    where: Where,
    default: Callable[[jax.tree_util.KeyPath, PyTree], bool],
) -> list[bool]:
    """One flag for each leaf of `params`, a pair counting as one leaf. At least one is set."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_pair)
    if where is None:
        flags = [default(path, leaf) for path, leaf in leaves]
    # A boolean tree for an Equinox or NNX model is such a model, and so is callable too.
    elif callable(where) and type(where) is not type(params):
        weights = [(path, as_pair(leaf).v if is_pair(leaf) else leaf) for path, leaf in leaves]
        flags = [is_array(leaf) and bool(where(path, leaf)) for path, leaf in weights]
    else:
        spread = nodes_at(jax.tree.structure(params, is_pair), _broadcast(function, where, params))
        flags = [any(jax.tree.leaves(flag)) for flag in spread]
    if not any(flags):
        names = [f"'{leaf_name(path)}'" for path, leaf in leaves if is_array(leaf) or is_pair(leaf)]
        listed = ", ".join(names[:_MAX_NAMES] + ["..."] * (len(names) > _MAX_NAMES)) or "none"
        chooser = "the default selection" if where is None else "where"
        raise ValueError(
            f"{function}: {chooser} matches nothing; the arrays are {listed}. Choose with a "
            "function such as where=lambda path, leaf: 'kernel' in jax.tree_util.keystr(path)."
        )
    return flags


def _broadcast(function: str, where: PyTree, params: PyTree) -> PyTree:
    """A tree of booleans that is a prefix of `params`, spread over all its leaves."""
    wanted = f"{function}: where must be a function of (path, leaf) or a tree of booleans"
    for flag in jax.tree.leaves(where):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{wanted}, but it holds {flag!r}.")
    try:
        return jax.tree.broadcast(where, params)
    except ValueError as error:
        raise ValueError(f"{wanted} that matches the parameters or a prefix: {error}") from error
