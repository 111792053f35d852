"""The distribution of one release's privacy loss, on a grid.

A release has the law P on one data set and Q on its neighbour. Its privacy loss is log(P/Q) at an
outcome drawn from P, and `delta(epsilon) = E[max(0, 1 - exp(epsilon - loss))]`.

The method is dp-accounting's, "connect the dots" (Doroshenko et al., PETS 2022), and the tests
compare the two. It is done here on whole arrays because dp-accounting loops over the grid in
Python, which takes seconds for each noise multiplier that a calibration tries.
"""

import dataclasses
import math
from typing import TYPE_CHECKING, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from scipy import special

if TYPE_CHECKING:
    from dp_accounting import DpEvent

Floats = NDArray[np.float64]

# The chance of the highest losses, which are taken as infinite. Over 1e9 steps it is still a
# hundredth of the least delta.
_NEGLIGIBLE = 1e-24
# Outcomes this many standard deviations low, 1 in 1e9, have their loss rounded up to the grid.
_LOWEST_OUTCOME = -6


@dataclasses.dataclass(frozen=True, eq=False)
class Losses:
    """The loss is `(first + i) * grid` with chance `chances[i]`, or else infinite."""

    grid: float
    first: int
    chances: Floats
    infinite: float

    @property
    def points(self) -> NDArray[np.int64]:
        """The losses, in units of the grid."""
        return np.arange(self.first, self.first + len(self.chances))

    @property
    def variance(self) -> float:
        """That of the finite losses, in units of the grid."""
        return float(self.chances @ (self.points - self.chances @ self.points) ** 2)

    def mixed(self, other: "Losses", chance: float) -> "Losses":
        """These losses, but with `chance` those of `other`."""
        first = min(self.first, other.first)
        chances = np.zeros(max(part.first + len(part.chances) for part in (self, other)) - first)
        for part, weight in (self, 1 - chance), (other, chance):
            chances[part.first - first :][: len(part.chances)] += weight * part.chances
        infinite = (1 - chance) * self.infinite + chance * other.infinite
        return Losses(self.grid, first, chances, infinite)

    @classmethod
    def from_deltas(cls, grid: float, first: int, deltas: Floats) -> Self:
        """The losses that have `deltas[i]` at the epsilon `(first + i) * grid`.

        Between two points, delta is linear in exp(epsilon), with a slope of minus Q's chance of a
        higher loss. So the drop in `higher` at a point is Q's chance of it, times exp(loss).
        """
        higher = -np.diff(deltas, append=deltas[-1]) / math.expm1(grid)
        chances = np.maximum(math.exp(grid) * higher[:-1] - higher[1:], 0)
        lowest = max(1 - deltas[-1] - chances.sum(), 0)
        return cls(grid, first, np.append(lowest, chances), deltas[-1])


class Directions(NamedTuple):
    """The losses when an example is zeroed out in the neighbour, and when it is only there."""

    removed: Losses
    added: Losses


class Release(Protocol):
    """Anything that the accountant can add up."""

    def __hash__(self) -> int: ...

    def losses(self, grid: float) -> Directions:
        """Its privacy losses, rounded to the grid in a way that can only raise delta."""

    def event(self) -> "DpEvent":
        """The same release, as dp-accounting describes it."""


class GaussianStep(NamedTuple):
    """Gaussian noise on the sum of a Poisson sample from `population` examples.

    A sample of more than `max_batch_size` examples, if that is given, is cut to a random subset.
    With `replaces`, a neighbour changes what one of them adds, where otherwise it zeroes that out.
    That is how a run on people bears on a single row.
    """

    noise_multiplier: float
    rate: float = 1.0
    population: int = 1
    max_batch_size: int | None = None
    replaces: bool = False

    def losses(self, grid: float) -> Directions:
        noise, rate, n, limit, replaces = self
        removed = _shifted_gaussians(noise, rate, rate * replaces, grid, _NEGLIGIBLE)
        added = removed if replaces else _shifted_gaussians(noise, 0, rate, grid, _NEGLIGIBLE)
        if limit is None or limit >= n:
            return Directions(removed, added)
        # If the others fill the batch, the example can only get in by pushing one of them out. That
        # moves the sum by twice the bound (dp-accounting's TruncatedSubsampledGaussianDpEvent).
        is_full = chance_of_at_least(limit, n - 1, rate)
        if is_full < 1e3 * _NEGLIGIBLE:  # So rare that it can count as an infinite loss.
            return Directions(
                *(dataclasses.replace(x, infinite=x.infinite + is_full) for x in (removed, added))
            )
        gets_in = chance_of_at_least(limit + 1, n, rate) / is_full * limit / n
        replaced = _shifted_gaussians(noise / 2, gets_in, gets_in, grid, _NEGLIGIBLE / is_full)
        return Directions(removed.mixed(replaced, is_full), added.mixed(replaced, is_full))

    def event(self) -> "DpEvent":
        import dp_accounting as dp  # It takes seconds.

        noise, rate, population, limit, replaces = self
        assert not replaces  # Such a step comes from an event, which is kept.
        if limit is not None and limit < population:
            return dp.TruncatedSubsampledGaussianDpEvent(population, rate, limit, noise)
        return dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))


