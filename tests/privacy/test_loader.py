import collections.abc
import tracemalloc

import chex
import jax
import numpy as np
import pytest
from scipy import stats

import optix_ops as ox
from tests.privacy.checked import DATA, PARAMS, Source, make_plan, opened, optimizer, start


def load(data, plan=None, **options):
    plan = plan or make_plan()
    return plan.load(data, optimizer(plan).init(PARAMS), **options)


def test_it_is_a_sequence():
    batches = start()[1]
    assert isinstance(batches, collections.abc.Sequence)
    assert len(batches) == 4
    chex.assert_trees_all_equal(list(batches[1::2]), [batches[np.int64(1)], batches[-1]])
    with pytest.raises(IndexError, match="there are 4 batches"):
        batches[4]
    assert {len(x) for i in range(4) for x in jax.tree.leaves(batches[i])} == {32}


def test_batches_are_independent_poisson_samples_of_one_shape():
    batches = load(np.arange(60), make_plan(steps=2000), multiple_of=7)
    chosen = np.zeros((2000, 60), bool)
    for row, (data, mask) in zip(chosen, map(opened, batches), strict=True):
        row[data[mask]] = True
        assert (row.sum(), len(mask)) == (mask.sum(), 35)
    assert chosen.sum(1).mean() == pytest.approx(12, abs=0.25)
    assert chosen.sum(1).var() == pytest.approx(60 * 0.2 * 0.8, rel=0.1)
    assert stats.kstest((chosen.sum(0) - 400) / np.sqrt(320), "norm").pvalue > 0.01
    for one, other in [(chosen[1:], chosen[:-1]), (chosen[:, 1:], chosen[:, :-1])]:
        assert (one & other).mean() == pytest.approx(0.04, rel=0.05)


def test_a_batch_is_cut_at_the_limit_that_is_accounted_for_and_not_at_its_padded_size(monkeypatch):
    monkeypatch.setattr("optix_ops._privacy._schemes._poisson.batch_limit", lambda *_: 10)
    plan = make_plan(steps=30)
    assert max(opened(batch)[1].sum() for batch in load(DATA, plan, multiple_of=32)) == 10
    monkeypatch.undo()
    # Another plan goes on with the limit that the run has had, and counts it.
    state, other = optimizer(plan).init(PARAMS), make_plan(steps=30)
    assert max(opened(batch)[1].sum() for batch in other.load(DATA, state)) == 10
    assert "at most 10." in other.report(state)
    assert other.epsilon == plan.epsilon > 1.5 * make_plan(steps=30).epsilon


def test_every_word_of_the_secret_changes_the_batch():
    settings, secrets = make_plan()._settings, np.eye(9, 8, dtype=np.uint32)
    samples = [settings.scheme_of(settings.terms).sample(secret, None, 0) for secret in secrets]
    assert len(set(map(tuple, samples))) == 9


@pytest.mark.parametrize("size", [10**4, 10**8])
def test_a_batch_needs_the_memory_of_a_batch(size):
    plan = make_plan(num_examples=size, batch_size=1000, delta=1e-9)
    tx, data = optimizer(plan), np.broadcast_to(np.float32(1), (size, 16))
    state = tx.init(PARAMS)
    tracemalloc.start()
    batch = plan.load(data, state)[3]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 8 * ox.reveal(batch.data).nbytes
    assert abs(ox.reveal(batch.data)[:, 0].sum() - 1000) < 4 * 32


def test_a_source_is_read_only_for_the_rows_of_the_batch_that_is_asked_for():
    source = Source()
    batches = load(source)
    source.read.clear()
    (x, _), mask = opened(batches[2])
    np.testing.assert_array_equal(x[mask], DATA[0][source.read])


def test_an_index_error_of_the_source_does_not_end_the_run_in_silence():
    class Short(Source):
        def __getitem__(self, i):
            return DATA[0][:5][i]

    with pytest.raises(IndexError):
        list(load(Short()))


def test_no_repr_holds_a_secret_or_the_data():
    batches = start()[1]
    assert repr(batches) == "<batches of 32 rows, for the steps in range(0, 4)>"
    assert repr(batches[0]) == "Batch(data of the shapes ((32, 6), (32, 4)))"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA[0][:59], r"must have 60 rows, as num_examples says.*: 59"),
        (jax.numpy.zeros(61), "must have 60 rows.*: 61"),
        ({"x": DATA[0], "y": DATA[1][:50]}, "'x': 60, 'y': 50"),
        ((DATA[0], 3.0), "'1': None"),
        (list(range(59)), "a list of 59 items"),
        (iter(DATA[0]), "__len__ and __getitem__"),
        (None, "must have 60 rows"),
        (np.array(["a"] * 60), "only numbers"),
        (jax.random.split(jax.random.key(0), 60), "only numbers"),
        (["a"] * 60, "only numbers"),
        ([np.zeros(i % 2) for i in range(60)], "differ in the shape"),
        (ox.ragged.Ragged(np.zeros(60), (np.full(30, 2),)), "must have 60 rows"),
    ],
    ids=range(12),
)
def test_bad_data(data, message):
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan.load: .*{message}"):
        load(data)[0]


def test_bad_states():
    plan, state = make_plan(), start()[0]
    with pytest.raises(TypeError, match="Restore it first"):
        plan.load(DATA, jax.eval_shape(lambda: state))
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(plan.epsilon_spent)(state)
    with pytest.raises(ValueError, match="multiple_of must be"):
        plan.load(DATA, state, multiple_of=0)
