"""A gradient that has `Rows` for each table that is only looked up.

JAX writes the gradient of `table[ids]` as a scatter into zeros, and adds up those of several uses:

    a = scatter-add(zeros, ids, cotangents)
    b = scatter-add(zeros, other_ids, other_cotangents)
    gradient = add_any(a, b)

So the gradient's program is traced, and where a leaf's gradient is made in this way alone, the
scatters' operands are returned in its place. The zeros are then never made.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._checks import check_flag, check_function, leaf_name
from optix_ops._documents import replicated
from optix_ops._optimizers._rows import Rows, as_int32, is_not_zero
from optix_ops._raising import raise_if
from optix_ops._trees import PyTree, check_has_weights, is_weight, take

# (params, *args, **kwargs) -> the loss, or that and a tree of other results.
LossFn = Callable[..., jax.Array | tuple[jax.Array, PyTree]]
# The equation that gives each variable.
_Makers = Mapping[core.Var, core.JaxprEqn]

# These change a value's dtype, or where it lies.
_KEEP_ENTRIES = (
    "convert_element_type",
    "copy",
    "reshard",
    "mesh_cast",
    "sharding_constraint",
    "pvary",
)


def sparse_grad(loss_fn: LossFn, *, has_aux: bool = False) -> Callable[..., PyTree]:
    """Like `jax.grad`, but gives `Rows` for each leaf whose rows are only looked up.

    That is the table of an embedding in Flax, Haiku or Equinox, or one that is read as `table[ids]`
    or with `jnp.take`. Other leaves get arrays, as does a table that is also used whole, or is read
    inside a loop. `decayed_adagrad(lazy=True)` takes both.

    An index outside its table is an error, unless the lookup says what it gives or is masked.

    Args:
        loss_fn: `loss_fn(params, *args, **kwargs)`. It is traced, as under `jax.jit`.
        has_aux: Whether it returns `(loss, aux)`.

    Returns:
        A function with the arguments of `loss_fn` that returns `grads`, or `(grads, aux)`. Leaves
        of `params` that are not floating-point arrays get the gradient `None`.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> grad = ox.sparse_grad(lambda table, ids: table[ids].sum())
        >>> rows = grad(jnp.ones((1000, 2)), jnp.array([7, 3]))
        >>> rows.indices.tolist(), rows.values.tolist()
        ([7, 3], [[1.0, 1.0], [1.0, 1.0]])
    """
    value_and_grad = _with_rows("sparse_grad", loss_fn, has_aux)

    def grad(params: PyTree, *args: PyTree, **kwargs: PyTree) -> PyTree:
        value, grads = value_and_grad(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad


def sparse_value_and_grad(
    loss_fn: LossFn, *, has_aux: bool = False
) -> Callable[..., tuple[PyTree, PyTree]]:
    """Like `sparse_grad`, but returns `(loss, grads)`, or `((loss, aux), grads)`.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> value_and_grad = ox.sparse_value_and_grad(lambda table, ids: table[ids].sum())
        >>> loss, rows = value_and_grad(jnp.ones((1000, 2)), jnp.array([7, 3]))
        >>> float(loss), rows.indices.tolist()
        (4.0, [7, 3])
    """
    return _with_rows("sparse_value_and_grad", loss_fn, has_aux)


def _with_rows(
    function: str, loss_fn: LossFn, has_aux: bool
) -> Callable[..., tuple[PyTree, PyTree]]:
    check_function(function, "loss_fn", loss_fn)
    check_flag(function, "has_aux", has_aux)

    def value_and_grad(params: PyTree, *args: PyTree, **kwargs: PyTree) -> tuple[PyTree, PyTree]:
        check_has_weights(function, params)
        weights, fill = take(params, is_weight)
        dense = jax.value_and_grad(lambda w: loss_fn(fill(w), *args, **kwargs), has_aux=has_aux)
        traced, (value, grads) = jax.make_jaxpr(dense, return_shape=True)(weights)
        program = _jaxpr.inlined(traced, {_jaxpr.CallKind.PLAIN, _jaxpr.CallKind.REMAT})
        jaxpr, count = program.jaxpr, len(jax.tree.leaves(value))
        of_value, of_grads = jaxpr.outvars[:count], jaxpr.outvars[count:]

        makers = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        writes = [_writes(atom, makers) for atom in of_grads]
        wanted = list(of_value)
        for atom, own in zip(of_grads, writes, strict=True):
            wanted += [operand for eqn in own for operand in eqn.invars[1:]] if own else [atom]
        inputs = [*program.consts, *map(jnp.asarray, jax.tree.leaves(weights))]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        known = _jaxpr.run(_needed(jaxpr.eqns, wanted), known)

        values = list(map(jnp.asarray, _jaxpr.read(known, of_value)))
        leaves = [
            _rows(f"{function}: '{leaf_name(path)}'", table, own, known, loss=values[0])
            if own
            else jnp.asarray(_jaxpr.read(known, [atom])[0])
            for (path, table), atom, own in zip(
                jax.tree.leaves_with_path(weights), of_grads, writes, strict=True
            )
        ]
        return jax.tree.unflatten(jax.tree.structure((value, grads)), [*values, *leaves])

    return value_and_grad


def _writes(atom: _jaxpr.Atom, makers: _Makers) -> list[core.JaxprEqn] | None:
    """The writes of whole rows whose sum is `atom`. Zeros have none, and all else gives `None`."""
    writes, waiting = [], [atom]
    while waiting:
        atom = waiting.pop()
        if isinstance(atom, core.Literal):
            if np.any(atom.val):
                return None
        elif (eqn := makers.get(atom)) is None:
            return None
        elif (name := eqn.primitive.name) in ("add_any", *_KEEP_ENTRIES):
            waiting += eqn.invars
        elif name == "scatter-add" and _scatters_rows(eqn):
            writes.append(eqn)
            waiting.append(eqn.invars[0])
        elif name == "dynamic_update_slice" and _slices_rows(eqn, makers):
            writes.append(eqn)
        elif name != "broadcast_in_dim" or _writes(eqn.invars[0], makers) != []:
            return None
    return writes


def _window(scatter: core.JaxprEqn) -> tuple[int, ...]:
    """The shape of the part of the table that one index writes."""
    numbers, (table, _, updates) = (
        scatter.params["dimension_numbers"],
        map(_jaxpr.shape_of, scatter.invars),
    )
    sizes = iter(updates[axis] for axis in numbers.update_window_dims)
    return tuple(1 if i in numbers.inserted_window_dims else next(sizes) for i in range(len(table)))


def _scatters_rows(eqn: core.JaxprEqn) -> bool:
    numbers = eqn.params["dimension_numbers"]
    if numbers.operand_batching_dims or 0 not in numbers.scatter_dims_to_operand_dims:
        return False
    return _window(eqn)[1:] == _jaxpr.shape_of(eqn.invars[0])[1:]


def _slices_rows(eqn: core.JaxprEqn, makers: _Makers) -> bool:
    table, rows = map(_jaxpr.shape_of, eqn.invars[:2])
    return bool(table) and table[1:] == rows[1:] and _writes(eqn.invars[0], makers) == []


def _needed(
    equations: Sequence[core.JaxprEqn], wanted: Sequence[_jaxpr.Atom]
) -> list[core.JaxprEqn]:
    """The equations that have effects, or that `wanted` depends on."""
    live, kept = set(map(id, wanted)), []
    for eqn in reversed(equations):
        if eqn.effects or not live.isdisjoint(map(id, eqn.outvars)):
            kept.append(eqn)
            live.update(map(id, eqn.invars))
    return kept[::-1]


def _rows(
    subject: str,
    table: jax.Array,
    writes: Sequence[core.JaxprEqn],
    known: _jaxpr.Known,
    loss: jax.Array,
) -> Rows:
    """The rows of all writes. Those outside the table become zeros, as in the dense gradient."""
    parts, is_wrong = [], jnp.zeros((), bool)
    for eqn in writes:
        operands = [_whole(x, table) for x in _jaxpr.read(known, eqn.invars[1:])]
        first, values, mode = _as_blocks(eqn, operands)
        inside = jnp.clip(first, 0, table.shape[0] - values.shape[1])
        is_dropped = (first != inside) & (mode != lax.GatherScatterMode.CLIP)
        # A lookup that fills may have been told to, but by default it fills with NaN.
        may_fill = mode == lax.GatherScatterMode.FILL_OR_DROP
        is_wrong |= (is_dropped & (jnp.isnan(loss) if may_fill else is_not_zero(values))).any()
        values = jnp.where(jnp.expand_dims(is_dropped, range(1, values.ndim)), 0, values)
        indices = inside[:, None] + jnp.arange(values.shape[1], dtype=np.int32)[None]
        parts.append(
            (indices.ravel(), values.reshape(indices.size, *table.shape[1:]).astype(table.dtype))
        )
    indices, values = map(jnp.concatenate, zip(*parts, strict=True))
    is_wrong = raise_if(
        is_wrong,
        f"{subject} is looked up at an index outside its {table.shape[0]} rows. Make the table "
        "larger, or map such ids to a row of their own.",
    )
    # The flag must be used to be raised. This changes nothing, since no index is negative.
    return Rows(jnp.maximum(indices, -is_wrong.astype(np.int32)), values)


def _whole(x: jax.Array, table: jax.Array) -> jax.Array:
    """On an explicit mesh, `x` on all devices. JAX does a lookup on automatic axes."""
    sharding = jax.typeof(table).sharding
    if not sharding.mesh.explicit_axes:
        return replicated(x)
    return jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))


def _as_blocks(
    write: core.JaxprEqn, operands: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array, lax.GatherScatterMode]:
    """Each block's first row, the blocks of consecutive rows, and what is done beyond the table."""
    if write.primitive.name == "dynamic_update_slice":
        return as_int32(operands[1])[None], operands[0][None], lax.GatherScatterMode.CLIP
    (indices, updates), numbers = operands, write.params["dimension_numbers"]
    first = indices[..., numbers.scatter_dims_to_operand_dims.index(0)]
    window = numbers.update_window_dims
    blocks = jnp.moveaxis(updates, window, range(-len(window), 0))
    count = math.prod(first.shape)
    return (
        as_int32(first).reshape(count),
        blocks.reshape(count, *_window(write)),
        write.params["mode"],
    )
