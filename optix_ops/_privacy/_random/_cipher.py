"""ChaCha as a stream cipher for arrays, and as a one-way function of its key."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from optix_ops._privacy._random import _chacha
from optix_ops._privacy._random._tiles import Kind, draw


def _one_word(words: Sequence[jax.Array], side: jax.Array, _: DTypeLike) -> jax.Array:
    return jax.lax.select_n(side.astype(np.int32), *words)


_WORDS = Kind(sides=4, blocks=1, dtype=np.uint32, make=_one_word)


def with_pads(secret: jax.Array, step: jax.Array, words: Sequence[jax.Array]) -> list[jax.Array]:
    """Encrypts arrays of words, or decrypts them. A step may serve for only one list of arrays."""
    pads = draw(_WORDS, secret, step.astype(np.uint32), np.uint32(1), list(words))
    return [x ^ pad for x, pad in zip(words, pads, strict=True)]


@jax.jit
def next_secret(secret: jax.Array) -> jax.Array:
    """A secret from which `secret` cannot be worked out. Its block is none that `draw` uses."""
    start = jnp.stack([*_chacha.first_words(secret), *np.zeros(4, np.uint32)])
    return _chacha.one_block(start)[: len(secret)]
