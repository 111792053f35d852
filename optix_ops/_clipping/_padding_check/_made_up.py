"""Numbers to try a loss on, in NumPy. They are plausible, so that the loss is finite and moves."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping._stacks import Stack, is_stack, stacks_in
from optix_ops._trees import PyTree

# A large array repeats so many random numbers, which is far quicker than to draw all. It is a
# prime, so that the rows of a matrix differ.
_DISTINCT = 4099
# How much a jolt changes each number, relatively: more than one rounding of a bfloat16.
_JOLT = 0.01


class Seed(NamedTuple):
    """`number` decides the numbers. With a `jolt` other than 0, each is changed a little."""

    number: int
    jolt: int = 0


class MadeUp:
    """Gives the same arrays, in the same order, for the same `Seed`."""

    def __init__(self, seed: Seed) -> None:
        self.seed = seed
        self.random, self.jolts = np.random.default_rng(seed.number), np.random.default_rng(seed)

    def weight(self, like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Scaled by its narrower side, which suits both a dense layer and an embedding."""
        narrower = min(math.prod(like.shape[:-1]), like.shape[-1]) if like.shape else 1
        return self._filled(like, self.random.normal(size=_DISTINCT) / math.sqrt(narrower + 1))

    def constant(self, like: jax.ShapeDtypeStruct) -> np.ndarray:
        """Floats that the loss gets and does not train."""
        if like.ndim < 2:  # It may be a variance or a temperature.
            return self._filled(like, self.random.uniform(0.25, 0.75, _DISTINCT))
        table = self.weight(like)
        table[:1] = 0  # As a frozen embedding may have it, so that the padding adds nothing.
        return table

    def example(self, like: PyTree, rows: int) -> PyTree:
        """A batch of one, whose documents have so many `rows`, which is a power of two."""
        depths = {len(stack.lengths) for stack in stacks_in(like)}

        def made_up(node: PyTree) -> PyTree:
            if not is_stack(node):
                return self._rows(node, is_varied=False)
            rooms = [jax.tree.leaves(items)[0].shape[1] for items in node.items]
            # With several depths, one may have a row for each word of another, or each sentence.
            # Only a single row fits both.
            most = rows if len(depths) == 1 else 1
            counts = [min(room, max(most >> k, 1)) for k, room in enumerate(reversed(rooms))][::-1]
            return self._document(node, counts, is_varied=1 < most < node.width)

        return jax.tree.map(made_up, like, is_leaf=is_stack)

    def _document(self, like: Stack, counts: list[int], is_varied: bool) -> Stack:
        """It has `counts` items below its levels, shared out evenly: 4 and 8 are 4 pieces of 2."""
        lengths = [np.zeros(level.shape, level.dtype) for level in like.lengths]
        for level, segments, items in zip(lengths, [1, *counts], counts, strict=False):
            level[0, :segments] = items // segments
        values = jax.tree.map(lambda x: self._rows(x, is_varied), like.values)
        for rows in jax.tree.leaves(values):
            rows[0, counts[-1] :] = 0
        size = np.full(1, like.width, like.size.dtype)
        return dataclasses.replace(like, values=values, lengths=tuple(lengths), size=size)

    def _rows(self, like: jax.ShapeDtypeStruct, is_varied: bool) -> np.ndarray:
        """Integers are 1 or 0, which any table has. Rows that are alike best show a maximum."""
        if not jnp.issubdtype(like.dtype, np.inexact):
            ones = self.random.random(like.shape) >= 0.25 * is_varied
            # They may be a tokenizer's mask, and attention with nothing left sees the padding.
            ones.flat[:1] = True
            return ones.astype(like.dtype)
        sign = (-1) ** self.seed.number
        return self._filled(like, sign * self.random.uniform(0.25, 0.75, _DISTINCT))

    def _filled(self, like: jax.ShapeDtypeStruct, numbers: np.ndarray) -> np.ndarray:
        if self.seed.jolt:
            numbers = numbers * (1 + _JOLT * self.jolts.uniform(-1, 1, len(numbers)))
        return np.resize(numbers.astype(like.dtype), like.shape)
