"""Walks back from a gradient, through linear steps, to the products that it is a sum of.

A rule takes the step that makes a value, and that value. It returns products whose sum is the
value, or raises `NoProduct`, in which case the value is computed for each example.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._per_example import _layers
from optix_ops._per_example._products import Axis, NoProduct, Product
from optix_ops._per_example._program import Loop, Step, Value

Rule = Callable[[Step, Value], list[Product]]
_RULES: dict[str, Rule] = {}
_MOST_TERMS = 4096

# Steps that change a value's type or its place on the devices, and no number.
SAME_NUMBERS = ("convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint")


def products(value: Value) -> list[Product]:
    """Products whose sum is `value`."""
    found = []
    for term in summands(value):
        if not jnp.issubdtype(term.aval.dtype, jnp.floating) or 0 in term.shape:
            raise NoProduct(f"it is made from an array of {term.aval.dtype}{list(term.shape)}")
        if term.step is None:
            raise NoProduct("it has a term that is no product")
        if term.step.name not in _RULES:
            raise NoProduct(f"no rule for {term.step.name}")
        found += _RULES[term.step.name](term.step, term)
    return found


def summands(value: Value) -> list[Value]:
    """The terms that additions make `value` from, zeros left out."""
    terms, stack = [], [value]
    while stack:  # An unrolled recurrence nests too deeply for recursion.
        term = stack.pop()
        if term.step and term.step.name in ("add", "add_any") and _keeps_shape(term.step):
            stack += term.step.inputs
        elif not is_zero(term):
            terms.append(term)
        if len(terms) > _MOST_TERMS:
            raise NoProduct(f"it is a sum of over {_MOST_TERMS} terms")
    return terms


def is_zero(value: Value) -> bool:
    while value.step and value.step.name in ("broadcast_in_dim", *SAME_NUMBERS):
        value = value.step.inputs[0]
    return value.is_literal and not np.any(np.asarray(value.constant))


def _keeps_shape(step: Step) -> bool:
    return all(x.shape == step.outputs[0].shape for x in step.inputs)


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_rule("dot_general")
def _dot(step: Step, value: Value) -> list[Product]:
    direct = _layers.matrix_product(step)
    for side, operand in enumerate(step.inputs):
        # Only a larger operand is worth avoiding, and that also ends the recursion.
        if math.prod(operand.shape) > math.prod(value.shape):
            with contextlib.suppress(NoProduct):
                found = [_layers.absorbed(step, side, inner) for inner in products(operand)]
                if 2 * sum(product.entries for product in found) < direct.entries:
                    return found
    return [direct]


@_rule("conv_general_dilated")
def _convolution(step: Step, value: Value) -> list[Product]:
    return [_layers.convolution(step)]


@_rule("scatter-add")
def _scatter_add(step: Step, value: Value) -> list[Product]:
    return [*products(step.inputs[0]), _layers.scattered_rows(step)]


@_rule("dynamic_update_slice")
def _update_slice(step: Step, value: Value) -> list[Product]:
    if not is_zero(step.inputs[0]):
        raise NoProduct("a slice of it is overwritten")
    return [_layers.written_row(step)]


@_rule(*SAME_NUMBERS)
def _same_numbers(step: Step, value: Value) -> list[Product]:
    return products(step.inputs[0])


@_rule("neg")
def _negate(step: Step, value: Value) -> list[Product]:
    return [product.scaled(jnp.negative) for product in products(step.inputs[0])]


@_rule("mul", "div")
def _scale(step: Step, value: Value) -> list[Product]:
    array, scalar = step.inputs
    if step.name == "mul" and not array.shape:
        array, scalar = scalar, array
    if scalar.shape or array.shape != value.shape:
        raise NoProduct("it is scaled entry by entry")
    function = jnp.multiply if step.name == "mul" else jnp.divide
    return [product.scaled(function, scalar) for product in products(array)]


@_rule("transpose")
def _transpose(step: Step, value: Value) -> list[Product]:
    order = step.params["permutation"]
    return [p.laid_out(p.layout[i] for i in order) for p in products(step.inputs[0])]


@_rule("reshape", "squeeze", "broadcast_in_dim")
def _reshape(step: Step, value: Value) -> list[Product]:
    if math.prod(step.inputs[0].shape) != math.prod(value.shape):
        raise NoProduct("it is broadcast")
    order = step.params["dimensions"] if step.name == "reshape" else None
    if step.name == "broadcast_in_dim":
        order = np.argsort(step.params["broadcast_dimensions"]).tolist()
    return [
        (p.laid_out(p.layout[i] for i in order) if order else p).reshaped(value.shape)
        for p in products(step.inputs[0])
    ]


@_rule("reduce_sum")
def _reduce_sum(step: Step, value: Value) -> list[Product]:
    return [
        p.laid_out(axes for i, axes in enumerate(p.layout) if i not in step.params["axes"])
        for p in products(step.inputs[0])
    ]


@_rule("rev")
def _reverse(step: Step, value: Value) -> list[Product]:
    def reverse(product: Product) -> Product:
        for axis in itertools.chain(*(product.layout[i] for i in step.params["dimensions"])):
            product = product.along(axis, (axis,), jnp.flip)
        return product

    return [reverse(product) for product in products(step.inputs[0])]


@_rule("slice")
def _slice(step: Step, value: Value) -> list[Product]:
    found = products(step.inputs[0])
    for i, start in enumerate(step.params["start_indices"]):
        if value.shape[i] != step.inputs[0].shape[i]:
            stride = step.params["strides"][i] if step.params["strides"] else 1
            found = [_sliced(p, i, start, value.shape[i], stride) for p in found]
    return found


@_rule("split")
def _split(step: Step, value: Value) -> list[Product]:
    i, start = step.params["axis"], sum(step.params["sizes"][: step.outputs.index(value)])
    return [_sliced(p, i, start, value.shape[i], 1) for p in products(step.inputs[0])]


def _sliced(product: Product, dimension: int, start: int, size: int, stride: int) -> Product:
    if len(product.layout[dimension]) != 1:
        raise NoProduct("a slice cuts across its rows")
    stop = start + (size - 1) * stride + 1
    take = functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop)
    (axis,) = product.layout[dimension]
    return product.along(axis, (Axis(size),), lambda x, i: take(x, stride=stride, axis=i))


@_rule("scan")
def _scan(loop: Step, value: Value) -> list[Product]:
    assert isinstance(loop, Loop)
    if value in loop.stacked_from:  # Stacked layers.
        return [p.over(loop, summed=False) for p in products(loop.stacked_from[value])]
    # A weight that the iterations share: the loop adds to its gradient.
    carry = next(carry for carry in loop.carries if carry.last is value)
    terms = summands(carry.after)
    if terms.count(carry.before) != 1:
        raise NoProduct("a loop does more than add to it")
    terms.remove(carry.before)
    added = [p.over(loop, summed=True) for term in terms for p in products(term)]
    return products(carry.first) + added
