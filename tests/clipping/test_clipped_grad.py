import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.privacy.reference import assert_close, clipped_sum, each_gradient, norm, normal, wide

PARAMS = {"b": normal(1, 30), "w": normal(20, 30) / 4}
BATCH = {"x": normal(7, 20), "y": normal(7, 30)}
MASK = np.array([1, 0, 0, 0, 1, 1, 0], bool)


def loss(params, batch):
    return jnp.mean((jnp.tanh(batch["x"] @ params["w"] + params["b"]) - batch["y"]) ** 2)


@pytest.fixture(scope="module")
def gradients():
    return each_gradient(loss, PARAMS, BATCH)


@pytest.mark.sweep
@pytest.mark.parametrize("microbatch_size", [None, 1, 2, 3, 100])
def test_losses_aux_and_masks_in_microbatches_that_do_not_divide(gradients, microbatch_size):
    grad = ox.clipped_value_and_grad(
        lambda p, b: (loss(p, b), {"first": b["x"][0, :2]}),
        1.0,
        has_aux=True,
        microbatch_size=microbatch_size,
    )
    x, y = wide(BATCH["x"]), wide(BATCH["y"])
    expected_losses = np.mean((np.tanh(x @ PARAMS["w"] + PARAMS["b"]) - y) ** 2, 1)
    grad = jax.jit(grad)
    for mask in (MASK, ~MASK, MASK | True):
        (losses, aux), sums = grad(PARAMS, BATCH, mask=mask)
        assert_close(sums, clipped_sum([gradients[i] for i in np.flatnonzero(mask)], 1.0))
        np.testing.assert_allclose(losses, expected_losses * mask, rtol=1e-5)
        np.testing.assert_array_equal(aux["first"], BATCH["x"][:, :2] * mask[:, None])


def test_the_result_is_marked_with_its_bound():
    grads, aux = jax.eval_shape(
        ox.clipped_grad(lambda p, b: (loss(p, b), 1), 2.5, has_aux=True), PARAMS, BATCH
    )
    assert aux.shape == (7,)
    assert {(type(leaf), leaf.bound) for leaf in grads.values()} == {(ox.Clipped, 2.5)}
    with pytest.raises(TypeError, match="no noise yet"):
        PARAMS["w"] - 0.1 * grads["w"]


@pytest.mark.parametrize("size", [0, 7])
def test_an_empty_batch_sums_to_zero(size):
    batch = jax.tree.map(lambda x: x[:size], BATCH)
    sums = jax.jit(ox.clipped_grad(loss, 1.0))(PARAMS, batch, mask=np.zeros(size, bool))
    assert_close(sums, [np.zeros(p.shape) for p in PARAMS.values()], 0)


def test_padding_that_repeats_a_real_index_adds_nothing(gradients):
    batch = jax.tree.map(lambda x: x[[0, 3, 0, 0]], BATCH)
    sums = jax.jit(ox.clipped_grad(loss, 1.0))(PARAMS, batch, mask=np.array([1, 1, 0, 0]))
    assert_close(sums, clipped_sum([gradients[0], gradients[3]], 1.0))


@pytest.mark.sweep
@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_arguments_arrive_whole_and_each_example_has_its_own_key(microbatch_size):
    def noisy(w, x, scale, *, train, key):
        assert train is True
        return scale.sum() * jnp.sum(w * x) * jax.random.normal(key)

    key = jax.random.key(3)
    grad = ox.clipped_grad(noisy, 100.0, microbatch_size=microbatch_size)
    result = grad(np.zeros((1, 5), "f"), np.eye(5, dtype="f"), np.ones(2, "f"), train=True, key=key)
    expected = [2 * jax.random.normal(k) for k in jax.random.split(key, 5)]
    np.testing.assert_allclose(result.value[0], expected, rtol=1e-6)


def test_automatic_clipping(gradients):
    sums = jax.jit(ox.clipped_grad(loss, 3.0, automatic=True))(PARAMS, BATCH)
    scaled = [[3 * x / (norm(leaves) + 0.01) for x in leaves] for leaves in gradients]
    assert_close(sums, list(map(sum, zip(*scaled, strict=True))), 1e-5)
    flat = ox.clipped_grad(lambda w, x: jnp.sum(w * x), 3.0, automatic=True)
    assert flat(jnp.ones(()), jnp.zeros(2)).value == 0


def test_each_layer_has_its_own_bound_and_the_tree_has_their_joint_one(gradients):
    sums = jax.jit(ox.clipped_grad(loss, {"b": 0.03, "w": 0.04}))(PARAMS, BATCH)
    apart = [clipped_sum([[g[i]] for g in gradients], c)[0] for i, c in enumerate([0.03, 0.04])]
    assert_close(sums, apart)
    assert sums["w"].bound == pytest.approx(0.05)


