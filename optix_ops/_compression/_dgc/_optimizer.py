"""Momentum SGD with Deep Gradient Compression."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from optix_ops._checks import as_python, check_flag, check_learning_rate, check_number, is_traced
from optix_ops._compression._dgc import _parts
from optix_ops._compression._dgc._exchange import Exchanged, exchange, plan_step
from optix_ops._compression._dgc._schedule import Schedule
from optix_ops._compression._dgc._states import check_fit, initial_state
from optix_ops._compression._shards import keep_sharding
from optix_ops._compression._state import DGCState, check_real
from optix_ops._compression._workers import Workers, shard_like
from optix_ops._dtypes import update_dtype, widen
from optix_ops._hyperparams import Scalar, fraction
from optix_ops._trees import PyTree, nodes_at


def dgc_momentum(
    learning_rate: optax.ScalarOrSchedule,
    momentum: float = 0.9,
    *,
    workers: Mesh | int | None = None,
    axis_name: str | None = None,
    nesterov: bool = False,
    sparsity: float | Sequence[float] = 0.999,
    rampup_begin_step: int = 0,
    rampup_steps: int = 1,
    min_size: int = 16384,
    weight_decay: float = 0.0,
    weight_decay_mask: PyTree | Callable[[optax.Params], PyTree] | None = None,
    clip_norm: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Momentum SGD in which each worker sends only the largest entries of its update.

    At step `t`, each of `N` workers does this with each leaf of `n` entries:

        G = clip(g, clip_norm*sqrt(N)) + weight_decay*p
        u = momentum*u + G
        v = v + (G + momentum*u if nesterov else u)
        if t < rampup_begin_step or n < min_size:
            send all of v, and zero it
        else:
            send the max(1, round(n*(1 - s))) entries of largest |v|, and zero u and v there
        p = p - learning_rate*(the sum of what all sent)/N

    If any worker's gradient is not finite, all skip the step: the update is zero, `u` and `v` are
    kept, and `DGCState.skipped` counts it.

    Args:
      learning_rate: A number or a schedule.
      momentum: The decay of `u`.
      workers: A mesh of devices or hosts, a number of workers to simulate on one device, or `None`
        for one worker. Unless it is `None`, gradients have a leading worker axis, as `local_grad`
        returns them. Updates always have the parameters' shapes.
      axis_name: The workers' axis, if the mesh has several.
      nesterov: Whether to use Nesterov momentum.
      sparsity: The share `s` of each leaf that is held back, in [0, 1). The values of a sequence
        share `rampup_steps` equally, but have one step at least. The last one stays.
      rampup_begin_step: The first compressed step.
      rampup_steps: The length of the warm-up through the values of `sparsity`.
      min_size: Leaves with fewer entries are always sent whole.
      weight_decay: The strength of L2 decay, which enters before the momentum.
      weight_decay_mask: Which leaves decay: a tree of booleans (a prefix of the parameters), or a
        function from the parameters to one. By default, all.
      clip_norm: The limit that the norm of the mean gradient would be given. Each worker clips the
        norm of its own whole tree to `clip_norm*sqrt(N)`.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> tx = ox.dgc_momentum(1.0, workers=2, sparsity=0.75, min_size=0)
      >>> grads = jnp.array([[8.0, 1.0, 1.0, 1.0], [1.0, 1.0, -4.0, 1.0]])
      >>> updates, state = tx.update(grads, tx.init(jnp.zeros(4)))
      >>> updates.tolist()
      [-4.0, -0.0, 2.0, -0.0]

    References:
      Lin, Han, Mao, Wang and Dally, "Deep Gradient Compression: Reducing the Communication
      Bandwidth for Distributed Training", ICLR 2018.
    """
    function = "dgc_momentum"
    check_learning_rate(function, learning_rate)
    schedule = Schedule.parse(function, sparsity, rampup_begin_step, rampup_steps, min_size)
    return _dgc(
        function,
        learning_rate,
        momentum,
        workers,
        axis_name,
        nesterov,
        schedule,
        weight_decay,
        weight_decay_mask,
        clip_norm,
    )


