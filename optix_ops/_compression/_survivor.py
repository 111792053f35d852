"""What one process still holds of a run after another has died."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optix_ops._compression._copies import is_local_state, join_state, split_state
from optix_ops._compression._shards import is_key, through_key_data
from optix_ops._compression._state import DGCState
from optix_ops._trees import PyTree


def survivor(params: optax.Params, state: optax.OptState) -> tuple[optax.Params, optax.OptState]:
    """This process's workers, as a run of their own in NumPy arrays. Nothing is sent.

    When a process dies, the others' next exchange fails, and they can no longer read or save an
    array that spans all of them. They can save this, and a new run takes it up with
    `resize_local_steps_state` or `resize_dgc_state`. Lost are the dead workers' steps since the
    last round, and what they had held back.

    Args:
      params: The parameters from before the step that failed, which must not have been donated.
      state: The state that goes with them, of `local_steps` or `dgc_momentum`.

    Returns:
      `(params, state)`, whose worker axis has only the workers of this process.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> params = ox.replicate(jnp.zeros(3), workers=2)
      >>> state = ox.local_steps(optax.sgd(1.0), workers=2, every=5).init(params)
      >>> params, state = ox.survivor(params, state)
      >>> ox.resize_local_steps_state(state, params, 1)[0].shape
      (1, 3)
    """
    states = list(filter(_is_state, jax.tree.leaves(state, _is_state)))
    if not states:
        raise ValueError(
            f"survivor: found no LocalStepsState or DGCState in a {type(state).__name__}. "
            "Call survivor(params, state)."
        )
    for x in jax.tree.leaves((params, state)):
        if isinstance(x, jax.Array) and x.is_deleted():
            raise ValueError(
                "survivor: an array was donated to a step, and is gone. Pass the parameters and "
                "the state from before the step that failed, and do not donate them."
            )

    def own_part(node: PyTree) -> PyTree:
        if is_local_state(node):
            rows, common = split_state(node)
            return join_state(of_workers(rows), jax.tree.map(_held, common))
        if isinstance(node, DGCState):
            return DGCState(*map(_held, node[:2]), *of_workers(node[2:]))
        return _held(node)

    def of_workers(tree: PyTree) -> PyTree:
        return jax.tree.map(functools.partial(_held, rows=rows), tree)

    first = states[0]
    rows = _rows_here(
        first.skipped if is_local_state(first) else jax.tree.leaves(first.residual)[0]
    )
    own_params = of_workers(params) if is_local_state(first) else jax.tree.map(_held, params)
    return own_params, jax.tree.map(own_part, state, is_leaf=_is_state)


def joined_rows(*arrays: jax.Array) -> jax.Array | np.ndarray:
    """Several survivors' workers, on one axis."""
    return (jnp if is_key(arrays[0]) else np).concatenate(arrays)


def _is_state(node: PyTree) -> bool:
    return is_local_state(node) or isinstance(node, DGCState)


def _rows_here(stacked: jax.Array) -> list[int] | None:
    """The workers that this process has a device of, or `None` for all."""
    if not isinstance(stacked, jax.Array) or stacked.is_fully_addressable:
        return None
    workers = range(len(stacked))
    return sorted({row for shard in stacked.addressable_shards for row in workers[shard.index[0]]})


def _held(x: PyTree, rows: list[int] | None = None) -> PyTree:
    """`x`, or these rows of it, put together from the shards on this process's devices."""
    if not isinstance(x, jax.Array):
        return x
    if is_key(x):
        return through_key_data(functools.partial(_held, rows=rows), x)
    if x.is_fully_addressable or x.is_fully_replicated:
        return np.array(x) if rows is None else np.asarray(x)[rows]
    whole = np.empty(x.shape if rows is None else (len(rows), *x.shape[1:]), x.dtype)
    shards = {str(shard.index): shard for shard in x.addressable_shards}.values()
    if sum(math.prod(shard.data.shape) for shard in shards) != whole.size:
        raise ValueError(
            f"survivor: this process holds only a part of its workers' array of shape {x.shape}, "
            "since a worker spans several processes. Resume from a checkpoint."
        )
    for shard in shards:
        first, *others = shard.index
        place = first if rows is None else [rows.index(row) for row in range(len(x))[first]]
        whole[(place, *others)] = shard.data
    return whole
