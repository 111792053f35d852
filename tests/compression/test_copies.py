"""Whatever happens to the copies outside the optimizer, the model is right or there is an error."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import optix_ops as ox
from tests.compression.reference import assert_close, mesh_of, normal

SHAPES = {"kernel": (16, 32), "bias": (32,)}
RANDOM, TRAINED = normal(0, SHAPES), normal(1, SHAPES)
MESH = mesh_of("Auto", data=2)


def noise(t):
    return normal(t + 10, SHAPES, (2,))


@functools.cache
def optimizer(workers=2):
    return ox.local_steps(optax.sgd(1e-3), workers, every=3, min_size=100)


@functools.cache
def stepper(tx, after=lambda params: params):
    def step(params, state, grads):
        updates, state = tx.update(grads, state, params)
        return after(optax.apply_updates(params, updates)), state

    return jax.jit(step)


def train(tx, start, all_grads, workers=2, **options):
    params = ox.replicate(start, workers)
    run = params, tx.init(params)
    for grads in all_grads:
        run = stepper(tx, **options)(*run, grads)
    return run


def test_weights_that_are_loaded_after_init_train_as_if_init_had_seen_them():
    state = TrainState.create(apply_fn=None, params=ox.replicate(RANDOM, 2), tx=optimizer())
    run = ox.replicate(TRAINED, 2), state.opt_state
    assert_close(ox.shared_params(*run[::-1]), TRAINED, 0)
    for t in range(7):
        run = stepper(optimizer())(*run, noise(t))
    assert_close(run[0], train(optimizer(), TRAINED, map(noise, range(7)))[0], 0)


@pytest.mark.sweep
@pytest.mark.parametrize("workers", [2, MESH], ids=["simulated", "mesh"])
@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("steps", [4, 3, 5])
def test_a_leaf_that_is_loaded_in_a_run_is_kept_and_the_others_lose_nothing(steps, name, workers):
    tx = optimizer(workers)
    params, state = train(tx, RANDOM, map(noise, range(steps)), workers)
    expected = jax.tree.map(
        lambda p, *grads: p - 1e-3 * np.sum(grads, 0).mean(0), RANDOM, *map(noise, range(steps))
    )
    expected[name] = TRAINED[name]
    params = params | {name: ox.replicate(TRAINED[name], workers)}
    assert_close(ox.shared_params(state, params), expected)
    for _ in range(steps, 9):
        params, state = stepper(tx)(params, state, optax.tree.zeros_like(noise(0)))
    assert_close((params, ox.shared_params(state)), (ox.replicate(expected, 2), expected))


def test_a_projection_after_each_step_is_a_move_like_any_other():
    def on_the_sphere(params):
        return jax.tree.map(lambda p: p / jnp.linalg.norm(p, axis=-1, keepdims=True), params)

    start = on_the_sphere(RANDOM)
    params, state = train(optimizer(), start, map(noise, range(30)), after=on_the_sphere)
    assert_close(*zip(*jax.tree.leaves(params), strict=True))
    assert np.count_nonzero(state.residual["kernel"]) > 500  # The rounds are still sparse.


@pytest.mark.sweep
@pytest.mark.parametrize("mask", [-1e9, -1e4, -np.inf])
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_a_masking_entry_leaves_the_rest_of_its_leaf_alone(mask, weight_decay):
    inner = optax.adamw(1e-3, weight_decay=weight_decay)
    bias, gradient = np.float32([0.31, -0.72, 1.5, 0.05, mask]), np.float32([-1, 1, 1, 1, 0])
    tx = ox.local_steps(inner, 2, every=5)
    params, state = train(tx, bias, [np.stack([gradient] * 2)] * 50)
    expected = np.float64(bias)
    for _ in range(50):  # With a constant gradient, Adam's direction is its sign.
        expected[:4] -= 1e-3 * (gradient[:4] + weight_decay * expected[:4])
    for result in *params, ox.shared_params(state), ox.shared_params(state, params):
        assert_close(result[:4], expected[:4])
        assert result[4] < 0.99 * mask or result[4] == mask


def test_one_huge_change_does_not_throw_the_others_of_its_chunk():
    tx, grads = ox.local_steps(optax.sgd(1e-3), 2, every=1, min_size=0), noise(0)["kernel"]
    grads[:, 0, 0] = 1e9
    moved = np.abs(train(tx, RANDOM["kernel"], [grads])[0][0] - RANDOM["kernel"]).ravel()
    assert moved[0] > 0.99e6
    assert moved[1:].max() < 5e-3


def test_rows_that_no_batch_touches_stay():
    table, rng = normal(0, {"w": (4096, 8)})["w"] / 50, np.random.default_rng(0)
    all_grads = rng.standard_normal((20, 2, 4096, 8), np.float32)
    all_grads[:, :, 1::2] = 0
    params, _ = train(ox.local_steps(optax.adam(1e-2), 2, every=5), table, all_grads)
    assert (params[:, 1::2] == table[None, 1::2]).all()
    assert (params[:, ::2] != table[None, ::2]).mean() > 0.3


def test_by_default_a_constant_gradient_moves_all_leaves_alike():
    start, tx = optax.tree.zeros_like(RANDOM), optimizer()
    _, state = train(tx, start, [optax.tree.ones_like(noise(0))] * 1500)
    moved = jax.tree.map(lambda p: float(p.mean()), ox.shared_params(state))
    assert moved["kernel"] == pytest.approx(moved["bias"], rel=0.03)


AROUND = {
    "scaled": lambda tx: optax.chain(tx, optax.scale(0.1)),
    "nearly unscaled": lambda tx: optax.chain(tx, optax.scale(0.95)),
    "clipped": lambda tx: optax.chain(tx, optax.clip(1e-3)),
    "averaged": lambda tx: optax.chain(tx, optax.ema(0.5)),
}


@pytest.mark.sweep
@pytest.mark.parametrize("around", AROUND)
def test_a_change_to_the_joining_update_is_an_error(around):
    tx = AROUND[around](optimizer())
    params, state = train(tx, RANDOM, map(noise, range(3)))
    with pytest.raises(ValueError, match=r"copies differed .* inside inner"):
        ox.shared_params(state, params)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="copies differed"):
        jax.block_until_ready(train(tx, RANDOM, map(noise, range(6))))


def test_on_a_mesh_copies_that_parted_give_no_model():
    params, state = train(AROUND["scaled"](optimizer(MESH)), RANDOM, map(noise, range(6)), MESH)
    for use in (
        lambda: ox.shared_params(state),
        lambda: ox.shared_params(state, params),
        lambda: ox.resize_local_steps_state(state, params, 3),
    ):
        with pytest.raises(ValueError, match="copies differed"):
            use()
    assert np.isnan(jax.jit(ox.shared_params)(state)["bias"]).all()


def test_copies_that_differ_at_the_first_step_are_an_error():
    run = noise(0), optimizer().init(ox.replicate(RANDOM, 2))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="copies differed"):
        for t in range(3):
            run = jax.block_until_ready(stepper(optimizer())(*run, noise(t)))


def test_a_wrapper_that_hides_leaves_is_an_error():
    tx = optax.partition({0: optimizer(), 1: optax.adam(0.1)}, {"kernel": 0, "bias": 1})
    with pytest.raises(ValueError, match="leaves out 'bias', whose copies would never meet"):
        tx.init(ox.replicate(RANDOM, 2))


def test_between_rounds_the_state_alone_gives_no_model():
    _, state = train(optimizer(), RANDOM, map(noise, range(2)))
    with pytest.raises(ValueError, match=r"Call shared_params\(state, params\), or pass stale"):
        ox.shared_params(state)
    assert_close(ox.shared_params(state, stale=True), RANDOM, 0)


def test_survivors_that_missed_the_last_round_are_left_out():
    behind, ahead = (train(optimizer(), RANDOM, map(noise, range(n))) for n in (2, 3))
    runs = [ox.survivor(*run) for run in (behind, ahead, ahead)]
    params, state = ox.resize_local_steps_state([s for _, s in runs], [p for p, _ in runs], 3)
    assert_close(ox.shared_params(state, params), ox.shared_params(*ahead[::-1]))
    assert state.count == 3
