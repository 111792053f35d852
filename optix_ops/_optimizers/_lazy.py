"""Decayed Adagrad on only the rows that a step touches.

A row whose gradient is zero does not move, and its moment only decays. That can wait. Each row
remembers the step that last wrote it, and catches up when it is next touched. A row that was
written in step 3 and is touched again in step 7 has missed steps 4 to 6:

    m = decay**3 * m,  and then the dense optimizer's step on that row
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optix_ops._checks import leaf_name
from optix_ops._dtypes import wide_dtype
from optix_ops._hyperparams import Scalar
from optix_ops._loops import once_if
from optix_ops._optimizers._rows import Rows, for_table, on_table
from optix_ops._optimizers._widened import is_gradient
from optix_ops._trees import PyTree


class LazyState(NamedTuple):
    """The state of `decayed_adagrad(lazy=True)`.

    The dense optimizer's moment of a row is `last_decay**(step - written_at)` times the stored one.

    Attributes:
        inner_state: That of the dense optimizer, with each row's moment as it was last written.
        written_at: For each parameter, the step in which each row was last written.
        step: The number of steps taken.
        last_decay: The decay of all steps that some row has missed.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> tx = ox.decayed_adagrad(0.1, lazy=True)
        >>> _, state = tx.update(ox.Rows([1], [2.0]), tx.init(jnp.zeros(3)))
        >>> state.written_at.tolist()
        [0, 1, 0]
    """

    inner_state: optax.OptState
    written_at: optax.Params
    step: jax.Array
    last_decay: jax.Array


def lazily(
    function: str, dense: optax.GradientTransformationExtraArgs, decay: Scalar
) -> optax.GradientTransformationExtraArgs:
    """`dense`, whose first state has the `moment`, on the touched rows of each table."""

    def init(params: optax.Params) -> LazyState:
        inner = dense.init(params)
        moments = jax.tree.leaves(inner[0].moment)
        dtype = wide_dtype(jnp.result_type(np.float32, *moments))
        written_at = jax.tree.map(_zero_for_each_row, inner[0].moment)
        return LazyState(inner, written_at, jnp.zeros((), np.int32), jnp.asarray(decay, dtype))

    def update(
        updates: optax.Updates,
        state: LazyState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, LazyState]:
        if not isinstance(state, LazyState):
            raise TypeError(
                f"{function}: lazy=True needs the state of its own init, got a "
                f"{type(state).__name__}. To go on from a dense one, use "
                "tx.init(params)._replace(inner_state=dense_state)."
            )
        del extra_args
        now = jnp.asarray(decay, state.last_decay.dtype)
        # One power stands for all missed steps, so all rows catch up before the decay changes.
        stored = state.inner_state[0].moment, state.written_at
        stored = once_if(now != state.last_decay, functools.partial(_all_caught_up, state), stored)

        def each(of_leaf: PyTree, *trees: PyTree) -> PyTree:
            return jax.tree.map(of_leaf, touched, *trees, is_leaf=lambda x: isinstance(x, _Touched))

        touch = functools.partial(_touch, function)
        touched = jax.tree.map_with_path(touch, updates, stored[0], is_leaf=is_gradient)
        moments = each(functools.partial(_Touched.moment, state=state), *stored)
        steps, inner = dense.update(
            each(lambda x: x.grad), _with_moment(state.inner_state, moments), params
        )
        # It wraps around after 2^31 steps, and the differences stay right.
        step = state.step + 1
        moments = each(_Touched.written, stored[0], inner[0].moment)
        written_at = each(functools.partial(_Touched.stamped, step=step), stored[1])
        new_state = LazyState(_with_moment(inner, moments), written_at, step, now)
        return each(_Touched.update, steps, stored[0]), new_state

    return optax.GradientTransformationExtraArgs(init, update)


class _Touched:
    """A leaf's gradient. That of a table is cut down to its distinct rows, which are at `places`.

    With no `places` all rows are touched. A place past the end stands for no row.
    """

    def __init__(self, grad: PyTree, places: jax.Array | None = None) -> None:
        self.grad, self.places = grad, places

    def moment(self, moment: PyTree, written_at: PyTree, state: LazyState) -> PyTree:
        """The dense optimizer's moment of these rows, before this step."""
        if self.places is not None:
            moment, written_at = (
                on_table(_read, x, self.places, gives_table=False) for x in (moment, written_at)
            )
        return jax.tree.map(functools.partial(_caught_up, state), moment, written_at)

    def written(self, table: PyTree, rows: PyTree) -> PyTree:
        if self.places is None:
            return rows
        return on_table(_write, table, self.places, rows, gives_table=True)

    def stamped(self, written_at: PyTree, step: jax.Array) -> PyTree:
        if self.places is None:
            return jax.tree.map(lambda x: jnp.zeros_like(x) + step, written_at)
        return on_table(_stamp, written_at, self.places, step, gives_table=True)

    def update(self, steps: PyTree, table: PyTree) -> PyTree:
        """The steps of no row are zero, so they may go to the last."""
        if self.places is None:
            return steps
        return Rows(jnp.minimum(self.places, len(table) - 1), steps)


def _touch(function: str, path: jax.tree_util.KeyPath, grad: PyTree, moment: PyTree) -> _Touched:
    if not isinstance(grad, Rows):
        return _Touched(grad)
    indices, values = for_table(f"{function}: gradient '{leaf_name(path)}'", grad, moment.shape)
    size, no_row = min(len(indices), len(moment) + 1), len(moment)
    places, groups = jnp.unique(indices, return_inverse=True, size=size, fill_value=no_row)
    groups = jnp.where(indices < no_row, groups, size)  # Past the end, and so dropped.
    sums = jax.ops.segment_sum(values.astype(wide_dtype(values.dtype)), groups, size)
    return _Touched(sums, places)


def _read(table: jax.Array, places: jax.Array) -> jax.Array:
    return table.at[places].get(mode="clip", indices_are_sorted=True)


def _write(table: jax.Array, places: jax.Array, rows: jax.Array) -> jax.Array:
    return table.at[places].set(rows, mode="drop", indices_are_sorted=True)


def _stamp(written_at: jax.Array, places: jax.Array, step: jax.Array) -> jax.Array:
    """A write that did not need the read could come before it, so XLA would copy the array."""
    elapsed = step - _read(written_at, places)
    return written_at.at[places].add(elapsed, mode="drop", indices_are_sorted=True)


def _caught_up(state: LazyState, moment: jax.Array, written_at: jax.Array) -> jax.Array:
    missed = (state.step - written_at).astype(moment.dtype)
    factor = jnp.where(missed == 0, 1, state.last_decay.astype(moment.dtype) ** missed)
    return moment * jnp.expand_dims(factor, range(factor.ndim, moment.ndim))


def _all_caught_up(state: LazyState, stored: tuple[PyTree, PyTree]) -> tuple[PyTree, PyTree]:
    moments = jax.tree.map(functools.partial(_caught_up, state), *stored)
    return moments, jax.tree.map(lambda x: jnp.zeros_like(x) + state.step, stored[1])


def _with_moment(inner_state: optax.OptState, moment: optax.Updates) -> optax.OptState:
    return inner_state[0]._replace(moment=moment), *inner_state[1:]


def _zero_for_each_row(moment: jax.Array) -> jax.Array:
    """Made from the first moment, which is zero, so that it is sharded as the rows are."""
    return jnp.sum(moment != 0, tuple(range(1, moment.ndim)), np.int32)
