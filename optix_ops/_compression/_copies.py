"""The workers' copies of the parameters, and the state of `local_steps` that ties them together."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

from optix_ops._checks import is_traced, leaf_name
from optix_ops._compression._shards import keep_sharding, restack, sharding_for
from optix_ops._compression._state import check_structure
from optix_ops._compression._workers import Workers
from optix_ops._dtypes import widen
from optix_ops._trees import PyTree, is_array


class Watch(NamedTuple):
    """What tells a worker's own steps from all else that may change its copy. See `_watch.py`.

    Attributes:
      steps: The number of steps since the last round.
      every: The setting of that name. From it `migrate` knows the `steps` of an old state.
      reach: For each worker and leaf, how far from the anchor the copy's own updates can have led.
      sketch: For each worker, a sum over its copy as the last round left it, and that sum's slack.
      parted: Whether a round has failed to make the copies equal.
    """

    steps: jax.Array
    every: jax.Array
    reach: jax.Array
    sketch: jax.Array
    parted: jax.Array


class LocalStepsState(NamedTuple):
    """The state of `local_steps`.

    Attributes:
      count: The number of steps so far.
      skipped: For each worker, the steps that it skipped because they were not finite.
      inner_state: The state of `inner`, with the worker axis in front.
      residual: What each worker has not sent yet, `e`. It is `None` for leaves that go whole.
      anchor: The shared parameters of the last round, in at least float32.
      outer_state: The state of `outer`.
      watch: What notices copies that were set, or that did not meet. Its fields are private.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx, params = ox.local_steps(optax.sgd(0.1), 2, every=3), jnp.ones(2)
      >>> updates, state = tx.update(jnp.array([1.0, jnp.nan]), tx.init(params), params)
      >>> state.skipped.tolist()
      [0, 1]
    """

    count: jax.Array  # type: ignore[assignment]  # Optax's name for it, though tuples have one.
    skipped: jax.Array
    inner_state: optax.OptState
    residual: optax.Updates
    anchor: optax.Params
    outer_state: optax.OptState
    watch: Watch


def replicate(
    params: optax.Params, workers: Mesh | int | None, *, axis_name: str | None = None
) -> optax.Params:
    """Gives each worker its own copy of the parameters, for `local_steps`.

    Args:
      params: The parameters, or their shapes as `jax.ShapeDtypeStruct`. With several processes,
        all pass the same values. Leaves that are not arrays stay as they are.
      workers: A mesh, a number of workers to simulate on one device, or `None` for one worker.
      axis_name: The workers' axis, if the mesh has several.

    Returns:
      `params`, with a leading worker axis on every array unless `workers` is `None`. On a mesh,
      each worker holds only its copy, sharded over the other axes as `params` was.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> ox.replicate({"kernel": jnp.ones((3, 4))}, workers=2)["kernel"].shape
      (2, 3, 4)
    """
    team = Workers.parse("replicate", workers, axis_name)

    def own_copy(_: tuple[()], x: jax.Array) -> tuple[jax.Array, None]:
        return keep_sharding(team, x, x), None

    on_mesh = jax.jit(lambda x: team.map(own_copy, (), x)[0])

    def copies(x: PyTree) -> PyTree:
        if isinstance(x, jax.ShapeDtypeStruct):
            sharding = sharding_for(team, x, stacked=True) if team.mesh else None
            return jax.ShapeDtypeStruct((*team.shape, *x.shape), x.dtype, sharding=sharding)
        if not is_array(x):
            return x
        if team.mesh is None:
            return lax.broadcast(jnp.asarray(x), team.shape)
        if is_traced(x):
            return on_mesh(x)
        if isinstance(x, jax.Array) and getattr(x.sharding, "mesh", None) == team.mesh:
            return jax.jit(on_mesh, out_shardings=sharding_for(team, x, stacked=True))(x)
        return restack(team, x, x.shape, like=x)

    return jax.tree.map(copies, params) if team.shape else params


def first_copy(workers: Workers, params: optax.Params) -> optax.Params:
    """The first worker's copy, on all workers."""
    if workers.mesh is None:
        return jax.tree.map(lambda p: p[0], params) if workers.shape else params

    def program(own: optax.Params, _: None) -> tuple[None, optax.Params]:
        is_first = workers.index() == 0
        first = jax.tree.map(lambda p: workers.sum(jnp.where(is_first, widen(p), 0)), own)
        return None, keep_sharding(workers, first, own)

    return workers.map_stacked(program, params, None)[1]


def check_equal_copies(function: str, workers: Workers, params: optax.Params) -> None:
    """Raises if a copy is not the first worker's. Traced values cannot be checked."""

    @jax.jit
    def compare(params: optax.Params) -> PyTree:
        return jax.tree.map(
            lambda p, first: ((widen(p) == widen(first)[None]) | jnp.isnan(p)).all(),
            params,
            first_copy(workers, params),
        )

    if not workers.shape or any(map(is_traced, jax.tree.leaves(params))):
        return
    for path, equal in jax.tree.leaves_with_path(compare(params)):
        if not is_traced(equal) and not equal:
            raise ValueError(
                f"{function}: the workers' copies of parameter '{leaf_name(path)}' differ at init. "
                "Make them with optix_ops.replicate, from the same values in every process."
            )


def is_local_state(node: PyTree) -> bool:
    return isinstance(node, LocalStepsState)


def find_state(function: str, state: optax.OptState) -> LocalStepsState:
    found = list(filter(is_local_state, jax.tree.leaves(state, is_leaf=is_local_state)))
    if len(found) != 1:
        raise ValueError(
            f"{function}: needs one LocalStepsState, but found {len(found)} in the state, a "
            f"{type(state).__name__}. Pass the state of local_steps, as its init returns it."
        )
    return found[0]


def split_state(state: LocalStepsState) -> tuple[PyTree, PyTree]:
    """The parts of the state that each worker has for itself, and those that all share."""
    steps, every, reach, sketch, parted = state.watch
    own = state.skipped, reach, sketch, state.inner_state, state.residual
    return own, (state.count, steps, every, parted, state.anchor, state.outer_state)


def join_state(own: PyTree, shared: PyTree) -> LocalStepsState:
    skipped, reach, sketch, inner_state, residual = own
    count, steps, every, parted, anchor, outer_state = shared
    watch = Watch(steps, every, reach, sketch, parted)
    return LocalStepsState(count, skipped, inner_state, residual, anchor, outer_state, watch)


def residual_by_leaf(state: LocalStepsState) -> list[jax.Array | None]:
    """An entry for each leaf of the parameters, which is `None` if it goes whole."""
    by_path = dict(jax.tree.leaves_with_path(state.residual))
    return [by_path.get(path) for path, _ in jax.tree.leaves_with_path(state.anchor)]


def check_saved_together(function: str, state: LocalStepsState, params: optax.Params) -> None:
    """Raises unless `params` are the copies of the workers that `state` is of."""
    check_structure(function, "parameters", params, state.anchor)
    anchors, front = jax.tree.leaves(state.anchor), np.shape(state.skipped)
    for (path, p), anchor in zip(jax.tree.leaves_with_path(params), anchors, strict=True):
        if p.shape != (*front, *anchor.shape):
            raise ValueError(
                f"{function}: parameter '{leaf_name(path)}' has shape {p.shape}, but the state is "
                f"for {(*front, *anchor.shape)}. Pass the copies that were saved with the state."
            )
