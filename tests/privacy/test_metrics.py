"""Metrics and the adaptive bound are part of each step's release, and follow their formulas."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import signal

import optix_ops as ox
from tests.optimizers.checkpoints import round_trips
from tests.optimizers.frameworks import import_nnx
from tests.privacy.checked import DATA, PARAMS, add, loss, make_plan, on_four_devices, opened, rows
from tests.privacy.reference import clipped_sum, norm, wide

METRICS = {"loss": (0, 8), "first": (-1, 0.5)}
IDS = np.arange(60) % 25
PEOPLE = {"num_examples": None, "num_people": 25, "rows_per_person": 4}


def with_aux(params, batch):
    return loss(params, batch), {"first": batch[0][:, 0].mean(), "unused": batch[1]}


def exact(**changes):
    return make_plan(**{"noise_multiplier": 0.0, "metrics": METRICS} | changes)


def step_of(plan, tx, loss=with_aux, **options):
    grad = plan.clipped_grad(loss, has_aux=True, **options)

    def step(params, state, batch):
        updates, state = tx.update(grad.at(state)(params, batch)[0], state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(step)


def by_unit(params, batch):
    """Each sampled unit's loss, first feature and gradient. An example is a person of one row."""
    (x, y), mask = opened(batch)
    if mask.ndim == 1:
        x, y, mask = x[:, None], y[:, None], mask[:, None]
    for own_x, own_y, real in zip(wide(x), wide(y), mask, strict=True):
        if real.any():
            slopes = own_x[real] @ wide(params["w"]) + wide(params["b"]) - own_y[real]
            gradient = [slopes.mean(0)[None], own_x[real].T @ slopes / real.sum()]
            yield np.mean(np.sum(slopes**2, 1)) / 2, own_x[real, 0].mean(), gradient


