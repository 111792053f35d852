"""A plan's numbers: checked, calibrated, and in the forms that its parts need."""

import dataclasses
import functools
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Literal

from optix_ops._checks import check_integer, check_number
from optix_ops._privacy._accounting import _epsilon, _events
from optix_ops._privacy._accounting._calibration import Goal, calibrate
from optix_ops._privacy._accounting._epsilon import Releases
from optix_ops._privacy._random._normal import largest_radius
from optix_ops._privacy._run._metrics import Extras
from optix_ops._privacy._run._state import Terms
from optix_ops._privacy._schemes import _choice
from optix_ops._privacy._schemes._scheme import Scheme

if TYPE_CHECKING:
    from dp_accounting import DpEvent

_NAME = "PrivacyPlan"
# A state records its terms as floats, which hold whole numbers exactly up to here.
_LARGEST_POPULATION = 2**53
# Each row of a batch has about 100 bytes of the loader's own, so this many take 10 GB.
_MOST_ROWS = 10**8
# The delta at which a state records the epsilon of `spent`. Any would do, but it must not change.
_RECORDED_DELTA = 1e-8


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """A plan's arguments, resolved.

    Attributes:
      scheme: it has no limit on a batch yet. `terms` adds that, when it is first needed.
      earlier: the releases of `spent`.
      extras: its metrics, and its adaptive bound.
      target: the epsilon that was asked for, or `None` if the noise was.
    """

    scheme: Scheme
    rows_per_person: int | None
    steps: int
    runs: int
    delta: float
    spent: "tuple[DpEvent, ...]"
    earlier: Releases
    extras: Extras
    target: float | None
    noise_multiplier: float

    @property
    def unit(self) -> _events.Unit:
        return _unit(self.rows_per_person)

    @property
    def room(self) -> int:
        """How many cycles all runs may take together."""
        return _room(self.scheme, self.steps, self.runs)

    @functools.cached_property
    def terms(self) -> Terms:
        """Those of a run that this plan starts."""
        scheme = self.scheme.limited(self.noise_multiplier, self.delta)
        assert scheme.max_batch_size is not None
        return Terms(
            population=scheme.population,
            batch_size=scheme.batch_size,
            bands=scheme.cycle,
            rows_per_person=self.rows_per_person or 0,
            scheme=zlib.crc32(scheme.name.encode()),
            noise_multiplier=self.noise_multiplier,
            max_batch_size=scheme.max_batch_size,
            earlier_epsilon=_epsilon.epsilon(self.earlier, _RECORDED_DELTA, refine=False),
        )

    def scheme_of(self, terms: Terms) -> Scheme:
        """With the limit on a batch that a run has recorded."""
        return dataclasses.replace(self.scheme, max_batch_size=terms.max_batch_size)

    def releases(self, cycles: Mapping[Terms, int]) -> Releases:
        """Those of so many cycles, in runs with those terms."""
        return tuple((self.scheme_of(x).release(x.noise_multiplier), n) for x, n in cycles.items())

    def epsilon(self, cycles: Mapping[Terms, int], delta: float | None = None) -> float:
        """For `spent` and those cycles."""
        return _epsilon.epsilon(self.earlier + self.releases(cycles), delta or self.delta)

    def can_adopt(self, recorded: Terms) -> bool:
        """Whether a run may keep a noise that this plan would not have chosen.

        Another release may calibrate the same budget a little differently. The optimizer is
        compiled for the tail that this plan's noise needs, so the run's must need the same.
        """
        return (
            self.target is not None
            and largest_radius(recorded.noise_multiplier) <= largest_radius(self.noise_multiplier)
            and self.epsilon({recorded: self.room}) <= self.target
        )


