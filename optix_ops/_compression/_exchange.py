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
from jax.flatten_util import ravel_pytree
from jax.typing import DTypeLike

from optix_ops._compression._layout import Layout
from optix_ops._compression._schedule import Schedule, entries_sent
from optix_ops._compression._selection import largest_mask, largest_positions
from optix_ops._compression._workers import Workers

# All-reduce the whole buffer; all-reduce it with zeros for what is held back; or gather index and
# value pairs, so many from each leaf.
Route = Literal["whole", "masked"] | tuple[int, ...]


def choose_route(layout: Layout, k: tuple[int, ...], dtype: DTypeLike, workers: int) -> Route:
    """The way to send `k[i]` entries of each leaf `i` that takes the fewest bytes."""
    if list(k) == layout.sizes:
        return "whole"
    if workers == 1:  # Nothing is sent, and listing the entries only saves time if they are few.
        return k if 100 * sum(k) < layout.size else "masked"
    dense = all_reduce_bytes(layout.size * np.dtype(dtype).itemsize, workers)
    return k if gather_bytes(sum(k), dtype, workers) < dense else "masked"


def gather_bytes(pairs: int, dtype: DTypeLike, workers: int) -> int:
    """What each worker sends when all gather `pairs` indices and values from each other."""
    return (workers - 1) * pairs * 2 * np.dtype(dtype).itemsize


def all_reduce_bytes(size: int, workers: int) -> int:
    """What each worker sends in a ring all-reduce of `size` bytes."""
    return 2 * (workers - 1) * size // workers


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Plan:
    """One step's exchange. Its static part is the same at every step, so the step compiles once."""

    buffered: tuple[bool, ...] = dataclasses.field(metadata={"static": True})
    layout: Layout = dataclasses.field(metadata={"static": True})
    routes: tuple[Route, ...] = dataclasses.field(metadata={"static": True})
    route: jax.Array
    k: jax.Array  # For each buffered leaf.
    compressed: jax.Array  # For each buffered leaf: whether momentum is masked.


def plan_step(
    function: str,
    schedule: Schedule,
    shapes: Sequence[tuple[int, ...]],
    dtypes: Sequence[np.dtype],
    workers: int,
    step: jax.Array,
) -> Plan:
    buffered, layout, dtype = buffer_leaves(function, schedule, shapes, dtypes)
    table = [entries_sent(layout.sizes, stage.sparsity) for stage in schedule.stages]
    by_stage: list[Route] = [
        choose_route(layout, k, dtype, workers) if schedule.fixes_sizes else "masked" for k in table
    ]
    routes = tuple(dict.fromkeys(by_stage))
    stage = schedule.stage_index(step)
    sizes = jnp.array(layout.sizes, jnp.int32)
    compressed = (step >= schedule.begin) & (sizes >= schedule.min_size)
    k = jnp.stack([jnp.asarray(k, jnp.int32) for k in table])[stage]
    route = jnp.array([routes.index(route) for route in by_stage])[stage]
    return Plan(buffered, layout, routes, route, jnp.where(compressed, k, sizes), compressed)


def buffer_leaves(
    function: str, schedule: Schedule, shapes: Sequence[tuple[int, ...]], dtypes: Sequence[np.dtype]
) -> tuple[tuple[bool, ...], Layout, np.dtype]:
    """Which leaves go into the buffer that is compressed, where, and the buffer's dtype."""
    buffered = tuple(schedule.may_compress(math.prod(shape)) for shape in shapes)
    layout = Layout(tuple(itertools.compress(shapes, buffered)))
    if layout.size > 2_000_000_000:
        raise ValueError(
            f"{function}: got {layout.size:,} entries to compress, but indices have 32 bits. Use "
            "optax.partition to divide the model into parts of at most 2 billion entries."
        )
    return buffered, layout, jnp.result_type(jnp.float32, *itertools.compress(dtypes, buffered))


class Exchanged(NamedTuple):
    """One leaf after the exchange."""

    total: jax.Array  # The sum of what all workers sent.
    residual: jax.Array  # What this worker held back.
    masked: jax.Array | bool  # Where this worker's momentum is to be zeroed.


def exchange(
    residuals: Sequence[jax.Array], plan: Plan, workers: Workers
) -> tuple[list[Exchanged], jax.Array]:
    """One worker's side of the exchange, and whether all that was sent is finite.

    A NaN or an infinity is always among the largest entries of its leaf. So it reaches every
    worker, and they agree to skip the step without a message of its own.
    """
    large = [i for i, buffered in enumerate(plan.buffered) if buffered]
    small = [i for i, buffered in enumerate(plan.buffered) if not buffered]
    results, finite = {}, jnp.array(True)
    if small:
        flat, unflatten = ravel_pytree([residuals[i] for i in small])
        total = workers.sum(flat)
        finite &= jnp.isfinite(total).all()
        for i, leaf in zip(small, unflatten(total), strict=True):
            results[i] = Exchanged(leaf, jnp.zeros_like(leaf), False)
    if large:
        branches = [functools.partial(_send, route, plan, workers) for route in plan.routes]
        buffer = plan.layout.pack([residuals[i] for i in large])
        total, sent, buffer_finite = lax.switch(plan.route, branches, buffer)
        finite &= buffer_finite
        leaves = map(plan.layout.unpack, (total, buffer, sent))
        for i, masks, total, v, sent in zip(large, plan.compressed, *leaves, strict=True):
            results[i] = Exchanged(total, jnp.where(sent, 0, v), sent & masks)
    return [results[i] for i in range(len(residuals))], finite


def _send(
    route: Route, plan: Plan, workers: Workers, buffer: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The sum of what all sent, which entries this worker sent, and whether the sum is finite."""
    if isinstance(route, str):
        whole = route == "whole"
        mask = jnp.ones(buffer.shape, bool) if whole else largest_mask(buffer, plan.layout, plan.k)
        total = workers.sum(jnp.where(mask, buffer, 0))
        return total, mask, jnp.isfinite(total).all()

    own = largest_positions(buffer, plan.layout, route)
    positions, values = _gather_pairs(workers, own, buffer[own])

    # One scatter of all pairs would add in any order on a GPU, and the replicas would drift apart.
    def add(total: jax.Array, pairs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total.at[pairs[0]].add(pairs[1], indices_are_sorted=True, unique_indices=True), None

    total, _ = lax.scan(add, jnp.zeros(buffer.shape, buffer.dtype), (positions, values))
    mask = jnp.zeros(buffer.shape, bool).at[own].set(True, unique_indices=True)
    return total, mask, jnp.isfinite(total[positions]).all()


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
