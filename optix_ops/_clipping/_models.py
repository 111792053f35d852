"""Takes the parameters apart into what is trained and what is not."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from optix_ops._clipped import FrozenLeaf
from optix_ops._clipping._wrt import Wrt, nnx_module
from optix_ops._trees import PyTree, is_number_array, is_weight, name_of


class Parts(NamedTuple):
    """`join(trained, fixed)` is what the loss takes as its parameters.

    Attributes:
      frozen: with `wrt=`, the arrays of the gradient's tree that get no gradient.
    """

    trained: PyTree
    fixed: PyTree
    join: Callable[[PyTree, PyTree], PyTree]
    frozen: tuple[FrozenLeaf, ...] = ()


def whole(params: PyTree) -> Parts:
    return Parts(params, None, lambda trained, _: trained)


def split_model(params: PyTree, wrt: Wrt | None) -> Parts:
    """The leaves that `wrt` selects and the rest. An NNX model is parted as by `nnx.grad`.

    Going through NNX's graph keeps a weight that two layers share as one. The loss gets a copy of
    the model, so what it writes, such as the statistics of private data, does not get out.
    """
    nnx = nnx_module()
    if nnx is None or not isinstance(params, nnx.Module):
        return _narrowed(whole(params), wrt)
    graph, trained, fixed = nnx.split(params, (wrt and wrt.filter) or nnx.Param, ...)
    if wrt and not jax.tree.leaves(trained):
        raise wrt.selects_nothing(fixed)
    return _narrowed(Parts(trained, fixed, lambda *states: nnx.merge(graph, *states)), wrt)


def _narrowed(parts: Parts, wrt: Wrt | None) -> Parts:
    """`parts`, with the weights outside `wrt` among what is fixed, and `None` in their places."""
    if wrt is None:
        return parts
    with_paths, structure = jax.tree.flatten_with_path(parts.trained)
    leaves, is_selected = [x for _, x in with_paths], wrt.select(parts.trained)
    moves = [is_weight(x) and not selected for x, selected in zip(leaves, is_selected, strict=True)]

    def join(trained: PyTree, fixed: PyTree) -> PyTree:
        (moved, rest), stayed = (iter(fixed[0]), fixed[1]), iter(jax.tree.leaves(trained))
        merged = [next(moved if has_moved else stayed) for has_moved in moves]
        return parts.join(jax.tree.unflatten(structure, merged), rest)

    pairs = list(zip(leaves, moves, strict=True))
    trained = jax.tree.unflatten(structure, [None if has_moved else x for x, has_moved in pairs])
    frozen = tuple(
        FrozenLeaf(name_of(path), np.shape(x), np.dtype(x.dtype))
        for (path, x), selected in zip(with_paths, is_selected, strict=True)
        if is_number_array(x) and not selected
    )
    return Parts(trained, ([x for x, has_moved in pairs if has_moved], parts.fixed), join, frozen)
