"""The coefficients of correlated noise that needs no memory: a block-diagonal strategy.

The steps are cut into blocks of b. The noise of a block is `D w`, for independent normal numbers
`w` and a lower triangular `D` with a few diagonals. With three steps and two diagonals:

    z[0] = D[0,0] w[0]
    z[1] = D[1,0] w[0] + D[1,1] w[1]
    z[2] =               D[2,1] w[1] + D[2,2] w[2]

So a step needs only its last few `w`, which it can draw again. The steps tell no more than
`D^-1 g + w`. An example takes part at most once in a block, and so is hidden as well as by
independent noise if no column of `D^-1` is longer than 1.

A matrix with few diagonals is held as *weights*: `weights[i, k]` is `D[i, i - k]`, or 0 if i < k.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._accounting._losses import Floats

# The series of (1 - x)^0.5, which undoes half of a sum over the steps. The search starts from it.
# Each term costs a step one more draw, and gains less than the one before.
_START = 1, -1 / 2, -1 / 8, -1 / 16
# Room for the error of the float64 arithmetic that checks the columns.
_LONGEST_COLUMN = 1 - 1e-9


class BlockStrategy(NamedTuple):
    """Float32 weights. `variance` and `error` are as in `_strategy.Strategy`."""

    weights: NDArray[np.float32]
    variance: float
    error: float


@functools.lru_cache(maxsize=64)
def best_block_strategy(bands: int, steps: int) -> BlockStrategy:
    from scipy import optimize  # It is slow to import.

    shares, start = _shares_of_sums(bands, steps), np.tile(_START[1:bands], bands)
    options = {"maxiter": 300, "ftol": 1e-8}
    found = optimize.minimize(_log_error, start, (shares,), "L-BFGS-B", True, options=options).x
    unscaled = _with_unit_diagonal(found, bands)
    weights = _rounded(_column_lengths(unscaled)[:, None] * unscaled)
    noise = _matrix(weights)
    variance = _steps_at_each_place(bands, steps) @ (noise**2).sum(1) / steps
    return BlockStrategy(weights, float(variance), float(shares @ (noise.cumsum(0) ** 2).sum(1)))


def _log_error(free: Floats, shares: Floats) -> tuple[float, Floats]:
    """The logarithm of the error, and its gradient in the entries below the diagonal of `M`.

    `D` is `M` with each row multiplied by the length of that column of `M^-1`. So the columns of
    `D^-1` have the length 1 whatever `M` is, and the search has no constraint.
    """
    unscaled = _with_unit_diagonal(free, len(shares))
    inverse = _solved(unscaled, np.eye(len(shares)))
    lengths = np.linalg.norm(inverse, axis=0)
    sums = _matrix(lengths[:, None] * unscaled).cumsum(0)
    error = shares @ (sums**2).sum(1)

    # The chain rule, back through those four lines.
    by_entry = (2 * shares[:, None] * sums)[::-1].cumsum(0)[::-1]
    by_weight = _weights(by_entry, unscaled.shape[1])
    by_length = (by_weight * unscaled).sum(1)
    back = _solved(unscaled, inverse * (by_length / lengths), transposed=True)
    slopes = lengths[:, None] * by_weight
    for k in range(1, unscaled.shape[1]):  # The diagonals of `back @ inverse.T`.
        slopes[k:, k] -= (back[k:] * inverse[:-k]).sum(1)
    return float(np.log(error)), slopes[:, 1:].ravel() / error


def _rounded(weights: Floats) -> NDArray[np.float32]:
    """In float32, and raised by as little as keeps every column of the inverse within its bound."""
    growth = float(np.finfo(np.float32).eps)
    while True:
        rounded = (weights * (1 + growth)).astype(np.float32)
        if _column_lengths(rounded).max() <= _LONGEST_COLUMN:
            return rounded
        growth *= 2


def _steps_at_each_place(bands: int, steps: int) -> Floats:
    return steps // bands + (np.arange(bands) < steps % bands).astype(float)


def _shares_of_sums(bands: int, steps: int) -> Floats:
    """How often the sum of a block's noise up to each place counts, on average over the steps.

    The noise so far is that of the step's own block up to there, and of each earlier block whole.
    """
    counts, (blocks, rest) = _steps_at_each_place(bands, steps), divmod(steps, bands)
    counts[-1] += bands * blocks * (blocks - 1) / 2 + rest * blocks
    return counts / steps


def _with_unit_diagonal(free: Floats, bands: int) -> Floats:
    return np.tril(np.hstack([np.ones((bands, 1)), free.reshape(bands, -1)]))


def _column_lengths(weights: NDArray[np.floating]) -> Floats:
    """Those of the inverse."""
    return np.linalg.norm(_solved(weights, np.eye(len(weights))), axis=0)


def _solved(weights: NDArray[np.floating], right: Floats, *, transposed: bool = False) -> Floats:
    from scipy.linalg import lapack

    # LAPACK's layout of the transpose, which is upper triangular, has the diagonal last.
    upper = weights.T[::-1].astype(float)
    return lapack.dtbtrs(upper, right, trans="N" if transposed else "T")[0]


def _matrix(weights: NDArray[np.floating]) -> Floats:
    return sum(np.diag(weights[k:, k].astype(float), -k) for k in range(weights.shape[1]))  # type: ignore[return-value]


def _weights(matrix: Floats, diagonals: int) -> Floats:
    return np.stack([np.pad(matrix.diagonal(-k), (k, 0)) for k in range(diagonals)], 1)
