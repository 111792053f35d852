"""The same rows give the same batch from every container, with the real libraries."""

import collections
import concurrent.futures
import functools
import pathlib
import pickle
import re
import time
import tracemalloc
import types

import datasets
import jax
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import optix_ops as ox
from optix_ops._privacy._loading._spread import spread
from tests.privacy.reading import ROWS, Source, assert_same, grain, parse

ROOT = pathlib.Path(__file__).parents[2]
RANDOM = np.random.default_rng(0)
TABLE = {
    "x": RANDOM.normal(size=(ROWS, 3)).astype(np.float32),
    "y": RANDOM.permutation(ROWS).astype(np.int32) + 2**24,  # No float32 holds the odd ones.
    "z": RANDOM.random(ROWS) < 0.5,
}
ORDER = RANDOM.permutation(ROWS)
# Out of order, with padding, and with a run of neighbours.
INDICES = np.array([[59, 0, -1], [7, 8, 9], [31, -1, 30]])


def expected(table=TABLE, indices=INDICES):
    def rows(x):
        result = x[indices]
        result[indices < 0] = 0
        return result

    return jax.tree.map(rows, table)


def example(i):
    return {name: x[i] for name, x in TABLE.items()}


def as_lists(table=TABLE):
    return {name: x.tolist() for name, x in table.items()}


def scrambled():
    """`TABLE` in another order, from which taking the rows `ORDER` gives it back."""
    return {name: x[np.argsort(ORDER)] for name, x in TABLE.items()}


def frame(table=TABLE, **options):
    return pd.DataFrame(table | {"x": list(table["x"])}, **options)


def arrow(table=TABLE, kind=None):
    return pa.table(table | {"x": pa.array(table["x"].tolist(), kind or pa.list_(pa.float32()))})


def doubled():
    return {name: np.concatenate([x[::-1], x]) for name, x in TABLE.items()}


def in_chunks(table):
    return pa.concat_tables([table[:8], table[8:8], table[8:31], table[31:]])


@functools.cache
def hub():
    """Shuffled, and filtered of a row that could not be read."""
    bad = pa.table({"x": [[1.0]], "y": [None], "z": [True]}, arrow().schema)
    whole = datasets.Dataset(pa.concat_tables([bad, arrow(scrambled())]))
    return whole.filter(lambda row: row["y"] is not None).select(ORDER)


def records():
    array = np.zeros(ROWS, [("x", ">f8", 3), ("y", "i8"), ("z", "?")])
    for name, x in TABLE.items():
        array[name] = x
    return array


def columns(table):
    return {name: table[name] for name in TABLE}


def one_buffer():
    buffers = {name: np.zeros_like(x[0]) for name, x in TABLE.items()}

    def fill(i):
        for name, buffer in buffers.items():
            buffer[...] = TABLE[name][i]
        return buffers

    return Source(fill)


class Tensor:
    """As PyTorch's: all that NumPy knows of it is `__array__`."""

    def __init__(self, value):
        self.value = value

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value, dtype)


class Features(dict):
    pass


