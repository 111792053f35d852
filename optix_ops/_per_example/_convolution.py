"""The convolution in which JAX computes a kernel's gradient, as matrix products.

It convolves the input with the output's cotangent. Examples act as its features, the kernel's taps
as its output positions, and feature groups as its batch groups. Mapped over a batch it is slow.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import widen

Params = Mapping[str, Any]


def features_last(x: jax.Array, order: Sequence[int]) -> jax.Array:
    """An input or a cotangent, with shape (examples, *positions, features)."""
    return jnp.moveaxis(jnp.transpose(widen(x), order), 0, -1)


def patches(params: Params, x: jax.Array, positions: list[int], taps: list[int]) -> jax.Array:
    """What each tap sees at each position, with shape (examples, *positions, *taps, features)."""
    x = _padded(params, x)
    for i in reversed(range(len(taps))):
        tap_gap, gap = params["window_strides"][i], params["rhs_dilation"][i]
        span = (positions[i] - 1) * gap + 1
        starts = range(0, taps[i] * tap_gap, tap_gap)
        shifted = [jax.lax.slice_in_dim(x, s, s + span, gap, axis=1 + i) for s in starts]
        x = jnp.stack(shifted, axis=1 + len(taps))
    return x


def suits_taps(params: Params, inputs: Any, cotangent: Any, result: Any) -> bool:
    """Whether `tap_by_tap` pays: the patches would dwarf the result, and no product is too thin."""
    order = params["dimension_numbers"][2]
    features_in, features_out, *taps = (result.shape[i] for i in order)
    positions = math.prod(cotangent.shape[i] for i in params["dimension_numbers"][1][2:])
    return (
        params["feature_group_count"] == params["batch_group_count"] == 1
        and jnp.issubdtype(inputs.dtype, jnp.floating)
        and features_in >= 8
        and math.prod(taps) > 1
        and positions >= max(math.prod(taps), 2 * features_out)
    )


def tap_by_tap(params: Params, result: Any, inputs: Any, cotangent: Any) -> list[jax.Array]:
    """The convolution, with one matrix product for each tap and no patches."""
    _, cotangent_order, order = params["dimension_numbers"]
    x, d = _padded(params, inputs), features_last(cotangent, cotangent_order)
    taps, gaps = [result.shape[i] for i in order[2:]], (1, *params["rhs_dilation"], 1)
    spans = [(n - 1) * gap + 1 for n, gap in zip((*d.shape[:-1], x.shape[-1]), gaps, strict=True)]
    starts = np.array(list(np.ndindex(1, *taps, 1))) * (0, *params["window_strides"], 0)

    def product(start: jax.Array) -> jax.Array:
        window = jax.lax.dynamic_slice(x, start, spans, allow_negative_indices=False)
        window = jax.lax.slice(window, [0] * x.ndim, spans, gaps)
        rows = (y.reshape(-1, y.shape[-1]) for y in (window, d))
        return jnp.einsum("ti,to->io", *rows, precision=params["precision"])

    kernel = jax.lax.map(product, starts).reshape(*taps, x.shape[-1], d.shape[-1])
    return [jnp.moveaxis(kernel, range(x.ndim), (*order[2:], *order[:2])).astype(result.dtype)]


def _padded(params: Params, inputs: jax.Array) -> jax.Array:
    x = features_last(inputs, params["dimension_numbers"][0])
    spread = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in spread]
    return jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
