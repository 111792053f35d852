"""Lets one process of several decide for all."""

from collections.abc import Callable

import jax
import numpy as np

from optix_ops._privacy._run._refusal import RefusedError
from optix_ops._trees import PyTree

# The bytes of an error's message that the others get.
_MESSAGE_BYTES = 1024


def by_the_first_process(decide: Callable[[], PyTree], like: PyTree) -> PyTree:
    """What `decide()` gives in process 0, which has the shapes of `like`. All must call this.

    If it raises there, the others raise too, and so do not wait for it at the next step.
    """
    if jax.process_count() == 1:
        return decide()
    from jax.experimental import multihost_utils

    def share(result: PyTree, message: str) -> tuple[PyTree, str]:
        padded = message.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        sent = result, np.frombuffer(padded, np.uint8)
        result, received = multihost_utils.broadcast_one_to_all(sent)
        return result, np.asarray(received, np.uint8).tobytes().decode(errors="replace").strip()

    try:
        result = decide() if jax.process_index() == 0 else like
    except Exception as error:
        share(like, str(error) or repr(error))
        raise
    result, message = share(result, "")
    if message:
        raise RefusedError(f"Process 0, which keeps the ledger, says: {message}")
    return result
