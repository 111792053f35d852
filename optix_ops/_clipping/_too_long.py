"""Finds how many tokens a model takes, where that is fewer than a text's size.

A model with 100 positions gets a text of 90 tokens in 128 rows. It then fails on the shapes, or
reads past the end of its table, which JAX answers with NaN or with the last row. So the most rows
on which it does neither are found by bisection, and texts of that size are cut to them:

    size 128    rows tried: 96 yes, 112 no, 104 no, 100 yes, 102 no, 101 no    cut to 100

That number follows from the loss and the size alone, so no text changes the gradient of another. If
the longest text does not fit it, that is an error.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._clipping import _stacks
from optix_ops._clipping._call import Call
from optix_ops._documents import fits_numpy
from optix_ops._trees import PyTree

# Positions are few. A larger array of constants is not worth computing to see if it is an index.
_MOST_ENTRIES = 2**20


class _PastTheTableError(IndexError):
    """The loss looks up a position that its table does not have."""


def holds_text(call: Call) -> bool:
    """Whether the examples are flat documents, of which the longest is known."""
    stack = _stacks.find_stack(call.examples)
    return stack is not None and stack.longest is not None


def within_the_model(function: str, call: Call, size: int, run: Callable[[Call], PyTree]) -> PyTree:
    """`run(call)` on examples of that `size`, or if the loss cannot take it, on other `rows`.

    Unless the call has those, `run` must call `check_positions` on its trace of the loss.
    """
    stack = _stacks.find_stack(call.examples)
    assert stack is not None and stack.longest is not None
    try:
        return run(call)
    except Exception as error:
        rows = _rows_that_work(call, size)
        if rows is None and not isinstance(error, _PastTheTableError):  # It has another cause.
            raise
        if rows is not None and rows < min(size, stack.longest):
            raise ValueError(
                f"{function}: a text is longer than the model takes. The longest has "
                f"{stack.longest} tokens, and the loss works on at most {rows}. Truncate the "
                f"texts, as tokenizer(texts, truncation=True, max_length={rows}) does. On {size} "
                f"rows it gave: {error}"
            ) from error
    # A loss that leaves its table at every size, as `x[arange(rows) + 1]` does, means to.
    return run(dataclasses.replace(call, rows=rows or size))


def _rows_that_work(call: Call, size: int) -> int | None:
    """What to take in place of `size`, or `None` if the loss works on that, or on nothing."""

    def works(rows: int) -> bool:
        def loss(batch: PyTree) -> PyTree:
            key = None if call.examples.key is None else call.examples.key[0]
            return call.apply(call.shared, _stacks.resized(batch, rows), key)

        try:
            check_positions(jax.make_jaxpr(loss)(call.blank(1)))
        except Exception:
            return False
        return True

    if works(size):
        return None
    if size < _stacks.SMALLEST and works(_stacks.SMALLEST):  # It needs more rows, as for a window.
        return _stacks.SMALLEST
    # Not down to one row. A loss that works on no more mixes its rows, and has no table that ends.
    halves = (size >> halvings for halvings in range(1, size.bit_length() - 1))
    if (low := next(filter(works, halves), None)) is None:
        return None
    high = 2 * low
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if works(middle) else (low, middle)
    return low


def check_positions(program: core.ClosedJaxpr) -> None:
    """Raises if indices that follow from shapes alone, as `arange(rows)` does, leave a table."""
    _look_at(program, [None] * len(program.in_avals))


# An array of integers or booleans, to be computed only if it is needed; or `None` if it is unknown.
_Known = Callable[[], np.ndarray] | None


def _look_at(program: core.ClosedJaxpr, inputs: Sequence[_Known]) -> list[_Known]:
    jaxpr = program.jaxpr
    given = [*map(_constant, program.consts), *inputs]
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], given, strict=True))

    def read(atoms: Sequence[_jaxpr.Atom]) -> list[_Known]:
        return [_constant(x.val) if isinstance(x, core.Literal) else known.get(x) for x in atoms]

    for eqn in jaxpr.eqns:
        operands = read(eqn.invars)
        if _jaxpr.kind_of_call(eqn):
            known.update(zip(eqn.outvars, _look_at(_jaxpr.body(eqn), operands), strict=True))
        elif eqn.primitive.name == "gather" and operands[1] and _takes_whole_rows(eqn):
            _check_look_up(eqn, operands[1])
        elif all(operands) and len(eqn.outvars) == 1 and _is_index(eqn.outvars[0].aval):
            known[eqn.outvars[0]] = _result_of(eqn, operands)
    return read(jaxpr.outvars)


def _takes_whole_rows(gather: core.JaxprEqn) -> bool:
    """Whether it looks up vectors in a matrix, and was not told what lies beyond the last."""
    table, params = gather.invars[0].aval, gather.params
    assert isinstance(table, jax.core.ShapedArray)
    is_table = table.ndim == 2 and jnp.issubdtype(table.dtype, np.floating)
    takes_rows = params["dimension_numbers"].start_index_map == (0,)
    fill = params["fill_value"]
    is_told = params["mode"] == jax.lax.GatherScatterMode.CLIP or (
        fill is not None and fill == fill
    )
    return is_table and takes_rows and not is_told


def _check_look_up(gather: core.JaxprEqn, indices: Callable[[], np.ndarray]) -> None:
    try:
        last = indices().max(initial=-1)
    except Exception:  # Not every primitive can run by itself.
        return
    shape: tuple[int, ...] = getattr(gather.invars[0].aval, "shape", ())
    if last >= shape[0]:
        raise _PastTheTableError(f"the loss looks up row {last} in a table of the shape {shape}.")


def _is_index(aval: jax.core.AbstractValue) -> bool:
    dtype, shape = getattr(aval, "dtype", np.dtype(object)), getattr(aval, "shape", ())
    is_integer = dtype == np.bool_ or jnp.issubdtype(dtype, np.integer)
    return is_integer and math.prod(shape) <= _MOST_ENTRIES


def _constant(x: PyTree) -> _Known:
    return (lambda: np.asarray(x)) if _is_index(jax.typeof(x)) and fits_numpy(x) else None


def _result_of(eqn: core.JaxprEqn, operands: Sequence[_Known]) -> _Known:
    if eqn.effects or "callback" in eqn.primitive.name:
        return None
    if eqn.primitive.name == "pvary":  # It says where an array lies.
        return operands[0]

    @functools.cache
    def result() -> np.ndarray:
        inputs = [x() for x in operands if x]
        params = {**eqn.params, "sharding": None} if "sharding" in eqn.params else eqn.params
        no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
        with no_mesh, jax.ensure_compile_time_eval():
            return np.asarray(eqn.primitive.bind(*inputs, **params))

    return result
