"""The ChaCha block function (Bernstein, 2008) with 8 rounds, as an elementwise expression."""

from collections.abc import Sequence

import jax
import numpy as np
from jax import lax
from jax.typing import ArrayLike

_ROUNDS = 8
_CONSTANTS = np.frombuffer(b"expand 32-byte k", "<u4")
_COLUMNS = ((0, 4, 8, 12), (1, 5, 9, 13), (2, 6, 10, 14), (3, 7, 11, 15))
_DIAGONALS = ((0, 5, 10, 15), (1, 6, 11, 12), (2, 7, 8, 13), (3, 4, 9, 14))


def first_words(secret: jax.Array) -> list[ArrayLike]:
    """The 12 words that all blocks under a secret of 8 words start with."""
    return [*_CONSTANTS, *secret]


def block(start: Sequence[ArrayLike]) -> list[jax.Array]:
    """16 random words, from `first_words` followed by the block's address of 4 words.

    Each word is a `uint32`: one number, or an array of the shape that the others have.
    """
    # These 400 steps are traced in half the time with `lax` as with the operators.
    x = list(start)
    for a, b, c, d in (_COLUMNS + _DIAGONALS) * (_ROUNDS // 2):
        # One quarter round.
        for first_turn, second_turn in (16, 12), (8, 7):
            x[a] = lax.add(x[a], x[b])
            x[d] = _rotated(lax.bitwise_xor(x[d], x[a]), first_turn)
            x[c] = lax.add(x[c], x[d])
            x[b] = _rotated(lax.bitwise_xor(x[b], x[c]), second_turn)
    return list(map(lax.add, x, start))


def _rotated(word: jax.Array, bits: int) -> jax.Array:
    wrapped = lax.shift_right_logical(word, np.uint32(32 - bits))
    return lax.bitwise_or(lax.shift_left(word, np.uint32(bits)), wrapped)
