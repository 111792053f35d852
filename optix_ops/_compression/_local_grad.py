"""Each worker's gradient of its own part of the batch, with nothing sent between workers."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from optix_ops._checks import check_flag, check_function, check_integer
from optix_ops._compression._own_draws import with_own_draws
from optix_ops._compression._per_worker import take_rows
from optix_ops._compression._workers import Workers
from optix_ops._documents import count_examples, divide, slice_examples
from optix_ops._dtypes import wide_dtype, widen
from optix_ops._trees import PyTree, check_has_weights, is_array, is_weight, take

# (params, batch, *args, **kwargs) -> the batch's mean loss, or that and a tree of other results.
LossFn = Callable[..., jax.Array | tuple[jax.Array, PyTree]]
# (examples, their key or None, their microbatch's number) -> ((loss, aux), grads) of one worker.
_Evaluate = Callable[
    [PyTree, jax.Array | None, jax.Array | int], tuple[tuple[jax.Array, PyTree], PyTree]
]


def local_grad(
    loss_fn: LossFn,
    workers: Mesh | int | None,
    *,
    axis_name: str | None = None,
    has_aux: bool = False,
    replicas: bool = False,
    microbatch_size: int | None = None,
) -> Callable[..., PyTree]:
    """Like `jax.grad`, but gives each worker's gradient of its own part of the batch.

    With `N` workers and `B` examples, worker `w` gets
    `g_w = grad(loss_fn)(params, batch[w*B/N : (w + 1)*B/N])`. On a mesh, `g_w` is computed and
    stays on that worker. `jax.grad` would all-reduce it, which is what compression is there to
    avoid (Lin et al., "Deep Gradient Compression", ICLR 2018).

    Each worker and microbatch draws its own dropout masks, wherever the key comes from. A key among
    the arguments is always made their own. Any other is if the draw grows with the batch, so fixed
    random features stay as they are.

    The examples of a `Ragged` are its outermost segments, and the loss gets a `Ragged` of the
    worker's own. If `pack(..., shards=N)` made it, worker `w` gets shard `w` instead, with the
    matching rows of the batch's other arrays.

    Args:
      loss_fn: `loss_fn(params, batch, *args, **kwargs)`, the mean loss of a batch.
      workers: A mesh, a number of workers to simulate on one device, or `None` for one worker.
      axis_name: The workers' axis, if the mesh has several. The loss may use it in collectives,
        and simulated workers take the name too.
      has_aux: Whether `loss_fn` returns `(loss, aux)`.
      replicas: Whether `params` has a copy for each worker, as `replicate` makes them for
        `local_steps`. Each gradient is then taken at the worker's own copy.
      microbatch_size: The most examples that a worker evaluates at once, to save memory. Their
        losses and gradients are averaged, with each example counting alike. `aux` gets an axis of
        microbatches after that of the workers.

    Returns:
      A function with the arguments of `loss_fn` that returns `grads`, or `(grads, aux)`. Unless
      `workers` is `None`, every leaf has a leading worker axis. Further arguments reach all workers
      whole, unless `per_worker` marks them. Leaves of `params` that are not floating-point arrays
      get the gradient `None`.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> grad = ox.local_grad(lambda w, x: jnp.mean(w * x), workers=2)
      >>> grad(jnp.ones(()), jnp.array([1.0, 3.0, 10.0, 30.0])).tolist()
      [2.0, 20.0]
    """
    value_and_grad = _on_each_worker(
        "local_grad", loss_fn, workers, axis_name, has_aux, replicas, microbatch_size
    )

    def grad(params: PyTree, batch: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        value, grads = value_and_grad(params, batch, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def local_value_and_grad(
    loss_fn: LossFn,
    workers: Mesh | int | None,
    *,
    axis_name: str | None = None,
    has_aux: bool = False,
    replicas: bool = False,
    microbatch_size: int | None = None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `local_grad`, but returns `(losses, grads)`, or `((losses, aux), grads)`.

    There is one loss for each worker. Their mean is the loss of the whole batch.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> value_and_grad = ox.local_value_and_grad(lambda w, x: jnp.mean(w * x), workers=2)
      >>> losses, grads = value_and_grad(jnp.array(2.0), jnp.array([1.0, 3.0, 10.0, 30.0]))
      >>> losses.tolist()
      [4.0, 40.0]
    """
    return _on_each_worker(
        "local_value_and_grad", loss_fn, workers, axis_name, has_aux, replicas, microbatch_size
    )


