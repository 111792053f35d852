"""`lax.ragged_dot`, as a mixture of experts uses it, in forms that `jax.vmap` can map.

The rows come sorted by expert, and `sizes` says how many each expert has. Rows after the last
expert's belong to none.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# The parameters of the product's equation. Each has a type of its own.
Params = Mapping[str, Any]
Shapes = Sequence[tuple[int, ...]]
# (rows, weights, sizes) -> each row times its expert's weights
Multiply = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]

# (rows, in) and (rows, out) -> (experts, in, out)
_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), (0,), ())


def is_weight_gradient(params: Params, shapes: Shapes) -> bool:
    summed, _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return (
        _is_plain(params, shapes) and len(shapes[1]) == 2 and list(map(list, summed)) == [[0], [0]]
    )


def is_by_rows(params: Params, shapes: Shapes) -> bool:
    """Whether it multiplies each row by its expert's weights."""
    (summed, _), _ = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return _is_plain(params, shapes) and list(summed) == [1]


def _is_plain(params: Params, shapes: Shapes) -> bool:
    numbers = params["ragged_dot_dimension_numbers"]
    is_batched = bool(numbers.dot_dimension_numbers[1][0]) or len(shapes[2]) != 1
    is_matrix = len(shapes[0]) == 2 and list(numbers.lhs_ragged_dimensions) == [0]
    return is_matrix and not is_batched and params["group_offset"] is None


def experts_of(sizes: jax.Array, rows: int) -> jax.Array:
    """Each row's expert. Sizes (2, 0, 1) give (0, 0, 2, 3) for 4 rows: the last has none."""
    ends = jnp.cumsum(sizes.astype(np.int32))
    return jnp.sum(jnp.arange(rows, dtype=np.int32)[:, None] >= ends[None], 1, dtype=np.int32)


def spread(rows: jax.Array, experts: jax.Array, count: int) -> jax.Array:
    """Rows that are `count` times as wide, and zero outside their own expert's columns."""
    is_own = jax.nn.one_hot(experts, count, dtype=bool)
    return jax.lax.collapse(jnp.where(is_own[..., None], rows[..., None, :], 0), -2)


def weight_gradient(
    params: Params, result: jax.core.ShapedArray, *arrays: jax.Array
) -> list[jax.Array]:
    """The experts' gradients, as one ordinary product of the `spread` rows."""
    inputs, cotangent, sizes = arrays
    experts = experts_of(sizes, len(inputs))
    product = jax.lax.dot_general(
        spread(inputs, experts, len(sizes)),
        jnp.where(experts[:, None] < len(sizes), cotangent, 0),
        _OVER_ROWS.dot_dimension_numbers,
        params["precision"],
        result.dtype,
    )
    return [product.reshape(result.shape)]


def by_rows(multiply: Multiply) -> Multiply:
    """`multiply`, which under `jax.vmap` sorts all examples' rows by expert and runs once."""
    mappable = jax.custom_batching.custom_vmap(multiply)

    @mappable.def_vmap
    def merged(size: int, is_mapped: list[bool], *arrays: jax.Array) -> tuple[jax.Array, bool]:
        rows, weights, sizes = (
            x if mapped or i == 1 else jax.lax.broadcast(x, (size,))
            for i, (x, mapped) in enumerate(zip(arrays, is_mapped, strict=True))
        )
        if is_mapped[1]:
            return jax.lax.map(lambda each: mappable(*each), (rows, weights, sizes)), True
        experts = jax.vmap(functools.partial(experts_of, rows=rows.shape[1]))(sizes).ravel()
        order, totals = _sorted(experts, sizes.shape[1])
        results = mappable(jax.lax.collapse(rows, 0, 2)[order], weights, totals.astype(sizes.dtype))
        return results[jnp.argsort(order)].reshape(*rows.shape[:2], *results.shape[1:]), True

    return mappable


def sum_by_expert(
    experts: jax.Array,
    count: int,
    left: jax.Array,
    right: jax.Array,
    *,
    precision: jax.lax.Precision,
    preferred_element_type: np.dtype,
) -> jax.Array:
    """`left^T right` over each expert's rows, which come in any order."""
    order, totals = _sorted(experts, count)
    return jax.lax.ragged_dot_general(
        left[order], right[order], totals, _OVER_ROWS, precision, preferred_element_type
    )


def _sorted(experts: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """The order that sorts rows by expert, and how many each has.

    They are counted again, so that no example's wrong sizes can move the rows of another.
    """
    return jnp.argsort(experts), jax.nn.one_hot(experts, count, dtype=np.int32).sum(0, np.int32)
