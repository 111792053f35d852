"""Differentiates a call's loss for each example, on any mesh and in microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._clipping import _people, _stacks
from optix_ops._clipping._call import Call, Examples, Shared
from optix_ops._clipping._comparisons import warn_of_comparisons
from optix_ops._clipping._draws import OwnDraws
from optix_ops._clipping._loose_draws import loose_draws
from optix_ops._clipping._meshes import with_auto_axes
from optix_ops._clipping._microbatches import Sums, in_microbatches, zero_where_not
from optix_ops._jaxpr import Traced
from optix_ops._per_example import Gradients, OfExample, per_example
from optix_ops._trees import PyTree, is_array
from optix_ops._varying import vary_with

# (the gradients of some rows, their mask, the sums so far or None) -> (arrays with one entry a row,
# a sum for each weight). The sums may be left out, as an empty list.
Reduce = Callable[[Sequence[Gradients], jax.Array, Sums | None], tuple[PyTree, Sums]]


class Results(NamedTuple):
    """All but `sums` have one entry for each row, which is zero where the row is masked."""

    losses: jax.Array
    aux: PyTree
    by_row: PyTree
    sums: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class OverExamples:
    function: str
    has_aux: bool
    microbatch_size: int | None

    def run(self, call: Call, reduce: Reduce, *, has_sums: bool = True) -> Results:
        def on_batch(arrays: tuple[Shared, Examples, jax.Array]) -> tuple[PyTree, list[jax.Array]]:
            # Or shard_map would sum a replicated parameter's gradient before it is clipped.
            shared, examples, mask = vary_with(arrays)

            def on_rows(
                rows: Examples,
                mask: jax.Array,
                onto: Sums | None,
                fetch: _stacks.Fetch | None = None,
            ) -> tuple[PyTree, Sums]:
                fetching = dataclasses.replace(call, fetch=fetch)
                differentiate = functools.partial(self._differentiate, fetching, shared)
                revise = functools.partial(self._with_own_draws, fetching, shared)
                (losses, aux), gradients = per_example(differentiate, rows, revise)
                by_row, sums = reduce(gradients, mask, onto)
                return jax.tree.map(lambda x: zero_where_not(mask, x), (losses, aux, by_row)), sums

            if _stacks.find_stack(examples):
                results = _stacks.size_by_size(
                    self.function, on_rows, examples, mask, self.microbatch_size, sums_like
                )
            else:
                on_piece = on_rows if examples.rows is None else _people.without_padding(on_rows)
                results = in_microbatches(on_piece, examples, mask, self.at_once(call), sums_like)
            warn_of_comparisons(self.function, functools.partial(call.trace, shared, examples))
            return results

        arrays, sums_like = (call.shared, call.examples, call.mask), call.shared.weights * has_sums
        (losses, aux, by_row), sums = with_auto_axes(on_batch, arrays, call.examples, sums_like)
        return Results(losses, aux, by_row, sums)

    def at_once(self, call: Call) -> int:
        """How many examples are worked on together: for documents, of the largest size."""
        rows = call.examples.rows
        if stack := _stacks.find_stack(call.examples):
            wanted = _stacks.piece_size(stack, stack.sizes[-1], self.microbatch_size)
            return min(len(call.mask), wanted)
        default = len(call.mask) if rows is None else _people.piece_size(*rows.shape)
        return min(len(call.mask), self.microbatch_size or default)

    def _differentiate(
        self, call: Call, shared: Shared, example: Examples
    ) -> tuple[tuple[jax.Array, PyTree], list[jax.Array]]:
        def loss(weights: list[jax.Array]) -> tuple[jax.Array, PyTree]:
            def of_row(row: Examples) -> tuple[jax.Array, PyTree]:
                return self._loss_and_aux(call.loss_of(shared._replace(weights=weights), row))

            return (
                of_row(example) if example.rows is None else _people.mean_over_rows(of_row, example)
            )

        if call.fetch and example.rows is not None:
            of_row = functools.partial(self._differentiate, call, shared)
            return _people.mean_in_turn(of_row, example)
        return jax.value_and_grad(loss, has_aux=True)(shared.weights)

    def _with_own_draws(
        self, call: Call, shared: Shared, traced: Traced, blank: Examples
    ) -> OfExample | None:
        """What replaces `_differentiate`, if its trace has draws that examples must not share.

        Each row of a person needs its own, so the rows are then differentiated one by one.
        """
        if not loose_draws(traced[0].jaxpr):
            return None

        def on_copies(row: Examples, copies: int) -> tuple[PyTree, list[jax.Array]]:
            def loss(weights: list[jax.Array]) -> tuple[jax.Array, PyTree]:
                result = call.loss_of(shared._replace(weights=weights), row, copies)
                if copies == 1:
                    return self._loss_and_aux(result)
                return jnp.sum(result[0] if self.has_aux else result), None

            return jax.value_and_grad(loss, has_aux=True)(shared.weights)

        def of_row(row: Examples) -> tuple[PyTree, list[jax.Array]]:
            return own(row, row.identity)

        if blank.rows is None:
            own = OwnDraws.find(self.function, on_copies, blank, traced)
            return of_row if own.draws else None
        row = jax.tree.map(lambda x: x[0], _people.rows_as_examples(blank))
        own = OwnDraws.find(self.function, on_copies, row)
        mean = _people.mean_in_turn if call.fetch else _people.mean_of_gradients
        return functools.partial(mean, of_row) if own.draws else None

    def _loss_and_aux(self, result: PyTree) -> tuple[jax.Array, PyTree]:
        """What the loss returned, checked."""
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        value, aux = result if self.has_aux and is_pair else (result, None)
        is_number = isinstance(value, float) or (is_array(value) and value.size == 1)
        if not is_number or self.has_aux != is_pair:
            raise TypeError(
                f"{self.function}: with has_aux={self.has_aux}, loss_fn must return "
                f"{'(loss, aux) with ' * self.has_aux}one number for a batch of one, got shapes "
                f"{jax.tree.map(np.shape, result)}."
            )
        return jnp.reshape(value, ()), aux
