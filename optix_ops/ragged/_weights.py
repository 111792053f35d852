"""The places where a cell multiplies by a large weight, or looks rows up in one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.extend import core

from optix_ops.ragged import _program

_WEIGHT_OPERANDS = {"dot_general": (0, 1), "gather": (0,), "dynamic_slice": (0,)}


def moves(tangent: Any) -> bool:
    """Whether a derivative is being taken with respect to this value."""
    return not isinstance(tangent, SymbolicZero)


@dataclasses.dataclass(frozen=True)
class Use:
    """An equation of a weight that no step changes, and of other operands: its factors.

    Attributes:
        eqn: The equation.
        side: Which operand is the weight.
        weight: The weight's index among the cell's constants.
    """

    eqn: Any
    side: int
    weight: int

    @classmethod
    def find(cls, eqn: Any, constants: dict[core.Var, int], lanes: int) -> "Use | None":
        """The use that `eqn` makes of one of the constants, if it is worth hoisting."""
        for side in _WEIGHT_OPERANDS.get(eqn.primitive.name, ()):
            weight, result = eqn.invars[side], eqn.outvars[0].aval
            if (
                isinstance(weight, core.Var)
                and weight in constants
                and jnp.issubdtype(result.dtype, jnp.inexact)
                # Hoisting stores a result for each lane and step: a small weight does not repay it.
                and eqn.invars[side].aval.size > 2 * lanes * result.size
            ):
                return cls(eqn, side, constants[weight])
        return None

    def factors(self, operands: Sequence[Any]) -> list[Any]:
        """The operands other than the weight."""
        return [*operands[: self.side], *operands[self.side + 1 :]]

    @property
    def keys(self) -> list[int]:
        """A key for each factor. Uses that share a factor share its key."""
        return self.factors([id(atom) for atom in self.eqn.invars])

    def __call__(self, factors: Sequence[Any], weight: jax.Array) -> jax.Array:
        return _program.apply(self.eqn, [*factors[: self.side], weight, *factors[self.side :]])[0]

    def bind(self, weight: jax.Array) -> Callable[[Sequence[Any]], jax.Array]:
        """The use as a function of its factors, with the weight laid out for a loop."""
        params = self.eqn.params
        if self.eqn.primitive.name == "dot_general":
            summed = params["dimension_numbers"][0][self.side]
            if (self.eqn.invars[1 - self.side].aval.ndim, weight.ndim, len(summed)) == (1, 2, 1):
                layouts = (weight.T, weight) if summed[0] else (weight, weight.T)
                options = params["precision"], params["preferred_element_type"]
                return lambda factors: _times(options, factors[0], *layouts)
        return lambda factors: self(factors, weight)

    def zeros(self, grid: tuple[int, int]) -> jax.Array:
        """A zero result for each step and lane."""
        result = self.eqn.outvars[0].aval
        zeros = jnp.zeros(grid + result.shape, result.dtype)
        return jax.lax.pcast(zeros, tuple(result.manual_axis_type.varying), to="varying")

    def change(self, stored: dict[int, Any], weight: jax.Array, tangent: jax.Array) -> jax.Array:
        """How the result at each row of stored factors changes as the weight moves by `tangent`."""
        use = functools.partial(jax.vmap(self, (0, None)), [stored[key] for key in self.keys])
        return jax.jvp(use, [weight], [tangent])[1]


def _dot(options: Any, vector: jax.Array, matrix: jax.Array, axis: int) -> jax.Array:
    return jax.lax.dot_general(vector, matrix, (((0,), (axis,)), ((), ())), *options)


@functools.partial(jax.custom_jvp, nondiff_argnums=[0])
def _times(options: Any, vector: jax.Array, matrix: jax.Array, transposed: jax.Array) -> jax.Array:
    """`vector @ matrix`, whose gradient reads `transposed`: CPUs sum fastest over a first axis."""
    return _dot(options, vector, matrix, 0)


@functools.partial(_times.defjvp, symbolic_zeros=True)
def _times_jvp(options: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (vector, matrix, transposed), (d_vector, d_matrix, _) = primals, tangents
    terms = [_dot(options, d_vector, transposed, 1)] if moves(d_vector) else []
    terms += [_dot(options, vector, d_matrix, 0)] if moves(d_matrix) else []
    return _dot(options, vector, matrix, 0), functools.reduce(jnp.add, terms)
