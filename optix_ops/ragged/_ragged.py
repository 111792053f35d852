"""The container: rows laid end to end, and the lengths that divide them."""

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import check_function, check_integer
from optix_ops._documents import Array, Documents, Limits, PackedRows, fits_numpy, merge_first_axes
from optix_ops._trees import PyTree
from optix_ops.ragged._indexing import documents_of, parse_index, take_documents
from optix_ops.ragged._lengths import Lengths, Verdict, as_counts, as_levels, check_lengths
from optix_ops.ragged._mixing._watch import call_on_rows
from optix_ops.ragged._rows import count_rows, nan_unless, take_or_make_up, where_rows


@jax.tree_util.register_pytree_with_keys_class
class Ragged(PackedRows):
    """Sequences of different lengths, nested to any depth, as a pytree of plain arrays.

    Level `k` has one segment for each entry of `lengths[k]`, made of that many segments of level
    `k + 1` or, at the last level, of that many rows. Whatever is left over is padding: spare rows
    may hold anything, and spare entries of an inner level's lengths must be zero.

    Wrong lengths raise wherever they are concrete. Traced ones cannot, so every result computed
    from them is NaN, or the extreme value of an integer type.

    `len(xs)` counts the outermost segments. On concrete lengths, `xs[i]` is one of them: a `Ragged`
    of one level less, or plain rows. `xs[indices]` is a `Ragged` of several, in sizes rounded as by
    `pack`, for a slice, a vector of integers or a boolean mask.

    Args:
        values: A pytree of arrays, each with one row for each step of each sequence.
        lengths: A tuple of integer vectors, outermost level first. The `lengths` of another
            `Ragged` bring its limits along, so `Ragged(f(xs.values), xs.lengths)` loses no speed.
        max_lengths: A static limit on each level's lengths. `scan` needs limits to run segments
            side by side when the lengths are traced; `pack` and `from_padded` set them for you.

    Example:
        >>> import jax.numpy as jnp
        >>> import optix_ops as ox
        >>> xs = ox.ragged.Ragged(jnp.arange(8), (jnp.array([2, 1]), jnp.array([3, 1, 2])))
        >>> [[piece.tolist() for piece in document] for document in ox.ragged.unpack(xs)]
        [[[0, 1, 2], [3]], [[4, 5]]]
    """

    __slots__ = ("_lengths", "_values")

    def __init__(
        self,
        values: PyTree,
        lengths: Sequence[ArrayLike],
        *,
        max_lengths: Sequence[int] | None = None,
    ) -> None:
        levels = as_levels("Ragged", lengths)
        known = lengths if isinstance(lengths, Lengths) else Lengths(levels)
        limits = known.limits
        if max_lengths is not None:
            limits = limits_from("Ragged", max_lengths, len(levels))
        self._values = values
        self._lengths = Lengths(levels, limits, known.order, known.shards, known.seal)
        self._lengths.were_leaves = known.were_leaves
        check_lengths("Ragged", self._lengths, count_rows("Ragged", "values", values))

    @property
    def values(self) -> PyTree:
        """The rows of all sequences, end to end, and then padding."""
        return self._values

    @property
    def lengths(self) -> Lengths:
        """A tuple of one integer vector for each level, outermost first."""
        return self._lengths

    def map(self, f: Callable[[PyTree], PyTree]) -> "Ragged":
        """The same sequences with `f(values)` as their rows, and zeros as padding.

        `f` is called once, on all rows, and must treat each by itself, as a dense layer, an
        embedding, LayerNorm or dropout does. One that mixes them, as a convolution, attention or
        BatchNorm would across segments, is an error. It gets copies of a real row in place of the
        padding, which thus reaches no value and no gradient, even if it is NaN.

        Example:
            >>> import optix_ops as ox
            >>> xs = ox.ragged.pack([[1, 2], [3]]).map(lambda rows: 10 * rows)
            >>> len(xs), xs[0].tolist()
            (2, [10, 20])
        """
        return map_rows("Ragged.map", f, self)

    def __len__(self) -> int:
        outermost = self.lengths[0]
        return outermost.size if self.lengths.shards else len(outermost)

    def __getitem__(self, index: int | slice | Sequence[int] | Array) -> PyTree:
        if not all(map(fits_numpy, self.lengths)):
            raise TypeError(
                "Ragged: the lengths are traced, and indexing needs concrete ones. Index outside "
                "jit and vmap, or use pool or to_padded."
            )
        indices = parse_index(index, len(self))
        values, lengths = take_documents(self._documents("Ragged"), indices)
        return unchecked(values, lengths) if lengths else values

    def _documents(self, function: str) -> Documents:
        return documents_of(function, self.values, self.lengths, _build)

    def _shards(self) -> "tuple[jax.Array, Ragged] | None":
        if not self.lengths.shards:
            return None
        levels = (level.reshape(-1) for level in self.lengths)
        return self.lengths.order, unchecked(self.values, Lengths(levels, self.lengths.limits))

    def __repr__(self) -> str:
        return f"Ragged(values={self.values!r}, lengths={self.lengths!r})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, PyTree]], None]:
        key = jax.tree_util.GetAttrKey
        return ((key("values"), self.values), (key("lengths"), self.lengths)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[PyTree]) -> Self:
        # No checks: JAX also builds pytrees of axes, shapes and whole batches.
        self = object.__new__(cls)
        self._values, self._lengths = children
        return self


