"""What a plan remembers of one run: its loads, and which of their batches count.

A batch is known by its `Load` and its *position*, its step, and the turns that the run skipped.
"""

import dataclasses
import os

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._counting._room import Payer
from optix_ops._privacy._counting._spans import NONE, Spans
from optix_ops._privacy._run._progress import Progress, RunKey


@dataclasses.dataclass(eq=False)
class Account:
    """Batches of one run that had the same groups: how many fell on each turn of the cycle.

    An example has a chance at only one turn, so the account costs its largest count.
    """

    payer: Payer
    counts: NDArray[np.int64]

    @classmethod
    def empty(cls, state: Progress, is_elsewhere: bool = False) -> "Account":
        return cls(Payer(state.run, is_elsewhere), np.zeros(state.terms.bands, np.int64))


@dataclasses.dataclass(eq=False)
class Load:
    """One call of `load`.

    Attributes:
      id: what the states that took its batches record.
      run: the run that it is of.
      number: its place among the loads of the run.
      parent: the `number` of the load that made the state which it was called with, if known.
      after: that state's position.
      start: the position of its first batch. It is later than `after` if a cycle was cut.
      stop: the position after its last.
      account: where its batches count.
      charged: the batches that were handed out, and count.
      forgiven: those that were handed out, and are taken to be unused.
      spare: charged ones that will be forgiven if a later load hands out their positions.
      used_to: the furthest position of any state of this load that the plan was shown.
      process: the id of the process in which it is counted.
    """

    id: tuple[int, ...]
    run: RunKey
    number: int
    parent: int | None
    after: int
    start: int
    stop: int
    account: Account
    charged: Spans = NONE
    forgiven: Spans = NONE
    spare: Spans = NONE
    used_to: int = 0
    process: int = dataclasses.field(default_factory=os.getpid)

    @property
    def handed(self) -> Spans:
        return self.charged | self.forgiven


@dataclasses.dataclass(eq=False)
class Run:
    """All that came of one `init`.

    Attributes:
      elsewhere: stands for the steps that were taken out of this plan's sight.
      loads: in the order of their calls.
      with_spares: those of them that may have spare batches.
      order: the fingerprint of the data, and the account of all loads that had it.
      counted_elsewhere: the cycles that others had handed out at its last load, by a ledger.
      retried: the refusals that have had their retry, each as its number and position.
    """

    elsewhere: Load
    loads: list[Load] = dataclasses.field(default_factory=list)
    with_spares: list[Load] = dataclasses.field(default_factory=list)
    order: tuple[bytes, Account] | None = None
    counted_elsewhere: int = 0
    retried: set[tuple[int, int]] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, state: Progress) -> "Run":
        return cls(Load((), state.run, -1, None, 0, 0, 0, Account.empty(state, True)))

    def __getstate__(self) -> dict[str, object]:
        # A fingerprint is computed from the data with no noise, so it never reaches a file.
        return vars(self) | {"order": None}

    def origin(self, state: Progress) -> Load | None:
        """The load that handed out the state's last batch. With `key=` all loads have one id."""
        with_its_id = (load for load in reversed(self.loads) if load.id == state.load_id)
        return next((load for load in with_its_id if state.position - 1 in load.handed), None)

    def unseen(self, state: Progress) -> Spans:
        """The positions before that of a state from elsewhere, which do not count here yet.

        Another process goes on from the end of a cycle, so the rest of a cycle is left out.
        """
        gaps = Spans.between(0, state.position)
        for load in self.elsewhere, *self.loads:
            gaps -= load.charged
        unseen = Spans()
        for gap in gaps.ranges():
            unseen |= Spans.between(end_of_cycle(gap.start, state.terms.bands), gap.stop)
        return unseen

    def after(self, state: Progress) -> list[tuple[Load, Spans]]:
        """The charged batches that follow from `state`, and so had no part in it."""
        origin = self.origin(state)
        own, parent = (origin, origin.number) if origin else (self.elsewhere, None)
        later: set[int | None] = set()
        found = [(own, own.charged.since(state.position))]
        for load in self.loads[own.number + 1 :]:
            if load.parent in later or (load.parent == parent and load.after >= state.position):
                later.add(load.number)
                found.append((load, load.charged))
        return found


def end_of_cycle(position: int, cycle: int) -> int:
    """The first position from this one on at which a cycle begins."""
    return position + -position % cycle
