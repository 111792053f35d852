"""Calls the function of `Batch.map` on each example by itself, and a document at its own size."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping._microbatches import zero_where_not
from optix_ops._clipping._stacks._columns import in_rows
from optix_ops._clipping._stacks._sizes import rooms_of
from optix_ops._clipping._stacks._spill import Outliers, in_pieces
from optix_ops._clipping._stacks._stack import (
    Stack,
    check_alike,
    find_stack,
    is_stack,
    map_stacks,
    resized,
)
from optix_ops._documents import is_packed
from optix_ops._per_example import per_example
from optix_ops._trees import PyTree

_NAME = "Batch.map"
# From a batch of one example, which has `Stack`s, to another, which has `Ragged`s.
Function = Callable[[PyTree], PyTree]
# The indices of some outliers among a batch's documents, and what the function makes of them.
Mapped = tuple[jax.Array, PyTree]


def map_examples(f: Function, data: PyTree, axes: int) -> PyTree:
    """`f` of each example of `data`, whose first `axes` axes count them."""
    stack = find_stack(data)
    if stack is None or stack.spill is None:
        return _map_rows(f, data, axes)
    data, outliers = Outliers.take_from(_NAME, data)
    data = jax.tree.map(lambda x: jax.lax.collapse(x, 0, axes), data)
    ordinary = tuple(size for size in stack.sizes if size <= stack.width)
    result = _map_rows(f, _with_sizes(data, ordinary), 1)
    mapped = [_map_outliers(f, data, outliers, size) for size in stack.sizes[len(ordinary) :]]
    alike = [_with_sizes(resized(new, stack.width), ordinary) for _, new in mapped]
    check_alike(_NAME, "the result of f", [result, *alike])

    def merged(node: PyTree, *nodes: PyTree) -> PyTree:
        parts = [(indices, new) for (indices, _), new in zip(mapped, nodes, strict=True)]
        if is_stack(node):
            return _with_outliers(node, parts, stack, outliers.room)
        return _unflattened(_overwritten(node, parts), stack.size.shape)

    return jax.tree.map(merged, result, *(new for _, new in mapped), is_leaf=is_stack)


def on_one(f: Function, example: PyTree, size: int, width: int) -> PyTree:
    """`f` of a batch of one document at `size`, with a `Stack` of `width` for each `Ragged`."""
    stack = find_stack(example)
    assert stack is not None

    def stacked(node: PyTree) -> PyTree:
        if not is_packed(node):
            return node
        documents = node._documents(_NAME)
        rooms = rooms_of(size, len(documents.levels))
        if len(documents) != 1 or any(np.greater(documents.rooms_for(1), rooms)):
            raise ValueError(
                f"{_NAME}: f gets one document in {size} rows, and a Ragged that it returns "
                f"must be one document with room for at most {rooms} items, got "
                f"{len(documents)} with {documents.rooms_for(1)}. Do this before plan.load."
            )
        values, lengths = in_rows(documents, np.arange(1), width)
        return Stack(
            values, lengths, stack.size, stack.sizes, documents.build, longest=stack.longest
        )

    return jax.tree.map(stacked, f(resized(example, size)), is_leaf=is_packed)


def _map_rows(f: Function, data: PyTree, axes: int) -> PyTree:
    """`map_examples` for data that lies all in its rows."""
    if axes:
        return per_example(lambda row: (_map_rows(f, row, axes - 1), []), data)[0]
    example = jax.tree.map(lambda x: x[None], data)
    stack = find_stack(example)
    if stack is None:
        return _without_batch_axis(f(example))
    results = [on_one(f, example, size, stack.width) for size in stack.sizes]
    check_alike(_NAME, "the result of f", results)
    chosen = results[0]
    for size, result in zip(stack.sizes[1:], results[1:], strict=True):
        chosen = jax.tree.map(functools.partial(jnp.where, stack.size[0] == size), result, chosen)
    return _without_batch_axis(chosen)


def _map_outliers(f: Function, data: PyTree, outliers: Outliers, size: int) -> Mapped:
    """Those of one `size`. Spare indices point past the end, where a write is dropped."""
    stack = find_stack(data)
    assert stack is not None
    count = len(stack.size)
    most = min(outliers.room // size, count)
    indices = jnp.flatnonzero(stack.size == size, size=most, fill_value=count)
    members = jax.tree.map(lambda x: x.at[indices].get(mode="clip"), data)
    return indices, _map_rows(f, _with_sizes(outliers.fetch(size, members), (size,)), 1)


def _with_outliers(stack: Stack, parts: Sequence[Mapped], like: Stack, room: int) -> Stack:
    """`stack` with the outliers in `parts`, in a spill of that `room`, where `like` has its own."""
    assert like.start is not None
    starts = [jnp.ravel(like.start).at[i].get(mode="fill", fill_value=room) for i, _ in parts]

    def end_to_end(*leaves: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(leaves[0], shape=(room, *leaves[0].shape[2:]))
        pairs = zip(starts, leaves, strict=True)
        places = [(start[:, None] + np.arange(x.shape[1])[None], x) for start, x in pairs]
        return _overwritten(zeros, places)

    spill = in_pieces(jax.tree.map(end_to_end, *(new.items for _, new in parts)), like.size.shape)
    outermost = _overwritten(
        jnp.asarray(stack.lengths[0]), [(i, new.lengths[0]) for i, new in parts]
    )
    fits = jnp.less_equal(stack.size, like.width)
    items = jax.tree.map(functools.partial(zero_where_not, fits), stack.items)
    lengths, values = _unflattened(((outermost, *items[:-1]), items[-1]), like.size.shape)
    spill = jax.tree.map(jnp.asarray, spill)
    return Stack(
        values, lengths, like.size, like.sizes, stack.build, like.start, spill, like.longest
    )


def _overwritten(x: jax.Array, parts: Sequence[Mapped]) -> jax.Array:
    for indices, new in parts:
        x = x.at[indices].set(new, mode="drop")
    return x


def _unflattened(tree: PyTree, shape: tuple[int, ...]) -> PyTree:
    return jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), tree)


def _with_sizes(tree: PyTree, sizes: tuple[int, ...]) -> PyTree:
    return map_stacks(lambda stack: dataclasses.replace(stack, sizes=sizes), tree)


def _without_batch_axis(result: PyTree) -> PyTree:
    shapes = [np.shape(x) for x in jax.tree.leaves(result)]
    if {shape[:1] for shape in shapes} != {(1,)}:
        raise ValueError(
            f"{_NAME}: f gets a batch of one example, and must return arrays whose first axis "
            f"has that length of 1, got the shapes {shapes}."
        )
    return jax.tree.map(lambda x: x[0], result)
