"""The accountant: what some releases spend together."""

import collections
import dataclasses
import functools
import math

import numpy as np

from optix_ops._privacy._accounting import _composition
from optix_ops._privacy._accounting._losses import Directions, Floats, GaussianStep, Losses, Release
from optix_ops._privacy._random._normal import largest_radius

# Each kind of release, and how often it is made.
Releases = tuple[tuple[Release, int], ...]

# Fifty times the allowance for rounding that `_composition` adds to every delta.
LEAST_DELTA = 1e-13
# A state counts its steps in 32 bits.
MOST_STEPS = 10**9
# With less noise epsilon is taken as infinite. It would be above 100, the end of the noise's tail
# would be within reach of one example, and exp(loss) would overflow.
_LEAST_NOISE = 0.08
# Any grid gives an upper bound. This one is dp-accounting's, and a search takes a coarser one.
_GRID, _COARSENING = 1e-4, 10
# Rounding to the grid adds about grid^2 / 6 to the variance of a release's loss. With this many
# points to a standard deviation that is 0.7% of it, and so about 0.3% of epsilon.
_POINTS_PER_DEVIATION = 5
# A grid is refined only while the losses of all kinds of release take at most so many points.
_MOST_REFINED = 1 << 18
# The longest transform, which takes about a second. A wider sum gets a coarser grid.
_MOST_POINTS = 1 << 21


def check_steps(steps: int) -> None:
    if steps > MOST_STEPS:
        raise ValueError(
            f"PrivacyPlan: the accountant takes at most {MOST_STEPS:,} steps, got {steps:,}. "
            "Take fewer steps, on larger batches."
        )


@functools.lru_cache(maxsize=4096)
def epsilon(
    releases: Releases, delta: float, *, roughly: bool = False, refine: bool = True
) -> float:
    """An upper bound on epsilon. `roughly` makes it quick, and `refine=False` keeps the grid."""
    if not (releases := merged(releases)):
        return 0.0
    directions = _total_losses(releases, _COARSENING if roughly else 1, refine)
    if directions is None:
        return math.inf
    return max(_composition.epsilon_at(losses, delta) for losses in directions)


def tradeoff(releases: Releases, false_positive_rates: Floats) -> Floats:
    """A lower bound on any test's false-negative rate, at each false-positive rate.

    Every (epsilon, delta) that holds rules out the rates below two lines (Dong, Roth and Su,
    "Gaussian Differential Privacy", 2022). This is the highest of those lines.
    """
    directions = _total_losses(merged(releases), 1, refine=True)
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


def merged(releases: Releases) -> Releases:
    """With each kind of release once, and none that is never made."""
    counts: collections.Counter[Release] = collections.Counter()
    for release, count in releases:
        counts[release] += count
    return tuple((+counts).items())


def _total_losses(releases: Releases, coarsening: int, refine: bool) -> list[Losses] | None:
    """The losses of all releases together in each direction, or `None` if they have no bound."""
    check_steps(max(count for _, count in releases))
    gaussians = [(step, count) for step, count in releases if isinstance(step, GaussianStep)]
    least_noise = min((step.noise_multiplier for step, _ in gaussians), default=1.0)
    if least_noise < _LEAST_NOISE:
        return None
    # With little noise the losses are large, and a fixed grid would take gigabytes.
    grid = _GRID * coarsening * max(1, (0.5 / least_noise) ** 2)
    while True:
        parts = [(_losses(release, grid), count) for release, count in releases]
        if refine and (factor := _refinement(parts, coarsening)) > 1:
            grid /= factor
            continue
        directions = [[(losses[i], count) for losses, count in parts] for i in range(2)]
        windows = list(map(_composition.window, directions))
        excess = max(map(len, windows)) / _MOST_POINTS
        if excess <= 1:
            break
        grid, refine = grid * 2 ** math.ceil(math.log2(excess)), False
    unmasked = sum(count * _beyond_the_tail(step) for step, count in gaussians)
    totals = map(_composition.compose, directions, windows)
    return [dataclasses.replace(x, infinite=x.infinite + unmasked) for x in totals]


def _refinement(parts: list[tuple[Directions, int]], coarsening: int) -> int:
    """The power of two by which the grid is too coarse for the typical release.

    Ten thousand full batches at epsilon 0.01 each lose about 4e-5. On a grid of 1e-4, most of the
    variance of their sum would be rounding. That rounding also hides how small the true deviation
    is, so the caller asks again on the finer grid.
    """
    variance = sum(count * losses.removed.variance for losses, count in parts)
    deviation = math.sqrt(variance / sum(count for _, count in parts))  # In points of the grid.
    wanted = _POINTS_PER_DEVIATION / coarsening / max(deviation, 1e-3)
    allowed = _MOST_REFINED / coarsening / sum(len(losses.removed.chances) for losses, _ in parts)
    return 2 ** max(min(math.ceil(math.log2(wanted)), math.floor(math.log2(allowed))), 0)


@functools.lru_cache(maxsize=8)
def _losses(release: Release, grid: float) -> Directions:
    return release.losses(grid)


def _beyond_the_tail(step: GaussianStep) -> float:
    """The chance that an example carries a pair of entries to where noise alone never gets.

    It moves them by at most `1 / noise_multiplier` standard deviations, or twice that if it
    `replaces`, and their noise has a radius above r with chance exp(-r^2 / 2). From a multiplier of
    0.12 on it is below 2e-18 for the first kind.
    """
    shift = (2 if step.replaces else 1) / step.noise_multiplier
    distance = max(largest_radius(step.noise_multiplier) - shift, 0)
    return step.rate * math.exp(-(distance**2) / 2)
