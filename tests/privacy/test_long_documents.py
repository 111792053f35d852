"""Documents that are far longer than the rest: batches stay small, and gradients right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox
from optix_ops._privacy._loading._data import Data

RNG = np.random.default_rng(0)
W = np.float32([0.3, -0.2])
BOUND = 1e4  # Nothing is clipped, so that a wrong length shows.
# Words in each sentence. Two outliers have one size, and the last takes its own for its sentences.
SIZES = [[3, 2], [1500, 0, 20], [], [7], [2000], *[[4, 1]] * 90, [1] * 900]
DOCS = [[RNG.uniform(size=(n, 2)).astype("f") for n in sizes] for sizes in SIZES]
XS = ox.ragged.pack(DOCS)


def load(data, count, batch_size=None, steps=1, people=None, **unit):
    plan = ox.PrivacyPlan(
        noise_multiplier=1.0,
        delta=1e-5,
        clip_norm=BOUND,
        steps=steps,
        batch_size=batch_size or count,
        **unit or {"num_examples": count},
    )
    state = plan.optimizer(optax.sgd(0.1), key=0).init(W)
    return plan.load(data, state, **{} if people is None else {"people": people})


@functools.cache
def whole():
    return load(XS, len(DOCS))[0]


def loss(w, xs):
    """Tells every word's sentence, and the number of sentences."""
    return jnp.sum(ox.ragged.pool(ox.ragged.pool(xs, "sqrt"), "sqrt") @ w)


def gradient_of(doc):
    sentences = [x.astype(float).sum(0) / np.sqrt(max(len(x), 1)) for x in doc]
    return sum(sentences, np.zeros(2)) / np.sqrt(max(len(doc), 1))


GRAD = jax.jit(ox.clipped_value_and_grad(loss, BOUND))
GRADIENTS = np.array([gradient_of(doc) for doc in DOCS])


def assert_is_the_loop(result, gradients=GRADIENTS):
    losses, clipped = jax.device_get(ox.reveal(result))
    np.testing.assert_allclose(clipped.value, gradients.sum(0), 1e-5)
    np.testing.assert_allclose(losses[: len(gradients)], gradients @ W, 1e-4, 1e-6)
    assert not losses[len(gradients) :].any()


def bytes_of(tree):
    return sum(x.nbytes for x in jax.tree.leaves(tree))


def flat(lengths):
    return ox.ragged.Ragged(np.ones(sum(lengths), np.int32), (np.array(lengths),))


def embedded(table, xs):
    return jnp.sum(ox.ragged.pool(xs.map(lambda words: jnp.tanh(table[words])), "mean"))


def temporary_bytes(step, *arguments):
    return jax.jit(step).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.slow
def test_a_batch_and_its_step_take_memory_in_proportion_to_its_rows():
    batches = load(flat([200_000] + [20] * 999), 1000, batch_size=500, steps=8)
    by_size = {bytes_of(batch): batch for batch in batches}
    assert len(by_size) == 2
    table = np.ones((2, 8), "f")
    for size, words in zip(sorted(by_size), [10_000, 210_000], strict=True):
        assert size < 4 * 4 * words
        grad = ox.clipped_grad(embedded, 1.0, microbatch_size=64)
        assert temporary_bytes(grad, table, by_size[size]) < 8 * table[0].nbytes * words


@pytest.mark.slow
@pytest.mark.parametrize("through", ["concrete", "traced", "people", "map"])
def test_every_way_in_takes_memory_in_proportion_to_the_rows(through):
    xs, table = flat([16_000] + [20] * 799), np.ones((2, 8), "f")
    grad = ox.clipped_grad(embedded, 1.0)
    if through == "concrete":
        found = temporary_bytes(lambda table: grad(table, xs), table)
    elif through == "traced":
        found = temporary_bytes(grad, table, xs)
    elif through == "people":
        [batch] = load(xs, 8, people=np.arange(800) // 100, num_people=8, rows_per_person=100)
        found = temporary_bytes(grad, table, batch)
    else:
        [batch] = load(xs, 800)
        found = temporary_bytes(
            lambda b: b.map(lambda xs: xs.map(jnp.array(table).__getitem__)), batch
        )
    # In rows as wide as the longest document, the words alone would take 52 MB.
    assert found < 8 * table[0].nbytes * 32_000


@pytest.mark.slow
def test_outliers_have_the_gradients_of_a_loop_in_any_order_of_the_rows():
    assert_is_the_loop(GRAD(W, whole()))
    losses, clipped = ox.reveal(GRAD(W, jax.tree.map(lambda x: x[::-1], whole())))
    assert_is_the_loop((losses[::-1], clipped))


def test_the_receipt_covers_every_array_of_an_outlier_in_rows_of_padding_too():
    [batch] = load(flat([5000, 3, 3]), 3)
    assert not ox.reveal(batch.mask)[-1]
    parts = batch._rows.parts()
    for i in range(len(jax.tree.leaves(batch.data.spill))):
        edited = jax.tree.map(np.copy, batch)
        jax.tree.leaves(ox.reveal(edited.data).spill)[i][-1:] += 1
        assert (edited._rows.parts() != parts).any()


@pytest.mark.parametrize(
    "change",
    [lambda x: x[:40], lambda x: x[1::2], lambda x: np.concatenate([x, np.zeros_like(x)])],
)
@pytest.mark.parametrize("use", [lambda b: GRAD(W, b), lambda b: b.map(lambda xs: xs)])
def test_a_batch_with_an_outlier_cannot_be_cut(change, use):
    with pytest.raises(ValueError, match=r"far longer than the rest.*microbatch_size"):
        use(jax.tree.map(change, whole()))


def test_the_rows_of_several_processes_join_to_the_batch():
    data = Data.parse((XS, np.arange(len(DOCS))), len(DOCS), "num_examples")
    indices = np.array([0, 1, 4, 3, 5, 6, -1, -1])
    parts = [data.read(indices, slice(i, i + 2)) for i in range(0, 8, 2)]
    assert len({tuple(map(np.shape, jax.tree.leaves(part))) for part in parts}) == 1
    joined = jax.tree.map(lambda *x: np.concatenate(x), *parts)
    jax.tree.map(np.testing.assert_array_equal, joined, data.read(indices))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("lengths", "most"),
    [
        (np.minimum(RNG.lognormal(5.2, 0.75, 5000), 2500), 1),  # About those of film reviews.
        (RNG.choice([20, 5000], 500), 1),
        (20 * (1 + RNG.pareto(1.0, 5000)), 6),
    ],
)
def test_a_run_has_few_shapes_of_batch(lengths, most):
    batches = load(flat(lengths.astype(int)), len(lengths), batch_size=32, steps=150)
    shapes = {(jax.tree.structure(b), *map(np.shape, jax.tree.leaves(b))) for b in batches}
    assert len(shapes) <= most


