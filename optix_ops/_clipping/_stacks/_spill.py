"""Cuts the outliers of a batch into a `Spill`, and reads each of them back at its own size."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping._stacks._sizes import rooms_of
from optix_ops._clipping._stacks._stack import (
    Spill,
    Stack,
    find_stack,
    map_stacks,
    resized,
    stacks_in,
)
from optix_ops._documents import Array, rows_at
from optix_ops._trees import PyTree

# From some examples to the same with all of their documents in their rows, at one size.
Fetch = Callable[[PyTree], PyTree]


def in_pieces(items: Sequence[PyTree], shape: tuple[int, ...]) -> Spill:
    """The `Spill` of outliers that lie end to end in `items`, for a batch of that `shape`."""
    pieces = math.prod(shape)
    cut = jax.tree.map(lambda x: x.reshape(*shape, len(x) // pieces, *x.shape[1:]), tuple(items))
    return Spill(cut, np.arange(pieces, dtype=np.int32).reshape(shape), pieces)


def split_spills(tree: PyTree) -> tuple[PyTree, list[Spill]]:
    """`tree` with only what belongs to each row's own example, and the spills that it had."""
    spills = [stack.spill for stack in stacks_in(tree) if stack.spill is not None]
    return map_stacks(lambda stack: dataclasses.replace(stack, spill=None), tree), spills


def without_outliers(tree: PyTree) -> PyTree:
    """`tree` in the structure of a batch that has none. Each leaves its size and its length."""
    return map_stacks(lambda stack: stack.with_items(stack.items), tree)


def holds_outlier(tree: PyTree) -> np.ndarray:
    """For each example of a concrete `tree`, whether it has an outlier. It may have no `Stack`."""
    stack = find_stack(tree)
    if stack is None:
        return np.array(False)
    return np.array((np.asarray(stack.size) > stack.width).reshape(len(stack.size), -1).any(1))


@dataclasses.dataclass(frozen=True)
class Outliers:
    """For each `Stack` of a batch, the items of its `Spill`, end to end again."""

    items: Sequence[tuple[PyTree, ...]]

    @classmethod
    def take_from(cls, function: str, tree: PyTree) -> tuple[PyTree, "Outliers"]:
        """`tree` in a form that can be cut into rows, and its outliers."""
        rest, spills = split_spills(tree)
        return rest, cls([_joined(function, spill) for spill in spills])

    @property
    def room(self) -> int:
        """A bound on the sum of their sizes."""
        return len(jax.tree.leaves(self.items)[0])

    def fetch(self, size: int, examples: PyTree) -> PyTree:
        """`examples`, which come from `take_from`, with all of their documents at `size`."""
        spills = iter(self.items)

        def whole(stack: Stack) -> Stack:
            assert stack.start is not None
            is_outlier, items = (stack.size > stack.width)[..., None], []
            rooms = rooms_of(size, len(stack.lengths))
            in_rows = resized(stack, size).items
            for room, in_row, spilled in zip(rooms, in_rows, next(spills), strict=True):
                # A person's smaller outlier is fetched at the size of their largest. What follows
                # it in the spill is another's.
                offsets = jnp.expand_dims(jnp.arange(room), range(stack.size.ndim))
                is_own = offsets < stack.size[..., None]
                own = rows_at(spilled, stack.start[..., None] + offsets, is_own)
                items.append(jax.tree.map(functools.partial(_where, is_outlier), own, in_row))
            return stack.with_items(items)

        return map_stacks(whole, examples)


def _joined(function: str, spill: Spill) -> tuple[PyTree, ...]:
    if spill.place.size != spill.pieces:
        raise ValueError(
            f"{function}: this Batch holds a document that is far longer than the rest, and is "
            f"spread over all of its {spill.pieces} rows, so it cannot be cut or padded. Got "
            f"{spill.place.size} rows. Pass it whole: microbatch_size bounds the memory, and "
            "jax.jit shards it without shard_map. On several hosts, join their rows first. Or "
            "shorten the longest documents before plan.load."
        )
    axes, order = spill.place.ndim, jnp.argsort(spill.place.ravel())

    def joined(x: jax.Array) -> jax.Array:
        return jax.lax.collapse(jax.lax.collapse(x, 0, axes)[order], 0, 2)

    return tuple(jax.tree.map(joined, spill.items))


def _where(condition: Array, x: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.where(jnp.expand_dims(condition, range(condition.ndim, x.ndim)), x, y)
