"""The state of the checked run: what it was planned as, and how far it is."""

from typing import NamedTuple, Self

import jax
import numpy as np
import optax

from optix_ops._privacy._random._words import Words, checksum
from optix_ops._trees import PyTree

FORMAT_VERSION = 3
# 128 bits, so that no two runs ever share an id. A load's must differ only within its run.
RUN_ID_WORDS, LOAD_ID_WORDS = 4, 2

MIGRATE_ADVICE = (
    "Restore the checkpoint with no target, and pass it through optix_ops.migrate(stored, like), "
    "where like is the same tree with a new state from init."
)


class CheckedState(NamedTuple):
    """The state of `PrivacyPlan.optimizer`. It holds no secret, and nothing that lacks its noise.

    No field has a name that Optax uses, since `optax.tree.set` resets fields by name.

    Attributes:
      format_version: `FORMAT_VERSION`.
      run_id: public words that `init` draws. A batch fits only the run that it was loaded for.
      plan_terms: the `Terms` of the run, as words.
      private_steps: the steps taken.
      skipped_turns: the turns left out, to reach the ends of cycles that were cut.
      lost_steps: by how many steps the run is shorter than its plan.
      load_id: public words that name the `load` of the last step.
      test_key: 1 and the two words of `key=`, or else zeros.
      seal: a checksum of the fields above, which shows if any was reset.
      refusal: 0, or why the last steps were refused.
      refusals: how often that has begun. Only a `load` that has seen this number can go on.
      refused_step: the step that the first of those batches was for.
      noise_memory: what the scheme's noise carries from step to step.
      released: the last step's noisy metrics and the adaptive bound, if the plan has them.
      inner: the state of the optimizer inside.
    """

    format_version: jax.Array
    run_id: jax.Array
    plan_terms: jax.Array
    private_steps: jax.Array
    skipped_turns: jax.Array
    lost_steps: jax.Array
    load_id: jax.Array
    test_key: jax.Array
    seal: jax.Array
    refusal: jax.Array
    refusals: jax.Array
    refused_step: jax.Array
    noise_memory: PyTree
    released: dict[str, PyTree]
    inner: optax.OptState

    def sealed(self) -> "CheckedState":
        """This state with the seal that its fields call for."""
        covered = [getattr(self, name) for name in self._fields[: self._fields.index("seal")]]
        return self._replace(seal=checksum(*(x.reshape(-1) for x in covered)))


class Terms(NamedTuple):
    """What a run was planned as. Its length, delta and clip norm may change, and are not here.

    Attributes:
      population: the number of examples, or of people.
      batch_size: the expected size of a batch.
      bands: the length of the scheme's cycle.
      rows_per_person: 0 if the unit of privacy is the example.
      scheme: the CRC-32 of the scheme's name.
      noise_multiplier: the noise.
      max_batch_size: the size at which batches are cut. Whichever plan goes on with the run takes
        this from here, since the limit that it would choose depends on its delta.
      earlier_epsilon: what `spent` came to, so that a plan which forgets it is noticed.
    """

    population: int
    batch_size: int
    bands: int
    rows_per_person: int
    scheme: int
    noise_multiplier: float
    max_batch_size: int
    earlier_epsilon: float

    def words(self, count: int | None = None) -> Words:
        """The 64 bits of each of the first terms, as a float. No cast of floats touches them."""
        return np.array(self[:count], "<f8").view("<u4")

    @classmethod
    def from_words(cls, words: Words) -> Self:
        numbers = words.astype("<u4").view("<f8").tolist()
        return cls(
            *(kind(x) for kind, x in zip(cls.__annotations__.values(), numbers, strict=True))
        )


# How many of the terms, from the first, every plan that goes on with a run must share.
BINDING_TERMS = Terms._fields.index("noise_multiplier")
# The fields of a `CheckedState` that the check reads, each with its shape and dtype.
CHECKED_FIELDS = {
    "format_version": ((), np.int32),
    "run_id": ((RUN_ID_WORDS,), np.uint32),
    "plan_terms": ((2 * len(Terms._fields),), np.uint32),
    "private_steps": ((), np.int32),
    "skipped_turns": ((), np.int32),
    "lost_steps": ((), np.int32),
    "load_id": ((LOAD_ID_WORDS,), np.uint32),
    "test_key": ((3,), np.uint32),
    "seal": ((), np.uint32),
    "refusal": ((), np.int32),
    "refusals": ((), np.int32),
    "refused_step": ((), np.int32),
}


def is_well_formed(state: CheckedState) -> bool:
    """Whether the fields that the check reads have the shapes and dtypes that `init` gave them."""
    arrays = {name: getattr(state, name) for name in CHECKED_FIELDS}
    found = {name: (np.shape(x), getattr(x, "dtype", None)) for name, x in arrays.items()}
    return found == CHECKED_FIELDS
