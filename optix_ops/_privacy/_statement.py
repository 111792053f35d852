"""The guarantee in words, with all that a reader needs to work epsilon out again."""

import math

from optix_ops._privacy._accounting import _epsilon as _accounting
from optix_ops._privacy._sampling import Sampler


def report(
    run: _accounting.Run,
    sampler: Sampler,
    rows_per_person: int | None,
    steps: int,
    clip_norm: float,
    spent: tuple[object, ...],
    has_given_key: bool,
) -> str:
    epsilon = _accounting.epsilon(run)
    epsilon = math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon
    unit, units = ("person", "people") if rows_per_person else ("example", "examples")
    is_banded = sampler.groups > 1
    sentences = [
        f"DP-SGD{', with banded correlated noise,' * is_banded} with epsilon = {epsilon:.3f} at "
        f"delta = {run.delta!r}.",
        f"The unit of privacy is one {unit}{', with all their rows' * bool(rows_per_person)}, "
        + ("zeroed out." if is_banded else "added or removed."),
        f"{steps} steps on {sampler.population} {units}, each a Poisson sample at rate "
        f"{sampler.rate:.6g} (expected size {sampler.batch_size}), truncated at random to at most "
        f"{sampler.max_batch_size}.",
    ]
    if is_banded:
        sentences.append(
            f"The noise has {sampler.groups} bands with coefficients of unit norm, and the steps "
            f"sample from {sampler.groups} fixed groups in turn. So the guarantee is that of "
            f"{run.steps} steps with independent noise on a group of {sampler.group_size}."
        )
    clipped = "Per-example gradients are"
    if rows_per_person:
        clipped = f"The mean gradient of at most {rows_per_person} of each person's rows is"
    sentences.append(
        f"{clipped} clipped to an L2 norm of {clip_norm:.6g}, and their sum gets Gaussian noise "
        f"with noise multiplier {run.step.noise_multiplier!r}."
    )
    if spent:
        sentences.append(f"Epsilon includes these earlier releases: {', '.join(map(repr, spent))}.")
    sentences += [
        "Accountant: privacy loss distributions (PLD), truncation included, by the method of "
        "dp-accounting's PLDAccountant.",
        "The guarantee covers the parameters of every step, and not the tuning of "
        "hyper-parameters.",
    ]
    if run.delta * sampler.population >= 1:
        sentences.append(f"This delta is too large to protect every {unit}.")
    if has_given_key:
        sentences.append("Whoever knows or guesses the key= of this run can remove its noise.")
    return " ".join(sentences)
