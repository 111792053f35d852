import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import example, given

import optix_ops as ox
from tests.ragged import reference as ref
from tests.ragged.reference import WIDTH, normal


@functools.cache
def compiled_group(reverse, own):
    def run(inputs, lengths):
        outer, inner, boot, init, values = inputs
        finals, zs, ys = ox.ragged.scan_nested(
            functools.partial(ref.cell, jnp, outer),
            functools.partial(ref.cell, jnp, inner),
            init,
            ox.ragged.Ragged(values, lengths, max_lengths=ref.LIMITS),
            start=lambda state: state @ boot,
            reverse=reverse,
            init_per_segment=own,
        )
        return finals, zs.values, ys.values

    return ref.with_gradient(run)


@pytest.mark.sweep
@pytest.mark.parametrize(("reverse", "own"), [(False, False), (True, True)])
@given(docs=ref.documents())
@example(docs=[[], [], []])
@example(docs=[[], [0, 0], [0]])
@example(docs=[[0], [0, 4, 0], [4, 4, 4]])
def test_values_and_gradients_match_nested_loops(reverse, own, docs):
    values, lengths = ref.padded_with_nan(docs, 0)
    init = normal(6, *[ref.DOCUMENTS] * own, WIDTH)
    inputs = ref.weights(1), ref.weights(3), normal(5, WIDTH, WIDTH) / 4, init, values

    def reference(inputs):
        outer, inner, boot, init, values = inputs

        def step(state, piece):
            carry, ys = ref.loop(
                functools.partial(ref.cell, np, inner), state @ boot, piece, reverse
            )
            state, z = ref.cell(np, outer, state, carry)
            return state, (z, ys)

        runs = [
            ref.loop(step, init[i] if own else init, pieces, reverse)
            for i, pieces in enumerate(ref.cut(ref.cut(values, lengths[1]), lengths[0]))
        ]
        pieces = [piece for _, document in runs for piece in document]
        return (
            np.stack([final for final, _ in runs]),
            ref.filled([z for z, _ in pieces], ref.PIECES),
            ref.filled([y for _, ys in pieces for y in ys], ref.ROWS),
        )

    ref.assert_matches(compiled_group(reverse, own)(inputs, lengths), reference, inputs)


def test_a_cell_that_is_not_due_cannot_spoil_the_gradient():
    # The outer cell is singular after one row, and the inner cell at the start of the empty piece.
    xs = ox.ragged.pack([[[1.0, 2.0], [], [4.0, 3.0, 1.0]]])

    def loss(a):
        return ox.ragged.scan_nested(
            lambda piece, carry: (piece + 1, a / (carry[1] - 1)),
            lambda carry, x: ((carry[0], carry[1] + 1), a * x / (carry[0] - 1)),
            0.0,
            xs,
            start=lambda piece: (piece, 0.0),
        )

    grad = ref.jit(jax.grad(lambda a: sum(result.values.sum() for result in loss(a)[1:])))(1.0)
    chex.assert_trees_all_close(grad, (1 - 1 + 0.5) + (-3 + 8))


@pytest.mark.sweep
@pytest.mark.parametrize(("level", "wanted"), [(0, [3340]), (1, [330, 40])])
def test_documents_may_be_any_outer_level(level, wanted):
    def run(xs):
        outer, inner = lambda _, total: (10 * total, None), lambda total, x: (total + x, None)
        return ox.ragged.scan_nested(outer, inner, 0, xs, level=level)[0]

    finals = ref.jit(run)(ox.ragged.pack([[[[1, 2], [3]], [[4]]]]))
    assert ref.values_of(finals)[: len(wanted)].tolist() == wanted


def test_one_level_is_refused():
    with pytest.raises(ValueError, match="scan_nested: level -1 is the innermost"):
        ox.ragged.scan_nested(None, None, 0, ox.ragged.pack([[1]]), level=-1)
