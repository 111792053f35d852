"""Values and ids are read exactly or refused, and another order of the rows is noticed."""

import itertools
import math

import datasets
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import stats

import optix_ops as ox
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._fingerprint import same_order
from optix_ops._privacy._loading._people import People, _subsets
from tests.privacy.reading import Source, assert_same, grain, parse

SECRET = np.arange(8, dtype=np.uint32)


def read(data, length=3):
    return parse(data, length).read(np.arange(length))


def hub(values):
    return datasets.Dataset.from_dict({"a": values})


TOO_LARGE, MISSING = "row 2 that does not fit", "missing in row 2"
REFUSED = {
    "int64": (lambda: np.array([7, 7, 2**32 + 7]), TOO_LARGE),
    "negative": (lambda: np.array([7, 7, -(2**31) - 1]), TOO_LARGE),
    "uint64": (lambda: np.array([7, 7, 2**32], np.uint64), TOO_LARGE),
    "Python ints": (lambda: [7, 7, 2**31], TOO_LARGE),
    "huge ints": (lambda: [-1, 7, 2**63], TOO_LARGE),
    "ints of examples": (lambda: [(7,), (7,), (2**31,)], TOO_LARGE),
    "NumPy's ints": (lambda: list(np.array([7, 7, 2**31])), TOO_LARGE),
    "float64": (lambda: np.array([0, np.inf, 1e39]), TOO_LARGE),
    "complex": (lambda: np.array([0, 1, 1e39j]), TOO_LARGE),
    "source": (lambda: Source(lambda i: np.array([2 ** (20 * i)]), 3), TOO_LARGE),
    "Hugging Face for JAX": (lambda: hub([7, 7, 2**32 + 7]).with_format("jax"), TOO_LARGE),
    "Hugging Face on a device": (
        lambda: hub([7, 7, 2**32]).with_format("jax", device=None),
        TOO_LARGE,
    ),
    "chunks": (lambda: pa.chunked_array([[7], [7, 2**32]]), TOO_LARGE),
    "Ragged": (lambda: ox.ragged.Ragged(np.array([7, 7, 2**32]), (np.ones(3, int),)), TOO_LARGE),
    "masked": (lambda: np.ma.masked_equal([[0.0], [1], [2]], 2), MISSING),
    "masked example": (lambda: list(np.ma.masked_equal([[0], [1], [2]], 2)), MISSING),
    "masked number": (lambda: list(np.ma.masked_equal([0, 1, 2], 2)), MISSING),
    "None": (lambda: [1, 2, None], "a value is missing.*row 2"),
    "None in a list": (lambda: [[1], [2], [None]], MISSING),
    "only None": (lambda: [None] * 3, "missing in row 0"),
    "pandas NA": (lambda: pd.Series([1, 2, None], dtype="Int64"), MISSING),
    "pandas object NA": (lambda: pd.Series([1, 2, pd.NA], dtype=object), MISSING),
    "pandas category": (lambda: pd.Series([1, 2, None], dtype="category"), MISSING),
    "pandas Arrow": (lambda: pd.Series([1, 2, None], dtype="float32[pyarrow]"), MISSING),
    "polars": (lambda: pl.Series([1, 2, None]), MISSING),
    "polars list": (lambda: pl.Series([[1, 1], [2, 2], [None, 3]]), MISSING),
    "Arrow dictionary": (lambda: pa.chunked_array([[1], [2, None]]).dictionary_encode(), MISSING),
    "Arrow null entry": (lambda: pa.array([1, 2, None]).dictionary_encode("encode"), MISSING),
    "Arrow struct": (lambda: pa.array([{"a": 1}, {"a": 2}, None]), MISSING),
    "Hugging Face null": (lambda: hub([None, 1, 2]).select([2, 1, 0]).with_format("np"), MISSING),
    "lists of two lengths": (lambda: pa.array([[1.0, 2], [3], [4, 5, 6]]), "shape.*row 1"),
    "chunks of two lengths": (lambda: pa.chunked_array([[[1.0], [2]], [[3.0, 4]]]), "shape.*row 2"),
    "Hugging Face lengths": (lambda: hub([[1.0], [2.0], [3.0, 4.0]]), "shape.*row 2"),
    "a number among arrays": (lambda: [np.ones(2), np.ones(2), np.float64(1)], "shape.*row 2"),
    "float32 among uint8": (lambda: [np.uint8([1])] * 2 + [np.float32([1])], "float32 in row 2"),
    "uint8 among float32": (lambda: [np.float32(1)] * 2 + [np.uint8(1)], "uint8 in row 2"),
    "uint8 among ints": (lambda: [1, 2, np.uint8(3)], "uint8 in row 2"),
    "a float among int32": (lambda: [np.int32(1), np.int32(2), 0.5], "float32 in row 2"),
    "Raggeds": (lambda: [ox.ragged.pack([[1, 2]])] * 3, "Make one Ragged of all"),
    "text": (lambda: pd.DataFrame({"a": list("abc")}), "'a' of the data .* only numbers"),
    "Arrow text": (lambda: pa.table({"a": list("abc")}), "'a' of the data .* only numbers"),
    "spans of time": (lambda: np.ones(3, "m8[s]"), "only numbers"),
    "dates": (lambda: pd.date_range("2020", periods=3), "only numbers"),
    "columns of one name": (lambda: pd.DataFrame(np.eye(3), columns=list("aba")), "must differ"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_what_cannot_be_read_exactly_is_refused_by_load(case):
    make, message = REFUSED[case]
    data = make()
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan.load: .*{message}"):
        parse(data, 3)


def test_load_checks_all_of_an_array_in_memory_however_large(monkeypatch):
    monkeypatch.setattr("optix_ops._privacy._loading._readers.CHECKED_ENTRIES", 0)
    x = np.zeros(10**5, np.int64)
    x[1] = 2**32
    with pytest.raises(ValueError, match="row 1 that does not fit"):
        parse(x[:-1], len(x) - 1)


@pytest.mark.parametrize("dtype", ["i1", "u1", "f2", "u8", "?"])
def test_numbers_of_numpy_keep_their_dtype(dtype):
    values = np.array([0, 1, 100], dtype)
    assert_same(read(list(values)), np.asarray(jax.device_put(values)))


def test_what_fits_is_read_exactly():
    edges = [-(2**31), 0, 2**31 - 1]
    assert_same(read(np.array(edges)), np.int32(edges))
    assert_same(read(np.uint64([0, 1, 2**32 - 1])), np.uint32([0, 1, 2**32 - 1]))
    assert_same(read(np.array([-np.inf, 1e-60, 3e38])), np.float32([-np.inf, 0, 3e38]))
    with jax.enable_x64():
        data = parse([(7, 1e300), (7, 0.1), (2**62 + 1, 0)], 3)
    assert_same(data.read(np.arange(3)), (np.array([7, 7, 2**62 + 1]), np.array([1e300, 0.1, 0])))


@pytest.mark.parametrize("half", [0.5, np.float32(0.5), np.float64(0.5)], ids=type)
def test_python_ints_among_floats_are_floats_at_every_step(half):
    values = [True, 2**40, *range(200), half, 3]
    for data in values, [{"a": x} for x in values], [[x] for x in values]:
        for rows in [0, 1], [202, 203]:
            [found] = jax.tree.leaves(parse(data, 204).read(np.array(rows)))
            assert_same(found.ravel(), np.float32(values)[rows])


@pytest.mark.parametrize(
    ("usual", "odd", "message"),
    [
        (np.uint8([1]), np.float32([1]), "dtype"),
        (1, 0.5, "dtype"),
        (np.float32([1, 2]), np.float32([1]), "shape"),
        ({"a": 1}, {"b": 1}, "structure"),
    ],
    ids=range(4),
)
def test_an_odd_example_that_load_did_not_see_is_refused_even_alone(usual, odd, message):
    data = parse(Source(lambda i: odd if i == 1 else usual, 10**6), 10**6)
    with pytest.raises((TypeError, ValueError), match=f"differ in .*{message}.*row 1"):
        data.read(np.array([1]))


def test_each_batch_of_hugging_face_has_the_shape_of_the_first(monkeypatch):
    monkeypatch.setattr("optix_ops._privacy._loading._arrow._ENTRIES_AT_ONCE", 0)
    with pytest.raises(ValueError, match=r"shape.*row 2"):
        parse(hub([[1.0], [2.0], [3.0, 4.0]]), 3)


def with_nan(share, seed=0):
    return np.where(np.random.default_rng(seed).random(2000) < share, np.nan, 1).astype("f")


@pytest.mark.parametrize(
    "container",
    [np.array, pd.Series, Source, lambda x: ox.ragged.Ragged(x.repeat(2), (np.full(2000, 2),))],
    ids=["array", "pandas", "source", "Ragged"],
)
def test_data_that_is_nan_in_most_rows_is_refused(container):
    def load(x):
        column = Source(x.__getitem__, len(x)) if container is Source else container(x)
        return parse({"a": with_nan(0.01, 1), "b": column}, 2000)

    load(with_nan(0.3))
    with pytest.raises(ValueError, match="most rows of the data have a NaN, most often in 'b'"):
        load(with_nan(0.7))


def test_the_nans_of_all_columns_and_of_a_persons_rows_count_together():
    with pytest.raises(ValueError, match="most rows"):
        parse([with_nan(0.1, seed) for seed in range(20)], 2000)
    with pytest.raises(ValueError, match="most people"):
        Data.parse(with_nan(0.3), 2000, "", People.parse(np.arange(2000) // 4, 500, 4))
    ids = np.maximum(np.arange(2000), 1900)  # One person has most rows.
    Data.parse(np.where(ids == 1900, np.nan, 1), 2000, "", People.parse(ids, 100, 4))


def test_nan_may_be_declared_to_mark_what_is_missing():
    labels = with_nan(0.9)
    marked = np.ma.array(labels, fill_value=np.nan)
    masked = np.ma.array(np.ones(2000), mask=np.isnan(labels), fill_value=np.nan)
    source = Source(lambda i: np.ma.array(labels[i], fill_value=np.nan), 2000)
    for data in marked, masked, source:
        np.testing.assert_array_equal(read(data, 2000), labels, strict=True)
    with pytest.raises(ValueError, match="most often in '0'"):
        parse((labels, marked), 2000)


NAMES = ["Nat", "Al", "Nan", "Al"]
NUMBERS = [2**53 + 1, 5, 2**53, 5]
ID_CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "scalars": lambda ids: list(np.array(ids)),
    "pandas": lambda ids: pd.Series(ids, [3, 2, 1, 0]),
    "categories": lambda ids: pd.Series(ids, [0] * 4, "category"),
    "polars": pl.Series,
    "Arrow": lambda ids: pa.chunked_array([ids[:1], ids[1:]]).dictionary_encode(),
    "Hugging Face": lambda ids: hub(ids[::-1]).select([3, 2, 1, 0]).with_format("jax")["a"],
    "Grain": grain.MapDataset.source,
}


@pytest.mark.parametrize("container", ID_CONTAINERS)
def test_ids_are_read_by_position_and_a_null_is_refused(container):
    for ids in NAMES, NUMBERS:
        people = People.parse(ID_CONTAINERS[container](ids), 3, 2)
        assert people.rows.tolist() == [1, 3, 2, 0]
        assert people.fingerprint() == People.parse(ids[::-1], 3, 2).fingerprint()
        with pytest.raises(ValueError, match="row 2 is missing"):
            People.parse(ID_CONTAINERS[container]([*ids[:2], None, ids[3]]), 3, 2)


@pytest.mark.parametrize(
    "gap", [np.nan, None, pd.NA, pd.NaT, np.ma.masked, " ", "NULL", "\\N"], ids=repr
)
def test_an_id_that_is_missing_is_refused_as_text_too(gap):
    text = ["a", "b", str(gap)]
    for ids in ["a", "b", gap], [1, 2, gap], text, *(np.array(text, kind) for kind in "UST"):
        with pytest.raises(ValueError, match="row 2 is missing"):
            People.parse(ids, 3, 1)


def test_the_integers_that_stand_for_a_missing_id_are_refused():
    codes = pd.Series(["a", "b", None], dtype="category").cat.codes
    for ids in codes, np.int32([5, 6, -(2**31)]), [5, 6, -(2**63)]:
        with pytest.raises(ValueError, match="row 2 is missing"):
            People.parse(ids, 3, 1)
    assert People.parse([0, -1, -2], 3, 1).rows.tolist() == [2, 1, 0]


def test_a_masked_id_is_refused():
    with pytest.raises(ValueError, match="row 2 is missing"):
        People.parse(np.ma.masked_equal([5, 6, 7], 7), 3, 1)


def test_a_table_is_no_column_of_ids():
    for table in {"a": [1, 2]}, hub([1, 2]), pd.DataFrame({"a": [1, 2]}):
        with pytest.raises((TypeError, ValueError), match="must have one id for each row"):
            People.parse(table, 2, 1)


@pytest.mark.parametrize(("dtype", "digits"), [(np.float16, 11), (np.float32, 24), (float, 53)])
def test_ids_that_may_have_lost_digits_are_refused(dtype, digits):
    whole = People.parse([1, 2**digits - 1], 2, 1).fingerprint()
    assert People.parse(np.array([1, 2**digits - 1], dtype), 2, 1).fingerprint() == whole
    assert People.parse([1, 2], 2, 1).fingerprint() != whole
    for ids in np.array([1, 2**digits], dtype), [1, dtype(-(2**digits))]:
        with pytest.raises(ValueError, match="row 1 is a float that is too large"):
            People.parse(ids, 2, 1)


def test_every_subset_of_a_persons_rows_is_as_likely():
    people = People.parse(np.arange(6 * 4000) // 6, 4000, 3)
    lines = np.sort(people.choose(np.arange(4000), SECRET, 0) % 6)
    counts = [(lines == subset).all(1).sum() for subset in itertools.combinations(range(6), 3)]
    assert sum(counts) == 4000
    assert stats.chisquare(counts).pvalue > 0.01


@pytest.mark.parametrize(("count", "width"), [(2, 1), (5, 4), (301, 300), (1000, 300)])
def test_subsets_are_those_of_floyds_method_taken_turn_by_turn(count, width):
    numbers = 1 - np.random.default_rng(0).random((20, width))
    for line, found in zip(numbers, _subsets(np.full(20, count), numbers), strict=True):
        taken = []
        for number, highest in zip(line, range(count - width, count), strict=True):
            pick = math.ceil(number * (highest + 1)) - 1
            taken.append(highest if pick in taken else pick)
        assert found.tolist() == taken


def test_a_large_subset_of_a_persons_rows_is_distinct_and_even():
    [line] = People.parse(np.zeros(150_000, int), 1, 100_000).choose(np.arange(1), SECRET, 0)
    assert len(set(line.tolist())) == 100_000
    assert stats.chisquare(np.bincount(line // 15_000)).pvalue > 0.01


def fingerprint(data):
    return parse(data, len(data)).fingerprint()


def test_a_fingerprint_notices_two_rows_that_changed_places():
    x = np.arange(50_000)
    swapped = np.r_[0, 2, 1, x[3:]]
    assert len(fingerprint(x)) == 32
    assert fingerprint(x) == fingerprint(x.astype(">f8")) == fingerprint(x.tolist())
    assert not same_order(fingerprint(x), fingerprint(swapped))
    documents = [[1, 2], [3], [], [3]]
    found = [fingerprint(ox.ragged.pack(x)) for x in (documents, [[1], [2, 3], [], [3]])]
    assert fingerprint(ox.ragged.pack(documents, shards=2)) == found[0] != found[1]


def test_a_large_source_is_read_in_a_few_rows_and_can_be_compared_with_an_array():
    reads = []
    source = Source(lambda i: reads.append(i) or i, 10**5)
    assert same_order(fingerprint(source), fingerprint(np.arange(10**5)))
    assert len(reads) < 500
    assert not same_order(fingerprint(source), fingerprint(np.arange(10**5)[::-1]))


def test_a_fingerprint_leaves_out_what_a_source_draws_at_random():
    random = np.random.default_rng(0)

    def augmented(label):
        return fingerprint(Source(lambda i: (i + (random.random() < 0.1), label(i)), 200))

    assert augmented(lambda i: i % 3) == augmented(lambda i: i % 3) != augmented(lambda i: -i % 3)
    assert augmented(lambda i: 1) is None
