"""What a budget has released and what it promises, for a reviewer."""

import copy
import dataclasses
import math
import re

import numpy as np

from optix_ops._privacy._accounting import _epsilon
from optix_ops._privacy._budget._journal import Record
from optix_ops._privacy._budget._ledger import Entry, Ledger

_FALSE_POSITIVE_RATES = 0.001, 0.01, 0.1
_UNITS = {"example": "one example", "person": "one person, with all their rows", None: "none yet"}
_ADJACENCY = "Zero-out: in one of two data sets of the same size, one unit adds nothing to any sum."
_ACCOUNTANT = (
    "Privacy loss distributions (PLD), rounded pessimistically and with truncation included, by "
    "the method of dp-accounting's PLDAccountant."
)
_NOT_COVERED = (
    "Any use of the data outside this budget, such as a statistic, a vocabulary or a score that "
    "was computed without noise, or anything that optix_ops.reveal gave.",
    "The sizes of the data, which are taken to be public.",
    "Settings that were chosen after seeing earlier results. Each release is counted at the noise "
    "that it had, but the theory of loss distributions takes all of those to be fixed in advance.",
    "A few batches that were handed out and are taken to be unused: looks, what a prefetcher "
    "dropped, and those of refused steps. Nor a batch that was kept, and used twice on one state.",
    "Attacks on timings or on the low bits of floating-point numbers, and whoever can run code on "
    "the data or replace the ledger.",
)
_TEST_KEY = "Nothing is guaranteed: a run had a key= for tests, which gives away all its noise."

# All that Markdown, its tables or its automatic links could take for more than text. An underscore
# inside a word is text already.
_MARKUP = re.compile(r"[\\`*\[\]|~$#@!]|(?<![^\W_])_|_(?![^\W_])|:(?=[/\w])|(?<=www)\.", re.I)
_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})


@dataclasses.dataclass(frozen=True, repr=False)
class Statement:
    """What `Budget.statement` gives. `str()` of it is Markdown."""

    _content: Record

    def to_dict(self) -> Record:
        """The same in JSON's types. An epsilon that has no bound is `None`."""
        return copy.deepcopy(self._content)

    def __str__(self) -> str:
        return _markdown(self._content)

    __repr__ = _repr_markdown_ = __str__


def statement_of(ledger: Ledger) -> Statement:
    entries = [entry for entry in ledger.entries.values() if entry.charged]
    spent, rates = ledger.spent(), np.array(_FALSE_POSITIVE_RATES)
    missed = _epsilon.tradeoff(ledger.releases(), rates) if entries else 1 - rates
    warnings = [_TEST_KEY] * any(entry.details.get("has_test_key") for entry in entries)
    if spent > ledger.epsilon:
        warnings.append("More was spent than the budget, by steps that were taken without it.")
    if any(ledger.delta * entry.population >= 1 for entry in entries):
        warnings.append("This delta is too large to protect every unit.")
    if ledger.torn_lines:
        warnings.append(
            f"The ledger keeps {ledger.torn_lines} lines that a crash tore. Nothing was released "
            "on them."
        )
    attacks = zip(rates.tolist(), (1 - missed).tolist(), strict=True)
    content = {
        "epsilon": spent if math.isfinite(spent) else None,
        "delta": ledger.delta,
        "budget": ledger.epsilon,
        "unit": ledger.unit,
        "adjacency": _ADJACENCY,
        "accountant": _ACCOUNTANT,
        "warnings": warnings,
        "releases": list(map(_release, entries)),
        "best_attack": [{"false_positive_rate": x, "true_positive_rate": y} for x, y in attacks],
        "not_covered": list(_NOT_COVERED),
    }
    return Statement(content)


def _release(entry: Entry) -> Record:
    step, details = entry.step, entry.details
    sampling = "None: every unit takes part."
    if entry.what == "run":
        sampling = f"Poisson at rate {step.rate:.6g}, truncated at random to {step.max_batch_size}"
        if details["bands"] > 1:
            sampling += f", from {details['bands']} groups of {step.population} in turn"
        sampling += "."
    return {
        "name": entry.name,
        "kind": entry.what,
        "time": entry.time,
        "data_size": entry.population,
        "sampling": sampling,
        "sampling_rate": step.rate,
        "max_batch_size": step.max_batch_size,
        "noise_multiplier": step.noise_multiplier,
        "charged_steps": entry.charged,
        **details,
    }


def _markdown(content: Record) -> str:
    spent = content["epsilon"]
    epsilon = "infinity" if spent is None else f"{math.ceil(spent * 1000) / 1000:.3f}"
    attacks = [
        [f"{x['false_positive_rate']:.1%}", f"{math.ceil(1000 * x['true_positive_rate']) / 10}%"]
        for x in content["best_attack"]
    ]
    columns = ["Name", "What", "Data size", "Sampling", "Noise multiplier", "Steps charged", "UTC"]
    paragraphs = [
        "# Privacy statement",
        *(f"**{warning}**" for warning in content["warnings"]),
        f"All releases below together are differentially private with **epsilon = {epsilon}** at "
        f"**delta = {content['delta']!r}**. The budget is an epsilon of {content['budget']!r}. A "
        "run covers the parameters and metrics of all its steps, and so its checkpoints.",
        f"- Unit of privacy: {_UNITS[content['unit']]}.\n- Adjacency: {content['adjacency']}\n"
        f"- Accountant: {content['accountant']}",
        "## What was released",
        _table(columns, list(map(_row, content["releases"]))),
        "Each step adds Gaussian noise, of the multiplier times what one unit can add to its sum. "
        "With groups the noise is correlated, and one step is charged for each turn through them.",
        "## The best attack",
        "An attacker sees all releases, knows all other units, and must say whether one took part.",
        _table(
            ["If it wrongly accuses so many outsiders", "It finds at most so many members"], attacks
        ),
        "## What is not covered",
        "\n".join(f"- {line}" for line in content["not_covered"]),
    ]
    return "\n\n".join(paragraphs) + "\n"


def _row(release: Record) -> list[str]:
    if release["kind"] == "mean":
        what = f"A mean of {release['numbers']} number{'s' * (release['numbers'] > 1)}"
    else:
        what = f"A run of {release['steps']} steps, clipped to {release['clip_norm']:.6g}"
        what += " at first" * bool(release["clip_quantile"])
        if release["metrics"]:
            what += f", with the metrics {', '.join(map(_as_text, release['metrics']))}"
    numbers = [release[key] for key in ("data_size", "sampling", "noise_multiplier")]
    name = "(none)" if release["name"] is None else _as_text(release["name"])
    return [name, what, *map(str, numbers), str(release["charged_steps"]), release["time"]]


def _table(columns: list[str], rows: list[list[str]]) -> str:
    return "\n".join(
        f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows]
    )


def _as_text(text: str) -> str:
    """Markdown that shows `text` as it is. What cannot be seen is spelled out."""
    visible = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return _MARKUP.sub(r"\\\g<0>", visible).translate(_ENTITIES)
