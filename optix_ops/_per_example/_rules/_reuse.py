"""A layer's own product, taken in the form that clipping needs too.

For a weight `v` that is normalized or penalized, the norms need `a @ v`, which costs as much as the
layer itself. The layer computes `a @ (v * c)`, with one `c` for each output, or with none. That is
also `(a @ v) * c`. Written so, and from the very arrays that the norms use, XLA takes the product
only once.
"""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import wide_dtype
from optix_ops._per_example._arithmetic import Format, format_of, settled, settled_matrix
from optix_ops._per_example._norms._dense import through_matrix
from optix_ops._per_example._norms._form import Role
from optix_ops._per_example._rules._scaling import Operand, ScaledMatrix, as_scaled_matrix
from optix_ops._per_example._rules._terms import Passage
from optix_ops._per_example._trace._program import Program, Step, Value


def reuse_products(
    program: Program, wanted: Sequence[Value], passages: Collection[Passage]
) -> None:
    """Rewrites the dense layers that lead to `wanted`, if clipping takes their product anyway."""
    for step in program.steps_for(wanted):
        if step.name == "dot_general" and (side := _side_of_weight(step)) is not None:
            _rewrite(step, side, passages)


def _side_of_weight(step: Step) -> int | None:
    """Which operand is a shared matrix, if `step` is a dense layer in float32 or float64."""
    summed, batch = step.params["dimension_numbers"]
    dtype, *others = (x.aval.dtype for x in (*step.inputs, *step.outputs))
    if any(batch) or any(other != dtype for other in others) or wide_dtype(dtype) != dtype:
        return None
    for side in 0, 1:
        weight, inputs = step.inputs[side], step.inputs[1 - side]
        is_over_features = tuple(summed[1 - side]) == (len(inputs.shape) - 1,)
        if not weight.is_own and len(weight.shape) == 2 and inputs.is_own and is_over_features:
            return side
    return None


def _rewrite(step: Step, side: int, passages: Collection[Passage]) -> None:
    matrix, inputs = step.inputs[side], step.inputs[1 - side]
    [summed] = step.params["dimension_numbers"][0][side]
    scalings: list[ScaledMatrix] = []
    while Passage(inputs, matrix) not in passages:
        parts = as_scaled_matrix(Operand.of(matrix))
        if not parts or parts.matrix.value.shape != matrix.shape or summed in parts.by.spanned:
            return
        matrix, scalings = parts.matrix.value, [parts, *scalings]
    format = format_of(step.params["precision"], inputs.aval.dtype)
    multiply = functools.partial(_product, format, Role.RIGHT if summed else Role.LEFT)

    def apply(a: jax.Array, v: jax.Array, *coefficients: jax.Array) -> list[jax.Array]:
        result = multiply(a, v)
        for scaling, c in zip(scalings, coefficients, strict=True):
            result = scaling.scale(result, jnp.reshape(c, (1, -1)))
        result = result.reshape(*a.shape[:-1], result.shape[-1])
        # `dot_general` puts the axis of its first operand first.
        return [result if side else jnp.moveaxis(result, -1, 0)]

    step.name, step.apply = "a product that is used again", apply
    step.inputs = [inputs, matrix, *(scaling.by.value for scaling in scalings)]


def _product(format: Format, summed: Role, a: jax.Array, v: jax.Array) -> jax.Array:
    """The rows of `a` times `v`, with shape (rows, outputs)."""
    rows = a.reshape(1, -1, a.shape[-1])
    product = through_matrix(settled(rows, format), settled_matrix(v[None], format), summed, format)
    # Settling hides NaN and infinity. An example with either has no finite gradient anyway.
    return jnp.where(jnp.isfinite(rows).all(2, keepdims=True), product, jnp.nan)[0]
