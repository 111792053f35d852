"""The ways in which examples under `jax.vmap` could still meet.

The bound on a clipped sum needs each example's gradient to depend on that example alone. Both
checks look into every call, loop and branch, since a way that is missed voids the bound in silence.
"""

from collections.abc import Hashable

import jax
from jax.extend import core

from optix_ops._jaxpr import DRAWS, has_users_batching_rule, inner_programs, with_inner

# These name an axis, but send nothing over it.
_LOCAL = ("axis_index", "pvary")
# With any other `vmap_method`, a callback or a foreign function is given the whole batch.
_ONE_AT_A_TIME = (None, "sequential", "sequential_unrolled")
_USE_A_KEY = (*DRAWS, "random_fold_in", "random_split")


def sees_the_batch(eqn: core.JaxprEqn) -> bool:
    """Whether under `jax.vmap` one example's result of `eqn` could depend on other examples."""
    return any(
        inner.params.get("vmap_method") not in _ONE_AT_A_TIME
        or has_users_batching_rule(inner)
        or _draws_from_the_first_key(inner)
        for inner in with_inner([eqn])
    )


def _draws_from_the_first_key(eqn: core.JaxprEqn) -> bool:
    """XLA's own generator, which is behind the `rbg` keys, does so for a whole batch."""
    if eqn.primitive.name not in _USE_A_KEY:
        return eqn.primitive.name == "rng_bit_generator"
    key = eqn.invars[0].aval
    return isinstance(key, jax.core.ShapedArray) and "rbg" in str(key.dtype)


def refuse_collectives(jaxpr: core.Jaxpr, inner_axes: frozenset[Hashable] = frozenset()) -> None:
    """Raises if `jaxpr` communicates over an axis that a map around it has named.

    `inner_axes` are those of maps inside the loss, which run over the data of one example.
    """
    for eqn in jaxpr.eqns:
        name, params = eqn.primitive.name, eqn.params
        named = params.get("axis_name", params.get("axes", ()))
        for axis in named if isinstance(named, tuple | list | frozenset) else (named,):
            is_position = hasattr(axis, "__index__")  # As the axes of an ordinary sum are.
            if not is_position and axis not in inner_axes and name not in _LOCAL:
                raise ValueError(
                    f"The loss calls {name} over the axis {axis!r}, which lets one example change "
                    "the gradients of others. Remove the collective (for BatchNorm, use GroupNorm "
                    "instead), and sum the clipped gradients over that axis afterwards."
                )
        bound = inner_axes
        if name == "shard_map":
            bound |= params["newly_manual_axes"]
        for inner in inner_programs(eqn):
            refuse_collectives(inner, bound)
