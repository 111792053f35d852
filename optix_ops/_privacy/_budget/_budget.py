"""The public face of a ledger."""

import os
import pathlib
import secrets
from collections.abc import Callable

from optix_ops._checks import check_function, check_number
from optix_ops._privacy._accounting._events import Unit
from optix_ops._privacy._budget import _mean
from optix_ops._privacy._budget._ledger import Entry, Ledger
from optix_ops._privacy._budget._mean import NoisyMean
from optix_ops._privacy._budget._room import BudgetRoom
from optix_ops._privacy._budget._statement import Statement, statement_of
from optix_ops._privacy._counting._room import FixedRoom, Room
from optix_ops._privacy._loading._ids import Ids
from optix_ops._privacy._processes import by_the_first_process
from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._privacy._settings import Settings, check_delta
from optix_ops._trees import PyTree

# A mean with more has under 0.11 of noise, near the end of what the accountant takes.
_MOST_FOR_A_MEAN = 80


class Budget:
    """One epsilon for a whole study: all runs and means on one data set, for one unit of privacy.

    Give it to each `PrivacyPlan` as `budget=`. A run is charged whole before its first batch, and
    again for the steps that a resume, a rollback or a fork repeats. What would exceed the budget
    raises `RefusedError` before any data is read.

    Guarantees: the ledger never counts less than was released, whenever a process is killed.

    Args:
      epsilon: for all releases together.
      delta: the delta at which that holds.
      path: a file for the ledger, which any number of processes may share. It holds nothing of the
        data but its size. Without one, the ledger is in memory and cannot be pickled.

    Example:
      >>> import numpy as np, optix_ops as ox
      >>> budget = ox.Budget(epsilon=2.0, delta=1e-5)
      >>> ages = np.full(100_000, 40)
      >>> mean = budget.mean(lambda x: x.mean(), ages, bounds=(0, 100), epsilon=0.5, name="age")
      >>> round(mean.value), round(budget.epsilon_spent, 2)
      (40, 0.5)
    """

    def __init__(
        self, epsilon: float, delta: float, path: str | os.PathLike[str] | None = None
    ) -> None:
        check_number("Budget", "epsilon", epsilon, above=0)
        check_delta("Budget", delta)
        # Resolved, so that all names of the file share one lock, from any working directory.
        file = None if path is None else pathlib.Path(path).expanduser().resolve()
        self._ledger = Ledger(float(epsilon), float(delta), file)

    @property
    def epsilon(self) -> float:
        """The most that all releases together may spend."""
        return self._ledger.epsilon

    @property
    def delta(self) -> float:
        """The delta at which `epsilon` and `epsilon_spent` hold."""
        return self._ledger.delta

    @property
    def epsilon_spent(self) -> float:
        """What has been charged so far, by any process."""
        self._ledger.refresh()
        return self._ledger.spent()

    def __repr__(self) -> str:
        path = self._ledger.path and str(self._ledger.path)
        return f"Budget(epsilon={self.epsilon!r}, delta={self.delta!r}, path={path!r})"

    def mean(
        self,
        f: Callable[[PyTree], PyTree],
        data: PyTree,
        *,
        bounds: tuple[PyTree, PyTree],
        epsilon: float,
        people: Ids | None = None,
        name: str | None = None,
    ) -> NoisyMean:
        """The mean of `f` over the data, with Gaussian noise. Each call is charged, so keep it.

        Args:
          f: is called as a loss is, on batches of one example, and returns numbers: an array or a
            tree of them. d numbers have sqrt(d) times the noise of one.
          data: as for `PrivacyPlan.load`. It may be another part of the data set, such as its
            validation split. Its size is taken to be public.
          bounds: `(low, high)`, each a number or shaped as the result. Each example's numbers are
            clipped to them, and a NaN counts as the middle. They must not come from the data.
          epsilon: what this mean would spend by itself, at the budget's delta.
          people: an id for each row, in a budget for people. Each person then counts once, with
            the mean of their rows.
          name: what the statement calls it.
        """
        check_function(_mean.NAME, "f", f)
        check_number(_mean.NAME, "epsilon", epsilon, above=0, at_most=_MOST_FOR_A_MEAN)
        _check_name(_mean.NAME, name)
        unit: Unit = "example" if people is None else "person"
        step = _mean.step_for(float(epsilon), self.delta)
        entry = Entry(secrets.token_hex(16), "mean", name, 0, step, 1, 1, {})

        def check_room() -> None:
            self._ledger.refresh()
            self._ledger.check_same_data(_mean.NAME, unit, None)
            if not self._ledger.fits([entry]):
                raise RefusedError(
                    f"{_mean.NAME}: the Budget has spent {self._ledger.spent():.4g} of its epsilon "
                    f"of {self.epsilon!r}, and with this mean it would be "
                    f"{self._ledger.spent([entry]):.4g}. Ask for a smaller epsilon."
                )

        by_the_first_process(check_room, like=None)
        exact = _mean.exact_mean(f, data, bounds, people)

        def charge_and_release() -> NoisyMean:
            details = {"numbers": len(exact.x)}
            with self._ledger.writing():
                check_room()
                charged = entry._replace(population=exact.population, details=details)
                self._ledger.write(unit, [charged])
            return exact.noised(step.noise_multiplier)

        return by_the_first_process(charge_and_release, like=exact.blank())

    def statement(self) -> Statement:
        """What was released and what is promised, for whoever approves the release."""
        self._ledger.refresh()
        return statement_of(self._ledger)


def room_for(settings: Settings, clip_norm: float, budget: Budget | None, name: str | None) -> Room:
    """What limits the batches of a plan with these arguments."""
    _check_name("PrivacyPlan", name)
    if budget is None:
        return FixedRoom(settings.room)
    if not isinstance(budget, Budget):
        raise TypeError(f"PrivacyPlan: budget must be an optix_ops.Budget, got {budget!r}.")
    if settings.spent:
        raise ValueError(
            "PrivacyPlan: give budget= or spent=, and not both. A budget knows the releases that "
            "were charged to it, and its statement would leave out those of spent."
        )
    return BudgetRoom(budget._ledger, settings, clip_norm, name)


def _check_name(function: str, name: str | None) -> None:
    if not isinstance(name, str | None):
        raise TypeError(f"{function}: name must be a string, got {name!r}.")
