"""A batch's gradients, each leaf as factors or built for every example."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._jaxpr import Traced
from optix_ops._per_example._norms._factored import Holder
from optix_ops._per_example._norms._holders import Built
from optix_ops._per_example._rules._blocks import Place, blocks
from optix_ops._per_example._rules._methods import Choice, Method, choose
from optix_ops._per_example._rules._reuse import reuse_products
from optix_ops._per_example._rules._shortcuts import take_shortcuts
from optix_ops._per_example._trace._isolation import refuse_collectives
from optix_ops._per_example._trace._program import Arrays, Program, Value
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


class PerExample:
    """As `jax.vmap(function)`, for a function that returns `(results, gradients)`.

    It is traced once, for the examples of `like`, and then takes any number of such examples. They
    meet only in `weighted_sums`, whatever `function` does. `revise` sees the trace that is made
    here anyway, and may name another function to map instead.
    """

    def __init__(self, function: OfExample, like: PyTree, revise: Revise | None = None) -> None:
        blank = jax.tree.map(lambda x: jnp.zeros_like(x, shape=x.shape[1:]), like)
        jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(blank)
        if revise and (revised := revise((jaxpr, shapes), blank)):
            jaxpr, shapes = jax.make_jaxpr(revised, return_shape=True)(blank)
        refuse_collectives(jaxpr.jaxpr)
        self.jaxpr = jaxpr.jaxpr
        self._program = program = Program(jaxpr)
        self._results, gradients = jax.tree.unflatten(jax.tree.structure(shapes), program.outputs)
        self._leaves = [_Leaf.of(program, gradient) for gradient in gradients]

        self._methods = [method for leaf in self._leaves for method in leaf.methods]
        forward = jax.tree.leaves(self._results)
        sources = [source for method in self._methods for source in method.sources]
        passages = take_shortcuts(program, sources, forward)
        passages.update(*(method.passages for method in self._methods))
        self._wanted = forward + sources
        reuse_products(program, self._wanted, passages)

    def __call__(self, batch: PyTree) -> tuple[PyTree, list[Gradients]]:
        try:
            values, holders = jax.vmap(self._for_one)(batch)
        except Exception:  # JAX cannot map every step. A real error comes again in the loop.
            values, holders = jax.lax.map(self._for_one, batch)
        # These are computed with no example at hand, so none can get into them.
        wanted = [source for method in self._methods for source in method.shared_sources]
        shared = self._program.evaluate(wanted, None)
        pairs = zip(self._leaves, holders, strict=True)
        return values, [leaf.gradients(own, shared) for leaf, own in pairs]

    def _for_one(self, example: PyTree) -> tuple[PyTree, list[list[Holder]]]:
        arrays = self._program.evaluate(self._wanted, jax.tree.leaves(example))
        holders = [[method.compute(arrays) for method in leaf.methods] for leaf in self._leaves]
        return jax.tree.map(arrays.__getitem__, self._results), holders


def per_example(function: OfExample, batch: PyTree) -> tuple[PyTree, list[Gradients]]:
    """`PerExample`, for one batch."""
    return PerExample(function, batch)(batch)


class _Leaf(NamedTuple):
    """A parameter's gradient in the program, with the place and the method of each block."""

    value: Value
    places: tuple[Place, ...]
    methods: list[Method]

    @classmethod
    def of(cls, program: Program, value: Value) -> "_Leaf":
        found = blocks(program, value)
        return cls(value, tuple(place for place, _ in found), [choose(x) for _, x in found])

    def gradients(self, holders: Sequence[Holder], shared: Arrays) -> Gradients:
        pairs = zip(self.methods, holders, strict=True)
        return Gradients(
            [method.complete(holder, shared) for method, holder in pairs],
            self.places,
            self.value.shape,
            self.value.aval.dtype,
            tuple(method.choice for method in self.methods),
        )
