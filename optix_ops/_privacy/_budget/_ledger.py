"""The releases that a budget has been charged for, and whether another one fits.

The records of its journal are of these kinds. Format 1 is the only one so far.

    budget    first and once: the format, epsilon, delta and the unit
    release   an `Entry`
    count     an entry's id, and its new `charged` and `handed_out`
"""

import collections
import contextlib
import datetime
import math
import pathlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from optix_ops._privacy._accounting import _epsilon
from optix_ops._privacy._accounting._epsilon import Releases
from optix_ops._privacy._accounting._events import Unit
from optix_ops._privacy._accounting._losses import GaussianStep
from optix_ops._privacy._budget._journal import FileJournal, Journal, MemoryJournal, Record
from optix_ops._privacy._counting._tally import LOCK

_FORMAT = 1
# The accountant takes up to a fifth of a second for each kind of sampled step.
_MOST_KINDS = 32
# To get there, noise multipliers are rounded down by at most one of these shares.
_ROUNDINGS = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1


class Entry(NamedTuple):
    """A run or a mean.

    Attributes:
      id: what tells it from the others.
      name: the user's, if any.
      population: the size of its data, in units.
      step: what one chance of being sampled exposes a unit to. A mean is one such step.
      charged: how many of those count.
      handed_out: how many of them may have been taken so far.
      details: what else the statement says of it.
      time: when it was first charged, in UTC.
    """

    id: str
    what: Literal["run", "mean"]
    name: str | None
    population: int
    step: GaussianStep
    charged: int
    handed_out: int
    details: Record
    time: str = ""


class Ledger:
    """`entries` and `unit` are as of the last `refresh`."""

    def __init__(self, epsilon: float, delta: float, path: pathlib.Path | None) -> None:
        self.epsilon, self.delta, self.path = epsilon, delta, path
        self.entries: dict[str, Entry] = {}
        self.unit: Unit | None = None
        self.torn_lines = 0
        self._journal: Journal = MemoryJournal() if path is None else FileJournal(path)
        self._mismatch = ""
        self.refresh()

    def __reduce__(self) -> tuple[type["Ledger"], tuple[float, float, pathlib.Path | None]]:
        if self.path is None:
            self._journal.__reduce__()
        return Ledger, (self.epsilon, self.delta, self.path)

    def refresh(self) -> None:
        with LOCK:
            for record in self._journal.read():
                self._apply(record)
        if self._mismatch:
            raise ValueError(f"Budget: the ledger {self.path} {self._mismatch}")

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """Inside it the ledger is up to date, and nobody else writes."""
        with LOCK, self._journal.writing():
            self.refresh()
            yield

    def write(self, unit: Unit, changed: Sequence[Entry]) -> None:
        """Puts these entries in, whether or not they fit. Call it inside `writing`."""
        records: list[Record] = []
        if self.unit is None:
            terms = {"format": _FORMAT, "epsilon": self.epsilon, "delta": self.delta, "unit": unit}
            records.append({"kind": "budget", **terms})
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        for entry in changed:
            if entry.id in self.entries:
                counts = {"charged": entry.charged, "handed_out": entry.handed_out}
                records.append({"kind": "count", "id": entry.id, **counts})
            else:
                fields = entry._asdict() | {"step": entry.step._asdict(), "time": now}
                records.append({"kind": "release", **fields})
        self._journal.append(records)
        self.refresh()

    def check_same_data(self, function: str, unit: Unit, population: int | None) -> None:
        """Raises unless the ledger is for this unit, and its runs for data of this size."""
        if self.unit not in (None, unit):
            raise ValueError(
                f"{function}: the budget protects one {self.unit}, and this release one {unit}. An "
                "epsilon for one unit says nothing of the other. Make all releases for people, or "
                "all for examples."
            )
        sizes = {entry.population for entry in self.entries.values() if entry.what == "run"}
        if population is not None and sizes - {population}:
            raise ValueError(
                f"{function}: the budget's runs were on data of the size {sizes.pop()}, and this "
                f"plan is for {population}. A budget is for one data set: use the same data, or "
                "another budget for other data."
            )

    def releases(self, changed: Iterable[Entry] = ()) -> Releases:
        """All that is charged, with these entries in place of the stored ones."""
        entries = self.entries | {entry.id: entry for entry in changed}
        counts = collections.Counter[GaussianStep]()
        for entry in entries.values():
            counts[entry.step] += entry.charged
        return tuple(sorted(_in_few_kinds(+counts).items(), key=repr))

    def spent(self, changed: Iterable[Entry] = ()) -> float:
        return _epsilon.epsilon(self.releases(changed), self.delta)

    def fits(self, changed: Sequence[Entry]) -> bool:
        charged = {x.id: self.entries[x.id].charged for x in changed if x.id in self.entries}
        costs_more = any(entry.charged > charged.get(entry.id, 0) for entry in changed)
        return not costs_more or self.spent(changed) <= self.epsilon

    def _apply(self, record: Record) -> None:
        match record.pop("kind"):
            case "budget" if record["format"] != _FORMAT:
                self._mismatch = f"has format {record['format']}. Upgrade optix_ops."
            case _ if self._mismatch:
                pass
            case "budget":
                self.unit = record["unit"]
                if (record["epsilon"], record["delta"]) != (self.epsilon, self.delta):
                    self._mismatch = (
                        f"is for epsilon={record['epsilon']!r} and delta={record['delta']!r}, got "
                        f"{self.epsilon!r} and {self.delta!r}. A budget is promised once. Open it "
                        "with those numbers."
                    )
            case "release":
                record["step"] = GaussianStep(**record["step"])
                self.entries[record["id"]] = Entry(**record)
            case "count":
                self.entries[record["id"]] = self.entries[record["id"]]._replace(**record)
            case "torn":
                self.torn_lines += 1


def _in_few_kinds(counts: Mapping[GaussianStep, int]) -> Mapping[GaussianStep, int]:
    """Steps that cost no less than these, and that the accountant adds up quickly.

    Steps on all the data are exactly one such step, whose precisions 1 / noise^2 add. If the others
    are of very many kinds, those that differ only a little in their noise count as having less.
    """
    sampled = {step: n for step, n in counts.items() if step.rate < 1}
    whole = {step: n for step, n in counts.items() if step.rate == 1}
    if len(whole) > 1 and all(step.noise_multiplier for step in whole):
        precision = math.fsum(n / step.noise_multiplier**2 for step, n in whole.items())
        whole = {GaussianStep(precision**-0.5): 1}
    few: Mapping[GaussianStep, int] = sampled
    for rounding in _ROUNDINGS:
        if len(few) > _MOST_KINDS:
            few = _with_noise_rounded_down(sampled, 1 + rounding)
    return {**few, **whole}


def _with_noise_rounded_down(
    counts: Mapping[GaussianStep, int], factor: float
) -> Mapping[GaussianStep, int]:
    rounded = collections.Counter[GaussianStep]()
    for step, count in counts.items():
        noise = step.noise_multiplier
        lower = noise and min(factor ** math.floor(math.log(noise, factor)), noise)
        rounded[step._replace(noise_multiplier=lower)] += count
    return rounded