@pytest.mark.slow
def test_no_outlier_changes_what_the_loss_gets_of_another_document():
    """A document of 600 words is an outlier among short ones, and not among its like."""

    def prying(w, xs):
        weights = np.arange(len(xs.values)) + xs.lengths.limits[0][0]
        return w.sum() * (xs.values @ weights)

    norms = jax.jit(ox.clipped_grad(prying, BOUND, check_loss=False).norms)

    def of_first(others):
        [batch] = load(flat([600, *others]), 1 + len(others))
        return ox.reveal(norms(W, batch))[0], batch.data.spill is not None

    (spilled, is_spilled), (kept, is_too) = of_first([3000, *[9] * 60]), of_first([700])
    assert is_spilled
    assert not is_too
    assert spilled == kept


@pytest.mark.slow
def test_a_person_gives_the_mean_of_their_documents_of_which_some_are_outliers():
    # One person has two outliers of different sizes, and the smaller lies before another's.
    people = np.array([0, 0, 1, 1, 2, *np.arange(90) // 3 + 3, 0])
    [batch] = load(XS, 33, people=people, num_people=33, rows_per_person=3)
    grad = ox.clipped_grad(lambda w, xs: loss(w, xs) + xs.values.sum(0) @ w / 1000, BOUND)
    gradients = GRADIENTS + [sum((x.sum(0) for x in doc), np.zeros(2)) / 1000 for doc in DOCS]
    wanted = sum(gradients[people == p].mean(0) for p in range(33))
    np.testing.assert_allclose(jax.jit(grad)(W, batch).value, wanted, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("unit", [{}, {"num_people": 2, "rows_per_person": 40}])
def test_each_outlier_has_draws_of_its_own(unit):
    def noisy(w, xs):
        return w.sum(), jax.random.uniform(jax.random.key(0), (len(xs),)).sum()

    people = np.arange(80) // 40 if unit else None
    [batch] = load(flat([2000, 2000, *[3] * 78]), 2 if unit else 80, people=people, **unit)
    assert batch.data.spill is not None
    _, draws = jax.jit(ox.clipped_grad(noisy, BOUND, has_aux=True))(W, batch)
    assert len(set(np.asarray(ox.reveal(draws))[ox.reveal(batch.mask)])) == 80


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_with_outliers_is_sharded_as_any_other(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    assert_is_the_loop(GRAD(W, jax.device_put(whole(), NamedSharding(mesh, PartitionSpec("data")))))


@pytest.mark.slow
@pytest.mark.parametrize("is_traced", [False, True])
def test_a_ragged_with_outliers_needs_no_plan(is_traced):
    mask = np.arange(len(DOCS)) != 1
    grad = functools.partial(ox.clipped_value_and_grad(loss, BOUND), mask=mask)
    result = jax.jit(grad)(W, XS) if is_traced else jax.jit(lambda w: grad(w, XS))(W)
    assert_is_the_loop(result, GRADIENTS * mask[:, None])


@pytest.mark.slow
def test_map_takes_outliers_to_rows_and_to_outliers():
    def f(xs):
        return xs.map(lambda x: 2 * x), ox.ragged.pool(ox.ragged.pool(xs, "sqrt"), "sqrt")

    batch = jax.jit(lambda batch: batch.map(f))(jax.tree.map(lambda x: x[::-1], whole()))
    batch = jax.tree.map(lambda x: np.asarray(x)[::-1], batch)
    np.testing.assert_allclose(ox.reveal(batch.data[1])[: len(DOCS)], GRADIENTS, 1e-5)
    np.testing.assert_array_equal(batch._rows.parts(), whole()._rows.parts())
    grad = ox.clipped_value_and_grad(lambda w, batch: loss(w, batch[0]), BOUND)
    assert_is_the_loop(jax.jit(grad)(W, batch), 2 * GRADIENTS)


@pytest.mark.slow
def test_diagnose_and_explain_take_outliers():
    grad, [batch] = ox.clipped_grad(embedded, BOUND), load(flat([3, 2000, 5]), 3)
    found = grad.diagnose(jnp.ones((2, 1)), batch)
    assert (found.examples, found.loss, found.gradient) == (3, "sum", "sum")
    assert grad.explain(jnp.ones((2, 1)), batch).examples == 1
