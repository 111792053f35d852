"""Lays many leaves out in one buffer, so that one small program compresses them all."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ROW = 1024


@dataclasses.dataclass(frozen=True)
class Layout:
    """Leaves of these shapes, end to end, each padded with zeros to whole rows of `ROW` entries."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def rows(self) -> np.ndarray:
        """How many rows each leaf has."""
        return -(-np.array(self.sizes, np.int64) // ROW)

    @property
    def size(self) -> int:
        return int(self.rows.sum()) * ROW

    @property
    def leaf_of_row(self) -> np.ndarray:
        return np.repeat(np.arange(len(self.shapes), dtype=np.int32), self.rows)

    @property
    def starts(self) -> list[int]:
        return ((np.cumsum(self.rows) - self.rows) * ROW).tolist()

    def pack(self, leaves: Sequence[jax.Array]) -> jax.Array:
        # Unlike a concatenation, this lets XLA compute each leaf straight into the buffer.
        # The barriers keep XLA from undoing that, and from holding a second copy for `unpack`.
        buffer = lax.optimization_barrier(jnp.zeros(self.size, jnp.result_type(*leaves)))
        for start, leaf in zip(self.starts, leaves, strict=True):
            buffer = lax.dynamic_update_slice(buffer, leaf.astype(buffer.dtype).ravel(), [start])
        return lax.optimization_barrier(buffer)

    def unpack(self, buffer: jax.Array) -> list[jax.Array]:
        return [
            lax.slice(buffer, [start], [start + size]).reshape(shape)
            for start, size, shape in zip(self.starts, self.sizes, self.shapes, strict=True)
        ]
