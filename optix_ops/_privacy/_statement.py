"""The guarantee in words, with all that a reader needs to work epsilon out again."""

import math

from optix_ops._privacy._accounting._events import flattened
from optix_ops._privacy._counting._tally import Count
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._settings import Settings


def report(settings: Settings, count: Count, state: Progress | None, clip_norm: float) -> str:
    epsilon = settings.epsilon(count.cycles)
    epsilon = math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon
    whole = ", with all their rows" if settings.rows_per_person else ""
    sentences = [
        f"DP-SGD with epsilon = {epsilon:.3f} at delta = {settings.delta!r}.",
        f"The unit of privacy is one {settings.unit}{whole}, zeroed out.",
        *_mechanism(settings, count, state, clip_norm),
        *_history(count, state),
    ]
    if settings.spent:
        events = ", ".join(map(repr, flattened(settings.spent)))
        sentences.append(f"Epsilon includes these earlier releases: {events}.")
    sentences += [
        "Accountant: privacy loss distributions (PLD), truncation included, by the method of "
        "dp-accounting's PLDAccountant.",
        "The guarantee covers the parameters of every step, and no tuning of hyper-parameters "
        "outside this plan.",
    ]
    if settings.delta * settings.scheme.population >= 1:
        sentences.append(f"This delta is too large to protect every {settings.unit}.")
    if state and state.test_key is not None:
        first = "Nothing is guaranteed: this run has a key=, which gives away all its noise."
        sentences = [first, "Without it, the following would hold.", *sentences]
    return " ".join(sentences)


def _mechanism(
    settings: Settings, count: Count, state: Progress | None, clip_norm: float
) -> list[str]:
    terms = state.terms if state else settings.terms
    units = "people" if settings.rows_per_person else "examples"
    clipped = "Per-example gradients are"
    if rows := settings.rows_per_person:
        clipped = f"The mean gradient of at most {rows} of each person's rows is"
    sentences = [
        settings.scheme_of(terms).describe(count.steps, count.cycles.total(), units),
        f"{clipped} clipped to an L2 norm of {clip_norm:.6g}, and their sum gets Gaussian noise "
        f"with noise multiplier {terms.noise_multiplier!r}.",
    ]
    return sentences + [
        f"In {cycles} of the steps that epsilon counts, the multiplier was "
        f"{other.noise_multiplier!r} and the limit on a batch {other.max_batch_size}."
        for other, cycles in count.cycles.items()
        if settings.releases({other: 1}) != settings.releases({terms: 1})
    ]


def _history(count: Count, state: Progress | None) -> list[str]:
    sentences = []
    if count.runs > 1:
        sentences.append(f"Those are the steps of {count.runs} runs together.")
    if state and state.steps != count.steps:
        sentences.append(f"This state has taken {state.steps} of them.")
    if count.free:
        sentences.append(
            f"{count.free} more batches were handed out for free, as looks, to a prefetcher or "
            "after a refusal, and are taken to be unused."
        )
    if count.unseen:
        sentences.append(
            "The run was resumed, so steps that an earlier process took beyond its checkpoint are "
            "not counted."
        )
    if state and state.lost_steps:
        sentences.append(
            f"It is shorter by {state.lost_steps} steps, since a cycle that was cut counts whole."
        )
    return sentences
