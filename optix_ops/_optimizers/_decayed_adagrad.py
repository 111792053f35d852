"""Decayed Adagrad."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_flag
from optix_ops._hyperparams import fraction, non_negative, scale_by_rate
from optix_ops._optimizers._lazy import lazily
from optix_ops._optimizers._widened import widened


class ScaleByDecayedAdagradState(NamedTuple):
    """The state of `scale_by_decayed_adagrad`.

    Attributes:
        moment: The decayed mean of `|g|^2` for each parameter: real, and at least float32.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> ox.scale_by_decayed_adagrad().init(jnp.ones(2, jnp.bfloat16))
        ScaleByDecayedAdagradState(moment=Array([0., 0.], dtype=float32))
    """

    moment: optax.Updates


def decayed_adagrad(
    learning_rate: optax.ScalarOrSchedule,
    decay: ArrayLike = 0.95,
    eps: ArrayLike = 1e-6,
    *,
    lazy: bool = False,
) -> optax.GradientTransformationExtraArgs:
    """Adagrad whose sum of squared gradients decays.

    From `m = 0`, each step computes

        m = decay*m + (1 - decay)*|g|^2
        update = -learning_rate * g/(sqrt(m) + eps)

    In float32 this is `optax.rmsprop(eps_in_sqrt=False)`. Unlike that, it keeps `m` in at least
    float32 for bfloat16 and float16 parameters, and can be differentiated where `g` is zero.

    Args:
        learning_rate: A number or a schedule.
        decay: The share of the moment that each step keeps, in [0, 1).
        eps: Added to the root. With 0, an entry whose moment is zero does not move.
        lazy: Whether to take the `Rows` of `sparse_grad` too, and give `Rows` for them. A step
            then reads and writes only those rows, and trains as the dense one does.

    Returns:
        A transformation whose updates have the wider of each gradient's and parameter's dtypes.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> tx, params = ox.decayed_adagrad(0.5, decay=0.75), jnp.ones(2, jnp.float16)
        >>> grads = jnp.array([300.0, -2.0], jnp.float16)
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> updates
        Array([-1.,  1.], dtype=float16)

    References:
        Duchi, Hazan and Singer, Adaptive Subgradient Methods for Online Learning and Stochastic
        Optimization, JMLR 2011. The decay is that of Tieleman and Hinton's RMSProp, 2012.
    """
    function = "decayed_adagrad"
    inner = optax.chain(
        _divide_by_root(function, decay, eps), scale_by_rate(function, learning_rate)
    )
    dense = widened(function, inner, lambda state: state[0].moment)
    # `optax.inject_hyperparams` leaves a Python boolean as it is.
    check_flag(function, "lazy", lazy)
    return lazily(function, dense, fraction(function, "decay", decay)) if lazy else dense


def scale_by_decayed_adagrad(
    decay: ArrayLike = 0.95, eps: ArrayLike = 1e-6
) -> optax.GradientTransformationExtraArgs:
    """`decayed_adagrad` without its learning rate and sign, for use in `optax.chain`.

        m = decay*m + (1 - decay)*|g|^2
        update = g/(sqrt(m) + eps)

    Args:
        decay: The share of the moment that each step keeps, in [0, 1).
        eps: Added to the root. With 0, an entry whose moment is zero does not move.

    Returns:
        A transformation whose updates have the wider of each gradient's and parameter's dtypes.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> tx = ox.scale_by_decayed_adagrad(decay=0.75, eps=0.0)
        >>> updates, state = tx.update(jnp.array([4.0, 0.0]), tx.init(jnp.ones(2)))
        >>> print(updates, state.moment)
        [2. 0.] [4. 0.]
    """
    function = "scale_by_decayed_adagrad"
    return widened(function, _divide_by_root(function, decay, eps), lambda state: state.moment)


def _divide_by_root(
    function: str, decay: ArrayLike, eps: ArrayLike
) -> optax.GradientTransformation:
    """The rule itself, with errors in the name of `function`."""
    decay = fraction(function, "decay", decay)
    eps = non_negative(function, "eps", eps)

    def init(params: optax.Params) -> ScaleByDecayedAdagradState:
        return ScaleByDecayedAdagradState(optax.tree.zeros_like(optax.tree.real(params)))

    def divide(g: jax.Array, m: jax.Array) -> jax.Array:
        # sqrt has no derivative at 0, though the quotient has: keep it from seeing one.
        root = jnp.sqrt(jnp.where(m == 0, 1, m))
        # Where `m` and `eps` are both 0, dividing by infinity leaves the entry as it is.
        return g / jnp.where(m == 0, jnp.where(eps == 0, jnp.inf, eps), root + eps)

    def update(
        updates: optax.Updates,
        state: ScaleByDecayedAdagradState,
        params: optax.Params | None = None,
    ) -> tuple[optax.Updates, ScaleByDecayedAdagradState]:
        del params
        # The sign leaves the square as it is. Without it XLA would share one cut gradient between
        # the moment and the step, and write it out in a pass of its own.
        to_square = jax.tree.map(lambda g: _squarable(-g), updates)
        moment = jax.tree.map(_finite, state.moment)
        moment = optax.tree.update_moment_per_elem_norm(to_square, moment, decay, 2)
        steps = jax.tree.map(divide, jax.tree.map(_squarable, updates), moment)
        return steps, ScaleByDecayedAdagradState(moment)

    return optax.GradientTransformation(init, update)


def _squarable(g: jax.Array) -> jax.Array:
    """`g`, cut so that its square is finite. Its step is the same, since it rules the moment."""
    if jnp.iscomplexobj(g):
        return jax.lax.complex(_squarable(g.real), _squarable(g.imag))
    limit = 2.0 ** (jnp.finfo(g.dtype).maxexp // 2 - 1)
    return jnp.where(jnp.isinf(g), g, jnp.clip(g, -limit, limit))


def _finite(m: jax.Array) -> jax.Array:
    """An infinite moment, as a stored state may hold, would never decay."""
    return jnp.minimum(m, jnp.finfo(m.dtype).max)
