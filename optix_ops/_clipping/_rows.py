"""The arrays of a `Batch`, which can prove which rows they are.

The loader has a message of a few words for the optimizer. Each row has a *part* of it, and the
parts add up to the message, modulo 2^32. So the message arrives whichever way the batch is cut or
sharded, and only if each row counts exactly once.

A row does not store its part. It stores a `share`: the part, with a checksum of the row taken off
the first word. So the part comes back only from a row that is as the loader made it. If the first
word of the message is 100:

    row    part   checksum   share
    0       70       12        58
    1       30       45       -15      (58 + 12) + (-15 + 45) = 100

A row of zeros has the part 0 and is masked, so padding a batch further changes nothing.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from optix_ops._clipping._stacks import split_spills
from optix_ops._trees import PyTree

# An array of NumPy or of JAX. The loader uses no device, so that worker processes can run it.
Array = Any

# The word of a part that is 1 in every row of the loader's, so that the message counts the rows.
ROW_COUNT = 1
# XLA's CPU backend writes the terms of any longer sum to memory before it adds them.
_LONGEST_FUSED_SUM = 32


class Sampling(NamedTuple):
    """How many rows the data set has, and what share of a batch is real on average: both public."""

    data_set_rows: int
    real_share: float


@dataclasses.dataclass(frozen=True, repr=False)
class Rows:
    """The arrays of a `Batch`, for the code that makes and clips one.

    Attributes:
      data: the user's pytree.
      mask: which rows of `data` are real. Its axes lead those of every array of `data`.
      identity: two secret words for each row, from which its random draws follow.
      share: for each row, as many words as the message has.
      sampling: what is known of all batches of the plan.
    """

    data: PyTree
    mask: Array
    identity: Array
    share: Array
    sampling: Sampling

    def with_parts(self, parts: Array) -> "Rows":
        """These rows, with the shares that give them `parts`."""
        return dataclasses.replace(self, share=_added_to_first_word(parts, -self._checksums()))

    def parts(self) -> Array:
        """Each row's part of the message."""
        return _added_to_first_word(self.share, self._checksums())

    def _checksums(self) -> Array:
        """A word for each row."""
        contents, is_real = _weighted_sums(self.mask, 1), self.mask.astype(np.uint32)
        own, spills = split_spills(self.data)
        for x in jax.tree.leaves(own):
            contents = contents + _weighted_sums(_weighted_sums(x, self.mask.ndim) * is_real, 1)
        for x in jax.tree.leaves(spills):  # Rows of padding hold pieces of long documents too.
            contents = contents + _weighted_sums(x, 1)
        # An odd multiplier of the row's own, so that data which moves to another row shows.
        return contents * (self.identity[:, 0] | 1) + _weighted_sums(self.identity, 1)


def _added_to_first_word(lines: Array, words: Array) -> Array:
    if isinstance(lines, np.ndarray) and isinstance(words, np.ndarray):
        lines = lines.copy()
        lines[:, 0] += words
        return lines
    return lines + words[:, None] * np.eye(1, lines.shape[1], dtype=np.uint32)


def _weighted_sums(x: Array, kept_axes: int) -> Array:
    """The bits of the entries times 1, 3, 5 and so on, summed over all but the first axes."""
    if _is_key(x):
        x = jax.random.key_data(x)
    lines = x.reshape(*x.shape[:kept_axes], math.prod(x.shape[kept_axes:]))
    unsigned = f"uint{8 * min(x.dtype.itemsize, 4)}"
    if isinstance(lines, np.ndarray):
        return _sums_in_numpy(np.ascontiguousarray(lines).view(unsigned))
    return _sums_in_jax(lines.view(unsigned).astype(np.uint32))


def _sums_in_numpy(words: np.ndarray) -> np.ndarray:
    if words.shape[-1] == 1:  # A mask or a label, where a call would cost more than its work.
        return words[..., 0].astype(np.uint32)
    # `einsum` makes no array of the products.
    return np.einsum("...i,i", words, np.arange(1, 2 * words.shape[-1], 2, dtype=np.uint32))


def _sums_in_jax(words: jax.Array) -> jax.Array:
    """A long line is summed in short pieces first, so that no copy of the batch is made."""
    *rows, length = words.shape
    products = words * (2 * jax.lax.broadcasted_iota(np.uint32, words.shape, len(rows)) + 1)
    # On a mesh the line may be sharded, and then cannot be cut just anywhere.
    if length <= _LONGEST_FUSED_SUM or not jax.typeof(words).sharding.mesh.empty:
        return products.sum(-1, dtype=np.uint32)
    count = length // _LONGEST_FUSED_SUM
    whole, rest = jax.numpy.split(products, [count * _LONGEST_FUSED_SUM], -1)
    pieces = whole.reshape(*rows, count, _LONGEST_FUSED_SUM).sum(-1, dtype=np.uint32)
    # Without the barrier XLA would make one sum of the two again.
    pieces = jax.lax.optimization_barrier(pieces)
    return pieces.sum(-1, dtype=np.uint32) + rest.sum(-1, dtype=np.uint32)


def _is_key(x: Array) -> bool:
    return not isinstance(x, np.ndarray) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)


def computed_once(tree: PyTree) -> PyTree:
    """`tree`, in arrays that XLA writes to memory for all their readers.

    XLA may otherwise compute an array again for each reader, and round it differently each time.
    Two checksums of it would then disagree.
    """

    def through_a_branch(tree: PyTree) -> PyTree:
        # On a CPU a barrier does not keep XLA from fusing, but a branch does. The other branch is
        # never taken, and computes something only so that XLA does not merge the two.
        def other(x: jax.Array) -> jax.Array:
            return x if _is_key(x) else (x == 0).astype(x.dtype)

        always = jax.lax.optimization_barrier(np.True_)
        return jax.lax.cond(always, lambda: tree, lambda: jax.tree.map(other, tree))

    return jax.lax.platform_dependent(
        tree, cpu=through_a_branch, default=jax.lax.optimization_barrier
    )
