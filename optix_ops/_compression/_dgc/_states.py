"""How the state starts, what it must fit, and how it moves to other workers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh

from optix_ops._checks import leaf_name
from optix_ops._compression._shards import keep_sharding, put, restack, stand_in
from optix_ops._compression._state import DGCState, check_real, check_structure
from optix_ops._compression._workers import Workers
from optix_ops._dtypes import wide_dtype
from optix_ops._trees import PyTree


def initial_state(function: str, params: optax.Params, workers: Workers) -> DGCState:
    check_real(function, "parameter", params)

    def zeros(param: jax.Array) -> jax.Array:
        dtype = wide_dtype(jnp.result_type(param))
        if workers.mesh is None or workers.fast_axes:
            return keep_sharding(workers, jnp.zeros_like(param, dtype), param)
        return jnp.zeros(np.shape(param), dtype)  # Whole, wherever the parameter is.

    def program(_: tuple[()], sharded: optax.Params | None) -> tuple[PyTree, PyTree]:
        own = jax.tree.map(zeros, (params if sharded is None else sharded,) * 2)
        return own, (jnp.zeros((), jnp.int32), jnp.zeros((), jnp.int32))

    def build(sharded: optax.Params | None) -> tuple[PyTree, PyTree]:
        return workers.map(program, (), sharded, keep_other_axes=bool(workers.fast_axes))

    # Each device makes its own zeros, so none ever holds those of all.
    sharded = jax.tree.map(lambda p: stand_in(workers, p), params) if workers.fast_axes else None
    own, counts = build(None) if workers.mesh is None else jax.jit(build)(sharded)
    return DGCState(*counts, *own)


def check_fit(
    function: str,
    grads: optax.Updates,
    state: DGCState,
    params: optax.Params | None,
    workers: Workers,
) -> None:
    """Raises unless gradients, state and parameters belong together and to these workers."""
    check_structure(function, "gradients", grads, state.velocity)
    if params is not None:
        check_structure(function, "parameters", params, state.velocity)
    axes = len(workers.shape)
    own_shapes = (
        [u.shape[axes:] for u in jax.tree.leaves(state.velocity)]
        if params is None
        else [np.shape(p) for p in jax.tree.leaves(params)]
    )
    who = f"workers={workers.count if axes else None}"
    for (path, g), u, own_shape in zip(
        jax.tree.leaves_with_path(grads), jax.tree.leaves(state.velocity), own_shapes, strict=True
    ):
        name, shape = leaf_name(path), (*workers.shape, *own_shape)
        if u.shape != shape:
            raise ValueError(
                f"{function}: the state of '{name}' has shape {u.shape}, but {who} needs {shape}. "
                "To resume on another number of workers, use optix_ops.resize_dgc_state."
            )
        if np.shape(g) == shape:
            continue
        if np.shape(g) == own_shape:
            problem = f"has the parameter's shape {own_shape}, without a worker axis"
        elif np.shape(g)[1:] == own_shape:
            problem = f"has shape {np.shape(g)}, which is for {len(g)} workers"
        else:
            problem = f"has shape {np.shape(g)}"
        raise ValueError(
            f"{function}: gradient '{name}' {problem}, but {who} needs {shape}. Compute gradients "
            f"with optix_ops.local_grad, and give it the same workers as {function}."
        )


def resize_dgc_state(
    state: optax.OptState,
    params: optax.Params,
    workers: Mesh | int | None,
    *,
    axis_name: str | None = None,
) -> optax.OptState:
    """Moves an optimizer state to other workers, and loses no residual.

    The parameters are owed the mean over workers of the residual and of the velocity, so every new
    worker starts from those two means. If the number of workers is unchanged, each keeps its own.

    Args:
      state: Any optimizer state that holds a `DGCState`, in JAX or NumPy arrays. With several
        processes, all call this with the same state.
      params: The parameters that the state belongs to. Only their shapes are used, and their
        sharding over the other axes of a mesh.
      workers: The new workers, as for `dgc_momentum`.
      axis_name: The workers' axis, if the mesh has several.

    Returns:
      The state for the new workers. On a mesh, it is sharded as `init` shards it.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> params = jnp.zeros(3)
      >>> state = ox.scale_by_dgc(workers=4).init(params)
      >>> ox.resize_dgc_state(state, params, 2).residual.shape
      (2, 3)
    """
    new = Workers.parse("resize_dgc_state", workers, axis_name)

    def is_dgc(node: PyTree) -> bool:
        return isinstance(node, DGCState)

    def resize(path: jax.tree_util.KeyPath, param: jax.Array, x: jax.Array) -> jax.Array:
        shape = np.shape(param)
        if shape not in (x.shape, x.shape[1:]):
            raise ValueError(
                f"resize_dgc_state: parameter '{leaf_name(path)}' has shape {shape}, but its state "
                f"has {x.shape}. Pass the parameters that the state was made for."
            )
        return restack(new, x, shape, like=param)

    def resize_tree(tree: optax.Updates) -> optax.Updates:
        # Under optax.masked, some parameters have an empty node for a state.
        return jax.tree.map_with_path(
            lambda path, p, node: jax.tree.map(lambda x: resize(path, p, x), node), params, tree
        )

    def move(node: PyTree) -> PyTree:
        if not is_dgc(node):
            return put(new, node)
        counts = put(new, node.count), put(new, node.skipped)
        return DGCState(*counts, resize_tree(node.velocity), resize_tree(node.residual))

    if not any(map(is_dgc, jax.tree.leaves(state, is_leaf=is_dgc))):
        raise ValueError(
            f"resize_dgc_state: found no DGCState in the state, a {type(state).__name__}. Restore "
            "the checkpoint into the structure that the optimizer's init returns."
        )
    return jax.tree.map(move, state, is_leaf=is_dgc)
