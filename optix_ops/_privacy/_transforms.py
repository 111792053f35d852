"""The Gaussian mechanism as gradient transformations, for a loop that nothing checks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_flag, check_number, leaf_name
from optix_ops._clipped import Clipped
from optix_ops._clipping._bounds import Bounds
from optix_ops._hyperparams import Scalar, fraction, non_negative, scale_by_rate
from optix_ops._privacy import _sums
from optix_ops._privacy._corrected_adam import corrected_adam, in_float32
from optix_ops._privacy._random._cipher import next_secret
from optix_ops._privacy._random._keys import SECRET_WORDS, KeyLike, fresh_words, key_data
from optix_ops._privacy._random._normal import gaussian_like
from optix_ops._privacy._run._find_state import refuse_old_format
from optix_ops._privacy._run._state import MIGRATE_ADVICE
from optix_ops._privacy._sums import Shapes, shapes_of
from optix_ops._trees import PyTree


class PrivatizeState(NamedTuple):
    """The state of `privatize`. It gives away the noise of all later steps, and of no earlier one.

    Attributes:
      count: the steps taken.
      key: 256 bits for the next step's noise. Each step replaces them by a one-way function.
    """

    count: jax.Array  # type: ignore[assignment]
    key: jax.Array


def privatize(
    clip_norm: PyTree, noise_multiplier: float, batch_size: float, *, key: KeyLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds Gaussian noise to a sum of clipped gradients, and averages. Put it first in a chain.

        (sum_i g_i * min(1, C / |g_i|) + noise_multiplier * C * N(0, I)) / batch_size

    This is the step of DP-SGD (Abadi et al., "Deep Learning with Differential Privacy", CCS 2016).
    `update` takes the result of `clipped_grad`, or per-example gradients with a leading batch
    axis, which it clips itself and for which it accepts `mask=`. It refuses anything else.
    Unlike `PrivacyPlan.optimizer`, it knows nothing of the batches, and so reports no epsilon.

    Args:
      clip_norm: C, or a tree of bounds as for `clipped_grad`; C is then the root of the sum of
        their squares.
      noise_multiplier: the noise's standard deviation on the sum, in units of C.
      batch_size: the expected size of a batch, never the size drawn.
      key: by default each `init` draws a secret from the operating system. A JAX key or an
        integer makes the noise known to whoever knows it, which suits tests.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> tx = optax.chain(ox.privatize(5.0, noise_multiplier=0.0, batch_size=2), optax.sgd(1.0))
      >>> params, per_example = jnp.zeros(2), jnp.array([[1.0, 0.0], [30.0, 40.0]])
      >>> updates, state = tx.update(per_example, tx.init(params), params)
      >>> updates.round(3).tolist()
      [-2.0, -2.0]
    """
    return _Privatize("privatize", clip_norm, noise_multiplier, batch_size, key).transformation()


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
    mechanism = _Privatize("dpsgd", clip_norm, noise_multiplier, batch_size, key)
    check_flag("dpsgd", "nesterov", nesterov)
    if momentum is None and nesterov:
        raise ValueError("dpsgd: nesterov=True needs a momentum, got momentum=None.")
    core = optax.identity()
    if momentum is not None:
        core = optax.trace(fraction("dpsgd", "momentum", momentum), nesterov)
    inner = in_float32(optax.chain(core, scale_by_rate("dpsgd", learning_rate)))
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
    mechanism = _Privatize("dpadam", clip_norm, noise_multiplier, batch_size, key)
    variance = mechanism.standard_deviation**2
    inner = corrected_adam("dpadam", variance, learning_rate, b1, b2, eps, floor)
    return optax.chain(mechanism.transformation(), inner)


class _Privatize:
    """`privatize`, with errors in the name of `function`."""

    def __init__(
        self,
        function: str,
        clip_norm: PyTree,
        noise_multiplier: float,
        batch_size: float,
        key: KeyLike | None,
    ) -> None:
        self._bounds = Bounds.parse(function, clip_norm)
        self._noise_multiplier = non_negative(function, "noise_multiplier", noise_multiplier)
        self._batch_size = non_negative(function, "batch_size", batch_size)
        check_number(function, "batch_size", self._batch_size, above=0)
        self._key = None if key is None else key_data(function, key)
        # The state has no field for the parameters' shapes, and `update` may be called without
        # them. These decide only whether such a call is refused, and never its result.
        self._shapes_at_inits: list[Shapes] = []

    def transformation(self) -> optax.GradientTransformationExtraArgs:
        return optax.GradientTransformationExtraArgs(self._init, self._update)

    @property
    def standard_deviation(self) -> Scalar:
        """Of the noise in each entry of the result."""
        return self._noise_multiplier * self._bounds.total / self._batch_size

    def _init(self, params: optax.Params) -> PrivatizeState:
        if (shapes := shapes_of(params)) not in self._shapes_at_inits:
            self._shapes_at_inits.append(shapes)
        if self._key is None:
            key = jnp.asarray(fresh_words(params, SECRET_WORDS))
        else:
            key = jnp.pad(self._key, (0, SECRET_WORDS - len(self._key)))
        return PrivatizeState(jnp.zeros((), jnp.int32), key)

    def _update(
        self,
        updates: optax.Updates,
        state: PrivatizeState,
        params: optax.Params | None = None,
        *,
        mask: ArrayLike | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, PrivatizeState]:
        del extra_args
        _check_state(self._bounds.function, state)
        leaves, structure = _sums.flatten_gradients(updates)
        is_clipped = not leaves or any(isinstance(leaf, Clipped) for _, leaf in leaves)
        shapes = self._likely_shapes(leaves, is_clipped) if params is None else shapes_of(params)
        if is_clipped:
            sums = _sums.from_clipped(leaves, self._bounds, shapes, mask if leaves else None)
        else:
            sums = _sums.from_examples(updates, self._bounds, shapes, mask)
        _sums.check_summed_over_shards(self._bounds.function, sums)
        key, names = jnp.asarray(state.key), [leaf_name(path) for path, _ in leaves]
        noise = gaussian_like(key, 0, sums.values, names, self._noise_multiplier)
        noised = sums.noised_means(noise, self._noise_multiplier, self._batch_size)
        state = PrivatizeState(optax.safe_increment(state.count), next_secret(key))
        selection = leaves[0][1].selection if leaves and is_clipped else None
        return _sums.with_frozen_zeros(jax.tree.unflatten(structure, noised), selection), state

    def _likely_shapes(self, leaves: _sums.Leaves, is_clipped: bool) -> Shapes:
        """The shapes of the `init` that these gradients belong to.

        If any `init` had exactly their shapes it is that one, so that a gradient which may be the
        mean of a batch is refused, and never taken for the examples of a smaller parameter.
        """
        found = {path: np.shape(x.value if isinstance(x, Clipped) else x) for path, x in leaves}
        for axes in (0,) if is_clipped else (0, 1):
            for shapes in self._shapes_at_inits:
                if all(shapes.get(path) == shape[axes:] for path, shape in found.items()):
                    return shapes
        return self._shapes_at_inits[-1] if self._shapes_at_inits else {}


def _check_state(function: str, state: PrivatizeState) -> None:
    refuse_old_format(function, state)
    if np.shape(state.key) != (SECRET_WORDS,) or state.key.dtype != np.uint32:
        raise ValueError(
            f"{function}: the state's key must be {SECRET_WORDS} words of uint32, got "
            f"{jax.typeof(state.key)}. Do not cast the state. If it is of a release before 0.3: "
            f"{MIGRATE_ADVICE}"
        )
