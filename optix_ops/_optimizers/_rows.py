"""A few rows of a table, as its gradient or its update."""

from collections.abc import Callable, Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from optix_ops._documents import replicated
from optix_ops._raising import raise_if
from optix_ops._seal import SEAL, is_broken
from optix_ops._trees import PyTree


@jax.tree_util.register_pytree_with_keys_class
class Rows:
    """An array that is zero but for some rows. `table + rows` adds them, so Optax can apply it.

    It is a pytree only to pass through `jit`. A transformation that maps over its leaves, as most
    of Optax's do, would change the indices too, and that is an error where the result is used.

    Args:
        indices: A vector of integers. Those that repeat add up, and negative ones count from the
            end. One outside the table is an error, unless its values are zero.
        values: One row for each index.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> rows = ox.Rows(jnp.array([2, 0, 2]), jnp.array([1.0, 5.0, 10.0]))
        >>> (jnp.zeros(4) + rows).tolist()
        [5.0, 0.0, 11.0, 0.0]
    """

    __slots__ = ("_indices", "_seal", "_values")
    __array_ufunc__ = None  # So that a NumPy table leaves the sum to `__radd__`.

    def __init__(self, indices: ArrayLike, values: ArrayLike) -> None:
        self._indices, self._values, self._seal = _as_indices(indices), jnp.asarray(values), SEAL
        if self._indices.ndim != 1 or self._values.shape[:1] != self._indices.shape:
            raise ValueError(
                "Rows: indices must be a vector, and values have a row for each, got the shapes "
                f"{self._indices.shape} and {self._values.shape}. Flatten their leading axes."
            )

    @property
    def indices(self) -> jax.Array:
        """The rows' places in the table."""
        return self._indices

    @property
    def values(self) -> jax.Array:
        """The rows."""
        return self._values

    def __radd__(self, table: jax.Array | np.ndarray) -> jax.Array:
        table = jnp.asarray(table)
        indices, values = for_table("Rows", self, table.shape)

        def add(table: jax.Array, indices: jax.Array, values: jax.Array) -> jax.Array:
            return table.at[indices].add(values.astype(table.dtype), mode="drop")

        return on_table(add, table, indices, values, gives_table=True)

    def __repr__(self) -> str:
        return f"Rows(indices={self.indices!r}, values={self.values!r})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, PyTree]], None]:
        keys = map(jax.tree_util.GetAttrKey, ("indices", "values", "seal"))
        return list(zip(keys, (self._indices, self._values, self._seal), strict=True)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[PyTree]) -> Self:
        self = object.__new__(cls)
        self._indices, self._values, self._seal = children
        return self


def _as_indices(indices: ArrayLike) -> jax.Array:
    array = indices if isinstance(indices, jax.Array) else np.asarray(indices)
    if array.dtype.kind not in "iu":
        raise TypeError(f"Rows: indices must be integers, got {array.dtype}.")
    if isinstance(array, np.ndarray):  # JAX would drop the upper half, and hit another row.
        limits = np.iinfo(np.int32)
        array = array.astype(np.float64).clip(limits.min, limits.max).astype(np.int32)
    return jnp.asarray(array)


def for_table(subject: str, rows: Rows, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    """The indices and values, checked. An index is from 0 up, and `shape[0]` stands for no row.

    Where a compiled program cannot raise, values outside the table are dropped, as JAX drops them,
    and those of `Rows` that were mapped over are NaN.
    """
    indices, values = replicated(rows.indices), replicated(rows.values)
    if not shape or values.shape[1:] != shape[1:]:
        raise ValueError(
            f"{subject} has rows of shape {values.shape[1:]}, but the table has the shape {shape}."
        )
    # `optax.apply_if_finite` and the like skip a step with zeros in every leaf, which is right.
    is_skipped = (rows._seal == 0) & ~values.any()
    is_mapped = is_broken(
        rows._seal + is_skipped.astype(np.int32) * SEAL,
        f"{subject}: a transformation has treated Rows as plain arrays, and changed the indices. "
        "Use decayed_adagrad(lazy=True) alone for these leaves, with optax.partition for others. "
        "Put scales and schedules in its learning_rate.",
    )
    places = as_int32(indices)
    places = jnp.where(places < 0, places + shape[0], places)
    is_inside = (places >= 0) & (places < shape[0])
    places = jnp.where(is_inside, places, shape[0])
    is_outside = raise_if(
        (~is_inside & is_not_zero(values)).any(),
        f"{subject}: an index is outside the table of {shape[0]} rows.",
    )
    # Each flag must be used to be raised. This one changes nothing: all places are within it.
    places = jnp.minimum(places, shape[0] + is_outside.astype(np.int32))
    return places, values if is_mapped is False else jnp.where(is_mapped, jnp.nan, values)


def is_not_zero(values: jax.Array) -> jax.Array:
    """For each row."""
    return values.any(tuple(range(1, values.ndim)))


def as_int32(indices: jax.Array) -> jax.Array:
    """An index that is too large for it stays outside any table."""
    narrow = indices.astype(np.int32)
    fits = (narrow.astype(indices.dtype) == indices) & ((narrow < 0) == (indices < 0))
    return jnp.where(fits, narrow, np.iinfo(np.int32).max)


def on_table(
    function: Callable[..., jax.Array], table: jax.Array, *rows: jax.Array, gives_table: bool
) -> jax.Array:
    """`function(table, *rows)`, which gives the table or rows. An explicit mesh has to be told."""
    sharding = jax.typeof(table).sharding
    if not sharding.mesh.explicit_axes:
        return function(table, *rows)
    result = sharding if gives_table else sharding.update(spec=PartitionSpec())
    axes = sharding.mesh.explicit_axes
    return jax.sharding.auto_axes(function, axes=axes, out_sharding=result)(table, *rows)
