"""One worker's first state, and its own step. All of it runs within `Workers.map`.

An optimizer cannot set the copy `p` to the anchor. In a round it returns the *jump* `anchor - p`,
and in floating point the sum of the two may miss by one rounding of the jump. The miss is part of
the next change, so it does not add up.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

from optix_ops._compression._copies import LocalStepsState, Watch, residual_by_leaf
from optix_ops._compression._local import _watch
from optix_ops._compression._local._rounds import (
    OwnStep,
    Rounds,
    Standing,
    applied,
    as_held,
    change_of,
    kept_unless,
    meet,
)
from optix_ops._compression._shards import keep_sharding, keep_state_sharding
from optix_ops._compression._workers import shard_like
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar
from optix_ops._loops import once_if
from optix_ops._trees import PyTree

# Rounded to the nearest number, a sum moves by twice what was added at most. The rest is margin.
_REACH_OF_AN_UPDATE = 2.5


def start_worker(
    rounds: Rounds,
    inner: optax.GradientTransformation,
    outer: optax.GradientTransformation,
    params: optax.Params,
    first_params: optax.Params,
) -> LocalStepsState:
    """One worker's first state, from its own copy and that of the first worker."""
    team, zero = rounds.workers, jnp.zeros((), jnp.int32)
    params, anchor = jax.tree.map(widen, (params, first_params))
    anchor = keep_sharding(team, jax.tree.map(jnp.copy, anchor), params)
    residual = jax.tree.map(
        lambda p: keep_sharding(team, jnp.zeros_like(p), p) if rounds.compresses(p.shape) else None,
        params,
    )
    inner_state = keep_state_sharding(team, inner.init(params), params)
    outer_state = keep_state_sharding(team, outer.init(anchor), anchor)
    reach, sketch = (jnp.zeros(n, np.float32) for n in (len(jax.tree.leaves(params)), 2))
    watch = Watch(zero, zero + rounds.every, reach, sketch, parted=jnp.zeros((), bool))
    return LocalStepsState(zero, zero, inner_state, residual, anchor, outer_state, watch)


def step_worker(
    rounds: Rounds,
    inner: optax.GradientTransformationExtraArgs,
    outer: optax.GradientTransformation,
    decay: Scalar,
    grads: optax.Updates,
    state: LocalStepsState,
    params: optax.Params,
    extra_args: dict[str, PyTree],
) -> tuple[optax.Updates, LocalStepsState]:
    """One worker's step, with the round that may follow it."""
    team, watch = rounds.workers, state.watch
    leaves, structure = jax.tree.flatten(params)
    as_tree = functools.partial(jax.tree.unflatten, structure)
    copy, dtypes = list(map(widen, leaves)), [p.dtype for p in leaves]
    # Before the first step the anchor is what the copies then are, whatever `init` saw.
    anchor = jax.tree.leaves(state.anchor)
    adopted = map(
        functools.partial(kept_unless, state.count == 0), map(team.as_shared, copy), anchor
    )
    anchor = keep_sharding(team, list(adopted), anchor)
    sketch = watch.sketch
    if team.count > 1:
        stacks = rounds.stacks(copy, dtypes)
        take_sketch = functools.partial(_watch.sketch_of, stacks, copy, watch.reach)
        sketch = lax.cond(watch.steps == 0, take_sketch, lambda: watch.sketch)

    params = as_tree(copy)
    grads = jax.tree.map(lambda g, p: shard_like(g.astype(p.dtype), p), grads, params)
    updates, inner_state = inner.update(grads, state.inner_state, params, **extra_args)
    updates = keep_sharding(team, optax.tree.cast_like(jax.tree.leaves(updates), copy), copy)
    measured = list(map(_measure, dtypes, copy, updates, jax.tree.leaves(grads)))
    sizes, spoils = (jnp.array([x[i] for x in measured], np.float32) for i in range(2))
    is_taken = ~spoils.any()
    inner_state = jax.tree.map(
        functools.partial(kept_unless, is_taken), inner_state, state.inner_state
    )
    reach = watch.reach + jnp.where(is_taken, _REACH_OF_AN_UPDATE * sizes, 0)

    count = optax.safe_increment(state.count)
    is_round = count % rounds.every == 0
    residual = residual_by_leaf(state)
    before = Standing(residual, anchor, state.outer_state, reach, watch.parted)
    step = OwnStep(copy, dtypes, structure, updates, is_taken, sketch)
    take_part = functools.partial(meet, rounds, outer, decay, step)
    after = take_part(before) if rounds.every == 1 else once_if(is_round, take_part, before)

    per_leaf = zip(dtypes, copy, updates, after.anchor, strict=True)
    updates = [_update_or_jump(*leaf, is_taken, is_round) for leaf in per_leaf]
    steps = jnp.where(is_round, 0, watch.steps + 1)
    return as_tree(keep_sharding(team, updates, copy)), LocalStepsState(
        count=count,
        skipped=jnp.where(is_taken, state.skipped, optax.safe_increment(state.skipped)),
        inner_state=keep_sharding(team, inner_state, state.inner_state),
        residual=as_tree(after.residual),
        anchor=as_tree(after.anchor),
        outer_state=after.outer_state,
        watch=Watch(steps, jnp.full_like(steps, rounds.every), after.reach, sketch, after.parted),
    )


# What is done to each leaf is jitted, so that leaves of one shape are traced once.


@functools.partial(jax.jit, static_argnums=0)
def _measure(
    dtype: np.dtype, p: jax.Array, u: jax.Array, g: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The largest magnitude in `u`, and 1 if the step would spoil the copy or the state."""
    p, u, g = lax.stop_gradient((p, applied(np.True_, p, u), g))
    fits = ~jnp.isfinite(p) | (jnp.abs(p + u) <= float(jnp.finfo(dtype).max))
    both = jnp.abs(u).astype(np.float32), (~(fits & jnp.isfinite(g))).astype(np.float32)
    return _watch.reduce_both(lax.max, *both, range(u.ndim))


@functools.partial(jax.jit, static_argnums=0)
def _update_or_jump(
    dtype: np.dtype,
    p: jax.Array,
    u: jax.Array,
    anchor: jax.Array,
    is_taken: jax.Array,
    is_round: jax.Array,
) -> jax.Array:
    return jnp.where(is_round, change_of(as_held(dtype, anchor), p), applied(is_taken, p, u))
