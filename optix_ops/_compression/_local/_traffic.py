"""How many bytes `local_steps` will send, worked out before it trains."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh

from optix_ops._checks import check_integer
from optix_ops._compression._local._rounds import SPARSITY, Rounds
from optix_ops._compression._state import check_real
from optix_ops._compression._whole import all_reduce_bytes, whole_bytes


@dataclasses.dataclass(frozen=True)
class LocalStepsTraffic:
    """The bytes that each worker sends, as `local_steps_traffic` returns them. It prints a summary.

    Attributes:
      workers: The number of workers.
      every: The number of steps from one round to the next.
      dense_bytes_per_step: What an ordinary all-reduce of the gradient sends.
      compressed_bytes_per_round: What the compact messages take.
      whole_bytes_per_round: What the leaves that are sent whole take, with a number for every
        leaf and worker.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> traffic = ox.local_steps_traffic(jnp.zeros((1024, 1024)), 2, every=5)
      >>> traffic.bytes_per_round, traffic.total_bytes(steps=14)
      (68112, 136224)
    """

    workers: int
    every: int
    dense_bytes_per_step: int
    compressed_bytes_per_round: int
    whole_bytes_per_round: int

    @property
    def bytes_per_round(self) -> int:
        """What each worker sends in one round."""
        return self.compressed_bytes_per_round + self.whole_bytes_per_round

    def total_bytes(self, steps: int) -> int:
        """What each worker sends in the first `steps` steps."""
        check_integer("total_bytes", "steps", steps, at_least=0)
        return steps // self.every * self.bytes_per_round

    def __str__(self) -> str:
        dense = self.every * self.dense_bytes_per_step
        saving = f"{dense / self.bytes_per_round:.1f}x" if self.bytes_per_round else "-"
        return (
            f"Bytes that each worker sends in {self.every} steps ({self.workers} in all)\n"
            f"compressed leaves   {self.compressed_bytes_per_round:>15,}\n"
            f"whole leaves        {self.whole_bytes_per_round:>15,}\n"
            f"without compression {dense:>15,}\n"
            f"saving              {saving:>15}"
        )


def local_steps_traffic(
    params: optax.Params,
    workers: Mesh | int | None,
    *,
    every: int,
    sparsity: float = SPARSITY,
    axis_name: str | None = None,
    min_size: int = 16384,
) -> LocalStepsTraffic:
    """The bytes that `local_steps` with these arguments has each worker send.

    Each worker receives as much as it sends. Packet headers are not counted.

    Args:
      params: One copy of the parameters, without a worker axis, or only its shapes and dtypes.
      workers: The number of workers, or their mesh.
      every: As for `local_steps`.
      sparsity: As for `local_steps`.
      axis_name: As for `local_steps`.
      min_size: As for `local_steps`.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> params = {"kernel": jnp.zeros((1024, 1024)), "bias": jnp.zeros(1024)}
      >>> print(ox.local_steps_traffic(params, 2, every=5))
      Bytes that each worker sends in 5 steps (2 in all)
      compressed leaves            68,096
      whole leaves                  4,116
      without compression      20,992,000
      saving                       290.7x
    """
    function = "local_steps_traffic"
    rounds = Rounds.parse(function, workers, axis_name, every, sparsity, min_size)
    check_real(function, "parameter", params)
    team, leaves = rounds.workers, jax.eval_shape(jax.tree.leaves, params)
    dtype = jnp.result_type(jnp.float32, *(x.dtype for x in leaves if rounds.compresses(x.shape)))
    compressed = rounds.message(function, [x.shape for x in leaves]).bytes_sent(dtype, team.count)
    # As `_rounds._compare` sends them.
    notes = jax.ShapeDtypeStruct((len(leaves) + team.count + 1,), jnp.float32)
    whole = whole_bytes([*(x for x in leaves if not rounds.compresses(x.shape)), notes], team)
    dense = all_reduce_bytes(sum(x.size * x.dtype.itemsize for x in leaves), team.count)
    return LocalStepsTraffic(team.count, rounds.every, dense, compressed, whole)
