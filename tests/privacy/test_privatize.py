import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.paddle import recorded
from tests.privacy.reference import assert_close, clipped_sum, normal, wide

PARAMS = {"b": normal(5), "w": normal(4, 5)}
EXAMPLES = {"b": normal(8, 5), "w": normal(8, 4, 5)}


def linear(params, batch):
    """The gradient of an example is the example."""
    return sum(jnp.sum(params[name] * batch[name][0]) for name in params)


def expected_sum(examples, bound, rows=range(8)):
    return clipped_sum([[wide(x[i]) for x in examples.values()] for i in rows], bound)


def update(tx, grads, params=PARAMS, **extra):
    return tx.update(grads, tx.init(params), params, **extra)[0]


GRAD = jax.jit(ox.clipped_grad(linear, 5.0))


def test_paddles_dpsgd_test():
    rng = np.random.default_rng(0)
    param, grads = rng.random((102, 105), np.float32), rng.random((16, 102, 105), np.float32)
    actual = optax.apply_updates(param, update(ox.dpsgd(0.001, 10000.0, 0.0, 16), grads, param))
    np.testing.assert_allclose(actual, wide(param) - 0.001 * wide(grads).mean(0), atol=1e-7)


@pytest.mark.sweep
@pytest.mark.parametrize("case", ["unclipped", "clipped", "mixed"])
def test_paddles_recorded_trajectories(case):
    run = recorded("dpsgd", case)
    tx, param = ox.dpsgd(float(run.lr), float(run.clip), 0.0, 1), run.param0
    state, step = tx.init(param), jax.jit(tx.update)
    for grad, expected in zip(run.grads, run.params, strict=True):
        updates, state = step(grad[None], state, param)
        param = optax.apply_updates(param, updates)
        np.testing.assert_allclose(param, expected, rtol=1e-5, atol=1e-6)


def test_per_example_gradients_and_clipped_sums_give_the_same_noised_mean():
    tx, mask = ox.privatize(5.0, 0.7, 6.5, key=1), np.arange(8) % 3 > 0
    noise = update(tx, GRAD(PARAMS, EXAMPLES, mask=mask & False))
    sums = expected_sum(EXAMPLES, 5.0, np.flatnonzero(mask))
    expected = [total / 6.5 + z for total, z in zip(sums, noise.values(), strict=True)]
    assert_close(update(tx, GRAD(PARAMS, EXAMPLES, mask=mask)), expected, 1e-5)
    assert_close(update(tx, EXAMPLES, mask=mask), expected, 1e-5)


def test_a_per_example_gradient_that_is_not_finite_is_left_out():
    examples = jax.tree.map(np.copy, EXAMPLES)
    examples["b"][0, 0], examples["w"][1, 0, 0] = np.nan, np.inf
    actual = update(ox.privatize(5.0, 0.0, 1), examples)
    assert_close(actual, expected_sum(EXAMPLES, 5.0, range(2, 8)), 1e-5)


@pytest.mark.parametrize("batch_size", [1, 100])
def test_four_chunks_get_one_noise_sized_for_the_sum(batch_size):
    params, chunk = {"w": np.zeros(40_000, "f")}, {"w": np.eye(2, 40_000, dtype="f") * 9}
    total = jax.tree.map(lambda *xs: sum(xs), *(GRAD(params, chunk) for _ in range(4)))
    result = update(ox.privatize(5.0, 0.01, batch_size, key=0), total, params)["w"] * batch_size
    np.testing.assert_allclose(result[:2], 4 * 5.0, atol=0.2)
    assert result[2:].std() == pytest.approx(0.01 * 5.0, rel=0.015)


def test_an_empty_batch_gives_noise_and_counts():
    tx, params = ox.privatize(5.0, 2.0, 10, key=0), np.zeros(40_000, "f")
    noise, state = tx.update(np.zeros((0, 40_000), "f"), tx.init(params), params)
    assert noise.std() == pytest.approx(1, rel=0.015)
    assert state.count == 1


