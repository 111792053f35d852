"""Cuts a gradient into blocks that do not overlap, as slicing the parameter leaves it.

A loss that uses `w[0]` once and `w[1]` twice has the gradient `pad(g0) + pad(g1) + pad(g2)`. Its
blocks are `g0` and `g1 + g2`, and each can stay as factors.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._dtypes import promoted, widen
from optix_ops._per_example._rules._products import NoProduct
from optix_ops._per_example._rules._steps import SAME_NUMBERS, is_zero, summands
from optix_ops._per_example._trace._program import Program, Step, Value


class Place(NamedTuple):
    """Where a block lies in its parameter."""

    start: tuple[int, ...]
    shape: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Place":
        return cls((0,) * len(shape), tuple(shape))

    @property
    def stop(self) -> tuple[int, ...]:
        return tuple(a + size for a, size in zip(self.start, self.shape, strict=True))

    def overlaps(self, other: "Place") -> bool:
        sides = zip(self.start, self.stop, other.start, other.stop, strict=True)
        return all(a < b_stop and b < a_stop for a, a_stop, b, b_stop in sides)


# A value, with its place. Their shapes may differ by axes of size 1.
Block = tuple[Place, Value]


def blocks(program: Program, value: Value) -> list[Block]:
    """Blocks that, with zeros around them, make up `value`. Sums are added to `program`."""
    whole = Place.whole(value.shape)
    by_place: dict[Place, list[Value]] = collections.defaultdict(list)
    for place, piece in _pieces(value):
        by_place[place].append(piece)
    # A term over all of it, such as a penalty's, is cut as the others are, if they fill it.
    spanning = by_place.pop(whole, [])
    is_filled = sum(math.prod(place.shape) for place in by_place) == math.prod(value.shape)
    if any(a.overlaps(b) for a, b in itertools.combinations(by_place, 2)):
        return [(whole, value)]
    if spanning and not is_filled:
        return [(whole, spanning[0] if len(spanning) == 1 and not by_place else value)]
    found = []
    for place, pieces in sorted(by_place.items(), key=lambda item: item[0]):
        pieces += [_sliced(program, piece, whole, place) for piece in spanning]
        found.append((place, _sum(program, pieces, place)))
    return found


def assembled(parts: Sequence[tuple[Place, jax.Array]], shape: tuple[int, ...]) -> jax.Array:
    """The array of `shape` that has these parts, in the order of their places, and else zeros."""
    places, arrays = [place for place, _ in parts], [x.reshape(p.shape) for p, x in parts]
    cut = {i for place in places for i, size in enumerate(shape) if place.shape[i] != size}
    if len(cut) == 1 and sum(x.size for x in arrays) == math.prod(shape):
        return jnp.concatenate(arrays, cut.pop())

    def padded(place: Place, x: jax.Array) -> jax.Array:
        ends = zip(place.start, place.stop, shape, strict=True)
        padding = [(start, size - stop, 0) for start, stop, size in ends]
        return jax.lax.pad(x, np.zeros((), x.dtype), padding) if cut else x

    return functools.reduce(jnp.add, map(padded, places, arrays))


def _pieces(value: Value) -> list[Block]:
    """Pieces whose sum is `value`. They may overlap."""
    try:
        return [piece for term in summands(value) for piece in _cut(term)]
    except NoProduct:
        return [(Place.whole(value.shape), value)]


def _cut(value: Value) -> list[Block]:
    step, rank = value.step, len(value.shape)
    if step and step.name in SAME_NUMBERS:
        if all(jnp.issubdtype(x.aval.dtype, jnp.floating) for x in (value, step.inputs[0])):
            return _pieces(step.inputs[0])
    elif step and step.name == "pad" and is_zero(step.inputs[1]):
        padding = step.params["padding_config"]
        if all(low >= 0 and high >= 0 and between == 0 for low, high, between in padding):
            return _shifted(_pieces(step.inputs[0]), [low for low, _, _ in padding])
    elif step and step.name == "concatenate":
        found, start, i = [], [0] * rank, step.params["dimension"]
        for part in step.inputs:
            found += _shifted(_pieces(part), start)
            start[i] += part.shape[i]
        return found
    elif step and step.name == "stack":
        i = step.params["axis"]
        return [
            (Place((*start[:i], number, *start[i:]), (*shape[:i], 1, *shape[i:])), piece)
            for number, part in enumerate(step.inputs)
            for (start, shape), piece in _pieces(part)
        ]
    return [(Place.whole(value.shape), value)]


def _shifted(found: Iterable[Block], shift: Sequence[int]) -> list[Block]:
    return [
        (Place(tuple(a + b for a, b in zip(start, shift, strict=True)), shape), value)
        for (start, shape), value in found
    ]


def _sliced(program: Program, value: Value, whole: Place, place: Place) -> Value:
    params = {"start_indices": place.start, "limit_indices": place.stop, "strides": None}
    inputs = [_reshaped(program, value, whole.shape)]
    step = Step("slice", params, inputs, lambda x: [jax.lax.slice(x, place.start, place.stop)])
    return program.append(step, place.shape)


def _sum(program: Program, values: Sequence[Value], place: Place) -> Value:
    if len(values) == 1:
        return values[0]
    inputs = [_reshaped(program, value, place.shape) for value in values]

    def add(*arrays: jax.Array) -> list[jax.Array]:
        return [functools.reduce(jnp.add, promoted(list(map(widen, arrays))))]

    return program.append(Step("add_any", {}, inputs, add), place.shape)


def _reshaped(program: Program, value: Value, shape: tuple[int, ...]) -> Value:
    if value.shape == shape:
        return value
    step = Step("reshape", {"dimensions": None}, [value], lambda x: [jnp.reshape(x, shape)])
    return program.append(step, shape)
