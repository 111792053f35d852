"""No input moves the clipped sum by more than the bound, by either way of clipping."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.privacy.reference import assert_close, clipped_sum, norm, normal, wide

WIDTH = 40
W = np.zeros((WIDTH, WIDTH), np.float32)
# In each loss the gradient of an example (a, d) is a^T d.
LOSSES = {
    "factors": lambda w, b: jnp.sum((b[0] @ w) * b[1]),
    "built": lambda w, b: jnp.sum((b[0] @ jnp.sin(w)) * b[1]),
}
GRADS = {way: jax.jit(ox.clipped_grad(loss, 1.0)) for way, loss in LOSSES.items()}
both_ways = pytest.mark.parametrize("way", LOSSES)
one_row_or_more = pytest.mark.parametrize("rows", [1, 4])


def batch_of(rows):
    return normal(3, rows, WIDTH), normal(3, rows, WIDTH, seed=1)


def expected(a, d):
    return clipped_sum([[wide(x).T @ wide(y)] for x, y in zip(a, d, strict=True)], 1.0)


@both_ways
def test_each_loss_goes_the_way_of_its_name(way):
    assert ox.clipped_grad(LOSSES[way], 1.0).explain(W, batch_of(4)).leaves["<root>"].way == way


@pytest.mark.sweep
@both_ways
@one_row_or_more
def test_rows_that_are_masked_or_not_finite_add_exactly_nothing(way, rows):
    clean, mask = batch_of(rows), np.array([True, False, True])
    others = GRADS[way](W, clean, mask=mask).value
    assert_close([others], expected(clean[0][mask], clean[1][mask]))
    for side in range(2):
        for bad in (np.nan, np.inf, -np.inf):
            for other_side in (1, 0):  # 0 * inf is NaN.
                batch = [x.copy() for x in clean]
                batch[side][1, 0, 5] = bad
                batch[1 - side][1] *= other_side
                for given in (mask, np.ones(3, bool)):
                    np.testing.assert_array_equal(
                        GRADS[way](W, tuple(batch), mask=given).value, others
                    )


@pytest.mark.sweep
@both_ways
@one_row_or_more
def test_no_square_overflows_or_vanishes(way, rows):
    a, d = batch_of(rows)
    for left, right in [(1e30, 1), (1e18, 1e18), (1e30, 1e-30), (1e-25, 1e30), (1e-15, 1e-15)]:
        batch = a * np.float32(left), d * np.float32(right)
        assert_close(GRADS[way](W, batch), expected(*batch))


@both_ways
@one_row_or_more
def test_the_bound_holds_at_every_magnitude(way, rows):
    rng = np.random.default_rng(0)
    for _ in range(300):
        shape = [(2, 3, 1, 1), (2, 3, rows, 1), (2, 3, rows, WIDTH)][rng.integers(3)]
        with np.errstate(over="ignore"):
            batch = np.float32(np.stack(batch_of(rows)) * 10 ** rng.uniform(-42, 39, shape))
        result = GRADS[way](W, tuple(batch), mask=np.array([False, True, False]))
        assert norm([result.value]) <= 1


@both_ways
def test_the_bound_holds_on_rows_that_nearly_cancel(way):
    rng = np.random.default_rng(0)
    for _ in range(300):
        a, d = rng.standard_normal((2, 3, 4, WIDTH), np.float32)
        size, gap = np.float32(10 ** rng.uniform([0, -9], [12, 0]))
        a[:, 2:], d[:, 2:] = a[:, :2] + gap * a[:, 2:], gap * d[:, 2:] - d[:, :2]
        result = GRADS[way](W, (a * size, d), mask=np.array([True, False, False]))
        assert norm([result.value]) <= 1


def test_the_bound_holds_when_a_tied_weights_uses_nearly_cancel():
    def loss(w, batch):
        ids, a, d, e = batch
        return jnp.sum((a @ w) * d) + jnp.sum(w[ids] * e)

    grad, rng = jax.jit(ox.clipped_grad(loss, 1.0)), np.random.default_rng(0)
    ids, a = np.array([[3, 3]]), np.eye(WIDTH, dtype=np.float32)[None, [3, 3]]
    for _ in range(100):
        d, e = np.float32(rng.standard_normal((2, 1, 2, WIDTH)) * 10 ** rng.uniform(0, 12))
        e = np.float32(10 ** rng.uniform(-9, 0)) * e - d
        assert norm([grad(W, (ids, a, d, e)).value]) <= 1


def test_the_margin_is_under_a_ten_thousandth_on_wide_layers():
    a, d = normal(2, 16, 5000), normal(2, 16, 300)
    actual = jax.jit(ox.clipped_grad(LOSSES["factors"], 1.0))(np.zeros((5000, 300), "f"), (a, d))
    assert_close(actual, expected(a, d), 1e-4)


def test_an_example_that_is_not_finite_in_one_leaf_adds_to_none():
    def loss(p, x):
        return jnp.sum(p["table"][x[:, 0].astype(int)]) + p["b"] * x[0, 1]

    params = {"b": np.float32(0), "table": W}
    result = ox.clipped_grad(loss, {"b": 9.0, "table": 9.0})(
        params, np.array([[2, np.nan], [3, 1]])
    )
    assert_close(result, [np.float64(1), np.outer(np.eye(WIDTH)[3], np.ones(WIDTH))], 0)


def test_400_equal_bfloat16_leaves():
    tx = ox.privatize(1.0, 0.0, 1)
    params = [np.zeros(3, jnp.bfloat16)] * 400
    grad = ox.clipped_grad(lambda p, x: jnp.sum(jnp.stack(p) * x), 1.0)
    clipped = jax.jit(grad)(params, np.ones((1, 1), jnp.bfloat16))
    assert 0.999 < norm(jax.tree.leaves(clipped)) <= 1
    updates, _ = jax.eval_shape(tx.update, clipped, tx.init(params))
    assert {u.dtype for u in updates} == {np.dtype(jnp.bfloat16)}


def test_1024_equal_bfloat16_examples_in_microbatches_of_one():
    grad = ox.clipped_grad(lambda w, x: jnp.sum(w * x), 2.0, microbatch_size=1)
    assert grad(jnp.zeros((), jnp.bfloat16), jnp.ones(1024, jnp.bfloat16)).value == 1024


@both_ways
def test_a_float16_gradient_of_300_is_clipped_and_not_dropped(way):
    a, d = np.ones((1, 1, WIDTH), np.float16), np.full((1, 1, WIDTH), 300, np.float16)
    assert_close(GRADS[way](W.astype(np.float16), (a, d)), expected(a, d))


def test_the_bound_holds_for_a_loss_that_mixes_and_is_not_checked():
    model = nn.Sequential([nn.Dense(4), nn.BatchNorm(False), nn.Dense(1)])
    x = normal(6, 3, 5)
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def loss(params, x):
        y, _ = model.apply(variables | {"params": params}, x, mutable="batch_stats")
        return jnp.sum(jnp.exp(y))

    grad = jax.jit(ox.clipped_grad(loss, 0.01, check_loss=False))
    x[0] *= 1e4
    both = [grad(variables["params"], x, mask=np.arange(6) >= start) for start in (0, 1)]
    moved = norm(jax.tree.leaves(jax.tree.map(np.subtract, *both)))
    assert moved == pytest.approx(0.01, rel=1e-4)


def test_a_collective_in_the_loss_is_refused():
    grad = ox.clipped_grad(lambda w, x: jnp.sum(w * jax.lax.pmean(x, "devices")), 1.0)
    with pytest.raises(ValueError, match="lets one example change the gradients of others"):
        jax.vmap(grad, (None, 0), axis_name="devices")(jnp.zeros(()), jnp.ones((2, 3)))


def normalized(x):
    return x / np.linalg.norm(x)


@jax.custom_batching.custom_vmap
def normalized_by_a_rule(x):
    return x / jnp.linalg.norm(x)


normalized_by_a_rule.def_vmap(lambda _, batched, x: (x / jnp.linalg.norm(x), batched[0]))


def callback(method):
    return lambda x: jax.pure_callback(normalized, x, x, vmap_method=method)


@pytest.mark.parametrize(
    "normalize",
    [
        callback("expand_dims"),
        callback("broadcast_all"),
        lambda x: jax.lax.cond(x[0, 0] > 0, callback("expand_dims"), jnp.zeros_like, x),
        lambda x: jax.lax.map(callback("expand_dims"), x),
        normalized_by_a_rule,
    ],
    ids=["expand_dims", "broadcast_all", "in a branch", "in a loop", "custom_vmap"],
)
def test_code_with_a_batching_rule_of_its_own_sees_one_example_at_a_time(normalize):
    x = abs(normal(5, 3)) * np.float32([[1e4], [1], [1], [1], [1]])
    grad = ox.clipped_grad(lambda w, x: jnp.sum(normalize(x) @ w), 2.0, check_loss=False)
    assert_close(jax.jit(grad)(np.zeros(3, "f"), x), [sum(map(normalized, wide(x)))], 1e-6)


@pytest.mark.parametrize("automatic", [False, True])
def test_the_rounding_of_the_weight_does_not_carry_a_gradient_above_the_bound(automatic):
    grad = jax.jit(ox.clipped_grad(lambda w, x: jnp.sum(w * x), 1.0, automatic=automatic))
    results = [grad(np.zeros((1, 3), "f"), 1e7 * x[None]).value for x in normal(200, 3) + 2]
    assert max(np.linalg.norm(np.array(x, float)) for x in results) <= 1


def test_a_built_leaf_whose_squares_vanish_is_clipped_to_a_bound_that_is_smaller_still():
    grad = ox.clipped_grad(lambda w, x: jnp.sum(w * x), 1e-25)
    result = grad(np.zeros((1, 4), "f"), np.full((1, 4), 1e-21, "f"))
    np.testing.assert_allclose(result.value, 0.5e-25, rtol=1e-6)
