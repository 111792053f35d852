"""Chooses, for one block of a gradient, between keeping its factors and building it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from optix_ops import _devices
from optix_ops._dtypes import wide_dtype
from optix_ops._per_example._norms._factored import Factored, Holder
from optix_ops._per_example._norms._form import Role
from optix_ops._per_example._norms._holders import Built
from optix_ops._per_example._rules._products import NoProduct
from optix_ops._per_example._rules._steps import products
from optix_ops._per_example._rules._terms import Arrays, BlockTerms, Passage
from optix_ops._per_example._trace._program import Value

# Below this many entries, factors save less than it costs to handle two arrays for one.
SMALL = 512
# A bias or a scale of up to this many entries is no larger than an activation.
_SMALL_VECTOR = 1 << 16


class Choice(NamedTuple):
    """What `explain` says of a block. It is `forced` if the block is built for want of a rule."""

    factored: bool
    why: str
    bytes_per_example: int
    forced: bool = False


@dataclasses.dataclass(frozen=True)
class Method:
    """`terms` is there if the block is computed from them, as factors or multiplied out."""

    value: Value
    terms: BlockTerms | None
    choice: Choice

    @property
    def sources(self) -> Sequence[Value]:
        return self.terms.sources if self.terms else [self.value]

    @property
    def shared_sources(self) -> Sequence[Value]:
        return self.terms.shared_sources if self.terms and self.choice.factored else []

    @property
    def passages(self) -> set[Passage]:
        return self.terms.passages if self.terms and self.choice.factored else set()

    def compute(self, arrays: Arrays) -> Holder:
        """One example's part of the block's holder."""
        if not self.terms:
            return Built(jnp.asarray(arrays[self.value]))
        if self.choice.factored:
            return self.terms.compute(arrays)
        build = self.terms.build_in_half if _is_built_in_half(self.terms) else self.terms.build
        return Built(build(arrays))

    def complete(self, holder: Holder, shared: Arrays) -> Holder:
        """`holder`, with what all examples share."""
        if not self.terms or not isinstance(holder, Factored):
            return holder
        return dataclasses.replace(holder, matrices=self.terms.compute_matrices(shared))


def choose(value: Value) -> Method:
    size, itemsize = math.prod(value.shape), wide_dtype(value.aval.dtype).itemsize
    is_vector = sum(length > 1 for length in value.shape) < 2
    is_small = size < SMALL or (is_vector and size <= _SMALL_VECTOR)
    try:
        found = products(value)
        if not found:
            raise NoProduct("it is zero")
        terms = BlockTerms(found)
    except NoProduct as reason:
        why = "small" if is_small else str(reason)
        return Method(value, None, Choice(False, why, size * itemsize, forced=not is_small))
    if is_worth_keeping(terms):
        grams = 2 * terms.form.size(Role.GROUP) * terms.rows * (terms.rows + terms.look_ups)
        return Method(
            value, terms, Choice(True, _described(terms), (terms.entries + grams) * itemsize)
        )
    why = "small" if is_small else f"cheaper than its factors: {_described(terms)}"
    if _is_built_in_half(terms):
        return Method(value, terms, Choice(False, why, size * jnp.bfloat16.dtype.itemsize))
    if not terms.slow_as_written:
        return Method(value, None, Choice(False, why, size * itemsize))
    return Method(value, terms, Choice(False, why, (size + terms.entries) * itemsize))


def is_worth_keeping(terms: BlockTerms) -> bool:
    """Whether factors take less time than building, and their Gram matrices no more memory."""
    groups, experts, left, right = map(terms.form.size, Role)
    size, rows, entries = experts * left * right, terms.rows, terms.entries // groups
    has_room = 2 * rows * (rows + terms.look_ups) <= size
    # A vector's factors are the vector itself, unless they are a few coefficients of a shared one.
    is_smaller = min(left, right) + terms.look_ups > 1 or 2 * entries <= size
    costs = _costs_on_accelerator if _devices.is_accelerator() else _costs_on_cpu
    factored, built = costs(terms, left, right, size)
    return size >= SMALL and is_smaller and has_room and factored <= built


def _costs_on_cpu(terms: BlockTerms, left: int, right: int, size: int) -> tuple[int, int]:
    """Those of factors and of building, in multiply-adds for one example and group.

    A 512 x 512 weight with 64 rows costs 29 million as factors, and 67 million built.
    """
    rows, entry = terms.rows, _devices.costs().entry
    # Products for one example at a time run at about half the speed of one for the whole batch.
    grams = 2 * rows * (rows * (left + right) + terms.look_ups * right)
    entries = terms.entries // terms.form.size(Role.GROUP)
    return grams + entries * entry + rows * size, 2 * size * (rows + entry)


def _costs_on_accelerator(terms: BlockTerms, left: int, right: int, size: int) -> tuple[int, int]:
    """As `_costs_on_cpu`. A product hides the time to read and write, if it takes longer.

    A weight of 768 x 3072 is kept as factors with 128 rows, and built with 512.
    """
    rows, entry = terms.rows, _devices.costs().entry
    # The narrower factor is weighted, and then has its Gram matrix taken again.
    columns = left + right + min(left, right)
    grams = rows * (max(rows, entry // 2) * columns + terms.look_ups * right)
    # Three Gram matrices in float32 are written, and read four times.
    gram_entries = 7 * rows * (rows + terms.look_ups)
    entries = terms.entries // terms.form.size(Role.GROUP) + gram_entries
    # What is built is read for its norm and for the sum. Rows are added to it in another pass.
    passes = 2 if terms.look_ups else 1
    return grams + entries * entry + rows * size, size * (max(rows, entry // 2) + passes * entry)


def _is_built_in_half(terms: BlockTerms) -> bool:
    """Whether an accelerator holds the block as the layer's own product would give it."""
    return terms.format.is_half and terms.is_one_product and _devices.is_accelerator()


def _described(terms: BlockTerms) -> str:
    groups, experts, left, right = map(terms.form.size, Role)
    rows = terms.rows + terms.look_ups
    sources = [f"{rows} row{'s' * (rows > 1)}"] * (rows > 0)
    if terms.matrices:
        sources.append(f"{terms.matrices} shared {'matrices' if terms.matrices > 1 else 'matrix'}")
    shape = f"{experts} experts of " * (experts > 1) + f"{left}x{right}"
    return f"{shape} from {' and '.join(sources)}" + f", {groups} times" * (groups > 1)
