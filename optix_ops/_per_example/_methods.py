"""Chooses, for one block of a gradient, between keeping its factors and building it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from optix_ops._dtypes import wide_dtype
from optix_ops._per_example._products import NoProduct
from optix_ops._per_example._program import Value
from optix_ops._per_example._rules import products
from optix_ops._per_example._terms import Form, Terms

# Below this many entries, factors save less than it costs to handle two arrays for one.
_SMALL = 512
# Writing an entry and reading it back costs about as much as this many multiply-adds.
_MEMORY_COST = 64


@dataclasses.dataclass(frozen=True)
class Method:
    value: Value
    terms: Terms | None
    factored: bool
    why: str

    @property
    def sources(self) -> Sequence[Value]:
        return self.terms.sources if self.terms else [self.value]

    @property
    def form(self) -> Form | None:
        return self.terms.form if self.terms and self.factored else None

    @property
    def bytes_per_example(self) -> int:
        entries = 0 if self.factored else math.prod(self.value.shape)
        if self.terms:
            entries += self.terms.entries
            entries += self.factored * 2 * self.terms.form.sizes[0] * self.terms.rows**2
        return entries * wide_dtype(self.value.aval.dtype).itemsize

    def compute(self, arrays: Mapping[Value, Any]) -> Any:
        """One example's factors, or its gradient."""
        if not self.terms:
            return jnp.asarray(arrays[self.value])
        terms = self.terms.compute(arrays)
        return terms if self.factored else self.terms.form.multiply(terms)


def choose(value: Value) -> Method:
    try:
        found = products(value)
        if not found:
            raise NoProduct("it is zero")
        terms = Terms(found, value.shape)
    except NoProduct as reason:
        is_small = math.prod(value.shape) < _SMALL or sum(n > 1 for n in value.shape) < 2
        return Method(value, None, False, "small" if is_small else str(reason))
    groups, left, right = terms.form.sizes
    rows, size = terms.rows, left * right
    what = f"{left}x{right} from {rows} row{'s' * (rows > 1)}" + f", {groups} times" * (groups > 1)
    # Products for one example at a time run at about half the speed of one for the whole batch.
    factored_cost = terms.entries // groups * (2 * rows + _MEMORY_COST) + rows * size
    built_cost = 2 * size * (rows + _MEMORY_COST)
    if size >= _SMALL and 2 * rows**2 <= size and factored_cost <= built_cost:
        return Method(value, terms, True, what)
    why = f"{'small' if size < _SMALL else 'cheaper than Gram matrices'}: {what}"
    return Method(value, terms if terms.slow_as_written else None, False, why)