def parse_settings(
    *,
    num_examples: int | None,
    num_people: int | None,
    rows_per_person: int | None,
    batch_size: int,
    epochs: float | None,
    steps: int | None,
    runs: int,
    delta: float,
    epsilon: float | None,
    noise_multiplier: float | None,
    bands: int | Literal["auto"],
    store_noise: bool,
    spent: "Iterable[DpEvent] | DpEvent",
    extras: Extras,
) -> Settings:
    population = _parse_population(num_examples, num_people, rows_per_person, batch_size)
    batch_size, rows = int(batch_size), None if rows_per_person is None else int(rows_per_person)
    check_delta(_NAME, delta)
    length = _parse_length(epochs, steps, population / batch_size)
    check_integer(_NAME, "runs", runs, at_least=1)
    events = _events.parse_events(_NAME, spent)
    earlier = _events.releases_in(_NAME, events, _unit(rows))

    _check_one_of(epsilon=epsilon, noise_multiplier=noise_multiplier)
    if epsilon is not None:
        check_number(_NAME, "epsilon", epsilon, above=0)
        epsilon = float(epsilon)

    def goal_for(scheme: Scheme) -> Goal:
        assert epsilon is not None
        return Goal(scheme, _room(scheme, length, int(runs)), earlier, epsilon, float(delta))

    goal = goal_for if epsilon else None
    scheme = _choice.choose(population, batch_size, bands, store_noise, length, goal)
    noise = calibrate(goal_for(scheme)) if noise_multiplier is None else noise_multiplier
    check_number(_NAME, "noise_multiplier", noise, at_least=0)
    return Settings(
        scheme,
        rows,
        length,
        int(runs),
        float(delta),
        events,
        earlier,
        extras,
        epsilon,
        float(noise),
    )


def check_delta(function: str, delta: float) -> None:
    check_number(function, "delta", delta, at_least=_epsilon.LEAST_DELTA, below=1)


def _unit(rows_per_person: int | None) -> _events.Unit:
    return "person" if rows_per_person else "example"


def _room(scheme: Scheme, steps: int, runs: int) -> int:
    return runs * -(-steps // scheme.cycle)


def _parse_population(
    num_examples: int | None, num_people: int | None, rows_per_person: int | None, batch_size: int
) -> int:
    _check_one_of(num_examples=num_examples, num_people=num_people)
    name, population = "num_examples", num_examples
    if num_people is not None:
        name, population = "num_people", num_people
        check_integer(_NAME, "rows_per_person", rows_per_person, at_least=1)
    elif rows_per_person is not None:
        raise ValueError(f"{_NAME}: rows_per_person goes with num_people, not with num_examples.")
    check_integer(_NAME, name, population, at_least=1)
    check_number(_NAME, name, population, at_most=_LARGEST_POPULATION)
    check_integer(_NAME, "batch_size", batch_size, at_least=1)
    assert population is not None
    if batch_size > population:
        raise ValueError(
            f"{_NAME}: batch_size must be at most {name}={population}, got {batch_size}."
        )
    if (rows := int(batch_size) * int(rows_per_person or 1)) > _MOST_ROWS:
        subject = "batch_size * rows_per_person" if rows_per_person else "batch_size"
        raise ValueError(
            f"{_NAME}: {subject} must be at most {_MOST_ROWS:,}, got {rows:,}. A batch is held in "
            "memory. Take smaller batches, and more steps."
        )
    return int(population)


def _parse_length(epochs: float | None, steps: int | None, steps_per_epoch: float) -> int:
    _check_one_of(epochs=epochs, steps=steps)
    if epochs is not None:
        check_number(_NAME, "epochs", epochs, above=0)
        # Rounded first, so that 3.0000000000000004 batches are 3 steps.
        steps = max(1, math.ceil(round(float(epochs) * steps_per_epoch, 9)))
    check_integer(_NAME, "steps", steps, at_least=1)
    assert steps is not None
    return int(steps)


def _check_one_of(**arguments: float | None) -> None:
    if sum(value is not None for value in arguments.values()) != 1:
        raise ValueError(
            f"{_NAME}: give exactly one of {' and '.join(arguments)}, got {arguments}."
        )
