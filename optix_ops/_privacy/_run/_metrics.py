"""What a step releases besides its gradient: metrics, and the share of examples left unclipped.

They are part of the same release. With m numbers x in [-1, 1] and the share a, an example gives

    ( sqrt(1 - a) * clipped_gradient / C,  sqrt(a / m) * x_1, ..., sqrt(a / m) * x_m )

whose norm is at most 1. Noise of `noise_multiplier` on that is `1 / sqrt(1 - a)` times the usual on
the gradient, and `noise_multiplier * sqrt(m / a)` on each sum of x. The accounting is unchanged.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_number
from optix_ops._clipping._gauges import Gauges, Range
from optix_ops._trees import PyTree

_NAME = "PrivacyPlan"
# The keys of a state's `released`.
METRICS, BOUND = "noisy_metrics", "adaptive_bound"
# The rate of Andrew et al., "Differentially Private Learning with Adaptive Clipping" (NeurIPS
# 2021). At the median, the bound can grow or shrink tenfold in 23 steps.
_ADAPTATION_RATE = 0.2
# Ranges and bounds stay well inside float32, which ends near 1e-38 and 1e38. Without a floor, the
# bound would sink for ever once most gradients are exactly zero.
_LEAST, _LARGEST = 1e-15, 1e15


@dataclasses.dataclass(frozen=True)
class Extras:
    """`share` is a, and `quantile` that of the norms which the bound follows, if it adapts."""

    gauges: Gauges
    share: float
    quantile: float | None

    @classmethod
    def parse(
        cls, metrics: Mapping[str, Sequence[float]] | None, share: float, quantile: float | None
    ) -> "Extras":
        check_number(_NAME, "metrics_share", share, above=0, below=1)
        if quantile is not None:
            check_number(_NAME, "clip_quantile", quantile, above=0, below=1)
        if not isinstance(metrics, Mapping | None):
            raise TypeError(
                f'{_NAME}: metrics must give each name its range, as in {{"loss": (0, 5)}}, got '
                f"{metrics!r}."
            )
        ranges = sorted(_parse_range(name, ends) for name, ends in (metrics or {}).items())
        gauges = Gauges(tuple(ranges), counts_unclipped=quantile is not None)
        return cls(gauges, float(share) if gauges else 0.0, quantile and float(quantile))

    @property
    def gradient_noise(self) -> float:
        """By how much the gradient's noise grows."""
        return 1 / math.sqrt(1 - self.share)

    @property
    def gauge_noise(self) -> float:
        """The noise on each sum of x, in units of `noise_multiplier`."""
        return math.sqrt(len(self.gauges) / self.share)

    def init(self, bound: float) -> dict[str, PyTree]:
        """A state's `released` before the first step: each metric is its range's middle."""
        middles = self._metrics(jnp.zeros(len(self.gauges), np.float32))
        return middles | ({BOUND: jnp.array(bound, np.float32)} if self.quantile else {})

    def check_fits(self, function: str, released: dict[str, PyTree]) -> None:
        """Raises unless a state holds what this plan releases."""
        held = sorted(released.get(METRICS, ())), BOUND in released
        if held != ([x.name for x in self.gauges.metrics], self.gauges.counts_unclipped):
            raise ValueError(
                f"{function}: the state is of a plan with other metrics= or clip_quantile=. To go "
                "on with this plan's, take optix_ops.migrate(state, tx.init(params))."
            )

    def released(self, means: jax.Array, bound: jax.Array | float) -> dict[str, PyTree]:
        """A state's `released`, from the noisy means of x in a step that clipped to `bound`."""
        if self.quantile is None:
            return self._metrics(means)
        unclipped = (means[-1] + 1) / 2
        adapted = bound * jnp.exp(-_ADAPTATION_RATE * (unclipped - self.quantile))
        return self._metrics(means) | {BOUND: jnp.clip(adapted, _LEAST, _LARGEST)}

    def _metrics(self, means: jax.Array) -> dict[str, PyTree]:
        # They are not clamped to their ranges, so that an average over steps is unbiased.
        named = {x.name: x.middle + x.radius * means[i] for i, x in enumerate(self.gauges.metrics)}
        return {METRICS: named} if named else {}


def _parse_range(name: str, ends: Sequence[float]) -> Range:
    if not isinstance(name, str) or np.shape(ends) != (2,):
        raise TypeError(
            f"{_NAME}: each metric needs a name and a range (low, high), got {name!r}: {ends!r}."
        )
    low, high = ends
    check_number(_NAME, f"the low end of {name!r}", low, at_least=-_LARGEST)
    check_number(_NAME, f"the high end of {name!r}", high, above=low + _LEAST, at_most=_LARGEST)
    return Range(name, float(low), float(high))
