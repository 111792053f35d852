"""Small operations on trees of arrays that have a row for each item."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._documents import Array
from optix_ops._trees import PyTree
from optix_ops.ragged._lengths import Verdict


def count_rows(function: str, name: str, tree: PyTree) -> int:
    """The size of the leading axis, which all leaves must share."""
    sizes: dict[int, str] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if not getattr(leaf, "shape", ()):
            raise TypeError(
                f"{function}: {name} leaf '{leaf_name(path)}' is {leaf!r}, which has no rows. "
                "Pass arrays of shape (rows, ...)."
            )
        sizes.setdefault(leaf.shape[0], leaf_name(path))
    if len(sizes) != 1:
        found = ", ".join(f"{size} in '{leaf}'" for size, leaf in sizes.items()) or "no arrays"
        raise ValueError(
            f"{function}: {name} must be arrays with the same number of rows, got {found}."
        )
    return next(iter(sizes))


@functools.partial(jax.jit, static_argnames="size")
def owners(edges: Array, size: int) -> jax.Array:
    """The segment of each of `size` items. Padding gets the number of segments.

    It counts the segments that have ended: the edges 0, 2, 2, 3 give 0, 0, 2, 3 for four items.
    """
    return jnp.zeros(size, jnp.int32).at[edges[1:]].add(1, mode="drop").cumsum()


def places_in(edges: Array, segment: jax.Array) -> jax.Array:
    """Each item's place in its `segment`, which `owners` gave. Padding counts on from the end."""
    return jnp.arange(len(segment), dtype=np.int32) - take_rows(edges, segment)


def where_rows(keep: Array, tree: PyTree, other: PyTree) -> PyTree:
    """`jnp.where` on pytrees, with `keep` along their leading axes."""

    def leaf(a: Array, b: Array) -> jax.Array:
        spare = max(jnp.ndim(a), jnp.ndim(b)) - jnp.ndim(keep)
        return jnp.where(jnp.reshape(keep, jnp.shape(keep) + (1,) * spare), a, b)

    return jax.tree.map(leaf, tree, other)


@jax.jit
def take_rows(tree: PyTree, index: Array, keep: Array | None = None) -> PyTree:
    """The rows of each leaf at `index`, and zeros where `keep` is false."""

    def leaf(x: jax.Array) -> jax.Array:
        zeros = jnp.zeros_like(x, shape=index.shape + x.shape[1:])
        if len(x) == 0:
            return zeros
        rows = x.at[index].get(mode="clip", wrap_negative_indices=False)
        return rows if keep is None else where_rows(keep, rows, zeros)

    return jax.tree.map(leaf, tree)


def nan_unless(valid: Verdict, tree: PyTree) -> PyTree:
    """Unless `valid`, makes each number what JAX reads out of bounds: NaN or an extreme integer."""

    def leaf(x: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.inexact):
            # A product, since `where` would turn the gradient into a plausible zero.
            return x * jnp.where(valid, 1, jnp.nan).astype(jnp.result_type(x))
        if jnp.issubdtype(x.dtype, jnp.integer):
            info = jnp.iinfo(jax.dtypes.canonicalize_dtype(x.dtype))
            return jnp.where(valid, x, np.array(info.min or info.max, info.dtype))
        return x | ~valid if x.dtype == bool else x

    return tree if valid is True else jax.tree.map(leaf, tree)


@jax.jit
def take_or_make_up(tree: PyTree, index: Array, real: Array) -> PyTree:
    """The rows at `index` if `real`, and otherwise rows at which an ordinary cell is smooth.

    Their numbers are positive, below one and unequal, so logarithms and normalizations are finite.
    """

    def made_up(x: jax.Array) -> jax.Array:
        shape = x.shape[1:]
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return jnp.ones_like(x, shape=index.shape + shape)
        row = jnp.linspace(0.25, 0.75, math.prod(shape)).reshape(shape).astype(x.dtype)
        return jax.lax.broadcast(row, index.shape)

    return where_rows(real, take_rows(tree, index), jax.tree.map(made_up, tree))
