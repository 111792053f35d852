"""The least noise that keeps to a budget, and the least limit on a batch that costs nothing."""

import bisect
import functools
import math
import operator
from typing import NamedTuple, Protocol, Self

from optix_ops._privacy._accounting._epsilon import MOST_STEPS, Releases, epsilon
from optix_ops._privacy._accounting._losses import GaussianStep, Release, chance_of_at_least

# A search gives up here: so much noise leaves nothing to learn from.
_MOST_NOISE = 1e6
# The share of epsilon that truncating large batches may cost.
_TRUNCATION_COST = 1e-3
# A limit is a multiple of this, so that it divides over the usual numbers of devices.
_LIMIT_MULTIPLE = 8
# The limits to try, by the chance that a batch exceeds them: 1e-5 first, and 1e-20 last.
_CHANCES_OF_TRUNCATION = tuple(10.0**-digits for digits in (5, 6, 8, 10, 13, 16, 20))
# How near a search comes to the least noise, as a share of it.
_NOISE_PRECISION = 5e-4
# Fine enough for the size of one release's loss, and done in a millisecond.
_GUESSING_GRID = 1e-3


class Exposure(Protocol):
    """What calibration needs of a scheme."""

    def __hash__(self) -> int: ...

    def release(self, noise_multiplier: float) -> Release: ...

    def limited(self, noise_multiplier: float, delta: float) -> Self: ...


class Goal(NamedTuple):
    """`times` the release of `scheme`, and the `earlier` ones, may spend `epsilon` at `delta`."""

    scheme: Exposure
    times: int
    earlier: Releases
    epsilon: float
    delta: float

    def spent(self, noise: float, *, roughly: bool = False, limited: bool = False) -> float:
        """The epsilon that this noise gives, before or after the batches are `limited`."""
        scheme = self.scheme.limited(noise, self.delta) if limited else self.scheme
        releases = *self.earlier, (scheme.release(noise), self.times)
        return epsilon(releases, self.delta, roughly=roughly)

    @property
    def aim(self) -> float:
        """What is left of epsilon after the limit on the batches has had its share."""
        return self.epsilon * (1 - _TRUNCATION_COST)


@functools.lru_cache(maxsize=256)
def calibrate(goal: Goal) -> float:
    """About the least noise multiplier that meets the goal."""
    noise = rough_noise(goal)
    if goal.spent(noise) < 0.995 * goal.aim:
        # Many steps that each lose little: the coarse grid overstates epsilon.
        noise = _least_noise(goal, roughly=False, guess=noise, stride=1.1)
    noise, growth = _rounded_up(noise), _NOISE_PRECISION
    while goal.spent(noise, limited=True) > goal.epsilon:
        noise = _rounded_up(noise * (1 + growth))
        growth *= 2
    return noise


def rough_noise(goal: Goal) -> float:
    """A little more than `calibrate` gives, as a rule in a fraction of its time."""
    if (earlier := epsilon(goal.earlier, goal.delta)) >= goal.aim:
        raise ValueError(
            f"PrivacyPlan: the releases in spent have an epsilon of {earlier:.4g} already, which "
            f"leaves nothing of epsilon={goal.epsilon!r}. That budget covers them too, so raise it."
        )
    # The coarse grid overstates them too. It serves only if that takes under half of what is left.
    roughly = epsilon(goal.earlier, goal.delta, roughly=True) < (earlier + goal.aim) / 2
    return _least_noise(goal, roughly=roughly, guess=_first_guess(goal), stride=2.0)


def _first_guess(goal: Goal) -> float:
    """Where to start, since with far too little noise the losses are wide and slow to add up.

    Above a multiplier of 1, the standard deviation of the whole loss falls in proportion to the
    noise, and epsilon is a few times that. From any power of two the search finds the same noise.
    """
    losses = goal.scheme.release(1.0).losses(_GUESSING_GRID).removed
    deviation = math.sqrt(goal.times * losses.variance) * losses.grid
    return 2.0 ** math.floor(math.log2(min(max(deviation / goal.epsilon, 1), _MOST_NOISE)))


def _least_noise(goal: Goal, *, roughly: bool, guess: float, stride: float) -> float:
    """The least noise whose epsilon is at most the goal's aim.

    It steps from `guess` by factors of `stride` until it has that between two, and then bisects.
    """

    def suffices(noise: float) -> bool:
        return goal.spent(noise, roughly=roughly) <= goal.aim

    low = high = guess
    while not suffices(high):
        low, high = high, high * stride
        if high > _MOST_NOISE:
            raise ValueError(
                "PrivacyPlan: the accountant cannot certify so small an epsilon at this delta. "
                "Raise epsilon or delta, or take fewer steps."
            )
    while suffices(low):
        low, high = low / stride, low
    while high > low * (1 + _NOISE_PRECISION):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _rounded_up(noise: float) -> float:
    """To five digits, so that the report can state it exactly."""
    places = 4 - math.floor(math.log10(noise))
    return round(math.ceil(noise * 10**places) / 10**places, places)


@functools.lru_cache(maxsize=256)
def batch_limit(step: GaussianStep, delta: float) -> int:
    """The smallest limit on a batch's size that costs next to no privacy.

    It is tried on runs of 0.1 and of 10 epochs, and so does not depend on a plan's own length.
    """
    lengths = [min(math.ceil(epochs / step.rate), MOST_STEPS) for epochs in (0.1, 10)]

    def spent(limit: int | None) -> list[float]:
        limited = step._replace(max_batch_size=limit)
        return [epsilon(((limited, n),), delta, roughly=True, refine=False) for n in lengths]

    allowed = [x * (1 + _TRUNCATION_COST) for x in spent(None)]
    for chance in _CHANCES_OF_TRUNCATION:
        limit = _rarely_exceeded(step, chance)
        if all(map(operator.le, spent(limit), allowed)):
            break
    return limit


def _rarely_exceeded(step: GaussianStep, chance: float) -> int:
    """A round size that a batch exceeds with at most this chance, or all the examples."""
    first = _LIMIT_MULTIPLE * math.ceil(step.rate * step.population / _LIMIT_MULTIPLE)
    limits = range(first, step.population, _LIMIT_MULTIPLE)

    def is_rare(limit: int) -> bool:
        return chance_of_at_least(limit + 1, step.population, step.rate) <= chance

    place = bisect.bisect_left(limits, True, key=is_rare)
    return limits[place] if place < len(limits) else step.population
