"""Words that follow from a secret, a step and a purpose; and checksums of words."""

import functools
import hashlib
from typing import TypeVar

import jax
import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.uint32]
# Words of NumPy for the loader, or of JAX for the optimizer.
AnyWords = TypeVar("AnyWords", jax.Array, np.ndarray)


def secret_words(secret: Words, step: int, purpose: bytes, count: int) -> Words:
    """Words from SHAKE-256, which are unpredictable, and the same in every version of NumPy."""
    seed = secret.astype("<u4").tobytes() + step.to_bytes(8, "little") + purpose
    return np.frombuffer(hashlib.shake_256(seed).digest(4 * count), "<u4")


def uniform(secret: Words, step: int, purpose: bytes, count: int) -> NDArray[np.float64]:
    """Numbers in (0, 1], each from the 53 high bits of two words, which a float64 holds."""
    words = secret_words(secret, step, purpose, 2 * count).view("<u8")
    return ((words >> 11) + 1) * 2.0**-53


def scrambled(words: AnyWords) -> AnyWords:
    """MurmurHash3's finalizer: one-to-one, and each bit changes about half of the others."""
    for shift, multiplier in (16, 0x85EBCA6B), (13, 0xC2B2AE35):
        words = (words ^ (words >> np.uint32(shift))) * np.uint32(multiplier)
    return words ^ (words >> np.uint32(16))


def checksum(*vectors: AnyWords) -> AnyWords:
    """One word that changes with any word of the vectors. It guards against accidents only."""
    on_host = all(isinstance(x, np.ndarray) for x in vectors)
    words = (np if on_host else jax.numpy).concatenate([x.astype(np.uint32) for x in vectors])
    return scrambled(words ^ _places(len(words))).sum(dtype=np.uint32)


@functools.lru_cache
def _places(count: int) -> Words:
    """A word for each place, so that two words which swap places change the checksum."""
    return scrambled(np.arange(1, count + 1, dtype=np.uint32))
