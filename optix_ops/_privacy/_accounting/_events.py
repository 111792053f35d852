"""Translates between dp-accounting's events and the releases that the accountant adds up.

dp-accounting takes seconds to import, so only a plan that is given or asked for an event does.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from optix_ops._checks import check_integer, check_number
from optix_ops._privacy._accounting._losses import Directions, GaussianStep, Losses

if TYPE_CHECKING:
    from dp_accounting import DpEvent

# dp-accounting leaves out 1e-15 at each composition, so its delta stops falling at about this.
_LEAST_FOREIGN_DELTA = 2e-14


@dataclasses.dataclass(frozen=True, eq=False)
class ForeignRelease:
    """An event that is no Gaussian step, such as a Laplace count. dp-accounting evaluates it."""

    event: "DpEvent"

    def losses(self, grid: float) -> Directions:
        from dp_accounting.pld import PLDAccountant

        accountant = PLDAccountant(value_discretization_interval=grid).compose(self.event)
        certain = accountant.get_delta(math.inf)  # The chance of an infinite loss.
        highest = accountant.get_epsilon(certain + _LEAST_FOREIGN_DELTA)
        last = math.ceil(highest / grid) + 1
        # Its delta is the worse of the two directions', so these losses stand for both.
        deltas = accountant.get_delta(np.arange(-last, last + 1) * grid)
        losses = Losses.from_deltas(grid, -last, np.clip(deltas, 0, 1))
        return Directions(losses, losses)


Release = GaussianStep | ForeignRelease


def parse_events(function: str, spent: object) -> tuple["DpEvent", ...]:
    """`spent`, which is one event or several, as a tuple."""
    events = tuple(spent) if isinstance(spent, Iterable) else (spent,)
    if not events:
        return ()
    import dp_accounting

    for event in events:
        if not isinstance(event, dp_accounting.DpEvent):
            raise TypeError(
                f"{function}: spent must hold dp-accounting events, such as plan.dp_event(state) "
                f"or dp_accounting.GaussianDpEvent(noise_multiplier), got {spent!r}."
            )
        if not dp_accounting.pld.PLDAccountant().supports(event):
            raise ValueError(
                f"{function}: spent holds {event!r}, which dp-accounting's PLDAccountant cannot "
                "account for when one example is added or removed. Describe that release with "
                "Gaussian or Laplace events, Poisson-sampled or not."
            )
    return events


def releases_in(function: str, event: "DpEvent", count: int = 1) -> Iterator[tuple[Release, int]]:
    """Each release of `count` such events, with how often it is made."""
    import dp_accounting as dp

    match event:
        case dp.NoOpDpEvent():
            return
        case dp.ComposedDpEvent(events=parts):
            for part in parts:
                yield from releases_in(function, part, count)
            return
        case dp.SelfComposedDpEvent(event=part, count=times):
            check_integer(function, "a count in spent", times, at_least=0)
            yield from releases_in(function, part, count * times)
            return
        case dp.NonPrivateDpEvent() | dp.LaplaceDpEvent(noise_multiplier=0):
            step = GaussianStep(0.0)
        case dp.GaussianDpEvent(noise_multiplier=noise):
            step = GaussianStep(noise)
        case dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise_multiplier=noise)):
            step = GaussianStep(noise, rate)
        case dp.TruncatedSubsampledGaussianDpEvent(size, rate, limit, noise):
            step = GaussianStep(noise, rate if size and limit else 0.0, size, limit)
        case _:
            if count:
                yield ForeignRelease(dp.SelfComposedDpEvent(event, count)), 1
            return
    check_number(function, "a noise multiplier in spent", step.noise_multiplier, at_least=0)
    check_number(function, "a sampling probability in spent", step.rate, at_least=0, at_most=1)
    if count and step.rate:
        yield GaussianStep(float(step.noise_multiplier), float(step.rate), *step[2:]), count


def event_of(step: GaussianStep, count: int, earlier: tuple["DpEvent", ...]) -> "DpEvent":
    """`count` such steps, after the `earlier` events."""
    import dp_accounting as dp

    noise, rate, population, limit = step
    event: DpEvent = dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise))
    if limit is not None and limit < population:
        event = dp.TruncatedSubsampledGaussianDpEvent(population, rate, limit, noise)
    # PLDAccountant refuses a count of 0.
    run = dp.SelfComposedDpEvent(event, count) if count else dp.NoOpDpEvent()
    return dp.ComposedDpEvent([*earlier, run]) if earlier else run
