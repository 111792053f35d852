"""Checks the number of bands, or chooses it."""

import dataclasses
from collections.abc import Callable

from optix_ops._checks import check_integer
from optix_ops._privacy._accounting import _epsilon as _accounting
from optix_ops._privacy._sampling import Sampler
from optix_ops._privacy._schemes._strategy import best_strategy

# Each band holds a copy of the parameters, and gains less than the one before.
_MOST_AUTOMATIC = 16
# So many of the best by a rough calibration get an exact one.
_FINALISTS = 2


def choose(
    sampler: Sampler,
    bands: int | str,
    steps: int,
    epsilon: float | None,
    run_of: Callable[[Sampler], _accounting.Run],
) -> Sampler:
    """`sampler` with a group for each band. `run_of` gives the run that a sampler would make."""
    if not isinstance(bands, str):
        return _with_bands(sampler, bands)
    if bands != "auto":
        raise ValueError(f'PrivacyPlan: bands must be an integer or "auto", got {bands!r}.')
    if epsilon is None:
        raise ValueError(
            'PrivacyPlan: bands="auto" finds the best for an epsilon, and this plan has a '
            "noise_multiplier. Give a number, such as the first plan's bands."
        )
    return _with_best_bands(sampler, steps, epsilon, run_of)


def _with_bands(sampler: Sampler, bands: int) -> Sampler:
    check_integer("PrivacyPlan", "bands", bands, at_least=1)
    if bands > _most_bands(sampler):
        raise ValueError(
            f"PrivacyPlan: bands must be at most {_most_bands(sampler)}, got {bands}. Each band "
            f"has its own group of the {sampler.population}, which must hold a batch of "
            f"batch_size={sampler.batch_size}. Take fewer bands or smaller batches."
        )
    return dataclasses.replace(sampler, groups=int(bands))


def _with_best_bands(
    sampler: Sampler, steps: int, epsilon: float, run_of: Callable[[Sampler], _accounting.Run]
) -> Sampler:
    """The bands at which the sum of the noise has the least error, for this epsilon.

    More bands cancel more of the noise, but leave smaller groups to hide in, and so need more.
    """

    def error(calibrate: Callable[[_accounting.Run, float], float], bands: int) -> float:
        noise = calibrate(run_of(_with_bands(sampler, bands)), epsilon)
        return noise**2 * best_strategy(bands, steps).error

    choices = range(1, min(_MOST_AUTOMATIC, _most_bands(sampler), steps) + 1)
    finalists = sorted(choices, key=lambda b: error(_accounting.rough_noise, b))[:_FINALISTS]
    return _with_bands(sampler, min(finalists, key=lambda b: error(_accounting.calibrate, b)))


def _most_bands(sampler: Sampler) -> int:
    return sampler.population // sampler.batch_size
