"""Poisson samples, in time and memory that follow the batch and not the data set."""

import dataclasses
import hashlib
import math

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._accounting._losses import Floats, GaussianStep
from optix_ops._privacy._run._state import scrambled


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Chooses each step's examples or people, and tells the accountant how.

    Step t takes a Poisson sample of group `t % groups`. So each has a chance once in `groups`
    steps, which is what correlated noise needs. To divide them with no table, they are taken in
    blocks of `groups` neighbours, and each block is dealt to the groups from a random start. With
    3 groups, a block (6, 7, 8) that starts at group 2 gives 7 to group 0, 8 to 1, and 6 to 2.

    Attributes:
      population: how many there are.
      batch_size: how many a step gets on average.
      groups: how many groups they are divided into.
      max_batch_size: how many a step gets at most, once that is decided.
    """

    population: int
    batch_size: int
    groups: int = 1
    max_batch_size: int | None = None

    @property
    def rate(self) -> float:
        """The chance of each member of the step's group."""
        return self.batch_size * self.groups / self.population

    @property
    def group_size(self) -> int:
        """That of the largest group. The others have at most one fewer."""
        return -(-self.population // self.groups)

    def sample(self, secret: NDArray[np.uint32], step: int) -> NDArray[np.int64]:
        assert self.max_batch_size is not None
        if self.groups == 1:
            return poisson_sample(secret, step, self.population, self.rate, self.max_batch_size)
        blocks = _independent(secret, step, self.group_size, self.rate)
        starts = scrambled(
            scrambled(blocks.astype(np.uint32)) ^ secret_words(secret, 0, b"groups", 1)
        )
        chosen = blocks * self.groups + (step - starts.astype(np.int64)) % self.groups
        # The last block may be short.
        return _truncated(secret, step, chosen[chosen < self.population], self.max_batch_size)

    def padded_size(self, multiple_of: int) -> int:
        """The least multiple that holds every sample."""
        assert self.max_batch_size is not None
        return -(-self.max_batch_size // multiple_of) * multiple_of

    def exposure(self, noise_multiplier: float, steps: int) -> tuple[GaussianStep, int]:
        """What `steps` steps expose one example to: a release, and how often it is made."""
        step = GaussianStep(noise_multiplier, self.rate, self.group_size, self.max_batch_size)
        return step, -(-steps // self.groups)


def poisson_sample(
    secret: NDArray[np.uint32], step: int, num_examples: int, rate: float, limit: int
) -> NDArray[np.int64]:
    """Each index with probability `rate`; of more than `limit` such, a uniform subset. Sorted."""
    return _truncated(secret, step, _independent(secret, step, num_examples, rate), limit)


def _truncated(
    secret: NDArray[np.uint32], step: int, chosen: NDArray[np.int64], limit: int
) -> NDArray[np.int64]:
    if len(chosen) > limit:
        order = np.argsort(uniform(secret, step, b"subset", len(chosen)), kind="stable")
        chosen = chosen[np.sort(order[:limit])]
    return chosen


def _independent(
    secret: NDArray[np.uint32], step: int, num_examples: int, rate: float
) -> NDArray[np.int64]:
    """Each index with probability `rate`.

    The gaps between independent successes are geometric, so only the gaps are drawn. The gaps
    (3, 1, 6) choose the indices (2, 3, 9).
    """
    if rate == 1:
        return np.arange(num_examples)
    # Nearly always enough gaps to pass the end. The sample does not depend on this number.
    count = math.ceil(1.25 * rate * num_examples) + 16
    while True:
        gaps = np.floor(np.log(uniform(secret, step, b"gaps", count)) / math.log1p(-rate)) + 1
        indices = np.cumsum(gaps) - 1
        if indices[-1] >= num_examples:
            return indices[indices < num_examples].astype(np.int64)
        count *= 2  # A longer stream starts with the shorter one.


def uniform(secret: NDArray[np.uint32], step: int, purpose: bytes, count: int) -> Floats:
    """Numbers in (0, 1], each from the 53 high bits of two words, which a float64 holds."""
    words = secret_words(secret, step, purpose, 2 * count).view("<u8")
    return ((words >> 11) + 1) * 2.0**-53


def secret_words(
    secret: NDArray[np.uint32], step: int, purpose: bytes, count: int
) -> NDArray[np.uint32]:
    """Words from SHAKE-256, which are unpredictable, and the same in every version of NumPy."""
    seed = secret.astype("<u4").tobytes() + step.to_bytes(8, "little") + purpose
    return np.frombuffer(hashlib.shake_256(seed).digest(4 * count), "<u4")
