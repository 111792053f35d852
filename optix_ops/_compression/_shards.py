"""Keeps arrays divided among the devices of one worker, over the fast axes of its mesh."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from optix_ops._compression._layout import Layout
from optix_ops._compression._workers import Workers, shard_like
from optix_ops._trees import PyTree

# A shorter vector is taken for a bias, which is seldom sharded. It is the default `min_size`.
_LONGEST_BIAS = 16384
# What one device runs: (its buffer, what all have) -> (buffers of the same layout, what all have).
BufferProgram = Callable[[jax.Array, PyTree], tuple[Sequence[jax.Array], PyTree]]


def on_buffers(
    workers: Workers,
    layout: Layout,
    program: BufferProgram,
    leaves: Sequence[jax.Array],
    shared: PyTree = None,
) -> tuple[list[list[jax.Array]], PyTree]:
    """Within `Workers.map`: packs `leaves`, runs `program` on each device, and unpacks its buffers.

    A device's piece of a leaf is a run of consecutive entries, however the leaf is sharded, so
    results do not depend on the sharding. The compiler moves shards into pieces and back. For a
    matrix that is sharded by columns, that is an all-to-all over the fast axes.
    """

    def on_pieces(pieces: list[jax.Array], shared: PyTree) -> tuple[list[list[jax.Array]], PyTree]:
        buffers, common = program(layout.join(pieces), shared)
        return [layout.cut(buffer) for buffer in buffers], common

    if not workers.fast_axes:
        results, common = on_pieces(layout.flatten(leaves), shared)
        return [layout.unflatten(vectors) for vectors in results], common

    by_shard = P(workers.fast_axes)

    folded = dataclasses.replace(
        layout, shapes=tuple(_folded_shape(shape, workers.shards) for shape in layout.shapes)
    )

    def by_first_axis(x: jax.Array) -> jax.Array:
        # A bias would otherwise take on the sharding of its pieces.
        if x.ndim == 1 and x.size < _LONGEST_BIAS:
            return lax.with_sharding_constraint(x, P())
        # Left to itself, the compiler flattens a leaf that is sharded by columns by gathering it.
        return lax.with_sharding_constraint(x, by_shard) if x.ndim > 1 else x

    def by_last_axis(x: jax.Array) -> jax.Array:
        return lax.with_sharding_constraint(x, P(*[None] * (x.ndim - 1), workers.fast_axes))

    def reshape(x: jax.Array, shape: tuple[int, ...]) -> jax.Array:
        """Folds or unfolds the axes before the last, which moves nothing if that is sharded."""
        return x if x.shape == shape else by_last_axis(by_last_axis(x).reshape(shape))

    def to_vectors(leaves: list[jax.Array]) -> list[jax.Array]:
        return folded.flatten([by_first_axis(x) for x in map(reshape, leaves, folded.shapes)])

    def to_leaves(vectors: list[jax.Array]) -> list[jax.Array]:
        return list(map(reshape, map(by_first_axis, folded.unflatten(vectors)), layout.shapes))

    def run(leaves: list[jax.Array], shared: PyTree) -> tuple[list[list[jax.Array]], PyTree]:
        results, common = jax.shard_map(
            on_pieces,
            in_specs=(by_shard, P()),
            out_specs=(by_shard, P()),
            axis_names=set(workers.fast_axes),
            check_vma=False,
        )(to_vectors(leaves), shared)
        return [to_leaves(vectors) for vectors in results], common

    explicit = workers.explicit_fast_axes
    if explicit:  # Types cannot say how a flattened leaf is sharded, so the compiler is asked.
        specs = [jax.typeof(x).sharding.spec for x in leaves]
        traced = jax.jit(run)
        with jax.sharding.use_abstract_mesh(_as_automatic(explicit)):
            types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (leaves, shared))
            buffers, common = traced.eval_shape(*types)
        out = [specs] * len(buffers), jax.tree.map(lambda _: P(), common)
        run = jax.sharding.auto_axes(traced, axes=explicit, out_sharding=out)
    results, common = run(list(leaves), shared)
    return results, common


def _folded_shape(shape: tuple[int, ...], shards: int) -> tuple[int, ...]:
    """`shape`, with all axes but the last made one if the shards cannot share the first evenly.

    Of a kernel of shape (1, 200, 256), one device would hold all. As (200, 256) it divides.
    """
    if len(shape) < 2 or shape[0] % shards == 0 or shape[-1] < shards:
        return shape
    rows = math.prod(shape[:-1])
    return (rows, shape[-1]) if rows > 1 else shape[-1:]


def _as_automatic(axes: tuple[str, ...]) -> jax.sharding.AbstractMesh:
    automatic = dict.fromkeys(axes, jax.sharding.AxisType.Auto)
    return jax.sharding.get_abstract_mesh().update_axis_types(automatic)


def keep_sharding(workers: Workers, tree: PyTree, like: PyTree) -> PyTree:
    """Within `Workers.map`: each leaf of `tree`, sharded as its twin of the same shape is."""
    if not workers.fast_axes:
        return tree

    def alike(x: jax.Array, twin: jax.Array) -> jax.Array:
        x = shard_like(x, twin)
        if workers.fast_axes == workers.explicit_fast_axes or not x.ndim:
            return x
        # The sharding over automatic axes is not known until the program is compiled. The compiler
        # gives a result that of the first operand, and only then sees that the twin is not used.
        return lax.select(jnp.zeros_like(x, bool), twin.astype(x.dtype), x)

    return jax.tree.map(alike, tree, like)


def sharding_for(workers: Workers, like: object, *, stacked: bool) -> NamedSharding:
    """The sharding on the workers' mesh with the fast axes of `like`, and perhaps a worker axis."""
    assert workers.mesh is not None
    typed = jax.typeof(like) if isinstance(like, jax.core.Tracer) else like
    given = getattr(typed, "sharding", None)
    spec = workers.without_worker_axis(given.spec) if isinstance(given, NamedSharding) else ()
    return NamedSharding(workers.mesh, P(workers.axis_name, *spec) if stacked else P(*spec))


