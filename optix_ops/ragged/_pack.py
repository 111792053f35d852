"""Between nested Python lists and a `Ragged`."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import is_traced, leaf_name
from optix_ops.ragged._lengths import Lengths, as_counts
from optix_ops.ragged._ragged import Ragged, count_rows, unchecked
from optix_ops.ragged._segments import Segments
from optix_ops.ragged._sizes import static_sizes


def pack(nested_lists: Sequence[Any]) -> Ragged:
    """Lays sequences end to end, in sizes rounded so that a stream of batches compiles few times.

    Call it outside `jit`, in the input pipeline. The outermost level keeps its size. Rows are
    padded with zeros, and inner levels with empty segments that belong to nothing.

    Args:
        nested_lists: Lists of lists, to any one depth. Each innermost item is a sequence: an array
            of shape `(length, ...)`, a dict or tuple of such arrays, or a list of numbers.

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
    items, lengths = list(nested_lists), []
    while items and all(isinstance(item, list) for item in items):
        lengths.append(np.array([len(item) for item in items], np.int32))
        items = list(itertools.chain.from_iterable(items))
    if not items:
        raise ValueError(
            "pack: nested_lists holds only empty lists, so the shape of a row is unknown. "
            "Write an empty sequence as an array of shape (0, ...)."
        )
    if lengths and all(
        isinstance(item, int | float | complex | np.number | np.bool) for item in items
    ):
        items = [np.asarray(items)]
    else:
        lengths.append(_sequence_lengths(items, lengths))

    room, limits = static_sizes(lengths)
    pieces = [
        np.pad(level, (0, n - len(level))) for level, n in zip(lengths[1:], room, strict=False)
    ]
    values = jax.tree.map_with_path(lambda path, *parts: _join(path, parts, room[-1]), *items)
    return unchecked(values, Lengths([lengths[0], *pieces], limits))


def _sequence_lengths(items: list[Any], above: list[np.ndarray]) -> np.ndarray:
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


def _join(path: jax.tree_util.KeyPath, parts: Sequence[Any], room: int) -> jax.Array:
    # `np.array([])` is float64, and must not decide the type or shape of a row.
    parts = [part for part in parts if len(part)] or parts[:1]
    shapes = {part.shape[1:] for part in parts}
    if len(shapes) > 1:
        raise ValueError(
            f"pack: the rows of leaf '{leaf_name(path)}' have the shapes {sorted(shapes)}. "
            "Only the first axis of a sequence may vary."
        )
    # NumPy where it can be, since JAX would compile anew for every batch.
    xp = np if all(map(_fits_numpy, parts)) else jnp
    padding = xp.zeros((room - sum(map(len, parts)), *shapes.pop()), parts[0].dtype)
    rows = xp.concatenate([*parts, padding])
    if xp is np and rows.dtype.kind in "iu":
        _check_integers_fit(path, rows)
    return jax.device_put(rows)


def _check_integers_fit(path: jax.tree_util.KeyPath, rows: np.ndarray) -> None:
    """JAX drops the upper half of a 64-bit integer without a word."""
    kept = np.iinfo(jax.dtypes.canonicalize_dtype(rows.dtype))
    for extreme in (int(rows.min(initial=0)), int(rows.max(initial=0))):
        if not kept.min <= extreme <= kept.max:
            raise ValueError(
                f"pack: leaf '{leaf_name(path)}' holds {extreme}, which does not fit in JAX's "
                f"{kept.dtype}. Use smaller integers, or turn on jax_enable_x64."
            )


def _fits_numpy(array: Any) -> bool:
    return isinstance(array, np.ndarray) or not (
        is_traced(array) or jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    )


def unpack(ragged: Ragged) -> list[Any]:
    """The nested lists of NumPy arrays that a `Ragged` stands for, without its padding.

    Example:
        >>> import optix_ops as ox
        >>> ox.ragged.unpack(ox.ragged.pack([[1, 2], [], [3]]))
        [array([1, 2], dtype=int32), array([], dtype=int32), array([3], dtype=int32)]
    """
    edges = Segments.of("unpack", "ragged", ragged, -1).edges
    if is_traced(edges):
        raise TypeError(
            "unpack: the lengths of ragged are traced, and lists need concrete ones. "
            "Call unpack outside jit and vmap, or use to_padded."
        )
    leaves, structure = jax.tree.flatten(ragged.values)
    leaves = [np.asarray(leaf) if _fits_numpy(leaf) else leaf for leaf in leaves]
    items = [
        jax.tree.unflatten(structure, [leaf[start:end] for leaf in leaves])
        for start, end in itertools.pairwise(edges.tolist())
    ]
    for level in reversed(ragged.lengths[:-1]):
        remaining = iter(items)
        items = [list(itertools.islice(remaining, count)) for count in as_counts(level)]
    return items
