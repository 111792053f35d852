"""How many bytes `dgc_momentum` will send, worked out before it trains."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import optax
from jax.sharding import Mesh

from optix_ops._checks import check_integer
from optix_ops._compression._dgc._exchange import buffer_leaves, choose_route, gather_bytes
from optix_ops._compression._dgc._schedule import Schedule, entries_sent
from optix_ops._compression._state import check_real
from optix_ops._compression._whole import all_reduce_bytes, whole_bytes
from optix_ops._compression._workers import Workers
from optix_ops._dtypes import wide_dtype


class StageTraffic(NamedTuple):
    first_step: int
    sparsity: float | None
    bytes_per_step: int
    sends_pairs: bool


@dataclasses.dataclass(frozen=True)
class DGCTraffic:
    """The bytes that each worker sends, as `dgc_traffic` returns them. It prints as a table.

    Attributes:
      workers: The number of workers.
      dense_bytes_per_step: What an ordinary all-reduce of the gradient sends.
      stages: In order, each with its `first_step`, its `sparsity` (`None` before compression
        begins), its `bytes_per_step`, and `sends_pairs`: whether indices and values are gathered,
        or a dense all-reduce is cheaper.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> traffic = ox.dgc_traffic(jnp.zeros((1024, 1024)), 2, rampup_begin_step=1)
      >>> [stage.bytes_per_step for stage in traffic.stages], traffic.total_bytes(steps=3)
      ([4194304, 8392], 4211088)
    """

    workers: int
    dense_bytes_per_step: int
    stages: tuple[StageTraffic, ...]

    def total_bytes(self, steps: int) -> int:
        """What each worker sends in the first `steps` steps."""
        check_integer("total_bytes", "steps", steps, at_least=0)
        ends = [min(stage.first_step, steps) for stage in self.stages] + [steps]
        return sum(
            stage.bytes_per_step * int(end - start)
            for stage, (start, end) in zip(self.stages, itertools.pairwise(ends), strict=True)
        )

    def __str__(self) -> str:
        lines = [
            f"Bytes that each worker sends in a step ({self.workers} in all)",
            "from step  sparsity  exchange             bytes   saving",
        ]
        for first_step, sparsity, size, sends_pairs in self.stages:
            saving = f"{self.dense_bytes_per_step / size:.1f}x" if size else "-"
            level = "none" if sparsity is None else f"{sparsity:g}"
            how = "pairs" if sends_pairs else "all-reduce"
            lines.append(f"{first_step:>9}  {level:>8}  {how:<10} {size:>15,} {saving:>8}")
        lines.append(f"{'without compression':>19}  all-reduce {self.dense_bytes_per_step:>15,}")
        return "\n".join(lines)


def dgc_traffic(
    params: optax.Params,
    workers: Mesh | int | None,
    *,
    axis_name: str | None = None,
    sparsity: float | Sequence[float] = 0.999,
    rampup_begin_step: int = 0,
    rampup_steps: int = 1,
    min_size: int = 16384,
) -> DGCTraffic:
    """The bytes that `dgc_momentum` with these arguments has each worker send, stage by stage.

    Among `N` workers, gathering `k` float32 pairs costs each `8*k*(N - 1)` bytes, and a ring
    all-reduce of `n` entries costs each `8*n*(N - 1)/N`. Each worker receives as much as it sends.
    Packet headers are not counted.

    Args:
      params: The parameters, or only their shapes and dtypes from `jax.eval_shape`.
      workers: The number of workers, or their mesh.
      axis_name: As for `dgc_momentum`.
      sparsity: As for `dgc_momentum`.
      rampup_begin_step: As for `dgc_momentum`.
      rampup_steps: As for `dgc_momentum`.
      min_size: As for `dgc_momentum`.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> params = {"kernel": jnp.zeros((1024, 1024)), "bias": jnp.zeros(1024)}
      >>> print(ox.dgc_traffic(params, 8, sparsity=(0.75, 0.99, 0.999), rampup_steps=300))
      Bytes that each worker sends in a step (8 in all)
      from step  sparsity  exchange             bytes   saving
              0      0.75  all-reduce       7,347,200     1.0x
            100      0.99  pairs              594,384    12.4x
            200     0.999  pairs               65,912   111.5x
      without compression  all-reduce       7,347,200
    """
    function = "dgc_traffic"
    team = Workers.parse(function, workers, axis_name)
    count, shards = team.count, team.shards
    schedule = Schedule.parse(function, sparsity, rampup_begin_step, rampup_steps, min_size)
    check_real(function, "parameter", params)
    leaves = jax.eval_shape(jax.tree.leaves, params)
    buffered, layout, dtype = buffer_leaves(
        function, schedule, [x.shape for x in leaves], [wide_dtype(x.dtype) for x in leaves], shards
    )
    small = [x for x, large in zip(leaves, buffered, strict=True) if not large]
    small_bytes = whole_bytes(small, team)

    def stage_traffic(first_step: int, level: float | None) -> StageTraffic:
        route = choose_route(layout, entries_sent(layout.sizes, level), dtype, count)
        if isinstance(route, str):
            size = all_reduce_bytes(shards * layout.size * dtype.itemsize, count)
        else:
            size = gather_bytes(sum(route) + -sum(route) % shards, dtype, count)
        return StageTraffic(first_step, level, size + small_bytes, not isinstance(route, str))

    dense = all_reduce_bytes(sum(x.size * x.dtype.itemsize for x in leaves), count)
    return DGCTraffic(count, dense, tuple(stage_traffic(*stage) for stage in schedule.stages))
