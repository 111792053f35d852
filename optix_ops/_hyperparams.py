"""Hyper-parameters, which `optax.inject_hyperparams` hands over in the parameters' dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_number, is_traced
from optix_ops._dtypes import wide_dtype, widen
from optix_ops._raising import raise_if

# One real number, which may be traced.
Scalar = float | jax.Array


def non_negative(
    function: str, name: str, value: ArrayLike, *, below: float | None = None
) -> Scalar:
    """`value`, checked. An array comes back real and in at least float32."""
    if not isinstance(value, jax.Array):
        check_number(function, name, value, at_least=0, below=below)
        return float(value)  # type: ignore[arg-type]  # The check has refused what is complex.
    if value.ndim != 0:
        raise TypeError(f"{function}: {name} must be one number, got shape {value.shape}.")
    if not is_traced(value):
        # With complex parameters it arrives complex, and only an imaginary part is refused.
        number = np.asarray(value).item()
        check_number(
            function, name, number if number.imag else number.real, at_least=0, below=below
        )
    return widen(value).real


def fraction(function: str, name: str, value: ArrayLike) -> Scalar:
    """A decay rate in [0, 1), checked. An array comes back real and in at least float32."""
    if (
        isinstance(value, jax.Array)
        and jnp.issubdtype(value.dtype, jnp.floating)
        and value.ndim == 0
        and value.dtype != wide_dtype(value.dtype)
    ):
        # In bfloat16 all from 0.994 up becomes 0.996 or 1, so what was meant is lost.
        is_lost = raise_if(
            (1 - jnp.finfo(value.dtype).epsneg <= value) & (value <= 1),
            f"{function}: {name} is so near 1 that {value.dtype} cannot hold it. Pass "
            "hyperparam_dtype=jnp.float32 to optax.inject_hyperparams.",
        )
        value = jnp.where(is_lost, jnp.nan, value) if is_traced(is_lost) else value
    return non_negative(function, name, value, below=1)


def scale_by_rate(
    function: str, learning_rate: optax.ScalarOrSchedule
) -> optax.GradientTransformation:
    """`optax.scale_by_learning_rate`, with the rate checked."""
    if not callable(learning_rate):
        learning_rate = non_negative(function, "learning_rate", learning_rate)
    return optax.scale_by_learning_rate(learning_rate)
