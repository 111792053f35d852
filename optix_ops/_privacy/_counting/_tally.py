"""Counts the batches that a plan hands out, and refuses those for which it has no room.

Each `load` has its own secret, so each batch that it hands out may become a release of its own.
The plan cannot see which are used. So all count, but for three kinds that programs drop unused:

    a look         the only batch of its load, once another load hands out
    prefetched     a few beyond the state with which `load` is called again
    after refusal  those from the refused one on, which changed nothing

Prefetched ones become *spare*, and are forgiven one by one as a later load hands out the same
position. If a prefetcher has taken steps 0 to 11, and `load` is called with the state after step 9:

    first load    0 ... 9  10 11         10 and 11 are spare, and still count
    second load            10 11 12 ...  each takes the place of the spare one

A state that is shown to the plan proves what it has used. That counts again, whatever it was.
"""

import bisect
import collections
import contextlib
import os
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._counting._history import Account, Load, Run, end_of_cycle
from optix_ops._privacy._counting._room import Cycles, Payer, Room
from optix_ops._privacy._counting._spans import NONE, Spans
from optix_ops._privacy._loading._fingerprint import same_order
from optix_ops._privacy._run._progress import Progress, RunKey
from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._privacy._run._state import Terms

_NAME = "PrivacyPlan.load"
# Enough for a notebook's cells and for common prefetchers, and few beside the steps of a run.
_MOST_LOOKS = _MOST_PREFETCHED = 16

# Prefetchers ask for batches from several threads. It is not a plan's own, so that plans pickle.
LOCK = threading.RLock()

# Some batches of some loads.
_Batches = Iterable[tuple[Load, Spans]]


class Count(NamedTuple):
    """What an epsilon covers.

    Attributes:
      cycles: how many chances an example had at most, in runs with each set of terms.
      steps: the batches that count.
      runs: how many runs those were of.
      free: the batches that were handed out besides.
      unseen: how many of `steps` were taken out of the plan's sight.
      by_ledger: how many of `cycles` are known only from a budget's ledger.
    """

    cycles: collections.Counter[Terms]
    steps: int
    runs: int
    free: int
    unseen: int
    by_ledger: int


@contextlib.contextmanager
def _locked() -> Iterator[None]:
    with LOCK:
        yield


