"""The sequence that `load` returns. No batch leaves it, or the process, without being counted."""

import contextlib
import dataclasses
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import overload

from optix_ops._clipping._batch import Batch
from optix_ops._privacy._counting._history import Load
from optix_ops._privacy._counting._spans import NONE, Spans
from optix_ops._privacy._counting._tally import LOCK, Tally
from optix_ops._privacy._loading._batches import Batches
from optix_ops._privacy._run._refusal import RefusedError


@dataclasses.dataclass(eq=False, repr=False)
class Shared:
    """What all slices of a loader share.

    Attributes:
      counter: where its batches count. A pickled copy has none: all of it was counted then.
      passed: the positions that a loop has had.
    """

    batches: Batches
    counter: tuple[Tally, Load] | None
    passed: Spans = NONE


class Loader(Sequence[Batch]):
    """The batches at some positions."""

    def __init__(self, shared: Shared, positions: range) -> None:
        self._shared, self._positions = shared, positions
        with LOCK:
            _ALIVE[next(_SERIAL_NUMBERS)] = self

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> "Loader": ...

    def __getitem__(self, index: int | slice) -> "Batch | Loader":
        if isinstance(index, slice):
            return Loader(self._shared, self._positions[index])
        if not -len(self) <= index < len(self):
            raise IndexError(f"PrivacyPlan.load: there are {len(self)} batches, got index {index}.")
        position = self._positions[index]
        self._count(Spans.between(position, position + 1))
        return self._shared.batches.at(position)

    def __iter__(self) -> Iterator[Batch]:
        # `Sequence` would take an IndexError from the user's source for the end of the run.
        return map(self._next_of_a_pass, range(len(self)))

    def __repr__(self) -> str:
        return f"<batches of {self._shared.batches.size} rows, for the steps in {self._positions}>"

    def __reduce__(self) -> tuple[type["Loader"], tuple[Shared, range]]:
        self._count(self._span)
        return Loader, (dataclasses.replace(self._shared, counter=None), self._positions)

    @property
    def _span(self) -> Spans:
        """All from its lowest position to its highest, since a run can skip none."""
        ends = [*self._positions[:1], *self._positions[-1:]]
        return Spans.between(min(ends), max(ends) + 1) if ends else NONE

    def _count(self, positions: Spans) -> None:
        if self._shared.counter:
            tally, load = self._shared.counter
            tally.hand_out(load, positions, of=self._span)

    def _next_of_a_pass(self, index: int) -> Batch:
        position = self._positions[index]
        # The first may come twice, so that `next(iter(loader))` can go before the loop.
        if index and position in self._shared.passed:
            raise RefusedError(
                "PrivacyPlan.load: this is a second pass over one loader, which would repeat its "
                "samples and its noise. A loader holds all epochs, so loop over it once. For "
                "another run or a fork, call plan.load again, in a plan with runs=."
            )
        batch = self[index]
        with LOCK:
            self._shared.passed |= Spans.between(position, position + 1)
        return batch


_SERIAL_NUMBERS = itertools.count()
_ALIVE = weakref.WeakValueDictionary[int, Loader]()


def _count_all_before_a_fork() -> None:
    """The child cannot tell the plan what it takes. The newest loaders are likeliest to be for it.

    A fork cannot be refused. If a loader does not fit, it refuses its batches in the child.
    """
    LOCK.acquire()
    for loader in reversed(list(_ALIVE.values())):
        with contextlib.suppress(RefusedError):
            loader._count(loader._span)


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(
        before=_count_all_before_a_fork, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )
