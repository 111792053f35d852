"""What a user's cell is, its first call, and its keys."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops._checks import leaf_name
from optix_ops._draws._loose import ENTRY_BY_ENTRY, loose_draws
from optix_ops._trees import PyTree

# (carry, row) -> (carry, y), and the same with a key as a third argument
Cell = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
KeyedCell = Callable[[PyTree, PyTree, jax.Array], tuple[PyTree, PyTree]]


def check_key(function: str, key: object) -> None:
    """Raises unless `key` is `None` or one JAX key, typed or raw."""
    if isinstance(key, jax.Array | np.ndarray):
        is_typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
        if key.ndim == 0 if is_typed else (key.ndim == 1 and key.dtype == np.uint32):
            return
    if key is not None:
        raise TypeError(
            f"{function}: key must be one JAX key, such as jax.random.key(0), got {key!r}."
        )


def keys_for(key: jax.Array | None, count: int) -> jax.Array | None:
    """A key for each of `count` items. They do not depend on how much padding follows."""
    if key is None:
        return None
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count, dtype=np.uint32))


def refuse_shared_draws(cell: core.Jaxpr) -> None:
    """Raises if the cell masks or perturbs its values by numbers that are the same at every row."""
    for draw in loose_draws(cell).values():
        if draw.meets_data_in in ENTRY_BY_ENTRY:
            raise ValueError(
                f"scan: the cell draws random numbers at {draw.line} from a key that is the same "
                "for all rows, so all would get one mask. Pass scan(..., key=key), and draw from "
                "the cell's third argument. If the rows are meant to share them, draw outside it."
            )


def taking_pairs(cell: Cell | KeyedCell) -> Cell:
    """The cell as a function of `carry` and `(row, key)`, whose key may be `None`."""
    call: Callable[..., tuple[PyTree, PyTree]] = cell

    def on_pair(carry: PyTree, pair: tuple[PyTree, jax.Array | None]) -> tuple[PyTree, PyTree]:
        row, key = pair
        return call(carry, row) if key is None else call(carry, row, key)

    return on_pair


def first_call(function: str, name: str, cell: Cell, carry: PyTree, row: PyTree) -> PyTree:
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


def typed_like(tree: PyTree, other: PyTree) -> PyTree:
    """`tree` in the dtypes of `other`, which settles those of Python numbers."""
    return jax.tree.map(lambda x, like: jnp.asarray(x, like.dtype), tree, other)


def _describe(tree: PyTree) -> str:
    return str(jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(np.shape(x))}", tree))
