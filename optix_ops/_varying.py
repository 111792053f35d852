"""The axes of a surrounding `jax.shard_map` along which arrays differ."""

from typing import Any

import jax


def varying_axes(tree: Any) -> frozenset[str]:
    """Those along which some leaf differs."""
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(t.manual_axis_type.varying for t in types))


def vary_with(tree: Any, others: Any = None) -> Any:
    """`tree` with every leaf varying wherever any leaf of it or of `others` does."""
    axes = varying_axes((tree, others))

    def vary(x: jax.Array) -> jax.Array:
        missing = tuple(sorted(axes - varying_axes(x)))
        return jax.lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(vary, tree)