def stand_in(workers: Workers, leaf: jax.Array | jax.ShapeDtypeStruct) -> jax.Array:
    """A parameter that can enter a program on the workers' mesh. Only its sharding matters."""
    sharding = sharding_for(workers, leaf, stacked=False)
    if isinstance(leaf, jax.core.Tracer) or (
        isinstance(leaf, jax.Array) and leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    ):
        return leaf
    return jnp.zeros(np.shape(leaf), jnp.result_type(leaf), device=sharding)


def put(workers: Workers, x: ArrayLike, like: object = None, *, stacked: bool = False) -> jax.Array:
    """Places an array that every process has whole, and sends nothing."""
    if is_key(x):
        return through_key_data(lambda data: put(workers, data, stacked=stacked), x)
    host = np.asarray(x)
    if workers.mesh is None:
        return jnp.asarray(host)
    sharding = sharding_for(workers, like, stacked=stacked)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])


def restack(workers: Workers, x: ArrayLike, shape: tuple[int, ...], like: object) -> jax.Array:
    """Rows of `shape` for other workers. If their number changes, each gets the mean of the old.

    What cannot be averaged, such as a count or a key, comes from the first worker.
    """
    if is_key(x):
        return through_key_data(lambda d: restack(workers, d, (*shape, d.shape[-1]), None), x)
    host, wanted = np.asarray(x), (*workers.shape, *shape)
    if host.shape not in (shape, wanted):
        is_real = jnp.issubdtype(host.dtype, jnp.floating)
        host = host.mean(axis=0, dtype=np.float64).astype(host.dtype) if is_real else host[0]
    return put(workers, np.broadcast_to(host, wanted), like, stacked=True)


def is_key(x: object) -> TypeGuard[jax.Array]:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def through_key_data(move: Callable[[jax.Array], jax.Array], key: jax.Array) -> jax.Array:
    """Moves a random key as its integers, since NumPy cannot hold the key itself."""
    return jax.random.wrap_key_data(move(jax.random.key_data(key)), impl=jax.random.key_impl(key))


def keep_state_sharding(workers: Workers, state: optax.OptState, params: PyTree) -> optax.OptState:
    """Within `Workers.map`: an optimizer's state, with its moments sharded like the parameters."""
    by_path = dict(jax.tree.leaves_with_path(params))

    def place(path: jax.tree_util.KeyPath, x: jax.Array) -> jax.Array:
        twin = twin_of(by_path, path, np.shape(x))
        return x if twin is None else keep_sharding(workers, x, twin)

    return jax.tree.map_with_path(place, state)


def twin_of(
    params: dict[jax.tree_util.KeyPath, jax.Array],
    path: jax.tree_util.KeyPath,
    shape: tuple[int, ...],
) -> jax.Array | None:
    """The parameter that a state's leaf is a moment of: it has that shape, and ends that path."""
    candidates = (params.get(path[start:]) for start in range(len(path) + 1))
    return next((p for p in candidates if p is not None and np.shape(p) == shape), None)
