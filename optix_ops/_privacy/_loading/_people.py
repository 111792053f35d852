"""Which rows of the data are whose, and which of them a sampled person gives."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optix_ops._privacy._sampling import uniform

_NAME = "PrivacyPlan.load"
Ids = ArrayLike | Sequence[int] | Sequence[str]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class People:
    """Person p, in the order of the ids, has the rows `rows[starts[p] : starts[p + 1]]`."""

    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    rows_per_person: int
    hash_of_ids: bytes

    @classmethod
    def parse(cls, people: Ids, num_people: int, rows_per_person: int) -> "People":
        ids = _checked_ids(people)
        distinct, owners, counts = np.unique(ids, return_inverse=True, return_counts=True)
        if len(counts) != num_people:
            raise ValueError(
                f"{_NAME}: people holds {len(counts)} distinct ids, but the plan has "
                f"num_people={num_people}. Make the plan for the people who are in the data."
            )
        rows, starts = np.argsort(owners, kind="stable"), np.append(0, counts.cumsum())
        return cls(rows, starts, rows_per_person, _hash(distinct))

    def fingerprint(self) -> bytes:
        """32 bytes that say who has which number. The order of the rows is of no account."""
        return self.hash_of_ids

    def choose(
        self, sampled: NDArray[np.int64], secret: NDArray[np.uint32], step: int
    ) -> NDArray[np.int64]:
        """For each person a line of their rows, or of a random subset, filled up with -1.

        Those with the most rows come first, so that a batch's padding lies together.
        """
        width = self.rows_per_person
        counts = self.starts[sampled + 1] - self.starts[sampled]
        places = np.tile(np.arange(width), (len(sampled), 1))
        has_more = counts > width
        numbers = uniform(secret, step, b"people", len(sampled) * width).reshape(-1, width)
        places[has_more] = _subsets(counts[has_more], numbers[has_more])
        is_real = places < counts[:, None]
        lines = np.where(is_real, self.rows[self.starts[sampled, None] + places * is_real], -1)
        return lines[np.argsort(-is_real.sum(1), kind="stable")]


def _subsets(counts: NDArray[np.int64], numbers: NDArray[np.float64]) -> NDArray[np.int64]:
    """For each count, a uniform subset of `range(count)` as long as its line of `numbers`.

    This is Floyd's method, whose work does not grow with the count. For 2 of 5: take one of 0 to
    3; then one of 0 to 4, or 4 itself if that one is taken.
    """
    chosen = np.zeros(numbers.shape, np.int64)
    width = numbers.shape[1]
    for i in range(width):
        highest = counts - width + i
        pick = np.ceil(numbers[:, i] * (highest + 1)).astype(np.int64) - 1
        chosen[:, i] = np.where((chosen[:, :i] == pick[:, None]).any(1), highest, pick)
    return chosen


def _hash(distinct: np.ndarray) -> bytes:
    """The same for 7 and 7.0, and for text and its bytes, since containers differ in those."""

    def plain(x: object) -> object:
        x = x.item() if isinstance(x, np.generic) else x
        if isinstance(x, bytes):
            return x.decode(errors="surrogateescape")
        return int(x) if isinstance(x, float) and x.is_integer() else x

    ids = distinct.tolist()
    if distinct.dtype.kind not in "iuU":
        ids = list(map(plain, ids))
    return hashlib.sha256(ascii(ids).encode()).digest()


def _checked_ids(people: Ids) -> np.ndarray:
    # NumPy would make the string "nan" of a NaN in a list of strings.
    ids = np.array(people, object) if isinstance(people, Sequence) else np.asarray(people)
    if ids.ndim != 1:
        raise ValueError(f"{_NAME}: people must have one id for each row, got shape {ids.shape}.")
    if ids.dtype == object:
        is_text = len(ids) and isinstance(ids[0], str | bytes)
        kinds = str | bytes if is_text else int | float | np.integer | np.floating
        is_missing = np.array(
            [not isinstance(x, kinds) or x != x or x in ("", b"") for x in ids], bool
        )
    elif ids.dtype.kind in "iufSUT":
        is_missing = ids != ids if ids.dtype.kind in "iuf" else np.strings.str_len(ids) == 0
    else:
        raise TypeError(f"{_NAME}: people must be integers or strings, got the dtype {ids.dtype}.")
    if (is_missing := is_missing | np.ma.getmask(people)).any():
        raise ValueError(
            f"{_NAME}: the id in people of row {is_missing.argmax()} is missing, NaN, or of "
            "another kind than the first. Give each row its person's id, or leave the row out."
        )
    return ids
