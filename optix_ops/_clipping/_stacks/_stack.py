"""What a `Ragged` becomes in a `Batch`, and the way back."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping._stacks._sizes import SMALLEST, rooms_of
from optix_ops._documents import Array, Build, Documents, merge_first_axes
from optix_ops._trees import PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Spill:
    """The outliers of a `Stack`, end to end, and cut into one piece for each row of the batch.

    So every array has the batch's leading axes, and is sharded as the others are. A row's piece has
    nothing to do with its own document, and rows of padding have pieces too. With two outliers of
    size 4, in a batch of four rows:

        row           0     1     2     3
        document      .   abc     .  wxyz
        start         0     0     4     4
        piece        ab    c0    wx    yz

    Attributes:
      items: for each level, what lies below it: the lengths of the next level, and last the values.
        At every level an outlier takes as many places as its size, and those it leaves are zeros.
      place: the number of each row's piece, which keeps its meaning if the rows are reordered.
      pieces: how many there are in the whole batch.
    """

    items: tuple[PyTree, ...]
    place: Array
    pieces: int = dataclasses.field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """The documents of a batch. Every array has the leading axes of the examples.

    Attributes:
      values: each document's rows, and then zeros. An outlier has only zeros.
      lengths: for each level, each document's lengths, likewise. The first has one entry, which an
        outlier has too.
      size: each document's size. The `Stack`s of one batch agree on it.
      sizes: those that may occur, in rising order.
      build: makes a `Ragged`.
      start: if the batch has outliers, where each begins in the spill.
      spill: those outliers.
      longest: that of `Sizes`. It decides only whether a model is too short for the data.
    """

    values: PyTree
    lengths: tuple[Array, ...]
    size: Array
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    build: Build = dataclasses.field(metadata={"static": True}, repr=False)
    start: Array | None = None
    spill: Spill | None = None
    longest: int | None = dataclasses.field(default=None, metadata={"static": True}, repr=False)

    @property
    def items(self) -> tuple[PyTree, ...]:
        """For each level, what lies below it."""
        return (*self.lengths[1:], self.values)

    @property
    def width(self) -> int:
        """The largest size that a row holds."""
        return int(jax.tree.leaves(self.values)[0].shape[self.size.ndim])

    def with_items(self, items: Sequence[PyTree]) -> "Stack":
        """A `Stack` whose rows hold all of its documents, as these `items`."""
        lengths = (self.lengths[0], *items[:-1])
        return dataclasses.replace(self, values=items[-1], lengths=lengths, start=None, spill=None)


def with_raggeds(batch: PyTree) -> PyTree:
    """`batch` as a loss takes it, with a `Ragged` for each `Stack`. It must have no outlier."""

    def ragged(stack: Stack) -> PyTree:
        rooms = [jax.tree.leaves(items)[0].shape[1] for items in stack.items]
        limits = tuple(tuple(rooms[k:]) for k in range(len(rooms)))
        count = len(stack.size)
        values, levels = merge_first_axes((stack.values, stack.lengths))
        if count > 1:  # Close the gaps between the documents.
            starts = [np.arange(count) * room for room in rooms]
            counts = [level.sum(1) for level in stack.lengths]
            documents = Documents(values, levels, starts, counts, limits, stack.build)
            return documents.regroup(np.arange(count)[None])
        return stack.build(values, levels, limits)

    return map_stacks(ragged, batch)


def at_smallest_size(batch: PyTree) -> PyTree:
    """`batch` in shapes that no document has decided, for learning about the loss by tracing it."""
    return resized(batch, SMALLEST)


def resized(tree: PyTree, size: int) -> PyTree:
    """`tree`, with the rows of every `Stack` cut or padded to the rooms of `size`, and no spill."""

    def resized(stack: Stack) -> Stack:
        axis = stack.size.ndim

        def fitted(room: int, x: Array) -> jax.Array:
            if room <= x.shape[axis]:
                return jax.lax.slice_in_dim(x, 0, room, axis=axis)
            zeros = jnp.zeros_like(x, shape=(*x.shape[:axis], room, *x.shape[axis + 1 :]))
            return jax.lax.dynamic_update_slice_in_dim(zeros, x, 0, axis)

        pairs = zip(rooms_of(size, len(stack.lengths)), stack.items, strict=True)
        return stack.with_items([jax.tree.map(functools.partial(fitted, n), x) for n, x in pairs])

    return map_stacks(resized, tree)


def check_alike(function: str, name: str, results: Sequence[PyTree]) -> None:
    """`results` come from documents of several sizes, and must fit into one array."""
    shapes = [jax.tree.map(lambda x: str(np.shape(x)[1:]), result) for result in results]
    if len({(jax.tree.structure(x), *jax.tree.leaves(x)) for x in shapes}) > 1:
        raise ValueError(
            f"{function}: {name} must have one shape for documents of all sizes, got {shapes[0]} "
            f"and {shapes[-1]}. Reduce it with ragged.pool, or pad it with "
            "ragged.to_padded(xs, max_lengths=...)."
        )


def is_stack(node: object) -> bool:
    return isinstance(node, Stack)


def stacks_in(tree: PyTree) -> list[Stack]:
    return list(filter(is_stack, jax.tree.leaves(tree, is_stack)))


def find_stack(tree: PyTree) -> Stack | None:
    """Any of the `Stack`s in `tree`, for the sizes that they share."""
    return next(iter(stacks_in(tree)), None)


def map_stacks(f: Callable[[Stack], PyTree], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda node: f(node) if is_stack(node) else node, tree, is_leaf=is_stack)
