"""What Flax NNX needs besides a map over the tree, because its variables are changed in place."""

import sys
from types import ModuleType

import jax

from optix_ops._trees import PyTree, nodes_at
from optix_ops._weight_norm._reparameterize import WeightNormed, is_pair


def _imported_nnx() -> ModuleType | None:
    return sys.modules.get("flax.nnx")  # Whoever has an NNX model has imported it.


def sharing_state(split: PyTree, merged: PyTree) -> PyTree:
    """`merged`, whose NNX models hold the very variables of `split` for all but their `Param`s.

    A map over a model copies its variables. Dropout would then count its calls in the copy, and
    draw the same mask at every step. `Param`s stay copies, so that exported ones no longer train.
    """
    nnx = _imported_nnx()
    if nnx is None:
        return merged

    def variable(old: PyTree, new: PyTree) -> PyTree:
        is_state = isinstance(old, nnx.Variable) and not isinstance(old, nnx.Param)
        return old if is_state and not _holds_a_pair(old) else new

    def model(old: PyTree, new: PyTree) -> PyTree:
        if not isinstance(old, nnx.Module):
            return new
        return jax.tree.map(
            variable, old, new, is_leaf=lambda x: isinstance(x, nnx.Variable) or is_pair(x)
        )

    return jax.tree.map(
        model, split, merged, is_leaf=lambda x: isinstance(x, nnx.Module) or is_pair(x)
    )


def as_nnx_keeps_it(params: PyTree, split: PyTree) -> PyTree:
    """`split`, with the variables that `params` shares shared again, and their pairs as `State`s.

    A map over a model makes a copy of a variable for each of its uses. And `nnx.Optimizer` stores
    its moments by way of `nnx.state`, which turns every container into a `State`: after one step
    they would not fit a gradient that holds any other.
    """
    nnx = _imported_nnx()
    if nnx is None:
        return split

    def is_variable(node: PyTree) -> bool:
        return isinstance(node, nnx.Variable)

    def as_state(node: PyTree) -> PyTree:
        return nnx.State(node._asdict()) if isinstance(node, WeightNormed) else node

    olds, structure = jax.tree.flatten(params, is_variable)
    news = nodes_at(structure, split)
    variables: dict[int, PyTree] = {}
    for old, new in zip(olds, news, strict=True):
        # A variable is split if any of its uses was chosen.
        if is_variable(old) and (id(old) not in variables or _holds_a_pair(new)):
            variables[id(old)] = jax.tree.map(as_state, new, is_leaf=is_pair)
    return jax.tree.unflatten(structure, list(map(variables.get, map(id, olds), news)))


def _holds_a_pair(tree: PyTree) -> bool:
    return any(map(is_pair, jax.tree.leaves(tree, is_leaf=is_pair)))
