"""Examples that are people: each has a line of rows, of which the last are padding.

Padding would be most of the work, so it is skipped. The people with the most rows go
first. The batch is taken in pieces, and each piece is cut to the narrowest of a few widths that
holds its real rows. With 8 rows to a person, and pieces of two:

    real rows    8 7 | 4 2 | 1 0 | 0 0
    width          8 |   4 |   4 | skipped
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping._call import Examples
from optix_ops._clipping._microbatches import OnRows, Sums, zero_where_not
from optix_ops._draws._own import numbered
from optix_ops._dtypes import widen
from optix_ops._trees import PyTree

# Each width is compiled by itself, so there are few, and no two are closer than this many rows.
_MOST_WIDTHS, _LEAST_GAP = 4, 4
# Each piece adds its sums to the total, which takes as long as a dense layer does on some 20 rows.
# So a piece has several times as many. More pieces than these would leave out little more.
_LEAST_ROWS, _MOST_PIECES = 96, 6


def mean_over_rows(
    loss: Callable[[Examples], tuple[jax.Array, PyTree]], person: Examples
) -> tuple[jax.Array, PyTree]:
    """The mean loss of a person's real rows, and the aux of each row."""
    return _mean(*jax.vmap(loss)(rows_as_examples(person)), person)


def mean_of_gradients(
    differentiate: Callable[[Examples], tuple[PyTree, list[jax.Array]]], person: Examples
) -> tuple[PyTree, list[jax.Array]]:
    """The value and gradient of `mean_over_rows`, from those of each row."""
    (losses, aux), gradients = jax.vmap(differentiate)(rows_as_examples(person))
    results, shares = jax.value_and_grad(_mean, has_aux=True)(widen(losses), aux, person)

    def weighted_sum(x: jax.Array) -> jax.Array:
        return (x * jnp.expand_dims(shares, range(1, x.ndim)).astype(x.dtype)).sum(0)

    return results, list(map(weighted_sum, gradients))


def mean_in_turn(
    differentiate: Callable[[Examples], tuple[PyTree, list[jax.Array]]], person: Examples
) -> tuple[PyTree, list[jax.Array]]:
    """As `mean_of_gradients`, in the memory of one row, and with no work on the padding."""
    is_real = person.rows
    assert is_real is not None
    rows, count = rows_as_examples(person), is_real.sum(dtype=np.int32)
    of_row = jax.jit(lambda i: differentiate(jax.tree.map(lambda x: x[i], rows)))

    def add_row(i: jax.Array, so_far: PyTree) -> PyTree:
        (results, sums), (result, gradients) = so_far, of_row(i)
        results = jax.tree.map(lambda x, new: x.at[i].set(new), results, result)
        return results, [x + widen(new) for x, new in zip(sums, gradients, strict=True)]

    def zeros(like: jax.ShapeDtypeStruct, *leading: int) -> jax.Array:
        return jnp.zeros_like(count, like.dtype, shape=(*leading, *like.shape))

    result, gradients = of_row.eval_shape(count)
    no_results = jax.tree.map(lambda like: zeros(like, len(is_real)), result)
    no_sums = [widen(zeros(like)) for like in gradients]
    # Its bound is traced, so this is no scan, of which `per_example` would keep every step.
    (losses, aux), sums = jax.lax.fori_loop(0, count, add_row, (no_results, no_sums))
    pairs = zip(sums, gradients, strict=True)
    means = [(x / jnp.maximum(count, 1).astype(x.dtype)).astype(like.dtype) for x, like in pairs]
    return _mean(losses, aux, person), means


def rows_as_examples(person: Examples) -> Examples:
    is_real, identity = person.rows, person.identity
    assert is_real is not None and identity is not None
    # A real row stands in for the padding, on which the loss could be NaN. Zero times that is NaN.
    numbers = jnp.arange(len(is_real), dtype=np.uint32)
    sources = jnp.where(is_real, numbers, is_real.argmax().astype(np.uint32))
    data = jax.tree.map(lambda x: x[sources], person.data)
    return Examples(data, numbered(identity, len(is_real)))


def _mean(losses: jax.Array, aux: PyTree, person: Examples) -> tuple[jax.Array, PyTree]:
    is_real = person.rows
    assert is_real is not None
    total = jnp.sum(widen(losses), where=is_real)
    mean = total / jnp.maximum(is_real.sum(dtype=total.dtype), 1)
    return mean, jax.tree.map(lambda x: zero_where_not(is_real, x), aux)


def piece_size(people: int, width: int) -> int:
    """How many people to take at once, if the user has not said."""
    pieces = min(max(people * width // _LEAST_ROWS, 1), _MOST_PIECES)
    return math.ceil(people / pieces)


def without_padding(on_people: OnRows) -> OnRows:
    """`on_people`, whose results are `(losses, aux, others)`, on only the rows that it needs."""

    def cut_to(
        width: int, people: Examples, mask: jax.Array, onto: Sums | None
    ) -> tuple[PyTree, Sums]:
        assert people.rows is not None
        data, rows = jax.tree.map(lambda x: x[:, :width], (people.data, people.rows))
        (losses, aux, others), sums = on_people(people._replace(data=data, rows=rows), mask, onto)
        cut = people.rows.shape[1] - width
        aux = jax.tree.map(lambda x: jnp.pad(x, [(0, 0), (0, cut)] + [(0, 0)] * (x.ndim - 2)), aux)
        return (losses, aux, others), sums

    def narrowed(people: Examples, mask: jax.Array, onto: Sums | None) -> tuple[PyTree, Sums]:
        assert people.rows is not None
        full = people.rows.shape[1]
        gap = max(math.ceil(full / _MOST_WIDTHS), _LEAST_GAP)
        widths = [*range(gap, full, gap), full]
        is_needed = (people.rows & mask[:, None]).any(0)
        last = jnp.max(jnp.arange(full), where=is_needed, initial=0)
        branches = [functools.partial(cut_to, width) for width in widths]
        return jax.lax.switch(last // gap, branches, people, mask, onto)

    return narrowed
