"""Gradients that were computed for each example."""

import math

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example._scales import divided, scale_of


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
        self._scaled = divided(joined, self._scale)
        self.scales = self._scale.reshape(len(joined), 1)

    def squares(self, scale: jax.Array) -> jax.Array:
        squares = (self._scaled * self._scaled.conj()).real.sum(self._axes)
        return squares * divided(self.scales[:, 0], scale) ** 2

    def weighted_sums(self, scale: jax.Array, factor: jax.Array) -> list[jax.Array]:
        weights = (divided(self.scales[:, 0], scale) * factor).astype(self._scaled.dtype)
        keep, weights = (jnp.expand_dims(x, self._axes) for x in (factor > 0, weights))
        total = jnp.where(keep, self._scaled * weights, 0).sum(0)
        if len(self._shapes) == 1:
            return [total]
        pieces = jax.lax.split(total, [math.prod(shape) for shape in self._shapes])
        return list(map(jnp.reshape, pieces, self._shapes))
