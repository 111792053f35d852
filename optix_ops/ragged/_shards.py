"""A `Ragged` in shards: whole documents, dealt so that each device has about as many rows.

The shards lie one after the other in `values`, each with its own padding, so that cutting every
leaf along its first axis gives each device one. Dealing changes the documents' places, which
`lengths.order` records. Documents of 5, 4, 2 and 1 rows in two shards:

    order     [[0, 3], [1, 2]]
    lengths   [[5, 1], [4, 2]]

An operation runs on each shard under `vmap`. What has one row a document is dealt on the way in
and put back on the way out, so the caller sees only the order of the batch.
"""

import heapq
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from optix_ops._documents import fits_numpy, merge_first_axes, replicated, rows_at
from optix_ops._trees import PyTree
from optix_ops.ragged._cells import keys_for
from optix_ops.ragged._lengths import Lengths, count_shards
from optix_ops.ragged._ragged import Ragged, unchecked
from optix_ops.ragged._rows import count_rows

# (one shard, its rows of an argument that has one a segment, its key) -> Raggeds and plain arrays
OnShard = Callable[[Ragged, PyTree, jax.Array | None], PyTree]


def balance(rows: np.ndarray, shards: int) -> np.ndarray:
    """The `order` of documents with that many rows. Every shard gets the same number of them.

    From the longest down, each goes to the lightest shard that has a place left (Graham, SIAM
    Journal on Applied Mathematics, 1969).
    """
    members: list[list[int]] = [[] for _ in range(shards)]
    loads = [(0, shard) for shard in range(shards)]
    for document in np.argsort(-rows, kind="stable").tolist():
        load, shard = heapq.heappop(loads)
        members[shard].append(document)
        if len(members[shard]) < len(rows) // shards:
            heapq.heappush(loads, (load + int(rows[document]), shard))
    return np.sort(np.array(members, np.int32))


def is_sharded(xs: object) -> bool:
    return isinstance(xs, Ragged) and xs.lengths.shards is not None


def joined(function: str, xs: Ragged) -> Ragged:
    """The same documents with no shards."""
    whole = xs._documents(function).regroup(np.arange(len(xs))[None])
    assert isinstance(whole, Ragged)
    return whole


def over_shards(
    function: str,
    on_shard: OnShard,
    xs: Ragged,
    level: int,
    per_segment: PyTree = None,
    key: jax.Array | None = None,
    *,
    calls_cells: bool = False,
) -> PyTree:
    """`on_shard` on every shard of `xs`, with results as if on the whole batch.

    Args:
        function: The public function at work, for messages.
        on_shard: The operation. Plain arrays among its results have one row a document.
        xs: The batch.
        level: The level of `per_segment`.
        per_segment: `None`, or an argument with one row for each segment of `level`.
        key: `None`, or a key, of which each shard gets its own.
        calls_cells: Whether `on_shard` may create parameters, which `vmap` would trap.
    """
    order, shards = xs.lengths.order, xs.lengths.shards
    assert shards is not None
    arguments = (
        _stacked(function, xs),
        _dealt(function, per_segment, xs, level),
        keys_for(key, shards),
    )
    if calls_cells:
        on_shard(*jax.tree.map(lambda x: replicated(x)[0], arguments))
    on_all, arguments = jax.vmap(on_shard), _sharded_alike(arguments)
    along = jax.typeof(arguments[0].lengths[0]).sharding
    if along.spec[0] and not calls_cells:
        # JAX cannot give explicit types to a mapped loop whose length differs between shards. A
        # cell must stay where its weights are typed.
        by_shard = NamedSharding(along.mesh, PartitionSpec(along.spec[0]))
        on_all = jax.sharding.auto_axes(
            on_all, axes=along.mesh.explicit_axes, out_sharding=by_shard
        )
    results = on_all(*arguments)

    def whole(result: PyTree) -> PyTree:
        if isinstance(result, Ragged):
            lengths = Lengths(result.lengths, result.lengths.limits, order, shards, xs.lengths.seal)
            return unchecked(merge_first_axes(result.values), lengths)
        return replicated(merge_first_axes(result))[jnp.argsort(replicated(order).ravel())]

    return jax.tree.map(whole, results, is_leaf=lambda node: isinstance(node, Ragged))


def together(function: str, operation: Callable[..., Ragged], xs: Sequence[Ragged]) -> Ragged:
    """`operation(*xs)` on arguments with no shards. The result is dealt as the first one is."""
    first, *others = xs
    for other in xs:
        if not isinstance(other, Ragged):
            raise TypeError(
                f"{function}: all sequences must be a Ragged, got {type(other).__name__}. "
                "Build one with pack, from_padded or Ragged(values, lengths)."
            )
    if not is_sharded(first):
        return operation(*(joined(function, x) if is_sharded(x) else x for x in xs))
    return over_shards(
        function, lambda shard, own, _: operation(shard, *own), first, 0, _Others(others)
    )


class _Others(list[Ragged]):
    """Further arguments with the same documents, which a list of rows must not be taken for."""


def _stacked(function: str, xs: Ragged) -> Ragged:
    """`xs` with a leading axis of shards on every leaf."""
    rows = count_rows(function, "values", xs.values)
    shards = count_shards(function, xs.lengths, rows)
    values = jax.tree.map(lambda x: x.reshape(shards, rows // shards, *x.shape[1:]), xs.values)
    return unchecked(values, Lengths(xs.lengths, xs.lengths.limits, seal=xs.lengths.seal))


def _stacked_like(function: str, other: Ragged, xs: Ragged) -> Ragged:
    """`_stacked(other)`, with each document in the shard and place that it has in `xs`.

    `pack` deals by length, so a source and its target are dealt differently.
    """
    order = xs.lengths.order
    if len(other) != len(xs):
        raise ValueError(
            f"{function}: the arguments must have the same number of documents, got {len(xs)} "
            f"and {len(other)}."
        )
    own = other.lengths.order
    is_known = own is not None and fits_numpy(own) and fits_numpy(order)
    if own is order or (is_known and np.array_equal(own, order)):
        return _stacked(function, other)
    documents = other._documents(function)
    values, levels = documents.gather(order, documents.rooms_for(order.shape[1]))
    return unchecked(values, Lengths(levels, documents.limits))


def _dealt(function: str, per_segment: PyTree, xs: Ragged, level: int) -> PyTree:
    """An argument that has one row a segment, with a leading axis of shards."""
    if per_segment is None:
        return None
    if isinstance(per_segment, Ragged):
        return _stacked_like(function, per_segment, xs)
    if isinstance(per_segment, _Others):
        return [_stacked_like(function, other, xs) for other in per_segment]
    if level not in (0, -len(xs.lengths)):
        raise ValueError(
            f"{function}: the Ragged is in shards, so the rows for its segments must be what pool "
            "or scan returns for it at the same level. Only level 0 takes plain arrays."
        )
    if (rows := count_rows(function, "the rows for the segments", per_segment)) != len(xs):
        raise ValueError(
            f"{function}: there must be one row for each of the {len(xs)} segments of level 0, "
            f"got {rows} rows."
        )
    return rows_at(per_segment, xs.lengths.order)


def _sharded_alike(tree: PyTree) -> PyTree:
    """All leaves along the same explicit mesh axis, if any is along one, as `vmap` requires."""
    shardings = (jax.typeof(x).sharding for x in jax.tree.leaves(tree))
    first = next((sharding for sharding in shardings if sharding.spec[0]), None)
    if first is None:
        return tree
    return jax.sharding.reshard(tree, NamedSharding(first.mesh, PartitionSpec(first.spec[0])))