def mean_of(numbers, low, high):
    middle = (low + high) / 2
    return middle + np.sum(np.clip(numbers, low, high) - middle) / 12


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("changes", "options"),
    [({}, {}), (PEOPLE, {}), ({"bands": 2}, {"microbatch_size": 5}), (PEOPLE | {"bands": 2}, {})],
    ids=["plain", "people", "bands and microbatches", "people and bands"],
)
def test_without_noise_each_step_follows_the_formulas(changes, options):
    plan = exact(clip_quantile=0.3, clip_norm=5.0, **changes)
    tx = plan.optimizer(optax.sgd(0.1))
    params, state, bound, step = PARAMS, tx.init(PARAMS), 5.0, step_of(plan, tx, **options)
    assert plan.metrics(state) == {"loss": 4, "first": -0.25}
    for batch in plan.load(DATA, state, people=IDS if plan.num_people else None):
        losses, firsts, gradients = zip(*by_unit(params, batch), strict=True)
        sums = dict(zip("bw", clipped_sum(gradients, bound), strict=True))
        expected = {name: params[name] - 0.1 * sums[name] / 12 for name in sums}
        unclipped = 0.5 + sum(float(norm(g) <= bound) - 0.5 for g in gradients) / 12
        bound *= np.exp(-0.2 * (unclipped - 0.3))

        params, state = step(params, state, batch)
        chex.assert_trees_all_close(params, expected, atol=2e-5)
        means = {"loss": mean_of(losses, 0, 8), "first": mean_of(firsts, -1, 0.5)}
        chex.assert_trees_all_close(jax.jit(plan.metrics)(state), means, atol=1e-5)
        assert plan.current_clip_norm(state) == pytest.approx(bound, rel=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("bands", [1, 3])
def test_the_noise_of_each_part_is_that_of_its_share(bands):
    share, ranges = 0.36, {"loss": (-4, 4), "zero": (-1, 1)}
    settings = {"steps": 1500, "bands": bands, "metrics": ranges, "metrics_share": share}
    plan, w = make_plan(clip_quantile=0.5, **settings), np.zeros(400, "f")
    tx = plan.optimizer(optax.identity(), key=0)
    step = step_of(plan, tx, lambda w, x: (jnp.nan * w.sum(), {"zero": x.mean()}))

    def observe(state, batch):
        noise, after = step(w, state, batch)
        before = plan.current_clip_norm(state)
        count = jnp.log(plan.current_clip_norm(after) / before) / -0.1
        noise /= before
        return after, (jnp.stack([*plan.metrics(after).values(), count, noise[0]]), noise)

    state = tx.init(w)
    batches = jax.tree.map(lambda *xs: np.stack(xs), *plan.load(np.zeros(60, "f"), state))
    _, (seen, noises) = jax.device_get(jax.lax.scan(observe, state, batches))
    # Every example is dropped, so this is noise alone.
    one = 2.0 * np.sqrt(3 / share) / 12
    assert plan.metrics_noise == pytest.approx({"loss": 4 * one, "zero": one})
    np.testing.assert_allclose(seen[:, :3].std(0), [4 * one, one, one], rtol=0.06)
    assert np.all(abs(seen[:, :3].mean(0)) < 0.1 * seen[:, :3].std(0))
    assert np.all(abs(np.corrcoef([*seen[1:].T, *seen[:-1, :3].T]) - np.eye(7)) < 0.1)
    weights = np.asarray(state.noise_memory.band_weights) if bands > 1 else [1]
    # The bound wanders far, and in units of each step's bound the fresh noise stays as large.
    assert np.ptp(np.cumsum(-0.1 * seen[:, 2])) > np.log(2)
    deviations = signal.lfilter(weights, 1, noises, axis=0).std(1) / (2.0 / 0.8 / 12)
    assert deviations[0] == pytest.approx(1, rel=0.1)
    np.testing.assert_allclose(deviations, 1, rtol=0.2)  # One step's 400 entries err by 3.5%.
    assert deviations.mean() == pytest.approx(1, rel=0.01)
    assert plan.epsilon == make_plan(steps=1500, bands=bands).epsilon


@pytest.mark.parametrize(
    ("metric", "feature", "x"),
    [
        (1e30, 1, 1),
        (np.inf, 1, 1),
        (-np.inf, 1, -1),
        (np.nan, 1, 0),
        (1, np.inf, 0),
        (0.5, 1e30, 0.5),
    ],
)
def test_one_example_moves_a_metric_by_at_most_its_share(metric, feature, x):
    plan, step, state = one_metric()
    data = np.zeros((2, 60), "f")
    data[:, 7] = metric, feature
    _, state = step(jnp.ones(()), state, plan().load(tuple(data), state)[0])
    assert plan().metrics(state)["m"] == pytest.approx(x / 60)


@functools.cache
def one_metric():
    plan = functools.partial(exact, metrics={"m": (-1, 1)}, batch_size=60)
    tx = plan().optimizer(optax.identity())
    step = step_of(plan(), tx, lambda w, b: (w * b[1].mean(), {"m": b[0]}))
    return plan, step, tx.init(jnp.ones(()))


@pytest.mark.sweep
@pytest.mark.parametrize("way", ["chunks", AxisType.Auto, AxisType.Explicit, "shard_map"], ids=str)
def test_chunks_and_devices_give_the_same_release(way):
    plan = make_plan(metrics=METRICS, clip_quantile=0.5)
    tx, grad = plan.optimizer(optax.sgd(0.1), key=1), plan.clipped_grad(with_aux, has_aux=True)
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto if isinstance(way, str) else way,))

    @jax.jit
    def step(params, state, batch):
        def gradient(params, state, part):
            return grad.at(state)(params, part)[0]

        if way == "chunks":
            grads = add(*(gradient(params, state, rows(batch, slice(i, None, 2))) for i in (0, 1)))
        elif way == "shard_map":
            specs = {"mesh": mesh, "in_specs": (P(), P(), P("data")), "out_specs": P()}
            summed = jax.shard_map(lambda *a: jax.lax.psum(gradient(*a), "data"), **specs)
            grads = summed(params, state, batch)
        else:
            grads = gradient(params, state, batch)
        updates, state = tx.update(grads, state)
        return optax.apply_updates(params, updates), state

    expected, plain = (PARAMS, tx.init(PARAMS)), step_of(plan, tx)
    actual = jax.device_put(expected, NamedSharding(mesh, P()))
    for batch in plan.load(DATA, expected[1])[:2]:
        expected = plain(*expected, batch)
        actual = step(*actual, jax.device_put(batch, NamedSharding(mesh, P("data"))))
    chex.assert_trees_all_close(*jax.device_get((actual, expected)), atol=1e-5)


