"""Turns a sum of products into the arrays of its standard form, for one example.

A table of 100 x 8 that 5 tokens look up, that is also the output layer, and that has a penalty
`0.1 * sum(table**2)` in the loss, has one term of each kind:

    kind        from                 arrays
    looked up   the embedding        ids (1, 5), and rows (1, 5, 8)
    dense       the output layer     left (1, 5, 100), and right (1, 5, 8)
    shared      the penalty          the table (1, 100, 8), and coefficients (1, 1, 8) of 0.2

The leading 1 is the number of groups. Several products of one kind are joined along their rows.
"""

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import promoted
from optix_ops._per_example._arithmetic import FULL, Format
from optix_ops._per_example._norms._dense import Dense
from optix_ops._per_example._norms._factored import Factored
from optix_ops._per_example._norms._form import Role
from optix_ops._per_example._norms._holders import LookedUp
from optix_ops._per_example._rules._arranged import Arranged
from optix_ops._per_example._rules._products import Factor, NoProduct, Product, long_axes, size_of
from optix_ops._per_example._trace._program import Value

Arrays = Mapping[Value, jax.Array]


class _Shared(NamedTuple):
    """Shared terms with one matrix. Their coefficients are the same along the side `constant`."""

    terms: list[Product]
    constant: tuple[Role, ...]


class Passage(NamedTuple):
    """Clipping multiplies the rows of `factor` by `matrix`."""

    factor: Value
    matrix: Value


def passages_of(product: Product, matrices: Sequence[Value]) -> set[Passage]:
    """Those that `product` takes through these matrices, on either of its sides."""
    sides = [x for x in (product.left, product.right) if x and len(x.sources) == 1]
    return {Passage(side.sources[0], matrix) for side in sides for matrix in matrices}


class BlockTerms:
    """The products of one block, sorted into its three kinds of term."""

    def __init__(self, products: Sequence[Product]) -> None:
        if any(product.left and product.matrix for product in products):
            raise NoProduct("it is scaled entry by entry")
        self._products = products
        # The product that the others must line up with.
        self._lead = Arranged.of(max(products, key=_priority))
        self.form = self._lead.form()
        sides = [role for role in self._lead.roles.values() if role >= Role.LEFT]
        self._dense: list[Arranged] = []
        self._looked_up: list[Arranged] = []
        for product in (product for product in products if product.left):
            self._add(product, right_first=sides[:1] == [Role.RIGHT])
        self._shared = self._by_matrix([product for product in products if not product.left])

        formats = [arranged.product.format for arranged in self._dense]
        self.format = Format(*map(max, zip(*formats, strict=True))) if formats else FULL
        self.rows = sum(size_of(arranged.rows) for arranged in self._dense)
        self.look_ups = sum(size_of(arranged.rows) for arranged in self._looked_up)
        self.matrices = len(self._shared)
        self.is_one_product = len(products) == len(self._dense) == 1
        self.slow_as_written = any(product.slow_as_written for product in products)

    @property
    def sources(self) -> list[Value]:
        return [x for p in self._products for factor in p.factors for x in factor.sources]

    @property
    def shared_sources(self) -> list[Value]:
        return [x for shared in self._shared for x in _matrix(shared.terms[0]).sources]

    @property
    def passages(self) -> set[Passage]:
        """The rows of several uses are joined first, so they have none."""
        if len(self._dense) != 1:
            return set()
        return passages_of(self._dense[0].product, self.shared_sources)

    @property
    def entries(self) -> int:
        """How many numbers `compute` gives."""
        groups, _, left, right = map(self.form.size, Role)
        coefficients = sum(right if Role.LEFT in s.constant else left for s in self._shared)
        return groups * (self.rows * (left + right) + self.look_ups * (1 + right) + coefficients)

    def compute(self, arrays: Arrays) -> Factored | LookedUp:
        """One example's terms, but for the shared matrices."""
        looked_up = self._compute_looked_up(arrays)
        if looked_up and not self._dense and not self._shared:
            return looked_up
        coefficients = tuple(self._compute_coefficients(shared, arrays) for shared in self._shared)
        dense = _joined(self._dense, arrays) if self._dense else None
        return Factored(dense, looked_up, coefficients, (), self.form, self.format)

    def compute_matrices(self, arrays: Arrays) -> tuple[jax.Array, ...]:
        """The shared matrices. One of all ones has size 1 on the side of its coefficients."""
        matrices = []
        for (term, *_), constant in self._shared:
            matrix = self.form.to_standard(_matrix(term).array(arrays, term.layout))
            if not _matrix(term).sources:
                matrix = matrix[:, :, :1] if Role.LEFT in constant else matrix[:, :1]
            matrices.append(matrix)
        return tuple(matrices)

    def build(self, arrays: Arrays) -> jax.Array:
        """One example's gradient, multiplied out."""
        # A factor that all examples share must not be joined to one that is their own.
        alike = collections.defaultdict(list)
        for arranged in self._dense:
            alike[tuple(x.is_own for x in arranged.product.factors)].append(arranged)
        parts = [_joined(each, arrays).built(self.form, self.format) for each in alike.values()]
        if looked_up := self._compute_looked_up(arrays):
            parts.append(looked_up.table())
        for shared, matrix in zip(self._shared, self.compute_matrices(arrays), strict=True):
            parts.append(matrix * self._compute_coefficients(shared, arrays))
        return self.form.from_standard(functools.reduce(jnp.add, promoted(parts)))

    def build_in_half(self, arrays: Arrays) -> jax.Array:
        """`build` for one product, with bfloat16 for its factors and its result."""
        factors = _joined(self._dense, arrays).map(lambda x: x.astype(jnp.bfloat16))
        return self.form.from_standard(factors.built(self.form, self.format).astype(jnp.bfloat16))

    def _add(self, product: Product, *, right_first: bool) -> None:
        assert product.left is not None
        arranged = Arranged.of(product, right_first=right_first)
        if product.left.one_hot and arranged.form() != self.form:
            # A table that is looked up both by rows and by columns.
            arranged = Arranged.of(_with_explicit_one_hot(product), right_first=right_first)
        if arranged.form() != self.form:
            raise NoProduct("its uses divide it into rows and columns differently")
        is_look_up = arranged.product.left and arranged.product.left.one_hot
        (self._looked_up if is_look_up else self._dense).append(arranged)

    def _by_matrix(self, terms: Sequence[Product]) -> list[_Shared]:
        def constant_in(term: Product) -> set[int]:
            return {
                i for i, axes in enumerate(term.layout) if set(axes).isdisjoint(term.right.axes)
            }

        if not terms:
            return []
        constant = self._lead.side_within(set.intersection(*map(constant_in, terms)))
        if constant is None:
            raise NoProduct("each example scales it along both its rows and its columns")
        alike = collections.defaultdict(list)
        for term in terms:
            alike[_identity(term)].append(term)
        return [_Shared(each, constant) for each in alike.values()]

    def _compute_looked_up(self, arrays: Arrays) -> LookedUp | None:
        if not self._looked_up:
            return None
        ids, rows, _ = _joined(self._looked_up, arrays)
        return LookedUp(ids[..., 0], rows, self.form)

    def _compute_coefficients(self, shared: _Shared, arrays: Arrays) -> jax.Array:
        form = self._lead.form(*shared.constant)

        def one(term: Product) -> jax.Array:
            layout = [axes if set(axes) & set(term.right.axes) else () for axes in term.layout]
            return jnp.broadcast_to(term.right.array(arrays, layout), form.shape)

        return form.to_standard(functools.reduce(jnp.add, promoted(list(map(one, shared.terms)))))