def test_the_noise_covers_two_saturated_leaves():
    bounds, params = {"a": 3.0, "b": 4.0}, dict.fromkeys("ab", np.zeros(40_000, "f"))
    examples = dict.fromkeys("ab", 100 * np.eye(1, 40_000, dtype="f"))
    for grads in (examples, jax.jit(ox.clipped_grad(linear, bounds))(params, examples)):
        result = update(ox.privatize(bounds, 0.01, 1, key=0), grads, params)
        assert [x[0] for x in result.values()] == pytest.approx([3, 4], abs=0.2)
        assert [x[1:].std() for x in result.values()] == pytest.approx([0.05] * 2, rel=0.015)


def trajectory(tx, steps=4):
    state, history, step = tx.init(PARAMS), [], jax.jit(tx.update)
    for i in range(steps):
        updates, state = step(GRAD(PARAMS, EXAMPLES, mask=np.arange(8) >= i), state, PARAMS)
        history.append(wide(updates["w"]))
    return history


@pytest.fixture(scope="module")
def noised():
    """The noised means that `dpsgd` and `dpadam` start from at these settings."""
    return trajectory(ox.privatize(5.0, 0.4, 8, key=2))


@pytest.mark.parametrize("nesterov", [False, True])
def test_dpsgd_is_momentum_on_the_noised_mean(noised, nesterov):
    tx, m = ox.dpsgd(0.1, 5.0, 0.4, 8, momentum=0.8, nesterov=nesterov, key=2), 0
    for actual, g in zip(trajectory(tx), noised, strict=True):
        m = 0.8 * m + g
        np.testing.assert_allclose(actual, -0.1 * (g + 0.8 * m if nesterov else m), atol=1e-7)


def test_dpadam_takes_the_noises_variance_out_of_the_second_moment(noised):
    tx, variance = ox.dpadam(0.1, 5.0, 0.4, 8, b1=0.8, b2=0.9, key=2), (0.4 * 5.0 / 8) ** 2
    m = v = 0
    for t, (actual, g) in enumerate(zip(trajectory(tx), noised, strict=True), 1):
        m, v = 0.8 * m + 0.2 * g, 0.9 * v + 0.1 * g**2
        signal = v / (1 - 0.9**t) - variance
        assert signal.min() < 0 < signal.max()
        expected = -0.1 * m / (1 - 0.8**t) / (np.sqrt(np.maximum(signal, variance / 100)) + 1e-8)
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_without_noise_dpadam_is_adam():
    adam = optax.chain(ox.privatize(5.0, 0.0, 8), optax.adam(0.1))
    chex.assert_trees_all_close(
        trajectory(ox.dpadam(0.1, 5.0, 0.0, 8)), trajectory(adam), rtol=1e-5
    )


def test_without_noise_or_eps_dpadam_leaves_an_entry_with_no_gradient_alone():
    tx = ox.dpadam(0.5, 5.0, 0.0, 1, eps=1e-60)
    assert update(tx, np.float32([[0, 3]]), np.zeros(2, "f")) == pytest.approx([0, -0.5], rel=1e-5)


@pytest.mark.parametrize("grads", [lambda: EXAMPLES, lambda: GRAD(PARAMS, EXAMPLES)])
def test_multi_steps_raises(grads):
    with pytest.raises(ValueError, match="MultiSteps"):
        update(optax.MultiSteps(ox.dpsgd(0.1, 5.0, 1.0, 8), 2), grads())


def clipped(bound, *names):
    return ox.clipped_grad(linear, bound)({name: PARAMS[name] for name in names}, EXAMPLES)


