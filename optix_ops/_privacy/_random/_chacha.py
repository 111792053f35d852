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
    x = list(start)
    for a, b, c, d in (_COLUMNS + _DIAGONALS) * (_ROUNDS // 2):
        x[a], x[b], x[c], x[d] = _quarter_round(x[a], x[b], x[c], x[d])
    return list(map(lax.add, x, start))


def _quarter_round(a: ArrayLike, b: ArrayLike, c: ArrayLike, d: ArrayLike) -> list[jax.Array]:
    # A block's 400 steps are traced in half the time with `lax` as with the operators.
    for first_turn, second_turn in (16, 12), (8, 7):
        a = lax.add(a, b)
        d = _rotated(lax.bitwise_xor(d, a), first_turn)
        c = lax.add(c, d)
        b = _rotated(lax.bitwise_xor(b, c), second_turn)
    return [a, b, c, d]  # type: ignore[list-item]  # The loop has made JAX arrays of all.


def _rotated(word: jax.Array, bits: int) -> jax.Array:
    wrapped = lax.shift_right_logical(word, np.uint32(32 - bits))
    return lax.bitwise_or(lax.shift_left(word, np.uint32(bits)), wrapped)


def one_block(start: jax.Array) -> jax.Array:
    """`block` for a vector of 16 words, as a short loop that is quick to compile.

    The words are a 4 x 4 matrix, and a round works on its four columns at once. Turning row i by i
    places makes columns of the diagonals.
    """

    def two_rounds(_: jax.Array, x: list[jax.Array]) -> list[jax.Array]:
        for direction in -1, 1:
            x = _quarter_round(*x)
            x = [jax.numpy.roll(row, direction * i) for i, row in enumerate(x)]
        return x

    rows = lax.fori_loop(0, _ROUNDS // 2, two_rounds, list(start.reshape(4, 4)))
    return lax.concatenate(rows, 0) + start