class Tally:
    """The memory of one plan, whose runs have `steps` steps."""

    def __init__(self, steps: int, room: Room) -> None:
        self._steps, self.room = steps, room
        self._runs: dict[RunKey, Run] = {}
        self._cycles = Cycles()
        self._latest: Load | None = None  # To hand out a batch.
        self._looks: list[Load] = []

    @_locked()
    def open(self, state: Progress, load_id: tuple[int, ...], order: bytes | None) -> Load:
        """A new load from `state`. `order` is the data's fingerprint, if that can be had."""
        run, origin = self._prepare(state)
        load = self._load_from(state, run, origin, _account_for(run, state, order))
        load.id = load_id
        run.loads.append(load)
        return load

    @_locked()
    def check_budget(self, state: Progress) -> None:
        """Raises if a load from `state` would be refused, whatever its data."""
        run, origin = self._prepare(state)
        account = origin.account if origin else Account.empty(state)
        self._affordable(self._load_from(state, run, origin, account))

    @_locked()
    def negotiate(self, load: Load, *, pay_now: bool) -> tuple[int, int]:
        """The `stop` that the budget allows a new load, and its run's `counted_elsewhere`."""
        batches = self._affordable(load)
        if pay_now and batches:
            self._take(load, NONE, batches, self._look_before(load))
        return load.start + len(batches), self.room.counted_elsewhere(load.run)

    @_locked()
    def settle(self, load: Load, stop: int, counted_elsewhere: int) -> None:
        """Takes on what `negotiate` gave, in this process or another."""
        load.stop, self._runs[load.run].counted_elsewhere = stop, counted_elsewhere

    @_locked()
    def hand_out(self, load: Load, batches: Spans, *, of: Spans) -> None:
        """Counts `batches`, if there is room for all those `of` which they are a part."""
        if not (new := batches - load.charged):
            return
        if load.process != os.getpid():
            raise RefusedError(
                f"{_NAME}: the plan had no room for this loader when the process was forked, so "
                "its batches were not counted. Keep only the loader or slice that the workers "
                "need, or make the plan with runs=."
            )
        # A load that goes on was no look.
        regained = load.forgiven if load in self._looks else NONE
        look = self._look_before(load)
        self._take(load, new | regained, (of | regained) - load.charged, look)

        if look:
            self._looks.append(look)
            self._forgive([(look, look.charged)])
        self._forgive(self._replaced_by(load, new | regained))
        self._charge(load, new | regained)
        self._latest = load

    @_locked()
    def knows(self, state: Progress) -> bool:
        return state.run in self._runs

    @_locked()
    def cycles_up_to(self, state: Progress) -> collections.Counter[Terms]:
        """Those of all batches but the ones that follow from `state`."""
        if (run := self._runs.get(state.run)) is None:
            return self._with_unknown_run(state)
        self._note(run, state)
        return self._by_terms(self._cycles_with(added=[], removed=run.after(state)))

    @_locked()
    def count(self, state: Progress | None) -> Count:
        """All that was handed out, and all that `state` shows besides."""
        is_unknown = state is not None and not self.knows(state)
        if state and not is_unknown:
            self._note(self._runs[state.run], state)
        runs, foreign = self._runs.values(), state.position if state and is_unknown else 0
        steps = [sum(len(x.charged) for x in (run.elsewhere, *run.loads)) for run in runs]
        return Count(
            self._with_unknown_run(state) if state and is_unknown else self._by_terms(self._cycles),
            steps=sum(steps) + foreign,
            runs=sum(map(bool, [*steps, foreign])),
            free=sum(len(load.forgiven) for run in runs for load in run.loads),
            unseen=sum(len(run.elsewhere.charged) for run in runs) + foreign,
            by_ledger=sum(map(self._only_in_the_ledger, self._runs)),
        )

    def _by_terms(self, cycles: Cycles) -> collections.Counter[Terms]:
        totals = collections.Counter[Terms]()
        for payer, count in cycles.items():
            totals[payer.run.terms] += count
        for run in self._runs:
            totals[run.terms] += self._only_in_the_ledger(run)
        return +totals

    def _only_in_the_ledger(self, run: RunKey) -> int:
        """The cycles that others have handed out, beyond those that a state has shown."""
        return max(self._runs[run].counted_elsewhere - self._cycles[Payer(run, True)], 0)

    def _with_unknown_run(self, state: Progress) -> collections.Counter[Terms]:
        self.room.meet(state)
        shown = end_of_cycle(state.position, state.terms.bands) // state.terms.bands
        cycles = max(shown, self.room.counted_elsewhere(state.run))
        return self._by_terms(self._cycles) + collections.Counter({state.terms: cycles})

    def _prepare(self, state: Progress) -> tuple[Run, Load | None]:
        """Notes what a state that asks for batches has used and left. Twice is as good as once."""
        run = self._runs.setdefault(state.run, Run.of(state))
        self.room.meet(state)
        origin = self._note(run, state)
        if origin:
            _spare_prefetched(run, origin, state)
        if state.refused_step is not None:
            self._forgive(_refused_batches(run, state, state.refused_step + state.skipped_turns))
        return run, origin

    def _load_from(self, state: Progress, run: Run, origin: Load | None, account: Account) -> Load:
        # Within a cycle no example may have two chances, so only the same groups can finish one.
        start = state.position
        if origin is None or origin.account is not account:
            start = end_of_cycle(start, state.terms.bands)
        # A budget pays for the turns that this skips. Otherwise the run ends where it would have.
        left = self._steps - state.steps - state.lost_steps
        stop = max(start, left + (start if self.room.is_budget else state.position))
        parent = origin.number if origin else None
        return Load((), state.run, len(run.loads), parent, state.position, start, stop, account)

    def _note(self, run: Run, state: Progress) -> Load | None:
        """Counts for good what `state` has used, and returns the load that made it."""
        origin = run.origin(state)
        for load in [origin] if origin else run.loads:
            load.used_to = max(load.used_to, state.position)
            load.spare = load.spare.since(state.position)
        if origin:
            self._charge(origin, origin.forgiven.before(state.position))
        else:
            self._charge(run.elsewhere, run.unseen(state))
        self.room.record(self._cycles)
        return origin

    def _look_before(self, load: Load) -> Load | None:
        """The other load that was the last to hand out, if that was a look which may be free."""
        other = self._latest
        if other is None or other is load or len(self._looks) >= _MOST_LOOKS:
            return None
        is_one_batch = len(other.charged) == 1 and not other.forgiven
        is_used = bool(other.charged.before(other.used_to))
        # After the run's last batch there is no further load, to which its use would show.
        is_last = other.stop - 1 in other.charged
        return other if is_one_batch and not is_used and not is_last else None

    def _replaced_by(self, load: Load, new: Spans, look: Load | None = None) -> _Batches:
        """The spare batches of earlier loads, one for each of the `new` positions that has any."""
        run = self._runs[load.run]
        run.with_spares = [other for other in run.with_spares if other.spare]
        replaced = []
        for other in run.with_spares:
            if other.number < load.number and other is not look:
                replaced.append((other, other.spare & new))
                new -= other.spare
        return replaced

    def _affordable(self, load: Load) -> Spans:
        """The batches of a new load, or as many as there is room for if that is at least half."""
        wanted, look = Spans.between(load.start, load.stop), self._look_before(load)
        if not wanted or self.room.fits(self._cycles_after(load, wanted, look)):
            return wanted
        if 2 * (fitting := self._fitting(load, wanted, look)) < len(wanted):
            raise RefusedError(f"{_NAME}: {self.room.refusal(fitting, len(wanted))}")
        return wanted.before(load.start + fitting)

    def _take(self, load: Load, now: Spans, wanted: Spans, look: Load | None) -> None:
        if not self.room.take(*(self._cycles_after(load, x, look) for x in (now, wanted))):
            fitting = self._fitting(load, wanted, look)
            raise RefusedError(f"{_NAME}: {self.room.refusal(fitting, len(wanted))}")

    def _fitting(self, load: Load, wanted: Spans, look: Load | None) -> int:
        """How many of the first batches fit."""

        def is_too_many(count: int) -> bool:
            first = wanted.before(wanted.edges[0] + count)
            return not self.room.fits(self._cycles_after(load, first, look))

        return bisect.bisect_left(range(1, len(wanted)), True, key=is_too_many)

    def _cycles_after(self, load: Load, batches: Spans, look: Load | None) -> Cycles:
        """What the cycles would be, once `load` had handed out these batches."""
        removed = [*self._replaced_by(load, batches, look)]
        removed += [(look, look.charged)] if look else []
        return self._cycles_with([(load, batches)], removed)

    def _cycles_with(self, added: _Batches, removed: _Batches) -> Cycles:
        """What the cycles would be after these changes."""
        changed: dict[Account, NDArray[np.int64]] = {}
        for sign, batches in (1, added), (-1, removed):
            for load, positions in batches:
                counts = changed.get(load.account, load.account.counts)
                changed[load.account] = counts + sign * positions.by_turn(len(counts))
        cycles = self._cycles.copy()
        for account, counts in changed.items():
            cycles[account.payer] += int(counts.max() - account.counts.max())
        return +cycles

    def _charge(self, load: Load, positions: Spans) -> None:
        self._cycles = self._cycles_with([(load, positions)], [])
        load.account.counts += positions.by_turn(len(load.account.counts))
        load.charged, load.forgiven = load.charged | positions, load.forgiven - positions
        if load in self._looks and not load.forgiven:
            self._looks.remove(load)

    def _forgive(self, batches: _Batches) -> None:
        for load, positions in batches:
            self._cycles = self._cycles_with([], [(load, positions)])
            load.account.counts -= positions.by_turn(len(load.account.counts))
            load.charged, load.forgiven = load.charged - positions, load.forgiven | positions
            load.spare -= positions


