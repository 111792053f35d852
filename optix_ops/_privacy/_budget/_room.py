"""Charges the runs of one plan to a ledger.

A run's entry has two numbers of cycles. `charged` counts against the budget, and is the whole run
from its first batch on. `handed_out` is written ahead of the batches, a block at a time, so that
after a crash it is no less than what was used. For 100 steps, with a kill after step 41 and a
checkpoint from step 30:

                                  charged   handed_out
    the first batch                   100            2
    the kill                          100           42
    the resume, with 70 to do         112           44

Several processes may hand out batches of one run. Each remembers only its own part of `handed_out`,
its *grant*, and takes the rest as used.
"""

import collections
import hashlib
import math
import os

import jax

from optix_ops._privacy._accounting._losses import GaussianStep
from optix_ops._privacy._budget._ledger import Entry, Ledger
from optix_ops._privacy._counting._room import Cycles, Payer
from optix_ops._privacy._run._progress import Progress, RunKey
from optix_ops._privacy._settings import Settings

_NAME = "PrivacyPlan.load"
# A crash wastes at most a fiftieth of a run, and a run waits for the disk fifty times.
_BLOCKS = 50


class BudgetRoom:
    """Of several processes of one JAX job only the first writes, and the others take its word."""

    is_budget = True

    def __init__(
        self, ledger: Ledger, settings: Settings, clip_norm: float, name: str | None
    ) -> None:
        self._ledger, self._settings, self._clip_norm, self._name = (
            ledger,
            settings,
            clip_norm,
            name,
        )
        self._whole = settings.room // settings.runs
        self._blank: dict[RunKey, Entry] = {}
        self._granted, self._used = collections.Counter[RunKey](), collections.Counter[RunKey]()
        self._process = os.getpid()

    def __getstate__(self) -> dict[str, object]:
        # What is granted and not yet used stays with the original.
        return vars(self) | {"_granted": self._used.copy()}

    def meet(self, state: Progress) -> None:
        self._ledger.refresh()
        self._check_same_data()
        if state.run not in self._blank:
            self._blank[state.run] = self._blank_entry(state)

    def fits(self, wanted: Cycles) -> bool:
        return self._ledger.fits(self._changes(self._grants(wanted, wanted), wanted))

    def take(self, now: Cycles, wanted: Cycles) -> bool:
        return self._write(now, wanted, is_fact=False)

    def record(self, cycles: Cycles) -> None:
        self._write(cycles, cycles, is_fact=True)

    def counted_elsewhere(self, run: RunKey) -> int:
        return self._stored(run).handed_out - self._granted[run]

    def refusal(self, fitting: int, wanted: int) -> str:
        return (
            f"the Budget has room for {fitting} of these {wanted} steps. It has spent "
            f"{self._ledger.spent():.4g} of its epsilon of {self._ledger.epsilon!r}. A new run is "
            "charged whole, and a return to an earlier state for the steps that it takes again. "
            "Make a plan with a smaller epsilon, or go on from a later checkpoint. "
            "budget.statement() lists what was charged."
        )

    def _write(self, now: Cycles, wanted: Cycles, is_fact: bool) -> bool:
        """Makes the ledger cover `now` and pay for `wanted`. A fact needs no room."""
        if jax.process_index() != 0:
            return True
        if self._process != os.getpid():  # It was forked.
            self._granted, self._process = self._used.copy(), os.getpid()
        grants = self._grants(now, wanted, is_fact)
        if self._changes(grants, wanted, is_fact):  # Most batches lie within their block.
            with self._ledger.writing():
                self._check_same_data()
                changes = self._changes(grants, wanted, is_fact)
                if not is_fact and not self._ledger.fits(changes):
                    return False
                self._ledger.write(self._settings.unit, changes)
        self._granted = grants
        self._used = collections.Counter({run: now[Payer(run, False)] for run in grants})
        return True

    def _grants(
        self, now: Cycles, wanted: Cycles, is_fact: bool = False
    ) -> collections.Counter[RunKey]:
        grants, block = self._granted.copy(), math.ceil(self._whole / _BLOCKS)
        for run in self._blank:
            used, most = now[Payer(run, False)], wanted[Payer(run, False)]
            if used > grants[run]:
                grants[run] = min(used + block - 1, most)
            elif not most and not is_fact:  # All that it had was a look, which is now free.
                del grants[run]
        return grants

    def _changes(
        self, grants: collections.Counter[RunKey], wanted: Cycles, is_fact: bool = False
    ) -> list[Entry]:
        """The entries that differ from the ledger's."""
        changes = []
        for run in self._blank:
            stored, own = self._stored(run), wanted[Payer(run, False)]
            others = max(self.counted_elsewhere(run), wanted[Payer(run, True)])
            handed_out = others + grants[run]
            paid = stored.charged or (self._whole if own and not is_fact else 0)
            was_a_look = self._granted[run] and not handed_out and not own
            charged = 0 if was_a_look else max(paid, others + own, handed_out)
            if (charged, handed_out) != (stored.charged, stored.handed_out):
                changes.append(stored._replace(charged=charged, handed_out=handed_out))
        return changes

    def _stored(self, run: RunKey) -> Entry:
        blank = self._blank[run]
        return self._ledger.entries.get(blank.id, blank)

    def _check_same_data(self) -> None:
        self._ledger.check_same_data(_NAME, self._settings.unit, self._settings.scheme.population)

    def _blank_entry(self, state: Progress) -> Entry:
        settings, terms = self._settings, state.terms
        [(step, _)] = settings.releases({terms: 1})
        assert isinstance(step, GaussianStep)  # A ledger has a format for no other release.
        extras = settings.extras
        details = {
            "scheme": settings.scheme.name,
            "steps": settings.steps,
            "batch_size": terms.batch_size,
            "bands": terms.bands,
            "rows_per_person": settings.rows_per_person,
            "clip_norm": self._clip_norm,
            "clip_quantile": extras.quantile,
            "metrics": [metric.name for metric in extras.gauges.metrics],
            "has_test_key": state.test_key is not None,
        }
        words = [*state.run_id, *terms.words().tolist()]
        run_id = hashlib.sha256(repr(words).encode()).hexdigest()[:32]
        return Entry(run_id, "run", self._name, terms.population, step, 0, 0, details)
