"""Any optimizer on each worker's own copy, with a sparse exchange after every few steps."""

import functools

import jax
import numpy as np
import optax
from jax.sharding import Mesh

from optix_ops._checks import check_number, leaf_name
from optix_ops._compression._copies import (
    LocalStepsState,
    Watch,
    check_equal_copies,
    first_copy,
    join_state,
    split_state,
)
from optix_ops._compression._local._rounds import SPARSITY, Rounds
from optix_ops._compression._local._steps import start_worker, step_worker
from optix_ops._compression._local._watch import PARTED
from optix_ops._compression._per_worker import take_rows
from optix_ops._compression._state import check_real, check_structure, masked_paths
from optix_ops._compression._workers import Workers, shard_like
from optix_ops._hyperparams import non_negative
from optix_ops._raising import raise_if
from optix_ops._trees import PyTree, is_array


def local_steps(
    inner: optax.GradientTransformation,
    workers: Mesh | int | None,
    *,
    every: int,
    sparsity: float = SPARSITY,
    outer: optax.GradientTransformation | None = None,
    decay: float = 1.0,
    axis_name: str | None = None,
    min_size: int = 16384,
) -> optax.GradientTransformationExtraArgs:
    """Each worker runs `inner` on its own copy of the parameters, and they meet in sparse rounds.

    Nothing is sent between rounds. After every `every` steps, each of `N` workers `w` does this:

        e_w = decay*e_w + (anchor - p_w)
        send the largest (1 - sparsity) of e_w, coarsely rounded, and subtract what was sent
        anchor += outer's update for the gradient (the sum of what all sent)/N
        p_w = anchor

    Parameters come from `replicate`, and gradients from `local_grad(..., replicas=True)`. They and
    the updates have a leading worker axis. The updates are in at least float32, and must be applied
    as they are, so every other transformation goes inside `inner`. `shared_params` gives the model.

    A round makes the copies equal, up to one rounding of each entry's own jump. Copies that do not
    meet are an error. Weights may be loaded into all copies at any step, and training goes on from
    them.

    A worker whose gradient or update is not finite skips its own step: its copy and its state of
    `inner` are kept, and `LocalStepsState.skipped` counts it. It still takes part in the round.

    Args:
      inner: Any Optax optimizer. It sees no worker axis. It gets the extra arguments of `update`,
        and of those marked by `per_worker`, the worker's own row.
      workers: A mesh, a number of workers to simulate on one device, or `None` for one worker.
      every: The number of steps from one round to the next.
      sparsity: The share of each leaf that is held back, in [0, 1). At 0, exact values are sent.
      outer: The optimizer of the anchor, which takes a step in each round. By default
        `optax.sgd(1.0)`, which averages.
      decay: The share of what was held back that is kept from one round to the next, in [0, 1].
        Below 1, compressed leaves move less than those that go whole.
      axis_name: The workers' axis, if the mesh has several. The others may shard the parameters.
      min_size: Leaves with fewer entries are sent whole and exactly.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx = ox.local_steps(optax.sgd(1.0), workers=2, every=2)
      >>> params = ox.replicate(jnp.zeros(()), workers=2)
      >>> state = tx.init(params)
      >>> for _ in range(2):
      ...     updates, state = tx.update(jnp.array([1.0, 3.0]), state, params)
      ...     params = optax.apply_updates(params, updates)
      ...     print(params.tolist())
      [-1.0, -3.0]
      [-4.0, -4.0]

    References:
      Douillard et al., "DiLoCo: Distributed Low-Communication Training of Language Models", 2023.
      Sarfi et al., "Communication Efficient LLM Pre-training with SparseLoCo", 2025.
    """
    outer = optax.sgd(1.0) if outer is None else outer
    for name, tx in (("inner", inner), ("outer", outer)):
        if not (hasattr(tx, "init") and hasattr(tx, "update")):
            raise TypeError(
                f"local_steps: {name} must be an Optax optimizer, such as optax.adamw(1e-3), got "
                f"{tx!r}."
            )
    rounds = Rounds.parse("local_steps", workers, axis_name, every, sparsity, min_size)
    team, inner = rounds.workers, optax.with_extra_args_support(inner)
    kept_share = non_negative("local_steps", "decay", decay)
    check_number("local_steps", "decay", kept_share, at_least=0, at_most=1)
    worker_step = functools.partial(step_worker, rounds, inner, outer, kept_share)

    def build(params: optax.Params) -> LocalStepsState:
        def program(own: optax.Params, first: optax.Params) -> tuple[PyTree, PyTree]:
            return split_state(start_worker(rounds, inner, outer, own, first))

        return join_state(*team.map_stacked(program, params, first_copy(team, params)))

    def init(params: optax.Params) -> LocalStepsState:
        check_real("local_steps", "parameter", params)
        _check_whole_model(team, params)
        team.check_copies("local_steps", "parameter", params)
        if any(isinstance(p, jax.ShapeDtypeStruct) for p in jax.tree.leaves(params)):
            # The anchor needs values, so the state is abstract too: one to restore into.
            lowered = jax.jit(build).lower(params)
            return jax.tree.map(
                lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
                lowered.out_info,
                lowered.compile().output_shardings,
            )
        check_equal_copies("local_steps", team, params)
        return jax.jit(build)(params)

    def step(
        grads: optax.Updates,
        state: LocalStepsState,
        params: optax.Params,
        extra_args: dict[str, PyTree],
    ) -> tuple[optax.Updates, LocalStepsState]:
        own_extras, other_extras, join_extras = take_rows("local_steps", team, extra_args)

        def program(own: PyTree, shared_state: PyTree) -> tuple[PyTree, PyTree]:
            grads, params, own_extras, own_state = own
            state = join_state(own_state, shared_state)
            updates, state = worker_step(
                grads, state, params, join_extras(own_extras, other_extras)
            )
            own_state, shared_state = split_state(state)
            return (updates, own_state), shared_state

        own_state, shared_state = split_state(state)
        (updates, own_state), shared_state = team.map_stacked(
            program, (grads, params, own_extras, own_state), shared_state
        )
        result = updates, join_state(own_state, shared_state)
        return result if team.mesh else jax.tree.map(shard_like, result, (params, state))

    compiled_step = jax.jit(step)

    def update(
        grads: optax.Updates,
        state: LocalStepsState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, LocalStepsState]:
        _check_fit(rounds, grads, state, params)
        if all(is_array(x) or isinstance(x, float) for x in jax.tree.leaves(extra_args)):
            updates, state = compiled_step(grads, state, params, extra_args)
        else:  # An extra argument such as a string or a function cannot be traced.
            with_extras = functools.partial(step, extra_args=extra_args)
            updates, state = jax.jit(with_extras)(grads, state, params)
        if team.count == 1:
            return updates, state
        watch = state.watch._replace(parted=raise_if(state.watch.parted, PARTED))
        return updates, state._replace(watch=watch)

    return optax.GradientTransformationExtraArgs(init, update)


