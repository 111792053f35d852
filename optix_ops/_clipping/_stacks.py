"""Examples that are documents: the outermost segments of a `Ragged`.

Each document is packed into a row of its own, so that it can be clipped as any example is. The rows
are as wide as the longest document needs, and that width must not reach the loss. A loss may depend
on shapes, as `xs.values.mean()` does, and one long document would then change the gradient of
every other. So each document has a *size*: the first of 32, 64, 128 and so on that holds it. The
loss gets it in arrays of that size, which nothing but the document itself has decided:

    words     70  9  40  20  33
    size     128 32  64  32  64      three programs, run on 1, 2 and 2 documents

That also skips most of the padding. Which sizes occur decides only which programs are compiled.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced
from optix_ops._clipping._microbatches import OnRows, Sums, in_microbatches, zero_where_not
from optix_ops._documents import Array, Build, Documents, is_packed, merge_first_axes, rows_at
from optix_ops._trees import PyTree
from optix_ops._varying import count_devices

# Each size is compiled by itself, and smaller ones would save too little work to repay that.
_SMALLEST = 32
# A document has a quarter of the room at each level further out: size 32 holds 32 words in up to 8
# sentences. One with shorter sentences takes a larger size. The data's own ratio would be private.
_ROWS_A_PIECE = 4
# Documents of one size are taken in pieces, of which the last is partly wasted. These are the
# fastest of the values tried with benchmarks/private_documents.py.
_ROWS_AT_ONCE, _FEWEST_AT_ONCE = 1024, 4


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stack:
    """What a `Ragged` becomes in a `Batch`. Every array has the leading axes of the examples.

    Attributes:
      values: each document's rows, and then zeros.
      lengths: for each level, each document's lengths, and then zeros. The first has one entry.
      size: each document's size. The `Stack`s of one batch agree on it.
      sizes: those that may occur, in rising order.
      build: makes a `Ragged`.
    """

    values: PyTree
    lengths: tuple[Array, ...]
    size: Array
    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    build: Build = dataclasses.field(metadata={"static": True}, repr=False)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Column:
    """The documents of one `Ragged` in a tree of data, with the fields of a `Stack` for all."""

    documents: Documents
    size: Array
    sizes: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.documents)

    def stack(self, indices: Array) -> Stack:
        rooms = _rooms(self.sizes[-1], len(self.documents.levels))
        values, lengths = self.documents.gather(indices[:, None], rooms)
        size = rows_at(self.size, indices)
        return Stack(values, tuple(lengths), size, self.sizes, self.documents.build)


def with_columns(function: str, leaves: Sequence[PyTree]) -> list[PyTree]:
    """`leaves`, with a `Column` for each `Ragged`. An example's size is its largest document's."""
    found = {i: leaf._documents(function) for i, leaf in enumerate(leaves) if is_packed(leaf)}
    if not found:
        return list(leaves)
    if len(counts := {len(documents) for documents in found.values()}) > 1:
        raise ValueError(
            f"{function}: every Ragged must have one outermost segment for each example, got "
            f"{' and '.join(map(str, sorted(counts)))} segments."
        )
    size, sizes = _choose_sizes(list(found.values()))
    return [Column(found[i], size, sizes) if i in found else leaf for i, leaf in enumerate(leaves)]


def _choose_sizes(columns: Sequence[Documents]) -> tuple[Array, tuple[int, ...]]:
    """The size of each example, and the sizes that may occur."""
    needs = [need for documents in columns for need in _needs(documents.counts)]
    if any(map(is_traced, needs)):  # Any size may occur that the static limits allow.
        ladder = _sizes_up_to(max(max(_needs(documents.rooms_for(1))) for documents in columns))
        place = jnp.searchsorted(ladder, functools.reduce(jnp.maximum, needs))
        return jnp.take(ladder, place, mode="clip"), tuple(ladder.tolist())
    need = np.max(needs, axis=0)
    ladder = _sizes_up_to(need.max(initial=0))
    size = ladder[np.searchsorted(ladder, need)]
    return size, tuple(np.unique(size).tolist()) or (_SMALLEST,)


def _sizes_up_to(need: int) -> np.ndarray:
    """The sizes up to the first that is at least `need`: 32, 64 and 128 for 70."""
    sizes = [_SMALLEST]
    while sizes[-1] < need:
        sizes.append(2 * sizes[-1])
    return np.array(sizes, np.int32)


def with_stacks(function: str, batch: PyTree) -> PyTree:
    """`batch`, with a `Stack` for each `Ragged`."""
    leaves, structure = jax.tree.flatten(batch, is_packed)
    columns = with_columns(function, leaves)
    stacks = [x.stack(np.arange(len(x))) if isinstance(x, Column) else x for x in columns]
    return jax.tree.unflatten(structure, stacks)


def with_raggeds(batch: PyTree) -> PyTree:
    """`batch` as a loss takes it, with a `Ragged` for each `Stack`."""

    def ragged(stack: Stack) -> PyTree:
        rooms = [level.shape[1] for level in (*stack.lengths[1:], jax.tree.leaves(stack.values)[0])]
        limits = tuple(tuple(rooms[k:]) for k in range(len(rooms)))
        count = len(stack.size)
        values, levels = merge_first_axes((stack.values, stack.lengths))
        if count > 1:  # Close the gaps between the documents.
            starts = [np.arange(count) * room for room in rooms]
            counts = [level.sum(1) for level in stack.lengths]
            documents = Documents(values, levels, starts, counts, limits, stack.build)
            return documents.regroup(np.arange(count)[None])
        return stack.build(values, levels, limits)

    return _map_stacks(ragged, batch)


def find_stack(tree: PyTree) -> Stack | None:
    """Any of the `Stack`s in `tree`, for the sizes that they share."""
    return next(filter(_is_stack, jax.tree.leaves(tree, _is_stack)), None)


def at_smallest_size(batch: PyTree) -> PyTree:
    """`batch` in shapes that no document has decided, for learning about the loss by tracing it."""
    return _resized(batch, _SMALLEST)


def piece_size(size: int, documents_each: int) -> int:
    """How many examples to take at once, if each has that many documents of that size."""
    return max(max(_ROWS_AT_ONCE // size, _FEWEST_AT_ONCE) // documents_each, 1)


def size_by_size(
    function: str,
    on_rows: OnRows,
    examples: PyTree,
    mask: jax.Array,
    at_once: Callable[[int], int],
    sums_like: Sums,
) -> tuple[PyTree, Sums]:
    """`in_microbatches` for examples that hold a `Stack`, each cut to its own size."""
    stack = find_stack(examples)
    assert stack is not None
    # A person has the size of their largest document.
    own_size = jnp.max(stack.size, axis=tuple(range(1, stack.size.ndim)))
    shards = math.gcd(len(mask), count_devices(examples))
    results, sums = [], []
    for size in stack.sizes:
        is_member = mask & (own_size == size)
        # Members come first on each device, so that the pieces after them are skipped.
        order = jnp.argsort(~is_member.reshape(shards, len(mask) // shards))
        members, is_real = _reordered((_resized(examples, size), is_member), order)
        members = jax.tree.map(functools.partial(zero_where_not, is_real), members)
        result, total = in_microbatches(on_rows, members, is_real, at_once(size), sums_like)
        results.append(_reordered(result, jnp.argsort(order)))
        sums.append(total)
    _check_alike(function, "the aux of the loss", results)
    return _add(results), _add(sums)


def map_example(f: Callable[[PyTree], PyTree], example: PyTree) -> PyTree:
    """`f` on a batch of one example, whose `Stack`s are cut to its own size.

    Each `Ragged` that `f` returns becomes a `Stack`.
    """
    stack = find_stack(example)
    if stack is None:
        return f(example)

    def at_size(size: int) -> PyTree:
        def stacked(node: PyTree) -> PyTree:
            if not is_packed(node):
                return node
            documents = node._documents("Batch.map")
            rooms = _rooms(size, len(documents.levels))
            if len(documents) != 1 or any(np.greater(documents.rooms_for(1), rooms)):
                raise ValueError(
                    f"Batch.map: f gets one document in {size} rows, and a Ragged that it returns "
                    f"must be one document with room for at most {rooms} items, got "
                    f"{len(documents)} with {documents.rooms_for(1)}. Do this before plan.load."
                )
            return Column(documents, stack.size, stack.sizes).stack(np.arange(1))

        return jax.tree.map(stacked, f(_resized(example, size)), is_leaf=is_packed)

    results = [at_size(size) for size in stack.sizes]
    _check_alike("Batch.map", "the result of f", results)
    chosen = results[0]
    for size, result in zip(stack.sizes[1:], results[1:], strict=True):
        chosen = jax.tree.map(functools.partial(jnp.where, stack.size[0] == size), result, chosen)
    return chosen


def _rooms(size: int, depth: int) -> list[int]:
    """The room below each level, for a document of that size."""
    return [max(size // _ROWS_A_PIECE**above, 1) for above in reversed(range(depth))]


def _needs(counts: Sequence[PyTree]) -> list[PyTree]:
    """The size that so many items below each level call for: the inverse of `_rooms`."""
    return [count * _ROWS_A_PIECE**above for above, count in enumerate(reversed(counts))]


def _resized(tree: PyTree, size: int) -> PyTree:
    """`tree`, with every `Stack` cut to the rooms of `size`."""

    def resized(stack: Stack) -> Stack:
        def cut(room: int, x: Array) -> jax.Array:
            return jax.lax.slice_in_dim(x, 0, room, axis=stack.size.ndim)

        rooms = _rooms(size, len(stack.lengths))
        values = jax.tree.map(functools.partial(cut, rooms[-1]), stack.values)
        lengths = tuple(map(cut, [1, *rooms[:-1]], stack.lengths))
        return dataclasses.replace(stack, values=values, lengths=lengths)

    return _map_stacks(resized, tree)


def _reordered(tree: PyTree, order: jax.Array) -> PyTree:
    """The rows of each device in its line of `order`. None leaves its device."""

    def leaf(x: jax.Array) -> jax.Array:
        by_device = x.reshape(*order.shape, *x.shape[1:])
        return merge_first_axes(jax.vmap(lambda rows, index: rows[index])(by_device, order))

    return jax.tree.map(leaf, tree)


def _add(trees: Sequence[PyTree]) -> PyTree:
    """Their sum. A row's results are zero at every size but its own."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return a | b if a.dtype == bool else a + b

    return jax.tree.map(lambda *leaves: functools.reduce(add, leaves), *trees)


def _check_alike(function: str, name: str, results: Sequence[PyTree]) -> None:
    shapes = [jax.tree.map(lambda x: str(np.shape(x)[1:]), result) for result in results]
    if len({(jax.tree.structure(x), *jax.tree.leaves(x)) for x in shapes}) > 1:
        raise ValueError(
            f"{function}: {name} must have one shape for documents of all sizes, got {shapes[0]} "
            f"and {shapes[-1]}. Reduce it with ragged.pool, or pad it with "
            "ragged.to_padded(xs, max_lengths=...)."
        )


def _is_stack(node: object) -> bool:
    return isinstance(node, Stack)


def _map_stacks(f: Callable[[Stack], PyTree], tree: PyTree) -> PyTree:
    return jax.tree.map(lambda node: f(node) if _is_stack(node) else node, tree, is_leaf=_is_stack)
