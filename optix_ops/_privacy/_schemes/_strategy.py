"""The coefficients of correlated noise: a banded Toeplitz strategy.

Training adds up its steps, so what harms it is the sum of the noise so far. With coefficients `c`,
the noise `z` of each step follows from independent normal numbers `w` by

    c[0] z[t] + c[1] z[t-1] + ... + c[b-1] z[t-b+1] = w[t]

so each step takes back part of the noise before it. An example that takes part at most once in b
steps is hidden as well as by independent noise if `|c| = 1` (Choquette-Choo et al., NeurIPS 2023).
The coefficients are optimized as in McKenna, "Scaling up the Banded Matrix Factorization
Mechanism" (2024).
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from optix_ops._privacy._accounting._losses import Floats

# A longer run gets the coefficients of this length. They have settled by then, and the error grows
# in proportion to the steps.
_LONGEST = 1 << 18
# An error above this means that the recursion blows up. It is reported instead, with no slope,
# which sends the line search back.
_BLOWN_UP = 1e100


class Strategy(NamedTuple):
    """Coefficients of unit norm, and what they give on average over the steps.

    Attributes:
      variance: that of a step's noise.
      error: that of the sum of the noise so far.
    """

    coefficients: tuple[float, ...]
    variance: float
    error: float


@functools.lru_cache(maxsize=64)
def best_strategy(bands: int, steps: int) -> Strategy:
    from scipy import optimize  # It is slow to import.

    # The start is the series of (1 - x)^-0.5, whose square is the sum so far: 1, 1/2, 3/8, ...
    start = np.cumprod([1, *(1 - 0.5 / k for k in range(1, bands))])
    options = {"maxiter": 500, "ftol": 1e-10}
    length = min(steps, _LONGEST)
    found = optimize.minimize(_log_error, start, length, "L-BFGS-B", True, options=options).x
    coefficients = found / np.linalg.norm(found)
    # The weight of w[t - k] in the sum of the noise up to t, and in the noise at t.
    in_sum = _solved(coefficients, np.ones(length))
    in_noise = np.diff(in_sum, prepend=0)
    variance, error = (float(_share_of_steps(length) @ x**2) for x in (in_noise, in_sum))
    return Strategy(tuple(coefficients.tolist()), variance, error * steps / length)


def _log_error(c: Floats, steps: int) -> tuple[float, Floats]:
    """The logarithm of the error of `c / |c|`, and its gradient."""
    with np.errstate(over="ignore", invalid="ignore"):
        in_sum = _solved(c, np.ones(steps))
        weighted = _share_of_steps(steps) * in_sum
        error = weighted @ in_sum
    if not error < _BLOWN_UP:
        return math.log(_BLOWN_UP), np.zeros_like(c)
    # Raising c[k] lowers `in_sum` by this, k steps later.
    change = _solved(c, in_sum)
    slopes = np.array([-2 * weighted[k:] @ change[: max(steps - k, 0)] for k in range(len(c))])
    return math.log(error * (c @ c)), slopes / error + 2 * c / (c @ c)


def _solved(c: Floats, w: Floats) -> Floats:
    """The `z` of the recursion above."""
    from scipy import signal

    return signal.lfilter([1], c, w)


def _share_of_steps(steps: int) -> Floats:
    """For each k, the share of the steps that have a step k before them."""
    return np.linspace(1, 0, steps, endpoint=False)
