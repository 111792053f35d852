"""`privatize` joined to SGD and to Adam."""

import jax
import jax.numpy as jnp
import optax

from optix_ops._abstract import zeros_for_abstract
from optix_ops._checks import check_flag
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar, fraction, non_negative, scale_by_rate
from optix_ops._privacy._privatize import Privatize
from optix_ops._privacy._random._keys import KeyLike
from optix_ops._trees import PyTree, is_weight, take


def dpsgd(
    learning_rate: optax.ScalarOrSchedule,
    clip_norm: PyTree,
    noise_multiplier: float,
    batch_size: float,
    *,
    momentum: float | None = None,
    nesterov: bool = False,
    key: KeyLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`privatize`, then SGD with the momentum of `optax.sgd`, kept in at least float32.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> tx = ox.dpsgd(0.5, clip_norm=5.0, noise_multiplier=0.0, batch_size=2)
      >>> grad = ox.clipped_grad(lambda w, x: jnp.mean(x @ w), clip_norm=5.0)
      >>> params, batch = jnp.zeros(2), jnp.array([[1.0, 0.0], [30.0, 40.0]])
      >>> updates, state = tx.update(grad(params, batch), tx.init(params))
      >>> updates.round(3).tolist()
      [-1.0, -1.0]
    """
    mechanism = Privatize("dpsgd", clip_norm, noise_multiplier, batch_size, key)
    check_flag("dpsgd", "nesterov", nesterov)
    if momentum is None and nesterov:
        raise ValueError("dpsgd: nesterov=True needs a momentum, got momentum=None.")
    core = optax.identity()
    if momentum is not None:
        core = optax.trace(fraction("dpsgd", "momentum", momentum), nesterov)
    inner = _in_float32(optax.chain(core, scale_by_rate("dpsgd", learning_rate)))
    return optax.chain(mechanism.transformation(), inner)


def dpadam(
    learning_rate: optax.ScalarOrSchedule,
    clip_norm: PyTree,
    noise_multiplier: float,
    batch_size: float,
    *,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    floor: float = 0.01,
    key: KeyLike | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`privatize`, then Adam with the noise's known variance taken out of the second moment.

        s = (noise_multiplier * clip_norm / batch_size)^2
        update = -learning_rate * m / (sqrt(max(v - s, floor * s)) + eps)

    `m` and `v` are Adam's bias-corrected moments. Uncorrected, `v` is nearly all noise and Adam
    acts as SGD (Tang, Shpilevskiy and Lecuyer, "DP-AdamBC", AAAI 2024). The floor is a share of
    `s`, so it suits any scale of gradient. With no noise this is `optax.adam`.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> tx = ox.dpadam(0.5, clip_norm=5.0, noise_multiplier=0.0, batch_size=1)
      >>> updates, state = tx.update(jnp.array([[3.0, -4.0]]), tx.init(jnp.zeros(2)))
      >>> updates.round(3).tolist()
      [-0.5, 0.5]
    """
    mechanism = Privatize("dpadam", clip_norm, noise_multiplier, batch_size, key)
    variance = mechanism.standard_deviation**2
    inner = corrected_adam("dpadam", variance, learning_rate, b1, b2, eps, floor)
    return optax.chain(mechanism.transformation(), inner)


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
    return _in_float32(optax.chain(core, scale_by_rate(function, learning_rate)))


def _scale_by_corrected_adam(
    b1: Scalar, b2: Scalar, eps: Scalar, floor: Scalar, variance: Scalar
) -> optax.GradientTransformation:
    adam = optax.scale_by_adam(b1, b2)

    def direction(m: jax.Array, v: jax.Array) -> jax.Array:
        # A complex entry has that much noise in each of its two parts.
        noise = 2 * variance if jnp.iscomplexobj(m) else variance
        return m / (jnp.sqrt(jnp.maximum(v.real - noise, floor * noise)) + eps)

    def update(
        updates: optax.Updates, state: optax.ScaleByAdamState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.ScaleByAdamState]:
        # Optax keeps the moments. Its own direction is not used, and is never compiled.
        _, state = adam.update(updates, state, params)
        m = optax.tree.bias_correction(state.mu, b1, state.count)
        v = optax.tree.bias_correction(state.nu, b2, state.count)
        return jax.tree.map(direction, m, v), state

    return optax.GradientTransformation(adam.init, update)


def _in_float32(inner: optax.GradientTransformation) -> optax.GradientTransformation:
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
