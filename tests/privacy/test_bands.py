"""Correlated noise, seen from outside: from the updates and the batches alone."""

import functools
import itertools

import chex
import dp_accounting as dp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import linalg, stats

import optix_ops as ox
from tests.optimizers.checkpoints import round_trips
from tests.privacy import checked
from tests.privacy.checked import DATA, GRAD, PARAMS, REFUSED, optimizer, train
from tests.privacy.reference import assert_independent, seeded_system, wide

make_plan = functools.partial(checked.make_plan, runs=1)
BANDED = {"bands": 3, "steps": 7}
UPDATE = jax.jit(optimizer(make_plan(**BANDED)).update)
SMALL = {"a": np.zeros(100, "f"), "b": np.zeros((10, 10), "f")}


@functools.cache
def step_on_no_gradient(num_examples, batch_size, bands):
    plan = make_plan(num_examples=num_examples, batch_size=batch_size, bands=bands)
    tx = plan.optimizer(optax.identity())
    grad = plan.clipped_grad(lambda p, x: sum(0 * w.real.sum() for w in jax.tree.leaves(p)))
    return jax.jit(lambda params, state, batch: tx.update(grad(params, batch), state))


def steps_of(plan, params, state, count=None):
    """The update and the state after each step of one `load`."""
    step = step_on_no_gradient(plan.num_examples, plan.batch_size, plan.bands)
    for batch in plan.load(np.zeros(plan.num_examples), state)[:count]:
        update, state = step(params, state, batch)
        yield update, state


def noise_of(*loads, params=SMALL, key=0):
    """For each leaf, a row of each step's noise on the sum. A load is a plan and a count."""
    first = loads[0][0]
    with seeded_system(0):
        state, history = first.optimizer(optax.identity(), key=key).init(params), []
        for plan, count in loads:
            updates, states = zip(*steps_of(plan, params, state, count), strict=True)
            state, history = states[-1], [*history, *updates]
    return jax.tree.map(lambda *xs: first.batch_size * wide(xs).reshape(len(xs), -1), *history)


def assert_follows_the_recursion(bands, counts, tolerance=1e-5, **options):
    """The fresh noise is that of a plain run with the same secrets. Each load starts from zero."""
    plain, banded = make_plan(steps=7), make_plan(bands=bands, steps=7)
    fresh, actual = (noise_of(*[(p, n) for n in counts], **options) for p in (plain, banded))
    strategy = linalg.block_diag(*[toeplitz(coefficients(banded), n) for n in counts])
    expected = jax.tree.map(lambda w: np.linalg.solve(strategy, w), fresh)
    assert all(w.real.std() > 1 and (np.isrealobj(w) or w.imag.std() > 1) for w in fresh.values())
    chex.assert_trees_all_close(actual, expected, rtol=0, atol=tolerance)


def strategy_from(noise):
    """The lower triangular matrix that makes the noise independent and standard."""
    return np.linalg.inv(np.linalg.cholesky(np.cov(noise)))


def coefficients(plan):
    return wide(optimizer(plan).init(PARAMS).noise_memory.band_weights) if plan.bands > 1 else [1.0]


def toeplitz(c, steps):
    return linalg.toeplitz(np.pad(c, (0, steps))[:steps], np.zeros(steps))


def prefix_error(c, steps):
    in_sum = linalg.solve_banded((len(c) - 1, 0), np.tile(np.c_[c], steps), np.ones(steps))
    return np.mean(np.cumsum(in_sum**2))


@pytest.mark.sweep
@pytest.mark.parametrize("bands", [3, 5])
def test_the_noise_follows_its_recursion(bands):
    assert_follows_the_recursion(bands, [7])


@pytest.mark.parametrize("key", [None, 0])
def test_each_load_starts_its_correlation_from_zero(key):
    assert_follows_the_recursion(3, [4, 1, 2], key=key)


