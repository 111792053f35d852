"""A tokenizer's lists load as they are, at their own lengths, and within what the model takes."""

import collections

import datasets
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import optix_ops as ox
from tests.privacy.reference import normal

TEXTS, LABELS = [[3, 1, 2], [], [5] * 20, [4, 4], [1] * 9, [2]], [0, 1, 2, 3, 4, 5]
COLUMNS = {"ids": TEXTS, "label": LABELS}
EXAMPLES = [{"ids": ids, "label": label} for ids, label in zip(TEXTS, LABELS, strict=True)]


def all_in_one_batch(data, count=6):
    plan = ox.PrivacyPlan(
        num_examples=count, batch_size=count, clip_norm=1, delta=1e-5, noise_multiplier=1, steps=1
    )
    return plan.load(data, plan.optimizer(optax.sgd(1), key=0).init(np.zeros(())))[0]


def reversed_hub():
    return datasets.Dataset.from_list([*EXAMPLES[::-1], EXAMPLES[0]]).select(range(5, -1, -1))


CONTAINERS = {
    "dict": lambda: COLUMNS,
    "UserDict": lambda: collections.UserDict(COLUMNS),
    "arrays": lambda: COLUMNS | {"ids": list(map(np.array, TEXTS))},
    "objects": lambda: COLUMNS | {"ids": np.array(TEXTS, object)},
    "examples": lambda: EXAMPLES,
    "UserDict examples": lambda: list(map(collections.UserDict, EXAMPLES)),
    "pandas": lambda: pd.DataFrame(COLUMNS, index=LABELS[::-1]),
    "pandas on Arrow": lambda: pa.table(COLUMNS).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda: pl.DataFrame(COLUMNS),
    "Arrow in chunks": lambda: pa.concat_tables([pa.table(COLUMNS)[:2], pa.table(COLUMNS)[2:]]),
    "hub": reversed_hub,
    "hub for NumPy": lambda: reversed_hub().with_format("numpy"),
    "hub columns": lambda: {name: reversed_hub()[name] for name in COLUMNS},
}


@pytest.mark.parametrize("name", CONTAINERS)
def test_uneven_lists_in_any_container_are_a_ragged(name):
    batch = all_in_one_batch(CONTAINERS[name]())
    data, mask = ox.reveal((batch.data, batch.mask))
    rows = zip(data["ids"].values[mask], data["ids"].lengths[0][mask], strict=True)
    assert [ids[:length].tolist() for ids, [length] in rows] == TEXTS
    assert data["label"][mask].tolist() == LABELS
    assert data["ids"].values.dtype == np.int32


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ([[1, 2**40], [3]], "does not fit"),
        ([[1, None], [3]], "missing"),
        (pa.array([[1, None], [3]]), "missing|shape"),
        (pa.array([[1, 2], None]), "missing"),
        ([[1.5, 2], [3]], r"differ in the shape.*ragged\.pack"),
    ],
)
def test_what_is_no_text_stays_an_error(texts, message):
    with pytest.raises(ValueError, match=message):
        all_in_one_batch(texts, 2)


def test_a_text_is_in_less_than_twice_its_rows_and_few_sizes_are_compiled():
    widths = set()

    def loss(table, ids):
        widths.add(len(ids.values))
        return ox.ragged.pool(ids.map(lambda x: table[x]), "sum").sum(), len(ids.values)

    texts = [[1] * n for n in (1, 8, 9, 16, 17, 31)]
    batch, grad = all_in_one_batch(texts), ox.clipped_grad(loss, 1, has_aux=True, check_loss=False)
    rows = ox.reveal(jax.jit(lambda batch: grad(jnp.ones(2), batch)[1])(batch))
    assert rows[:6].tolist() == [8, 8, 16, 16, 32, 32]
    assert widths == {8, 16, 32}


POSITIONS = {
    "jnp.take": lambda table, n: jnp.take(table, jnp.arange(n), 0),
    "a slice": lambda table, n: table[:n],
    "indices": lambda table, n: table[np.arange(n)],
}
PARAMS = {"positions": normal(12, 4), "words": normal(6, 4)}


def with_positions(look_up):
    def loss(params, texts):
        ids, (lengths,) = ox.ragged.to_padded(texts)
        rows = params["words"][ids] * look_up(params["positions"], ids.shape[1])[None]
        return jnp.sum(rows * (jnp.arange(ids.shape[1])[None] < lengths[:, None])[..., None])

    return ox.clipped_grad(loss, 1e6)


@pytest.mark.sweep
@pytest.mark.parametrize("name", POSITIONS)
def test_a_model_takes_texts_as_long_as_its_table_though_their_size_is_larger(name):
    texts = [[1] * 12, [2, 3] * 5]
    found = jax.jit(with_positions(POSITIONS[name]))(PARAMS, all_in_one_batch(texts, 2))
    expected = np.zeros((12, 4))
    for text in texts:
        expected[: len(text)] += PARAMS["words"][text]
    np.testing.assert_allclose(found["positions"].value, expected, atol=1e-6)


@pytest.mark.parametrize("name", POSITIONS)
def test_a_text_longer_than_the_model_takes_is_an_error(name):
    batch = all_in_one_batch([[1] * 13, [2] * 10], 2)
    with pytest.raises(ValueError, match=r"longer than the model takes.* 13 tokens.*at most 12\."):
        jax.eval_shape(with_positions(POSITIONS[name]), PARAMS, batch)


def test_a_table_that_is_clamped_on_purpose_takes_any_length():
    grad = with_positions(lambda table, n: jnp.take(table, jnp.arange(n), 0, mode="clip"))
    found = jax.eval_shape(grad, PARAMS, all_in_one_batch([[1] * 30, [2] * 20], 2))
    assert found["positions"].value.shape == (12, 4)


@pytest.mark.parametrize(
    ("look_up", "rows"),
    [
        (lambda table, n: table[:1] * jax.lax.top_k(jnp.ones(n), 20)[0].sum(), 32),
        (lambda table, n: (table[:1] * jnp.ones((n, 1)))[jnp.arange(n) + 1], 8),
    ],
    ids=["needs more rows", "shifts past the end"],
)
def test_a_loss_that_is_not_too_short_is_not_refused(look_up, rows):
    def loss(params, texts):
        return look_up(params["positions"], len(texts.values))[0].sum(), len(texts.values)

    grad = jax.jit(lambda batch: ox.clipped_grad(loss, 1.0, has_aux=True)(PARAMS, batch)[1])
    assert ox.reveal(grad(all_in_one_batch([[1], [2, 3]], 2)))[:2].tolist() == [rows, rows]


def test_another_error_of_the_loss_is_not_taken_for_a_long_text():
    grad = ox.clipped_grad(lambda params, texts: params["typo"], 1.0)
    with pytest.raises(KeyError, match="typo"):
        grad(PARAMS, all_in_one_batch(TEXTS))
