"""Correlated noise that is never stored: each step draws what it takes back a second time.

`_block_strategy.py` has the formula. The samples and the accounting are those of `_banded.py`. All
steps of a block share the key of their noise, and differ in its counter. A later `load` has other
keys, and takes the noise before it to be zero.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._privacy._schemes._banded import Banded, BandedMemory
from optix_ops._privacy._schemes._block_strategy import best_block_strategy
from optix_ops._privacy._schemes._scheme import Moment
from optix_ops._trees import PyTree


@dataclasses.dataclass(frozen=True)
class Redrawn(Banded):
    """Its memory has no `past_noise`, and the strategy's weights end to end as `band_weights`."""

    name = "redrawn"
    stores_noise = False

    @property
    def steps_per_key(self) -> int:
        return self.cycle

    def variance(self, steps: int) -> float:
        return best_block_strategy(self.cycle, steps).variance

    def error(self, steps: int) -> float:
        return best_block_strategy(self.cycle, steps).error

    def init_memory(self, params: PyTree, steps: int) -> BandedMemory:
        weights = jnp.asarray(best_block_strategy(self.cycle, steps).weights.ravel())
        start = jnp.zeros((), np.int32)
        return BandedMemory(weights, [], start, jnp.zeros((), np.uint32)).sealed(start)

    def noise(
        self,
        fresh: Sequence[jax.Array],
        memory: BandedMemory,
        moment: Moment,
        is_accepted: jax.Array,
    ) -> tuple[Sequence[jax.Array], BandedMemory]:
        memory = jax.tree.map(jnp.asarray, memory)
        since = memory.start_of_correlation(moment)
        by_age = memory.band_weights.reshape(self.cycle, -1)[moment.step % self.cycle]

        def weighted(weight: jax.Array, leaves: Sequence[jax.Array]) -> list[jax.Array]:
            return [weight.astype(w.real.dtype) * w for w in leaves]

        def add_earlier(sums: list[jax.Array], age: jax.Array) -> tuple[list[jax.Array], None]:
            # The weight of a step in the block before is 0.
            step = moment.step - age
            earlier = weighted(jnp.where(step >= since, by_age[age], 0), moment.fresh_at(step))
            return list(map(jnp.add, sums, earlier)), None

        ages = jnp.arange(1, len(by_age), dtype=np.int32)
        noise, _ = jax.lax.scan(add_earlier, weighted(by_age[0], fresh), ages)
        return noise, memory.after(moment, [], is_accepted)
