"""The one model that the workers' copies stand for."""

import functools

import jax
import jax.numpy as jnp
import optax

from optix_ops._checks import check_flag, is_traced
from optix_ops._compression._copies import (
    LocalStepsState,
    check_saved_together,
    find_state,
    residual_by_leaf,
)
from optix_ops._compression._local import _watch
from optix_ops._compression._local._rounds import as_held, model_from, share_of_model
from optix_ops._compression._local._stacks import Stacks
from optix_ops._dtypes import widen
from optix_ops._raising import raise_if

_BETWEEN_ROUNDS = (
    "shared_params: the workers have taken steps since the last round, and the state alone does "
    "not hold them. Call shared_params(state, params), or pass stale=True for the last round's."
)


def shared_params(
    state: optax.OptState, params: optax.Params | None = None, *, stale: bool = False
) -> optax.Params:
    """The model, without a worker axis, for evaluation and export.

    With `params` it is the mean of the copies as they are now, with all that was held back. That
    is one exact exchange, so with several processes all call it. Training is not affected.

    Without, it is the anchor of the last round, and nothing is sent. Between rounds that is an
    error, unless you pass `stale=True`. Where `jax.jit` cannot raise it, the result is NaN.

    Args:
      state: Any optimizer state that holds one `LocalStepsState`.
      params: The workers' copies. The result has their dtypes, and otherwise at least float32.
      stale: Whether to give the last round's anchor, whatever has happened since.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx, params = ox.local_steps(optax.sgd(1.0), 2, every=5), ox.replicate(jnp.zeros(()), 2)
      >>> updates, state = tx.update(jnp.array([1.0, 3.0]), tx.init(params), params)
      >>> params = optax.apply_updates(params, updates)
      >>> float(ox.shared_params(state, params)), float(ox.shared_params(state, stale=True))
      (-2.0, 0.0)
    """
    check_flag("shared_params", "stale", stale)
    found = find_state("shared_params", state)
    # Copied, so that the result outlives a state that is donated to the next step.
    if stale:
        dtypes = found.anchor if params is None else params
        return jax.tree.map(lambda a, p: jnp.copy(a).astype(p.dtype), found.anchor, dtypes)
    if params is None:
        model, have_parted = jax.tree.map(jnp.copy, found.anchor), found.watch.parted
    else:
        check_saved_together("shared_params", found, params)
        model, have_parted = _mean_model(found, params)
    is_wrong = raise_if(jnp.asarray(have_parted), _watch.PARTED)
    if params is None:
        is_wrong |= raise_if(jnp.asarray(found.watch.steps > 0), _BETWEEN_ROUNDS)
    if not is_traced(is_wrong):
        return model
    return jax.tree.map(lambda x: jnp.where(is_wrong, jnp.nan, x), model)


@jax.jit
def _mean_model(state: LocalStepsState, params: optax.Params) -> tuple[optax.Params, jax.Array]:
    """And whether the copies have parted, as far as that shows now."""
    results = jax.tree.map(lambda x: jax.typeof(x).sharding, (state.anchor, state.watch.parted))
    if axes := results[1].mesh.explicit_axes:
        return jax.sharding.auto_axes(_of_all_copies, axes=axes, out_sharding=results)(
            state, params
        )
    return _of_all_copies(state, params)


def _of_all_copies(state: LocalStepsState, params: optax.Params) -> tuple[optax.Params, jax.Array]:
    watch, (leaves, structure) = state.watch, jax.tree.flatten(params)
    own = leaves, residual_by_leaf(state), watch.reach, watch.sketch
    if not state.skipped.ndim:  # One worker, which has no axis.
        own = jax.tree.map(lambda x: x[None], own)
    leaves, residual, reach, sketches = own
    copies, dtypes = list(map(widen, leaves)), [p.dtype for p in leaves]
    anchor = jax.tree.leaves(state.anchor)
    starts = list(map(as_held, dtypes, anchor))
    singly = Stacks(tuple((i,) for i in range(len(leaves))))

    def distances(copy: list[jax.Array]) -> jax.Array:
        return _watch.distances(singly, singly.stack(starts), singly.stack(copy))

    is_set = (jax.vmap(distances)(copies) > reach).any(0)
    shares = map(jax.vmap(share_of_model, (None, None, 0, 0)), is_set, starts, copies, residual)
    model = map(model_from, is_set, anchor, (share.mean(0) for share in shares))
    rounded = [x.astype(dtype) for x, dtype in zip(model, dtypes, strict=True)]

    fresh = jax.vmap(functools.partial(_watch.sketch_of, singly))(copies, reach)
    sums, slacks = jnp.where(watch.steps == 0, fresh, sketches).T
    return jax.tree.unflatten(structure, rounded), watch.parted | _watch.differ(sums, slacks.mean())
