"""Adam with the noise's known variance taken out of its second moment."""

import jax
import jax.numpy as jnp
import optax

from optix_ops._abstract import zeros_for_abstract
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar, fraction, non_negative, scale_by_rate
from optix_ops._trees import is_weight, take


def corrected_adam(
    function: str,
    variance: Scalar,
    learning_rate: optax.ScalarOrSchedule,
    b1: float,
    b2: float,
    eps: float,
    floor: float,
) -> optax.GradientTransformation:
    """The part of `dpadam` that follows the noise, which has this `variance` in each entry."""
    core = _scale_by_corrected_adam(
        fraction(function, "b1", b1),
        fraction(function, "b2", b2),
        non_negative(function, "eps", eps),
        non_negative(function, "floor", floor),
        variance,
    )
    return in_float32(optax.chain(core, scale_by_rate(function, learning_rate)))


def _scale_by_corrected_adam(
    b1: Scalar, b2: Scalar, eps: Scalar, floor: Scalar, variance: Scalar
) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(b1, b2)

    def direction(m: jax.Array, v: jax.Array) -> jax.Array:
        # A complex entry has that much noise in each of its two parts.
        noise = 2 * variance if jnp.iscomplexobj(m) else variance
        scale = jnp.sqrt(jnp.maximum(v.real - noise, floor * noise)) + eps
        # With no floor and an `eps` that underflows, an entry with no gradient would get 0 / 0.
        return m / jnp.where(scale == 0, 1, scale)

    def update(
        updates: optax.Updates, state: optax.ScaleByAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.ScaleByAdamState]:
        # Optax keeps the moments. Its own direction is not used, and is never compiled.
        _, state = adam.update(updates, state, params)
        m = optax.tree.bias_correction(state.mu, b1, state.count)
        v = optax.tree.bias_correction(state.nu, b2, state.count)
        return jax.tree.map(direction, m, v), state

    return optax.GradientTransformation(adam.init, update)


def in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """`inner` in at least float32, with no state for leaves that can have no gradient."""

    def init(params: optax.Params) -> optax.OptState:
        weights, _ = take(zeros_for_abstract(params), is_weight)
        return inner.init(jax.tree.map(widen, weights))

    def update(
        updates: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        steps, new_state = inner.update(jax.tree.map(widen, updates), state)
        return optax.tree.cast_like(steps, updates), optax.tree.cast_like(new_state, state)

    return optax.GradientTransformation(init, update)
