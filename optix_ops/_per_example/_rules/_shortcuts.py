"""Sums over a large product that are taken from its factors.

A normalized weight's gradient needs `sum(a^T d * v, axis=0)` for each example. As written, that
builds `a^T d`. It is also `sum((a @ v) * d, axis=0)`, which builds nothing.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import wide_dtype
from optix_ops._per_example._arithmetic import settled, settled_matrix
from optix_ops._per_example._norms._factored import Factored
from optix_ops._per_example._norms._form import Role
from optix_ops._per_example._rules._arranged import Arranged
from optix_ops._per_example._rules._methods import SMALL, is_worth_keeping
from optix_ops._per_example._rules._products import NoProduct, Product, long_axes
from optix_ops._per_example._rules._steps import products
from optix_ops._per_example._rules._terms import Arrays, BlockTerms, Passage, passages_of
from optix_ops._per_example._trace._program import Program, Step, Value

Compute = Callable[[Arrays], jax.Array]


def take_shortcuts(
    program: Program, wanted: Sequence[Value], forward: Sequence[Value]
) -> set[Passage]:
    """Rewrites such sums among the steps that lead to `wanted` and not to `forward`.

    Returns the products with a matrix that they now take.
    """
    untouched = set(program.steps_for(forward))
    passages: set[Passage] = set()
    for step in program.steps_for(wanted):
        if step.name == "reduce_sum" and step not in untouched and _is_large(step):
            try:
                found = products(step.inputs[0])
                _rewrite(step, found)
            except NoProduct:
                continue
            passages.update(*(passages_of(p, p.matrix.sources) for p in found if p.matrix))
    return passages


def _is_large(step: Step) -> bool:
    size = math.prod(step.inputs[0].shape)
    return step.inputs[0].is_own and size >= SMALL and size > math.prod(step.outputs[0].shape)


def _rewrite(step: Step, found: Sequence[Product]) -> None:
    layers = [dataclasses.replace(p, matrix=None) for p in found if p.left]
    if not all(p.right.is_own and p.left and (p.left.is_own or p.left.one_hot) for p in layers):
        raise NoProduct("it is an activation's cotangent, and no weight's")
    if layers and not is_worth_keeping(BlockTerms(layers)):
        raise NoProduct("it is built anyway")
    if not layers and not any(p.matrix and p.matrix.sources for p in found):
        raise NoProduct("it is only broadcast")
    result, summed = step.outputs[0], set(step.params["axes"])
    parts = [(_of_layer if p.left else _of_shared_term)(p, summed) for p in found]
    sources = list(dict.fromkeys(x for p in found for f in p.factors for x in f.sources))

    def apply(*inputs: jax.Array) -> list[jax.Array]:
        arrays = dict(zip(sources, inputs, strict=True))
        total = functools.reduce(jnp.add, (part(arrays).reshape(result.shape) for part in parts))
        return [total.astype(result.aval.dtype)]

    step.name, step.inputs, step.apply = "a sum over a product", sources, apply


def _of_shared_term(term: Product, summed: set[int]) -> Compute:
    kept = long_axes(axes for i, axes in enumerate(term.layout) if i not in summed)
    known = list(dict.fromkeys(axis for factor in term.factors for axis in factor.axes))

    def compute(arrays: Arrays) -> jax.Array:
        operands: list[jax.Array | list[int]] = []
        for factor in term.factors:
            x = factor(*(arrays[source] for source in factor.sources))
            operands += [x, list(map(known.index, factor.axes))]
        return jnp.einsum(*operands, list(map(known.index, kept)), precision="highest")

    return compute


def _of_layer(product: Product, summed: set[int]) -> Compute:
    bare = dataclasses.replace(product, matrix=None)
    terms, arranged = BlockTerms([bare]), Arranged.of(bare)
    side = arranged.side_within(summed)
    if side is None:
        raise NoProduct("the sum covers neither factor")
    role, form = side[-1], terms.form

    def compute(arrays: Arrays) -> jax.Array:
        held = terms.compute(arrays)
        if product.matrix:
            matrix = form.to_standard(product.matrix.array(arrays, product.layout))
        else:
            shape = arranged.form(*(set(Role) - {Role.GROUP, *side})).standard_shape
            matrix = jnp.ones(shape, wide_dtype(product.right.sources[0].aval.dtype))
        if isinstance(held, Factored):
            sums = _dense_against(held, matrix, role)
        else:
            sums = held.against(matrix, role)
        return arranged.form(*side).from_standard(sums).sum(sorted(summed))

    return compute


def _dense_against(held: Factored, matrix: jax.Array, summed: Role) -> jax.Array:
    """With the very arrays that the norm will use, so that XLA takes their product only once."""
    dense, side = held.dense, "left" if summed == Role.LEFT else "right"
    assert dense is not None
    factor = getattr(dense, side)
    # Settling hides NaN.
    is_finite = jnp.isfinite(factor).all()
    dense = dense._replace(**{side: settled(factor, held.format)})
    matrix = settled_matrix(matrix.astype(factor.dtype), held.format)
    return jnp.where(is_finite, dense.against(matrix, summed, held.form, held.format), jnp.nan)
