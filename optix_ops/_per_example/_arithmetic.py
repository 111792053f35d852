"""Products that run on tensor cores, of factors that every reader sees alike.

A bound on an example's norm says something about a sum only if both come from the same numbers.
Two things stand in the way. Tensor cores round their operands, and XLA may compute an array once
for each of its readers, each time with other roundings. So a factor is `settled` first: rounded to
what the hardware multiplies exactly, and written to memory once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.lax import platform_dependent

from optix_ops._devices import has_tf32
from optix_ops._dtypes import wide_dtype, widen

T = TypeVar("T")
# The significant bits of bfloat16, TensorFloat-32 and float32.
_BFLOAT16, _TF32, _ALL = 8, 11, 24
# A longer sum is taken in chunks, since its error grows with its length.
LONGEST_SUM, CHUNK = 2048, 1024
# Shorter chunks would leave too many sums for the next stage.
_LEAST_CHUNK = 64
# With less along an axis it is a vector.
_THINNEST_MATRIX = 2


class Format(NamedTuple):
    """How many significant bits a factor keeps: on CUDA, on a TPU, and when stored anywhere."""

    cuda: int
    tpu: int
    stored: int = _ALL

    @property
    def is_half(self) -> bool:
        return self.stored == _BFLOAT16


FULL = Format(_ALL, _ALL)
_HALF = Format(_BFLOAT16, _BFLOAT16, _BFLOAT16)


def format_of(precision: lax.PrecisionLike, *dtypes: np.dtype) -> Format:
    """The format in which the user's own product takes operands of these dtypes."""
    asked = set(precision) if isinstance(precision, tuple) else {precision}
    if any(dtype.itemsize > 4 for dtype in dtypes):
        return FULL
    if all(dtype == jnp.bfloat16 for dtype in dtypes):
        return _HALF
    # float16 has the bits of TF32, but not the range that a weighted factor needs.
    if all(dtype == jnp.float16 for dtype in dtypes):
        return Format(_TF32, _ALL)
    if asked <= {None, lax.Precision.DEFAULT, lax.DotAlgorithmPreset.BF16_BF16_F32}:
        return Format(_TF32, _BFLOAT16)
    if asked <= {lax.Precision.HIGH, lax.DotAlgorithmPreset.TF32_TF32_F32}:
        return Format(_TF32, _ALL)
    return FULL


def by_rounding(format: Format, rounding: Callable[[int], T], otherwise: Callable[[], T]) -> T:
    """`rounding(bits)` on a platform that rounds `format` to so many bits, else `otherwise()`."""
    branches = {
        platform: functools.partial(rounding, bits)
        for platform, bits in (("cuda", format.cuda), ("tpu", format.tpu))
        if bits < _ALL
    }
    return lax.platform_dependent(default=otherwise, **branches) if branches else otherwise()


def rounded(x: jax.Array, bits: int) -> jax.Array:
    """`x` with so many significant bits. XLA may skip a cast, but never this."""
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=bits - 1)


@functools.partial(jax.jit, static_argnames="format")
def settled(x: jax.Array, format: Format = FULL) -> jax.Array:
    """`x` rounded to `format` and computed only once, with a marker for NaN and infinity.

    The marker is finite, so a weight of 0 cancels it. Its square is not, so a norm shows it.
    """
    x = _rounded_to(widen(x), format)
    marker = _marker(x.dtype)
    return _once(jnp.where(jnp.abs(x) < marker, x, marker), format)


def written_once(x: jax.Array) -> jax.Array:
    """`x` with no markers, so that an accelerator need not copy it. bfloat16 stays as it is.

    A weight of 0 does not cancel its NaN, so a sum must leave such examples out by a select.
    """
    return _once(widen(x), _HALF if x.dtype == jnp.bfloat16 else FULL)


@functools.partial(jax.jit, static_argnames="format")
def settled_matrix(x: jax.Array, format: Format) -> jax.Array:
    """A matrix that all examples share, rounded to `format`. It gets no markers.

    In float32 a CPU reads it where it lies. Should XLA compute it twice, no example has a say in
    the last bit by which the two may differ, and the margin has room for that bit.
    """
    x = widen(x)
    if format.is_half:
        return _once(_rounded_to(x, format), format)
    return by_rounding(format, lambda bits: lax.optimization_barrier(rounded(x, bits)), lambda: x)


def _rounded_to(x: jax.Array, format: Format) -> jax.Array:
    if format.is_half:
        return rounded(x, _BFLOAT16)
    return by_rounding(format, functools.partial(rounded, x), lambda: x)


