"""The state of the checked run: what it was planned as, how far it is, and what it expects next."""

from typing import NamedTuple, Self, TypeVar

import jax
import numpy as np
import optax
from numpy.typing import NDArray

from optix_ops._trees import PyTree

# The 256 bits of a ChaCha key.
SECRET_WORDS = 8

# A vector of integers: of NumPy for the loader, and of JAX for the optimizer.
Words = TypeVar("Words", jax.Array, np.ndarray)


class CheckedState(NamedTuple):
    """The state of `PrivacyPlan.optimizer`. It is a secret: whoever has it can subtract the noise.

    No field has a name that Optax uses, since `optax.tree.set` resets fields by name.

    Attributes:
      private_steps: the steps taken.
      secret: 256 bits, from which the noise, the batches and the examples' draws follow.
      plan_terms: the `Terms` of the run, as words.
      next_tag: the `tag` of those three, which the next gradient must have as its receipt.
      refusal: 0, or why a step was refused, after which all are.
      noise_memory: what the noise mechanism carries from step to step.
      inner: the state of the optimizer inside.
    """

    private_steps: jax.Array
    secret: jax.Array
    plan_terms: jax.Array
    next_tag: jax.Array
    refusal: jax.Array
    noise_memory: PyTree
    inner: optax.OptState


class Terms(NamedTuple):
    """What a run was planned as. Its length, delta and clip norm may change, and are not here.

    Attributes:
      population: the number of examples, or of people.
      batch_size: the expected size of a batch.
      noise_multiplier: the noise.
      bands: the number of steps over which noise is correlated.
      rows_per_person: 0 if the unit of privacy is the example.
      max_batch_size: the size at which batches are cut. Whichever plan goes on with the run takes
        this from here, since the limit that it would choose depends on its delta.
      earlier_epsilon: what `spent` came to, so that a plan which forgets it is noticed.
    """

    population: int
    batch_size: int
    noise_multiplier: float
    bands: int
    rows_per_person: int
    max_batch_size: int
    earlier_epsilon: float

    def words(self) -> NDArray[np.uint32]:
        """Each term's 64 bits as a float. They are exact, and no cast of floats touches them."""
        return np.array(self, "<f8").view("<u4")

    @classmethod
    def from_words(cls, words: NDArray[np.uint32]) -> Self:
        numbers = words.astype("<u4").view("<f8").tolist()
        return cls(
            *(kind(x) for kind, x in zip(cls.__annotations__.values(), numbers, strict=True))
        )


# How many of the terms, from the first, every plan that goes on with a run must share.
BINDING_TERMS = 5
# The fields of a `CheckedState` that the check reads, each with its shape and dtype.
CHECKED_FIELDS = {
    "private_steps": ((), np.int32),
    "secret": ((SECRET_WORDS,), np.uint32),
    "plan_terms": ((2 * len(Terms._fields),), np.uint32),
    "next_tag": ((), np.uint32),
    "refusal": ((), np.int32),
}


def tag(secret: Words, terms: Words, steps: Words) -> Words:
    """For each of a vector of `steps`, the receipt that its batch has.

    It is odd, so that no multiple of a gradient has it. It need not be unpredictable: it guards
    against accidents, and is seen only beside the data or the secret.
    """

    def digest(words: Words) -> Words:
        places = scrambled(np.arange(1, len(words) + 1, dtype=np.uint32))
        return scrambled(words ^ places).sum(dtype=np.uint32, keepdims=True)

    run = scrambled(digest(secret)) + digest(terms)
    return scrambled(run + scrambled(steps.astype(np.uint32))) | np.uint32(1)


def scrambled(words: Words) -> Words:
    """MurmurHash3's finalizer: one-to-one, and each bit changes about half of the others."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        words = (words ^ (words >> np.uint32(shift))) * np.uint32(multiplier)
    return words ^ (words >> np.uint32(16))


def is_well_formed(state: CheckedState) -> bool:
    """Whether the fields that the check reads have the shapes and dtypes that `init` gave them."""
    arrays = {name: getattr(state, name) for name in CHECKED_FIELDS}
    found = {name: (np.shape(x), getattr(x, "dtype", None)) for name, x in arrays.items()}
    return found == CHECKED_FIELDS