CONTAINERS = {
    "dict": lambda: TABLE,
    "lists": as_lists,
    "UserDict": lambda: collections.UserDict(as_lists()),
    "subclass of dict": lambda: Features(TABLE),
    "mapping proxy": lambda: types.MappingProxyType(TABLE),
    "mapping of examples": lambda: collections.UserDict({i: example(i) for i in ORDER.tolist()}),
    "records": records,
    "list of records": lambda: list(records()),
    "list of dicts": lambda: arrow().to_pylist(),
    "list of UserDicts": lambda: [collections.UserDict(example(i)) for i in range(ROWS)],
    "unmasked": lambda: jax.tree.map(np.ma.array, TABLE),
    "source": lambda: Source(example),
    "source of tensors": lambda: Source(lambda i: jax.tree.map(Tensor, example(i))),
    "source with one buffer": one_buffer,
    "pandas, shuffled": lambda: frame(scrambled()).iloc[ORDER],
    "pandas, shuffled series": lambda: columns(frame(scrambled()).iloc[ORDER]),
    "pandas, filtered": lambda: columns(frame(doubled())[np.arange(2 * ROWS) >= ROWS]),
    "pandas, one label": lambda: columns(frame(index=[0] * ROWS)),
    "pandas, lists": lambda: pd.DataFrame(as_lists(), ORDER),
    "pandas, objects": lambda: frame(index=ORDER).astype(object),
    "pandas, nullable": lambda: frame(index=ORDER).astype({"y": "Int64", "z": "boolean"}),
    "pandas, categories": lambda: frame(index=ORDER).astype({"y": "category", "z": "category"}),
    "pandas, Arrow": lambda: arrow(scrambled()).to_pandas(types_mapper=pd.ArrowDtype).iloc[ORDER],
    "pandas, index": lambda: TABLE | {"y": pd.Index(TABLE["y"]), "z": pd.array(TABLE["z"])},
    "polars": lambda: pl.DataFrame(scrambled())[ORDER],
    "polars, lists": lambda: columns(pl.DataFrame(as_lists(doubled()))[ROWS:]),
    "polars, struct": lambda: pl.DataFrame(TABLE).to_struct(),
    "Arrow": arrow,
    "Arrow, sliced": lambda: arrow(doubled(), pa.large_list(pa.float64()))[ROWS:],
    "Arrow, fixed size": lambda: in_chunks(arrow(doubled(), pa.list_(pa.float32(), 3))[ROWS:]),
    "Arrow, record batch": lambda: arrow(doubled()).to_batches()[0][ROWS:],
    "Arrow, struct": lambda: in_chunks(arrow()).to_struct_array(),
    "Arrow, dictionary": lambda: TABLE | {"y": in_chunks(arrow())["y"].dictionary_encode()},
    "Hugging Face": hub,
    "Hugging Face, NumPy": lambda: hub().with_format("numpy"),
    "Hugging Face, JAX": lambda: hub().with_format("jax"),
    "Hugging Face, pandas": lambda: hub().with_format("pandas"),
    "Hugging Face, columns": lambda: columns(hub().with_format("jax")),
    "Hugging Face, transform": lambda: hub().with_transform(collections.UserDict),
    "Grain": lambda: grain.MapDataset.range(ROWS).map(example),
    "Grain of Hugging Face": lambda: grain.MapDataset.source(hub()),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_same_rows_by_position(container):
    data = parse(CONTAINERS[container]())
    assert_same(data.read(INDICES), expected())
    for indices in np.array([[-1, -1], [5, -1], [-1, 5]]):
        assert_same(data.read(indices), expected(indices=indices))
    assert data.fingerprint() == parse(TABLE).fingerprint()
    if not container.startswith("source "):  # Those hold closures.
        assert_same(pickle.loads(pickle.dumps(data)).read(INDICES), expected())


def first_batch(data, changes=None, **options):
    settings = {"num_examples": ROWS, "batch_size": 12, "steps": 4} | (changes or {})
    plan = ox.PrivacyPlan(noise_multiplier=2.0, clip_norm=1.0, delta=1e-5, **settings)
    state = plan.optimizer(optax.sgd(0.1), key=0).init(np.zeros(1, np.float32))
    batch = plan.load(data, state, **options)[0]
    return jax.tree.map(np.asarray, ox.reveal((batch.data, batch.mask)))


def test_a_plan_loads_a_shuffled_column_beside_an_array():
    shuffled = frame().sample(frac=1, random_state=0)
    (x, y), is_real = first_batch((np.stack(shuffled["x"]), shuffled["y"]))
    x_of = dict(zip(TABLE["y"], TABLE["x"], strict=True))
    np.testing.assert_array_equal(x[is_real], [x_of[label] for label in y[is_real]])


def test_a_plan_finds_each_persons_rows_in_a_sorted_table():
    table = pd.DataFrame({"id": np.arange(ROWS) % 20, "age": ORDER}).sort_values("age")
    plan = {"num_examples": None, "num_people": 20, "rows_per_person": 3}
    data, is_real = first_batch({"id": table["id"]}, plan, people=table["id"])
    ids = data["id"][is_real.all(1)]
    assert len(set(ids[:, 0])) == len(ids) == is_real.any(1).sum() > 0
    assert (ids == ids[:, :1]).all()


def test_threads_do_not_share_the_buffer_of_a_source():
    buffer = np.zeros_like(TABLE["x"][0])

    def fill(i):
        buffer[...] = TABLE["x"][i]
        time.sleep(1e-4)  # Another thread's turn.
        return buffer

    lines = ORDER.reshape(4, -1)
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        batches = list(threads.map(parse(Source(fill)).read, lines))
    assert_same(np.stack(batches), TABLE["x"][lines])


def test_nested_lists_and_tensors_keep_their_shapes_and_dtypes():
    images = RANDOM.integers(0, 256, (ROWS, 2, 3), np.uint8)
    nested = pa.array(images.tolist(), pa.list_(pa.list_(pa.uint8())))
    features = datasets.Features({"x": datasets.Array2D((2, 3), "uint8")})
    for column in [
        nested,
        nested.to_pandas(),
        pl.Series(images),
        pa.FixedShapeTensorArray.from_numpy_ndarray(np.concatenate([images[::-1], images]))[ROWS:],
        datasets.Dataset.from_dict({"x": images}, features)["x"],
        datasets.Dataset(pa.table({"a": pa.StructArray.from_arrays([nested], ["b"])}))["a"]["b"],
    ]:
        assert_same(parse(column).read(INDICES), expected(images))


def test_hugging_face_decodes_images_and_shows_only_the_columns_of_its_format():
    images = RANDOM.integers(0, 256, (4, 2, 3), np.uint8)
    table = {"image": images, "y": np.arange(4, dtype=np.int8)}
    features = {
        "image": datasets.Image(),
        "y": datasets.Value("int8"),
        "text": datasets.Value("string"),
    }
    dataset = datasets.Dataset.from_dict(
        table | {"image": list(images), "text": list("abcd")}, datasets.Features(features)
    )
    rows = np.array([3, 1])
    with pytest.raises(TypeError, match="'text' of the data"):
        parse(dataset, 4)
    assert_same(parse(dataset.with_format(None, list(table)), 4).read(rows), expected(table, rows))
    as_floats = dataset.with_format("numpy", ["image"], dtype=np.float32)
    assert_same(parse(as_floats, 4).read(rows), {"image": np.float32(images[rows])})


def test_a_subclass_of_a_data_set_is_read_through_its_own_code():
    class Negated(datasets.Dataset):
        def __getitem__(self, i):
            return -super().__getitem__(i)["y"]

    assert_same(parse(Negated(arrow())).read(INDICES), expected(-TABLE["y"]))


def test_a_list_of_an_image_and_a_label_is_a_tree():
    data = parse(Source(lambda i: [TABLE["x"][i].tolist(), int(TABLE["y"][i])]))
    assert_same(data.read(INDICES), expected([TABLE["x"], TABLE["y"]]))


@pytest.fixture
def mapped(tmp_path):
    np.save(tmp_path / "x.npy", RANDOM.integers(0, 99, (3 * ROWS, 500)))
    return np.load(tmp_path / "x.npy", mmap_mode="r")


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:ROWS], lambda x: np.asarray(x)[:4:-2, 7:][:ROWS], lambda x: x.T[100:160]],
    ids=["start", "strided", "transposed"],
)
def test_a_memory_map_is_pickled_as_the_place_of_its_file(mapped, view):
    data = parse(view(mapped))
    for _ in range(2):
        pickled = pickle.dumps(data)
        data = pickle.loads(pickled)
        assert len(pickled) < 2000
        assert_same(data.read(INDICES), expected(np.array(view(mapped), np.int32)))


