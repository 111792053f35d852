"""The numbers that follow from shapes alone: indices such as `arange(len(x))`, and masks of them.

They tell `logits[arange(B), y]`, which keeps each row, from `logits[(arange(B) + 1) % B, y]`.
"""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops._checks import is_traced
from optix_ops._clipping._loss_check._layout import placed, values_or_nan
from optix_ops._clipping._loss_check._marks import (
    MOST_ENTRIES,
    NOTHING,
    SCALED,
    WEIGHT,
    Entries,
    Operation,
    Values,
    compact,
    is_float,
    spread,
    uniform,
)
from optix_ops._documents import fits_numpy
from optix_ops._jaxpr import shape_of

# A constant below this guards a division, as in `count + 1e-8`, and weighs nothing.
_LARGEST_EPS = 1e-4
# A constant of more entries than this is a weight and no index, and is left on its device.
_MOST_READ = 1 << 16

_ENTRY_BY_ENTRY: dict[str, Callable[..., np.ndarray]] = {
    "abs": np.abs,
    "add": np.add,
    "ceil": np.ceil,
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "convert_element_type": lambda x: x,
    "div": np.divide,
    "eq": np.equal,
    "floor": np.floor,
    "ge": np.greater_equal,
    "gt": np.greater,
    "le": np.less_equal,
    "le_to": np.less_equal,
    "lt": np.less,
    "lt_to": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "neg": np.negative,
    "rem": np.fmod,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
    "sign": np.sign,
    "sub": np.subtract,
}
_ON_BOOLEANS: dict[str, Callable[..., np.ndarray]] = {
    "and": np.logical_and,
    "not": np.logical_not,
    "or": np.logical_or,
    "xor": np.logical_xor,
}
_REDUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "reduce_and": np.min,
    "reduce_max": np.max,
    "reduce_min": np.min,
    "reduce_or": np.max,
    "reduce_sum": np.sum,
}
_RUNNING = {"cummax": np.maximum, "cummin": np.minimum, "cumsum": np.add}


def of_type(aval: jax.core.AbstractValue) -> Entries:
    """An array that all examples share, whose numbers are not known."""
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(object))
    holds_floats = jnp.issubdtype(dtype, np.inexact)
    mark = NOTHING if not holds_floats else WEIGHT if math.prod(shape) > 1 else SCALED
    return Entries(uniform(mark, len(shape)))


def of_constant(constant: object) -> Entries:
    """A literal of the program, or an array that the loss closes over."""
    aval = jax.typeof(constant)
    shape, dtype = getattr(aval, "shape", ()), getattr(aval, "dtype", np.dtype(object))
    holds_floats = jnp.issubdtype(dtype, np.floating)
    is_real = holds_floats or jnp.issubdtype(dtype, np.integer) or dtype == np.bool_
    most = MOST_ENTRIES if isinstance(constant, np.ndarray) and not holds_floats else _MOST_READ
    is_readable = not is_traced(constant) and fits_numpy(constant)  # type: ignore[arg-type]
    if not (is_real and is_readable and 0 < math.prod(shape) <= most):
        return of_type(aval)
    try:
        values = compact(np.asarray(constant).astype(np.float64))
    except (TypeError, ValueError, RuntimeError):  # A mutable reference, or a donated array.
        return of_type(aval)
    is_mask = (np.abs(values) == 1) | (np.abs(values) < _LARGEST_EPS)
    mark = NOTHING if is_mask.all() else WEIGHT if values.size > 1 else SCALED
    return Entries(uniform(mark, len(shape)), values)


def with_made_up_draws(
    call: core.JaxprEqn, inputs: Sequence[Entries], results: list[Entries]
) -> list[Entries]:
    """The results of a call. Those of `random.randint` get numbers that it could have drawn.

    A right loss is right whatever is drawn, and `z[randint(key, (B,), 0, B)]` shows itself.
    """
    if call.params.get("name") != "_randint" or not all(x.is_known for x in inputs[1:]):
        return results
    [_, low, high], [result], shape = inputs, results, shape_of(call.outvars[0])
    if math.prod(shape) > _MOST_READ:
        return results
    low_values, high_values = np.asarray(low.values), np.asarray(high.values)
    shares = np.random.default_rng(0).random(shape)
    return [result._replace(values=np.floor(low_values + shares * (high_values - low_values)))]


def computed(step: Operation) -> Values | None:
    """The numbers in the result of arithmetic, if those of all its inputs are known."""
    name, params, result = step.eqn.primitive.name, step.eqn.params, step.eqn.outvars[0]
    # A known choice keeps what is known of its cases, such as the zeros of `diag(w)`.
    has_case = name == "select_n" and any(x.values is not None for x in step.inputs[1:])
    if not all(x.is_known for x in (step.inputs[:1] if has_case else step.inputs)):
        return None
    inputs = [values_or_nan(x) for x in step.inputs]
    dtype = getattr(result.aval, "dtype", None)
    if name == "iota":
        shape, axis = shape_of(result), params["dimension"]
        if shape[axis] > MOST_ENTRIES:
            return None
        return placed(np.arange(shape[axis], dtype=np.float64), [axis], len(shape))
    function = _ENTRY_BY_ENTRY.get(name) or (_ON_BOOLEANS.get(name) if dtype == np.bool_ else None)
    with np.errstate(all="ignore"):
        if function and math.prod(np.broadcast_shapes(*(x.shape for x in inputs))) <= MOST_ENTRIES:
            values = function(*inputs)
        elif name in _REDUCTIONS and math.prod(step.shapes[0]) <= MOST_ENTRIES:
            axes = tuple(params["axes"])
            values = _REDUCTIONS[name](spread(inputs[0], step.shapes[0], axes), axes)
        elif name in _RUNNING and math.prod(step.shapes[0]) <= MOST_ENTRIES:
            axis = params["axis"]
            turned = (axis,) if params["reverse"] else ()
            terms = np.flip(spread(inputs[0], step.shapes[0], [axis]), turned)
            values = np.flip(_RUNNING[name].accumulate(terms, axis), turned)
        else:
            return None
        values = np.asarray(values, np.float64)
        if dtype == np.bool_:
            return np.where(np.isnan(values), np.nan, values != 0)
        if is_float(result):
            return values
        limits = jnp.iinfo(dtype)  # Beyond them, an integer would wrap around.
        return np.where((limits.min <= values) & (values <= limits.max), np.trunc(values), np.nan)
