import re

import chex
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import optix_ops as ox
from tests.ragged import reference as ref


@given(st.data(), st.integers(1, 4))
def test_unpack_undoes_pack_at_any_depth(data, depth):
    sizes = st.integers(0, 12)
    for _ in range(depth):
        sizes = st.lists(sizes, max_size=4)
    rng = np.random.default_rng(0)
    lists = jax.tree.map(
        lambda n: {
            "x": rng.random((n, 2), np.float32),
            "id": (rng.integers(9, size=n, dtype="i4"),),
        },
        data.draw(sizes.filter(jax.tree.leaves)),
    )
    xs = ox.ragged.pack(lists)
    assert len(xs.lengths) == depth
    ref.assert_same_lists(ox.ragged.unpack(xs), lists)


def test_an_empty_float_array_does_not_change_the_type_of_the_rows():
    xs = ox.ragged.pack([np.array([]), np.array([[1, 2]], np.int8)])
    assert (xs.values.dtype, xs.values.shape[1:]) == (np.int8, (2,))


def test_lists_of_numpy_scalars_are_sequences():
    xs = ox.ragged.pack([list(np.array([True, False])), [True]])
    assert [rows.tolist() for rows in ox.ragged.unpack(xs)] == [[True, False], [True]]


def test_large_integers_are_kept_where_jax_can_hold_them():
    with jax.enable_x64():
        assert ox.ragged.unpack(ox.ragged.pack([[2**40 + 5]]))[0].tolist() == [2**40 + 5]


def test_traced_arrays_can_be_packed_and_unpacked():
    def total(a, b):
        first, second = ox.ragged.unpack(ox.ragged.pack([a, b]))
        return first.sum() + 2 * second.sum()

    grads = ref.jit(jax.grad(total, (0, 1)))(np.ones(3), np.ones(1))
    chex.assert_trees_all_equal(grads, (np.ones(3), np.full(1, 2.0)))


def count_compiles(batches, **options):
    traces = []
    step = jax.jit(lambda xs: traces.append(xs))
    for batch in batches:
        step(ox.ragged.pack(batch, **options))
    return len(traces)


@pytest.mark.parametrize(("mean", "sigma"), [(3.2, 0.8), (3.0, 1.0), (3.4, 0.5)])
def test_a_stream_of_batches_compiles_few_times_and_wastes_little(mean, sigma):
    lengths = np.random.default_rng(0).lognormal(mean, sigma, (200, 64)).clip(1, 200).astype(int)
    batches = [[np.zeros(n, np.int32) for n in row] for row in lengths]
    assert count_compiles(batches) <= 8
    assert sum(len(ox.ragged.pack(batch).values) for batch in batches) < 1.12 * lengths.sum()


@pytest.mark.parametrize(("longest", "steps"), [(118, 128), (30, 32), (400, 512)])
@pytest.mark.parametrize("is_nested", [False, True])
def test_a_scan_takes_about_as_many_steps_as_the_longest_sequence(longest, steps, is_nested):
    lists = [np.zeros(longest, "f")] + [np.zeros(longest // 4, "f")] * 63
    xs = ox.ragged.pack([[x, x[1:]] for x in lists] if is_nested else lists)
    program = jax.make_jaxpr(lambda xs: ox.ragged.scan(lambda a, x: (a + x, a), 0.0, xs))(xs)
    assert set(re.findall(r"length=(\d+)", str(program))) == {str(steps)}


def nested_stream(documents, pieces, rows):
    rng = np.random.default_rng(0)
    for _ in range(200):
        counts = [int(pieces(rng)) + 1 for _ in range(documents)]
        yield [[np.zeros(int(rows(rng)), np.int32) for _ in range(n)] for n in counts]


@pytest.mark.parametrize(
    ("documents", "pieces", "rows"),
    [
        (8, lambda rng: rng.integers(12), lambda rng: rng.integers(1, 31)),
        (8, lambda rng: rng.lognormal(1.5, 0.8), lambda rng: rng.lognormal(2.5, 0.7)),
        (8, lambda rng: rng.lognormal(1.5, 0.8), lambda rng: rng.lognormal(3.2, 0.8)),
        (32, lambda rng: rng.poisson(5), lambda rng: rng.lognormal(2.7, 0.5)),
    ],
)
def test_a_stream_of_nested_batches_compiles_few_times(documents, pieces, rows):
    assert count_compiles(nested_stream(documents, pieces, rows)) <= 8


@pytest.mark.parametrize("options", [{"capacity": (96, 999)}, {"capacity": 500, "shards": 2}])
def test_with_a_capacity_it_compiles_once(options):
    stream = nested_stream(8, lambda rng: rng.integers(12), lambda rng: rng.integers(15))
    assert count_compiles(stream, **options) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capacity": 4}, "3 segments and 5 rows, .* would fit in capacity=5"),
        ({"capacity": (2, 9)}, r"would fit in capacity=\(3, 9\)"),
        ({"capacity": 2, "shards": 2}, "the fullest shard has 2 segments and 3 rows"),
        ({"capacity": (9,)}, "one for each of the 2 levels"),
        ({"capacity": 9.0}, "capacity must be an integer"),
        ({"shards": 0}, "shards must be an integer of at least 1"),
    ],
)
def test_a_batch_above_its_capacity_is_told_what_would_do(options, message):
    lists = [[[1, 2], [3]], [[4, 5]]]
    assert ox.ragged.pack(lists, capacity=(3, 5)).values.tolist() == [1, 2, 3, 4, 5]
    with pytest.raises((TypeError, ValueError), match=f"^pack: .*{message}"):
        ox.ragged.pack(lists, **options)


def test_one_very_long_document_stays_within_the_limits():
    lists = [[np.ones(1)]] * 63 + [[np.ones(600)] + [np.ones(0)] * 700]
    assert ref.jit(lambda xs: ox.ragged.pool(xs, "sum", level=0))(ox.ragged.pack(lists))[-1] == 600


@pytest.mark.parametrize("length", [1, 7, 105, 129, 200])
def test_equal_lengths_take_about_the_room_of_a_padded_batch(length):
    assert len(ox.ragged.pack([np.zeros(length)] * 64).values) <= 1.07 * 64 * length


@pytest.mark.parametrize(
    ("lists", "error", "message"),
    [
        (np.ones((2, 3)), TypeError, "use from_padded"),
        ([[], []], ValueError, "only empty lists"),
        ([1, 2], TypeError, r"nested_lists\[0\] leaf '<root>' is 1"),
        ([[np.ones(2)], np.ones(2)], ValueError, "equally deep"),
        ([[np.ones(2)], [], [np.ones(1), [np.ones(2)]]], ValueError, r"nested_lists\[2\]\[1\] has"),
        ([[1], [2**40 + 5]], ValueError, "holds 1099511627781, which does not fit"),
        ([{"id": np.array([-(2**31) - 1])}], ValueError, "leaf 'id' holds -2147483649"),
        ([{"a": np.ones(2)}, {"b": np.ones(2)}], ValueError, "the same fields"),
        ([(np.ones(2), np.ones(3))], ValueError, "2 in '0', 3 in '1'"),
        ([np.ones((2, 3)), np.ones((2, 4))], ValueError, r"shapes \[\(3,\), \(4,\)\]"),
    ],
)
def test_malformed_lists_raise(lists, error, message):
    with pytest.raises(error, match=f"^pack: .*{message}"):
        ox.ragged.pack(lists)


def test_unpack_needs_concrete_lengths():
    with pytest.raises(TypeError, match=r"unpack: .* are traced"):
        jax.jit(ox.ragged.unpack)(ox.ragged.pack([[1]]))