@pytest.mark.slow
def test_documents_have_one_number_each():
    lengths = np.arange(60) % 5 + 1
    documents = ox.ragged.Ragged(np.ones(lengths.sum(), "f"), (lengths,))
    plan = exact(metrics={"loss": (0, 4)}, batch_size=60, clip_quantile=0.5, clip_norm=2.5)
    tx = plan.optimizer(optax.identity())
    step = step_of(plan, tx, lambda w, xs: (w * ox.ragged.pool(xs, "sum").mean(), None))
    state = tx.init(jnp.ones(()))
    _, state = step(jnp.ones(()), state, plan.load(documents, state)[0])
    assert plan.metrics(state)["loss"] == pytest.approx(2.8)
    assert plan.current_clip_norm(state) == pytest.approx(2.5 * np.exp(-0.2 * (0.4 - 0.5)))


@pytest.mark.parametrize("start", [0.05, 5000.0])
def test_a_tree_of_bounds_finds_the_quantile_of_the_norms(start):
    bounds = {"a": 3 * start, "b": 4 * start}
    plan = make_plan(
        num_examples=2000, batch_size=500, steps=200, clip_norm=bounds, clip_quantile=0.5
    )
    tx, params = plan.optimizer(optax.set_to_zero(), key=0), {"a": 0.0, "b": 0.0}
    params = jax.tree.map(jnp.float32, params)
    step = step_of(plan, tx, lambda p, x: ((0.6 * p["a"] + 0.8 * p["b"]) * x.mean(), None))
    state = tx.init(params)
    for batch in plan.load(np.linspace(0, 40, 2000), state):
        _, state = step(params, state, batch)
    assert plan.current_clip_norm(state) == pytest.approx({"a": 12, "b": 16}, rel=0.06)


def test_a_gradient_that_was_clipped_to_another_bound_is_refused():
    plan = make_plan(clip_quantile=0.5, metrics={"loss": (0, 8)})
    tx, grad = plan.optimizer(optax.sgd(0.1)), plan.clipped_grad(loss)
    at, update = jax.jit(lambda s, b: grad.at(s)(PARAMS, b)), jax.jit(tx.update)
    first = tx.init(PARAMS)
    batches = plan.load(DATA, first)
    _, state = update(at(first, batches[0]), first)
    halves = [rows(batches[1], slice(i, None, 2)) for i in (0, 1)]
    for wrong in at(first, batches[1]), add(at(first, halves[0]), at(state, halves[1])):
        _, refused = update(*on_four_devices((wrong, state)))
        chex.assert_trees_all_equal(*jax.device_get((refused.released, state.released)))
        for read in plan.metrics, plan.current_clip_norm:
            with pytest.raises(ox.RefusedError, match=r"another bound.*grad\.at\(state\)"):
                read(refused)
    for other in ox.privatize(1.0, 1.0, 12), make_plan().optimizer(optax.identity()):
        with pytest.raises(ValueError, match="can move these gradients by inf"):
            other.update(at(state, batches[1]), other.init(PARAMS))


def test_the_corrected_adam_takes_out_the_variance_that_each_step_had():
    plan = make_plan(clip_quantile=0.9, metrics_share=0.19)
    bare = plan.optimizer(optax.identity(), key=3)
    tx = plan.optimizer(plan.corrected_adam(0.1, b1=0.8, b2=0.9), key=3)
    steps = [step_of(plan, x) for x in (bare, tx)]
    bare_state, state, m, v, s = bare.init(PARAMS), tx.init(PARAMS), 0, 0, 0
    for t, batch in enumerate(plan.load(DATA, state), 1):
        s = 0.9 * s + 0.1 * (2.0 / 0.9 * float(plan.current_clip_norm(state)) / 12) ** 2
        moved, bare_state = steps[0](PARAMS, bare_state, batch)
        params, state = steps[1](PARAMS, state, batch)
        noised = wide(moved["w"]) - PARAMS["w"]
        m, v = 0.8 * m + 0.2 * noised, 0.9 * v + 0.1 * noised**2
        signal = np.maximum(v - s, s / 100) / (1 - 0.9**t)
        expected = -0.1 * m / (1 - 0.8**t) / (np.sqrt(signal) + 1e-8)
        np.testing.assert_allclose(params["w"] - PARAMS["w"], expected, rtol=1e-3, atol=1e-6)