def scale_by_dgc(
    momentum: float = 0.9,
    *,
    workers: Mesh | int | None = None,
    axis_name: str | None = None,
    nesterov: bool = False,
    sparsity: float | Sequence[float] = 0.999,
    rampup_begin_step: int = 0,
    rampup_steps: int = 1,
    min_size: int = 16384,
    weight_decay: float = 0.0,
    weight_decay_mask: PyTree | Callable[[optax.Params], PyTree] | None = None,
    clip_norm: float | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`dgc_momentum` without the learning rate: its result is the mean of what the workers sent.

    Transformations before it in a chain see the worker axis. Those after it see ordinary updates,
    the same on every worker. The arguments are those of `dgc_momentum`.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx = optax.chain(ox.scale_by_dgc(sparsity=0.5, min_size=0), optax.clip(3.0))
      >>> updates, state = tx.update(jnp.array([1.0, 5.0, -2.0, 0.5]), tx.init(jnp.zeros(4)))
      >>> updates.tolist()
      [0.0, 3.0, -2.0, 0.0]
    """
    function = "scale_by_dgc"
    schedule = Schedule.parse(function, sparsity, rampup_begin_step, rampup_steps, min_size)
    return _dgc(
        function,
        None,
        momentum,
        workers,
        axis_name,
        nesterov,
        schedule,
        weight_decay,
        weight_decay_mask,
        clip_norm,
    )


def _dgc(
    function: str,
    learning_rate: optax.ScalarOrSchedule | None,
    momentum: Scalar,
    workers: Mesh | int | None,
    axis_name: str | None,
    nesterov: bool,
    schedule: Schedule,
    weight_decay: float,
    weight_decay_mask: PyTree,
    clip_norm: float | None,
) -> optax.GradientTransformationExtraArgs:
    momentum = fraction(function, "momentum", momentum)
    check_flag(function, "nesterov", nesterov)
    check_number(function, "weight_decay", weight_decay, at_least=0)
    if clip_norm is not None:
        check_number(function, "clip_norm", clip_norm, above=0)
    # optax.inject_hyperparams traces a number of workers too. The state's shape then tells it.
    given = None if is_traced(workers) else Workers.parse(function, as_python(workers), axis_name)
    if given and given.mesh and not schedule.fixes_sizes:
        raise TypeError(
            f"{function}: on a mesh, sparsity and min_size fix the size of the messages, so they "
            "cannot be traced. Under optax.inject_hyperparams, list both in static_args."
        )

    def init(params: optax.Params) -> DGCState:
        team = given or Workers.parse(function, workers, axis_name)
        if team.shape:
            _parts.sign(params)
        return initial_state(function, params, team)

    def update(
        grads: optax.Updates, state: DGCState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, DGCState]:
        u, v = jax.tree.leaves(state.velocity), jax.tree.leaves(state.residual)
        team = given or Workers.parse(function, len(u[0]) if u else 1, axis_name)
        check_real(function, "gradient", grads)
        check_fit(function, grads, state, params, team)
        if team.shape:
            _parts.check_all_exchanged(function, grads)
        g = [jnp.asarray(leaf) for leaf in jax.tree.leaves(grads)]
        shapes = [x.shape[len(team.shape) :] for x in u]
        plan = plan_step(function, schedule, shapes, [x.dtype for x in u], team, state.count)
        decayed = _decayed(function, params, weight_decay, weight_decay_mask) or [None] * len(g)

        (u, v), (means, finite) = _step(
            team, bool(nesterov), (g, u, v), (decayed, plan, momentum, weight_decay, clip_norm)
        )
        if learning_rate is not None:
            # Before the cast: a residual may be too large for float16 until it is scaled.
            rate = learning_rate(state.count) if callable(learning_rate) else learning_rate
            means = optax.tree.scale(-rate, means)
        skipped = jnp.where(finite, state.skipped, optax.safe_increment(state.skipped))
        as_tree = functools.partial(jax.tree.unflatten, jax.tree.structure(grads))
        new_state = DGCState(optax.safe_increment(state.count), skipped, as_tree(u), as_tree(v))
        weights = [None] * len(g) if params is None else nodes_at(jax.tree.structure(grads), params)
        dtypes = map(update_dtype, g, weights)
        return as_tree([x.astype(dtype) for x, dtype in zip(means, dtypes, strict=True)]), new_state

    return optax.with_extra_args_support(optax.GradientTransformation(init, update))


def _decayed(
    function: str, params: optax.Params | None, weight_decay: float, mask: PyTree
) -> list[jax.Array | None]:
    """The leaves of `params`, with `None` for those that do not decay. Empty if none does."""
    if not is_traced(weight_decay) and weight_decay == 0:
        return []
    if params is None:
        raise ValueError(
            f"{function}: weight_decay needs the parameters, got params=None. "
            "Call update(grads, state, params)."
        )
    mask = True if mask is None else mask(params) if callable(mask) else mask
    try:
        chosen = jax.tree.leaves(jax.tree.broadcast(mask, params))
    except ValueError as error:
        raise ValueError(
            f"{function}: weight_decay_mask must be a prefix of the parameters' tree "
            f"{jax.tree.structure(params)}, got {jax.tree.structure(mask)}."
        ) from error
    for on in chosen:
        check_flag(function, "each leaf of weight_decay_mask", on)
    return [p if on else None for p, on in zip(jax.tree.leaves(params), chosen, strict=True)]


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(workers: Workers, nesterov: bool, own: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
    program = functools.partial(_worker_step, workers, nesterov)
    (u, v), (means, finite) = workers.map_stacked(program, own, shared)
    u, v, means = (jax.tree.map(shard_like, leaves, own[1]) for leaves in (u, v, means))
    return (u, v), (means, finite)


def _worker_step(
    workers: Workers, nesterov: bool, own: PyTree, shared: PyTree
) -> tuple[PyTree, PyTree]:
    grads, old_u, old_v = own
    decayed, plan, momentum, weight_decay, clip_norm = shared

    G = keep_sharding(workers, [widen(g) for g in grads], old_u)
    if clip_norm is not None and G:
        G = _clip(G, widen(clip_norm) * math.sqrt(workers.count))
    G = [g if p is None else g + weight_decay * widen(p) for g, p in zip(G, decayed, strict=True)]

    v = [_accumulate(nesterov, momentum, *leaf) for leaf in zip(G, old_u, old_v, strict=True)]
    exchanged, finite = exchange(v, plan, workers)
    finished = [
        _finish(workers.count, momentum, finite, *leaf)
        for leaf in zip(exchanged, G, old_u, old_v, strict=True)
    ]
    u, v, means = (keep_sharding(workers, [x[i] for x in finished], old_u) for i in range(3))
    return (u, v), (means, finite)


# What is done to each leaf is jitted, so that leaves of one shape are traced once.


@functools.partial(jax.jit, static_argnums=0)
def _accumulate(
    nesterov: bool, momentum: jax.Array, g: jax.Array, u: jax.Array, v: jax.Array
) -> jax.Array:
    u = momentum * u + g
    return (v + (g + momentum * u if nesterov else u)).astype(v.dtype)


@functools.partial(jax.jit, static_argnums=0)
def _finish(
    workers: int,
    momentum: jax.Array,
    finite: jax.Array,
    leaf: Exchanged,
    g: jax.Array,
    old_u: jax.Array,
    old_v: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """A leaf's new `u` and `v`, and the mean of what was sent. A skipped step changes nothing."""
    # Working u out again is cheaper than keeping a copy until it is known whether the step counts.
    u = jnp.where(finite, momentum, 1) * old_u + jnp.where(finite, g, 0)
    u = jnp.where(finite & leaf.masked, 0, u).astype(old_u.dtype)
    v = jnp.where(finite, leaf.residual.astype(old_v.dtype), old_v)
    return u, v, jnp.where(finite, leaf.total / workers, 0)


def _clip(grads: list[jax.Array], limit: ArrayLike) -> list[jax.Array]:
    """Limits the norm of all leaves together, even if its square overflows."""

    def squared_norm(scale: ArrayLike) -> jax.Array:
        return jnp.stack([jnp.square(g * scale).sum() for g in grads]).sum()

    # The largest float32 times 2**-80 is 2**48, so 2**32 squares of it still have a finite sum.
    squared = squared_norm(1.0)
    small = 2.0 ** -(jnp.finfo(squared.dtype).maxexp * 5 // 8)
    shrink = jnp.where(jnp.isinf(squared), small, 1).astype(squared.dtype)
    squared = squared_norm(shrink)
    # The root of 0 has no derivative.
    norm = jnp.where(squared == 0, 0, jnp.sqrt(jnp.where(squared == 0, 1, squared)))
    over = norm > limit * shrink
    return [jnp.where(over, g * shrink * (limit / jnp.where(over, norm, 1)), g) for g in grads]
