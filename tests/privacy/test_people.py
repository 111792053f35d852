import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from scipy import stats

import optix_ops as ox
from tests.privacy.checked import (
    DATA,
    GRAD,
    KEY,
    PARAMS,
    REFUSED,
    add,
    loss,
    make_plan,
    opened,
    optimizer,
    rows,
    train,
)
from tests.privacy.reference import assert_close, clipped_sum, norm, normal, wide

COUNTS = [1, 1, 2, 3, 4, 4, 5, 40]
PEOPLE = np.random.default_rng(0).permutation(np.repeat(np.arange(8), COUNTS))


def plan_of_people(**changes):
    settings = {"num_examples": None, "num_people": 8, "rows_per_person": 4, "batch_size": 8}
    return make_plan(**settings | changes)


def load(data=DATA, people=PEOPLE, **changes):
    plan = plan_of_people(**changes)
    return plan.load(data, optimizer(plan).init(PARAMS), people=people)


@pytest.mark.sweep
@pytest.mark.parametrize(("microbatch_size", "width"), [(None, 4), (3, 6)])
def test_the_mean_of_a_persons_gradients_is_clipped_as_one(microbatch_size, width):
    batch, means, losses = load(rows_per_person=width)[0], [], []
    data, masks = opened(batch)
    for x, y, mask in zip(*map(wide, data), masks, strict=True):
        slopes = (x @ PARAMS["w"] + PARAMS["b"] - y)[mask]
        means.append([slopes.mean(0)[None], x[mask].T @ slopes / mask.sum()])
        losses.append(np.mean(np.sum(slopes**2, 1)) / 2)
    norms = list(map(norm, means))
    grad = ox.clipped_value_and_grad(
        # On a row of padding, which is zeros, the root's gradient is NaN.
        lambda p, b: (loss(p, b) + 0 * jnp.linalg.norm(b[0] @ p["w"], axis=1).mean(), b[0][0, 0]),
        np.median(norms),
        has_aux=True,
        microbatch_size=microbatch_size,
    )
    (actual, aux), sums = ox.reveal(jax.jit(grad)(PARAMS, batch))
    assert_close([x.value for x in sums.values()], clipped_sum(means, np.median(norms)), 1e-4)
    np.testing.assert_allclose(actual, losses, 1e-5)
    np.testing.assert_array_equal(aux, data[0][..., 0])
    np.testing.assert_allclose(ox.reveal(jax.jit(grad.norms)(PARAMS, batch)), norms, 1e-4)


@pytest.mark.sweep
@pytest.mark.parametrize("size", [1, 1e15, np.nan])
def test_all_of_one_persons_rows_move_the_sum_by_at_most_the_bound(size):
    data = tuple(np.where(PEOPLE[:, None] == 7, size * x, x) for x in DATA)
    without = load(
        (DATA[0][PEOPLE != 7], DATA[1][PEOPLE != 7]),
        PEOPLE[PEOPLE != 7],
        num_people=7,
        batch_size=7,
        rows_per_person=5,
    )
    grad = jax.jit(ox.clipped_grad(loss, 1.0))
    both = [grad(PARAMS, batches[0]) for batches in (load(data, rows_per_person=5), without)]
    moved = norm(both[0][name].value - both[1][name].value for name in PARAMS)
    assert moved == pytest.approx(0 if np.isnan(size) else 1, abs=1e-4)
    assert moved <= 1 + 1e-6


@pytest.mark.slow
def test_people_are_sampled_and_give_all_their_rows_or_a_fresh_uniform_subset():
    taken, given = np.zeros(8), np.zeros(60)
    pairs = np.zeros((60, 60))
    for batch in load(np.arange(60), batch_size=4, steps=2000):
        assert batch.data.shape == batch.mask.shape == (8, 4)
        lines = [line[mask] for line, mask in zip(*opened(batch), strict=True) if mask.any()]
        assert len({PEOPLE[line[0]] for line in lines}) == len(lines)
        for line in lines:
            [person] = set(PEOPLE[line])
            assert len(set(line)) == len(line) == min(COUNTS[person], 4)
            taken[person] += 1
            given[line] += 1
            pairs[np.ix_(line, line)] += 1
    assert np.all(abs(taken - 1000) < 4 * np.sqrt(500))
    for person in 6, 7:
        assert stats.chisquare(given[person == PEOPLE]).pvalue > 0.01
    assert stats.chisquare(pairs[PEOPLE == 7][:, PEOPLE == 7][np.triu_indices(40, 1)]).pvalue > 0.01


def test_with_bands_under_strict_dtype_promotion():
    plan = plan_of_people(batch_size=4, bands=2, rows_per_person=6)
    tx, grad = optimizer(plan), plan.clipped_grad(loss)
    with jax.numpy_dtype_promotion("strict"):
        state = tx.init(PARAMS)
        batch = plan.load(DATA, state, people=PEOPLE)[0]
        updates, _ = jax.eval_shape(lambda batch: tx.update(grad(PARAMS, batch), state), batch)
    chex.assert_trees_all_equal_shapes_and_dtypes(updates, PARAMS)


