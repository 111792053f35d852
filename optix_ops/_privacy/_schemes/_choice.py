"""Chooses the scheme for a plan's arguments."""

from collections.abc import Callable

from optix_ops._checks import check_flag, check_integer
from optix_ops._privacy._accounting import _calibration
from optix_ops._privacy._accounting._calibration import Goal
from optix_ops._privacy._schemes._banded import Banded
from optix_ops._privacy._schemes._poisson import Poisson
from optix_ops._privacy._schemes._redrawn import Redrawn
from optix_ops._privacy._schemes._scheme import Scheme

# Each band holds a copy of the parameters, and gains less than the one before.
_AUTOMATIC = range(1, 17)
# Without stored noise bands are free. The error changes slowly with them, so steps of a third do.
_AUTOMATIC_WITHOUT_MEMORY = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128
# The search for the coefficients takes seconds from here on, and grows with the square.
_MOST_BANDS = 1024
# So many of the best by a rough calibration get an exact one.
_FINALISTS = 2


def choose(
    population: int,
    batch_size: int,
    bands: int | str,
    store_noise: bool,
    steps: int,
    goal_for: Callable[[Scheme], Goal] | None,
) -> Scheme:
    """`goal_for` says what a scheme would have to meet, if the plan has an epsilon."""
    check_flag("PrivacyPlan", "store_noise", store_noise)
    kind = Banded if store_noise else Redrawn
    if not isinstance(bands, str):
        return _with_bands(kind, population, batch_size, bands)
    if bands != "auto":
        raise ValueError(f'PrivacyPlan: bands must be an integer or "auto", got {bands!r}.')
    if goal_for is None:
        raise ValueError(
            'PrivacyPlan: bands="auto" finds the best for an epsilon, and this plan has a '
            "noise_multiplier. Give a number, such as the first plan's bands."
        )
    most = min(population // batch_size, steps)
    counts = {min(x, most) for x in (_AUTOMATIC if store_noise else _AUTOMATIC_WITHOUT_MEMORY)}
    choices = [_with_bands(kind, population, batch_size, bands) for bands in sorted(counts)]
    return _with_least_error(choices, steps, goal_for)


def _with_bands(kind: type[Banded], population: int, batch_size: int, bands: int) -> Scheme:
    check_integer("PrivacyPlan", "bands", bands, at_least=1)
    if bands > population // batch_size:
        raise ValueError(
            f"PrivacyPlan: bands must be at most {population // batch_size}, got {bands}. Each "
            f"band has its own group of the {population}, which must hold a batch of "
            f"batch_size={batch_size}. Take fewer bands or smaller batches."
        )
    if bands > _MOST_BANDS:
        raise ValueError(
            f"PrivacyPlan: bands must be at most {_MOST_BANDS}, got {bands}. Their coefficients "
            'would take minutes to find. Take fewer, or bands="auto".'
        )
    return (Poisson if bands == 1 else kind)(population, batch_size, cycle=int(bands))


def _with_least_error(
    choices: list[Scheme], steps: int, goal_for: Callable[[Scheme], Goal]
) -> Scheme:
    """The scheme whose sum of the noise has the least error, at the noise that its goal needs.

    More bands cancel more of the noise, but leave smaller groups to hide in, and so need more.
    """

    def error(calibrate: Callable[[Goal], float], scheme: Scheme) -> float:
        return calibrate(goal_for(scheme)) ** 2 * scheme.error(steps)

    finalists = sorted(choices, key=lambda x: error(_calibration.rough_noise, x))[:_FINALISTS]
    return min(finalists, key=lambda x: error(_calibration.calibrate, x))
