"""Poisson samples, in time and memory that follow the batch and not the data set."""

import math

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._random._words import Words, uniform


def truncated(secret: Words, step: int, chosen: NDArray[np.int64], limit: int) -> NDArray[np.int64]:
    """`chosen`, or if there are more than `limit`, a uniform subset of that size."""
    if len(chosen) > limit:
        order = np.argsort(uniform(secret, step, b"subset", len(chosen)), kind="stable")
        chosen = chosen[np.sort(order[:limit])]
    return chosen


def independent(secret: Words, step: int, num_examples: int, rate: float) -> NDArray[np.int64]:
    """Each index with probability `rate`.

    The gaps between independent successes are geometric, so only the gaps are drawn. The gaps
    (3, 1, 6) choose the indices (2, 3, 9).
    """
    if rate == 1:
        return np.arange(num_examples)
    # Nearly always enough gaps to pass the end. The sample does not depend on this number.
    count = math.ceil(1.25 * rate * num_examples) + 16
    while True:
        gaps = np.floor(np.log(uniform(secret, step, b"gaps", count)) / math.log1p(-rate)) + 1
        indices = np.cumsum(gaps) - 1
        if indices[-1] >= num_examples:
            return indices[indices < num_examples].astype(np.int64)
        count *= 2  # A longer stream starts with the shorter one.
