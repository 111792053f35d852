"""Reads how far a run is from its state, if a plan can account for that state."""

from typing import NamedTuple

import jax
import numpy as np

from optix_ops._checks import is_traced
from optix_ops._privacy._random._words import Words
from optix_ops._privacy._run import _refusal, _state
from optix_ops._privacy._run._find_state import array_in, find_fields, find_state
from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._privacy._run._state import CheckedState, Terms
from optix_ops._privacy._settings import Settings
from optix_ops._trees import PyTree

# How far a later accountant may put the epsilon of the same `spent` below the recorded one.
_DRIFT = 1e-4


class RunKey(NamedTuple):
    """What tells runs apart. With `key=`, runs of other plans can have the same id."""

    id: tuple[int, ...]
    terms: Terms


class Progress(NamedTuple):
    """A `CheckedState` in Python's terms. `refused_step` is `None` unless the state is refused."""

    run_id: tuple[int, ...]
    terms: Terms
    steps: int
    skipped_turns: int
    lost_steps: int
    load_id: tuple[int, ...]
    test_key: Words | None
    refusals: int
    refused_step: int | None

    @property
    def run(self) -> RunKey:
        return RunKey(self.run_id, self.terms)

    @property
    def position(self) -> int:
        """The place of the next batch in the sequence of turns."""
        return self.steps + self.skipped_turns


def read(function: str, tree: PyTree, settings: Settings, *, retry: bool = False) -> Progress:
    state = find_state(function, tree)
    _check_intact(function, state)
    is_refused = bool(state.refusal != _refusal.ACCEPTED)
    if is_refused and not retry:
        raise _refused_before(function, state.private_steps, state.refusal)
    recorded = Terms.from_words(np.asarray(state.plan_terms))
    _check_same_plan(function, recorded, settings)
    has_key, test_key = state.test_key[0], np.asarray(state.test_key[1:])
    return Progress(
        run_id=tuple(state.run_id.tolist()),
        terms=recorded,
        steps=int(state.private_steps),
        skipped_turns=int(state.skipped_turns),
        lost_steps=int(state.lost_steps),
        load_id=tuple(state.load_id.tolist()),
        test_key=test_key if has_key else None,
        refusals=int(state.refusals),
        refused_step=int(state.refused_step) if is_refused else None,
    )


def released(function: str, tree: PyTree, name: str, argument: str) -> PyTree:
    """An entry of a state's `released`, under `jax.jit` too. A plan has it through `argument`."""
    fields = find_fields(function, tree)
    steps, refusal = (array_in(fields[name]) for name in ("private_steps", "refusal"))
    if not is_traced(refusal) and not np.ndim(refusal) and refusal != _refusal.ACCEPTED:
        raise _refused_before(function, steps, refusal)
    if name not in fields.get("released", ()):
        raise ValueError(
            f"{function}: the state is of a plan without {argument}=. Give the plan that, and take "
            "the state from its optimizer's init, or through optix_ops.migrate."
        )
    return fields["released"][name]


def _refused_before(function: str, steps: jax.Array, cause: jax.Array) -> RefusedError:
    return RefusedError(
        f"{function}: step {steps} of this run was refused, and all updates since are zero. "
        "Nothing is lost: fix the cause, and go on with plan.load(data, state, retry=True). It was "
        f"refused because {_refusal.CAUSES[int(cause)]}"
    )


def _check_intact(function: str, state: CheckedState) -> None:
    is_later = np.any(state.format_version > _state.FORMAT_VERSION)
    if is_later or not _state.is_well_formed(state) or state.seal != state.sealed().seal:
        later = f" Or it has format {state.format_version}, of a later release. Upgrade optix_ops."
        raise RefusedError(
            f"{function}: no epsilon holds, because {_refusal.CAUSES[_refusal.WRONG_STATE]}"
            + (later if is_later else "")
        )


def _check_same_plan(function: str, recorded: Terms, settings: Settings) -> None:
    planned = settings.terms
    names = Terms._fields[: _state.BINDING_TERMS]
    differing = [name for name in names if getattr(recorded, name) != getattr(planned, name)]
    if differing == ["scheme"]:
        raise ValueError(
            f"{function}: the state is of another plan, with another kind of noise. Resume with "
            "the store_noise= that the run began with."
        )
    differing = [name for name in differing if name != "scheme"]  # The arguments say more.
    if recorded.noise_multiplier != planned.noise_multiplier and (
        differing or not settings.can_adopt(recorded)
    ):
        differing.append("noise_multiplier")
    if differing:
        arguments = {"population": "num_people" if recorded.rows_per_person else "num_examples"}
        differences = " and ".join(
            f"{arguments.get(name, name)}={getattr(recorded, name)!r} where this plan has "
            f"{getattr(planned, name)!r}"
            for name in differing
        )
        raise ValueError(
            f"{function}: the state is of another plan, with {differences}. Resume with those "
            "arguments. To train for longer, keep its noise_multiplier and raise steps. To change "
            "the others, start a new run with spent=[first_plan.dp_event(state)]."
        )
    if planned.earlier_epsilon < recorded.earlier_epsilon * (1 - _DRIFT):
        raise ValueError(
            f"{function}: the state is of another plan, whose spent= held more than this one's, so "
            "this one would under-report epsilon. Give it the same events."
        )
