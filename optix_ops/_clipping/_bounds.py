"""Bounds on what one example adds to a sum, and the weights that enforce them."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import check_number, is_traced, leaf_name
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar
from optix_ops._per_example import Gradients, weighted_sums
from optix_ops._trees import PyTree, is_weight, nodes_at

T = TypeVar("T")
# The constant of Bu et al., "Automatic Clipping" (NeurIPS 2023).
_AUTOMATIC_STABILITY = 0.01
# Clipping aims a few roundings below the bound, so that rounding does not carry it above.
_SLACK = 1 + 2.0**-21
# An accelerator's square root may be off by 2^-23 and its quotient by 2^-22 (NVIDIA's PTX manual,
# `sqrt.approx` and `div.full`). A weight goes through one root and at most two quotients.
_APPROXIMATION = 1 + 2.0**-19
# float32 ends near 1e-38 and 1e38, so these leave room for a batch size and a noise multiplier.
_LEAST_BOUND, _LARGEST_BOUND = 1e-30, 1e30
# How far two totals of the same Python numbers may differ, with much room to spare.
_PYTHON_ROUNDING = 1e-12


@dataclasses.dataclass(frozen=True)
class Bounds:
    """`clip_norm`: one number for the whole tree, or a tree of them for its subtrees."""

    function: str
    values: list[Scalar]
    structure: jax.tree_util.PyTreeDef
    # How far an array's dtype may have rounded a bound, as under `optax.inject_hyperparams`.
    rounding: float

    @classmethod
    def parse(cls, function: str, clip_norm: PyTree) -> "Bounds":
        leaves, structure = jax.tree.flatten_with_path(clip_norm)
        if not leaves:
            raise TypeError(f"{function}: clip_norm must hold a number, got {clip_norm!r}.")
        values = []
        for path, value in leaves:
            value = widen(value).real if isinstance(value, jax.Array) else value
            name = f"clip_norm at '{leaf_name(path)}'" if path else "clip_norm"
            check_number(function, name, value, at_least=_LEAST_BOUND, at_most=_LARGEST_BOUND)
            values.append(value if is_traced(value) else float(value))
        rounding = [jnp.finfo(x.dtype).eps for _, x in leaves if is_weight(x)]
        return cls(function, values, structure, float(max(rounding, default=_PYTHON_ROUNDING)))

    @property
    def total(self) -> Scalar:
        """The bound on the whole tree."""
        if any(map(is_traced, self.values)):
            return functools.reduce(jnp.hypot, self.values)
        return math.hypot(*self.values)

    def scaled_to(self, total: jax.Array) -> "Bounds":
        """These bounds in the same proportions, with another total."""
        return dataclasses.replace(self, values=[total * (x / self.total) for x in self.values])

    def share_in_use(self, group_sizes: Sequence[int]) -> float:
        """The share of the total that comes from the bounds which have any leaves under them."""
        in_use = [float(x) for x, size in zip(self.values, group_sizes, strict=True) if size]
        return math.hypot(*in_use) / float(self.total)

    def group_sizes(self, tree: PyTree) -> list[int]:
        """How many leaves of `tree` fall under each bound."""
        try:
            return [len(jax.tree.leaves(part)) for part in nodes_at(self.structure, tree)]
        except ValueError as error:
            raise ValueError(
                f"{self.function}: clip_norm must be a number, or a tree of numbers that is a "
                f"prefix of the parameters' tree. {error}"
            ) from None


def grouped(leaves: Sequence[T], group_sizes: Sequence[int]) -> list[Sequence[T]]:
    """The leaves that each bound covers."""
    ends = np.cumsum([0, *group_sizes])
    return [leaves[start:stop] for start, stop in itertools.pairwise(ends)]


def clipped_sums(
    gradients: Sequence[Gradients],
    bounds: Sequence[ArrayLike],
    group_sizes: Sequence[int],
    mask: jax.Array,
    automatic: bool = False,
    onto: Sequence[jax.Array] | None = None,
    factors: jax.Array | None = None,
) -> tuple[jax.Array, list[jax.Array]]:
    """Each example's norm; and for each leaf, `onto` plus the clipped gradients.

    An example that is masked out adds nothing. Nor does one that is not finite, whose norm is inf.
    `factors` has a number from 0 to 1 for each example, which scales its clipped gradient.
    """
    weighs = [jax.tree_util.Partial(_normalize if automatic else _clip, x) for x in bounds]
    starts = None if onto is None else grouped(onto, group_sizes)
    norms, sums = weighted_sums(grouped(gradients, group_sizes), weighs, mask, starts, factors)
    return functools.reduce(jnp.hypot, norms), jax.tree.leaves(sums)


def _clip(bound: jax.Array, length: jax.Array, scale: jax.Array) -> jax.Array:
    """`scale * min(1, bound / norm)`, where `norm = scale * length`."""
    bound, length = bound.astype(length.dtype), _at_least(length)
    return jnp.where(scale * length <= bound, scale, bound / (length * _SLACK))


def _normalize(bound: jax.Array, length: jax.Array, scale: jax.Array) -> jax.Array:
    """`scale * bound / (norm + 0.01)`, where `norm = scale * length`."""
    return bound.astype(length.dtype) / (_at_least(length) * _SLACK + _AUTOMATIC_STABILITY / scale)


def _at_least(length: jax.Array) -> jax.Array:
    """`length`, raised by what approximate arithmetic can take off it or add to its weight."""
    return jax.lax.platform_dependent(length, cpu=lambda x: x, default=lambda x: x * _APPROXIMATION)
