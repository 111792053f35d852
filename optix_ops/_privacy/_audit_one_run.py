"""A lower bound on epsilon from one run with many canaries.

Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run" (NeurIPS 2023). A coin
decides whether each of m canaries is in. The attack guesses on the r of which it is surest. Under
(epsilon, 0)-privacy it does no better than r tries that each succeed with the chance
`1 / (1 + exp(-epsilon))`, and delta adds a little (their Corollary 5.4).
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from optix_ops._checks import check_number
from optix_ops._privacy._audit import parse_scores

_NAME = "audit_one_run"
# Fewer guesses prove nothing: 8 that are all right have a chance of 0.4% with no leak at all.
_FEWEST_GUESSES = 8
# No number of canaries that fits in memory can show more.
_HIGHEST = 30.0
# The bound is found to within 30 / 2^16, and rounded down.
_HALVINGS = 16
# Fair coins are further from even than this many standard deviations once in 500 million times.
_UNFAIR = 6


def audit_one_run(
    scores: ArrayLike, included: ArrayLike, *, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on epsilon, from an attack's scores for many canaries in a single run.

    Put each canary in the data or leave it blank by the toss of a fair coin, train once, and score
    each from the result. This guesses "in" for the highest scores, and "out" for the lowest or for
    none, and takes the best number of guesses. A result above the epsilon that a pipeline claims
    shows a fault in it. A result below proves nothing.

    Guarantees: if the coins are fair and independent and the run is (epsilon, delta)-private, the
    result exceeds epsilon with a chance of at most `1 - confidence`, that choice included.

    Args:
      scores: one for each canary. Higher means "in".
      included: for each canary, whether it was in.
      delta: that of the claim. The bound is weak unless it is well below one over their number.
      confidence: the chance that the bound holds.

    Example:
      >>> import numpy as np, optix_ops as ox
      >>> rng = np.random.default_rng(0)
      >>> included = rng.random(10_000) < 0.5
      >>> scores = included + rng.standard_normal(10_000)  # The true epsilon is 4.9.
      >>> 1.5 < ox.audit_one_run(scores, included, delta=1e-6) < 4.9
      True
    """
    check_number(_NAME, "delta", delta, at_least=0, below=1)
    check_number(_NAME, "confidence", confidence, above=0, below=1)
    values = parse_scores(_NAME, "scores", scores, each="canary")
    is_in = _from_high_to_low(values, _parse_coins(included, len(values)))

    # These are fixed in advance, and share the chance of an error.
    canaries = len(is_in)
    sizes = [
        canaries >> k for k in range(canaries.bit_length()) if canaries >> k >= _FEWEST_GUESSES
    ]
    in_at_top, out_at_bottom = np.append(0, is_in.cumsum()), np.append(0, (~is_in[::-1]).cumsum())
    attacks = [(size, in_at_top[size // 2] + out_at_bottom[size - size // 2]) for size in sizes]
    attacks += [(size, in_at_top[size]) for size in sizes[1:]]
    error = (1 - float(confidence)) / max(len(attacks), 1)
    bounds = [_bound(size, int(right), canaries * float(delta), error) for size, right in attacks]
    return max(bounds, default=0.0)


def _from_high_to_low(scores: NDArray[np.float64], is_in: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Ties fall in an order that has nothing to do with the coins, or with the order given."""
    by_value = np.lexsort((is_in, scores))
    lots = np.random.default_rng(0).permutation(len(scores))
    return is_in[by_value][np.lexsort((lots, -scores[by_value]))]


def _bound(guesses: int, right: int, all_deltas: float, error: float) -> float:
    """The highest epsilon under which so many right guesses have a chance of at most `error`."""
    low, high = 0.0, _HIGHEST
    for _ in range(_HALVINGS):
        middle = (low + high) / 2
        is_ruled_out = _p_value(guesses, right, all_deltas, middle) <= error
        low, high = (middle, high) if is_ruled_out else (low, middle)
    return low


def _p_value(guesses: int, right: int, all_deltas: float, epsilon: float) -> float:
    """With W right tries: `P[W >= right] + 2 m delta max_i P[right > W >= right - i] / i`."""
    # The best i lies just beyond the bulk of W, so a few standard deviations past it will do.
    chance = special.expit(epsilon)
    lowest = max(min(right, int(guesses * chance)) - 10 * int(guesses**0.5) - 10, 0)
    counts = np.arange(right, lowest - 1, -1)
    at_least = special.bdtrc(counts - 1, guesses, chance)
    slopes = (at_least[1:] - at_least[0]) / np.arange(1, len(counts))
    return at_least[0] + 2 * all_deltas * slopes.max(initial=0)


def _parse_coins(included: ArrayLike, count: int) -> NDArray[np.bool_]:
    coins = np.asarray(included)
    if coins.shape != (count,) or not np.isin(coins, (0, 1)).all():
        raise ValueError(
            f"{_NAME}: included must be True or False for each of the {count} scores, got "
            f"{coins.dtype}{list(coins.shape)} with the values {np.unique(coins)[:5]}."
        )
    is_in = coins.astype(bool)
    if abs(2 * int(is_in.sum()) - count) > _UNFAIR * count**0.5:
        raise ValueError(
            f"{_NAME}: {is_in.sum()} of the {count} canaries were included. The bound holds only "
            "if a fair coin decided for each."
        )
    return is_in