@pytest.mark.parametrize(
    ("grads", "extra", "error", "message"),
    [
        (lambda: PARAMS, {}, ValueError, r"'b' has the parameter's shape \(5,\), so it was not"),
        (lambda: EXAMPLES | {"w": normal(8, 5, 4)}, {}, ValueError, "'w' .* does not fit"),
        (lambda: EXAMPLES | {"b": normal(7, 5)}, {}, ValueError, "share a leading axis"),
        (lambda: EXAMPLES | {"b": np.ones((8, 5), int)}, {}, TypeError, "'b' must be a floating"),
        (lambda: clipped(6.0, "b", "w"), {}, ValueError, "by 6, but .* clip_norm=5"),
        (lambda: clipped(5.0, "b") | clipped(5.0, "w"), {}, ValueError, "by 7.07"),
        (lambda: clipped(5.0, "b") | {"w": PARAMS["w"]}, {}, TypeError, "'w' is a plain array"),
        (lambda: clipped(5.0, "b", "w"), {"mask": [True] * 8}, TypeError, "too late for a mask"),
        (
            lambda: jax.tree.map(lambda x: x[None], clipped(5.0, "b", "w")),
            {},
            ValueError,
            "do not stack",
        ),
    ],
)
def test_gradients_that_would_break_the_guarantee_are_refused(grads, extra, error, message):
    with pytest.raises(error, match=f"privatize: .*{message}"):
        jax.eval_shape(lambda: update(ox.privatize(5.0, 1.0, 8), grads(), **extra))


def test_a_mean_gradient_is_refused_without_params_too():
    tx = ox.privatize(5.0, 1.0, 8)
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match="not clipped per example"):
        tx.update(PARAMS, state)
    with pytest.raises(ValueError, match=r"Call update\(grads, state, params\)"):
        ox.privatize(5.0, 1.0, 8).update(PARAMS, state)


@pytest.mark.parametrize("order", [1, -1])
def test_a_second_init_does_not_make_examples_of_a_mean_gradient(order):
    tx, shapes = ox.privatize(5.0, 0.0, 1), [(8, 3), (3,)][::order]
    states = {shape: tx.init(np.zeros(shape, "f")) for shape in shapes}
    with pytest.raises(ValueError, match="not clipped per example"):
        tx.update(np.ones((8, 3), "f"), states[8, 3])
    assert tx.update(np.ones((2, 3), "f"), states[3,])[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize(
    "tx",
    [optax.sgd(0.1), optax.sgd(0.1, 0.9), optax.adamw(0.1), ox.heavy_ball(0.1)],
    ids=["sgd", "momentum", "adamw", "heavy_ball"],
)
def test_clipped_sums_cannot_reach_the_parameters_without_noise(tx):
    with pytest.raises((TypeError, ValueError), match=r"Clipped|no noise yet"):
        optax.apply_updates(PARAMS, update(tx, GRAD(PARAMS, EXAMPLES)))


@pytest.mark.parametrize(
    "bad", [{"clip_norm": -1}, {"noise_multiplier": -1}, {"batch_size": 0}, {"nesterov": True}]
)
def test_bad_arguments(bad):
    with pytest.raises(ValueError, match=f"dpsgd: {next(iter(bad))}"):
        ox.dpsgd(0.1, **{"clip_norm": 1.0, "noise_multiplier": 1.0, "batch_size": 8} | bad)


@pytest.mark.parametrize("key", [-1, 2**64, 1.5, "secret", True, np.zeros(3, np.uint32)])
def test_bad_keys(key):
    with pytest.raises((TypeError, ValueError), match=r"privatize: .*key must be"):
        ox.privatize(1.0, 1.0, 1, key=key)


@pytest.mark.parametrize("change", [lambda key: key[:2], lambda key: key.astype(np.float32)])
def test_a_key_that_was_cut_or_cast_is_refused(change):
    tx = ox.privatize(5.0, 1.0, 8)
    state = tx.init(PARAMS)
    with pytest.raises(ValueError, match="privatize: the state's key must be 8 words of uint32"):
        tx.update(EXAMPLES, state._replace(key=change(state.key)), PARAMS)


@pytest.mark.parametrize("eps", [0.0, 1e-50])
def test_the_corrected_adam_with_no_noise_leaves_an_entry_with_no_gradient(eps):
    tx, params = ox.dpadam(0.5, 10.0, 0.0, 1, eps=eps), jnp.zeros(2)
    updates, _ = jax.jit(tx.update)(jnp.array([[0.0, 2.0]]), tx.init(params), params)
    np.testing.assert_allclose(updates, [0, -0.5], rtol=1e-5)
