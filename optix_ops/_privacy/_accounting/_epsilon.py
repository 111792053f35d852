"""The accountant: what a `Run` spends, and the noise and batch limit that suit a budget.

A noise multiplier or a limit that changed would end a checkpoint's run, so the searches here must
keep giving the numbers that they give.
"""

import dataclasses
import functools
import math
import operator

import numpy as np

from optix_ops._privacy._accounting import _composition
from optix_ops._privacy._accounting._events import Release
from optix_ops._privacy._accounting._losses import (
    Directions,
    Floats,
    GaussianStep,
    Losses,
    chance_of_at_least,
)
from optix_ops._privacy._random._normal import largest_radius

# Fifty times the allowance for rounding that `_composition` adds to every delta.
LEAST_DELTA = 1e-13
# A state counts its steps in 32 bits.
_MOST_STEPS = 10**9
# With less noise epsilon is taken as infinite. It would be above 100, the end of the noise's tail
# would be within reach of one example, and exp(loss) would overflow.
_LEAST_NOISE = 0.08
# A search gives up here: so much noise leaves nothing to learn from.
_MOST_NOISE = 1e6
# Any grid gives an upper bound. The fine one is dp-accounting's; the coarse one is for searching.
_FINE, _COARSE = 1e-4, 1e-3
# The longest transform, which takes about a second. A wider sum gets a coarser grid.
_MOST_POINTS = 1 << 21
# The share of epsilon that truncating large batches may cost.
_TRUNCATION_COST = 1e-3
# A limit is a multiple of this, so that it divides over the usual numbers of devices.
_LIMIT_MULTIPLE = 8
# The limits to try, by the chance that a batch exceeds them: 1e-5 first, and 1e-20 last.
_CHANCES_OF_TRUNCATION = tuple(10.0**-digits for digits in (5, 6, 8, 10, 13, 16, 20))
# How near a search comes to the least noise, as a share of it.
_NOISE_PRECISION = 5e-4


@dataclasses.dataclass(frozen=True)
class Run:
    """`steps` Gaussian steps, after the `earlier` releases, each with how often it was made."""

    step: GaussianStep
    steps: int
    delta: float
    earlier: tuple[tuple[Release, int], ...] = ()

    def with_step(self, **changes: float | None) -> "Run":
        return dataclasses.replace(self, step=self.step._replace(**changes))  # type: ignore[arg-type]

    @property
    def releases(self) -> tuple[tuple[Release, int], ...]:
        return (*self.earlier, (self.step, self.steps)) if self.steps else self.earlier


def check_steps(steps: int) -> None:
    if steps > _MOST_STEPS:
        raise ValueError(
            f"PrivacyPlan: the accountant takes at most {_MOST_STEPS:,} steps, got {steps:,}. "
            "Take fewer steps, on larger batches."
        )


@functools.lru_cache(maxsize=4096)
def epsilon(run: Run, grid: float = _FINE) -> float:
    """An upper bound on epsilon at the run's delta."""
    if not run.releases:
        return 0.0
    directions = _total_losses(run, grid)
    if directions is None:
        return math.inf
    return max(_composition.epsilon_at(losses, run.delta) for losses in directions)


def tradeoff(run: Run, false_positive_rates: Floats) -> Floats:
    """A lower bound on any test's false-negative rate, at each false-positive rate.

    Every (epsilon, delta) that holds rules out the rates below two lines (Dong, Roth and Su,
    "Gaussian Differential Privacy", 2022). This is the highest of those lines.
    """
    directions = _total_losses(run, _FINE)
    if directions is None:
        return np.zeros_like(false_positive_rates)
    profiles = [_composition.profile(losses, 0) for losses in directions]
    # Every 0.001 or so. Above 40 a line is within 1e-17 of an axis.
    epsilons = np.linspace(0, min(40, max(points[-1] for points, _ in profiles)), 20_000)
    # Rounding an epsilon down to the grid can only raise its delta.
    deltas = [d[np.searchsorted(points, epsilons, "right") - 1] for points, d in profiles]
    kept, slopes = 1 - np.maximum(*deltas), np.exp(epsilons)

    def highest_line(rate: float) -> float:
        return max(0.0, np.max(kept - slopes * rate), np.max((kept - rate) / slopes))

    return np.vectorize(highest_line, [float])(false_positive_rates)


def _total_losses(run: Run, grid: float) -> list[Losses] | None:
    """The losses of the whole run in each direction, or `None` if they have no bound."""
    check_steps(max(count for _, count in run.releases))
    gaussians = [(step, count) for step, count in run.releases if isinstance(step, GaussianStep)]
    least_noise = min((step.noise_multiplier for step, _ in gaussians), default=1.0)
    if least_noise < _LEAST_NOISE:
        return None
    # With little noise the losses are large, and a fixed grid would take gigabytes.
    grid *= max(1, (0.5 / least_noise) ** 2)
    while True:
        releases = [(_losses(release, grid), count) for release, count in run.releases]
        directions = [[(losses[i], count) for losses, count in releases] for i in range(2)]
        windows = list(map(_composition.window, directions))
        excess = max(map(len, windows)) / _MOST_POINTS
        if excess <= 1:
            break
        grid *= 2 ** math.ceil(math.log2(excess))
    unmasked = sum(count * _beyond_the_tail(step) for step, count in gaussians)
    totals = map(_composition.compose, directions, windows)
    return [dataclasses.replace(x, infinite=x.infinite + unmasked) for x in totals]


