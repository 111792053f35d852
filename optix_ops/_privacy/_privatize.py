"""The Gaussian mechanism as a gradient transformation, for a loop that nothing checks."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_number, leaf_name
from optix_ops._clipped import Clipped
from optix_ops._clipping._bounds import Bounds
from optix_ops._hyperparams import Scalar, non_negative
from optix_ops._privacy import _gradient_input
from optix_ops._privacy._gradient_input import Shapes, shapes_of
from optix_ops._privacy._noise import gaussian_like
from optix_ops._privacy._random._keys import KeyLike, fresh_secret, key_data
from optix_ops._privacy._sampling import Sampler
from optix_ops._trees import PyTree


class PrivatizeState(NamedTuple):
    """The state of `privatize`. It is a secret: whoever has it can subtract the noise.

    Attributes:
      count: the steps taken.
      key: two 32-bit words, from which the noise and the batch of every step follow.
      noise_multiplier: the least that any step has used.
      sampling_rate: the most that any step was planned for. Without a `PrivacyPlan` only the batch
        size is known, and this is minus the largest. It is 0 where neither was recorded.
    """

    count: jax.Array  # type: ignore[assignment]
    key: jax.Array
    noise_multiplier: jax.Array
    sampling_rate: jax.Array


def privatize(
    clip_norm: PyTree, noise_multiplier: float, batch_size: float, *, key: KeyLike | None = None
) -> optax.GradientTransformationExtraArgs:
    """Adds Gaussian noise to a sum of clipped gradients, and averages. Put it first in a chain.

        (sum_i g_i * min(1, C / |g_i|) + noise_multiplier * C * N(0, I)) / batch_size

    This is the step of DP-SGD (Abadi et al., "Deep Learning with Differential Privacy", CCS 2016).
    `update` takes the result of `clipped_grad`, or per-example gradients with a leading batch
    axis, which it clips itself and for which it accepts `mask=`. It refuses anything else.
    Unlike `PrivacyPlan.optimizer`, it trusts that each step has a fresh batch.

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
    return Privatize("privatize", clip_norm, noise_multiplier, batch_size, key).transformation()


class Privatize:
    """`privatize`, with errors in the name of `function`, and with what a plan knows besides."""

    def __init__(
        self,
        function: str,
        clip_norm: PyTree,
        noise_multiplier: float,
        batch_size: float,
        key: KeyLike | None,
        sampler: Sampler | None = None,
        padded_size: int | None = None,
    ) -> None:
        self._bounds = Bounds.parse(function, clip_norm)
        self._noise_multiplier = non_negative(function, "noise_multiplier", noise_multiplier)
        self._batch_size = non_negative(function, "batch_size", batch_size)
        check_number(function, "batch_size", self._batch_size, above=0)
        self._key = None if key is None else key_data(function, key)
        self._sampler, self._padded_size = sampler, padded_size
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
        rate = -self._batch_size if self._sampler is None else self._sampler.rate
        return PrivatizeState(
            count=jnp.zeros((), jnp.int32),
            key=jnp.array(fresh_secret(params, 2) if self._key is None else self._key),
            noise_multiplier=jnp.array(self._noise_multiplier, jnp.float32),
            sampling_rate=jnp.array(rate, jnp.float32),
        )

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
        leaves, structure = _gradient_input.flatten_gradients(updates)
        is_clipped = not leaves or any(isinstance(leaf, Clipped) for _, leaf in leaves)
        shapes = self._likely_shapes(leaves, is_clipped) if params is None else shapes_of(params)
        if is_clipped:
            sums = _gradient_input.from_clipped(
                leaves, self._bounds, shapes, mask if leaves else None
            )
        else:
            sums = _gradient_input.from_examples(updates, self._bounds, shapes, mask)
        _gradient_input.check_summed_over_shards(self._bounds.function, sums)
        count = optax.safe_increment(state.count)
        # A count that cannot grow would repeat its noise.
        multiplier = jnp.where(count > state.count, self._noise_multiplier, jnp.nan)
        names = [leaf_name(path) for path, _ in leaves]
        noise = gaussian_like(state.key, jnp.asarray(state.count), sums.values, names)
        noised = sums.noised_means(noise, multiplier, self._batch_size)
        return jax.tree.unflatten(structure, noised), PrivatizeState(
            count,
            jnp.asarray(state.key),
            jnp.minimum(state.noise_multiplier, jnp.float32(self._noise_multiplier)),
            self._highest_rate(state.sampling_rate),
        )

    def _likely_shapes(self, leaves: _gradient_input.Leaves, is_clipped: bool) -> Shapes:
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

    def _highest_rate(self, recorded: jax.Array) -> jax.Array:
        """`PrivatizeState.sampling_rate` after this step. A negative one is minus a batch size."""
        if self._sampler is None:
            minus_largest_size = jnp.minimum(recorded, -jnp.float32(self._batch_size))
            return jnp.where(recorded < 0, minus_largest_size, recorded)
        rate = np.float32(self._sampler.rate)
        # Only a plan knows the population, and can turn an earlier, larger batch into a rate.
        from_size = jnp.where(
            -recorded > self._batch_size, -recorded / float(self._sampler.population), rate
        )
        return jnp.maximum(jnp.maximum(recorded, from_size), rate)


def check_accountable(function: str, state: PrivatizeState, noise: float, sampler: Sampler) -> None:
    """Raises if a plan with this noise and sampler would under-report the steps of `state`."""
    recorded = float(state.sampling_rate)
    rate = -recorded / sampler.population if recorded < 0 else recorded
    if state.noise_multiplier < np.float32(noise) or np.float32(rate) > np.float32(sampler.rate):
        raise ValueError(
            f"{function}: the state has run with noise multiplier {state.noise_multiplier:.6g}"
            + (f" at sampling rate {rate:.6g}" if rate else "")
            + f", but this plan has {noise:.6g} at {sampler.rate:.6g}, and would under-report "
            "epsilon. Resume with the plan's first arguments. To train for longer, keep its "
            "noise_multiplier and raise steps."
        )
