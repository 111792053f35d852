"""Epsilon from dp-accounting's privacy loss distributions, which is imported on first use."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable
from typing import Any

# Any grid gives an upper bound. The coarse one is for searching, ten times as fast.
_FINE, _COARSE = 1e-4, 1e-3
# The share of epsilon that truncating large batches may cost.
_TRUNCATION_COST = 1e-3
_LEAST_NOISE, _MOST_NOISE = 1e-2, 1e6


@dataclasses.dataclass(frozen=True)
class Run:
    """Gaussian steps on Poisson samples, which are cut to `most` examples if that is given."""

    num_examples: int
    rate: float
    steps: int
    delta: float
    noise_multiplier: float
    most: int | None = None

    def but(self, **changes: Any) -> "Run":
        return dataclasses.replace(self, **changes)


@functools.lru_cache(maxsize=4096)
def epsilon(run: Run, grid: float = _FINE) -> float:
    if run.steps == 0:
        return 0.0
    if run.noise_multiplier < _LEAST_NOISE:
        return math.inf
    step = _one_step(run.num_examples, run.rate, run.noise_multiplier, run.most, grid)
    return float(step.self_compose(run.steps).get_epsilon_for_delta(run.delta))


@functools.lru_cache(maxsize=8)
def _one_step(num_examples: int, rate: float, noise: float, most: int | None, grid: float) -> Any:
    from dp_accounting.pld import privacy_loss_distribution as pld

    # With little noise the losses are large, and a fixed grid would take gigabytes.
    grid *= max(1, (0.5 / noise) ** 2)
    if most is None or most >= num_examples:
        return pld.from_gaussian_mechanism(
            noise, sampling_prob=rate, value_discretization_interval=grid
        )
    return pld.from_truncated_subsampled_gaussian_mechanism(
        num_examples, rate, most, noise, value_discretization_interval=grid
    )


@functools.lru_cache(maxsize=256)
def truncated(run: Run) -> Run:
    """`run` with the smallest limit on its batches that costs next to no privacy.

    The limit does not depend on the number of steps, so a run that is extended keeps it.
    """
    lengths = [run.but(steps=math.ceil(epochs / run.rate), most=None) for epochs in (0.1, 10)]
    allowed = [epsilon(length, _COARSE) * (1 + _TRUNCATION_COST) for length in lengths]
    for digits in (5, 6, 8, 10, 13, 16, 20):
        most = _rarely_exceeded(run, 10.0**-digits)
        spent = (epsilon(length.but(most=most), _COARSE) for length in lengths)
        if all(map(operator.le, spent, allowed)):
            break
    return run.but(most=most)


def _rarely_exceeded(run: Run, chance: float) -> int:
    """A multiple of 8 that a batch exceeds with at most this chance, or all the examples."""
    size = run.rate * run.num_examples
    most = 8 * math.ceil(size / 8)
    while most < run.num_examples and _tail(run, most + 1) > chance:
        most += 8
    return min(most, run.num_examples)


def _tail(run: Run, count: int) -> float:
    """An upper bound on the chance of `count` or more examples, for a count above the mean."""
    n, p = run.num_examples, run.rate
    ways = math.lgamma(n + 1) - math.lgamma(count + 1) - math.lgamma(n - count + 1)
    first = math.exp(ways + count * math.log(p) + (n - count) * math.log1p(-p))
    return first / (1 - (n - count) * p / ((count + 1) * (1 - p)))  # The terms fall faster still.


@functools.lru_cache(maxsize=256)
def calibrated(run: Run, target: float) -> Run:
    """`run`, truncated, with about the least noise that keeps epsilon at or below `target`."""
    aim = target * (1 - _TRUNCATION_COST)

    def suffices(grid: float) -> Callable[[float], bool]:
        return lambda noise: epsilon(run.but(noise_multiplier=noise), grid) <= aim

    noise = _least(suffices(_COARSE), 1.0, 2.0)
    if epsilon(run.but(noise_multiplier=noise)) < 0.995 * aim:
        # Many steps at a tiny rate: the coarse grid overstates epsilon.
        noise = _least(suffices(_FINE), noise, 1.1)
    run = truncated(run.but(noise_multiplier=_rounded_up(noise)))
    growth = 5e-4
    while epsilon(run) > target:
        run = truncated(run.but(noise_multiplier=_rounded_up(run.noise_multiplier * (1 + growth))))
        growth *= 2
    return run


def _least(suffices: Callable[[float], bool], guess: float, stride: float) -> float:
    """The least noise that suffices, within 0.05%."""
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
    while high > low * 1.0005:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def _rounded_up(noise: float) -> float:
    """To five digits, so that the report can state it exactly."""
    places = 4 - math.floor(math.log10(noise))
    return round(math.ceil(noise * 10**places) / 10**places, places)
