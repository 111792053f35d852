"""A loop that stops early, and still has a derivative."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import batching, mlir

from optix_ops import _jaxpr
from optix_ops._trees import PyTree
from optix_ops._varying import vary_with


def repeat(
    body: Callable[[jax.Array, PyTree], PyTree], start: PyTree, count: jax.Array, *, at_most: int
) -> PyTree:
    """`lax.fori_loop(0, count, body, start)` for a traced `count`, which `jax.grad` refuses.

    A scan of `at_most` branches would do for both. But XLA copies the state in each branch that is
    skipped, and `jax.vmap` skips none. So only the derivative is taken that way.
    """
    first, start = vary_with((jnp.zeros((), np.int32), start), count)
    # A custom derivative must get all that the body reads as arguments.
    traced = jax.make_jaxpr(jax.jit(body))(first, start)
    program, structure = traced.jaxpr, jax.tree.structure(start)

    def step(read: Sequence[jax.Array], i: jax.Array, state: PyTree) -> PyTree:
        results = _jaxpr.evaluate(program, read, [i, *jax.tree.leaves(state)])
        return jax.tree.unflatten(structure, results)

    @jax.custom_jvp
    def up_to(count: jax.Array, read: Sequence[jax.Array], state: PyTree) -> PyTree:
        first = jnp.zeros_like(count)
        return jax.lax.fori_loop(first, count, lambda i, x: step(read, i, x), state)

    def skipping(count: jax.Array, read: Sequence[jax.Array], state: PyTree) -> PyTree:
        def visit(state: PyTree, i: jax.Array) -> tuple[PyTree, None]:
            return jax.lax.cond(i < count, lambda x: step(read, i, x), lambda x: x, state), None

        numbers = jnp.zeros_like(count) + jnp.arange(at_most, dtype=np.int32)
        return jax.lax.scan(jax.checkpoint(visit), state, numbers)[0]

    up_to.defjvp(lambda primals, tangents: jax.jvp(skipping, primals, tangents))
    return up_to(count.astype(np.int32), list(traced.consts), start)


def once_if(flag: jax.Array, change: Callable[[PyTree], PyTree], state: PyTree) -> PyTree:
    """`change(state) if flag else state`. A branch would copy the state where it is not taken."""
    return repeat(lambda _, state: change(state), state, flag, at_most=1)


def most_of_all(count: jax.Array) -> jax.Array:
    """`count`, or under `jax.vmap` the largest, for a loop in which a spare step does nothing.

    A loop of a mapped length takes as many steps, and also copies its whole state in each.
    """
    return _most_of_all_p.bind(count)


_most_of_all_p = core.Primitive("most_of_all")
_most_of_all_p.def_impl(lambda count: count)
_most_of_all_p.def_abstract_eval(lambda count: count)
mlir.register_lowering(_most_of_all_p, lambda _, count: [count])
batching.primitive_batchers[_most_of_all_p] = lambda counts, _: (most_of_all(counts[0].max()), None)
