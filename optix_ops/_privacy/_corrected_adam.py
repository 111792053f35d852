"""Adam with the noise's known variance taken out of its second moment."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from optix_ops._abstract import zeros_for_abstract
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar, fraction, non_negative, scale_by_rate
from optix_ops._trees import PyTree, is_weight, take


class AdaptiveAdamState(NamedTuple):
    """Adam's state, and the noise's variance, which is averaged as its second moment is."""

    moments: optax.ScaleByAdamState
    noise_moment: jax.Array


def corrected_adam(
    function: str,
    variance: Scalar | None,
    learning_rate: optax.ScalarOrSchedule,
    b1: float,
    b2: float,
    eps: float,
    floor: float,
) -> optax.GradientTransformationExtraArgs:
    """The part of `dpadam` that follows the noise, which has this `variance` in each entry.

    With `None`, each step brings its own as the extra argument `noise_variance`.
    """
    adam = _CorrectedAdam(
        fraction(function, "b1", b1),
        fraction(function, "b2", b2),
        non_negative(function, "eps", eps),
        non_negative(function, "floor", floor),
    )
    core = adam.for_varying_noise(function) if variance is None else adam.for_noise_of(variance)
    return in_float32(optax.chain(core, scale_by_rate(function, learning_rate)))


class _CorrectedAdam(NamedTuple):
    b1: Scalar
    b2: Scalar
    eps: Scalar
    floor: Scalar

    def for_noise_of(self, variance: Scalar) -> optax.GradientTransformation:
        def update(
            updates: optax.Updates, state: optax.ScaleByAdamState, params: PyTree = None
        ) -> tuple[optax.Updates, optax.ScaleByAdamState]:
            state = self._moments(updates, state)
            return self._directions(state, variance), state

        return optax.GradientTransformation(optax.scale_by_adam().init, update)

    def for_varying_noise(self, function: str) -> optax.GradientTransformationExtraArgs:
        def init(params: optax.Params) -> AdaptiveAdamState:
            return AdaptiveAdamState(optax.scale_by_adam().init(params), jnp.zeros((), jnp.float32))

        def update(
            updates: optax.Updates,
            state: AdaptiveAdamState,
            params: PyTree = None,
            **extra_args: PyTree,
        ) -> tuple[optax.Updates, AdaptiveAdamState]:
            if (variance := extra_args.get("noise_variance")) is None:
                raise TypeError(
                    f"{function}: with clip_quantile= it needs each step's noise_variance. Put it "
                    "inside this plan's optimizer, and in no wrapper that drops extra arguments."
                )
            moments = self._moments(updates, state.moments)
            noise_moment = self.b2 * state.noise_moment + (1 - self.b2) * variance
            average = optax.tree.bias_correction(noise_moment, self.b2, moments.count)
            return self._directions(moments, average), AdaptiveAdamState(moments, noise_moment)

        return optax.GradientTransformationExtraArgs(init, update)

    def _moments(
        self, updates: optax.Updates, state: optax.ScaleByAdamState
    ) -> optax.ScaleByAdamState:
        # Optax keeps the moments. Its own direction is not used, and is never compiled.
        return optax.scale_by_adam(self.b1, self.b2).update(updates, state)[1]

    def _directions(self, state: optax.ScaleByAdamState, variance: Scalar) -> optax.Updates:
        def direction(m: jax.Array, v: jax.Array) -> jax.Array:
            # A complex entry has that much noise in each of its two parts.
            noise = 2 * variance if jnp.iscomplexobj(m) else variance
            scale = jnp.sqrt(jnp.maximum(v.real - noise, self.floor * noise)) + self.eps
            # With no floor and an `eps` that underflows, an entry with no gradient would get 0 / 0.
            return m / jnp.where(scale == 0, 1, scale)

        m = optax.tree.bias_correction(state.mu, self.b1, state.count)
        v = optax.tree.bias_correction(state.nu, self.b2, state.count)
        return jax.tree.map(direction, m, v)


def in_float32(
    inner: optax.GradientTransformationExtraArgs,
) -> optax.GradientTransformationExtraArgs:
    """`inner` in at least float32, with no state for leaves that can have no gradient."""

    def init(params: optax.Params) -> optax.OptState:
        weights, _ = take(zeros_for_abstract(params), is_weight)
        return inner.init(jax.tree.map(widen, weights))

    def update(
        updates: optax.Updates, state: optax.OptState, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, new_state = inner.update(jax.tree.map(widen, updates), state, **extra_args)
        return optax.tree.cast_like(steps, updates), optax.tree.cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)