def _check_whole_model(team: Workers, params: optax.Params) -> None:
    if team.count > 1 and (left_out := masked_paths(params)):
        raise ValueError(
            f"local_steps: a wrapper around it leaves out '{leaf_name(left_out[0])}', whose copies "
            "would never meet. Put optax.partition, masked or selective_transform inside: "
            "local_steps(optax.partition(...), workers)."
        )


def _check_fit(
    rounds: Rounds, grads: optax.Updates, state: LocalStepsState, params: optax.Params | None
) -> None:
    """Raises unless gradients, state and parameters belong together and to these settings."""
    team = rounds.workers
    check_real("local_steps", "gradient", grads)
    if params is None:
        raise ValueError(
            "local_steps: a round needs the parameters, got params=None. Call "
            "update(grads, state, params)."
        )
    _check_whole_model(team, params)
    if not isinstance(state.watch, Watch):
        raise TypeError(
            "local_steps: the state is of an earlier release. Open it with optix_ops.migrate."
        )
    if isinstance(state.count, jax.ShapeDtypeStruct):
        raise TypeError(
            "local_steps: the state is abstract, since init was given only shapes. Restore a "
            "checkpoint into it, or call init with the parameters."
        )
    if np.shape(state.skipped) != team.shape:
        raise ValueError(
            f"local_steps: the state has the worker axis {np.shape(state.skipped)}, but these "
            f"workers need {team.shape}. Use optix_ops.resize_local_steps_state."
        )
    fixes = {
        "parameter": (params, "Make them with optix_ops.replicate(params, workers)."),
        "gradient": (grads, "Use optix_ops.local_grad(loss, workers, replicas=True)."),
    }
    for noun, (tree, fix) in fixes.items():
        check_structure("local_steps", f"{noun}s", tree, state.anchor)
        anchors = jax.tree.leaves(state.anchor)
        for (path, x), anchor in zip(jax.tree.leaves_with_path(tree), anchors, strict=True):
            if np.shape(x) != (shape := (*team.shape, *anchor.shape)):
                lacks = ", without a worker axis" if np.shape(x) == anchor.shape else ""
                raise ValueError(
                    f"local_steps: {noun} '{leaf_name(path)}' has shape {np.shape(x)}{lacks}, but "
                    f"these workers need {shape}. {fix}"
                )
    expected = jax.tree.map(lambda a: a if rounds.compresses(a.shape) else None, state.anchor)
    if jax.tree.structure(expected) != jax.tree.structure(state.residual):  # type: ignore[operator]
        raise ValueError(
            f"local_steps: sparsity={rounds.sparsity} and min_size={rounds.min_size} compress "
            "other leaves than the state was made for. Keep the settings, or call init again."
        )
