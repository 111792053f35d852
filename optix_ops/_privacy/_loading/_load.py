"""The steps of `PrivacyPlan.load`."""

import functools
import logging
import math

import jax

from optix_ops._checks import check_integer
from optix_ops._privacy._accounting._epsilon import check_steps
from optix_ops._privacy._counting._tally import Tally
from optix_ops._privacy._loading._batches import Batches
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._ids import Ids
from optix_ops._privacy._loading._loader import Loader, Shared
from optix_ops._privacy._loading._numbers import LOAD
from optix_ops._privacy._loading._people import People
from optix_ops._privacy._loading._secret import agree
from optix_ops._privacy._processes import by_the_first_process
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._settings import Settings
from optix_ops._trees import PyTree

_LOG = logging.getLogger("optix_ops")
_CUT_CYCLE = (
    "It stopped within a cycle of its bands, and nothing shows that the rows have kept their order "
    "since, so it goes on with the next."
)
_NO_BUDGET = "The budget has no room for the steps that it takes again."


def load(
    settings: Settings,
    tally: Tally,
    state: Progress,
    data: PyTree,
    people: Ids | None,
    multiple_of: int | None,
) -> Loader:
    check_steps(settings.steps)
    size, own_rows = _padded_size(state.terms.max_batch_size, multiple_of)
    if tally.room.is_budget:
        by_the_first_process(lambda: tally.check_budget(state), like=None)
    rows, owners = _parse_data(settings, data, people)

    order_matters = settings.scheme.cycle > 1 or jax.process_count() > 1
    secret, load_id, order = agree(state, (owners or rows).fingerprint() if order_matters else None)
    record = tally.open(state, tuple(load_id.tolist()), order)
    if tally.room.is_budget:
        # Only here can the other processes be told of a refusal, so then all is paid at once.
        negotiate = functools.partial(tally.negotiate, record, pay_now=jax.process_count() > 1)
        tally.settle(record, *map(int, by_the_first_process(negotiate, like=(0, 0))))

    left = max(settings.steps - state.steps - state.lost_steps, 0)
    if lost := left - (record.stop - record.start):
        cause = _NO_BUDGET if tally.room.is_budget else _CUT_CYCLE
        _LOG.warning("%s: the run is shorter by %d steps. %s", LOAD, lost, cause)
    skipped_turns = record.start - state.steps
    state = state._replace(skipped_turns=skipped_turns, lost_steps=state.lost_steps + lost)

    scheme = settings.scheme_of(state.terms)
    is_sampled = scheme.batch_size < scheme.population
    layout = size, own_rows, math.gcd(size, jax.device_count()) if is_sampled else 1
    batches = Batches(rows, owners, scheme, secret, load_id, state, settings.terms, *layout)
    return Loader(Shared(batches, (tally, record)), range(record.start, record.stop))


def _padded_size(max_batch_size: int, multiple_of: int | None) -> tuple[int, slice]:
    """The length of a whole batch, and this process's part of it."""
    multiple_of = jax.device_count() if multiple_of is None else multiple_of
    check_integer(LOAD, "multiple_of", multiple_of, at_least=1)
    multiple = math.lcm(int(multiple_of), jax.process_count())
    size = max_batch_size + -max_batch_size % multiple
    share = size // jax.process_count()
    return size, slice(jax.process_index() * share, (jax.process_index() + 1) * share)


def _parse_data(settings: Settings, data: PyTree, people: Ids | None) -> tuple[Data, People | None]:
    population = settings.scheme.population
    if settings.rows_per_person is None:
        if people is not None:
            raise ValueError(
                f"{LOAD}: people= was given, but this plan protects single examples. Make "
                "it with num_people and rows_per_person in place of num_examples."
            )
        return Data.parse(data, population, "num_examples"), None
    if people is None:
        raise ValueError(f"{LOAD}: a plan of people needs people=, the id of each row.")
    owners = People.parse(people, population, settings.rows_per_person)
    return Data.parse(data, len(owners.rows), "the length of people", owners), owners