def _priority(product: Product) -> tuple[bool, bool, int]:
    """Look-ups and routes fix which side is left. Shared terms follow, the widest first."""
    is_fixed = any(factor.one_hot for factor in product.factors)
    return is_fixed, product.left is not None, 0 if product.left else size_of(product.right.axes)


def _matrix(term: Product) -> Factor:
    assert term.matrix is not None
    return term.matrix


def _identity(term: Product) -> Hashable:
    """Equal for two shared terms only if their matrices are the same array, laid out alike."""
    matrix = _matrix(term)
    axes = long_axes([matrix.axes])
    places = tuple((axes.index(a) if a in axes else None, a.size) for a in long_axes(term.layout))
    return (matrix.sources, matrix.make, places) if matrix.sources else None


def _with_explicit_one_hot(product: Product) -> Product:
    ids = product.left
    assert ids is not None

    def one_hot(*arrays: jax.Array) -> jax.Array:
        return jax.nn.one_hot(ids(*arrays), size_of(ids.one_hot), dtype=np.float32)

    left = Factor(ids.sources, ids.axes + ids.one_hot, one_hot)
    return Product(left, product.right, product.layout)


def _joined(products: Sequence[Arranged], arrays: Arrays) -> Dense:
    """The products' factors as (groups, rows, width), joined along their rows."""
    lefts, rights, routes = [], [], []
    for arranged in products:
        left, right, route = arranged.product.left, arranged.product.right, arranged.product.route
        assert left is not None
        outer = arranged.axes(Role.GROUP), arranged.rows
        lefts.append(left.array(arrays, (*outer, () if left.one_hot else arranged.axes(Role.LEFT))))
        rights.append(right.array(arrays, (*outer, arranged.axes(Role.RIGHT))))
        if route:
            routes.append(route.array(arrays, outer))
    factors = [jnp.concatenate(promoted(side), 1) for side in (lefts, rights)]
    if jnp.issubdtype(factors[0].dtype, jnp.floating):
        factors = promoted(factors)
    return Dense(factors[0], factors[1], jnp.concatenate(routes, 1) if routes else None)
