"""Between nested Python lists and a `Ragged`."""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_integer, is_traced, leaf_name
from optix_ops._documents import Array, fits_numpy
from optix_ops._trees import PyTree
from optix_ops.ragged._lengths import Lengths, as_counts, offsets
from optix_ops.ragged._ragged import Ragged, unchecked
from optix_ops.ragged._rows import count_rows
from optix_ops.ragged._segments import Segments
from optix_ops.ragged._shards import balance, is_sharded, joined
from optix_ops.ragged._sizes import Capacity, fixed_sizes, pad_levels, rounded_sizes

_NUMBERS = int | float | complex | np.number | np.bool


def pack(
    nested_lists: Sequence[PyTree], *, capacity: Capacity | None = None, shards: int | None = None
) -> Ragged:
    """Lays sequences end to end, in sizes rounded so that a stream of batches compiles few times.

    Call it outside `jit`, in the input pipeline. The outermost level keeps its size. Rows are
    padded with zeros, and inner levels with empty segments that belong to nothing.

    Args:
        nested_lists: Lists of lists, to any one depth. Each innermost item is a sequence: an array
            of shape `(length, ...)`, a dict or tuple of such arrays, or a list of numbers.
        capacity: Fixed sizes, so that all batches of as many documents compile once: the room below
            each level, such as `(sentences, words)`, or one integer for all levels. With `shards`,
            it is the room of each. A batch that does not fit raises.
        shards: Deals whole documents into this many parts with about as many rows, for
            `jax.device_put` on a mesh and for `local_grad`. Results keep the order of the lists.

    Example:
        >>> import numpy as np
        >>> import optix_ops as ox
        >>> xs = ox.ragged.pack([[np.ones((3, 5)), np.ones((1, 5))], [], [np.ones((2, 5))]])
        >>> xs.values.shape
        (8, 5)
        >>> [level.tolist() for level in xs.lengths]
        [[2, 0, 1], [3, 1, 2, 0, 0, 0, 0, 0]]
    """
    if not isinstance(nested_lists, list | tuple):
        raise TypeError(
            f"pack: nested_lists must be a list, got {type(nested_lists).__name__}. "
            "For a padded array, use from_padded."
        )
    items, lengths = _flatten(nested_lists)
    if shards is None:
        order, parts, part_lengths = None, [items], [lengths]
    else:
        order = _deal(lengths, shards)
        parts, part_lengths = _divide(items, lengths, order)
    rooms, limits = (
        rounded_sizes(part_lengths) if capacity is None else fixed_sizes(part_lengths, capacity)
    )

    # One tree whose leaves list all parts' arrays, and the place of each part in those lists.
    edges = list(itertools.accumulate(map(len, parts), initial=0))

    def join(path: jax.tree_util.KeyPath, *arrays: Array) -> jax.Array:
        return _join(path, [arrays[a:b] for a, b in itertools.pairwise(edges)], rooms[-1])

    values = jax.tree.map_with_path(join, *itertools.chain.from_iterable(parts))
    padded = [pad_levels(levels, rooms) for levels in part_lengths]
    if order is None:
        return unchecked(values, Lengths(padded[0], limits))
    levels = map(np.stack, zip(*padded, strict=True))
    return unchecked(values, Lengths(levels, limits, order, len(order)))


def _flatten(nested_lists: Sequence[PyTree]) -> tuple[list[PyTree], list[np.ndarray]]:
    """The sequences in order, and the lengths of each level. Numbers become one long sequence."""
    items, lengths = list(nested_lists), []
    while items and all(isinstance(item, list) for item in items):
        lengths.append(np.array([len(item) for item in items], np.int32))
        items = list(itertools.chain.from_iterable(items))
    if not items:
        raise ValueError(
            "pack: nested_lists holds only empty lists, so the shape of a row is unknown. "
            "Write an empty sequence as an array of shape (0, ...)."
        )
    if lengths and all(isinstance(item, _NUMBERS) for item in items):
        return [np.asarray(items)], lengths
    return items, [*lengths, _sequence_lengths(items, lengths)]


def _deal(lengths: list[np.ndarray], shards: int) -> np.ndarray:
    check_integer("pack", "shards", shards, at_least=1)
    if len(lengths[0]) % shards:
        raise ValueError(
            f"pack: {len(lengths[0])} documents do not divide into {shards} shards. Make their "
            f"number a multiple of {shards}."
        )
    return balance(np.diff(offsets(lengths, 0)[-1]), shards)


