"""Gradients whose entries are at hand: built for each example, or rows of a table.

These and `Factored` are the *holders*. A holder has a block's gradients for all examples, which are
on the first axis of its arrays, and these methods:

    settled()                 ready for the three below
    squares()                 each example's squared norm
    add_to(total, weights)    total + sum_i weights_i * g_i, in standard form
    explicit()                a holder with `entries`, whose squares add up to the squared norm
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops import _devices
from optix_ops._dtypes import widen
from optix_ops._per_example._arithmetic import (
    FULL,
    Format,
    settled,
    sum_of_squares,
    unmarked,
    written_once,
)
from optix_ops._per_example._norms._form import Form, Role

# Up to this many ids, comparing each with each is faster than sorting them.
_FEW_IDS = 256


class Squares(NamedTuple):
    """For each example, the squared norm lies between `upper - 2 * margin` and `upper`."""

    upper: jax.Array
    margin: jax.Array

    @classmethod
    def of(cls, entries: jax.Array) -> "Squares":
        """Nothing cancels in a sum of squares. The margin is for those that underflow."""
        squares = sum_of_squares(entries)
        lost = float(np.prod(entries.shape[1:]) * jnp.finfo(squares.dtype).tiny)
        return cls(squares + lost, jnp.full_like(squares, lost))


def weighted(x: jax.Array, weights: jax.Array) -> jax.Array:
    """Each example's part of `x` times its weight, in at least float32."""
    x = widen(x)
    return x * jnp.expand_dims(weights.astype(x.dtype), range(1, x.ndim))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Built:
    entries: jax.Array

    def of_examples(self, pick: Callable[[jax.Array], jax.Array]) -> "Built":
        return Built(pick(self.entries))

    def settled(self) -> "Built":
        if _devices.is_accelerator():
            return Built(written_once(self.entries))
        return Built(settled(self.entries))

    def squares(self) -> Squares:
        return Squares.of(self.entries)

    def add_to(self, total: jax.Array | None, weights: jax.Array) -> jax.Array:
        if _devices.is_accelerator():
            is_added = jnp.expand_dims(weights != 0, range(1, self.entries.ndim))
            more = weighted(jnp.where(is_added, self.entries, 0), weights).sum(0)
        else:  # A sum over the first axis can be thirty times as slow as this product.
            weights = weights.astype(self.entries.dtype)
            more = jnp.tensordot(weights, self.entries, 1, precision="highest")
        return more if total is None else total + more

    def explicit(self) -> "Built":
        return Built(widen(unmarked(self.entries)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LookedUp:
    """`entries[..., t, :]` is added to row `ids[..., t]` of a group's table.

    Settling adds up the rows that have one id, in the place of the first. So ids (7, 2, 7) with
    rows (x, y, z) get the rows (x + z, y, 0), and no two rows are left to cancel.
    """

    ids: jax.Array
    entries: jax.Array
    form: Form = dataclasses.field(metadata={"static": True})

    def of_examples(self, pick: Callable[[jax.Array], jax.Array]) -> "LookedUp":
        return LookedUp(pick(self.ids), pick(self.entries), self.form)

    def settled(self, format: Format = FULL) -> "LookedUp":
        rows = self.entries
        if self.ids.shape[-1] > 1:
            rows = jax.vmap(jax.vmap(_merged))(self.ids, rows)
        return LookedUp(self.ids, settled(rows, format), self.form)

    def squares(self) -> Squares:
        return Squares.of(self.entries)

    def add_to(self, total: jax.Array | None, weights: jax.Array) -> jax.Array:
        return dataclasses.replace(self, entries=weighted(self.entries, weights)).added_to(total)

    def added_to(self, total: jax.Array | None) -> jax.Array:
        """`total` plus all examples' rows as they are."""
        rows = widen(self.entries)
        if total is None:
            total = jnp.zeros_like(rows, shape=self.form.standard_shape)
        return jax.vmap(_add_rows, (0, 1, 1))(total, self.ids, rows.astype(total.dtype))

    def table(self) -> jax.Array:
        """The whole table, if this holds one example and has no axis for examples."""
        return self.of_examples(lambda x: x[None]).added_to(None)

    def against(self, matrix: jax.Array, summed: Role) -> jax.Array:
        """One example's `table() * matrix`, summed over one side, which keeps size 1."""
        matrix = jnp.broadcast_to(matrix, self.form.standard_shape)
        rows = self.entries * jnp.take_along_axis(matrix, self.ids[..., None], 1)
        if summed == Role.LEFT:
            return rows.sum(1, keepdims=True)
        zeros = jnp.zeros_like(rows, shape=(*matrix.shape[:2], 1))
        return jax.vmap(_add_rows)(zeros, self.ids, rows.sum(2, keepdims=True))

    def explicit(self) -> "LookedUp":
        return dataclasses.replace(self, entries=widen(unmarked(self.entries)))


def _add_rows(table: jax.Array, ids: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[ids].add(rows, mode="promise_in_bounds", wrap_negative_indices=False)


def _merged(ids: jax.Array, rows: jax.Array) -> jax.Array:
    if len(ids) <= _FEW_IDS:
        places = jnp.arange(len(ids), dtype=np.int32)[None]
        first = jnp.where(ids[:, None] == ids[None], places, len(ids)).min(1)
    else:
        order = jnp.argsort(ids)
        first = order[jnp.searchsorted(ids[order], ids)]
    return _add_rows(jnp.zeros_like(rows), first, rows)
