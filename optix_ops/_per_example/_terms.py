"""A sum of products in one standard form: for each of G groups, `left^T right` over T rows."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._per_example._products import Axes, Factor, NoProduct, Product, size_of
from optix_ops._per_example._program import Value

_GROUP, _LEFT, _RIGHT = range(3)


class Term(NamedTuple):
    """Factors of shape (groups, rows, width). An integer factor of width 1 is one-hot indices."""

    left: jax.Array
    right: jax.Array


def is_one_hot(factor: jax.Array) -> bool:
    return jnp.issubdtype(factor.dtype, jnp.integer)


@dataclasses.dataclass(frozen=True)
class Form:
    """Where the entries of a (groups, left, right) array lie in an array of `shape`."""

    shape: tuple[int, ...]
    runs: tuple[tuple[int, int], ...]  # The role and size of each run of axes, in memory order.

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of groups, and the left and right widths."""
        return tuple(math.prod(n for r, n in self.runs if r == role) for role in range(3))

    def multiply(self, terms: Sequence[Term]) -> jax.Array:
        """The array that `terms` stand for."""
        dense = [term for term in terms if not any(map(is_one_hot, term))]
        if dense:  # There is at most one term of each kind.
            result = jnp.einsum("gta,gtb->gab", *dense[0], precision="highest")
        else:
            left, right = terms[0]
            result = jnp.zeros(self.sizes, (right if is_one_hot(left) else left).dtype)
        for left, right in terms:
            if is_one_hot(left):
                result = jax.vmap(_add_rows)(result, left, right)
            elif is_one_hot(right):
                result = jax.vmap(_add_rows)(result.mT, right, left).mT
        order = sorted(range(len(self.runs)), key=lambda i: self.runs[i][0])
        result = result.reshape([self.runs[i][1] for i in order])
        return result.transpose(np.argsort(order).tolist()).reshape(self.shape)


def _add_rows(table: jax.Array, indices: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[indices[:, 0]].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


class _Side(NamedTuple):
    factor: Factor
    dimensions: tuple[Axes, Axes, Axes]  # Groups, rows, width.


class Terms:
    """How to compute the standard form of `products`."""

    def __init__(self, products: Sequence[Product], shape: tuple[int, ...]) -> None:
        runs, self._pairs = zip(*map(_standardize, products), strict=True)
        if len(set(runs)) > 1:
            raise NoProduct("its uses divide it into rows and columns differently")
        self.form = Form(shape, runs[0])
        self.sources = [x for p in products for x in p.left.sources + p.right.sources]
        self.slow_as_written = any(p.slow_as_written for p in products)
        self.rows = sum(size_of(left.dimensions[1]) for left, _ in self._pairs)
        self.entries = sum(product.entries for product in products)

    def compute(self, arrays: Mapping[Value, Any]) -> list[Term]:
        """One example's terms, those of one kind joined along their rows."""
        terms = [
            Term(*(side.factor.array(arrays, side.dimensions) for side in pair))
            for pair in self._pairs
        ]
        dtype = np.result_type(*(x.dtype for x in itertools.chain(*terms) if not is_one_hot(x)))
        kinds: dict[tuple[bool, ...], list[Term]] = {}
        for term in terms:
            wide = Term(*(x if is_one_hot(x) else x.astype(dtype) for x in term))
            kinds.setdefault(tuple(map(is_one_hot, term)), []).append(wide)
        return [jax.tree.map(lambda *xs: jnp.concatenate(xs, 1), *kind) for kind in kinds.values()]


def _standardize(product: Product) -> tuple[tuple[tuple[int, int], ...], tuple[_Side, _Side]]:
    left, right = product.left, product.right
    layout = [axis for dimension in product.layout for axis in dimension if axis.size > 1]
    shared = [axis for axis in left.axes if axis in right.axes]
    for axis in (*left.axes, *right.axes, left.one_hot):
        if axis and axis.size > 1 and axis not in layout and axis not in shared:
            raise NoProduct("it is broadcast before it is used")
    # The factor whose axis comes first is the left one, so that tied weights line up.
    if next((axis in right.axes for axis in layout if axis not in shared), False):
        left, right = right, left
    on_left = (*left.axes, left.one_hot)
    roles = {a: _GROUP if a in shared else _LEFT if a in on_left else _RIGHT for a in layout}
    runs = tuple((r, size_of(axes)) for r, axes in itertools.groupby(layout, roles.__getitem__))
    groups = tuple(axis for axis in layout if axis in shared)
    rows = tuple(axis for axis in shared if axis not in layout)

    def side(factor: Factor) -> _Side:
        width = tuple(axis for axis in layout if axis in factor.axes and axis not in shared)
        return _Side(factor, (groups, rows, width))

    return runs, (side(left), side(right))
