"""Reads how far a run is from its state, if a plan can account for that state."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optix_ops._privacy._privatize import PrivatizeState, check_accountable
from optix_ops._privacy._run import _refusal, _state
from optix_ops._privacy._run._find_state import find_state
from optix_ops._privacy._run._state import CheckedState, Terms
from optix_ops._privacy._sampling import Sampler
from optix_ops._trees import PyTree

# How far a later accountant may put the epsilon of the same `spent` below the recorded one.
_DRIFT = 1e-4


class Progress(NamedTuple):
    """`terms` are those that a checked run has recorded. A state of `privatize` has none."""

    steps: int
    secret: NDArray[np.uint32]
    terms: Terms | None

    @property
    def has_given_key(self) -> bool:
        """Whether a checked run's secret is the two words of a `key=`, and then zeros."""
        return self.terms is not None and not self.secret[2:].any()


def read(function: str, tree: PyTree, planned: Terms) -> Progress:
    state = find_state(function, tree)
    if isinstance(state, PrivatizeState):
        refuse_unchecked(function, planned)
        sampler = Sampler(planned.population, planned.batch_size)
        check_accountable(function, state, planned.noise_multiplier, sampler)
        return Progress(int(state.count), np.asarray(state.key), None)
    _check_intact(function, state)
    recorded = Terms.from_words(np.asarray(state.plan_terms))
    _check_same_plan(function, recorded, planned)
    return Progress(int(state.private_steps), np.asarray(state.secret), recorded)


def refuse_unchecked(function: str, planned: Terms) -> None:
    """Raises if the plan has more than `privatize` and `batches` can do."""
    if planned.bands > 1 or planned.rows_per_person:
        raise ValueError(
            f"{function}: a plan with {'people' if planned.rows_per_person else 'bands'} does not "
            "work with privatize and batches. Use plan.optimizer and plan.load."
        )


def _check_intact(function: str, state: CheckedState) -> None:
    if not _state.is_well_formed(state) or (
        state.next_tag != _state.tag(state.secret, state.plan_terms, state.private_steps[None])
    ):
        raise ValueError(
            f"{function}: no epsilon holds, because {_refusal.CAUSES[_refusal.WRONG_STATE]}"
        )
    if state.refusal != _refusal.ACCEPTED:
        raise ValueError(
            f"{function}: step {state.private_steps} of this run was refused, and all updates "
            "since are NaN. Go back to a checkpoint from before. It was refused because "
            f"{_refusal.CAUSES[int(state.refusal)]}"
        )


def _check_same_plan(function: str, recorded: Terms, planned: Terms) -> None:
    population = "num_people" if recorded.rows_per_person else "num_examples"
    names = population, *Terms._fields[1 : _state.BINDING_TERMS]
    differences = [
        f"{name}={theirs!r} where this plan has {ours!r}"
        for name, theirs, ours in zip(names, recorded, planned, strict=False)
        if theirs != ours
    ]
    if differences:
        raise ValueError(
            f"{function}: the state is of another plan, with {' and '.join(differences)}. Resume "
            "with those arguments. To train for longer, keep its noise_multiplier and raise steps. "
            "To change the others, start a new run with spent=[first_plan.dp_event(state)]."
        )
    if planned.earlier_epsilon < recorded.earlier_epsilon * (1 - _DRIFT):
        raise ValueError(
            f"{function}: the state is of another plan, whose spent= held more than this one's, so "
            "this one would under-report epsilon. Give it the same events."
        )
