"""The state of `privatize`, and how to find it in an optimizer's."""

import warnings
from typing import Any, NamedTuple

import jax
import numpy as np

from optix_ops._checks import is_traced


class PrivatizeState(NamedTuple):
    """The state of `privatize`. It is a secret: whoever has it can subtract the noise.

    Attributes:
      count: the steps taken.
      key: two 32-bit words, from which the noise and the batch of every step follow.
      noise_multiplier: the least that any step has used.
      sampling_rate: the most that any step was planned for, or 0 without a `PrivacyPlan`.
    """

    count: jax.Array  # type: ignore[assignment]
    key: jax.Array
    noise_multiplier: jax.Array
    sampling_rate: jax.Array


def read_state(function: str, tree: Any) -> list[np.ndarray]:
    """The fields of the one `PrivatizeState` in `tree`."""
    found = _states_in(tree)
    if len(found) != 1:
        raise ValueError(
            f"{function}: the state must come from an optimizer with exactly one privatize, but "
            f"it has {len(found)}. Use optax.chain(plan.privatize(), ...), and restore "
            "checkpoints into the structure that its init gives."
        )
    if any(map(is_traced, found[0])) or np.ndim(found[0][0]):
        raise TypeError(f"{function}: the state must be of one run, and outside jax.jit.")
    if _comes_late(tree):
        warnings.warn(
            f"{function}: privatize is not first in its chain. A transformation in front of it "
            "can scale the clipped sums beyond their bound, and epsilon then does not hold.",
            stacklevel=4,
        )
    return list(map(np.asarray, found[0]))


def _states_in(tree: Any) -> list[PrivatizeState]:
    nodes = jax.tree.leaves(tree, lambda x: isinstance(x, PrivatizeState))
    return [node for node in nodes if isinstance(node, PrivatizeState)]


def _comes_late(tree: Any) -> bool:
    """Whether some chain has the state of another transformation before that of `privatize`."""
    for parts in jax.tree.leaves(tree, lambda x: type(x) is tuple):
        if type(parts) is tuple and _states_in(parts):
            if not _states_in(parts[0]) and _is_transformation_state(parts[0]):
                return True
            if any(map(_comes_late, parts)):
                return True
    return False


def _is_transformation_state(node: Any) -> bool:
    if type(node) is tuple:
        return bool(node) and _is_transformation_state(node[0])
    kind = type(node)
    return kind.__module__.startswith(("optax.", "optix_ops.")) and kind.__name__.endswith("State")
