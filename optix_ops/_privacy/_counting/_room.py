"""What limits the batches of a plan: its own `runs` and `steps`, or a `Budget`."""

import collections
import dataclasses
from typing import NamedTuple, Protocol

from optix_ops._privacy._run._progress import Progress, RunKey


class Payer(NamedTuple):
    """A run's batches that this plan handed out, or its steps that were taken elsewhere."""

    run: RunKey
    is_elsewhere: bool


# How many chances each payer has given an example at most.
Cycles = collections.Counter[Payer]


class Room(Protocol):
    """`wanted` are all cycles of a plan, if the loader at hand were used to its end."""

    @property
    def is_budget(self) -> bool:
        """Whether a run may cost more than its length, for steps that it takes again."""

    def meet(self, state: Progress) -> None:
        """Is told of a state before its run asks for room."""

    def fits(self, wanted: Cycles) -> bool:
        """Whether there is room, as far as is known."""

    def take(self, now: Cycles, wanted: Cycles) -> bool:
        """Counts the cycles up to `now` for good, if there is room for those `wanted`."""

    def record(self, cycles: Cycles) -> None:
        """Counts cycles that have been used, whether or not there is room."""

    def counted_elsewhere(self, run: RunKey) -> int:
        """The cycles of a run that others have handed out, as far as a ledger knows."""

    def refusal(self, fitting: int, wanted: int) -> str:
        """Why a loader of `wanted` batches is refused, of which the first `fitting` would fit."""


@dataclasses.dataclass(frozen=True)
class FixedRoom:
    """So many cycles. The tally's own count is all that there is to keep."""

    cycles: int
    is_budget = False

    def meet(self, state: Progress) -> None:
        pass

    def fits(self, wanted: Cycles) -> bool:
        return wanted.total() <= self.cycles

    def take(self, now: Cycles, wanted: Cycles) -> bool:
        return self.fits(wanted)

    def record(self, cycles: Cycles) -> None:
        pass

    def counted_elsewhere(self, run: RunKey) -> int:
        return 0

    def refusal(self, fitting: int, wanted: int) -> str:
        return (
            f"the plan has room for {fitting} more steps, and this loader has {wanted}. Each batch "
            "that is handed out counts, so a new init or a return to an earlier state spends its "
            "steps again. To train one model, call init once and load with the latest state. To "
            "train several, or to fork one, make the plan with runs= or with a Budget. To use what "
            f"is left, take plan.load(...)[:n] with n={fitting}."
        )
