"""The rows that stand for a data set which is too large to read whole."""

import numpy as np
from numpy.typing import NDArray

# The fractions of its multiples cover [0, 1) evenly and never repeat.
_GOLDEN_RATIO = (1 + 5**0.5) / 2


def spread(length: int, count: int) -> NDArray[np.int64]:
    """`count` rising indices below `length`, or all if there are no more. Always the same ones.

    One lies in each of `count` equal stretches, each at another place in its own, so that they do
    not fall in step with data that has a period. 4 of 100 are 0, 40, 55 and 96.
    """
    if length <= count:
        return np.arange(length)
    edges = np.linspace(0, length, count + 1).astype(np.int64)
    places = np.arange(count) * _GOLDEN_RATIO % 1
    return edges[:-1] + (places * np.diff(edges)).astype(np.int64)
