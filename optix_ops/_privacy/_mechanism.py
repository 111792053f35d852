"""The noise mechanisms of the checked run: what each remembers, and what it adds at a step."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._abstract import zeros_for_abstract
from optix_ops._dtypes import wide_dtype
from optix_ops._privacy._schemes._strategy import Strategy
from optix_ops._trees import PyTree, is_weight


class Mechanism(Protocol):
    """Makes each step's noise, in units of `noise_multiplier * clip_norm`, from fresh noise."""

    def init(self, params: PyTree) -> PyTree:
        """The memory before the first step."""

    def is_intact(self, memory: PyTree, step: jax.Array) -> jax.Array | bool:
        """Whether `memory` is what this mechanism left for `step`."""

    def correlate(
        self, fresh: Sequence[jax.Array], memory: PyTree, step: jax.Array
    ) -> tuple[Sequence[jax.Array], PyTree]:
        """The noise for each leaf, from standard normal numbers, and the new memory."""


class IndependentNoise:
    """The noise of DP-SGD, which is new at each step."""

    def init(self, params: PyTree) -> tuple[()]:
        return ()

    def is_intact(self, memory: PyTree, step: jax.Array) -> bool:
        return True

    def correlate(
        self, fresh: Sequence[jax.Array], memory: tuple[()], step: jax.Array
    ) -> tuple[Sequence[jax.Array], tuple[()]]:
        return fresh, memory


class BandedMemory(NamedTuple):
    """The memory of `BandedNoise`.

    Attributes:
      band_weights: the strategy's coefficients. A run keeps them if it is made longer, since the
        guarantee is for one set of them.
      past_noise: for each leaf, the noise of the last `bands - 1` steps. That of step t is at
        `t % (bands - 1)` on the first axis, so a step writes one place and moves nothing.
      memory_seal: a checksum of those two and the step, which shows if they were reset.
    """

    band_weights: jax.Array
    past_noise: list[jax.Array]
    memory_seal: jax.Array


@dataclasses.dataclass(frozen=True)
class BandedNoise:
    """`z[t] = (fresh - c[1] z[t-1] - ... - c[b-1] z[t-b+1]) / c[0]`, as `_strategy` explains."""

    strategy: Strategy

    def init(self, params: PyTree) -> BandedMemory:
        # Rounded towards zero, so that their norm stays at most 1.
        rounded = np.array(self.strategy.coefficients, np.float32)
        weights = jnp.asarray(np.nextafter(rounded, np.float32(0)))
        zeros = [
            jnp.zeros_like(x, wide_dtype(x.dtype))
            for x in filter(is_weight, jax.tree.leaves(zeros_for_abstract(params)))
        ]
        past = [jax.lax.broadcast(x, (len(weights) - 1,)) for x in zeros]
        return BandedMemory(weights, past, _seal(weights, past, jnp.int32(0)))

    def is_intact(self, memory: BandedMemory, step: jax.Array) -> jax.Array | bool:
        if not isinstance(memory, BandedMemory):
            return False
        return memory.memory_seal == _seal(memory.band_weights, memory.past_noise, step)

    def correlate(
        self, fresh: Sequence[jax.Array], memory: BandedMemory, step: jax.Array
    ) -> tuple[Sequence[jax.Array], BandedMemory]:
        c, places = jnp.asarray(memory.band_weights), len(memory.band_weights) - 1
        if [(x.shape[1:], x.dtype) for x in memory.past_noise] != [
            (x.shape, x.dtype) for x in fresh
        ]:
            raise ValueError(
                "PrivacyPlan.optimizer: with bands, the state holds noise in at least float32 for "
                f"each parameter that init got, {[x.shape[1:] for x in memory.past_noise]}, but "
                f"the gradient has {[x.shape for x in fresh]}. Give init exactly the parameters "
                "that are trained, and do not cast the state."
            )
        # With 3 places, at step 7 they hold the steps 6, 4 and 5, whose ages are 1, 3 and 2.
        ages = (step - 1 - jnp.arange(places, dtype=step.dtype)) % places + 1
        noise, past_noise = [], []
        for w, past in zip(fresh, memory.past_noise, strict=True):
            weights = c[ages].astype(w.dtype)
            taken_back = jnp.tensordot(weights, past, 1, precision="highest")
            # Computed once, so that the seal is of the very bits that are stored.
            noise.append(jax.lax.optimization_barrier((w - taken_back) / c[0].astype(w.dtype)))
            past_noise.append(
                jax.lax.dynamic_update_index_in_dim(past, noise[-1], step % places, 0)
            )
        return noise, BandedMemory(c, past_noise, _seal(c, past_noise, step + 1))


def _seal(weights: jax.Array, past_noise: Sequence[jax.Array], step: jax.Array) -> jax.Array:
    """The sum of the bits of the weights, the step, and the smallest leaf's noise.

    It is to notice a memory that was reset or taken from another step, which shows in any leaf. So
    one leaf is read, and the cheapest.
    """
    smallest = sorted((x for x in past_noise if x.size), key=np.size)[:1]
    bits = (
        jax.lax.bitcast_convert_type(x.real.astype(np.float32), np.uint32)
        for x in (weights, *smallest)
    )
    return sum((x.sum(dtype=np.uint32) for x in bits), jnp.asarray(step, np.uint32))
