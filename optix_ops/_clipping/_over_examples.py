"""Differentiates a call's loss for each example, on any mesh and in microbatches."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import Partial

from optix_ops._checks import is_compiling
from optix_ops._clipping import _people, _stacks
from optix_ops._clipping._call import Call, Examples, Shared
from optix_ops._clipping._loss_check import check_loss
from optix_ops._clipping._meshes import with_auto_axes
from optix_ops._clipping._microbatches import Sums, count_shards, in_microbatches, zero_where_not
from optix_ops._clipping._padding_check import check_padding
from optix_ops._clipping._piece_size import fastest_size
from optix_ops._clipping._too_long import check_positions, holds_text, within_the_model
from optix_ops._clipping._weights import Weighting
from optix_ops._draws._loose import loose_draws
from optix_ops._draws._own import OwnDraws
from optix_ops._jaxpr import Traced
from optix_ops._per_example import Gradients, OfExample, PerExample
from optix_ops._trees import PyTree, is_array
from optix_ops._varying import vary_with

# (the gradients of some rows, their mask, the sums so far or None, their factors from `weight=` or
# None) -> (arrays with one entry a row, a sum for each weight). The sums may be an empty list.
Reduce = Callable[
    [Sequence[Gradients], jax.Array, Sums | None, jax.Array | None], tuple[PyTree, Sums]
]


class Results(NamedTuple):
    """All but `sums` have one entry for each row, which is zero where the row is masked."""

    losses: jax.Array
    aux: PyTree
    by_row: PyTree
    sums: list[jax.Array]


@dataclasses.dataclass(frozen=True)
class OverExamples:
    """How a call is run. `function` is the public name that its errors give."""

    function: str
    has_aux: bool
    microbatch_size: int | None
    check_loss: bool = False
    weighting: Weighting | None = None

    def run(self, call: Call, reduce: Reduce, *, has_sums: bool = True) -> Results:
        """Hands the examples' gradients to `reduce`, a piece of the batch at a time.

        The steps, from the outside in: `with_auto_axes` takes the batch off an explicit mesh,
        `_on_batch` makes it local and checks the loss, `_in_pieces` cuts it, and `_reduced`
        differentiates. If `reduce` needs arrays of its own, make it a `jax.tree_util.Partial`.
        """
        sums_like = call.shared.weights if has_sums else []
        on_batch = functools.partial(self._on_batch, call, sums_like)
        as_a_tree = reduce if isinstance(reduce, Partial) else Partial(reduce)
        arrays = as_a_tree, call.shared, call.examples, call.mask
        (losses, aux, by_row), sums = with_auto_axes(on_batch, arrays, call.examples, sums_like)
        return Results(losses, aux, by_row, sums)

    def _on_batch(
        self,
        call: Call,
        sums_like: Sums,
        arrays: tuple[Reduce, Shared, Examples, jax.Array],
    ) -> tuple[PyTree, Sums]:
        """`arrays` are those of `reduce` and `call`, as they are inside `with_auto_axes`."""
        # Or shard_map would sum a replicated parameter's gradient before it is clipped.
        reduce, shared, examples, mask = vary_with(arrays)
        call = dataclasses.replace(call, shared=shared, examples=examples, mask=mask)
        results = self._in_pieces(call, reduce, sums_like)
        # Last, since a loss that draws from a global generator can be traced only once.
        if self.check_loss:
            check_loss(self.function, call, self.has_aux)
            check_padding(self.function, call, self.has_aux)
            if self.weighting:
                as_a_loss = self.weighting.in_place_of_loss(call)
                check_loss(f"{self.function}, with weight= as the loss", as_a_loss, has_aux=False)
        return results

    def _in_pieces(self, call: Call, reduce: Reduce, sums_like: Sums) -> tuple[PyTree, Sums]:
        """Cuts the batch so that little of its padding is computed, and in one of three ways."""
        examples, mask = call.examples, call.mask
        if _stacks.find_stack(examples):  # Documents go by their sizes.
            at_size = functools.partial(self._at_size, call, reduce)
            at_most = functools.partial(self._documents_at_once, call)
            return _stacks.size_by_size(self.function, at_size, examples, mask, at_most, sums_like)
        if examples.rows is not None:  # People go by their numbers of rows.
            on_people = _people.without_padding(functools.partial(self._on_piece, call, reduce))
            size = self.microbatch_size or _people.piece_size(*examples.rows.shape)
            work = examples.rows.sum(1, dtype=np.int32)
            return in_microbatches(on_people, examples, mask, size, sums_like, work)
        # All other pieces are alike, so the loss is traced first, and has a say in their size.
        differentiate = self._traced(call, examples)
        on_rows = functools.partial(self._reduced, call, reduce, differentiate)
        size = self.microbatch_size or len(mask)
        # Without `jit` a loop would be compiled anew at each step.
        if not self.microbatch_size and is_compiling():
            shards = count_shards(examples, mask)
            size = fastest_size(differentiate.jaxpr, len(mask), call.real_share, shards)
        return in_microbatches(
            on_rows, examples, mask, size, sums_like, are_all_real=call.are_all_real
        )

    def _at_size(
        self,
        call: Call,
        reduce: Reduce,
        examples: Examples,
        mask: jax.Array,
        onto: Sums | None,
        size: int,
        fetch: _stacks.Fetch | None,
    ) -> tuple[PyTree, Sums]:
        """`_on_piece` for documents of one size."""

        def run(call: Call) -> tuple[PyTree, Sums]:
            return self._on_piece(call, reduce, examples, mask, onto)

        call = dataclasses.replace(call, fetch=fetch)
        return within_the_model(self.function, call, size, run) if holds_text(call) else run(call)

    def _on_piece(
        self,
        call: Call,
        reduce: Reduce,
        examples: Examples,
        mask: jax.Array,
        onto: Sums | None,
    ) -> tuple[PyTree, Sums]:
        """`_reduced`, for a piece whose examples have shapes of their own."""
        return self._reduced(call, reduce, self._traced(call, examples), examples, mask, onto)

    def _traced(self, call: Call, like: Examples) -> PerExample:
        """`_differentiate`, for any number of such examples."""

        def revise(traced: Traced, blank: Examples) -> OfExample | None:
            if holds_text(call) and call.rows is None:
                check_positions(traced[0])
            return self._with_own_draws(call, traced, blank)

        return PerExample(functools.partial(self._differentiate, call), like, revise)

    def _reduced(
        self,
        call: Call,
        reduce: Reduce,
        differentiate: PerExample,
        examples: Examples,
        mask: jax.Array,
        onto: Sums | None,
    ) -> tuple[PyTree, Sums]:
        """Differentiates each of these examples, and reduces their gradients onto the sums."""
        (losses, aux), gradients = differentiate(examples)
        factors = self.weighting.factors(call, examples) if self.weighting else None
        by_row, sums = reduce(gradients, mask, onto, factors)
        return jax.tree.map(lambda x: zero_where_not(mask, x), (losses, aux, by_row)), sums

    def _documents_at_once(self, call: Call, size: int) -> int:
        stack, entries = _stacks.find_stack(call.examples), optax.tree.size(call.shared)
        assert stack is not None
        return _stacks.piece_size(stack, self.microbatch_size, entries, size)

    def _differentiate(
        self, call: Call, example: Examples
    ) -> tuple[tuple[jax.Array, PyTree], list[jax.Array]]:
        """The loss, the aux and the gradient of one example."""

        def loss(weights: list[jax.Array]) -> tuple[jax.Array, PyTree]:
            def of_row(row: Examples) -> tuple[jax.Array, PyTree]:
                return self._loss_and_aux(call.loss_of(call.shared._replace(weights=weights), row))

            return (
                of_row(example) if example.rows is None else _people.mean_over_rows(of_row, example)
            )

        if call.fetch and example.rows is not None:
            of_row = functools.partial(self._differentiate, call)
            return _people.mean_in_turn(of_row, example)
        return jax.value_and_grad(loss, has_aux=True)(call.shared.weights)

    def _with_own_draws(self, call: Call, traced: Traced, blank: Examples) -> OfExample | None:
        """What replaces `_differentiate`, if its trace has draws that examples must not share.

        Each row of a person needs its own, so the rows are then differentiated one by one.
        """
        if not loose_draws(traced[0].jaxpr):
            return None

        def on_copies(row: Examples, copies: int) -> tuple[PyTree, list[jax.Array]]:
            def loss(weights: list[jax.Array]) -> tuple[jax.Array, PyTree]:
                result = call.loss_of(call.shared._replace(weights=weights), row, copies)
                if copies == 1:
                    return self._loss_and_aux(result)
                return jnp.sum(result[0] if self.has_aux else result), None

            return jax.value_and_grad(loss, has_aux=True)(call.shared.weights)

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
