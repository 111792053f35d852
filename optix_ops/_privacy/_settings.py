"""A plan's numbers: checked, calibrated, and in the forms that its parts need."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from optix_ops._checks import check_integer, check_number
from optix_ops._privacy import _bands
from optix_ops._privacy._accounting import _epsilon as _accounting
from optix_ops._privacy._accounting import _events
from optix_ops._privacy._run._state import Terms
from optix_ops._privacy._sampling import Sampler

if TYPE_CHECKING:
    from dp_accounting import DpEvent

_NAME = "PrivacyPlan"
# A state records its terms as floats, which hold whole numbers exactly up to here.
_LARGEST_POPULATION = 2**53
# The delta at which a state records the epsilon of `spent`. Any would do, but it must not change.
_RECORDED_DELTA = 1e-8


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """`untruncated` has no batch limit yet, and `earlier` holds the releases of `spent`."""

    untruncated: Sampler
    rows_per_person: int | None
    steps: int
    delta: float
    spent: "tuple[DpEvent, ...]"
    earlier: tuple[tuple[_events.Release, int], ...]
    noise_multiplier: float = 0.0

    @classmethod
    def parse(
        cls,
        sampler: Sampler,
        rows_per_person: int | None,
        epochs: float | None,
        steps: int | None,
        delta: float,
        spent: "Iterable[DpEvent] | DpEvent",
    ) -> "Settings":
        """All but the noise and the bands, which `with_noise` adds."""
        check_delta(_NAME, delta)
        _check_one_of(epochs=epochs, steps=steps)
        if epochs is not None:
            check_number(_NAME, "epochs", epochs, above=0)
            batches = float(epochs) * sampler.population / sampler.batch_size
            # Rounded first, so that 3.0000000000000004 batches are 3 steps.
            steps = max(1, math.ceil(round(batches, 9)))
        check_integer(_NAME, "steps", steps, at_least=1)
        assert steps is not None
        events = _events.parse_events(_NAME, spent)
        earlier = tuple(x for event in events for x in _events.releases_in(_NAME, event))
        rows = None if rows_per_person is None else int(rows_per_person)
        return cls(sampler, rows, int(steps), float(delta), events, earlier)

    def with_noise(
        self, epsilon: float | None, noise_multiplier: float | None, bands: int | Literal["auto"]
    ) -> "Settings":
        _check_one_of(epsilon=epsilon, noise_multiplier=noise_multiplier)
        if epsilon is not None:
            check_number(_NAME, "epsilon", epsilon, above=0)
            epsilon = float(epsilon)
        whole_run = functools.partial(self.run, steps=self.steps)
        sampler = _bands.choose(self.untruncated, bands, self.steps, epsilon, whole_run)
        if epsilon is not None:
            noise_multiplier = _accounting.calibrate(whole_run(sampler), epsilon)
        check_number(_NAME, "noise_multiplier", noise_multiplier, at_least=0)
        assert noise_multiplier is not None
        noise = float(noise_multiplier)
        return dataclasses.replace(self, untruncated=sampler, noise_multiplier=noise)

    def run(self, sampler: Sampler, steps: int) -> _accounting.Run:
        """What the accountant is told of so many steps."""
        exposure = sampler.exposure(self.noise_multiplier, steps)
        return _accounting.Run(*exposure, self.delta, self.earlier)

    @functools.cached_property
    def sampler(self) -> Sampler:
        """With the batch limit that this plan chooses."""
        limit = _accounting.batch_limit(self.run(self.untruncated, 0).step, self.delta)
        return dataclasses.replace(self.untruncated, max_batch_size=limit)

    def sampler_of(self, recorded: Terms | None) -> Sampler:
        """With the batch limit that a run has had, if it has recorded one."""
        if recorded is None:
            return self.sampler
        return dataclasses.replace(self.untruncated, max_batch_size=recorded.max_batch_size)

    @functools.cached_property
    def terms(self) -> Terms:
        before = dataclasses.replace(self.run(self.untruncated, 0), delta=_RECORDED_DELTA)
        assert self.sampler.max_batch_size is not None
        return Terms(
            self.sampler.population,
            self.sampler.batch_size,
            self.noise_multiplier,
            self.sampler.groups,
            self.rows_per_person or 0,
            self.sampler.max_batch_size,
            _accounting.epsilon(before),
        )


def parse_sizes(
    num_examples: int | None, num_people: int | None, rows_per_person: int | None, batch_size: int
) -> Sampler:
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
    return Sampler(int(population), int(batch_size))


def check_delta(function: str, delta: float) -> None:
    check_number(function, "delta", delta, at_least=_accounting.LEAST_DELTA, below=1)


def _check_one_of(**arguments: float | None) -> None:
    if sum(value is not None for value in arguments.values()) != 1:
        raise ValueError(
            f"{_NAME}: give exactly one of {' and '.join(arguments)}, got {arguments}."
        )
