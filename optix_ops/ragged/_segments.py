"""One level of a `Ragged`, seen as a flat list of segments of rows."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_integer, is_traced
from optix_ops.ragged._lengths import (
    Lengths,
    Verdict,
    as_counts,
    check_lengths,
    offsets,
    require,
)
from optix_ops.ragged._ragged import Ragged, count_rows, unchecked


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
    def of(cls, function: str, name: str, xs: Any, level: int) -> "Segments":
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
    def edges(self) -> Any:
        """The first row of each segment, and the end of the last."""
        edges = offsets(self.lengths, self.level)[-1].astype(np.int32)
        if self.valid is True:
            return edges
        # Wrong lengths become one real row, so that the NaN of `spoil` reaches the gradient too.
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

    def per_row(self, values: Any) -> Ragged:
        """A result with one row for each row."""
        return unchecked(*spoil(self.valid, (values, self.lengths)))

    def per_segment(self, values: Any) -> Any:
        """A result with one row for each segment, in the levels above if there are any."""
        if self.level == 0:
            return spoil(self.valid, values)
        return unchecked(*spoil(self.valid, (values, self.lengths.above(self.level))))

    def match(self, name: str, given: Any) -> tuple["Segments", Any]:
        """Checks an argument that has one row for each segment, and pads it to `len(self)` rows."""
        above = self.lengths[: self.level]
        values = given.values if isinstance(given, Ragged) else given
        rows = count_rows(self.function, name, values)
        if isinstance(given, Ragged):
            valid = check_lengths(self.function, given.lengths, rows)
            valid &= self._check_same(name, given.lengths, above)
        else:
            real = as_counts(above[-1]).sum() if above else len(self)
            valid = rows == len(self) or require(
                real == rows,
                lambda: (
                    f"{self.function}: {name} must have one row for each of the {real} segments "
                    f"of level {self.level}, got {rows} rows."
                ),
            )
        if rows != len(self):
            values = take(values, np.arange(len(self)), np.arange(len(self)) < rows)
        return dataclasses.replace(self, valid=self.valid & valid), values

    def _check_same(self, name: str, given: Lengths, wanted: tuple[Any, ...]) -> Verdict:
        def message() -> str:
            return (
                f"{self.function}: {name} must have the lengths of the levels above level "
                f"{self.level}, {wanted}, got {given}. Use the same level as the call that made it."
            )

        valid = require(len(given) == len(wanted) and len(given[0]) == len(wanted[0]), message)
        for ours, theirs in zip(map(as_counts, wanted), map(as_counts, given), strict=True):
            # Any longer tail is zero, or one of the two has failed its own check.
            shared = min(len(ours), len(theirs))
            valid &= require(ours[:shared] == theirs[:shared], message)
        return valid


@functools.partial(jax.jit, static_argnames="size")
def owners(edges: Any, size: int) -> jax.Array:
    """The segment of each of `size` items. Padding gets the number of segments."""
    return jnp.zeros(size, jnp.int32).at[edges[1:]].add(1, mode="drop").cumsum()


def select(keep: Any, tree: Any, other: Any) -> Any:
    """`jnp.where` on pytrees, with `keep` along their leading axes."""

    def leaf(a: Any, b: Any) -> jax.Array:
        spare = max(jnp.ndim(a), jnp.ndim(b)) - jnp.ndim(keep)
        return jnp.where(jnp.reshape(keep, jnp.shape(keep) + (1,) * spare), a, b)

    return jax.tree.map(leaf, tree, other)


@jax.jit
def take(tree: Any, index: Any, keep: Any = None) -> Any:
    """The rows of each leaf at `index`, and zeros where `keep` is false."""

    def leaf(x: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(x, shape=index.shape + x.shape[1:])
        if len(x) == 0:
            return zeros
        rows = x.at[index].get(mode="clip", wrap_negative_indices=False)
        return rows if keep is None else select(keep, rows, zeros)

    return jax.tree.map(leaf, tree)


def spoil(valid: Verdict, tree: Any) -> Any:
    """Unless `valid`, makes each number what JAX reads out of bounds: NaN or an extreme integer."""

    def leaf(x: Any) -> Any:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            # A product, since `where` would turn the gradient into a plausible zero.
            return x * jnp.where(valid, 1, jnp.nan).astype(x.dtype)
        if jnp.issubdtype(x.dtype, jnp.integer):
            info = jnp.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
            return jnp.where(valid, x, np.array(info.min or info.max, info.dtype))
        return x | ~valid if x.dtype == bool else x

    return tree if valid is True else jax.tree.map(leaf, tree)
