"""A hash of the rows in their order, by which a plan notices that they were shuffled.

Which rows it covers must not depend on a clock, or two hosts would disagree on the same data. So it
has two halves. The first covers a few rows, which any container can afford. The second covers all
rows, or as many as `_ENTRIES` allows, and is zeros if the container is too slow for that.
"""

import hashlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._loading._spread import spread

# A shuffle leaves that many labels of two even classes alike with a chance of 2^-128.
_FEW_ROWS = 128
# About 0.2 s of reading and hashing.
_ENTRIES = 2**23
# Rows are read in blocks of about that many entries, to bound the memory.
_ENTRIES_AT_ONCE = 2**20
FINGERPRINT_BYTES = 32
_HALF = FINGERPRINT_BYTES // 2
_NOT_COVERED = bytes(_HALF)

# From indices to the arrays that hold those rows, in a fixed order.
Read = Callable[[NDArray[np.int64]], list[np.ndarray]]


def fingerprint(read: Read, length: int, quick_rows: int, may_vary: bool) -> bytes | None:
    """32 bytes, or None if all that tells the rows apart changes from one read to the next.

    Args:
      read: gives the rows.
      length: how many there are.
      quick_rows: how many of them can be read quickly.
      may_vary: whether a second read may differ, as that of a source which augments at random.
    """
    few = spread(length, _FEW_ROWS)
    width = max(sum(x.size for x in read(few[:1])), 1)
    count = min(length, max(_ENTRIES // width, _FEW_ROWS))
    samples = [few, spread(length, count)] if len(few) < count <= quick_rows else [few]
    block = max(_ENTRIES_AT_ONCE // width, 1)

    # These have a line for each sample, with a hash for each leaf.
    hashes = [_hashes(read, rows, block) for rows in samples]
    again = [_hashes(read, rows, block) for rows in samples] if may_vary else hashes
    is_steady = (np.array(hashes) == np.array(again)).all(0)
    if not is_steady.all() and not (is_steady & _differ(read, few)).any():
        return None

    # Sorted, so that the names and the order of a table's columns are of no account.
    halves = [_joined(sorted(np.array(line)[is_steady])) for line in hashes]
    return halves[0] + (halves[-1] if count <= quick_rows else _NOT_COVERED)


def same_order(one: bytes, other: bytes) -> bool:
    """Whether two fingerprints agree on all rows that both cover."""
    second_halves = {one[_HALF:], other[_HALF:]} - {_NOT_COVERED}
    return one[:_HALF] == other[:_HALF] and len(second_halves) <= 1


def _hashes(read: Read, rows: NDArray[np.int64], block: int) -> list[str]:
    """For each leaf, a hash of its values in `rows`, whatever dtype holds them."""
    states: dict[int, hashlib.blake2b] = {}
    for start in range(0, len(rows), block):
        for i, leaf in enumerate(read(rows[start : start + block])):
            values = leaf.astype("<c16" if leaf.dtype.kind == "c" else "<f8", order="C")
            values[np.isnan(values)] = np.nan  # It has many spellings in bits.
            states.setdefault(i, hashlib.blake2b()).update(values.ravel().data)
    return [state.hexdigest() for state in states.values()]


def _differ(read: Read, rows: NDArray[np.int64]) -> NDArray[np.bool_]:
    """For each leaf, whether it tells any of `rows` apart."""
    by_row = np.array([_hashes(read, row, 1) for row in rows[:, None]])
    return (by_row != by_row[0]).any(0)


def _joined(hashes: list[str]) -> bytes:
    return hashlib.blake2b("".join(hashes).encode(), digest_size=_HALF).digest()
