"""Numbers that each example gives beside its gradient, each brought into [-1, 1] and summed.

A number is clipped to its range, and the range is mapped onto [-1, 1]. With the range (0, 5):

    number    0    1     5    80   NaN
    x        -1   -0.6   1    1    0

A row of padding, and an example whose gradient is not finite, give 0 too. So whatever an example
holds, it moves each sum by at most 1.
"""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._trees import PyTree, is_array


class Range(NamedTuple):
    """A metric: "loss", or a key of `aux`."""

    name: str
    low: float
    high: float

    @property
    def middle(self) -> float:
        return (self.low + self.high) / 2

    @property
    def radius(self) -> float:
        return (self.high - self.low) / 2


@dataclasses.dataclass(frozen=True)
class Gauges:
    """With `counts_unclipped`, a last number is 1 if the norm is within the bound, and else -1."""

    metrics: tuple[Range, ...]
    counts_unclipped: bool

    def __len__(self) -> int:
        return len(self.metrics) + self.counts_unclipped

    def sums(
        self,
        function: str,
        losses: jax.Array,
        aux: PyTree,
        norms: jax.Array,
        bound: jax.Array | float,
        mask: jax.Array,
        rows: jax.Array | None,
    ) -> jax.Array:
        """Each number's sum of x. If the examples are people, `rows` marks their real rows."""
        columns = []
        for metric in self.metrics:
            is_loss = metric.name == "loss"
            numbers = losses if is_loss else _from_aux(function, aux, metric.name, rows)
            columns.append((numbers.astype(np.float32) - metric.middle) / metric.radius)
        if self.counts_unclipped:
            columns.append(jnp.where(norms <= bound, np.float32(1), np.float32(-1)))
        x, is_counted = jnp.stack(columns, 1), mask & jnp.isfinite(norms)
        return jnp.where(is_counted[:, None] & ~jnp.isnan(x), jnp.clip(x, -1, 1), 0).sum(0)


def _from_aux(function: str, aux: PyTree, name: str, rows: jax.Array | None) -> jax.Array:
    """One number for each example. A person's is the mean over their rows."""
    numbers = aux.get(name) if isinstance(aux, Mapping) else getattr(aux, name, None)
    leading = 1 if rows is None else 2
    if not is_array(numbers):
        raise ValueError(
            f"{function}: the plan has the metric {name!r}, so the loss must return (loss, aux) "
            f"with has_aux=True, where aux is a dict that has a number under {name!r}. Got "
            f"{jax.tree.structure(aux)}."
        )
    assert numbers is not None
    if np.prod(numbers.shape[leading:]) != 1 or jnp.iscomplexobj(numbers):
        raise ValueError(
            f"{function}: the metric {name!r} must be one real number for a batch of one, got "
            f"{numbers.dtype}{list(numbers.shape[leading:])}. Return its mean, or one metric for "
            "each entry."
        )
    numbers = numbers.reshape(numbers.shape[:leading]).astype(np.float32)
    # The aux of a row of padding is zero.
    return numbers if rows is None else numbers.sum(1) / rows.sum(1, dtype=np.float32)