def _on_each_worker(
    function: str,
    loss_fn: LossFn,
    workers: Mesh | int | None,
    axis_name: str | None,
    has_aux: bool,
    replicas: bool,
    microbatch_size: int | None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    check_function(function, "loss_fn", loss_fn)
    check_flag(function, "has_aux", has_aux)
    check_flag(function, "replicas", replicas)
    if microbatch_size is not None:
        check_integer(function, "microbatch_size", microbatch_size, at_least=1)
    team = Workers.parse(function, workers, axis_name)

    def value_and_grad(
        params: PyTree, batch: PyTree, *args: PyTree, **kwargs: PyTree
    ) -> tuple[PyTree, PyTree]:
        check_has_weights(function, params)
        key = None
        if team.shape or microbatch_size:
            _check_batch(function, batch, team.count, microbatch_size if has_aux else None)
            batch = divide(function, batch, team.count) if team.shape else batch
            if is_array(kwargs.get("key")):
                key = kwargs.pop("key")
        if team.shape and key is not None:
            key = jax.random.split(key, team.count)
        # Only arrays are traced, so flags such as train=True stay Python values.
        param_arrays, fill_params = take(params, is_array)
        marked, others, join_arguments = take_rows(function, team, (args, kwargs))
        other_arrays, fill_others = take(others, is_array)
        if replicas:
            team.check_copies(function, "parameter", param_arrays)

        def program(part: PyTree, shared: PyTree) -> tuple[PyTree, None]:
            (batch, key, copies, marked), (common, others) = part, shared
            params = fill_params(team.own_row(copies) if replicas else common)
            arguments = join_arguments(team.own_row(marked), fill_others(others))
            weights, fill_weights = take(params, is_weight)

            def differentiate(examples: PyTree, key: jax.Array | None, arguments: PyTree) -> PyTree:
                args, kwargs = arguments
                keywords = kwargs if key is None else kwargs | {"key": key}

                def loss(weights: PyTree) -> PyTree:
                    result = loss_fn(fill_weights(weights), examples, *args, **keywords)
                    return result if has_aux else (result, None)

                return jax.value_and_grad(loss, has_aux=True)(weights)

            def evaluate(examples: PyTree, key: jax.Array | None, piece: jax.Array | int) -> PyTree:
                if team.count == 1 and microbatch_size is None:
                    return differentiate(examples, key, arguments)
                identity = team.index(), piece
                return with_own_draws(function, differentiate, examples, key, arguments, identity)

            key = team.own_row(key)
            if microbatch_size is None:
                value, grads = evaluate(batch, key, 0)
            else:
                value, grads = _in_microbatches(
                    function, evaluate, weights, batch, key, microbatch_size
                )
            return (value if has_aux else value[0], grads), None

        def run(own: PyTree, params: PyTree, others: PyTree) -> PyTree:
            (batch, key, marked), copies = own, params if replicas else None
            divided = team.divide(batch), key, copies, marked
            return team.map(program, divided, (None if replicas else params, others))[0]

        # Outside jit, shard_map runs one operation at a time and refuses meshes of several axes.
        compiled = run if team.mesh is None else jax.jit(run)
        return compiled((batch, key, marked), param_arrays, other_arrays)

    return value_and_grad


def _in_microbatches(
    function: str,
    evaluate: _Evaluate,
    weights: PyTree,
    batch: PyTree,
    key: jax.Array | None,
    size: int,
) -> tuple[tuple[jax.Array, PyTree], PyTree]:
    """What `evaluate` gives for the whole batch, from at most `size` examples at a time.

    For 10 examples and a size of 4, a loop adds up two microbatches with the weight 0.4 each, and
    the last two examples follow with the weight 0.2. The sums are kept in at least float32.
    """
    count = count_examples(function, batch)
    size = min(size, count)
    full, left_over = divmod(count, size)
    keys = None if key is None else jax.random.split(key, full + bool(left_over))

    def evaluate_at(index: jax.Array | int, length: int) -> PyTree:
        examples = slice_examples(function, batch, index * size, length)
        (loss, aux), grads = evaluate(examples, None if keys is None else keys[index], index)
        return (loss, grads), aux

    def add(total: PyTree, index: jax.Array | int, length: int = size) -> tuple[PyTree, PyTree]:
        means, aux = evaluate_at(index, length)
        return jax.tree.map(lambda t, x: t + length / count * widen(x), total, means), aux

    types, _ = jax.eval_shape(lambda: evaluate_at(0, size))
    # Made from the weights, the zeros are sharded as the gradients will be.
    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, wide_dtype(x.dtype)), (types[0], weights))
    total, aux = jax.lax.scan(add, zeros, jnp.arange(full))
    if left_over:
        total, _ = add(total, full, left_over)
    loss, grads = optax.tree.cast_like(total, types)
    return (loss, aux), grads


def _check_batch(function: str, batch: PyTree, workers: int, stacked_size: int | None) -> None:
    """Raises unless the workers divide the batch, and `stacked_size`, if given, each one's part."""
    size = count_examples(function, batch)
    if size == 0 or size % workers:
        raise ValueError(
            f"{function}: a batch of {size} examples does not divide among {workers} workers. "
            f"Make its size a positive multiple of {workers}."
        )
    part = size // workers
    if stacked_size and part > stacked_size and part % stacked_size:
        raise ValueError(
            f"{function}: with has_aux, the results of the microbatches are stacked, so "
            f"microbatch_size must divide each worker's {part} examples, got {stacked_size}."
        )
