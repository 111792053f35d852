"""One level of a `Ragged`, seen as a flat list of segments of rows."""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_integer, is_traced
from optix_ops._documents import Array
from optix_ops._trees import PyTree
from optix_ops.ragged._lengths import (
    Lengths,
    Verdict,
    as_counts,
    check_lengths,
    insist,
    offsets,
    require,
    require_equal,
)
from optix_ops.ragged._ragged import Ragged, checked
from optix_ops.ragged._rows import count_rows, nan_unless, take_rows
from optix_ops.ragged._shards import is_sharded, joined


@dataclasses.dataclass(frozen=True)
class Segments:
    """The segments of one level, with checked lengths.

    Attributes:
        function: The public function at work, for messages.
        lengths: All levels.
        level: This level, counted from the outermost.
        rows: The number of rows, padding included.
        valid: Whether the lengths are right.
    """

    function: str
    lengths: Lengths
    level: int
    rows: int
    valid: Verdict

    @classmethod
    def of(cls, function: str, name: str, xs: object, level: int) -> "Segments":
        """The segments of the argument `name` at `level`, which may count from the end."""
        if not isinstance(xs, Ragged):
            raise TypeError(
                f"{function}: {name} must be a Ragged, got {type(xs).__name__}. "
                "Build one with pack, from_padded or Ragged(values, lengths)."
            )
        depth = len(xs.lengths)
        check_integer(function, "level", level, at_least=-depth)
        if level >= depth:
            raise ValueError(
                f"{function}: level must be below {depth}, the number of levels of {name}, "
                f"got {level}."
            )
        rows = count_rows(function, f"{name}.values", xs.values)
        valid = check_lengths(function, xs.lengths, rows)
        return cls(function, xs.lengths, level % depth, rows, valid)

    def __len__(self) -> int:
        return len(self.lengths[self.level])

    @functools.cached_property
    def edges(self) -> Array:
        """The first row of each segment, and the end of the last."""
        edges = offsets(self.lengths, self.level)[-1].astype(np.int32)
        if self.valid is True:
            return edges
        # Wrong lengths become one real row, so that their NaN reaches the gradient too.
        return jnp.where(self.valid, edges, np.arange(len(edges)).clip(max=min(1, self.rows)))

    @property
    def longest(self) -> int:
        """A static bound on the rows of one segment."""
        if not is_traced(self.edges):
            return int(np.diff(self.edges).max(initial=0))
        limits = self.lengths.limits
        return self.rows if limits is None else min(self.rows, limits[self.level][-1])

    def pieces(self) -> "Segments":
        """The innermost level."""
        return dataclasses.replace(self, level=len(self.lengths) - 1)

    def of_pieces(self) -> "Segments":
        """These segments, with the innermost segments as their rows."""
        above = self.lengths.above(len(self.lengths) - 1)
        return dataclasses.replace(self, lengths=above, rows=len(self.lengths[-1]))

    def per_row(self, values: PyTree) -> Ragged:
        """A result with one row for each row."""
        return checked(self.valid, values, self.lengths)

    def per_segment(self, values: PyTree) -> PyTree:
        """A result with one row for each segment, in the levels above if there are any."""
        if self.level == 0:
            return nan_unless(self.valid, values)
        return checked(self.valid, values, self.lengths.above(self.level))

    def match(self, name: str, given: PyTree) -> tuple["Segments", PyTree]:
        """Checks an argument that has one row for each segment, and pads it to `len(self)` rows."""
        above = self.lengths[: self.level]
        given = joined(self.function, given) if is_sharded(given) else given
        values = given.values if isinstance(given, Ragged) else given
        rows = count_rows(self.function, name, values)
        if isinstance(given, Ragged):
            valid = check_lengths(self.function, given.lengths, rows)
            valid &= self._check_same(name, given.lengths, above)
        else:
            real = as_counts(above[-1]).sum() if above else len(self)
            count = "" if is_traced(real) else f" {real}"
            valid = rows == len(self) or insist(
                real == rows,
                f"{self.function}: {name} must have one row for each of the{count} segments "
                f"of level {self.level}, got {rows} rows.",
            )
        if rows != len(self):
            values = take_rows(values, np.arange(len(self)), np.arange(len(self)) < rows)
        return dataclasses.replace(self, valid=self.valid & valid), values

    def _check_same(self, name: str, given: Lengths, wanted: tuple[Array, ...]) -> Verdict:
        message = (
            f"{self.function}: {name} must have the lengths of the levels above level "
            f"{self.level}. Use the same level as the call that made it."
        )
        return same_levels(wanted, given, message)

    def beside(self, other: "Segments", names: str) -> tuple["Segments", "Segments"]:
        """Both, checked to have a segment for each of the other's, and with one verdict."""
        message = (
            f"{self.function}: {names} must have the same segments at level {self.level}: as many "
            "documents, and the same lengths in all levels above it."
        )
        valid = self.valid & other.valid
        valid &= require(
            (self.level, len(self.lengths[0])) == (other.level, len(other.lengths[0])),
            lambda: (
                f"{message} Got {len(self.lengths[0])} and {len(other.lengths[0])} documents, of "
                f"{len(self.lengths)} and {len(other.lengths)} levels."
            ),
        )
        if self.level:
            valid &= same_levels(self.lengths[: self.level], other.lengths[: self.level], message)
        return dataclasses.replace(self, valid=valid), dataclasses.replace(other, valid=valid)


def same_levels(ours: Sequence[Array], theirs: Sequence[Array], message: str) -> Verdict:
    """Whether two tuples of lengths describe the same segments, whatever their padding."""
    sizes = [(len(levels), len(levels[0]) if levels else 0) for levels in (ours, theirs)]
    valid = require(
        sizes[0] == sizes[1],
        lambda: f"{message} As (levels, documents), they have {sizes[0]} and {sizes[1]}.",
    )
    for own, other in zip(ours, theirs, strict=True):
        valid &= own is other or require_equal(own, other, message)
    return valid


def fit_edges(edges: Array, segments: int) -> Array:
    """`edges` for so many segments. Those that are added or dropped are padding, and so empty."""
    return edges[np.arange(segments + 1).clip(max=len(edges) - 1)]
