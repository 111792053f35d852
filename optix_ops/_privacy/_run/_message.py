"""What the loader tells the optimizer of each step.

The message travels in the rows of the `Batch` and then in the gradient's receipt, as a sum of one
part for each row (`_clipping/_rows.py`). Its words are

    word       whole message                     the part of each row
    tag        a checksum of the run and body    random, so that any row which is missing shows
    rows       how many there are                1
    attempts   rows * the run's `refusals`       the run's `refusals`, as the loader saw them
    body       the fields of `Body`              the first row has it all

`attempts` tells a batch of an outdated loader even if rows are missing.
"""

from typing import Generic, NamedTuple

import jax
import numpy as np

from optix_ops._clipping._rows import ROW_COUNT
from optix_ops._privacy._random._keys import SECRET_WORDS
from optix_ops._privacy._random._words import AnyWords, Words, checksum
from optix_ops._privacy._run._state import BINDING_TERMS, LOAD_ID_WORDS, Terms

TAG, ROWS, ATTEMPTS, _BODY = 0, ROW_COUNT, 2, 3


class Body(NamedTuple, Generic[AnyWords]):
    """Each field is a vector of words.

    Attributes:
      counts: the `private_steps` that the state must have, and those at which this `load` began;
        and the state's `skipped_turns` and `lost_steps` from then on.
      noise_multiplier: the bits of the run's, as a float32.
      load_id: which `load` made the batch.
      noise_secret: the key of this step's noise, and of no other's outside its block.
      memory_secret: the key under which this `load` stores past noise.
    """

    counts: AnyWords
    noise_multiplier: AnyWords
    load_id: AnyWords
    noise_secret: AnyWords
    memory_secret: AnyWords


# Where each field ends.
_ENDS = np.cumsum([4, 1, LOAD_ID_WORDS, SECRET_WORDS, SECRET_WORDS])


def body_of(message: jax.Array) -> Body[jax.Array]:
    return Body(*jax.numpy.split(message[_BODY:], _ENDS[:-1]))


def tag_of(run_id: AnyWords, recorded: AnyWords, planned: Terms, body: Body[AnyWords]) -> AnyWords:
    """`recorded` are the state's terms, and `planned` those of the loader's or optimizer's plan."""
    with_noise = BINDING_TERMS + 1
    return checksum(run_id, recorded, planned.words(with_noise), *body)  # type: ignore[type-var, return-value]


def parts_of(tag: Words, refusals: int, body: Body[np.ndarray], random: Words) -> Words:
    """The parts of a message, for as many rows as there are `random` words."""
    parts = np.zeros((len(random), _BODY + _ENDS[-1]), np.uint32)
    parts[:, TAG], parts[:, ROWS], parts[:, ATTEMPTS] = random, 1, refusals
    # The first row makes up the difference, modulo 2^32.
    parts[:1, TAG] += tag - random.sum(dtype=np.uint32, keepdims=True)
    parts[0, _BODY:] = np.concatenate(body)
    return parts


def multiplier_bits(noise_multiplier: float) -> Words:
    """As the least float32 that is no smaller."""
    nearest = np.array([noise_multiplier], np.float32)
    is_too_small = float(nearest[0]) < noise_multiplier
    return (np.nextafter(nearest, np.float32(np.inf)) if is_too_small else nearest).view(np.uint32)
