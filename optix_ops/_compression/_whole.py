"""Leaves that are sent whole, in one all-reduce, and the bytes that this takes."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from optix_ops._compression._layout import Layout
from optix_ops._compression._shards import on_buffers
from optix_ops._compression._workers import Workers

# A compact message is a sixtieth of the model by default, and a thousandth at a sparsity of 0.998.
_PIECES = 1024


def whole_layout(shapes: Sequence[tuple[int, ...]], shards: int) -> Layout:
    """The layout of leaves that are sent whole, which need no rows."""
    return Layout(tuple(shapes), shards, row=1)


def exchange_whole(
    workers: Workers,
    leaves: Sequence[jax.Array],
    add_up: Callable[[Workers, jax.Array], jax.Array] = Workers.sum,
) -> tuple[list[jax.Array], jax.Array]:
    """The sums of `leaves` over the workers, as one buffer, and whether all are finite."""
    filled = [x for x in leaves if x.size]
    empty = [jnp.zeros(x.shape, x.dtype) for x in leaves if not x.size]
    if not filled:
        return empty, jnp.array(True)

    def send(buffer: jax.Array, _: None) -> tuple[Sequence[jax.Array], jax.Array]:
        total = add_up(workers, buffer)
        return [total], on_all_shards(workers, jnp.isfinite(total).all())

    layout = whole_layout([x.shape for x in filled], workers.shards)
    (totals,), finite = on_buffers(workers, layout, send, filled)
    sums, nothing = iter(totals), iter(empty)
    return [next(sums if x.size else nothing).astype(x.dtype) for x in leaves], finite


def in_few_packets(workers: Workers, buffer: jax.Array) -> jax.Array:
    """The sum. Between two workers a gather takes the same bytes, and half the round trips."""
    return workers.gather(buffer).sum(0) if workers.count == 2 else workers.sum(buffer)


def in_pieces(workers: Workers, buffer: jax.Array) -> jax.Array:
    """The sum of a whole model, with no message larger than those that the link is sized for."""
    count = min(_PIECES, len(buffer))
    pieces = jnp.pad(buffer, (0, -len(buffer) % count)).reshape(count, -1)
    return lax.map(workers.sum, pieces).ravel()[: len(buffer)]


def on_all_shards(workers: Workers, holds: jax.Array) -> jax.Array:
    """Whether `holds` is true on every device of this worker."""
    return lax.psum((~holds).astype(jnp.int32), workers.fast_axes) == 0


def all_reduce_bytes(size: int, workers: int) -> int:
    """What each worker sends in a ring all-reduce of `size` bytes."""
    return 2 * (workers - 1) * size // workers


def whole_bytes(leaves: Sequence[jax.ShapeDtypeStruct], workers: Workers) -> int:
    """What each worker sends for leaves that go whole."""
    dtype = jnp.result_type(jnp.float32, *(x.dtype for x in leaves))
    entries = workers.shards * whole_layout([x.shape for x in leaves], workers.shards).size
    return all_reduce_bytes(entries * dtype.itemsize, workers.count)
