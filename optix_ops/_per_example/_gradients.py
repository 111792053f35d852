"""A batch's gradients, each leaf as factors or built for every example."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._jaxpr import Traced
from optix_ops._per_example._norms._factored import Holder
from optix_ops._per_example._norms._holders import Built
from optix_ops._per_example._rules._blocks import Place, blocks
from optix_ops._per_example._rules._methods import Choice, choose
from optix_ops._per_example._rules._reuse import reuse_products
from optix_ops._per_example._rules._shortcuts import take_shortcuts
from optix_ops._per_example._trace._isolation import refuse_collectives
from optix_ops._per_example._trace._program import Program
from optix_ops._trees import PyTree

# One example -> (its results, its gradients)
OfExample = Callable[[PyTree], tuple[PyTree, list[jax.Array]]]
# (the trace of such a function, an example of zeros) -> a function to take in its place, or None
Revise = Callable[[Traced, PyTree], OfExample | None]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Gradients:
    """The examples' gradients for one parameter, in blocks that do not overlap."""

    holders: Sequence[Holder]
    places: tuple[Place, ...] = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    choices: tuple[Choice, ...] = dataclasses.field(default=(), metadata={"static": True})

    @classmethod
    def stacked(cls, gradients: jax.Array) -> "Gradients":
        """From gradients that exist already, with the examples on the first axis."""
        shape = gradients.shape[1:]
        return cls([Built(gradients)], (Place.whole(shape),), shape, gradients.dtype)


def per_example(
    function: OfExample, batch: PyTree, revise: Revise | None = None
) -> tuple[PyTree, list[Gradients]]:
    """As `jax.vmap(function)(batch)` for a function that returns `(results, gradients)`.

    Examples meet only in `weighted_sums`, whatever `function` does. `revise` sees the trace that
    is made here anyway, and may name another function to map instead.
    """
    blank = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), batch)
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(blank)
    if revise and (revised := revise((jaxpr, shapes), blank)):
        return per_example(revised, batch)
    refuse_collectives(jaxpr.jaxpr)
    program = Program(jaxpr)
    results, gradients = jax.tree.unflatten(jax.tree.structure(shapes), program.outputs)
    found = [blocks(program, gradient) for gradient in gradients]
    methods = [[choose(value) for _, value in leaf] for leaf in found]
    forward = jax.tree.leaves(results)
    sources = [source for leaf in methods for method in leaf for source in method.sources]
    passages = take_shortcuts(program, sources, forward)
    passages.update(*(method.passages for leaf in methods for method in leaf))
    reuse_products(program, forward + sources, passages)

    def for_one(example: PyTree) -> tuple[PyTree, list[list[Holder]]]:
        arrays = program.evaluate(forward + sources, jax.tree.leaves(example))
        holders = [[method.compute(arrays) for method in leaf] for leaf in methods]
        return jax.tree.map(arrays.__getitem__, results), holders

    try:
        values, computed = jax.vmap(for_one)(batch)
    except Exception:  # JAX cannot map every step. A real error comes again in the loop.
        values, computed = jax.lax.map(for_one, batch)

    # These are computed with no example at hand, so none can get into them.
    wanted = [source for leaf in methods for method in leaf for source in method.shared_sources]
    shared = program.evaluate(wanted, None)
    leaves = []
    for gradient, parts, own_methods, holders in zip(
        gradients, found, methods, computed, strict=True
    ):
        pairs = zip(own_methods, holders, strict=True)
        leaves.append(
            Gradients(
                [method.complete(holder, shared) for method, holder in pairs],
                tuple(place for place, _ in parts),
                gradient.shape,
                gradient.aval.dtype,
                tuple(method.choice for method in own_methods),
            )
        )
    return values, leaves
