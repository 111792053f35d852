"""The outermost segments of a `Ragged`, for the parts that divide a batch into its examples.

A document's items lie next to each other at every level, so it is one range for each level. With
`[2, 1]` sentences a document and `[3, 1, 2]` words a sentence:

                 sentences   words
    document 0     0 to 2    0 to 4
    document 1     2 to 3    4 to 6

To take some documents is then to copy their ranges. That stays in NumPy while all is concrete,
since JAX would compile anew for every batch, and a loader's worker process has no device.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optix_ops._checks import is_traced, leaf_name
from optix_ops._trees import PyTree

# Integers or booleans: of NumPy, or of JAX where they may be traced.
Array = np.ndarray | jax.Array
# No segment of level `k` spans more than `limits[k][d]` items `d + 1` levels below it.
Limits = tuple[tuple[int, ...], ...]
# (values, a vector of lengths for each level, limits) -> a `Ragged`, unchecked
Build = Callable[[PyTree, Sequence[Array], Limits], "PackedRows"]


class PackedRows:
    """A pytree whose arrays do not have one row for each example: a `Ragged`.

    These methods are all that the other parts of the package know of it.
    """

    __slots__ = ()

    def __len__(self) -> int:
        """The number of examples."""
        raise NotImplementedError

    def _documents(self, function: str) -> "Documents":
        """Its examples, with their lengths checked in the name of `function`."""
        raise NotImplementedError

    def _shards(self) -> "tuple[jax.Array, PackedRows] | None":
        """If it is in shards: the examples of each, and a tree to cut into them along axis 0."""
        raise NotImplementedError


def is_packed(node: object) -> bool:
    return isinstance(node, PackedRows)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Documents:
    """Where each document of a `Ragged` lies.

    Attributes:
      values: the rows.
      levels: a vector of lengths for each level. The first is in the documents' own order.
      starts: for each level, each document's first item in the level below, or first row.
      counts: likewise, how many items it has there.
      limits: static bounds on all segments.
      build: makes a `Ragged` again.
    """

    values: PyTree
    levels: Sequence[Array]
    starts: Sequence[Array]
    counts: Sequence[Array]
    limits: Limits
    build: Build

    def __len__(self) -> int:
        return len(self.levels[0])

    @property
    def items(self) -> tuple[PyTree, ...]:
        """For each level, what lies below it: the lengths of the next, and last the rows."""
        return (*self.levels[1:], self.values)

    def rooms_for(self, documents: int) -> list[int]:
        """Room below each level for any that many of the documents, none taken twice."""
        items = [*map(len, self.levels[1:]), len(jax.tree.leaves(self.values)[0])]
        return [min(n, documents * limit) for n, limit in zip(items, self.limits[0], strict=True)]

    def gather(self, groups: Array, rooms: Sequence[int]) -> tuple[PyTree, list[Array]]:
        """The values and lengths of one batch for each line of `groups`, which holds indices.

        All have a leading axis of groups. Below level `k` there are `rooms[k]` items: those of the
        group's documents, and then zeros.
        """
        below = []
        for items, starts, counts, room in zip(
            self.items, self.starts, self.counts, rooms, strict=True
        ):
            source, is_real = ranges(rows_at(starts, groups), rows_at(counts, groups), room)
            below.append(rows_at(items, source, is_real))
        return below[-1], [rows_at(self.levels[0], groups), *below[:-1]]

    def regroup(self, groups: Array) -> PackedRows:
        """A `Ragged` for each line of `groups`, with every leaf joined along its first axis."""
        values, levels = merge_first_axes(self.gather(groups, self.rooms_for(groups.shape[1])))
        return self.build(values, levels, self.limits)


def count_examples(function: str, batch: PyTree) -> int:
    """The length of the leading axis, which all leaves must share. A `Ragged` has its `len`."""
    shapes = {
        leaf_name(path): (len(x),) if is_packed(x) else np.shape(x)
        for path, x in jax.tree.leaves_with_path(batch, is_packed)
    }
    sizes = {shape[:1] for shape in shapes.values()}
    if len(sizes) != 1 or () in sizes:
        raise ValueError(
            f"{function}: the leaves of the batch must share a leading axis of examples, got the "
            f"shapes {shapes}. Give every array one row for each example, and pad where examples "
            "differ in size. What is not data, such as a flag, does not belong in the batch."
        )
    return sizes.pop()[0]


def divide(function: str, batch: PyTree, workers: int) -> PyTree:
    """`batch` such that an even cut of every leaf's first axis gives each worker its examples.

    They are consecutive, unless a `Ragged` was packed in one shard for each worker. Then it stays
    as it is, and all else follows its order.
    """
    examples = count_examples(function, batch)
    leaves, structure = jax.tree.flatten(batch, is_packed)
    # The first `Ragged` that has a shard for each worker leads, and decides the groups.
    groups, leader = np.arange(examples).reshape(workers, -1), None
    for i, leaf in enumerate(leaves):
        if is_packed(leaf) and (shards := leaf._shards()) and len(shards[0]) == workers:
            leaf._documents(function)  # For its checks.
            (groups, leaves[i]), leader = shards, i
            break

    def divided(leaf: PyTree) -> PyTree:
        if not is_packed(leaf):
            return leaf if leader is None else rows_at(leaf, groups.reshape(examples))
        return leaf._documents(function).regroup(groups)

    leaves = [x if i == leader else divided(x) for i, x in enumerate(leaves)]
    return jax.tree.unflatten(structure, leaves)


def slice_examples(function: str, batch: PyTree, start: jax.Array | int, count: int) -> PyTree:
    """`count` consecutive examples of `batch`. `start` may be traced."""

    def sliced(leaf: PyTree) -> PyTree:
        if is_packed(leaf):
            return leaf._documents(function).regroup(start + np.arange(count)[None])
        return jax.lax.dynamic_slice_in_dim(leaf, start, count)

    return jax.tree.map(sliced, batch, is_leaf=is_packed)


def merge_first_axes(tree: PyTree) -> PyTree:
    """Makes one axis of the first two."""
    return jax.tree.map(lambda x: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]), tree)


def ranges(starts: Array, counts: Array, room: int) -> tuple[Array, Array]:
    """Each line's ranges end to end, and where they reach: 5 to 7 and 0 to 1 give 5, 6, 0."""
    position = np.arange(room)[None]
    is_real = position < counts.sum(1, keepdims=True)
    shifts = starts - (counts.cumsum(1) - counts)  # From a place in the result to its source.
    if is_traced(shifts):
        repeat = jax.vmap(lambda shift, count: jnp.repeat(shift, count, total_repeat_length=room))
        return position + repeat(shifts, counts), is_real
    shift = np.zeros(is_real.shape, np.int64)
    shift[is_real] = np.repeat(shifts.ravel(), counts.ravel())
    return position + shift, is_real


