"""Sums over segments that stay accurate however long a segment is.

A scatter adds one row after another, and two million times 0.1 then gives 197,000 in float32. So a
long segment is added up in stages. Each stage cuts the rows into blocks, and gives each segment a
row for every block that it touches: segment `s` has row `s + b` for block `b`. With blocks of 4:

    rows      a a a a | a a b b | b          edges 0, 6, 9
    partial   a         a   b     b          edges 0, 2, 4

`spread` is the transpose, in the same stages, since its gradient is such a sum.
"""

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops.ragged._rows import owners, take_rows

_BLOCK = 128
# So many float32 terms are off by a few parts in a million, and most sequences are shorter.
_LONGEST_IN_ONE_GO = 512


def count_stages(longest: int) -> int:
    """The stages of blocks that segments of up to `longest` rows need before their last sum."""
    return 0 if longest <= _LONGEST_IN_ONE_GO else 1 + count_stages(longest // _BLOCK + 2)


def add_up(x: jax.Array, edges: jax.Array, stages: int) -> jax.Array:
    """Each segment's sum. Padding belongs to a segment past the end, so it is dropped."""
    if not stages:
        return jax.ops.segment_sum(
            x, owners(edges, len(x)), len(edges) - 1, indices_are_sorted=True
        )
    target, partial_edges, size = _blocks(edges, len(x))
    partial = jax.ops.segment_sum(x, target, size, indices_are_sorted=True)
    return add_up(partial, partial_edges, stages - 1)


def spread(x: jax.Array, edges: jax.Array, rows: int, stages: int) -> jax.Array:
    """Each segment's row of `x` in all its places, and zeros as padding."""
    if not stages:
        segment = owners(edges, rows)
        return take_rows(x, segment, segment < len(edges) - 1)
    source, partial_edges, size = _blocks(edges, rows)
    return take_rows(spread(x, partial_edges, size, stages - 1), source)


def _blocks(edges: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, int]:
    """Each row's partial sum, the segments' edges among those, and their number."""
    target = owners(edges, rows) + jnp.arange(rows, dtype=np.int32) // _BLOCK
    partial_edges = edges // _BLOCK + jnp.arange(len(edges), dtype=np.int32)
    return target, partial_edges, len(edges) + rows // _BLOCK
