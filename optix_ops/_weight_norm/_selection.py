"""Which leaves of a parameter tree a `where` argument chooses."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._trees import is_array
from optix_ops._weight_norm._reparameterize import WeightNormed


def is_pair(node: Any) -> bool:
    return isinstance(node, WeightNormed)


def select(function: str, params: Any, where: Any, default: Callable[[Any], bool]) -> list[bool]:
    """One flag for each leaf of `params`, a pair counting as one leaf. At least one is set."""
    leaves = jax.tree.leaves_with_path(params, is_leaf=is_pair)
    if where is None:
        flags = [default(leaf) for _, leaf in leaves]
    # A boolean tree for an Equinox or NNX model is such a model, and so is callable too.
    elif callable(where) and type(where) is not type(params):
        weights = [(path, leaf.v if is_pair(leaf) else leaf) for path, leaf in leaves]
        flags = [is_array(leaf) and bool(where(path, leaf)) for path, leaf in weights]
    else:
        spread = jax.tree.leaves(_broadcast(function, where, params), is_leaf=is_pair)
        flags = [any(jax.tree.leaves(flag)) for flag in spread]
    if not any(flags):
        names = [f"'{leaf_name(path)}'" for path, leaf in leaves if is_array(leaf) or is_pair(leaf)]
        listed = ", ".join(names[:8] + ["..."] * (len(names) > 8)) or "none"
        chooser = "the default selection" if where is None else "where"
        raise ValueError(
            f"{function}: {chooser} matches nothing; the arrays are {listed}. Choose with a "
            "function such as where=lambda path, leaf: 'kernel' in jax.tree_util.keystr(path)."
        )
    return flags


def _broadcast(function: str, where: Any, params: Any) -> Any:
    wanted = f"{function}: where must be a function of (path, leaf) or a tree of booleans"
    for flag in jax.tree.leaves(where):
        if not isinstance(flag, bool | np.bool_):
            raise TypeError(f"{wanted}, but it holds {flag!r}.")
    try:
        return jax.tree.broadcast(where, params)
    except ValueError as error:
        raise ValueError(f"{wanted} that matches the parameters or a prefix: {error}") from error