def _once(x: jax.Array, format: Format) -> jax.Array:
    """`x` as `format` stores it, in an array that XLA writes once for all its readers."""
    dtype = jnp.bfloat16 if format.is_half else x.dtype

    def by_division() -> jax.Array:
        # On a CPU, jax 0.10 drops barriers before it fuses. It never repeats a division.
        y = rounded(x, _BFLOAT16) if format.is_half else x
        return (y / lax.select(y == y, lax.full_like(y, 1), y)).astype(dtype)

    return lax.platform_dependent(
        cpu=by_division, default=lambda: lax.optimization_barrier(x.astype(dtype))
    )


def unmarked(x: jax.Array) -> jax.Array:
    """A settled array, with NaN again in the place of each marker."""
    return jnp.where(x < _marker(wide_dtype(x.dtype)).astype(x.dtype), x, np.nan)


def _marker(dtype: np.dtype) -> np.ndarray:
    """The largest number of `dtype` that has no more bits than bfloat16."""
    return np.array((2 - 2.0 ** (1 - _BFLOAT16)) * 2.0 ** (jnp.finfo(dtype).maxexp - 1), dtype)


def exactly(
    multiply: Callable[..., jax.Array], x: jax.Array, y: jax.Array, format: Format
) -> jax.Array:
    """`multiply(x, y)` for settled operands: exact products, added up in at least float32."""

    def at(precision: lax.PrecisionLike) -> Callable[[], jax.Array]:
        dtype = wide_dtype(x.dtype)
        return lambda: multiply(x, y, precision=precision, preferred_element_type=dtype)

    if x.dtype == jnp.bfloat16:
        return at(lax.Precision.DEFAULT)()
    faster = {}
    if format.cuda <= _TF32:
        faster["cuda"] = at(_tf32_for(x, y))
    if format.tpu == _BFLOAT16:
        faster["tpu"] = at(lax.Precision.DEFAULT)
    in_full = at(lax.Precision.HIGHEST)
    return platform_dependent(default=in_full, **faster) if faster else in_full()


def _tf32_for(x: jax.Array, y: jax.Array) -> lax.PrecisionLike:
    """TF32 by its name if possible, since jax 0.10 keeps HIGH off the tensor cores.

    XLA fails on that name if a device is left with vectors for matrices. DEFAULT will not do
    either: a flag of XLA's can lower that to bfloat16.
    """
    thinnest = min(*x.shape[-2:], *y.shape[-2:]) // max(jax.typeof(x).sharding.mesh.size, 1)
    is_named = thinnest >= _THINNEST_MATRIX and has_tf32()
    return lax.DotAlgorithmPreset.TF32_TF32_F32 if is_named else lax.Precision.HIGH


def einsum(subscripts: str, x: jax.Array, y: jax.Array, format: Format) -> jax.Array:
    """`jnp.einsum` for settled operands."""
    return exactly(functools.partial(jnp.einsum, subscripts), x, y, format)


def sum_over(x: jax.Array, *axes: int) -> jax.Array:
    """`x.sum(axes)`, for an `x` that may have axes of length 1, as an example's arrays do.

    On a CPU, jax 0.10 takes 20 times as long for a sum of products that keeps such an axis. So they
    are summed over too, and put back.
    """
    kept = [i for i in range(x.ndim) if i not in axes]
    units = [i for i in kept if x.shape[i] == 1]
    total = x.sum(sorted([*axes, *units]), promote_integers=False)
    return lax.expand_dims(total, list(map(kept.index, units)))


def long_sum(x: jax.Array, axis: int) -> jax.Array:
    """The sum over `axis`, in stages, so that its error does not grow with its length."""
    while (length := x.shape[axis]) > LONGEST_SUM:
        # A chunk that divides the length saves a copy.
        chunk = next((n for n in range(CHUNK, _LEAST_CHUNK, -1) if length % n == 0), CHUNK)
        x = jnp.pad(x, [(0, -length % chunk if i == axis else 0) for i in range(x.ndim)])
        chunks = x.reshape(*x.shape[:axis], x.shape[axis] // chunk, chunk, *x.shape[axis + 1 :])
        x = kept_apart(sum_over(chunks, axis + 1))
    return sum_over(x, axis)


def long_sum_roundings(length: int) -> int:
    """At most how many additions of `long_sum` one term goes through."""
    if length <= LONGEST_SUM:
        return length
    return CHUNK + long_sum_roundings(length // _LEAST_CHUNK)


def kept_apart(sums: jax.Array) -> jax.Array:
    """`sums` unchanged. XLA makes one long sum of two in a row, but not with a step between."""
    return jnp.maximum(sums, -jnp.finfo(sums.dtype).max)


def sum_of_squares(x: jax.Array, leading: int = 1) -> jax.Array:
    """Over all but so many leading axes, in at least float32."""
    return long_sum(jnp.square(lax.collapse(widen(x)[..., None], leading)), leading)
