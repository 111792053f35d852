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
from optix_ops._documents import merge_first_axes
from optix_ops._trees import PyTree
from optix_ops._varying import count_devices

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
    shards = math.gcd(len(mask), count_devices(examples))
    results, sums = [], []
    for size in stack.sizes:
        if size <= stack.width:
            rows, fetch, most = resized(examples, size), None, len(mask)
        else:
            rows, fetch = examples, functools.partial(outliers.fetch, size)
            most = outliers.room // size
        is_member = mask & (own_size == size)
        # Members come first on each device, so that the pieces after them are skipped.
        order = jnp.argsort(~is_member.reshape(shards, len(mask) // shards))
        members, is_real = _reordered((rows, is_member), order[:, :most])
        members = jax.tree.map(functools.partial(zero_where_not, is_real), members)
        on_members = functools.partial(on_rows, size=size, fetch=fetch)
        result, total = in_microbatches(on_members, members, is_real, at_once(size), sums_like)
        result = _reordered(result, jnp.argsort(order))
        results.append(jax.tree.map(functools.partial(zero_where_not, is_member), result))
        sums.append(total)
    check_alike(function, "the aux of the loss", results)
    return _add(results), _add(sums)


def _reordered(tree: PyTree, order: jax.Array) -> PyTree:
    """The rows of each device in its line of `order`. None leaves its device."""

    def leaf(x: jax.Array) -> jax.Array:
        by_device = x.reshape(len(order), len(x) // len(order), *x.shape[1:])
        return merge_first_axes(jax.vmap(lambda rows, index: rows[index])(by_device, order))

    return jax.tree.map(leaf, tree)


def _add(trees: Sequence[PyTree]) -> PyTree:
    """Their sum. A row's results are zero at every size but its own."""

    def add(a: jax.Array, b: jax.Array) -> jax.Array:
        return a | b if a.dtype == bool else a + b

    return jax.tree.map(lambda *leaves: functools.reduce(add, leaves), *trees)