def test_explain_gives_the_way_the_reason_and_the_memory():
    explanation = ox.clipped_grad(loss, 1.0, microbatch_size=4).explain(PARAMS, BATCH)
    assert explanation.leaves == {
        "b": ((1, 30), "built", "small", 4 * 30 * 4),
        "w": ((20, 30), "factors", "20x30 from 1 row", 4 * (20 + 30 + 2) * 4),
    }
    assert "for 4 examples at once" in str(explanation)


def temporaries(size, **options):
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, x.shape[1]), x.dtype), BATCH)
    compiled = jax.jit(ox.clipped_grad(loss, 1.0, **options)).lower(PARAMS, batch).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def test_with_microbatches_ten_times_the_batch_needs_only_its_mask_more():
    more = temporaries(2560, microbatch_size=64) - temporaries(256, microbatch_size=64)
    assert more <= 2560


def test_no_per_example_gradient_is_built_for_a_matrix_product():
    assert temporaries(256) < 256 * PARAMS["w"].nbytes / 2


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"clip_norm": -1.0}, ValueError, "clip_norm must be .* got -1.0"),
        ({"clip_norm": 0}, ValueError, "clip_norm must be .* got 0"),
        ({"clip_norm": np.nan}, ValueError, "clip_norm must be .* got nan"),
        ({"clip_norm": np.inf}, ValueError, "clip_norm must be .* got inf"),
        ({"clip_norm": None}, TypeError, "clip_norm must hold a number"),
        ({"clip_norm": {"b": 1, "w": -1}}, ValueError, "clip_norm at 'w'"),
        ({"clip_norm": {"w": 1}}, ValueError, "prefix of the parameters' tree"),
        ({"microbatch_size": 0}, ValueError, "microbatch_size must be"),
        ({"has_aux": True}, TypeError, r"must return \(loss, aux\)"),
        ({"loss_fn": lambda p, b: p["b"]}, TypeError, r"one number .* \(1, 30\)"),
        ({"loss_fn": 1.0}, TypeError, "loss_fn must be a function"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=f"clipped_grad: .*{message}"):
        ox.clipped_grad(**{"loss_fn": loss, "clip_norm": 1.0} | arguments)(PARAMS, BATCH)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mask": MASK[:3]}, ValueError, r"mask must have shape \(7,\)"),
        ({"mask": MASK / 2}, ValueError, "only True and False"),
        ({"batch": BATCH | {"y": BATCH["y"][:2]}}, ValueError, "must share a leading axis"),
        ({"params": {"w": np.ones(2, int)}}, TypeError, "no floating-point array"),
    ],
)
def test_bad_calls(arguments, error, message):
    with pytest.raises(error, match=f"clipped_grad: .*{message}"):
        ox.clipped_grad(loss, 1.0)(**{"params": PARAMS, "batch": BATCH} | arguments)


def test_strict_dtype_promotion_is_respected():
    def tied(p, ids):
        return jnp.sum(jnp.tanh(p["w"][ids]) @ p["w"].T) + jnp.sum(p["b"][0, ids])

    grad = ox.clipped_grad(tied, 1.0, microbatch_size=2)
    tx = ox.dpsgd(0.1, 1.0, 1.0, 4, momentum=0.5)
    with jax.numpy_dtype_promotion("strict"):
        sums = jax.eval_shape(grad, PARAMS, np.zeros((4, 3), np.int32))
        updates, _ = jax.eval_shape(tx.update, sums, tx.init(PARAMS))
    assert updates["w"].shape == PARAMS["w"].shape


@pytest.mark.sweep
@pytest.mark.parametrize("lengths", [[2, 0, 1], [3]])
def test_the_examples_of_a_ragged_are_its_segments_and_never_its_rows(lengths):
    xs = ox.ragged.Ragged(np.ones(3, "f"), (np.array(lengths),))
    norms = ox.clipped_grad(lambda w, xs: w * xs[0].values.sum(), 1.0).norms(jnp.ones(()), [xs])
    np.testing.assert_allclose(norms, lengths, rtol=1e-4)


def test_built_leaves_that_take_most_of_the_memory_are_named_once():
    def loss(p, x):
        return jnp.sum(jnp.tanh(x @ jnp.cumsum(p["summed"], 0)) @ p["plain"])

    params = dict.fromkeys(["summed", "plain"], np.zeros((256, 256), np.float32))
    x = np.zeros((64, 256), np.float32)
    grad = ox.clipped_grad(loss, 1.0)
    with pytest.warns(UserWarning, match=r"of 'summed' \(no rule for cumsum\) are built") as caught:
        for rows in x, x[1:]:
            jax.eval_shape(grad, params, rows)
    assert len(caught) == 1
    jax.eval_shape(ox.clipped_grad(loss, 1.0, microbatch_size=2), params, x)


def test_microbatches_add_to_a_table_in_place():
    def temporaries(microbatch_size):
        grad = ox.clipped_grad(
            lambda w, i: jnp.sum(w[i] ** 2), 1.0, microbatch_size=microbatch_size
        )
        arguments = np.zeros((100_000, 8), np.float32), np.zeros((64, 3), np.int32)
        return jax.jit(grad).lower(*arguments).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(16) < 100_000 * 8 * 4 / 10
