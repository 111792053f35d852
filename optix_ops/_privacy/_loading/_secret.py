"""The secret of one `load`, on which all processes of a run agree."""

from typing import NamedTuple

import jax
import numpy as np

from optix_ops._privacy._loading._fingerprint import FINGERPRINT_BYTES, same_order
from optix_ops._privacy._random._keys import SECRET_WORDS, from_the_system
from optix_ops._privacy._random._words import Words, secret_words
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._privacy._run._state import LOAD_ID_WORDS


class Agreement(NamedTuple):
    """`order` is the data's fingerprint, if every process has one."""

    secret: Words
    load_id: Words
    order: bytes | None


def agree(state: Progress, order: bytes | None) -> Agreement:
    """Draws the secret. With several processes, all must call this with the same data and state."""
    count = SECRET_WORDS + LOAD_ID_WORDS
    if state.test_key is None:
        words = from_the_system(count)
    else:
        words = secret_words(state.test_key, 0, b"load", count)
    if jax.process_count() > 1:
        words, order = _of_the_first_process(words, state, order)
    return Agreement(words[:SECRET_WORDS], words[SECRET_WORDS:], order)


def _of_the_first_process(
    words: Words, state: Progress, order: bytes | None
) -> tuple[Words, bytes | None]:
    from jax.experimental import multihost_utils

    place = np.array([*state.run_id, state.steps, state.skipped_turns], np.uint32)
    fingerprint = np.frombuffer(order or bytes(FINGERPRINT_BYTES), np.uint8)
    all_words, places, fingerprints = multihost_utils.process_allgather((words, place, fingerprint))
    if (places != place).any():
        raise RefusedError(
            "PrivacyPlan.load: the processes hold different states. Restore the same checkpoint "
            "in all of them, or call init in all."
        )
    orders = [x.tobytes() for x in fingerprints if x.any()]
    if not all(same_order(one, other) for one in set(orders) for other in set(orders)):
        raise RefusedError(
            "PrivacyPlan.load: the processes hold different data, or hold it in different orders, "
            "so an example could count twice in a step. Give each the whole data set, and do not "
            "shuffle it: each reads only its own part of a random batch."
        )
    return all_words[0], order if len(orders) == len(places) else None
