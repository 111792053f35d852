import jax
import numpy as np
import pytest
from hypothesis import given

import optix_ops as ox
from tests.ragged import reference as ref

compiled_from, compiled_to = ref.jit(ox.ragged.from_padded), ref.jit(ox.ragged.to_padded)


@pytest.mark.parametrize("from_padded", [ox.ragged.from_padded, compiled_from])
@given(docs=ref.documents())
def test_round_trip_drops_whatever_lies_beyond_a_length(from_padded, docs):
    padded = np.full((ref.DOCUMENTS, *ref.LIMITS, 2), np.nan, np.float32)
    inner = np.full(padded.shape[:2], -7)
    lists = [[ref.normal(10 * i + j, n, 2) for j, n in enumerate(d)] for i, d in enumerate(docs)]
    for i, document in enumerate(lists):
        for j, piece in enumerate(document):
            padded[i, j, : len(piece)], inner[i, j] = piece, len(piece)
    outer = np.array([len(document) for document in docs])

    xs = from_padded({"x": padded}, (outer, inner))
    ref.assert_same_lists(ox.ragged.unpack(xs), jax.tree.map(lambda x: {"x": x}, lists))
    ref.assert_same_lists(compiled_to(xs), ({"x": np.nan_to_num(padded)}, (outer, inner.clip(0))))


def test_without_limits_concrete_lengths_give_the_shape():
    xs = ox.ragged.Ragged(np.array([1, 2, 3, 9]), np.array([1, 2]))
    assert ox.ragged.to_padded(xs)[0].tolist() == [[1, 0], [2, 3]]
    with pytest.raises(TypeError, match="Pass max_lengths"):
        compiled_to(xs)


def test_a_long_segment_is_never_cut_short():
    def to_padded(xs):
        return ox.ragged.to_padded(xs, max_lengths=(1,))[0]

    xs = ox.ragged.pack([[1.0], [2.0, 3.0]])
    with pytest.raises(ValueError, match="to_padded: segment 1 of level 0 has length 2"):
        to_padded(xs)
    assert np.isnan(ref.jit(to_padded)(xs)).all()


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        (([2, 1], [[1, 1], [4, 0]]), r"lengths\[1\]\[1, 0\] is 4, but must be from 0 to 3"),
        (([0, -1], [[1, 1], [1, 0]]), r"lengths\[0\]\[1\] is -1"),
        (([2, 1], [1, 1, 1]), r"lengths\[1\] must have shape \(2, 2\)"),
        ((1, 2, 3), "must share 4 leading axes"),
    ],
)
def test_wrong_lengths_raise(lengths, message):
    with pytest.raises(ValueError, match=f"^from_padded: .*{message}"):
        ox.ragged.from_padded(np.ones((2, 2, 3)), lengths)


def test_a_traced_length_may_not_run_into_the_next_sequence():
    assert np.isnan(compiled_from(np.ones((2, 3)), np.array([4, 1])).values).all()


@pytest.mark.parametrize("longest", [3, 114])
def test_concrete_lengths_are_padded_to_the_longest(longest):
    padded, _ = ox.ragged.to_padded(ox.ragged.pack([[1], list(range(longest))]))
    assert padded.tolist() == [[1] + [0] * (longest - 1), list(range(longest))]
