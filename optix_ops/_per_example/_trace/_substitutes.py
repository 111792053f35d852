"""Steps that are replayed in another form: to keep examples apart, to be mapped, or to be fast."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from numpy.typing import ArrayLike

from optix_ops._jaxpr import bind
from optix_ops._per_example._arithmetic import sum_over
from optix_ops._per_example._trace import _convolution, _ragged_dot
from optix_ops._per_example._trace._isolation import sees_the_batch

# Our gradient of max pooling has a few steps for each entry of the window: up to 3 x 3, then.
_LARGEST_WINDOW = 9
# Gives an equation's results from its inputs, one argument each.
Substitute = Callable[..., Sequence[jax.Array]]


def replay(
    eqn: JaxprEqn, is_own: Sequence[bool], inputs: Sequence[jax.Array]
) -> Sequence[jax.Array]:
    """The equation's results. `is_own` says which inputs differ between examples."""

    def as_written(*arrays: jax.Array) -> list[jax.Array]:
        return list(bind(eqn, arrays))

    if sees_the_batch(eqn):
        return jax.custom_batching.sequential_vmap(as_written)(*inputs)
    if eqn.primitive.name == "ragged_dot_general":
        shapes = [x.shape for x in inputs]
        if _ragged_dot.is_weight_gradient(eqn.params, shapes):
            return _ragged_dot.weight_gradient(eqn.params, _result_type(eqn), *inputs)
        if _ragged_dot.is_by_rows(eqn.params, shapes):
            return [_ragged_dot.by_rows(lambda *arrays: as_written(*arrays)[0])(*inputs)]
    if eqn.primitive.name == "reduce_sum" and is_own[0]:
        return [sum_over(inputs[0], *eqn.params["axes"])]
    if on_cpu := _faster_on_cpu(eqn, is_own):
        return jax.lax.platform_dependent(*inputs, cpu=on_cpu, default=as_written)
    return as_written(*inputs)


def _result_type(eqn: JaxprEqn) -> jax.core.ShapedArray:
    result = eqn.outvars[0].aval
    assert isinstance(result, jax.core.ShapedArray)
    return result


def _faster_on_cpu(eqn: JaxprEqn, is_own: Sequence[bool]) -> Substitute | None:
    """A form of `eqn` that is faster on a CPU when mapped over examples, if there is one."""
    name, params = eqn.primitive.name, eqn.params
    if name == "conv_general_dilated":
        result = _result_type(eqn)
        is_real = jnp.issubdtype(result.dtype, jnp.floating)
        # Where the second operand is the example's own, it is a cotangent and not a kernel.
        if is_own[1] and is_real and params["feature_group_count"] == 1:
            return functools.partial(_convolution.kernel_gradient, params, result)
        return functools.partial(_features_last, eqn)
    if (
        name == "select_and_scatter_add"
        and params["select_prim"] is jax.lax.ge_p
        and math.prod(params["window_dimensions"]) <= _LARGEST_WINDOW
    ):
        return functools.partial(_max_pool_gradient, params)
    return None


def _features_last(eqn: JaxprEqn, inputs: jax.Array, kernel: jax.Array) -> list[jax.Array]:
    """The convolution in the layouts NHWC and HWIO, or their like for another rank.

    Inside a loop, as over microbatches, any other layout is some 20 times slower.
    """
    rank = inputs.ndim
    # The places of (batch, features, *space), and of the kernel's (outputs, inputs, *space).
    image, taps = (0, rank - 1, *range(1, rank - 1)), (rank - 1, rank - 2, *range(rank - 2))
    old, new = eqn.params["dimension_numbers"], jax.lax.ConvDimensionNumbers(image, taps, image)
    operands = jnp.moveaxis(inputs, old[0], image), jnp.moveaxis(kernel, old[1], taps)
    [result] = bind(eqn.replace(params=eqn.params | {"dimension_numbers": new}), operands)
    return [jnp.moveaxis(result, image, old[2])]


def _max_pool_gradient(
    params: Mapping[str, Any], cotangent: jax.Array, inputs: jax.Array
) -> list[jax.Array]:
    """Gives each window's cotangent to the first of its largest inputs, entry by entry.

    XLA's own keeps an index array for every axis, and mapping over examples adds an axis. That
    costs more than all the clipping of a small convolutional network.

    A tap holds the entry at one offset of every window. For the inputs [1, 5, 4, 2] in windows of
    2, the taps are [1, 4] and [5, 2], and the winners are [1, 0]. With the cotangent [a, b], tap 0
    gets [0, b] and tap 1 gets [a, 0]. Spread back to their places, they add up to [0, a, b, 0].
    """
    strides, padding = np.array(params["window_strides"]), np.array(params["padding"])
    padded = _pad(inputs, -np.inf, padding[:, 0], padding[:, 1], 0)
    # From the start of the first window to that of the last, inclusive.
    span = np.maximum((np.array(cotangent.shape) - 1) * strides + 1, 0)
    offsets = list(map(np.array, np.ndindex(params["window_dimensions"])))
    taps = [jax.lax.slice(padded, *(x.tolist() for x in (o, o + span, strides))) for o in offsets]
    best, winner = taps[0], jnp.zeros(cotangent.shape, np.int32)
    for i, tap in enumerate(taps[1:], 1):
        best, winner = jnp.where(best >= tap, best, tap), jnp.where(best >= tap, winner, i)
    total = jnp.zeros_like(inputs)
    for i, offset in enumerate(offsets):
        low = offset - padding[:, 0]
        high = np.array(inputs.shape) - span - low
        total += _pad(jnp.where(winner == i, cotangent, 0), 0, low, high, strides - 1)
    return [total]


def _pad(
    x: jax.Array, value: float, low: ArrayLike, high: ArrayLike, between: ArrayLike
) -> jax.Array:
    """`lax.pad`, with the amounts as three vectors over the axes. Negative amounts cut."""
    config = np.stack(np.broadcast_arrays(low, high, between), 1).tolist()
    return jax.lax.pad(x, np.array(value, x.dtype), list(map(tuple, config)))
