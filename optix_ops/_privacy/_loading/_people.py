"""Which rows of the data are whose, and which of them a sampled person gives."""

import dataclasses

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._loading._ids import Ids, hash_of_ids, number_people
from optix_ops._privacy._loading._numbers import LOAD
from optix_ops._privacy._loading._spread import spread
from optix_ops._privacy._random._words import uniform

# Enough to tell whether a person's rows have gaps, and few enough to read from a source.
_SOME_ROWS = 4


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class People:
    """Person p, in the order of the ids, has the rows `rows[starts[p] : starts[p + 1]]`."""

    rows: NDArray[np.int64]
    starts: NDArray[np.int64]
    rows_per_person: int
    hash_of_ids: bytes

    @classmethod
    def parse(cls, people: Ids, num_people: int, rows_per_person: int) -> "People":
        distinct, owners = number_people(people)
        counts = np.bincount(owners)
        if len(counts) != num_people:
            raise ValueError(
                f"{LOAD}: people holds {len(counts)} distinct ids, but the plan has "
                f"num_people={num_people}. Make the plan for the people who are in the data."
            )
        rows, starts = np.argsort(owners, kind="stable"), np.append(0, counts.cumsum())
        return cls(rows, starts, rows_per_person, hash_of_ids(distinct))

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

    def some_rows(self, count: int) -> NDArray[np.int64]:
        """The first few entries of lines like those of `choose`, for a fixed `count` of people."""
        narrow = dataclasses.replace(self, rows_per_person=min(self.rows_per_person, _SOME_ROWS))
        return narrow.choose(spread(len(self.starts) - 1, count), np.zeros(8, np.uint32), 0)


def _subsets(counts: NDArray[np.int64], numbers: NDArray[np.float64]) -> NDArray[np.int64]:
    """For each count, a uniform subset of `range(count)` as long as its line of `numbers`.

    This is Floyd's method, whose work follows the subset and not the count. For 2 of 5: take one
    of 0 to 3; then one of 0 to 4, or 4 itself if that one is taken.

    All turns are taken at once. A pick is taken if an earlier turn picked it too, or if it is the
    highest of an earlier turn whose own pick was taken. For 4 of 5:

        highest   1  2  3  4
        pick      0  0  2  1      the second repeats the first, and so takes the 2 of the third
        chosen    0  2  3  1
    """
    width = numbers.shape[1]
    highest = counts[:, None] - width + np.arange(width)
    picks = np.ceil(numbers * (highest + 1)).astype(np.int64) - 1

    # In the order of line, pick and turn, a repeat comes right after what it repeats.
    keys = ((counts.cumsum() - counts)[:, None] + picks) * width + np.arange(width)
    in_order = np.sort(keys, axis=None)
    [repeats] = np.nonzero(np.diff(in_order // width, prepend=-1) == 0)
    is_taken = np.zeros(picks.size, bool)
    is_taken[repeats - repeats % width + in_order[repeats] % width] = True

    # Each round follows one link back to an earlier turn. Chains have about log(width) links.
    [turns] = np.nonzero((picks >= highest[:, :1]).ravel() & ~is_taken)
    earlier = turns - (highest - picks).ravel()[turns]
    while (found := is_taken[earlier]).any():
        is_taken[turns[found]] = True
        turns, earlier = turns[~found], earlier[~found]
    return np.where(is_taken.reshape(picks.shape), highest, picks)