def test_a_checkpoint_keeps_them_and_a_run_can_take_them_up(tmp_path):
    plan = make_plan(metrics=METRICS, clip_quantile=0.5)
    tx, old = plan.optimizer(optax.sgd(0.1)), make_plan().optimizer(optax.sgd(0.1)).init(PARAMS)
    step, batch = step_of(plan, tx), plan.load(DATA, old)[0]
    for call in plan.metrics, lambda state: step(PARAMS, state, batch):
        with pytest.raises(ValueError, match=r"a plan without .*migrate"):
            call(old)
    _, state = step(PARAMS, ox.migrate(old, tx.init(PARAMS)), batch)
    for restored in (
        *round_trips(state, tx.init(PARAMS), tmp_path),
        ox.migrate(state, tx.init(PARAMS)),
    ):
        assert plan.metrics(restored) == plan.metrics(state)
        assert plan.current_clip_norm(restored) == plan.current_clip_norm(state) != 1
    assert "the metric 'loss' in [0, 8], and a count by which" in plan.report(state)


def test_in_an_nnx_optimizer():
    nnx, plan = import_nnx(), exact(metrics={"loss": (0, 1)}, clip_quantile=0.5, batch_size=60)
    model = nnx.Linear(6, 1, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, plan.optimizer(optax.sgd(0.0)), wrt=nnx.Param)
    grad = plan.clipped_grad(lambda model, x: jnp.tanh(model(x) ** 2).mean())

    @nnx.jit
    def step(model, optimizer, batch):
        optimizer.update(model, grad.at(optimizer)(model, batch))
        return plan.metrics(optimizer)

    for batch in plan.load(DATA[0], optimizer):
        assert step(model, optimizer, batch)["loss"] == pytest.approx(
            np.tanh(model(DATA[0]) ** 2).mean(), 1e-5
        )
    assert plan.epsilon_spent(optimizer) == plan.epsilon


@pytest.mark.parametrize(
    ("grad", "message"),
    [
        (lambda plan: plan.clipped_grad(loss), r"has the metric 'first'.*has_aux=True"),
        (
            lambda plan: plan.clipped_grad(
                lambda p, b: (loss(p, b), {"first": b[0]}), has_aux=True
            ),
            r"'first' must be one real number.*float32\[1, 6\]",
        ),
        (lambda _: make_plan().clipped_grad(loss), "not made for this plan's metrics"),
        (lambda _: exact(metrics={"loss": (0, 1)}).clipped_grad(loss), "not made for this plan's"),
    ],
)
def test_a_gradient_without_the_plans_metrics_is_an_error(grad, message):
    plan = exact()
    tx = plan.optimizer(optax.sgd(0.1))
    state = tx.init(PARAMS)
    batch = plan.load(DATA, state)[0]
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(lambda: tx.update(grad(plan)(PARAMS, batch), state))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metrics": ["loss"]}, "give each name its range"),
        ({"metrics": {"loss": 5}}, "a name and a range"),
        ({"metrics": {"loss": (1, 1)}}, "high end of 'loss'"),
        ({"metrics": {"loss": (0, np.inf)}}, "high end of 'loss'"),
        ({"metrics": {"loss": (np.nan, 1)}}, "low end of 'loss'"),
        ({"metrics_share": 1.0}, "metrics_share"),
        ({"clip_quantile": 0}, "clip_quantile"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((TypeError, ValueError), match=f"PrivacyPlan: .*{message}"):
        make_plan(**changes)
