"""Turns the success of an attack into a lower bound on epsilon."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from optix_ops._checks import check_number

# The counts at which a rate is bounded grow by this factor from each end. Closer ones would share
# the chance of an error among more bounds, and wider ones would round a count further.
_SPACING = 1.1


def audit(
    scores_in: ArrayLike, scores_out: ArrayLike, *, delta: float, confidence: float = 0.95
) -> float:
    """A lower bound on epsilon, from an attack's scores on runs with and without a canary.

    Calling a score "in" above a threshold is a test, and (epsilon, delta)-privacy demands

        true-positive rate <= exp(epsilon) * false-positive rate + delta

    and the same of the negative rates. This takes the best threshold. A result above the epsilon
    that a pipeline claims shows a fault in it. A result below proves nothing.

    Guarantees: if the runs are independent and (epsilon, delta)-private, the result exceeds
    epsilon with a chance of at most `1 - confidence`, the choice of threshold included.

    Args:
      scores_in: one score for each run with the canary. Higher means "in".
      scores_out: one for each run without it. Their number may differ.
      delta: that of the claim.
      confidence: the chance that the bound holds.

    Example:
      >>> import numpy as np, optix_ops as ox
      >>> noise = np.random.default_rng(0).standard_normal((2, 10_000))
      >>> round(ox.audit(noise[0] + 1, noise[1], delta=1e-5), 1)  # The true epsilon is 4.4.
      1.9
    """
    check_number("audit", "delta", delta, at_least=0, below=1)
    check_number("audit", "confidence", confidence, above=0, below=1)
    inside = np.sort(parse_scores("audit", "scores_in", scores_in, each="run"))
    outside = np.sort(parse_scores("audit", "scores_out", scores_out, each="run"))
    thresholds, error = np.union1d(inside, outside), (1 - float(confidence)) / 2
    false_negative = _highest_rates(np.searchsorted(inside, thresholds), len(inside), error)
    positives = len(outside) - np.searchsorted(outside, thresholds)
    false_positive = _highest_rates(positives, len(outside), error)
    ratios = [
        (1 - float(delta) - false_negative) / false_positive,
        (1 - float(delta) - false_positive) / false_negative,
    ]
    return math.log(max(np.max(ratios), 1))


def _highest_rates(counts: NDArray[np.intp], runs: int, error: float) -> NDArray[np.float64]:
    """Upper bounds on the rates behind `counts` of `runs`, all true but with a chance of `error`.

    The true rate at the threshold that k runs pass has a beta distribution, whatever the scores'
    own. That gives the Clopper-Pearson bound for any k that is fixed in advance. So some are fixed,
    they share the error, and each count is rounded up to one of them.
    """
    steps = np.floor(_SPACING ** np.arange(math.log(runs, _SPACING))).astype(np.intp)
    from_an_end = np.append(0, steps[steps <= runs // 2])
    fixed = np.union1d(from_an_end, runs - 1 - from_an_end)
    bounds = special.betainccinv(fixed + 1, runs - fixed, error / len(fixed))
    return np.append(bounds, 1)[np.searchsorted(fixed, counts)]


def parse_scores(function: str, name: str, scores: ArrayLike, each: str) -> NDArray[np.float64]:
    array = np.asarray(scores)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise TypeError(f"{function}: {name} must be real numbers, got the dtype {array.dtype}.")
    if array.ndim != 1 or array.size == 0:
        raise ValueError(
            f"{function}: {name} must hold one score for each {each}, and not be empty, got shape "
            f"{array.shape}."
        )
    if np.isnan(array).any():
        raise ValueError(
            f"{function}: {name} is NaN for {each} {np.isnan(array).argmax()}. Leaving those out "
            "would bias the bound, so give them a score, such as -inf."
        )
    return array.astype(np.float64)
