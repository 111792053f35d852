"""A `Ragged` through `plan.load` and the clipped gradient, with a document as the example."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import optix_ops as ox

# The last has few words, but too many sentences for the smallest size.
SIZES = [[3, 2], [], [40, 0, 9], [1], [30, 30, 30], [7], [5, 6, 7], [20, 14], [2], [1] * 9]
RNG = np.random.default_rng(0)
DOCS = [[RNG.normal(size=(n, 3)).astype("f") for n in sizes] for sizes in SIZES]
LABELS, IDS, W = RNG.normal(size=10).astype("f"), np.arange(10), np.float32([0.3, -0.2, 0.5])
BOUND = 2.0
TOLERANCE = 5e-5  # Clipping leaves a margin for rounding of some 1e-5 of the bound.


def make_plan(**options):
    options = options or {"num_examples": 10, "batch_size": 6}
    return ox.PrivacyPlan(
        noise_multiplier=1.0, delta=1e-5, clip_norm=BOUND, **{"steps": 3} | options
    )


def load(data, plan=None, **options):
    plan = plan or make_plan()
    return plan.load(data, plan.optimizer(optax.sgd(0.1), key=0).init(W), **options)


def whole(data, count=10):
    """One batch that holds all examples."""
    return load(data, make_plan(num_examples=count, batch_size=count))[0]


def loss(w, batch):
    xs, labels, _ = batch
    return jnp.mean((ox.ragged.pool(xs, "sum", level=0) @ w - labels) ** 2)


def recurrent_loss(w, batch):
    xs, labels, _ = batch
    sentences, _ = ox.ragged.scan(lambda h, x: (0.5 * h + x, None), 0.0, xs.map(lambda x: x @ w))
    return jnp.mean((ox.ragged.pool(sentences, "sum") - labels) ** 2)


def gradient_of(i, w=W, decay=1.0):
    features = sum((decay ** np.arange(len(x))[::-1] @ x for x in DOCS[i]), np.zeros(3))
    return 2 * (features @ w - LABELS[i]) * features


def clipped_sum(gradients):
    return sum(g * BOUND / max(BOUND, np.linalg.norm(g)) for g in gradients)


def assert_is_the_loop(clipped, batch, w=W, decay=1.0):
    ids = np.asarray(ox.reveal(batch.data[2]))[np.asarray(ox.reveal(batch.mask))]
    wanted = clipped_sum(gradient_of(i, np.asarray(w), decay) for i in ids)
    np.testing.assert_allclose(clipped.value, wanted, rtol=0, atol=TOLERANCE)


DATA = ox.ragged.pack(DOCS), LABELS, IDS


@pytest.mark.slow
def test_a_run_takes_every_step_on_the_sum_of_a_loop_over_documents():
    plan, traces = make_plan(), []
    tx = plan.optimizer(optax.sgd(0.1), key=0)
    grad = plan.clipped_grad(recurrent_loss, microbatch_size=2)

    @jax.jit
    def step(w, state, batch):
        traces.append(None)
        clipped = grad(w, batch)
        updates, state = tx.update(clipped, state)
        return w + updates, state, clipped

    w = jnp.asarray(W)
    state = tx.init(w)
    for batch in pickle.loads(pickle.dumps(plan.load(DATA, state))):
        new, state, clipped = step(w, state, batch)
        assert_is_the_loop(clipped, batch, w, decay=0.5)
        w = new
    assert len(traces) == 1
    assert plan.epsilon_spent(state) == plan.epsilon


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_batch_of_documents_is_sharded_as_any_other(kind):
    mesh = jax.make_mesh((4,), ("data",), axis_types=(kind,))
    batch = jax.device_put(whole(DATA), NamedSharding(mesh, PartitionSpec("data")))
    assert_is_the_loop(jax.jit(ox.clipped_grad(loss, BOUND, microbatch_size=4))(W, batch), batch)


TOTAL = jax.jit(ox.clipped_grad(lambda w, xs: w.sum() * xs.values.sum(), BOUND))


def prying(w, xs):
    """Depends on all that a loss can see: the padding, the shapes and the limits."""
    shapes = sum(x.size for x in jax.tree.leaves(xs)) + sum(map(sum, xs.lengths.limits))
    return (xs.values @ w + 1).mean() * shapes + xs.lengths[1].sum() * w[0]


@pytest.mark.sweep
@pytest.mark.parametrize("through", ["load", "map", "grad", "traced"])
def test_no_document_changes_the_gradient_of_another(through):
    norms = ox.clipped_grad(prying, BOUND, check_loss=False).norms

    def of_first(docs, **options):
        xs = ox.ragged.pack(docs, **options)
        if through == "grad":
            return jax.jit(lambda: norms(W, xs))()[:3]
        if through == "traced":
            return jax.jit(norms)(W, xs)[:3]
        batch = whole(xs, len(docs))
        if through == "map":
            batch = jax.jit(lambda b: b.map(lambda xs: xs.map(lambda x: x * len(x))))(batch)
        return ox.reveal(jax.jit(norms)(W, batch))[:3]

    others = [np.full((100, 3), np.nan, "f")]
    np.testing.assert_allclose(of_first([*DOCS[:3], others], shards=2), of_first(DOCS[:3]), 1e-6)


def test_no_document_changes_the_dropout_of_another():
    def noisy(w, xs, key):
        # Tracing finds which arrays are raw keys, and must not do so at the longest one's size.
        return w.sum(), jax.random.uniform(key, (32,)).sum() if len(xs.values) == 32 else 0.0

    def draws(last):
        grad = ox.clipped_grad(noisy, BOUND, has_aux=True)
        batch = whole(ox.ragged.pack([[1.0], [1.0], last]), 3)
        return ox.reveal(jax.jit(grad)(W, batch, jax.random.PRNGKey(0))[1])

    short, long = draws([1.0])[:2], draws([1.0] * 40)[:2]
    assert short[0] != short[1]
    np.testing.assert_array_equal(short, long)


@pytest.mark.parametrize("mistake", ["none", "a chunk is lost", "the longest is shortened"])
def test_the_optimizer_takes_a_batch_of_documents_only_whole(mistake):
    plan = make_plan(num_examples=2, batch_size=2)
    tx = plan.optimizer(optax.sgd(0.1), key=0)
    state = tx.init(W)
    batch = jax.tree.map(np.copy, plan.load(ox.ragged.pack([[1.0], [2.0] * 40]), state)[0])
    if mistake == "the longest is shortened":
        ox.reveal(batch.data.size)[:] = 32
    chunks = [jax.tree.map(lambda x, i=i: x[i::2], batch) for i in range(2)]
    grads = [TOTAL(W, chunk) for chunk in chunks[mistake == "a chunk is lost" :]]
    total = jax.tree.map(lambda *parts: sum(parts[1:], parts[0]), *grads)
    if mistake == "none":
        assert plan.epsilon_spent(tx.update(total, state)[1]) > 0
    else:
        with pytest.raises(ValueError, match="not that of exactly this step's batch"):
            tx.update(total, state)


def test_the_loss_gets_each_document_in_arrays_of_its_own_size():
    def rows(w, batch):
        return w.sum(), len(batch[0].values)

    _, sizes = jax.jit(ox.clipped_grad(rows, BOUND, has_aux=True))(W, whole(DATA))
    assert ox.reveal(sizes).tolist() == [32, 32, 64, 32, 128, 32, 32, 64, 32, 64, 0, 0]


@pytest.mark.slow
def test_a_ragged_needs_no_plan_and_takes_a_mask():
    mask = IDS % 3 > 0
    clipped = jax.jit(ox.clipped_grad(loss, BOUND))(W, DATA, mask=mask)
    np.testing.assert_allclose(
        clipped.value, clipped_sum(map(gradient_of, IDS[mask])), 0, TOLERANCE
    )


@pytest.mark.slow
def test_a_person_gives_the_mean_of_their_documents():
    people = np.array([0, 0, 1, 2, 2, 2, 3, 1, 3, 0])
    plan = make_plan(num_people=4, rows_per_person=3, batch_size=4)
    clipped = jax.jit(plan.clipped_grad(loss))(W, load(DATA, plan, people=people)[0])
    means = [np.mean([gradient_of(i) for i in IDS[people == p]], 0) for p in range(4)]
    np.testing.assert_allclose(clipped.value, clipped_sum(means), 0, TOLERANCE)


def test_two_raggeds_of_an_example_share_the_larger_size():
    def totals(w, batch):
        return w.sum(), [ox.ragged.pool(xs, "sum")[0] for xs in batch]

    pair = tuple(ox.ragged.pack([[1] * n for n in lengths]) for lengths in ([1, 70], [40, 2]))
    _, sums = jax.jit(ox.clipped_grad(totals, BOUND, has_aux=True))(W, whole(pair, 2))
    assert [x[:2].tolist() for x in ox.reveal(sums)] == [[1, 70], [40, 2]]


@pytest.mark.slow
def test_map_keeps_the_receipt_and_an_edit_of_the_lengths_does_not():
    def receipt(batch):
        clipped = jax.jit(ox.clipped_grad(lambda w, _: w.sum(), BOUND))(W, batch)
        return clipped.receipt.message.tolist()

    batch = whole(ox.ragged.pack(DOCS[:2]), 2)
    pooled = batch.map(lambda data: ox.ragged.pool(data, "sum"))
    wanted = [sum((x.sum(0) for x in doc), np.zeros(3)) for doc in DOCS[:2]]
    np.testing.assert_allclose(ox.reveal(pooled.data.values).sum(1)[:2], wanted, atol=1e-6)
    edited = jax.tree.map(np.copy, batch)
    ox.reveal(edited.data.lengths[1])[0, 0] -= 1
    assert receipt(pooled) == receipt(batch) != receipt(edited)


@pytest.mark.slow
def test_diagnose_and_explain_take_documents():
    grad, batch = ox.clipped_grad(loss, BOUND), whole(jax.tree.map(np.asarray, DATA))
    found = grad.diagnose(W, batch)
    assert (found.examples, found.loss, found.gradient) == (10, "mean", "mean")
    assert list(grad.explain(W, batch).leaves) == ["<root>"]


def test_a_batch_with_no_document_adds_nothing():
    plan = make_plan(num_examples=10, batch_size=1, steps=20)
    state = plan.optimizer(optax.sgd(0.1), key=3).init(W)
    batch = min(plan.load(DATA[0], state), key=lambda batch: ox.reveal(batch.mask).sum())
    assert not ox.reveal(batch.mask).any()
    assert not jax.jit(plan.clipped_grad(prying, check_loss=False))(W, batch).value.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: load(ox.ragged.pack(DOCS[:9])), "PrivacyPlan.load: .* must have 10 rows"),
        (lambda: whole(DATA[0]).map(lambda xs: xs.values[None]), "one shape for documents"),
        (
            lambda: whole(DATA[0]).map(lambda xs: ox.ragged.Ragged(np.ones(2), (np.ones(2, int),))),
            "must be one document",
        ),
        (
            functools.partial(
                jax.eval_shape,
                ox.clipped_grad(lambda w, xs: (w.sum(), xs.values), BOUND, has_aux=True),
                W,
                DATA[0],
            ),
            "aux of the loss must have one shape",
        ),
    ],
)
def test_what_cannot_work_raises(call, message):
    with pytest.raises(ValueError, match=message):
        call()
