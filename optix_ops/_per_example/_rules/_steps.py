"""Walks back from a gradient, through linear steps, to the products that it is a sum of.

A rule takes the step that makes a value, and that value. It returns products whose sum is the
value, or raises `NoProduct`, in which case the value is computed for each example.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._per_example._rules import _layers, _scaling
from optix_ops._per_example._rules._absorbing import absorbed
from optix_ops._per_example._rules._products import (
    Axis,
    Factor,
    NoProduct,
    Product,
    long_axes,
    size_of,
)
from optix_ops._per_example._rules._scaling import Operand
from optix_ops._per_example._trace._program import Loop, Step, Value

Rule = Callable[[Step, Value], list[Product]]
_RULES: dict[str, Rule] = {}
_MOST_TERMS = 4096

# Steps that change a value's type or its place on the devices, and no number.
SAME_NUMBERS = ("convert_element_type", "copy", "name", "pvary", "reshard", "sharding_constraint")


def products(value: Value) -> list[Product]:
    """Products whose sum is `value`."""
    # Many paths can lead back to one value, so each is described once.
    found: list[Product] | str | None = value.notes.get(products)  # A string says why none.
    if found is None:
        try:
            found = [p for term in summands(value) for p in _products_of_term(term)]
            if len(found) > _MOST_TERMS:
                raise NoProduct(f"it is a sum of over {_MOST_TERMS} terms")
        except NoProduct as reason:
            found = str(reason)
        except RecursionError:
            found = "too many steps lie between it and its layer"
        value.notes[products] = found
    if isinstance(found, str):
        raise NoProduct(found)
    return found


def _products_of_term(term: Value) -> list[Product]:
    if not jnp.issubdtype(term.aval.dtype, jnp.floating) or 0 in term.shape:
        raise NoProduct(f"it is made from an array of {term.aval.dtype}{list(term.shape)}")
    if not term.is_own:
        return [_scaling.repeated(Operand.of(term), term)]
    if term.step is None:
        raise NoProduct("it has a term that is no product")
    if term.step.name not in _RULES:
        raise NoProduct(f"no rule for {term.step.name}")
    return _RULES[term.step.name](term.step, term)


def summands(value: Value) -> list[Value]:
    """The terms that additions make `value` from, zeros left out."""
    terms, stack = [], [value]
    while stack:  # An unrolled recurrence nests too deeply for recursion.
        term = stack.pop()
        step = term.step
        if step and step.name in ("add", "add_any") and term.is_own and _keeps_shape(step):
            stack += step.inputs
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
        if operand.is_own and math.prod(operand.shape) > math.prod(value.shape):
            with contextlib.suppress(NoProduct):
                found = [absorbed(step, side, inner) for inner in products(operand)]
                if 2 * sum(product.own_entries for product in found) < direct.own_entries:
                    return found
    return [direct]


@_rule("ragged_dot_general")
def _ragged_dot(step: Step, value: Value) -> list[Product]:
    return [_layers.routed_product(step)]


@_rule("conv_general_dilated")
def _convolution(step: Step, value: Value) -> list[Product]:
    return [_layers.convolution(step)]


@_rule("scatter-add")
def _scatter_add(step: Step, value: Value) -> list[Product]:
    return [*products(step.inputs[0]), _layers.scattered_rows(step)]


@_rule("scatter")
def _zeroed_rows(step: Step, value: Value) -> list[Product]:
    """Some rows are set to zero, as for an embedding with PyTorch's `padding_idx`."""
    table, indices, updates = step.inputs
    numbers = step.params["dimension_numbers"]
    is_by_row = numbers.inserted_window_dims == numbers.scatter_dims_to_operand_dims == (0,)
    window = tuple(updates.shape[i] for i in numbers.update_window_dims)
    if not (is_by_row and window == table.shape[1:] and is_zero(updates)):
        raise NoProduct("a part of it is overwritten")

    def is_kept(indices: jax.Array) -> jax.Array:
        flags = jnp.ones(table.shape[0], bool)
        return flags.at[indices].set(False, mode=step.params["mode"], wrap_negative_indices=False)

    def zeroed(product: Product) -> Product:
        kept = Factor((indices,), long_axes(product.layout[:1]), is_kept)
        if found := _scaling.in_one_factor(product, kept, lambda x, keep: jnp.where(keep, x, 0)):
            return found
        raise NoProduct("a part of it is overwritten")

    return list(map(zeroed, products(table)))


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
    return list(map(_negated, products(step.inputs[0])))


