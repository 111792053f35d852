"""The privacy loss of many releases together, which is the sum of their losses.

Sums of independent numbers multiply their Fourier transforms. `compose` finds a window that holds
nearly all of the sum, and takes the product on a circle of that length.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import fft, special

from optix_ops._privacy._accounting._losses import Floats, Losses

# Each kind of release, and how often it was made.
Repeated = Sequence[tuple[Losses, int]]

# The chance that the sum falls outside its window, on each side.
_OUTSIDE = 1e-17
# What is added to every delta for that, and for the transforms' rounding. Against the same sums in
# 80-bit arithmetic, that was at most 1e-15.
_ALLOWANCE = 2e-15
# A loss this far above epsilon counts in full towards delta, to within exp(-40) = 4e-18.
_REACH = 40
# exp(709.8) is the largest float64.
_LARGEST_EXPONENT = 700


def window(releases: Repeated) -> range:
    """Points of the grid between which the sum lies, but for a chance of `_OUTSIDE` a side."""
    return range(-_highest(releases, -1), _highest(releases, 1) + 1)


def _highest(releases: Repeated, sign: int) -> int:
    """A point that `sign * sum` exceeds with a chance of at most `_OUTSIDE`.

    By Chernoff's bound, `(log E[exp(order * sum)] - log(_OUTSIDE)) / order` is one, for any order.
    The search starts at the best order for a normal sum. Heavier tails want a lower one.
    """
    parts = [
        (sign * losses.points[losses.chances > 0], losses.chances[losses.chances > 0], count)
        for losses, count in releases
    ]

    def bound(order: float) -> float:
        log_mean = 0.0
        for points, chances, count in parts:
            top = points.max()
            log_mean += count * (order * top + math.log(chances @ np.exp(order * (points - top))))
        return (log_mean - math.log(_OUTSIDE)) / order

    variance = sum(count * (p @ (points - p @ points) ** 2) for points, p, count in parts)
    order = math.sqrt(-2 * math.log(_OUTSIDE) / max(variance, 1))
    best = bound(order)
    while (lower := bound(order := order / 3)) < best:
        best = lower
    return math.ceil(best)


def compose(releases: Repeated, points: range) -> Losses:
    """The losses of all the releases together, on the `points` of their `window`."""
    size = fft.next_fast_len(len(points), real=True)
    log_transform = sum(count * _log_transform(losses, size) for losses, count in releases)
    on_circle = fft.irfft(np.exp(log_transform), size)
    chances = np.roll(on_circle, -points.start)[: len(points)]
    infinite = sum(count * losses.infinite for losses, count in releases)
    return Losses(releases[0][0].grid, points.start, chances, infinite + _ALLOWANCE)


def _log_transform(losses: Losses, size: int) -> NDArray[np.complex128]:
    """`log E[w^J]` for the loss J in grid points, at each `w = exp(-2 pi i k / size)`.

    An FFT gives `E[w^J]` to 1e-16, so its power for 1e5 steps only to 1e-11, which can be all of
    delta. Those errors last only where `E[w^J]` is near 1. There its distance from 1 is found to
    16 digits of its own, by summing by parts twice:

        E[w^J] - 1 = (w - 1) E[J] + (w - 1)^2 sum_m w^m ramp[m]

    `ramp[m]` is `E[max(J - m - 1, 0)]` for m >= 0, and `E[max(m + 1 - J, 0)]` for m < 0.
    For J = 3 the ramp is (2, 1), and indeed w^3 - 1 = 3 (w - 1) + (w - 1)^2 (2 + w).
    """

    def transform(points: NDArray[np.int64], values: Floats) -> NDArray[np.complex128]:
        return fft.rfft(np.bincount(points % size, values, size))

    plain = transform(losses.points, losses.chances)
    result = np.log(np.maximum(np.abs(plain), np.finfo(float).tiny)) + 1j * np.angle(plain)

    before, after = max(losses.first, 0), max(-losses.points[-1], 0)
    chances = np.pad(losses.chances, (before, after))  # So that they reach to a loss of 0.
    points = np.arange(len(chances)) + (losses.first - before)
    negative, positive = chances[points < 0], chances[points > 1]
    ramp = np.concatenate([negative.cumsum().cumsum(), positive[::-1].cumsum().cumsum()[::-1]])
    # The second form's error is 1e-16 * |w - 1|^2 * E[J^2], so it is the better one below this.
    highest_angle = 1 / math.sqrt(max(chances @ points.astype(float) ** 2, 0.1))
    low = min(math.ceil(highest_angle * size / (2 * math.pi)), len(result))
    w_minus_1 = special.expm1(-2j * math.pi * np.arange(low) / size)
    ramps = transform(points[: len(ramp)], ramp)[:low]
    result[:low] = special.log1p(w_minus_1 * (chances @ points) + w_minus_1**2 * ramps)
    return result


def profile(losses: Losses, start: float) -> tuple[Floats, Floats]:
    """Epsilons on the grid from `start` on, and the delta at each."""
    first = math.floor(start / losses.grid)
    chances = np.pad(losses.chances, (max(losses.first - first, 0), 1))
    chances = chances[min(max(first - losses.first, 0), len(chances) - 1) :]
    distances = np.arange(len(chances)) * losses.grid
    # delta(e) = sum over the losses l >= e of chance(l) * (1 - exp(e - l)). Far above the start,
    # the exponentials would overflow, and leaving their term out only raises delta.
    near = np.exp(-distances[distances < _LARGEST_EXPONENT])
    discounted = (chances[: len(near)] * near)[::-1].cumsum()[::-1] / near
    deltas = losses.infinite + chances[::-1].cumsum()[::-1]
    deltas[: len(near)] -= discounted
    return first * losses.grid + distances, deltas


def epsilon_at(losses: Losses, delta: float) -> float:
    """The least epsilon that holds with `delta`."""
    if losses.infinite >= delta:
        return math.inf
    # Delta is at most the chance of a higher loss, so epsilon lies below this loss, and near it.
    higher = losses.infinite + losses.chances[::-1].cumsum()
    ceiling = losses.points[::-1][np.argmax(higher > delta)] * losses.grid
    epsilons, deltas = profile(losses, max(ceiling - _REACH, 0))
    too_high = np.flatnonzero(deltas > delta)
    if len(too_high) == 0:
        return float(epsilons[0])
    i = too_high[-1]  # From here to the next point, delta is linear in exp(epsilon).
    share = (deltas[i] - delta) / (deltas[i] - deltas[i + 1])
    return float(epsilons[i] + math.log1p(share * math.expm1(losses.grid)))
