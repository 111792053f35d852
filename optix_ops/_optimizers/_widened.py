"""Runs a transformation in at least float32, whatever the parameters' dtype."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax

from optix_ops._abstract import zeros_for_abstract
from optix_ops._checks import leaf_name
from optix_ops._clipped import Clipped
from optix_ops._dtypes import update_dtype, widen
from optix_ops._optimizers._rows import Rows
from optix_ops._trees import PyTree


def widened(
    function: str,
    inner: optax.GradientTransformation,
    accumulators: Callable[[optax.OptState], optax.Params],
) -> optax.GradientTransformationExtraArgs:
    """`inner` on wide gradients and parameters, its result rounded once to `update_dtype`.

    `accumulators` picks, from the state of `inner`, a tree shaped like the parameters. A gradient
    of `None` gets an update of `None`, and counts as zero for its accumulator.
    """

    def init(params: optax.Params) -> optax.OptState:
        return inner.init(jax.tree.map(widen, zeros_for_abstract(params)))

    def widen_gradient(
        path: jax.tree_util.KeyPath, grad: jax.Array | Clipped | None, accumulator: PyTree
    ) -> PyTree:
        if grad is None:
            return optax.tree.zeros_like(accumulator)
        subject = f"{function}: gradient '{leaf_name(path)}'"
        return widen(_checked(subject, grad, jnp.shape(accumulator)))

    def update(
        updates: optax.Updates,
        state: optax.OptState,
        params: optax.Params | None = None,
        **extra_args: object,
    ) -> tuple[optax.Updates, optax.OptState]:
        del extra_args
        grads = jax.tree.map_with_path(
            widen_gradient, updates, accumulators(state), is_leaf=is_gradient
        )
        # Equinox passes the whole model, with functions where the gradients have None.
        wide_params = (
            params if params is None else _for_each(_wide_parameter, updates, grads, params)
        )
        steps, new_state = inner.update(grads, state, wide_params)
        steps = _for_each(_rounded, updates, steps, *([] if params is None else [params]))
        return steps, optax.tree.cast_like(new_state, state)

    return optax.GradientTransformationExtraArgs(init, update)


def _for_each(function: Callable[..., PyTree], grads: optax.Updates, *others: PyTree) -> PyTree:
    return jax.tree.map(function, grads, *others, is_leaf=is_gradient)


def _wide_parameter(grad: jax.Array | None, zeros: PyTree, param: PyTree) -> PyTree:
    return zeros if grad is None else widen(param)


def _rounded(grad: jax.Array | None, step: PyTree, param: PyTree = None) -> jax.Array | None:
    return None if grad is None else step.astype(update_dtype(grad, param))


def is_gradient(node: object) -> bool:
    """Whether `node` stands in one gradient's place, though JAX would look into it."""
    return node is None or isinstance(node, Clipped | Rows)


def _checked(subject: str, grad: jax.Array | Clipped | Rows, shape: tuple[int, ...]) -> jax.Array:
    if isinstance(grad, Clipped):
        raise TypeError(
            f"{subject} is a clipped sum that has no noise yet. "
            "Put this optimizer inside plan.optimizer(...), or chain optix_ops.privatize in front."
        )
    if isinstance(grad, Rows):
        raise TypeError(
            f"{subject} is Rows, which only decayed_adagrad(lazy=True) takes. Use that, or take "
            "the gradient with jax.grad."
        )
    if not jnp.issubdtype(jnp.result_type(grad), jnp.inexact):
        raise TypeError(
            f"{subject} has dtype {jnp.result_type(grad)}, but must be floating or complex. "
            "Cast it, or leave that leaf out with None or optax.masked."
        )
    if jnp.shape(grad) != shape:
        raise ValueError(
            f"{subject} has shape {jnp.shape(grad)}, but the state was made for shape {shape}. "
            "Pass one gradient for the whole batch, and the state that init gave for these "
            "parameters."
        )
    return grad
