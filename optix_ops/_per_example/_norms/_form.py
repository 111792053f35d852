"""The standard form of a product: for each of G groups, `left^T right` over T rows.

Each axis of a product gets a role. For the kernel of a grouped convolution:

    layout  taps, in, (group, out)      left: patches (position, taps, group, in)
                                        right: cotangent (position, group, out)
    group: in both factors and the layout          row: position, in both factors only
    left: taps and in                              right: out

The standard form of the kernel is an array (groups, left, right), and its `Form` says how to turn
that back. Experts, if there are any, are the slowest part of the second dimension.
"""

import dataclasses
import enum
import math

import jax
import numpy as np


class Role(enum.IntEnum):
    GROUP, EXPERT, LEFT, RIGHT = range(4)


@dataclasses.dataclass(frozen=True)
class Form:
    """Where the entries of a (groups, experts * left, right) array lie in an array of `shape`."""

    shape: tuple[int, ...]
    runs: tuple[tuple[Role, int], ...]  # The role and size of each run of axes, in memory order.

    def size(self, role: Role) -> int:
        return math.prod(size for own, size in self.runs if own == role)

    @property
    def standard_shape(self) -> tuple[int, int, int]:
        groups, experts, left, right = map(self.size, Role)
        return groups, experts * left, right

    @property
    def is_standard(self) -> bool:
        """Whether the two forms differ by no more than a reshape."""
        return self._order == list(range(len(self.runs)))

    def to_standard(self, x: jax.Array) -> jax.Array:
        x = x.reshape([size for _, size in self.runs])
        return x.transpose(self._order).reshape(self.standard_shape)

    def from_standard(self, x: jax.Array) -> jax.Array:
        x = x.reshape([self.runs[i][1] for i in self._order])
        return x.transpose(np.argsort(self._order).tolist()).reshape(self.shape)

    @property
    def _order(self) -> list[int]:
        return sorted(range(len(self.runs)), key=lambda i: self.runs[i][0])
