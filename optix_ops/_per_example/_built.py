"""Gradients that were computed for each example."""

import math

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example._scales import divided, finite_ratio, scale_of


class Built:
    """Arrays with the examples on their first axis. Several are flattened and joined."""

    def __init__(self, *arrays: jax.Array) -> None:
        self._shapes = [x.shape[1:] for x in arrays]
        joined = widen(arrays[0])
        if len(arrays) > 1:
            joined = jnp.hstack([jax.lax.collapse(widen(x)[..., None], 1) for x in arrays])
        self._axes = tuple(range(1, joined.ndim))
        magnitudes = joined
        if jnp.iscomplexobj(joined):
            magnitudes = jnp.maximum(jnp.abs(joined.real), jnp.abs(joined.imag))
        self._scale = scale_of(magnitudes, self._axes)
        self._scaled = finite_ratio(joined, self._scale)
        self.scales = self._scale.reshape(len(joined), 1)

    def squares(self, scale: jax.Array) -> jax.Array:
        squares = (self._scaled * self._scaled.conj()).real.sum(self._axes)
        return squares * divided(self.scales[:, 0], scale) ** 2

    def weighted_sums(self, scale: jax.Array, factor: jax.Array) -> list[jax.Array]:
        weights = jnp.where(factor > 0, divided(self.scales[:, 0], scale) * factor, 0)
        weights = weights.astype(self._scaled.dtype)
        # A product, because on a CPU a sum over the first axis can be ten times as slow.
        total = jnp.tensordot(weights, self._scaled, 1, precision="highest")
        if len(self._shapes) == 1:
            return [total]
        pieces = jax.lax.split(total, [math.prod(shape) for shape in self._shapes])
        return list(map(jnp.reshape, pieces, self._shapes))
