"""The guarantee in words, with all that a reader needs to work epsilon out again."""

import math

from optix_ops._privacy._accounting._events import flattened
from optix_ops._privacy._counting._tally import Count
from optix_ops._privacy._run._metrics import Extras
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._settings import Settings


def report(
    settings: Settings, count: Count, state: Progress | None, clip_norm: float, has_ledger: bool
) -> str:
    epsilon = settings.epsilon(count.cycles)
    epsilon = math.ceil(epsilon * 1000) / 1000 if math.isfinite(epsilon) else epsilon
    whole = ", with all their rows" if settings.rows_per_person else ""
    sentences = [
        f"DP-SGD with epsilon = {epsilon:.3f} at delta = {settings.delta!r}.",
        f"The unit of privacy is one {settings.unit}{whole}, zeroed out.",
        *_mechanism(settings, count, state, clip_norm),
        *_extras(settings.extras),
        *_history(count, state, has_ledger),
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
    at_first = " at first" if settings.extras.quantile else ""
    sentences = [
        settings.scheme_of(terms).describe(count.steps, count.cycles.total(), units),
        f"{clipped} clipped to an L2 norm of {clip_norm:.6g}{at_first}, and their sum gets "
        f"Gaussian noise with noise multiplier {terms.noise_multiplier!r}.",
    ]
    return sentences + [
        f"In {cycles} of the steps that epsilon counts, the multiplier was "
        f"{other.noise_multiplier!r} and the limit on a batch {other.max_batch_size}."
        for other, cycles in count.cycles.items()
        if settings.releases({other: 1}) != settings.releases({terms: 1})
    ]


def _extras(extras: Extras) -> list[str]:
    numbers = [f"the metric {x.name!r} in [{x.low:g}, {x.high:g}]" for x in extras.gauges.metrics]
    if extras.quantile:
        numbers.append(f"a count by which the bound follows the {extras.quantile:g} quantile")
    sentence = f"A share of {extras.share:g} of each step's release is {', and '.join(numbers)}."
    return [sentence] if numbers else []


def _history(count: Count, state: Progress | None, has_ledger: bool) -> list[str]:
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
    if count.by_ledger or (count.unseen and has_ledger):
        sentences.append(
            f"The run was resumed. Epsilon also counts {count.by_ledger} steps that other "
            "processes may have taken beyond its checkpoints, by the budget's ledger."
        )
    elif count.unseen:
        sentences.append(
            "The run was resumed, so steps that an earlier process took beyond its checkpoint are "
            "not counted."
        )
    if state and state.lost_steps:
        sentences.append(
            f"It is shorter by {state.lost_steps} steps, since a cycle that was cut counts whole, "
            "and steps that are taken again count twice."
        )
    return sentences