def chance_of_at_least(count: int, trials: int, rate: float) -> float:
    """The binomial distribution's upper tail."""
    return float(special.betainc(count, trials - count + 1, rate)) if count <= trials else 0.0


def _shifted_gaussians(noise: float, up: float, down: float, grid: float, tail: float) -> Losses:
    """The losses when P and Q are both N(0, noise^2), but for the shifts of one example.

    With chance `up` the mean of P is 1, and with chance `down` the mean of Q is -1. The loss rises
    with the outcome, so the grid cuts the outcomes into intervals. Each interval's chance is split
    between the losses at its two ends so that it stays the same under both P and Q. That can only
    raise delta.
    """
    lowest = _loss_at(_LOWEST_OUTCOME * noise, noise, up, down)
    highest = _loss_at(1 - noise * special.ndtri(tail), noise, up, down)
    first = math.floor(lowest / grid)
    losses = np.arange(first, math.ceil(highest / grid) + 1, dtype=np.float64) * grid
    cuts = np.concatenate([[-np.inf], _outcome_at(losses, noise, up, down), [np.inf]])
    centred = _between(cuts / noise)
    under_p = (1 - up) * centred + (up and up * _between((cuts - 1) / noise))
    under_q = (1 - down) * centred + (down and down * _between((cuts + 1) / noise))
    # The first and the last interval lie off the grid, and their losses are rounded up.
    below_grid, above_grid, p, q = under_p[0], under_p[-1], under_p[1:-1], under_q[1:-1]
    # An interval's ends a < b get the chances u + v = p, with u * exp(-a) + v * exp(-b) = q.
    at_upper_end = np.clip((p - np.exp(losses[:-1]) * q) / -math.expm1(-grid), 0, p)
    chances = np.append(below_grid, at_upper_end) + np.append(p - at_upper_end, 0)
    return Losses(grid, first, chances, above_grid)


def _loss_at(outcome: float, noise: float, up: float, down: float) -> float:
    def log_density_ratio(shift: int, chance: float) -> float:
        return math.log(1 - chance + chance * math.exp((shift * outcome - 0.5) / noise**2))

    return log_density_ratio(1, up) - log_density_ratio(-1, down)


def _outcome_at(losses: Floats, noise: float, up: float, down: float) -> Floats:
    """The inverse of `_loss_at`. It is infinite for a loss that no outcome reaches.

    With `y = exp(outcome / noise^2)` and `k = exp(-0.5 / noise^2)`, y is the positive root of
    `up*k*y^2 + b*y - down*k*exp(loss)`. Each sign of b takes the form in which nothing cancels.
    """
    log_k, half = -0.5 / noise**2, np.exp(losses / 2)
    b = (1 - up) - (1 - down) * half**2
    root = np.hypot(b, 2 * math.sqrt(up * down) * math.exp(log_k) * half)
    with np.errstate(divide="ignore"):
        log_sum = np.log(np.maximum(root + np.abs(b), np.finfo(float).tiny) / 2)
        log_y = np.where(
            b < 0, log_sum - np.log(up) - log_k, np.log(down) + log_k + losses - log_sum
        )
    return noise**2 * log_y


def _between(cuts: Floats) -> Floats:
    """A standard normal's chance between each cut and the next, accurate in both tails."""
    is_positive, tails = cuts > 0, special.ndtr(-np.abs(cuts))
    return np.maximum(np.diff(np.where(is_positive, -tails, tails)) + np.diff(is_positive), 0)
