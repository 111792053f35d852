"""Leaves of one shape as one array, so that a round compiles once for all layers of a model.

XLA takes some milliseconds for each kernel of a program, even if it has compiled the same before.
Stacking takes no kernel for a leaf, and unstacking is fused into whatever reads the leaf. The
leaves (kernel, bias, kernel, bias) make two stacks, with the `members` (0, 2) and (1, 3).
"""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from optix_ops._splitting import hidden_range

# A stack is a copy. With at most 32 MB, the largest leaves of a large model are never copied.
_MOST_ENTRIES = 2**23


@dataclasses.dataclass(frozen=True)
class Stacks:
    members: tuple[tuple[int, ...], ...]

    @classmethod
    def of(
        cls,
        leaves: Sequence[jax.Array],
        dtypes: Sequence[np.dtype],
        may_join: Callable[[jax.Array], bool],
    ) -> "Stacks":
        """Leaves are alike if they have one shape, and the user keeps them in one dtype."""
        alike = collections.defaultdict(list)
        for i, x in enumerate(leaves):
            alike[(x.shape, dtypes[i]) if may_join(x) else i].append(i)
        members = []
        for same in alike.values():
            height = max(1, _MOST_ENTRIES // max(leaves[same[0]].size, 1))
            members += [tuple(same[i : i + height]) for i in range(0, len(same), height)]
        return cls(tuple(members))

    def stack(self, leaves: Sequence[jax.Array | None]) -> list[jax.Array]:
        """Leaves that are `None` give `None`."""

        def stacked(*arrays: jax.Array) -> jax.Array:
            if len(arrays) == 1:
                return arrays[0][None]
            # End to end, which needs no reshape of each. The barrier keeps XLA from fusing all of
            # them into each kernel that reads the stack.
            joined = lax.concatenate([x if x.ndim else x[None] for x in arrays], 0)
            return lax.optimization_barrier(joined).reshape(len(arrays), *arrays[0].shape)

        return [jax.tree.map(stacked, *(leaves[i] for i in own)) for own in self.members]

    def unstack(self, stacks: Sequence[jax.Array | None], unknown: jax.Array) -> list[jax.Array]:
        """The inverse of `stack`. `unknown` is a flag that XLA cannot know when it compiles."""
        places, leaves = hidden_range(max(map(len, self.members), default=0), unknown), {}
        for own, stack in zip(self.members, stacks, strict=True):
            for i, place in zip(own, places, strict=False):
                leaves[i] = None if stack is None else _row(stack, place)
        return [leaves[i] for i in sorted(leaves)]  # type: ignore[misc]

    def by_stack(self, by_leaf: jax.Array) -> list[jax.Array]:
        """From a vector with a number for each leaf, one such for each stack."""
        return [by_leaf[np.array(own)] for own in self.members]

    def by_leaf(self, by_stack: Sequence[jax.Array]) -> jax.Array:
        order = np.array(list(itertools.chain(*self.members)), int)
        vectors = [x.astype(np.float32) for x in by_stack]
        return jnp.concatenate([jnp.zeros(0, np.float32), *vectors])[np.argsort(order)]


@jax.jit
def _row(stack: jax.Array, place: jax.Array) -> jax.Array:
    if len(stack) == 1:
        return lax.squeeze(stack, [0])
    return lax.dynamic_index_in_dim(stack, place, keepdims=False, allow_negative_indices=False)