def test_a_step_starts_from_zero_after_one_of_another_load():
    """Two loaders of one state take turns, so neither can read what the other has stored."""
    plain, banded = make_plan(steps=7, runs=2), make_plan(**BANDED, runs=2)
    noise = []
    for plan in plain, banded:
        with seeded_system(0):
            state = plan.optimizer(optax.identity()).init(SMALL)
            loaders = [plan.load(np.zeros(60), state) for _ in range(2)]
        for t, loader in enumerate(loaders):
            update, state = step_on_no_gradient(60, 12, plan.bands)(SMALL, state, loader[t])
        noise.append(wide(update["a"]))
    np.testing.assert_allclose(noise[1], noise[0] / coefficients(banded)[0], atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtypes", "tolerance"), [(["float64", "complex128"], 1e-13), (["complex64", "float32"], 1e-5)]
)
def test_wide_and_complex_leaves_follow_the_recursion(dtypes, tolerance):
    with jax.enable_x64():
        params = {dtype: np.zeros((3, 5), dtype) for dtype in dtypes}
        assert_follows_the_recursion(3, [7], tolerance, params=params)


@pytest.mark.slow
def test_large_and_wide_sharded_leaves_follow_the_recursion():
    mesh = jax.make_mesh((4,), ("model",), (AxisType.Explicit,))
    with jax.enable_x64(), jax.set_mesh(mesh):
        params = {"large": np.zeros((512, 1024), "f"), "wide": np.zeros((3, 8))}
        params = jax.device_put(params, NamedSharding(mesh, P(None, "model")))
        assert_follows_the_recursion(3, [4], params=params)


def test_a_memory_that_was_restored_on_the_host_gets_the_sharding_of_its_leaf():
    plan, mesh = make_plan(**BANDED), jax.make_mesh((4,), ("model",), (AxisType.Explicit,))
    with jax.set_mesh(mesh):
        w = jax.device_put(np.zeros((512, 1024), "f"), P(None, "model"))
        state = jax.device_get(plan.optimizer(optax.identity()).init(w))
        batch = plan.load(np.zeros(60), state)[0]
        _, state = step_on_no_gradient(60, 12, 3).eval_shape(w, state, batch)
    assert state.noise_memory.past_noise[0].sharding.spec == P(None, None, "model")


def test_past_noise_is_stored_under_pads_that_never_repeat():
    # With these numbers an update is exactly an eighth of the noise.
    plan, stored, noise = make_plan(**BANDED, batch_size=16, runs=2), [], []
    with seeded_system(0):
        first = plan.optimizer(optax.identity()).init(SMALL)
        forks = [list(steps_of(plan, SMALL, first)) for _ in range(2)]
    for t, (update, state) in itertools.chain(*map(enumerate, forks)):
        for z, past in zip(update.values(), state.noise_memory.past_noise, strict=True):
            noise.append(8 * np.ravel(z))
            stored.append(np.ravel(past[t % 2]))
    noise, stored = np.concatenate(noise), np.concatenate(stored)
    pads = noise.view(np.uint32) ^ stored
    # The forks start from one state, so no pad follows from the state either.
    assert len(set(pads.tolist())) == len(pads) == 2 * 7 * 200
    for words in pads, stored:
        for byte in words.view(np.uint8).reshape(-1, 4).T:
            assert stats.chisquare(np.bincount(byte, minlength=256)).pvalue > 0.001
    assert_independent(noise, np.float64(stored.view(np.int32)))


@pytest.mark.slow
def test_a_refused_step_stores_nothing():
    """Its noise would lie under the pad of the step that takes its place."""
    plan = make_plan(**BANDED)
    params, state = run(steps=3)
    grads = GRAD(params, plan.load(DATA, state)[1])
    # Where the state is donated, a refusal cannot raise.
    update = jax.jit(optimizer(plan).update, donate_argnums=1)
    _, refused = update(grads, jax.tree.map(jnp.copy, state), params)
    assert refused.refusal
    chex.assert_trees_all_equal(refused.noise_memory, state.noise_memory)


