"""Gradients that are held as up to three kinds of term, and never multiplied out.

    g  =  left^T right  +  rows added to a table  +  sum_j matrix_j * coefficients_j

Shapes are (examples, groups, ...). `_squares.py` has the norm of such a sum.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from optix_ops import _devices
from optix_ops._dtypes import widen
from optix_ops._per_example import _arithmetic
from optix_ops._per_example._arithmetic import FULL, Format, settled, settled_matrix, unmarked
from optix_ops._per_example._norms import _squares
from optix_ops._per_example._norms._dense import Dense
from optix_ops._per_example._norms._form import Form
from optix_ops._per_example._norms._holders import Built, LookedUp, Squares, weighted


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Factored:
    """A holder, as `_holders.py` describes them.

    Attributes:
      coefficients: each (examples, groups, 1, right) or (examples, groups, left, 1).
      matrices: each (groups, left, right), with no axis for examples.
    """

    dense: Dense | None
    looked_up: LookedUp | None
    coefficients: tuple[jax.Array, ...]
    matrices: tuple[jax.Array, ...]
    form: Form = dataclasses.field(metadata={"static": True})
    format: Format = dataclasses.field(metadata={"static": True})

    def of_examples(self, pick: Callable[[jax.Array], jax.Array]) -> "Factored":
        own = jax.tree.map(pick, dataclasses.replace(self, matrices=()))
        return dataclasses.replace(own, matrices=self.matrices)

    @property
    def is_marked_late(self) -> bool:
        """Whether `settled` leaves NaN in, so that an accelerator need not copy the activations."""
        is_plain = self.dense is not None and not self.looked_up and not self.matrices
        return is_plain and self.format.is_half and _devices.is_accelerator()

    @jax.jit
    def settled(self) -> "Factored":
        if self.dense and self.is_marked_late:
            halves = self.dense.map(lambda x: _arithmetic.written_once(x.astype(jnp.bfloat16)))
            return dataclasses.replace(self, dense=halves)
        return self.marked()

    def marked(self) -> "Factored":
        """Settled, with markers in any case."""
        dtype = max(x.dtype for x in jax.tree.leaves(self) if _is_float(x))
        wide = jax.tree.map(lambda x: x.astype(dtype) if _is_float(x) else x, self)
        return dataclasses.replace(
            self,
            dense=wide.dense and wide.dense.map(lambda x: settled(x, self.format)),
            looked_up=wide.looked_up and wide.looked_up.settled(self.format),
            coefficients=tuple(map(settled, wide.coefficients)),
            matrices=tuple(settled_matrix(matrix, self.format) for matrix in wide.matrices),
        )

    @jax.jit
    def squares(self) -> Squares:
        shared = list(zip(self.matrices, self.coefficients, strict=True))
        return _squares.squares(self.dense, self.looked_up, shared, self.form, self.format)

    @jax.jit
    def add_to(self, total: jax.Array | None, weights: jax.Array) -> jax.Array:
        def on_tensor_cores(bits: int) -> jax.Array:
            return self.times(weights, bits)._sum_of_rows()

        def in_float32() -> jax.Array:
            wide = jax.tree.map(lambda x: widen(x) if _is_float(x) else x, self)
            return dataclasses.replace(wide, format=FULL).times(weights)._sum_of_rows()

        parts = [] if total is None else [total]
        if self.dense or self.looked_up:
            parts.append(_arithmetic.by_rounding(self.format, on_tensor_cores, in_float32))
        for matrix, k in zip(self.matrices, self.coefficients, strict=True):
            # A matrix that is not finite has put every example in doubt, and all weights are 0.
            finite = jnp.where(jnp.isfinite(matrix), widen(matrix), 0)
            parts.append(finite * Built(k).add_to(None, weights))
        return functools.reduce(jnp.add, parts)

    @functools.partial(jax.jit, static_argnames="bits")
    def times(self, weights: jax.Array, bits: int | None = None) -> "Factored":
        """The weighted gradients. Factors that tensor cores will read are rounded to `bits`."""

        def factor(x: jax.Array) -> jax.Array:
            product = weighted(x, weights)
            return (_arithmetic.rounded(product, bits) if bits else product).astype(x.dtype)

        rows = self.looked_up
        return dataclasses.replace(
            self,
            dense=self.dense and self.dense.map_narrower(factor),
            looked_up=rows and dataclasses.replace(rows, entries=factor(rows.entries)),
            coefficients=tuple(weighted(k, weights) for k in self.coefficients),
        )

    @jax.jit
    def explicit(self) -> Built:
        terms = self.of_examples(lambda x: unmarked(x) if _is_float(x) else x)
        pairs = zip(terms.matrices, terms.coefficients, strict=True)
        parts = [widen(matrix)[None] * k for matrix, k in pairs]
        if terms.dense:
            parts.append(terms.dense.built(self.form, self.format))
        if terms.looked_up:
            parts.append(jax.vmap(LookedUp.table)(terms.looked_up))
        return Built(functools.reduce(jnp.add, parts))

    def _sum_of_rows(self) -> jax.Array:
        total = self.dense.sum(self.form, self.format) if self.dense else None
        total = self.looked_up.added_to(total) if self.looked_up else total
        assert total is not None
        return total


Holder = Built | LookedUp | Factored


def _is_float(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)