def _divide(
    items: list[PyTree], lengths: list[np.ndarray], order: np.ndarray
) -> tuple[list[list[PyTree]], list[list[np.ndarray]]]:
    """The sequences and the lengths of each shard."""
    if len(items) != len(lengths[-1]):  # The one long sequence of numbers.
        items = np.split(items[0], lengths[-1].cumsum()[:-1])
    # For each level, where each document's segments begin.
    edges = [np.arange(len(lengths[0]) + 1), *offsets(lengths, 0)[:-1]]
    parts, part_lengths = [], []
    for documents in order:
        own = [np.concatenate([np.arange(*level[d : d + 2]) for d in documents]) for level in edges]
        parts.append([items[i] for i in own[-1]])
        part_lengths.append([level[i] for level, i in zip(lengths, own, strict=True)])
    return parts, part_lengths


def _sequence_lengths(items: list[PyTree], above: list[np.ndarray]) -> np.ndarray:
    """The rows of each innermost item, which must all be alike."""
    first: object = jax.tree.structure(items[0])
    lengths = []
    for i, item in enumerate(items):
        leaves, structure = jax.tree.flatten(item)
        sizes = {getattr(leaf, "shape", ())[:1] for leaf in leaves}
        if isinstance(item, list) or first != structure:
            raise ValueError(
                f"pack: {_place(i, above)} has the structure {structure}, unlike others at its "
                "depth. Nest all sequences equally deep, and give them the same fields."
            )
        if len(sizes) != 1 or () in sizes:
            count_rows("pack", _place(i, above), item)
        lengths.append(len(leaves[0]))
    return np.array(lengths, np.int32)


def _place(index: int, above: list[np.ndarray]) -> str:
    """How the caller would reach an innermost item."""
    path = ""
    for level in reversed(above):
        parent = int(np.searchsorted(level.cumsum(), index, side="right"))
        index, path = parent, f"[{index - level[:parent].sum()}]{path}"
    return f"nested_lists[{index}]{path}"


def _join(path: jax.tree_util.KeyPath, shards: Sequence[Sequence[Array]], room: int) -> jax.Array:
    """One leaf's arrays end to end, with each shard padded to `room` rows."""
    arrays = list(itertools.chain.from_iterable(shards))
    # `np.array([])` is float64, and must not decide the type or shape of a row.
    arrays = [array for array in arrays if len(array)] or arrays[:1]
    shapes = {array.shape[1:] for array in arrays}
    if len(shapes) > 1:
        raise ValueError(
            f"pack: the rows of leaf '{leaf_name(path)}' have the shapes {sorted(shapes)}. "
            "Only the first axis of a sequence may vary."
        )
    # NumPy where it can be, since JAX would compile anew for every batch.
    xp = np if all(isinstance(x, np.ndarray) or fits_numpy(x) for x in arrays) else jnp
    pieces = []
    for shard in shards:
        pieces += [array for array in shard if len(array)]
        pieces.append(
            xp.zeros((room - sum(map(len, shard)), *arrays[0].shape[1:]), arrays[0].dtype)
        )
    rows = xp.concatenate(pieces)
    check_integers_fit("pack", path, rows)
    return jax.device_put(rows)


def check_integers_fit(function: str, path: jax.tree_util.KeyPath, rows: Array) -> None:
    """JAX drops the upper half of a 64-bit integer without a word."""
    if not isinstance(rows, np.ndarray) or rows.dtype.kind not in "iu":
        return
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(rows.dtype))
    for extreme in (int(rows.min(initial=0)), int(rows.max(initial=0))):
        if not kept.min <= extreme <= kept.max:
            raise ValueError(
                f"{function}: leaf '{leaf_name(path)}' holds {extreme}, which does not fit in "
                f"JAX's {kept.dtype}. Use smaller integers, or turn on jax_enable_x64."
            )


def unpack(ragged: Ragged) -> list[PyTree]:
    """The nested lists of NumPy arrays that a `Ragged` stands for, without its padding.

    Example:
        >>> import optix_ops as ox
        >>> ox.ragged.unpack(ox.ragged.pack([[1, 2], [], [3]]))
        [array([1, 2], dtype=int32), array([], dtype=int32), array([3], dtype=int32)]
    """
    if is_sharded(ragged):
        ragged = joined("unpack", ragged)
    edges = Segments.of("unpack", "ragged", ragged, -1).edges
    if is_traced(edges):
        raise TypeError(
            "unpack: the lengths of ragged are traced, and lists need concrete ones. "
            "Call unpack outside jit and vmap, or use to_padded."
        )
    leaves, structure = jax.tree.flatten(ragged.values)
    leaves = [np.asarray(leaf) if fits_numpy(leaf) else leaf for leaf in leaves]
    items = [
        jax.tree.unflatten(structure, [leaf[start:end] for leaf in leaves])
        for start, end in itertools.pairwise(edges.tolist())
    ]
    for level in reversed(ragged.lengths[:-1]):
        remaining = iter(items)
        items = [list(itertools.islice(remaining, int(count))) for count in as_counts(level)]
    return items
