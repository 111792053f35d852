"""The mark on an argument of which each worker gets its own row."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._compression._workers import Workers
from optix_ops._trees import PyTree, is_array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _PerWorker:
    rows: PyTree


def per_worker(tree: PyTree) -> PyTree:
    """Marks an argument whose arrays have a row for each worker, which then gets only its own.

    It is for the further arguments of a `local_grad`, and the extra arguments of the `update` of
    `local_steps`. Those that are not marked reach every worker whole, whatever their shape.

    Args:
      tree: Arrays with a leading worker axis, such as the losses or the `aux` of
        `local_value_and_grad`. With `workers=None` they have none.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> grad = ox.local_grad(lambda w, x, scale: w * x.mean() * scale, workers=2)
      >>> grad(jnp.ones(()), jnp.ones(4), ox.per_worker(jnp.array([1.0, 5.0]))).tolist()
      [1.0, 5.0]
    """
    return _PerWorker(tree)


def is_per_worker(node: object) -> bool:
    return isinstance(node, _PerWorker)


def take_rows(
    function: str, workers: Workers, arguments: PyTree
) -> tuple[list[PyTree], PyTree, Callable[[list[PyTree], PyTree], PyTree]]:
    """The marked trees, the other arguments, and a function that joins a worker's two again."""
    nodes, structure = jax.tree.flatten(arguments, is_per_worker)
    marked = [node.rows for node in nodes if is_per_worker(node)]
    for path, x in (leaf for tree in marked for leaf in jax.tree.leaves_with_path(tree)):
        if workers.shape and not (is_array(x) and x.shape[:1] == workers.shape):
            raise ValueError(
                f"{function}: per_worker takes arrays with a row for each of the {workers.count} "
                f"workers, but '{leaf_name(path)}' is a {type(x).__name__} of shape {np.shape(x)}. "
                "Stack the workers' rows, or make them with optix_ops.replicate."
            )
    is_marked = list(map(is_per_worker, nodes))

    def join(own: list[PyTree], others: list[PyTree]) -> PyTree:
        sources = {True: iter(own), False: iter(others)}
        return jax.tree.unflatten(structure, [next(sources[flag]) for flag in is_marked])

    return marked, [node for node in nodes if not is_per_worker(node)], join
