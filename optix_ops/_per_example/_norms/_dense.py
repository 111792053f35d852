"""The term `left^T right`, and the matrix products that are taken of its factors."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example import _arithmetic
from optix_ops._per_example._arithmetic import Format
from optix_ops._per_example._norms._form import Form, Role
from optix_ops._per_example._trace import _ragged_dot


class Dense(NamedTuple):
    """Factors of shape (..., groups, rows, width), and each row's expert if there are experts."""

    left: jax.Array
    right: jax.Array
    experts: jax.Array | None = None

    def map(self, function: Callable[[jax.Array], jax.Array]) -> "Dense":
        return Dense(function(self.left), function(self.right), self.experts)

    def map_narrower(self, function: Callable[[jax.Array], jax.Array]) -> "Dense":
        if self.right.shape[-1] < self.left.shape[-1]:
            return self._replace(right=function(self.right))
        return self._replace(left=function(self.left))

    def built(self, form: Form, format: Format) -> jax.Array:
        """Each example's gradient, in standard form."""
        return _arithmetic.einsum("...tl,...tr->...lr", self._spread(form), self.right, format)

    def sum(self, form: Form, format: Format) -> jax.Array:
        """The sum over examples, as one product over all their rows, like a plain step's."""
        left, right, experts = jax.tree.map(
            lambda x: jax.lax.collapse(x.swapaxes(0, 1), 1, 3), self
        )
        if experts is None:
            return _arithmetic.einsum("gtl,gtr->glr", left, right, format)

        def of_group(group: Dense) -> jax.Array:
            assert group.experts is not None
            multiply = functools.partial(
                _ragged_dot.sum_by_expert, group.experts, form.size(Role.EXPERT)
            )
            return _arithmetic.exactly(multiply, group.left, group.right, format)

        return jax.lax.map(of_group, Dense(left, right, experts)).reshape(form.standard_shape)

    def against(self, matrix: jax.Array, summed: Role, form: Form, format: Format) -> jax.Array:
        """`left^T right * matrix`, summed over one side, which keeps size 1.

        Over the left side that is `sum_t (left @ matrix)[t] * right[t]`, one product of the size of
        the layer's own. That side's factor and `matrix` must be settled.
        """
        is_left = summed == Role.LEFT
        through, other = (self._spread(form), self.right) if is_left else (self.right, self.left)
        passed = through_matrix(through, matrix, summed, format)
        sums = _arithmetic.sum_over(passed * widen(other), passed.ndim - 2)[..., None, :]
        return sums if is_left else sums.mT

    def _spread(self, form: Form) -> jax.Array:
        if self.experts is None:
            return self.left
        return _ragged_dot.spread(self.left, self.experts, form.size(Role.EXPERT))


def through_matrix(factor: jax.Array, matrix: jax.Array, summed: Role, format: Format) -> jax.Array:
    """A factor's rows times `matrix`, over the matrix's side `summed`. Both must be settled."""
    group = factor.ndim - 3
    numbers = ((factor.ndim - 1,), (1 if summed == Role.LEFT else 2,)), ((group,), (0,))
    multiply = functools.partial(jax.lax.dot_general, dimension_numbers=numbers)
    return jnp.moveaxis(_arithmetic.exactly(multiply, factor, matrix, format), 0, group)
