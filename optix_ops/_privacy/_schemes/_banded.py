"""Banded correlated noise, and the samples that it needs. The cycle is as long as the band is wide.

    z[t] = (fresh - c[1] z[t-1] - ... - c[b-1] z[t-b+1]) / c[0]

`_strategy.py` explains that, and finds `c`. The past noise lies in the optimizer's state, and
whoever could read it there could subtract it from the last steps. So it is encrypted under a secret
of the `load`. A later `load` cannot read it, and takes it to be zero.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optix_ops._abstract import zeros_for_abstract
from optix_ops._dtypes import wide_dtype
from optix_ops._privacy._random._cipher import with_pads
from optix_ops._privacy._random._normal import joined_like, real_parts
from optix_ops._privacy._random._words import Words, scrambled, secret_words
from optix_ops._privacy._schemes._poisson import Poisson
from optix_ops._privacy._schemes._scheme import Moment
from optix_ops._privacy._schemes._strategy import best_strategy
from optix_ops._trees import PyTree, is_weight
from optix_ops._varying import vary_with


class BandedMemory(NamedTuple):
    """The memory of `Banded`.

    Attributes:
      band_weights: the strategy's coefficients. A run keeps them if it is made longer, since the
        guarantee is for one set of them.
      past_noise: for each leaf, the encrypted bits of the noise of the last `bands - 1` steps. That
        of step t is at `t % (bands - 1)` on the first axis, so a step writes one place and moves
        nothing.
      correlated_since: the first step whose noise can be read.
      memory_seal: a checksum of those three and the step, which shows if they were reset.
    """

    band_weights: jax.Array
    past_noise: list[jax.Array]
    correlated_since: jax.Array
    memory_seal: jax.Array

    def sealed(self, step: jax.Array) -> "BandedMemory":
        """This memory with the seal for `step`.

        A memory that was reset, or taken from another step, shows in any leaf. So the seal reads
        one leaf, and the cheapest.
        """
        smallest = sorted((x for x in self.past_noise if x.size), key=lambda x: x.size)[:1]
        words = _bits(jnp.asarray(self.band_weights, np.float32)), *smallest, self.correlated_since
        sums = [jnp.asarray(x).astype(np.uint32).sum(dtype=np.uint32) for x in (*words, step)]
        return self._replace(memory_seal=sum(sums[1:], sums[0]))

    def start_of_correlation(self, moment: Moment) -> jax.Array:
        """The first step whose noise this one takes back."""
        return jnp.where(moment.is_first, moment.step, self.correlated_since)

    def after(
        self, moment: Moment, past_noise: list[jax.Array], is_accepted: jax.Array
    ) -> "BandedMemory":
        """The memory for the next step. If this one is refused, `past_noise` must be the old."""
        since = jnp.where(is_accepted, self.start_of_correlation(moment), self.correlated_since)
        memory = self._replace(past_noise=past_noise, correlated_since=since)
        seal = memory.sealed(moment.step + 1).memory_seal
        return memory._replace(memory_seal=jnp.where(is_accepted, seal, self.memory_seal))


@dataclasses.dataclass(frozen=True)
class Banded(Poisson):
    """Step t takes a Poisson sample of group `t % cycle`.

    To form the groups with no table, the examples are taken in blocks of `cycle` neighbours, and
    each block is dealt to the groups from a start that follows from the run's id. With 3 groups, a
    block (6, 7, 8) that starts at group 2 gives 7 to group 0, 8 to 1, and 6 to 2.
    """

    name = "banded"
    stores_noise = True

    def _indices(self, places: NDArray[np.int64], run_id: Words, step: int) -> NDArray[np.int64]:
        salt = secret_words(run_id, 0, b"groups", 1)
        starts = scrambled(scrambled(places.astype(np.uint32)) ^ salt)
        chosen = places * self.cycle + (step - starts.astype(np.int64)) % self.cycle
        return chosen[chosen < self.population]  # The last block may be short.

    def describe(self, steps: int, cycles: int, units: str) -> str:
        return (
            f"{super().describe(steps, cycles, units)} The noise is correlated. It has "
            f"{self.cycle} bands with coefficients of unit norm, and the steps sample from "
            f"{self.cycle} fixed groups in turn. So the guarantee is that of {cycles} steps with "
            f"independent noise on a group of {self.candidates}."
        )

    def variance(self, steps: int) -> float:
        return best_strategy(self.cycle, steps).variance

    def error(self, steps: int) -> float:
        return best_strategy(self.cycle, steps).error

    def init_memory(self, params: PyTree, steps: int) -> BandedMemory:
        # Rounded towards zero, so that their norm stays at most 1.
        rounded = np.array(best_strategy(self.cycle, steps).coefficients, np.float32)
        weights = jnp.asarray(np.nextafter(rounded, np.float32(0)))
        leaves = filter(is_weight, jax.tree.leaves(zeros_for_abstract(params)))
        zeros = real_parts([jnp.zeros_like(x, wide_dtype(x.dtype)) for x in leaves])
        past = [jax.lax.broadcast(_bits(x), (self.cycle - 1,)) for x in zeros]
        start = jnp.zeros((), np.int32)
        return BandedMemory(weights, past, start, start).sealed(start)

    def is_intact(self, memory: BandedMemory, step: jax.Array) -> jax.Array | bool:
        if not isinstance(memory, BandedMemory):
            return False
        return memory.memory_seal == memory.sealed(step).memory_seal

    def noise(
        self,
        fresh: Sequence[jax.Array],
        memory: BandedMemory,
        moment: Moment,
        is_accepted: jax.Array,
    ) -> tuple[Sequence[jax.Array], BandedMemory]:
        parts, memory = real_parts(fresh), jax.tree.map(jnp.asarray, memory)
        _check_shapes(memory.past_noise, parts)
        memory = memory._replace(past_noise=list(map(_sharded_like, memory.past_noise, parts)))
        c, since = memory.band_weights, memory.start_of_correlation(moment)
        noise = [x / c[0].astype(x.dtype) for x in _less_the_past(parts, memory, moment, since)]

        place = moment.step % (self.cycle - 1)
        encrypted = with_pads(moment.secret, moment.step, [_bits(z) for z in noise])
        past_noise = []
        for past, new in zip(memory.past_noise, encrypted, strict=True):
            old = jax.lax.dynamic_index_in_dim(past, place, keepdims=False)
            # Read before the place is written, so that XLA need not copy all places.
            kept = jax.lax.optimization_barrier(jnp.where(is_accepted, new, old))
            past_noise.append(jax.lax.dynamic_update_index_in_dim(past, kept, place, 0))
        return joined_like(fresh, noise), memory.after(moment, past_noise, is_accepted)


def _less_the_past(
    fresh: Sequence[jax.Array], memory: BandedMemory, moment: Moment, since: jax.Array
) -> list[jax.Array]:
    """For each leaf, `fresh - c[1] z[t-1] - ... - c[b-1] z[t-b+1]`, with no step before `since`."""
    places = len(memory.band_weights) - 1

    def take_back(rests: list[jax.Array], age: jax.Array) -> tuple[list[jax.Array], None]:
        step = moment.step - age
        place = step % places
        stored = [jax.lax.dynamic_index_in_dim(x, place, keepdims=False) for x in memory.past_noise]
        lessened = []
        for rest, bits in zip(rests, with_pads(moment.secret, step, stored), strict=True):
            # What cannot be read comes out as any bits at all, even NaN.
            z = jnp.where(step >= since, jax.lax.bitcast_convert_type(bits, rest.dtype), 0)
            lessened.append(rest - memory.band_weights[age].astype(rest.dtype) * z)
        return lessened, None

    # The zeros give the fresh noise the memory's sharding, which that of a small leaf lacks.
    start = [
        w + jnp.zeros_like(jax.lax.bitcast_convert_type(past[0], w.dtype))
        for w, past in zip(fresh, memory.past_noise, strict=True)
    ]
    ages = jnp.arange(1, places + 1, dtype=np.int32)
    return jax.lax.scan(take_back, vary_with(start, (memory, moment.step, moment.secret)), ages)[0]


def _sharded_like(past: jax.Array, fresh: jax.Array) -> jax.Array:
    """On explicit mesh axes, a memory that was restored as NumPy's must get its leaf's sharding."""
    return past | jnp.zeros_like(_bits(fresh))[None]


def _bits(x: jax.Array) -> jax.Array:
    """The words of a real array. A float64 gets a last axis of two."""
    return jax.lax.bitcast_convert_type(x, np.uint32)


def _check_shapes(past_noise: Sequence[jax.Array], fresh: Sequence[jax.Array]) -> None:
    held = [(x.shape[1:], x.dtype) for x in past_noise]
    if held != [(x.shape + (2,) * (x.dtype.itemsize == 8), np.uint32) for x in fresh]:
        raise ValueError(
            "PrivacyPlan.optimizer: with bands, the state holds noise for each parameter that "
            f"init got, {[shape for shape, _ in held]}, but the gradient has "
            f"{[x.shape for x in fresh]}. Give init exactly the parameters that are trained, and "
            "do not cast the state."
        )
