"""Poisson samples, in time and memory that follow the batch and not the data set."""

import hashlib
import math

import numpy as np


def poisson_sample(
    key: np.ndarray, step: int, num_examples: int, rate: float, most: int
) -> np.ndarray:
    """Each index with probability `rate`; of more than `most` such, a uniform subset. Sorted."""
    # SHAKE-256 makes the sample unpredictable, and the same in every version of NumPy.
    seed = key.astype("<u4").tobytes() + step.to_bytes(8, "little")
    chosen = np.arange(num_examples) if rate == 1 else _independent(seed, num_examples, rate)
    if len(chosen) > most:
        order = np.argsort(_uniform(seed + b"subset", len(chosen)), kind="stable")
        chosen = chosen[np.sort(order[:most])]
    return chosen


def _independent(seed: bytes, num_examples: int, rate: float) -> np.ndarray:
    """The gaps between independent successes are geometric, so only the gaps are drawn."""
    count = math.ceil(1.25 * rate * num_examples) + 16
    while True:
        gaps = np.floor(np.log(_uniform(seed + b"gaps", count)) / math.log1p(-rate)) + 1
        indices = np.cumsum(gaps) - 1
        if indices[-1] >= num_examples:
            return indices[indices < num_examples].astype(np.int64)
        count *= 2  # A longer stream starts with the shorter one.


def _uniform(seed: bytes, count: int) -> np.ndarray:
    """Numbers in (0, 1]."""
    words = np.frombuffer(hashlib.shake_256(seed).digest(8 * count), "<u8")
    return ((words >> 11) + 1) * 2.0**-53
