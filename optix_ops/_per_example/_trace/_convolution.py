"""The convolution in which JAX computes a kernel's gradient, as matrix products.

It convolves the input with the output's cotangent. Examples act as its features, the kernel's taps
as its output positions, and feature groups as its batch groups. Mapped over a batch it is slow.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import widen

# The parameters of the convolution's equation. Each has a type of its own.
Params = Mapping[str, Any]

# With fewer input features, the product for one tap is too thin to be fast.
_LEAST_FEATURES = 8


def features_last(x: jax.Array, order: Sequence[int]) -> jax.Array:
    """An input or a cotangent, with shape (examples, *positions, features)."""
    return jnp.moveaxis(jnp.transpose(widen(x), order), 0, -1)


def patches(
    params: Params, x: jax.Array, positions: Sequence[int], taps: Sequence[int]
) -> jax.Array:
    """What each tap sees at each position, with shape (examples, *positions, *taps, features).

    Two taps on the input (a, b, c, d) have three positions, and see ((a, b), (b, c), (c, d)).
    """
    x = _padded(params, x)
    for i in reversed(range(len(taps))):
        tap_gap, gap = params["window_strides"][i], params["rhs_dilation"][i]
        span = (positions[i] - 1) * gap + 1
        starts = range(0, taps[i] * tap_gap, tap_gap)
        shifted = [jax.lax.slice_in_dim(x, s, s + span, gap, axis=1 + i) for s in starts]
        x = jnp.stack(shifted, axis=1 + len(taps))
    return x


def kernel_gradient(
    params: Params, result: jax.core.ShapedArray, inputs: jax.Array, cotangent: jax.Array
) -> list[jax.Array]:
    """The convolution, in whichever form is fastest on a CPU when it is mapped over examples."""
    _, cotangent_order, order = params["dimension_numbers"]
    features_in, _, *taps = (result.shape[i] for i in order)
    groups, d = params["batch_group_count"], features_last(cotangent, cotangent_order)
    positions, features_out = d.shape[1:-1], d.shape[-1] // groups
    rows = math.prod(d.shape[:-1])

    # Transposed here and once, or XLA would transpose what each tap sees. With an axis for a
    # single group it would copy the result once more.
    by_feature = d.reshape(rows, groups * features_out).T

    def product(x: jax.Array) -> jax.Array:
        """From (examples, *positions, *some taps, features) to (those taps, in, all out)."""
        x = x.reshape(rows, math.prod(x.shape[d.ndim - 1 : -1]), groups, features_in)
        if features_in == features_out == 1:  # Depthwise.
            return (x[..., 0] * d.reshape(rows, 1, groups)).sum(0)[:, None]
        numbers = ((2,), (0,)), ((0,), (2,))
        by_group = by_feature.reshape(groups, features_out, rows)
        kernel = jax.lax.dot_general(by_group, x, numbers, params["precision"])
        return jax.lax.collapse(kernel.transpose(2, 3, 0, 1), 2)

    # Tap by tap if the patches would dwarf the result, and no product is too thin.
    is_large = math.prod(positions) >= max(math.prod(taps), 2 * features_out)
    if is_large and groups * features_in >= _LEAST_FEATURES and math.prod(taps) > 1:
        kernel = _tap_by_tap(params, product, _padded(params, inputs), d.shape[:-1], taps)
    else:
        kernel = product(patches(params, inputs, positions, taps))
    kernel = kernel.reshape(*taps, features_in, d.shape[-1])
    return [jnp.moveaxis(kernel, range(kernel.ndim), (*order[2:], *order[:2])).astype(result.dtype)]


def _tap_by_tap(
    params: Params,
    product: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    positions: Sequence[int],
    taps: Sequence[int],
) -> jax.Array:
    """`product` of what each tap sees of the padded input `x`. `positions` starts with examples."""
    gaps = (1, *params["rhs_dilation"], 1)
    spans = [(n - 1) * gap + 1 for n, gap in zip((*positions, x.shape[-1]), gaps, strict=True)]
    starts = np.array(list(np.ndindex(1, *taps, 1))) * (0, *params["window_strides"], 0)

    def of_tap(start: jax.Array) -> jax.Array:
        window = jax.lax.dynamic_slice(x, start, spans, allow_negative_indices=False)
        return product(jax.lax.slice(window, [0] * x.ndim, spans, gaps))

    return jax.lax.map(of_tap, starts)


def _padded(params: Params, inputs: jax.Array) -> jax.Array:
    x = features_last(inputs, params["dimension_numbers"][0])
    spread = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(low, high, dilation - 1) for (low, high), dilation in spread]
    return jax.lax.pad(x, np.zeros((), x.dtype), [(0, 0, 0), *padding, (0, 0, 0)])