def test_each_row_has_its_own_draws():
    grad = ox.clipped_grad(lambda w, x, key: (w * 0, jax.random.uniform(key)), 1.0, has_aux=True)
    batch = load()[0]
    draws, mask = ox.reveal((grad(jnp.zeros(()), batch, KEY)[1], batch.mask))
    assert len(set(draws[mask].tolist())) == mask.sum()


@pytest.mark.slow
def test_with_bands_in_chunks_on_a_mesh_and_through_a_pickle():
    plan = plan_of_people(batch_size=4, bands=2)
    tx, names = optimizer(plan), [f"person {i}" for i in PEOPLE]
    state, update = tx.init(PARAMS), jax.jit(tx.update)
    first = plan_of_people(batch_size=4, bands=2).load(DATA, state, people=PEOPLE)
    expected = train(first, state, update=update)[0]
    batches = pickle.loads(pickle.dumps(plan.load(DATA, state, people=names)))
    sharding = NamedSharding(jax.make_mesh((2,), ("data",)), PartitionSpec("data"))

    def grad(params, batch):
        batch = batch.map(lambda data: data)
        chunks = [jax.device_put(rows(batch, slice(i, None, 2)), sharding) for i in (0, 1)]
        return jax.device_get(add(*(GRAD(jax.device_get(params), chunk) for chunk in chunks)))

    params, state = train(batches, state, grad=grad, update=update)
    chex.assert_trees_all_close(params, expected, atol=1e-6)
    assert plan.epsilon_spent(state) == make_plan(num_examples=8, batch_size=4, bands=2).epsilon
    assert "one person, with all their rows" in plan.report(state)
    assert "at most 4 of each person's rows" in plan.report(state)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x[:, :2] if x.shape[1:2] == (4,) else x,
        lambda x: np.roll(x.reshape(32, -1), 2, 0).reshape(x.shape) if x.dtype == "f" else x,
    ],
    ids=["half of the rows", "rows moved between people"],
)
def test_a_batch_whose_people_are_taken_apart_is_refused(change):
    tx = optimizer(plan_of_people())
    with pytest.raises(REFUSED, match="altered"):
        tx.update(GRAD(PARAMS, jax.tree.map(change, load()[0])), tx.init(PARAMS))


def test_a_person_stays_on_the_fast_path_and_can_be_diagnosed():
    batch, w = load(normal(60, 64))[0], normal(64, 64)
    grad = ox.clipped_grad(lambda w, x: jnp.mean(jnp.tanh(x @ w)), 1.0)
    assert grad.explain(w, batch).leaves["<root>"][1:3] == ("factors", "64x64 from 4 rows")
    found = grad.diagnose(w, batch)
    assert (found.examples, found.gradient) == (8, "mean")


def changed(ids, value):
    return [value if i == 3 else x for i, x in enumerate(ids)]


@pytest.mark.parametrize(
    ("people", "message"),
    [
        (None, "needs people="),
        (PEOPLE[:59], "must have 59 rows, as the length of people says"),
        (PEOPLE % 7, "7 distinct ids, but the plan has num_people=8"),
        (PEOPLE[:, None], "one id for each row"),
        (PEOPLE > 2, "integers or strings"),
        (changed(PEOPLE, None), "row 3 is missing"),
        (np.array(changed(PEOPLE, np.nan)), "row 3 is missing"),
        (changed(map(str, PEOPLE), np.nan), "row 3 is missing"),
        (np.array(changed(map(str, PEOPLE), "")), "row 3 is missing"),
        (changed(PEOPLE, "7"), "row 3 .* another kind"),
        (np.ma.masked_array(PEOPLE, np.arange(60) == 3), "row 3 is missing"),
    ],
    ids=range(11),
)
def test_bad_ids(people, message):
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan.load: .*{message}"):
        load(people=people)


def test_a_plan_of_examples_takes_no_people_and_no_state_of_people():
    plan = make_plan(num_examples=8, batch_size=8)
    with pytest.raises(ValueError, match="protects single examples"):
        plan.load(np.zeros(8), optimizer(plan).init(PARAMS), people=np.arange(8))
    with pytest.raises(ValueError, match="rows_per_person=4 where this plan has 0"):
        plan.epsilon_spent(optimizer(plan_of_people()).init(PARAMS))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_examples": 60}, "exactly one of num_examples and num_people"),
        ({"rows_per_person": None}, "rows_per_person must be an integer"),
        ({"num_people": None, "num_examples": 60}, "rows_per_person goes with num_people"),
        ({"batch_size": 9}, "batch_size must be at most num_people=8"),
    ],
)
def test_bad_plans(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        plan_of_people(**changes)
