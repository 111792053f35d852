"""The sizes that `pack` chooses: coarse enough to compile rarely, fine enough to waste little.

Every size is part of a batch's signature. A *room* is the length of an array, and costs work. A
*limit* bounds a segment, and costs time: `scan` takes that many steps, in `room / limit` lanes.

Sizes are rounded up on a ladder: some rungs, times a power of two. (2, 3) gives 8, 12, 16, 24, 32
and so on. The numbers below are a trade, checked on the streams of `tests/ragged/test_pack.py`:
200 batches have at most 8 signatures, and flat ones at most 12% of padding.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from optix_ops._checks import check_integer
from optix_ops._documents import Limits
from optix_ops.ragged._lengths import offsets

Capacity = int | Sequence[int]
# For each shard, its lengths at each level, with no padding. Without shards there is one.
Shards = Sequence[Sequence[np.ndarray]]

# Smaller arrays save no time, so they are not worth a signature.
_SMALLEST = 8
# Each rung is this far above the last: 100%, at most 50%, at most 23%.
_COARSE, _MEDIUM, _FINE = (1,), (2, 3), (8, 9, 11, 13)
# A total varies as one over the root of its terms. From this many, it stays on a few finer rungs.
_MANY_DOCUMENTS = 32
# With fewer lanes the steps count for more than the rows, which then get three rungs for four.
_MANY_LANES, _FEW_LANES = 12, (8, 10, 13)
# Lengths are nearly equal if this many of them fill this share of a padded batch. Fewer could by
# luck, and would then give a stream of ordinary batches a signature more.
_TOO_MANY_FOR_LUCK, _NEARLY_FULL = 8, 0.9
# Ladders that waste at most 1/8 and 1/16, for lengths that are nearly and exactly equal.
_NEARLY_EQUAL, _EQUAL = range(1, 17), range(1, 33)
# Few sentences or documents have more pieces than this, so most streams never leave this limit.
_NESTED_LIMIT = 128
# An innermost piece's limit is the number of steps of a scan. Below this, few are left to save.
_LEAST_PIECE_LIMIT = 32
# A nested batch gets a lane for this many documents, since few are 16 times as long as the mean.
_DOCUMENTS_A_LANE = 16
# Batches of few documents vary most, so their other sizes never fall below the rows over these. Of
# 42 simulated streams of 8 documents, 12 had over 8 signatures without them, and one with them.
_MOST_ROWS_A_PIECE, _MOST_LANES = 16, 8


class Sizes(NamedTuple):
    rooms: list[int]  # For the items below each level, in each shard.
    limits: Limits


def rounded_sizes(shards: Shards) -> Sizes:
    """Sizes that hold this batch, and many like it.

    64 sequences with 2155 rows, of which the longest has 118, get a room of 9 * 256 = 2304 from the
    fine ladder. Their limit is 128, the next power of two. So `scan` runs 18 lanes of 128 steps.
    """
    documents, totals = len(shards[0][0]), _totals(shards)
    spans = _spans(shards)
    if len(totals) > 1 and not all(map(_are_nearly_equal, spans[0])):
        return _nested_sizes(documents, totals, spans)
    limits = tuple(tuple(map(_limit, level)) for level in spans)
    ladder: Sequence[int] = _MEDIUM
    if documents >= _MANY_DOCUMENTS:
        ladder = _FINE if totals[0] >= _MANY_LANES * limits[0][0] else _FEW_LANES
    rooms = [
        min(_round_up(max(_SMALLEST, total), ladder), documents * limit)
        for total, limit in zip(totals, limits[0], strict=True)
    ]
    return Sizes(rooms, limits)


def _nested_sizes(documents: int, totals: list[int], spans: list[list[np.ndarray]]) -> Sizes:
    """Two levels have five sizes. Rounded each by itself, their signatures would multiply.

    So they follow from the room for rows wherever they can. An inner level's room is that over a
    power of four. All lengths share one limit, but with many documents the other sizes are steady
    enough for the innermost to have its own. What a segment spans further down is limited to the
    room over a number of lanes, which depends on the batch only if a segment is unusually long.

    8 documents with 50 sentences and 700 words get room for 1024 words, and 1024 / 16 = 64
    sentences. A sentence may have 128 words, and with one lane a document may fill both rooms.
    """
    # A total of totals varies more, so it takes four times the documents to earn a finer ladder.
    ladder = _MEDIUM if documents >= 4 * _MANY_DOCUMENTS else _COARSE
    rows = _round_up(max(_SMALLEST, totals[-1]), ladder)
    least_room, least_limit = _SMALLEST, _NESTED_LIMIT
    if documents < _MANY_DOCUMENTS:
        least_room = max(least_room, rows // _MOST_ROWS_A_PIECE)
        least_limit = max(least_limit, rows // _MOST_LANES)
    rooms = [*(_by_fours(rows, max(least_room, total)) for total in totals[:-1]), rows]
    longest = [[int(lengths.max(initial=0)) for lengths in level] for level in spans]
    shared_limit = _round_up(max(level[0] for level in longest), (least_limit,), base=4)
    length_limits = [shared_limit] * len(rooms)
    if documents >= _MANY_DOCUMENTS:
        length_limits[-1] = _round_up(max(_LEAST_PIECE_LIMIT, longest[-1][0]), _COARSE)

    def limits(lanes: int) -> Limits:
        return tuple(
            (min(length_limits[k], rooms[k]), *(room // lanes for room in rooms[k + 1 :]))
            for k in range(len(rooms))
        )

    lanes = max(1, documents // _DOCUMENTS_A_LANE)
    while any(np.greater(*pair).any() for pair in zip(longest, limits(lanes), strict=True)):
        lanes = max(1, lanes // 4)
    return Sizes(rooms, limits(lanes))


def _by_fours(start: int, size: int) -> int:
    """The smallest of `start` times or over a power of four that is at least `size`."""
    while start < size:
        start *= 4
    while start // 4 >= size:
        start //= 4
    return start


def fixed_sizes(shards: Shards, capacity: Capacity) -> Sizes:
    """The sizes that `capacity` asks for. Any segment may fill all the room."""
    totals = _totals(shards)
    given = capacity if isinstance(capacity, tuple | list) else [capacity] * len(totals)
    if len(given) != len(totals):
        raise ValueError(
            f"pack: capacity must be an integer, or one for each of the {len(totals)} levels, such "
            f"as (sentences, words) for documents, got {capacity!r}."
        )
    for room in given:
        check_integer("pack", "capacity", room, at_least=1)
    rooms = [int(np.asarray(room)) for room in given]
    if any(total > room for total, room in zip(totals, rooms, strict=True)):
        enough = tuple(map(max, totals, rooms))
        raise ValueError(
            f"pack: {'the fullest shard' if len(shards) > 1 else 'this batch'} has "
            f"{' segments and '.join(map(str, totals))} rows, which is above "
            f"capacity={capacity!r}. It would fit in "
            f"capacity={enough if np.ndim(capacity) else max(enough)}."
        )
    return Sizes(rooms, tuple(tuple(rooms[k:]) for k in range(len(rooms))))


def pad_levels(levels: Sequence[np.ndarray], rooms: Sequence[int]) -> list[np.ndarray]:
    """The lengths, with each inner level filled up with empty segments."""
    inner = zip(levels[1:], rooms[:-1], strict=True)
    return [levels[0], *(np.pad(level, (0, room - len(level))) for level, room in inner)]


def _totals(shards: Shards) -> list[int]:
    """The items below each level, in the shard that has the most."""
    return [max(int(level.sum()) for level in same) for same in zip(*shards, strict=True)]


def _spans(shards: Shards) -> list[list[np.ndarray]]:
    """At `[k][d]`, how many items each segment of level `k` has `d + 1` levels below it."""
    lengths = [np.concatenate(same) for same in zip(*shards, strict=True)]
    return [[np.diff(edges) for edges in offsets(lengths, k)] for k in range(len(lengths))]


def _are_nearly_equal(spans: np.ndarray) -> bool:
    return len(spans) >= _TOO_MANY_FOR_LUCK and bool(spans.mean() >= _NEARLY_FULL * spans.max() > 0)


def _limit(spans: np.ndarray) -> int:
    """A round number that none of `spans` is above."""
    longest = int(spans.max(initial=0))
    if _are_nearly_equal(spans):
        # The shape of a padded batch. Exactly equal lengths tend to be windows of a fixed size,
        # which repeats, so finer rungs cost them no more compiling.
        return _round_up(longest, _EQUAL if spans.min() == longest else _NEARLY_EQUAL)
    # Each step is serial, so a coarser limit would cost an accelerator its whole advantage.
    return _round_up(max(_SMALLEST, longest), _COARSE)


def _round_up(size: int, ladder: Sequence[int], base: int = 2) -> int:
    """The smallest rung of the ladder, times a power of `base`, that is at least `size`."""
    scale = 1
    while ladder[-1] * scale < size:
        scale *= base
    return next(rung * scale for rung in ladder if rung * scale >= size)
