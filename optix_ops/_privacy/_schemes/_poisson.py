"""DP-SGD: each step takes each example with the same chance, and has noise of its own."""

import dataclasses
from typing import Self

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._accounting._calibration import batch_limit
from optix_ops._privacy._accounting._losses import GaussianStep
from optix_ops._privacy._random._words import Words
from optix_ops._privacy._schemes._sampling import independent, truncated
from optix_ops._privacy._schemes._scheme import Scheme


@dataclasses.dataclass(frozen=True)
class Poisson(Scheme):
    """Poisson samples, of which a rare large one is cut so that all fit one shape."""

    name = "poisson"

    @property
    def rate(self) -> float:
        """The chance of each one whose turn it is."""
        return self.batch_size * self.cycle / self.population

    @property
    def candidates(self) -> int:
        """How many have their turn at a step, at most."""
        return -(-self.population // self.cycle)

    def sample(self, secret: Words, run_id: Words, step: int) -> NDArray[np.int64]:
        assert self.max_batch_size is not None
        chosen = self._indices(independent(secret, step, self.candidates, self.rate), run_id, step)
        return truncated(secret, step, chosen, self.max_batch_size)

    def _indices(self, places: NDArray[np.int64], run_id: Words, step: int) -> NDArray[np.int64]:
        """The indices of those who have these places among the step's candidates."""
        return places

    def release(self, noise_multiplier: float) -> GaussianStep:
        return GaussianStep(noise_multiplier, self.rate, self.candidates, self.max_batch_size)

    def limited(self, noise_multiplier: float, delta: float) -> Self:
        limit = batch_limit(self.release(noise_multiplier), delta)
        return dataclasses.replace(self, max_batch_size=limit)

    def describe(self, steps: int, cycles: int, units: str) -> str:
        return (
            f"{steps} steps on {self.population} {units}, each a Poisson sample at rate "
            f"{self.rate:.6g} (expected size {self.batch_size}), truncated at random to at most "
            f"{self.max_batch_size}."
        )
