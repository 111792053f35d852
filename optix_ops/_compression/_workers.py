"""Runs one worker's program on every worker: alone, simulated on one device, or on a mesh."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from optix_ops._checks import check_integer, leaf_name
from optix_ops._trees import PyTree

# What one worker runs: (what it alone has, what all have) -> the same two kinds of result.
WorkerTask = Callable[[PyTree, PyTree], tuple[PyTree, PyTree]]
# One entry of a PartitionSpec: the mesh axes that one axis of an array is divided over.
AxisSpec = str | tuple[str, ...] | None


@dataclasses.dataclass(frozen=True)
class Workers:
    """`count` workers along a named axis. Without a name: one worker, and no worker axis.

    The other axes of a mesh are "fast": they join the devices of one worker, its "shards".
    """

    count: int = 1
    axis_name: str | None = None
    mesh: Mesh | None = None

    @classmethod
    def parse(cls, function: str, workers: object, axis_name: str | None) -> "Workers":
        """From the `workers` and `axis_name` arguments of the public functions."""
        if not isinstance(axis_name, Hashable) or isinstance(axis_name, numbers.Number):
            raise TypeError(f"{function}: axis_name must be a name or None, got {axis_name!r}.")
        if isinstance(workers, Mesh):
            names = workers.axis_names
            if axis_name is None and len(names) == 1:
                axis_name = names[0]
            if axis_name not in names:
                raise ValueError(
                    f"{function}: axis_name must say which of the mesh's axes {names} holds the "
                    f"workers, got {axis_name!r}."
                )
            return cls(workers.shape[axis_name], axis_name, workers)
        if workers is None:
            if axis_name is not None:
                raise ValueError(
                    f"{function}: got axis_name={axis_name!r} but workers=None, so nothing would "
                    "be exchanged. Pass the mesh as workers, and call this under plain jax.jit."
                )
            return cls()
        if not isinstance(workers, int | np.integer):
            raise TypeError(
                f"{function}: workers must be a jax.sharding.Mesh, an integer or None, got "
                f"{workers!r}. Under optax.inject_hyperparams, list 'workers' in static_args."
            )
        check_integer(function, "workers", workers, at_least=1)
        return cls(int(workers), axis_name or "optix_ops.workers")

    @property
    def shape(self) -> tuple[int, ...]:
        """What per-worker arrays have in front of their own shape."""
        return () if self.axis_name is None else (self.count,)

    @property
    def fast_axes(self) -> tuple[str, ...]:
        """The axes that join the devices of one worker. Empty if it has only one."""
        if self.mesh is None or self.mesh.size == self.count:
            return ()
        return tuple(name for name in self.mesh.axis_names if name != self.axis_name)

    @property
    def explicit_fast_axes(self) -> tuple[str, ...]:
        return tuple(a for a in self.fast_axes if self.mesh and a in self.mesh.explicit_axes)

    @property
    def shards(self) -> int:
        """How many devices each worker has."""
        return math.prod(self.mesh.shape[name] for name in self.fast_axes) if self.mesh else 1

    def check_copies(self, function: str, noun: str, tree: PyTree) -> None:
        """Raises unless every leaf has the worker axis in front."""
        for path, leaf in jax.tree.leaves_with_path(tree):
            if np.shape(leaf)[: len(self.shape)] != self.shape:
                raise ValueError(
                    f"{function}: {noun} '{leaf_name(path)}' has shape {np.shape(leaf)}, without a "
                    f"leading worker axis of {self.count}. Give each worker its own copy with "
                    "optix_ops.replicate(params, workers)."
                )

    def divide(self, batch: PyTree) -> PyTree:
        """`batch`, sharded over no explicit axis but the workers'."""
        if self.mesh is None or not self.mesh.explicit_axes:
            return batch
        spec = P(self.axis_name) if self.axis_name in self.mesh.explicit_axes else P()
        return jax.sharding.reshard(batch, NamedSharding(self.mesh, spec))

    def map(
        self, program: WorkerTask, divided: PyTree, shared: PyTree, *, keep_other_axes: bool = True
    ) -> tuple[PyTree, PyTree]:
        """Calls `own, common = program(part, shared)` on each worker.

        `part` is the worker's slice of the leading axis of `divided`. The workers' `own` results
        are stacked. `common` must be the same on all of them. Fast axes are left to the compiler,
        so arrays stay sharded over them. Without `keep_other_axes` the program sees none.
        """
        if self.axis_name is None:
            return program(divided, shared)
        if self.mesh is None:
            parts = jax.tree.map(
                lambda x: x.reshape(self.count, len(x) // self.count, *x.shape[1:]), divided
            )
            over_workers = jax.vmap(program, (0, None), (0, None), self.axis_name, self.count)
            return over_workers(parts, shared)

        if self.mesh.explicit_axes:
            divided = jax.tree.map(lambda x: self._retype(x, stacked=True), divided)
            shared = jax.tree.map(lambda x: self._retype(x, stacked=False), shared)
        if not keep_other_axes:
            return self._on_mesh(program, self.mesh, self.mesh.axis_names)(divided, shared)
        if self.explicit_fast_axes:
            return self._map_with_explicit_shards(program, divided, shared)
        return self._on_mesh(program, self.mesh, [self.axis_name])(divided, shared)

    def _map_with_explicit_shards(
        self, program: WorkerTask, divided: PyTree, shared: PyTree
    ) -> tuple[PyTree, PyTree]:
        """At its border, `shard_map` gathers arrays over the explicit axes that it is not given.

        So those axes are made automatic at the border, and explicit again in the program. The
        plain `shard_map` is only traced, to learn how the results are sharded.
        """
        assert self.mesh is not None
        assert self.axis_name is not None
        axes = self.explicit_fast_axes
        direct = self._on_mesh(program, self.mesh, [self.axis_name])

        def inner_spec(x: jax.Array) -> P:
            return P(*self.without_worker_axis(jax.typeof(x).sharding.spec))

        specs = jax.tree.map(inner_spec, (divided, shared))
        typed_program = jax.sharding.explicit_axes(program, axes=axes, in_sharding=specs)
        types = dict.fromkeys(axes, AxisType.Auto)
        kinds = self.mesh.abstract_mesh.update_axis_types(types).axis_types
        automatic = Mesh(self.mesh.devices, self.mesh.axis_names, kinds)
        jaxpr, results = jax.make_jaxpr(direct, return_shape=True)(divided, shared)
        shardings = [NamedSharding(self.mesh, x.sharding.spec) for x in jaxpr.out_avals]
        return jax.sharding.auto_axes(
            self._on_mesh(typed_program, automatic, [self.axis_name]),
            axes=axes,
            out_sharding=jax.tree.unflatten(jax.tree.structure(results), shardings),
        )(divided, shared)

    def _on_mesh(self, program: WorkerTask, mesh: Mesh, manual_axes: Sequence[str]) -> WorkerTask:
        def stacking(part: PyTree, shared: PyTree) -> tuple[PyTree, PyTree]:
            own, common = program(part, shared)
            return jax.tree.map(lambda x: lax.expand_dims(jnp.asarray(x), [0]), own), common

        specs = P(self.axis_name), P()
        # With check_vma, jax.grad would all-reduce the gradient of the shared parameters, and a
        # loss that scans from a constant carry would not pass the type check.
        return jax.shard_map(
            stacking,
            mesh=mesh,
            in_specs=specs,
            out_specs=specs,
            axis_names=set(manual_axes),
            check_vma=False,
        )

    def map_stacked(
        self, program: WorkerTask, own: PyTree, shared: PyTree
    ) -> tuple[PyTree, PyTree]:
        """`map`, where each worker has one row of `own`, and sees it without the worker axis."""
        if self.mesh is None:  # Simulated workers share one device, so they hold whole arrays.
            own, shared = jax.tree.map(_unshard, (own, shared))
        return self.map(
            lambda part, shared: program(self.own_row(part), shared),
            own,
            shared,
            keep_other_axes=bool(self.fast_axes),
        )

    def own_row(self, part: PyTree) -> PyTree:
        """Within `map`: the worker's part of a stacked tree, without its axis of length 1."""
        return jax.tree.map(lambda x: lax.squeeze(x, [0]), part) if self.shape else part

    def index(self) -> jax.Array | int:
        """Within `map`: this worker's number."""
        return 0 if self.axis_name is None else lax.axis_index(self.axis_name)

    def as_shared(self, x: jax.Array) -> jax.Array:
        """Within `map`: `x`, which all have alike, as a common result. Nothing is sent."""
        return x if self.mesh else self.gather(x)[0]

    def sum(self, x: jax.Array) -> jax.Array:
        """Within `map`: the sum over workers."""
        if self.mesh is None:  # Under vmap and an explicit mesh, psum fails in jax 0.12.2.
            return self.gather(x).sum(0, x.dtype)
        return lax.psum(x, self.axis_name)

    def gather(self, x: jax.Array) -> jax.Array:
        """Within `map`: every worker's `x`, stacked."""
        return x[None] if self.axis_name is None else lax.all_gather(x, self.axis_name)

    def without_worker_axis(self, spec: P) -> tuple[AxisSpec, ...]:
        """`spec` with only its fast axes."""
        groups = (entry if isinstance(entry, tuple) else (entry,) for entry in spec)
        return tuple(tuple(a for a in group if a in self.fast_axes) or None for group in groups)

    def _retype(self, x: jax.Array, *, stacked: bool) -> jax.Array:
        """`x` with the explicit sharding that `shard_map` asks for, and its fast axes kept."""
        assert self.mesh is not None
        given = jax.typeof(x).sharding.spec
        spec = list(self.without_worker_axis(given))
        if stacked:
            spec[:1] = [self.axis_name if self.axis_name in self.mesh.explicit_axes else None]
        if not any(spec) and not any(given):
            return x
        return jax.sharding.reshard(x, NamedSharding(self.mesh, P(*spec)))


def shard_like(x: jax.Array, like: jax.Array) -> jax.Array:
    """`x`, divided over explicit mesh axes as the last axes of `like` are."""
    sharding = jax.typeof(like).sharding
    spec = tuple(sharding.spec)[like.ndim - x.ndim :]
    return jax.sharding.reshard(x, sharding.update(spec=P(*spec))) if any(spec) else x


def _unshard(x: jax.Array) -> jax.Array:
    sharding = jax.typeof(x).sharding
    return jax.sharding.reshard(x, sharding.update(spec=P())) if any(sharding.spec) else x