@pytest.mark.slow
def test_epsilon_follows_from_the_updates_and_the_batches():
    sizes = {"num_examples": 3001, "batch_size": 300, "bands": 3}
    # The run is made longer, by a plan that would have chosen other coefficients.
    first, plan = make_plan(**sizes, steps=3), make_plan(**sizes, steps=11)
    assert abs(coefficients(first) - coefficients(plan)).max() > 0.04
    strategy = strategy_from(noise_of((first, 3), (plan, 8), params=np.zeros(50_000, "f")))
    expected = linalg.block_diag(*(toeplitz(coefficients(first), n) for n in (3, 8)))
    np.testing.assert_allclose(strategy, expected / 2.0, atol=0.01)

    long = make_plan(**sizes, steps=150)
    chosen = np.zeros((150, 3001), bool)
    for row, batch in zip(
        chosen, long.load(np.arange(3001), optimizer(long).init(PARAMS)), strict=True
    ):
        row[ox.reveal(batch.data)[ox.reveal(batch.mask)]] = True
    groups = chosen.reshape(50, 3, 3001).any(0)
    assert (groups.sum(0) == 1).all()
    assert sorted(groups.sum(1)) == [1000, 1000, 1001]
    assert stats.chisquare(np.bincount(groups.argmax(0) * 3 + np.arange(3001) % 3)).pvalue > 0.01

    step = dp.GaussianDpEvent(1 / np.linalg.norm(strategy, axis=0).max())
    event = dp.PoissonSampledDpEvent(chosen.sum(0).mean() / 50, step)
    recomputed = dp.pld.PLDAccountant(value_discretization_interval=1e-3).compose(event, 4)
    assert plan.epsilon == pytest.approx(recomputed.get_epsilon(1e-5), rel=0.02)
    assert plan.dp_event().count == 4
    for words in "zeroed out", "3 bands", "that of 4 steps", "group of 1001", "rate 0.2999 ":
        assert words in plan.report()


@pytest.mark.parametrize(
    ("bands", "steps", "theirs"),
    [(2, 10, 3.605), (16, 100, 7.091), (12, 1172, 57.129), (32, 469, 13.963), (16, 20000, 647.753)],
)
def test_the_error_is_that_of_jax_privacys_best_strategy(bands, steps, theirs):
    """`theirs` is `toeplitz.loss(optimize_banded_toeplitz(steps, bands), steps)` of version 2.0."""
    c = coefficients(make_plan(bands=bands, steps=steps, batch_size=1))
    assert 1 - 1e-6 < np.linalg.norm(c) <= 1
    assert prefix_error(c, steps) <= 1.001 * theirs


@pytest.mark.slow
@pytest.mark.parametrize("epsilon", [0.5, 4.0])
def test_auto_takes_the_bands_with_the_least_error(epsilon):
    settings = {"noise_multiplier": None, "epsilon": epsilon, "steps": 40}
    plans = [make_plan(**settings, bands=bands) for bands in range(1, 6)]
    best = min(plans, key=lambda p: p.noise_multiplier**2 * prefix_error(coefficients(p), 40))
    assert repr(make_plan(**settings, bands="auto")) == repr(best)
    assert 0.99 * epsilon < best.epsilon <= epsilon


def run(params=PARAMS, state=None, steps=None):
    plan = make_plan(**BANDED)
    state = state or optimizer(plan).init(params)
    return train(itertools.islice(plan.load(DATA, state), steps), state, params, update=UPDATE)


