"""Runs a function of some rows on the examples of one size after another."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import jax
import jax.numpy as jnp

from optix_ops._clipping._microbatches import Sums, in_microbatches, zero_where_not
from optix_ops._clipping._stacks._spill import Fetch, Outliers
from optix_ops._clipping._stacks._stack import Stack, check_alike, find_stack, resized
from optix_ops._trees import PyTree

# Documents of one size are taken in pieces, of which the last is partly wasted. These are the
# fastest of the values tried with benchmarks/private_documents.py.
_ROWS_AT_ONCE, _FEWEST_AT_ONCE = 1024, 4
# A large model, such as a BERT of width 384, is as fast on this many rows, and they waste less. Its
# pieces grow with the batch from there, so that the waste stays about a tenth.
_LARGE_MODEL, _FEWEST_ROWS, _EXAMPLES_A_ROW = 2**22, 256, 2


class OnRowsOrOutliers(Protocol):
    """As `OnRows`, for one `size`. With `fetch` the rows are outliers', and do not hold them yet.

    It must call `fetch` on each document, and as late as it can, since that takes the memory.
    """

    def __call__(
        self, rows: PyTree, mask: jax.Array, onto: Sums | None, size: int, fetch: Fetch | None
    ) -> tuple[PyTree, Sums]: ...


def piece_size(stack: Stack, microbatch_size: int | None, model_entries: int, size: int) -> int:
    """How many examples of that size to take at once. An outlier is a batch by itself."""
    if size > stack.width:
        return 1
    rows, documents_each = _ROWS_AT_ONCE, math.prod(stack.size.shape[1:])
    if model_entries >= _LARGE_MODEL:
        rows = min(max(stack.size.size // _EXAMPLES_A_ROW, _FEWEST_ROWS), rows)
    return microbatch_size or max(max(rows // size, _FEWEST_AT_ONCE) // documents_each, 1)


def size_by_size(
    function: str,
    on_rows: OnRowsOrOutliers,
    examples: PyTree,
    mask: jax.Array,
    at_once: Callable[[int], int],
    sums_like: Sums,
) -> tuple[PyTree, Sums]:
    """`in_microbatches` for examples that hold a `Stack`, each at its own size.

    `at_once` gives the `piece_size` for a size.
    """
    examples, outliers = Outliers.take_from(function, examples)
    stack = find_stack(examples)
    assert stack is not None
    # A person has the size of their largest document.
    own_size = jnp.max(stack.size, axis=tuple(range(1, stack.size.ndim)))
    results, sums = [], []
    for size in stack.sizes:
        if size <= stack.width:
            rows, fetch = resized(examples, size), None
        else:
            rows, fetch = examples, functools.partial(outliers.fetch, size)
        on_members = functools.partial(_on_members, on_rows, size, fetch)
        is_member = mask & (own_size == size)
        result, total = in_microbatches(on_members, rows, is_member, at_once(size), sums_like)
        results.append(result)
        sums.append(total)
    check_alike(function, "the aux of the loss", results)
    return _add(results), _add(sums)


def _on_members(
    on_rows: OnRowsOrOutliers,
    size: int,
    fetch: Fetch | None,
    rows: PyTree,
    is_member: jax.Array,
    onto: Sums | None,
) -> tuple[PyTree, Sums]:
    """The other documents may not fit this size, so the loss gets empty ones in their places."""
    members = jax.tree.map(functools.partial(zero_where_not, is_member), rows)
    return on_rows(members, is_member, onto, size, fetch)


def _add(trees: Sequence[PyTree]) -> PyTree:
    """Their sum. A row's results are zero at every size but its own."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return a | b if a.dtype == bool else a + b

    return jax.tree.map(lambda *leaves: functools.reduce(add, leaves), *trees)