def rows_at(tree: PyTree, index: Array, keep: Array | None = None) -> PyTree:
    """The rows of each leaf at `index`, and zeros where `keep` is false. In NumPy if possible."""

    def leaf(x: Array) -> Array:
        shape = index.shape + x.shape[1:]
        if fits_numpy(x) and fits_numpy(index):
            if keep is None:
                return np.asarray(x)[np.asarray(index)]
            rows = np.zeros(shape, x.dtype)
            rows[keep] = np.asarray(x)[index[keep]]
            return rows
        x = replicated(x)
        zeros = jnp.zeros_like(x, shape=shape)
        taken = x.at[replicated(index)].get(mode="clip") if len(x) else zeros
        if keep is None:
            return taken
        return jnp.where(jnp.expand_dims(keep, range(keep.ndim, len(shape))), taken, zeros)

    return jax.tree.map(leaf, tree)


def fits_numpy(array: Array) -> bool:
    """Whether NumPy can read it."""
    return not isinstance(array, jax.Array) or not (
        is_traced(array)
        or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
        or not array.is_fully_addressable
    )


def replicated(x: Array) -> jax.Array:
    """`x` whole on every device, if its type says otherwise. JAX does not index such an array."""
    sharding = jax.typeof(x).sharding
    if not any(sharding.spec):
        return jnp.asarray(x)
    return jax.sharding.reshard(x, NamedSharding(sharding.mesh, PartitionSpec()))
