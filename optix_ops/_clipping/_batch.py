"""One step's examples, as the user holds them between the loader and the gradient."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import NoReturn, Self

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_function, is_traced, leaf_name
from optix_ops._clipping._meshes import with_auto_axes
from optix_ops._clipping._private import Private, conceal
from optix_ops._clipping._rows import Rows, Sampling, computed_once
from optix_ops._clipping._stacks import map_examples, with_raggeds
from optix_ops._draws._own import OwnDraws, numbered, repeated
from optix_ops._trees import PyTree


@jax.tree_util.register_pytree_with_keys_class
class Batch:
    """One step's Poisson sample, padded to a fixed length. `PrivacyPlan.load` makes these.

    Pass it whole to the function that `clipped_grad` returns, whose loss then gets `data`. It is a
    pytree whose leaves all have the batch's leading axis, so `jax.device_put` shards it, and
    `jax.tree.map` cuts it into chunks or reorders it. Change the data only with `map`: the plan's
    optimizer refuses the gradient of a batch that was altered in any other way. A batch also
    carries the secret of its step's noise, so never save or publish one.

    Example:
      >>> import numpy as np, optax, optix_ops as ox
      >>> plan = ox.PrivacyPlan(
      ...     noise_multiplier=1.0, delta=1e-5, num_examples=4, batch_size=4, steps=1, clip_norm=1.0
      ... )
      >>> state = plan.optimizer(optax.sgd(0.1)).init(np.zeros(()))
      >>> [batch] = plan.load(np.arange(4), state, multiple_of=6)
      >>> data, mask = ox.reveal((batch.map(lambda x: 10 * x).data, batch.mask))
      >>> data.tolist(), mask.tolist()
      ([0, 10, 20, 30, 0, 0], [True, True, True, True, False, False])
    """

    __slots__ = ("_rows",)
    _rows: Rows

    def __init__(self) -> None:
        raise TypeError("Batch: only plan.load makes batches. To change one, use batch.map(f).")

    @property
    def data(self) -> PyTree:
        """The sampled rows and the padding, which `mask` tells apart, as `Private` arrays.

        In place of a `Ragged` it has `values` and `lengths` with one document in each row. The loss
        and `map` get a `Ragged` again.
        """
        return conceal(self._rows.data)

    @property
    def mask(self) -> Private:
        """True for the sampled rows, and false for the padding. It cannot be changed.

        In a plan of people its shape is `(people, rows_per_person)`, which also leads `data`.
        """
        mask = self._rows.mask
        return Private(np.broadcast_to(mask, mask.shape) if isinstance(mask, np.ndarray) else mask)

    def map(self, f: Callable[[PyTree], PyTree]) -> "Batch":
        """This batch with `f(data)` as its data.

        `f` is traced by JAX and called on batches of one example, as the loss is, so it cannot mix
        examples. What it draws at random for each row is that example's own, whatever the key.
        """
        check_function("Batch.map", "f", f)
        rows = rows_of("Batch.map", self)

        def on_copies(batch: PyTree, copies: int) -> PyTree:
            return f(with_raggeds(repeated(batch, copies)))

        def with_own_draws(example: tuple[PyTree, jax.Array]) -> PyTree:
            batch, [identity] = example
            return OwnDraws.find("Batch.map", on_copies, batch)(batch, identity)

        def on_batch(arrays: tuple[PyTree, jax.Array]) -> tuple[PyTree, list[jax.Array]]:
            data, identity = arrays
            if rows.mask.ndim == 2:
                identity = jax.vmap(lambda person: numbered(person, rows.mask.shape[1]))(identity)
            return map_examples(with_own_draws, (data, identity), rows.mask.ndim), []

        arrays = jax.tree.map(jnp.asarray, (rows.data, rows.identity))
        data, _ = with_auto_axes(on_batch, arrays, arrays, [])
        if any(map(is_traced, jax.tree.leaves(data))):
            data = computed_once(data)
        return batch_of(dataclasses.replace(rows, data=data).with_parts(rows.parts()))

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError(
            "A Batch cannot be indexed or unpacked. Pass it whole to the clipped gradient, whose "
            "loss gets its data. Use batch.map(f) to change the data, and jax.tree.map to cut it."
        )

    def __repr__(self) -> str:
        shapes = jax.tree.map(lambda x: getattr(x, "shape", None), self._rows.data)
        return f"Batch(data of the shapes {shapes})"

    def tree_flatten_with_keys(self) -> tuple[Iterable[tuple[object, PyTree]], Sampling]:
        names = "data", "mask", "identity", "share"
        children = [(jax.tree_util.GetAttrKey(name), getattr(self._rows, name)) for name in names]
        return children, self._rows.sampling

    @classmethod
    def tree_unflatten(cls, sampling: Sampling, children: Iterable[PyTree]) -> Self:
        self = object.__new__(cls)
        data, mask, identity, share = children
        self._rows = Rows(data, mask, identity, share, sampling)
        return self


def batch_of(rows: Rows) -> Batch:
    children = rows.data, rows.mask, rows.identity, rows.share
    return Batch.tree_unflatten(rows.sampling, children)


def rows_of(function: str, batch: Batch) -> Rows:
    """The arrays of `batch`, unless their shapes and dtypes show that it was altered."""
    rows = batch._rows
    own = [getattr(x, "dtype", None) for x in (rows.mask, rows.identity, rows.share)]
    if not (
        own == [bool, np.uint32, np.uint32]
        and rows.share.ndim == 2
        and rows.share.shape[:1] == rows.mask.shape[:1]
        and rows.identity.shape == (len(rows.share), 2)
        and all(
            np.shape(x)[: rows.mask.ndim] == rows.mask.shape for x in jax.tree.leaves(rows.data)
        )
    ):
        leaves = jax.tree.leaves_with_path(batch)
        found = ", ".join(f"{leaf_name(path)}: {jax.typeof(x)}" for path, x in leaves)
        raise ValueError(
            f"{function}: this Batch was altered, and now holds {found}. Change its data with "
            "batch.map(f). jax.tree.map may only take the same rows of every leaf, or move them."
        )
    return rows


def message_of(batch: Batch) -> jax.Array:
    """The sum of the parts of the rows."""
    arrays = jax.tree.map(jnp.asarray, batch)
    parts, _ = with_auto_axes(lambda batch: (batch._rows.parts(), []), arrays, arrays, [])
    return parts.sum(0, dtype=np.uint32)