@functools.lru_cache(maxsize=8)
def _losses(release: Release, grid: float) -> Directions:
    return release.losses(grid)


def _beyond_the_tail(step: GaussianStep) -> float:
    """The chance that an example carries a pair of entries to where noise alone never gets.

    It moves them by at most `1 / noise_multiplier` standard deviations, and their noise has a
    radius above r with chance exp(-r^2 / 2). From a multiplier of 0.12 on it is below 2e-18.
    """
    distance = largest_radius(step.noise_multiplier) - 1 / step.noise_multiplier
    return step.rate * math.exp(-(distance**2) / 2)


@functools.lru_cache(maxsize=256)
def batch_limit(step: GaussianStep, delta: float) -> int:
    """The smallest limit on a batch's size that costs next to no privacy.

    It is tried on runs of 0.1 and of 10 epochs, and so does not depend on a plan's own length.
    """
    lengths = [min(math.ceil(epochs / step.rate), _MOST_STEPS) for epochs in (0.1, 10)]
    runs = [Run(step._replace(max_batch_size=None), steps, delta) for steps in lengths]
    allowed = [epsilon(run, _COARSE) * (1 + _TRUNCATION_COST) for run in runs]
    for chance in _CHANCES_OF_TRUNCATION:
        limit = _rarely_exceeded(step, chance)
        spent = (epsilon(run.with_step(max_batch_size=limit), _COARSE) for run in runs)
        if all(map(operator.le, spent, allowed)):
            break
    return limit


def _rarely_exceeded(step: GaussianStep, chance: float) -> int:
    """A round size that a batch exceeds with at most this chance, or all the examples."""
    limit = _LIMIT_MULTIPLE * math.ceil(step.rate * step.population / _LIMIT_MULTIPLE)
    while limit < step.population and _generous_chance_of_at_least(step, limit + 1) > chance:
        limit += _LIMIT_MULTIPLE
    return min(limit, step.population)


def _generous_chance_of_at_least(step: GaussianStep, count: int) -> float:
    """The chance of `count` or more examples, if each further one were as likely as the first.

    For a count above the mean this is a few percent above the true tail. That one would put about
    one limit in a hundred lower, and so change the batches of a stored run.
    """
    n, rate = step.population, step.rate
    exactly = chance_of_at_least(count, n, rate) - chance_of_at_least(count + 1, n, rate)
    odds_of_one_more = (n - count) * rate / ((count + 1) * (1 - rate))
    return exactly / (1 - odds_of_one_more)


@functools.lru_cache(maxsize=256)
def calibrate(run: Run, target: float) -> float:
    """About the least noise multiplier that keeps epsilon at or below `target`."""
    aim = target * (1 - _TRUNCATION_COST)

    def with_truncation(noise: float) -> Run:
        step = run.step._replace(noise_multiplier=noise)
        return run.with_step(noise_multiplier=noise, max_batch_size=batch_limit(step, run.delta))

    noise = rough_noise(run, target)
    if epsilon(run.with_step(noise_multiplier=noise)) < 0.995 * aim:
        # Many steps at a tiny rate: the coarse grid overstates epsilon.
        noise = _least_noise(run, aim, _FINE, guess=noise, stride=1.1)
    noise, growth = _rounded_up(noise), _NOISE_PRECISION
    while epsilon(with_truncation(noise)) > target:
        noise = _rounded_up(noise * (1 + growth))
        growth *= 2
    return noise


def rough_noise(run: Run, target: float) -> float:
    """A little more than `calibrate` gives, in a fraction of its time."""
    aim = target * (1 - _TRUNCATION_COST)
    if (earlier := epsilon(dataclasses.replace(run, steps=0), _COARSE)) >= aim:
        raise ValueError(
            f"PrivacyPlan: the releases in spent have an epsilon of {earlier:.4g} already, which "
            f"leaves nothing of epsilon={target!r}. That budget covers them too, so raise it."
        )
    return _least_noise(run, aim, _COARSE, guess=1.0, stride=2.0)


def _least_noise(run: Run, aim: float, grid: float, guess: float, stride: float) -> float:
    """The least noise whose epsilon is at most `aim`.

    It steps from `guess` by factors of `stride` until it has that between two, and then bisects.
    """

    def suffices(noise: float) -> bool:
        return epsilon(run.with_step(noise_multiplier=noise), grid) <= aim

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
