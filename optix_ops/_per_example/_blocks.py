"""Cuts a gradient into blocks that do not overlap, as slicing the parameter leaves it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._per_example._products import NoProduct
from optix_ops._per_example._program import Value
from optix_ops._per_example._rules import SAME_NUMBERS, is_zero, summands


class Block(NamedTuple):
    value: Value
    start: tuple[int, ...]


def blocks(value: Value) -> list[Block]:
    """Blocks that, with zeros around them, make up `value`."""
    whole = [Block(value, (0,) * len(value.shape))]
    try:
        terms = summands(value)
    except NoProduct:
        return whole
    found = [block for term in terms for block in _cut(term)]
    return whole if any(itertools.starmap(_overlap, itertools.combinations(found, 2))) else found


def place(array: jax.Array, start: Sequence[int], shape: Sequence[int]) -> jax.Array:
    """`array` at `start` among zeros of `shape`."""
    ends = zip(start, array.shape, shape, strict=True)
    padding = [(low, total - size - low, 0) for low, size, total in ends]
    return jax.lax.pad(array, np.zeros((), array.dtype), padding)


def _cut(value: Value) -> list[Block]:
    origin, step = (0,) * len(value.shape), value.step
    if step and step.name in SAME_NUMBERS:
        if all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (value, step.inputs[0])):
            return blocks(step.inputs[0])
    elif step and step.name == "pad" and is_zero(step.inputs[1]):
        padding = step.params["padding_config"]
        if all(low >= 0 and high >= 0 and between == 0 for low, high, between in padding):
            return _shifted(step.inputs[0], [low for low, _, _ in padding])
    elif step and step.name == "concatenate":
        found, start, i = [], list(origin), step.params["dimension"]
        for part in step.inputs:
            found += _shifted(part, start)
            start[i] += part.shape[i]
        return found
    return [Block(value, origin)]


def _shifted(value: Value, shift: Sequence[int]) -> list[Block]:
    return [
        Block(block.value, tuple(a + b for a, b in zip(block.start, shift, strict=True)))
        for block in blocks(value)
    ]


def _overlap(one: Block, other: Block) -> bool:
    sides = zip(one.start, one.value.shape, other.start, other.value.shape, strict=True)
    return all(a < b + b_size and b < a + a_size for a, a_size, b, b_size in sides)