def _account_for(run: Run, state: Progress, order: bytes | None) -> Account:
    """That of the run's other loads, if this one is known to have the same groups."""
    if state.terms.bands == 1:
        return run.loads[0].account if run.loads else Account.empty(state)
    if order is None:
        return Account.empty(state)
    if run.order is None:
        run.order = order, Account.empty(state)
    if not same_order(order, run.order[0]):
        raise RefusedError(
            f"{_NAME}: the rows are not those of this run's earlier load, in the same order. With "
            "bands each example must keep its place, or it takes part too often. Load the same "
            "data each time, and do not shuffle it: the batches are random already. Augment with "
            "batch.map(f), or in the loss."
        )
    return run.order[1]


def _spare_prefetched(run: Run, origin: Load, state: Progress) -> None:
    """A few batches beyond the state. No load gets more for free than it was seen to have used."""
    advance = state.position - origin.start
    allowed = min(_MOST_PREFETCHED, advance - len(origin.forgiven))
    ahead = origin.charged.since(origin.used_to).before(state.position + allowed)
    origin.spare |= ahead
    if origin not in run.with_spares:
        run.with_spares.append(origin)


def _refused_batches(run: Run, state: Progress, refused_position: int) -> _Batches:
    """Those that went into a refused state, the first time that it asks for a retry."""
    if (state.refusals, state.position) in run.retried:
        return []
    run.retried.add((state.refusals, state.position))
    first = max(refused_position, state.position)
    load = next((x for x in reversed(run.loads) if x.charged.since(first)), None)
    return [(load, load.charged.since(max(first, load.used_to)))] if load else []