def test_a_memory_map_that_differs_from_its_file_is_never_read_from_the_file(mapped):
    rows, file = np.array(mapped[:ROWS], np.int32), mapped.filename
    private = np.load(file, mmap_mode="c")[:ROWS]
    hidden = np.setdiff1d(np.arange(ROWS), spread(ROWS, 32))[:1]
    private[hidden] = -1
    assert (pickle.loads(pickle.dumps(parse(private))).read(hidden) == -1).all()

    data = parse(mapped[:ROWS])
    early = pickle.dumps(data)
    file.unlink()
    assert_same(pickle.loads(pickle.dumps(data)).read(INDICES), expected(rows))
    np.save(file, np.array(mapped)[::-1])
    assert_same(pickle.loads(pickle.dumps(data)).read(INDICES), expected(rows))
    with pytest.raises(ValueError, match="has changed since"):
        pickle.loads(early)


def test_a_large_memory_map_is_not_read_whole(tmp_path):
    large = np.memmap(tmp_path / "sparse", np.int64, "w+", shape=(10**8,))
    large[-2] = 2**40
    tracemalloc.start()
    data = parse(large, 10**8)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 10**6
    with pytest.raises(ValueError, match="row 99999998 that does not fit"):
        data.read(np.array([5, 10**8 - 2]))


def test_the_manuals_recipe_for_grain_reads_only_a_few_batches_ahead():
    page = (ROOT / "docs/data.md").read_text(encoding="utf-8")
    [recipe] = re.findall(r"^ahead = .*\nbatches = .*", page, re.MULTILINE)
    asked = [0]
    names = {"grain": grain, "loader": Source(lambda i: asked.append(i) or i, 600)}
    exec(recipe, names)
    assert max(max(asked) - step for step in names["batches"]) <= 4


def test_the_package_imports_no_library_of_data():
    libraries = r"^\s*(import|from) (datasets|grain|pandas|polars|pyarrow)\b"
    texts = [file.read_text(encoding="utf-8") for file in ROOT.glob("optix_ops/**/*.py")]
    assert texts
    assert re.findall(libraries, "".join(texts), re.MULTILINE) == []
