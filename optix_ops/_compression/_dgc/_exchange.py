"""What the workers send each other in one step, and how."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from optix_ops._compression._dgc._schedule import Schedule, entries_sent
from optix_ops._compression._layout import Layout
from optix_ops._compression._selection import largest_mask, largest_positions
from optix_ops._compression._shards import on_buffers
from optix_ops._compression._whole import (
    all_reduce_bytes,
    exchange_whole,
    on_all_shards,
    whole_layout,
)
from optix_ops._compression._workers import Workers

# All-reduce the whole buffer; all-reduce it with zeros for what is held back; or gather index and
# value pairs, so many from each leaf.
Route = Literal["whole", "masked"] | tuple[int, ...]

# Positions are int32, and travel as the bits of a finite float32, of which 2**31 - 2**24 are normal
# and positive. This is a round number below that.
_MOST_ENTRIES = 2_000_000_000


def choose_route(layout: Layout, k: tuple[int, ...], dtype: DTypeLike, workers: int) -> Route:
    """The way to send `k[i]` entries of each leaf `i` that takes the fewest bytes."""
    if list(k) == layout.sizes:
        return "whole"
    if workers == 1:  # Nothing is sent, and listing the entries saves time only below some 1%.
        return k if 100 * sum(k) < layout.size else "masked"
    dense = all_reduce_bytes(layout.shards * layout.size * np.dtype(dtype).itemsize, workers)
    return k if gather_bytes(sum(k), dtype, workers) < dense else "masked"


def gather_bytes(pairs: int, dtype: DTypeLike, workers: int) -> int:
    """What each worker sends when all gather `pairs` indices and values from each other."""
    return (workers - 1) * pairs * 2 * np.dtype(dtype).itemsize


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StepPlan:
    """One step's exchange. Its static part is the same at every step, so the step compiles once."""

    buffered: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    routes: tuple[Route, ...] = dataclasses.field(metadata={"static": True})
    route: jax.Array  # Which of `routes` this step takes.
    k: jax.Array  # For each buffered leaf.
    compressed: jax.Array  # For each buffered leaf: whether momentum is masked.


def plan_step(
    function: str,
    schedule: Schedule,
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[np.dtype],
    workers: Workers,
    step: jax.Array,
) -> StepPlan:
    """Works out every stage's `k` and route in Python, and picks those of the traced `step`."""
    buffered, layout, dtype = buffer_leaves(function, schedule, shapes, dtypes, workers.shards)
    table = [entries_sent(layout.sizes, stage.sparsity) for stage in schedule.stages]
    by_stage: list[Route] = [
        choose_route(layout, k, dtype, workers.count) if schedule.fixes_sizes else "masked"
        for k in table
    ]
    routes = tuple(dict.fromkeys(by_stage))
    stage = schedule.stage_index(step)
    sizes = jnp.array(layout.sizes, jnp.int32)
    compressed = (step >= schedule.begin) & (sizes >= schedule.min_size)
    k = jnp.stack([jnp.asarray(k, jnp.int32) for k in table])[stage]
    route = jnp.array([routes.index(route) for route in by_stage])[stage]
    return StepPlan(buffered, layout, routes, route, jnp.where(compressed, k, sizes), compressed)


def buffer_leaves(
    function: str,
    schedule: Schedule,
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[np.dtype],
    shards: int,
) -> tuple[tuple[bool, ...], Layout, np.dtype]:
    """Which leaves go into the buffer that is compressed, where, and the buffer's dtype."""
    buffered = tuple(schedule.may_compress(math.prod(shape)) for shape in shapes)
    layout = Layout(tuple(itertools.compress(shapes, buffered)), shards)
    if shards * layout.size > _MOST_ENTRIES:
        raise ValueError(
            f"{function}: got {shards * layout.size:,} entries to compress, but indices have 32 "
            "bits. Use optax.partition to divide the model into parts of at most 2 billion entries."
        )
    return buffered, layout, jnp.result_type(jnp.float32, *itertools.compress(dtypes, buffered))


class Exchanged(NamedTuple):
    """One leaf after the exchange."""

    total: jax.Array  # The sum of what all workers sent.
    residual: jax.Array  # What this worker held back.
    masked: jax.Array | bool  # Where this worker's momentum is to be zeroed.