def _negated(product: Product) -> Product:
    return dataclasses.replace(product, right=product.right.then(jnp.negative, product.right.axes))


@_rule("add", "add_any", "sub")
def _add(step: Step, value: Value) -> list[Product]:
    """A difference, or a sum in which an operand is broadcast. `summands` takes the others."""
    first, second = (_broadcast(operand, value) for operand in step.inputs)
    return first + (list(map(_negated, second)) if step.name == "sub" else second)


@_rule("mul", "div")
def _scale(step: Step, value: Value) -> list[Product]:
    base, other = step.inputs
    if step.name == "mul":
        other, base = sorted(step.inputs, key=lambda x: (x.is_own, len(Operand.of(x).spanned)))
    by, scale = Operand.of(other), jnp.multiply if step.name == "mul" else jnp.divide
    if other.is_own and by.fills(value.shape):
        raise NoProduct("each example scales it entry by entry")
    return [_scaling.scaled(product, by, scale) for product in _broadcast(base, value)]


@_rule("select_n")
def _select(step: Step, value: Value) -> list[Product]:
    """As in the gradient of `abs(w)`. A mask can stand in for it only where NaN cannot hide."""
    which, *cases = step.inputs
    found = []
    for number, case in enumerate(cases):
        for product in products(case):
            if which.is_own or product.left:
                raise NoProduct("it is masked entry by entry")
            found.append(_scaling.masked(product, Operand.of(which), number))
    return found


def _broadcast(operand: Value, result: Value) -> list[Product]:
    """Products whose sum is `operand`, repeated to the shape of `result`."""
    if operand.shape == result.shape:
        return products(operand)
    return [_scaling.repeated(Operand.of(operand), result)]


@_rule("transpose")
def _transpose(step: Step, value: Value) -> list[Product]:
    order = step.params["permutation"]
    return [p.laid_out(p.layout[i] for i in order) for p in products(step.inputs[0])]


@_rule("reshape", "squeeze", "broadcast_in_dim")
def _reshape(step: Step, value: Value) -> list[Product]:
    if math.prod(step.inputs[0].shape) != math.prod(value.shape):
        operand = Operand.of(value)
        if operand.value is value:
            raise NoProduct("it is broadcast and transposed at once")
        return [_scaling.repeated(operand, value)]
    order = step.params["dimensions"] if step.name == "reshape" else None
    if step.name == "broadcast_in_dim":
        order = np.argsort(step.params["broadcast_dimensions"]).tolist()
    return [
        (p.laid_out(p.layout[i] for i in order) if order else p).reshaped(value.shape)
        for p in products(step.inputs[0])
    ]


@_rule("reduce_sum")
def _reduce_sum(step: Step, value: Value) -> list[Product]:
    def summed(product: Product) -> Product:
        kept = (axes for i, axes in enumerate(product.layout) if i not in step.params["axes"])
        gone = long_axes(product.layout[i] for i in step.params["axes"])
        return product.laid_out(kept).summed_over(gone) if gone else product.laid_out(kept)

    return [summed(product) for product in products(step.inputs[0])]


@_rule("rev")
def _reverse(step: Step, value: Value) -> list[Product]:
    def reverse(product: Product) -> Product:
        for axis in long_axes(product.layout[i] for i in step.params["dimensions"]):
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


@_rule("unstack")
def _unstack(step: Step, value: Value) -> list[Product]:
    i, start = step.params["axis"], step.outputs.index(value)
    return [_sliced(p, i, start, 1, 1).reshaped(value.shape) for p in products(step.inputs[0])]


def _sliced(product: Product, dimension: int, start: int, size: int, stride: int) -> Product:
    if size == size_of(product.layout[dimension]):
        return product
    if len(product.layout[dimension]) != 1:
        raise NoProduct("a slice cuts across its rows")
    stop = start + (size - 1) * stride + 1
    take = functools.partial(jax.lax.slice_in_dim, start_index=start, limit_index=stop)
    (axis,) = product.layout[dimension]
    return product.along(axis, (Axis(size),), lambda x, i: take(x, stride=stride, axis=i))


@_rule("scan")
def _scan(loop: Step, value: Value) -> list[Product]:
    assert isinstance(loop, Loop)
    if not loop.params["length"]:
        raise NoProduct("its loop never runs")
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
