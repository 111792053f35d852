"""Sets of steps, whose size follows their number of gaps and not their number of steps."""

import dataclasses
import operator
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray


@dataclasses.dataclass(frozen=True)
class Spans:
    """The set begins and ends at its `edges` in turn: (2, 4, 7, 8) is {2, 3, 7}."""

    edges: tuple[int, ...] = ()

    @classmethod
    def between(cls, start: int, stop: int) -> "Spans":
        return cls((start, stop) if start < stop else ())

    def ranges(self) -> list[range]:
        return list(map(range, self.edges[::2], self.edges[1::2]))

    def __len__(self) -> int:
        return sum(self.edges[1::2]) - sum(self.edges[::2])

    def __contains__(self, step: int) -> bool:
        return any(step in span for span in self.ranges())

    def __or__(self, other: "Spans") -> "Spans":
        return self._combined(other, operator.or_)

    def __and__(self, other: "Spans") -> "Spans":
        return self._combined(other, operator.and_)

    def __sub__(self, other: "Spans") -> "Spans":
        return self._combined(other, operator.gt)

    def before(self, step: int) -> "Spans":
        return self & Spans.between(0, step)

    def since(self, step: int) -> "Spans":
        return self - Spans.between(0, step)

    def by_turn(self, cycle: int) -> NDArray[np.int64]:
        """How many of the steps fall on each turn. For {2, 3, 7} and a cycle of 4: (0, 0, 1, 2)."""
        # In lists, since this runs for each batch and NumPy's calls would take longer.
        whole_cycles, rest = 0, [0] * cycle
        for span in self.ranges():
            whole_cycles += len(span) // cycle
            for step in span[: len(span) % cycle]:
                rest[step % cycle] += 1
        return np.array([whole_cycles + count for count in rest], np.int64)

    def _combined(self, other: "Spans", keeps: Callable[[bool, bool], bool]) -> "Spans":
        """The steps for which `keeps(is in self, is in other)`."""
        if not other.edges:
            return self if keeps(True, False) else other
        ours, theirs = set(self.edges), set(other.edges)
        edges: list[int] = []
        in_ours = in_theirs = False
        for edge in sorted(ours | theirs):
            in_ours, in_theirs = in_ours ^ (edge in ours), in_theirs ^ (edge in theirs)
            if keeps(in_ours, in_theirs) != len(edges) % 2:
                edges.append(edge)
        return Spans(tuple(edges))


NONE = Spans()