def unchecked(values: PyTree, lengths: Lengths) -> Ragged:
    """A `Ragged` of parts that are known to fit."""
    return Ragged.tree_unflatten(None, (values, lengths))


def checked(valid: Verdict, values: PyTree, lengths: Lengths) -> Ragged:
    """A result on lengths that have been checked. Unless they were `valid`, it is all NaN."""
    values, levels = nan_unless(valid, (values, tuple(lengths)))
    return unchecked(values, lengths.with_levels(levels))


def map_rows(function: str, f: Callable[[PyTree], PyTree], xs: Ragged) -> Ragged:
    """`xs.map(f)`, with errors in the name of `function`."""
    check_function(function, "f", f)
    rows = count_rows(function, "values", xs.values)
    valid = check_lengths(function, xs.lengths, rows)
    # Each shard has its real rows first. Without shards, all rows are one shard.
    shards = xs.lengths.shards or 1
    totals = as_counts(xs.lengths[-1]).sum(-1).reshape(shards, 1)
    # Wrong lengths leave all rows real, so that their NaN reaches the gradient too.
    is_real = (np.arange(rows // shards)[None] < totals) | jnp.logical_not(valid)
    result, mixer = call_on_rows(f, _with_stand_ins(xs.values, is_real))
    if (found := count_rows(function, "the result of f", result)) != rows:
        raise ValueError(
            f"{function}: f turned {rows} rows into {found}. It must keep the first axis. To "
            "reduce each segment to one row, use pool."
        )
    if mixer:
        raise ValueError(
            f"{function}: f mixes its rows, in {mixer}, so one segment would leak into another. "
            "Use ragged.attention for attention, a dense layer on ragged.windows for a "
            "convolution, and LayerNorm for BatchNorm. To mix all rows, padding included, write "
            "Ragged(f(xs.values), xs.lengths)."
        )
    result = where_rows(is_real.reshape(rows), result, jax.tree.map(jnp.zeros_like, result))
    return checked(valid, result, xs.lengths)


def _build(values: PyTree, levels: Sequence[Array], limits: Limits) -> Ragged:
    return unchecked(values, Lengths(levels, limits))


@jax.jit
def _with_stand_ins(values: PyTree, is_real: jax.Array) -> PyTree:
    """`values` with each shard's first row in place of its padding. `is_real` is (shards, rows)."""

    def in_shard(rows: PyTree, is_real: jax.Array) -> PyTree:
        first = take_or_make_up(rows, np.zeros(1, np.int32), is_real.any())
        return where_rows(is_real, rows, jax.lax.stop_gradient(first))

    if len(is_real) == 1:
        return in_shard(values, is_real[0])
    by_shard = jax.tree.map(lambda x: x.reshape(*is_real.shape, *x.shape[1:]), values)
    return merge_first_axes(jax.vmap(in_shard)(by_shard, is_real))


def limits_from(function: str, max_lengths: Sequence[int], depth: int) -> Limits:
    """The `Lengths.limits` that follow from one limit for each level."""
    if not isinstance(max_lengths, tuple | list) or len(max_lengths) != depth:
        raise ValueError(
            f"{function}: max_lengths must be a tuple of one integer for each of the {depth} "
            f"levels, got {max_lengths!r}."
        )
    for level, limit in enumerate(max_lengths):
        check_integer(function, f"max_lengths[{level}]", limit, at_least=0)
    return tuple(
        tuple(itertools.accumulate(map(int, max_lengths[level:]), operator.mul))
        for level in range(depth)
    )