def exchange(
    residuals: Sequence[jax.Array], plan: StepPlan, workers: Workers
) -> tuple[list[Exchanged], jax.Array]:
    """One worker's side of the exchange, and whether all that was sent is finite.

    A NaN or an infinity is always among the largest entries of its leaf. So it reaches every
    worker, and they agree to skip the step without a message of its own.
    """
    large = [i for i, buffered in enumerate(plan.buffered) if buffered]
    small = [i for i, buffered in enumerate(plan.buffered) if not buffered]
    totals, finite = exchange_whole(workers, [residuals[i] for i in small])
    results = {
        i: Exchanged(x, jnp.zeros_like(x), False) for i, x in zip(small, totals, strict=True)
    }
    if large:

        def send(buffer: jax.Array, plan: StepPlan) -> tuple[Sequence[jax.Array], jax.Array]:
            branches = [functools.partial(_send, route, plan, workers) for route in plan.routes]
            total, sent, finite = lax.switch(plan.route, branches, buffer)
            return (total, sent), on_all_shards(workers, finite)

        leaves = [residuals[i] for i in large]
        (totals, sent), large_finite = on_buffers(workers, plan.layout, send, leaves, plan)
        finite &= large_finite
        masking = whole_layout([()] * len(large), shards=1).cut(plan.compressed)
        for i, total, was_sent, masks in zip(large, totals, sent, masking, strict=True):
            results[i] = _after_sending(total, residuals[i], was_sent, masks)
    return [results[i] for i in range(len(residuals))], finite


@jax.jit  # So that leaves of one shape are traced once.
def _after_sending(total: jax.Array, v: jax.Array, sent: jax.Array, masks: jax.Array) -> Exchanged:
    return Exchanged(total, jnp.where(sent, 0, v), sent & masks[0])


def _send(
    route: Route, plan: StepPlan, workers: Workers, buffer: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sum of what all sent, which entries this device sent, and whether the sum is finite."""
    axes = workers.fast_axes
    if isinstance(route, str):
        everything = jnp.ones(buffer.shape, bool)
        mask = everything if route == "whole" else largest_mask(buffer, plan.layout, plan.k, axes)
        total = workers.sum(jnp.where(mask, buffer, 0))
        return total, mask, jnp.isfinite(total).all()

    # On shards, positions beyond the buffer stand for entries of other devices, and are dropped.
    own = largest_positions(buffer, plan.layout, route, axes)
    if axes:
        positions, values = _gather_pairs_of_shards(workers, own, buffer)
    else:
        positions, values = _gather_pairs(workers, own, buffer[own])

    # One scatter of all pairs would add in any order on a GPU, and the replicas would drift apart.
    def add(total: jax.Array, pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        at = total.at[pairs[0]]
        return at.add(pairs[1], indices_are_sorted=not axes, unique_indices=not axes), None

    total, _ = lax.scan(add, jnp.zeros(buffer.shape, buffer.dtype), (positions, values))
    mask = jnp.zeros(buffer.shape, bool).at[own].set(True, unique_indices=not axes)
    return total, mask, jnp.isfinite(total[positions]).all()


def _gather_pairs_of_shards(
    workers: Workers, own: jax.Array, buffer: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Every worker's pairs, with positions in this device's buffer, or beyond it for another's.

    A worker's pairs fall unevenly on its shards, but a message has a fixed size. So the shards
    first join their lists, and each sends an equal part: of 6 pairs that fall 5 and 1, 3 each.
    """
    axes, size = workers.fast_axes, len(buffer)
    shard, is_here = lax.axis_index(axes), own < size
    counts = lax.all_gather(is_here.sum(dtype=jnp.int32), axes)
    earlier = (jnp.cumsum(counts) - counts)[shard]

    def even_part(x: jax.Array) -> jax.Array:
        # Each shard moves its entries behind those of earlier shards, so the sum joins the lists.
        padded = jnp.pad(jnp.where(is_here, x, 0), (0, -len(x) % workers.shards))
        return lax.psum_scatter(jnp.roll(padded, earlier), axes, tiled=True)

    parts = _gather_pairs(workers, even_part(own + shard * size), even_part(buffer[own]))
    positions, values = (lax.all_gather(x, axes, axis=1, tiled=True) for x in parts)
    return jnp.where(positions // size == shard, positions % size, size), values


def _gather_pairs(
    workers: Workers, positions: jax.Array, values: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Every worker's positions and values, in one collective."""
    # Positions travel as floats, because a bitcast of the values would hide them from jax.grad.
    # The offset keeps them clear of subnormal numbers, which hardware may flush to zero.
    offset = 2 ** jnp.finfo(values.dtype).nmant
    codes = positions.astype(f"int{8 * values.dtype.itemsize}") + offset
    message = workers.gather(jnp.stack([lax.bitcast_convert_type(codes, values.dtype), values]))
    all_positions = lax.bitcast_convert_type(message[:, 0], codes.dtype) - offset
    return all_positions.astype(jnp.int32), message[:, 1]
