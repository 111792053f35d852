"""What a scheme is: the one thing that the plan, loader, optimizer and report know of a method."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._accounting._losses import Release
from optix_ops._privacy._random._words import Words
from optix_ops._trees import PyTree


class Moment(NamedTuple):
    """Where a step lies, for noise that has a memory.

    Attributes:
      step: how many steps the run has taken before it.
      is_first: whether the step before was of another `load`, whose memory cannot be read.
      secret: that of this `load`, under which to keep whatever the memory holds of the noise.
      fresh_at: the standard normal numbers of an earlier step, if that had this step's key.
    """

    step: jax.Array
    is_first: jax.Array
    secret: jax.Array
    fresh_at: Callable[[jax.Array], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Scheme(abc.ABC):
    """A way to sample, the noise that goes with it, and what the two cost.

    The steps take turns in a cycle, and an example or person has a chance at only one turn of it.
    Each chance exposes them to `release`. So a plan counts the steps at each turn, and charges
    `release` as often as the busiest turn has steps. Unless a scheme says otherwise, the cycle is
    one step long, and each step has fresh noise and no memory.

    Attributes:
      population: the number of examples, or of people.
      batch_size: how many a step gets on average.
      max_batch_size: how many a step gets at most, once `limited` has decided that.
      cycle: the length of the cycle.
    """

    # A state records it, so that no plan of another scheme goes on with the run. It never changes.
    name: ClassVar[str]
    # Whether its memory has a place for each entry of the parameters.
    stores_noise: ClassVar[bool] = False

    population: int
    batch_size: int
    max_batch_size: int | None = None
    cycle: int = 1

    @abc.abstractmethod
    def sample(self, secret: Words, run_id: Words, step: int) -> NDArray[np.int64]:
        """The indices in the batch of `step`. `secret` is the load's, and `run_id` is public."""

    @abc.abstractmethod
    def release(self, noise_multiplier: float) -> Release:
        """What one chance of being sampled exposes an example to."""

    @abc.abstractmethod
    def limited(self, noise_multiplier: float, delta: float) -> Self:
        """This scheme with a `max_batch_size`."""

    @abc.abstractmethod
    def describe(self, steps: int, cycles: int, units: str) -> str:
        """The report's sentences on so many steps, with all that `release` needs but the noise."""

    @property
    def steps_per_key(self) -> int:
        """The steps are cut into blocks of so many, and each block has one key for its noise."""
        return 1

    def error(self, steps: int) -> float:
        """The variance of the sum of the noise so far, in the terms of `variance`."""
        return (steps + 1) / 2

    def variance(self, steps: int) -> float:
        """That of a step's noise, on average over a run, if that of the fresh noise is 1."""
        return 1.0

    def init_memory(self, params: PyTree, steps: int) -> PyTree:
        """What the noise carries from step to step, before the first of so many."""
        return ()

    def is_intact(self, memory: PyTree, step: jax.Array) -> jax.Array | bool:
        """Whether `memory` is what this scheme left for `step`."""
        return True

    def noise(
        self, fresh: Sequence[jax.Array], memory: PyTree, moment: Moment, is_accepted: jax.Array
    ) -> tuple[Sequence[jax.Array], PyTree]:
        """Each leaf's noise from its standard normal numbers, and the new memory.

        The noise is in units of `noise_multiplier * clip_norm`. Unless the step `is_accepted`, the
        memory must stay as it was.
        """
        return fresh, memory