@pytest.mark.slow
def test_with_a_key_a_restored_run_goes_on_as_one_that_stayed_in_memory(tmp_path):
    halfway = run(steps=3)
    for restored in round_trips(halfway, run(steps=0), tmp_path):
        chex.assert_trees_all_equal(run(*restored), run(*halfway))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_the_buffers_are_sharded_as_the_parameters_are(kind):
    mesh, expected = jax.make_mesh((4,), ("model",), (kind,)), jax.device_get(run()[0])
    with jax.set_mesh(mesh):
        params = jax.device_put(PARAMS, NamedSharding(mesh, P(None, "model")))
        first, (params, last) = run(params, steps=0)[1], run(params)
    chex.assert_trees_all_close(jax.device_get(params), expected, atol=1e-6)
    for state in first, last:
        shards = [x.addressable_shards[0].data.shape for x in state.noise_memory.past_noise]
        assert shards == [(2, 1, 1), (2, 6, 1)]


def test_the_buffers_have_32_bits_and_a_step_does_not_copy_them():
    plan, w = make_plan(bands=16, batch_size=2, steps=32), jnp.zeros((256, 256), jnp.bfloat16)
    params, tx = {"b": jnp.zeros(3), "w": w}, plan.optimizer(optax.sgd(0.1))
    state = tx.init(params)
    assert [(x.shape, x.dtype) for x in state.noise_memory.past_noise][1] == ((15, 256, 256), "u4")
    grad = plan.clipped_grad(lambda p, x: p["b"].sum())
    grads = jax.eval_shape(grad, params, plan.load(np.zeros(60), state)[0])
    compiled = jax.jit(tx.update, donate_argnums=1).lower(grads, state).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * (4 * w.size)


@pytest.mark.parametrize(
    "change",
    [
        lambda memory: memory._replace(past_noise=optax.tree.zeros_like(memory.past_noise)),
        lambda memory: memory._replace(band_weights=2 * memory.band_weights),
        lambda _: run(steps=0)[1].noise_memory,
        lambda _: (),
    ],
    ids=["zeroed", "scaled", "as new", "dropped"],
)
def test_a_memory_that_was_changed_is_refused(change):
    _, state = run(steps=3)
    state = jax.block_until_ready(state._replace(noise_memory=change(state.noise_memory)))
    with pytest.raises(REFUSED, match="was altered"):
        jax.block_until_ready(run(state=state))


def test_the_corrected_adam_knows_the_variance_of_correlated_noise():
    plan = make_plan(**BANDED)
    variance = np.mean(np.sum(np.linalg.inv(toeplitz(coefficients(plan), 7)) ** 2, 1)) / 6**2
    adam = plan.corrected_adam(1.0)
    update, _ = adam.update(jnp.ones(()), adam.init(jnp.zeros(())))
    assert update == pytest.approx(-1 / np.sqrt(1 - variance), rel=1e-4)


def test_another_number_of_bands_or_of_parameters_is_refused():
    plan, state = make_plan(**BANDED), run(steps=0)[1]
    with pytest.raises(ValueError, match="bands=3 where this plan has 1"):
        make_plan().load(DATA, state)
    with pytest.raises(ValueError, match="exactly the parameters that are trained"):
        grad = plan.clipped_grad(lambda p, batch: p["w"].sum())
        optimizer(plan).update(grad({"w": PARAMS["w"]}, plan.load(DATA, state)[0]), state)


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        (6, "at most 5, got 6.*batch_size=12"),
        (0, "an integer of at least 1"),
        (2.0, "an integer"),
        ("best", 'an integer or "auto"'),
        ("auto", "finds the best for an epsilon"),
    ],
)
def test_bad_bands(bands, message):
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan: bands.*{message}"):
        make_plan(bands=bands)


@pytest.mark.parametrize("bands", [2, 3, 4, 5])
def test_the_stored_coefficients_have_a_norm_of_at_most_one(bands):
    state = make_plan(bands=bands, steps=11).optimizer(optax.sgd(1.0)).init(PARAMS)
    assert 1 - 1e-6 < np.linalg.norm(np.array(state.noise_memory.band_weights, float)) <= 1
