"""The sizes that `pack` chooses: coarse enough to compile rarely, fine enough to waste little."""

from collections.abc import Sequence

import numpy as np

from optix_ops.ragged._lengths import Limits, offsets

_SMALLEST = 8


def static_sizes(lengths: Sequence[np.ndarray]) -> tuple[list[int], Limits]:
    """The room for the items below each level, and the limits of `Lengths`."""
    spans = [[np.diff(edges) for edges in offsets(lengths, k)] for k in range(len(lengths))]
    limits = tuple(tuple(map(_limit, level)) for level in spans)
    count = len(lengths[0])
    # Work is proportional to rows, and their total varies less the more sequences there are.
    ladders = [(1,)] * (len(lengths) - 1) + [(8, 9, 11, 13) if count >= 32 else (2, 3)]
    room = [
        min(_round_up(max(_SMALLEST, level.sum()), ladder), count * limit)
        for level, ladder, limit in zip(lengths, ladders, limits[0], strict=True)
    ]
    return room, limits


def _limit(spans: np.ndarray) -> int:
    longest = max(_SMALLEST, spans.max(initial=0))
    if len(spans) >= 8 and spans.mean() >= 0.9 * spans.max() > 0:
        # Nearly equal: the shape of a padded batch. Exactly equal ones tend to be windows of a
        # fixed size, which repeats, so finer steps cost them no more compiling.
        return _round_up(spans.max(), range(1, 33 if spans.min() == spans.max() else 17))
    # The longest of a batch varies widely. A loose limit costs no work, only lanes, so take a power
    # of four if a few lanes remain.
    loose = _round_up(longest, (1,), base=4)
    return loose if spans.sum() >= 4 * loose else _round_up(longest, (1,))


def _round_up(size: int, ladder: Sequence[int], base: int = 2) -> int:
    """The smallest rung of the ladder, times a power of `base`, that is at least `size`."""
    scale = 1
    while ladder[-1] * scale < size:
        scale *= base
    return next(rung * scale for rung in ladder if rung * scale >= size)
