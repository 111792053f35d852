"""The first call of a user's cell, and the inputs that it gets when there are no real ones."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops.ragged._segments import select, take

Cell = Callable[[Any, Any], tuple[Any, Any]]


@jax.jit
def take_or_make_up(tree: Any, index: Any, real: Any) -> Any:
    """The rows at `index` if `real`, and otherwise rows at which an ordinary cell is smooth.

    Their numbers are positive, below one and unequal, so logarithms and normalizations are finite.
    """

    def made_up(x: jax.Array) -> jax.Array:
        shape = x.shape[1:]
        if not jnp.issubdtype(x.dtype, jnp.inexact):
            return jnp.ones_like(x, shape=index.shape + shape)
        row = jnp.linspace(0.25, 0.75, math.prod(shape)).reshape(shape).astype(x.dtype)
        return jax.lax.broadcast(row, index.shape)

    return select(real, take(tree, index), jax.tree.map(made_up, tree))


def first_call(function: str, name: str, cell: Cell, carry: Any, row: Any) -> Any:
    """Calls the cell outside any loop, checks its result, and returns the new carry.

    Flax linen and Haiku create a module's parameters in its first call, which a loop would trap.
    """
    carry = jax.tree.map(jnp.asarray, carry)
    result = cell(carry, row)
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError(
            f"{function}: {name} must return a pair (carry, y), got {_describe(result)}. "
            "Return (carry, None) if there is no output."
        )
    new = result[0]
    structure: object = jax.tree.structure(new)
    if structure != jax.tree.structure(carry):
        raise TypeError(
            f"{function}: {name} was given the carry {_describe(carry)} and returned "
            f"{_describe(new)}. It must return (carry, y), with a carry of the same structure."
        )
    for (path, old), leaf in zip(
        jax.tree.leaves_with_path(carry), jax.tree.leaves(new), strict=True
    ):
        before, after = jax.typeof(old), jax.typeof(leaf)
        dtype = jnp.result_type(old, leaf) if before.weak_type else before.dtype
        if (before.shape, dtype) != (after.shape, after.dtype):
            raise TypeError(
                f"{function}: {name} turned the carry '{leaf_name(path)}' from {_describe(old)} "
                f"into {_describe(leaf)}. Its shape and dtype must stay the same: start from one "
                "segment's state, with no batch axis, in the dtype that the cell returns."
            )
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jax.typeof(leaf).dtype), new)


def typed_like(tree: Any, other: Any) -> Any:
    """`tree` in the dtypes of `other`, which settles those of Python numbers."""
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), tree, other)


def _describe(tree: Any) -> str:
    return str(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(np.shape(x))}", tree))
