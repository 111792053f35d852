"""Momentum with the learning rate inside the buffer."""

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import is_traced
from optix_ops._hyperparams import fraction, non_negative, scale_by_rate
from optix_ops._optimizers._widened import widened


def heavy_ball(
    learning_rate: optax.ScalarOrSchedule, momentum: ArrayLike = 0.0, weight_decay: ArrayLike = 0.0
) -> optax.GradientTransformationExtraArgs:
    """Polyak's heavy ball, Paddle's `sgdUpdate`.

    From `m = 0`, each step computes

        m = momentum*m - learning_rate*(g + weight_decay*p)
        update = m

    At a constant rate this is `optax.sgd` with momentum. Under a schedule it is not: a new rate
    applies to new gradients only, where `optax.sgd` rescales the whole buffer at once.

    Args:
        learning_rate: A number or a schedule.
        momentum: The share of the last update that each step keeps, in [0, 1).
        weight_decay: The L2 coefficient. Unless it is 0, `update` needs the parameters.

    Returns:
        A transformation whose updates have the wider of each gradient's and parameter's dtypes.
        `m` is at least float32, and is the `trace` of its state.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> tx = ox.heavy_ball(0.5, momentum=0.5)
        >>> state = tx.init(jnp.zeros(1))
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.ones(1), state)
        ...     print(updates)
        [-0.5]
        [-0.75]

    References:
        Polyak, Some methods of speeding up the convergence of iteration methods, 1964.
    """
    function = "heavy_ball"
    # Read before the checks: under jit they turn even a constant array into a tracer.
    decays = is_traced(weight_decay) or not np.array_equal(weight_decay, 0)
    weight_decay = non_negative(function, "weight_decay", weight_decay)

    def add_decay(grads: optax.Updates, params: optax.Params | None) -> optax.Updates:
        if not decays:
            return grads
        if params is None:
            raise ValueError(
                f"{function}: weight_decay needs the parameters, got params=None. "
                "Call update(grads, state, params)."
            )
        return jax.tree.map(lambda g, p: g + weight_decay * p, grads, params)

    inner = optax.chain(
        optax.stateless(add_decay),
        scale_by_rate(function, learning_rate),
        optax.trace(fraction(function, "momentum", momentum)),
    )
    return widened(function, inner, lambda state: state[-1].trace)
