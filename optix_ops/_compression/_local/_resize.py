"""Moves a run of `local_steps` to other workers."""

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from optix_ops._compression._copies import (
    LocalStepsState,
    check_saved_together,
    find_state,
    is_local_state,
    join_state,
    split_state,
)
from optix_ops._compression._local._watch import PARTED
from optix_ops._compression._shards import put, restack, twin_of
from optix_ops._compression._survivor import joined_rows
from optix_ops._compression._workers import Workers
from optix_ops._trees import PyTree


def resize_local_steps_state(
    state: optax.OptState,
    params: optax.Params,
    workers: Mesh | int | None,
    *,
    axis_name: str | None = None,
    like: optax.Params | None = None,
) -> tuple[optax.Params, optax.OptState]:
    """Moves a run of `local_steps` to other workers, at any step.

    Every new worker starts from the mean over the old ones of the copy, of what was held back and
    of the state of `inner`, so the next round receives all that it was owed. Counts come from the
    first worker, and `skipped` starts again. If the number of workers stays, each keeps its own.

    Args:
      state: Any optimizer state that holds one `LocalStepsState`, in JAX or NumPy arrays. With
        several processes, all call this with the same state. Or a list of the states that
        `survivor` gave in several processes.
      params: The old workers' copies, or the list of the survivors'.
      workers: The new workers, as for `local_steps`.
      axis_name: The workers' axis, if the mesh has several.
      like: One copy of the parameters, or their shapes, sharded over the other axes of the mesh as
        the result should be. By default, it is not sharded over them.

    Returns:
      The copies and the state for the new workers.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> params = ox.replicate(jnp.zeros(3), workers=4)
      >>> state = ox.local_steps(optax.adamw(1e-3), workers=4, every=5).init(params)
      >>> params, state = ox.resize_local_steps_state(state, params, 2)
      >>> params.shape
      (2, 3)
    """
    function = "resize_local_steps_state"
    new = Workers.parse(function, workers, axis_name)
    if isinstance(state, list) and all(map(_holds_a_state, state)):
        params, state = _of_all_survivors(function, params, state)
    old = find_state(function, state)
    check_saved_together(function, old, params)
    if old.watch.parted:
        raise ValueError(PARTED)
    front, twins = np.shape(old.skipped), dict(jax.tree.leaves_with_path(like))

    def own(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        shape = x.shape[len(front) :]
        return restack(new, x, shape, twin_of(twins, path, shape))

    def shared(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        return put(new, x, twin_of(twins, path, np.shape(x)))

    def move(node: PyTree) -> PyTree:
        if not is_local_state(node):
            return put(new, node)
        if front != new.shape:
            # The mean copy is no farther from the anchor than the farthest.
            reach = np.reshape(node.watch.reach, (-1, node.watch.reach.shape[-1])).max(0)
            watch = node.watch._replace(
                reach=np.broadcast_to(reach, (*front, len(reach))),
                sketch=np.zeros_like(node.watch.sketch),
            )
            node = node._replace(skipped=np.zeros_like(node.skipped), watch=watch)
        rows, common = split_state(node)
        return join_state(jax.tree.map_with_path(own, rows), jax.tree.map_with_path(shared, common))

    return jax.tree.map_with_path(own, params), jax.tree.map(move, state, is_leaf=is_local_state)


def _holds_a_state(tree: PyTree) -> bool:
    return any(map(is_local_state, jax.tree.leaves(tree, is_local_state)))


def _of_all_survivors(
    function: str, params: list[optax.Params], states: list[optax.OptState]
) -> tuple[optax.Params, optax.OptState]:
    """Their workers side by side. A death in a round may let some finish it, and those are kept."""
    if not isinstance(params, list) or len(params) != len(states) or not states:
        raise ValueError(
            f"{function}: got a list of {len(states)} states, so params must be a list of as many "
            "survivors' copies."
        )

    def last_round(state: LocalStepsState) -> int:
        return int(state.count - state.watch.steps)

    rounds = [last_round(find_state(function, state)) for state in states]
    runs = zip(params, states, rounds, strict=True)
    kept_params, kept_states = zip(*((p, s) for p, s, at in runs if at == max(rounds)), strict=True)

    def join(*nodes: PyTree) -> PyTree:
        if not is_local_state(nodes[0]):
            return nodes[0]
        rows, common = zip(*map(split_state, nodes), strict=True)
        return join_state(jax.tree.map(joined_rows, *rows), common[0])

    state = jax.tree.map(join, *kept_states, is_leaf=is_local_state)
    return jax.tree.map(joined_rows, *kept_params), state
