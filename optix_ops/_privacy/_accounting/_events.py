"""Translates between dp-accounting's events and the releases that the accountant adds up.

dp-accounting takes seconds to import, so only a plan that is given or asked for an event does.
"""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from optix_ops._checks import check_integer, check_number
from optix_ops._privacy._accounting._epsilon import Releases, merged
from optix_ops._privacy._accounting._losses import Directions, GaussianStep, Losses, Release

if TYPE_CHECKING:
    from dp_accounting import DpEvent

# What is protected.
Unit = Literal["example", "person"]

# dp-accounting leaves out 1e-15 at each composition, so its delta stops falling at about this.
_LEAST_FOREIGN_DELTA = 2e-14


@dataclasses.dataclass(frozen=True, eq=False)
class ForeignRelease:
    """An event that is no Gaussian step, such as a Laplace count. dp-accounting evaluates it."""

    foreign: "DpEvent"

    def event(self) -> "DpEvent":
        return self.foreign

    def losses(self, grid: float) -> Directions:
        from dp_accounting.pld import PLDAccountant

        accountant = PLDAccountant(value_discretization_interval=grid).compose(self.foreign)
        certain = accountant.get_delta(math.inf)  # The chance of an infinite loss.
        highest = accountant.get_epsilon(certain + _LEAST_FOREIGN_DELTA)
        last = math.ceil(highest / grid) + 1
        # Its delta is the worse of the two directions', so these losses stand for both.
        deltas = accountant.get_delta(np.arange(-last, last + 1) * grid)
        losses = Losses.from_deltas(grid, -last, np.clip(deltas, 0, 1))
        return Directions(losses, losses)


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
    return events


def flattened(events: Sequence["DpEvent"]) -> list["DpEvent"]:
    """The same events, with the parts of each composition in its place, to any depth."""
    if not events:
        return []
    import dp_accounting as dp

    flat, waiting = [], list(reversed(events))
    while waiting:
        if isinstance(event := waiting.pop(), dp.ComposedDpEvent):
            waiting += reversed(event.events)
        else:
            flat.append(event)
    return flat


def releases_in(function: str, events: Sequence["DpEvent"], unit: Unit) -> Releases:
    """Each release of the events, with how often it is made, as it bears on one `unit`."""
    return tuple(x for event in flattened(events) for x in _releases(function, event, 1, unit))


def _releases(
    function: str, event: "DpEvent", count: int, unit: Unit
) -> Iterator[tuple[Release, int]]:
    """Each release of `count` such events. One that does not know its unit is of the given one."""
    import dp_accounting as dp

    from optix_ops._privacy._accounting._units import StepsOnExamples, StepsOnPeople

    match event:
        case StepsOnExamples() if unit == "person":
            raise ValueError(
                f"{function}: spent holds a run that protected single examples, but here the unit "
                "is a person, who may have had any number of rows in that run. Its epsilon says "
                "nothing of a person. Make both plans with num_people, or both with num_examples."
            )
        case StepsOnPeople(event=part, count=times) if unit == "example":
            # Zeroing one row out does not zero out what its person adds. It changes that.
            for release, n in _releases(function, part, count * times, unit):
                if not isinstance(release, GaussianStep):
                    raise ValueError(
                        f"{function}: spent holds {event!r}, which protected people. Only for "
                        "Gaussian steps is it known what that means for one of their rows. Make "
                        "both plans with num_people."
                    )
                yield release._replace(replaces=True), n
            return
        case dp.NoOpDpEvent():
            return
        case dp.ComposedDpEvent():
            for part in flattened([event]):
                yield from _releases(function, part, count, unit)
            return
        case dp.SelfComposedDpEvent(event=part, count=times):
            check_integer(function, "a count in spent", times, at_least=0)
            yield from _releases(function, part, count * times, unit)
            return
        case dp.NonPrivateDpEvent() | dp.LaplaceDpEvent(noise_multiplier=0):
            step = GaussianStep(0.0)
        case dp.GaussianDpEvent(noise_multiplier=noise):
            step = GaussianStep(noise)
        case dp.PoissonSampledDpEvent(rate, dp.GaussianDpEvent(noise_multiplier=noise)):
            step = GaussianStep(noise, rate)
        case dp.TruncatedSubsampledGaussianDpEvent(size, rate, limit, noise):
            step = GaussianStep(noise, rate if size and limit else 0.0, size, limit)
        case _ if not dp.pld.PLDAccountant().supports(event):
            raise ValueError(
                f"{function}: spent holds {event!r}, which dp-accounting's PLDAccountant cannot "
                "account for. Describe that release with Gaussian or Laplace events, "
                "Poisson-sampled or not."
            )
        case _:
            if count:
                yield ForeignRelease(dp.SelfComposedDpEvent(event, count)), 1
            return
    check_number(function, "a noise multiplier in spent", step.noise_multiplier, at_least=0)
    check_number(function, "a sampling probability in spent", step.rate, at_least=0, at_most=1)
    if count and step.rate:
        yield GaussianStep(float(step.noise_multiplier), float(step.rate), *step[2:]), count


def event_of(earlier: Sequence["DpEvent"], releases: Releases, unit: Unit) -> "DpEvent":
    """One event for the `earlier` ones and for a plan's own releases, which know their unit."""
    import dp_accounting as dp

    from optix_ops._privacy._accounting._units import StepsOnExamples, StepsOnPeople

    kind = StepsOnPeople if unit == "person" else StepsOnExamples
    own = [kind(release.event(), count) for release, count in merged(releases)]
    events = flattened([*earlier, *own]) or [dp.NoOpDpEvent()]
    return events[0] if len(events) == 1 else dp.ComposedDpEvent(events)
