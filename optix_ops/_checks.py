"""Argument checks, and the words that error messages share."""

import inspect
import itertools
import math
import traceback
import warnings
from typing import SupportsFloat, TypeVar

import jax
import numpy as np

T = TypeVar("T")
# The packages whose frames lie between a user's line and a warning.
_LIBRARIES = ("optix_ops.", "optax.", "jax.")


def is_traced(value: object) -> bool:
    """Whether `value` is only known when the compiled program runs."""
    return isinstance(value, jax.core.Tracer)


def is_compiling() -> bool:
    """Whether this runs under `jit`, where even an operation on no input gives a tracer."""
    return is_traced(jax.lax.iota("uint32", 1))


def as_python(value: T) -> T:
    """A concrete 0-d array, as `optax.inject_hyperparams` makes of a number, as a Python number."""
    is_number = isinstance(value, jax.Array | np.ndarray | np.generic) and value.ndim == 0
    return value.item() if is_number and not is_traced(value) else value  # type: ignore[attr-defined]


def check_number(
    function: str,
    name: str,
    value: object,
    *,
    at_least: float | None = None,
    above: float | None = None,
    at_most: float | None = None,
    below: float | None = None,
) -> None:
    """Raises unless `value` is a finite real number within the limits, or a tracer."""
    if is_traced(value):
        return
    limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
    wanted = " and ".join(f"{word} {limit}" for word, limit in limits.items() if limit is not None)
    message = f"{function}: {name} must be a finite number {wanted}".rstrip() + f", got {value!r}."
    if isinstance(value, bool | str) or not isinstance(value, SupportsFloat) or np.ndim(value):  # type: ignore[arg-type]
        raise TypeError(message)
    number = float(value)
    # Written as what must hold, so that NaN fails.
    if not (
        math.isfinite(number)
        and (at_least is None or number >= at_least)
        and (above is None or number > above)
        and (at_most is None or number <= at_most)
        and (below is None or number < below)
    ):
        raise ValueError(message)


def check_integer(function: str, name: str, value: object, *, at_least: int) -> None:
    """Raises unless `value` is a Python or NumPy integer, as sizes and counts must be."""
    message = f"{function}: {name} must be an integer of at least {at_least}, got {value!r}."
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(message)
    if value < at_least:
        raise ValueError(message)


def check_flag(function: str, name: str, value: object) -> None:
    """Raises unless `value` says yes or no. A string such as "no" would be taken for yes."""
    if value is None or is_traced(value):
        return
    is_number = isinstance(value, int | float | np.generic | np.ndarray | jax.Array)
    if not is_number or np.ndim(value) != 0 or value not in (0, 1):  # type: ignore[arg-type]
        raise TypeError(f"{function}: {name} must be True or False, got {value!r}.")


def check_function(function: str, name: str, value: object) -> None:
    """Raises unless `value` can be called."""
    if not callable(value):
        raise TypeError(f"{function}: {name} must be a function, got {value!r}.")


def check_learning_rate(function: str, learning_rate: object) -> None:
    """Raises unless `learning_rate` is a schedule, a tracer or a number that is not negative."""
    if not callable(learning_rate):
        check_number(function, "learning_rate", learning_rate, at_least=0)


def warn(message: str) -> None:
    """Warns at the line that called into this package, however deep the cause was found."""
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    modules = (frame.f_globals.get("__name__", "") for frame in frames)
    inside = itertools.takewhile(lambda name: name.startswith(_LIBRARIES), modules)
    warnings.warn(message, stacklevel=len(list(inside)) + 1)


def leaf_name(path: jax.tree_util.KeyPath) -> str:
    """A leaf's path as messages spell it, such as `Dense_0/kernel`."""
    return jax.tree_util.keystr(path, simple=True, separator="/") or "<root>"
