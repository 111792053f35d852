import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import optix_ops as ox
from tests.privacy.checked import DATA, KEY, PARAMS, loss, start
from tests.privacy.reference import wide

X, Y = map(wide, DATA)
SLOPES = X @ PARAMS["w"] + PARAMS["b"] - Y
NORMS = np.linalg.norm(SLOPES, axis=1) * np.sqrt(1 + np.sum(X**2, 1))


@pytest.mark.parametrize("microbatch_size", [None, 7])
def test_norms(microbatch_size):
    x, mask = DATA[0].copy(), np.arange(60) != 1
    x[2, 0] = np.nan
    grad = ox.clipped_grad(loss, {"b": 0.1, "w": 0.1}, microbatch_size=microbatch_size)
    expected = np.r_[NORMS[0], 0, np.inf, NORMS[3:]]
    np.testing.assert_allclose(jax.jit(grad.norms)(PARAMS, (x, DATA[1]), mask=mask), expected, 1e-5)


def test_the_norms_and_the_diagnosis_of_a_batch(capsys):
    batch, grad = start()[1][0], ox.clipped_grad(loss, 6.0)
    (rows, _), mask = ox.reveal((batch.data, batch.mask))
    expected = NORMS[[DATA[0].tolist().index(x) for x in rows[mask].tolist()]]
    np.testing.assert_allclose(ox.reveal(grad.norms(PARAMS, batch))[mask], expected, 1e-5)
    found = grad.diagnose(PARAMS | {"unused": np.ones(2, "f")}, batch)
    assert capsys.readouterr().out == f"{found}\n"
    assert found.examples == len(expected)
    assert list(found.quantiles.values()) == pytest.approx(
        np.quantile(expected, list(found.quantiles))
    )
    assert 0 < found.clipped == np.mean(expected > 6) < 1
    assert (found.not_finite, found.zero_leaves) == (0, ("unused",))
    assert (found.loss, found.gradient) == ("mean", "mean")
    assert "neither" not in str(found)


def each_loss(params, batch):
    return jnp.sum((batch[0] @ params["w"] + params["b"] - batch[1]) ** 2, 1)


def class_weighted(params, batch):
    weights = jnp.where(batch[1][:, 0] > 0, 5.0, 1.0)
    return jnp.sum(weights * each_loss(params, batch)) / jnp.sum(weights)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("loss", "arguments", "relation"),
    [
        (lambda p, b: each_loss(p, b).sum(), {}, "sum"),
        (lambda p, b: loss(*optax.tree.cast((p, b), jnp.bfloat16)), {}, "mean"),
        (class_weighted, {}, "neither"),
        (loss, {"key": KEY}, "unknown"),
    ],
    ids=["sum", "bfloat16", "class weights", "dropout"],
)
def test_what_the_batchs_loss_is_of_its_examples(loss, arguments, relation):
    found = ox.clipped_grad(loss, 1.0, microbatch_size=16).diagnose(PARAMS, DATA, **arguments)
    assert (found.loss, found.gradient) == (relation, relation)
    assert ("sum(w * l) / sum(w)" in str(found)) == (relation == "neither")


def test_examples_that_overflow_in_float16_are_counted():
    x = np.float16([[0.5], [0.25], [90], [80]])
    found = ox.clipped_grad(lambda w, x: 1024 * jnp.mean(x @ w), 1.0).diagnose(np.float16([0]), x)
    assert (found.not_finite, found.clipped, found.quantiles[1]) == (0.5, 0.5, 512)
    assert "50.0% (2 of them)" in str(found)


def contrastive(w, batch):
    logits = (batch[0] @ w) @ batch[1].T
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.arange(len(logits))).mean()


def test_the_diagnosis_of_a_contrastive_loss():
    found = ox.clipped_grad(contrastive, 1.0).diagnose(PARAMS["w"], DATA)
    assert (found.zero_leaves, found.gradient) == (("<root>",), "neither")


def test_a_loss_need_only_work_on_one_example():
    grad = ox.clipped_grad(lambda w, x: w * x.reshape(()), 9.0)
    assert grad(jnp.zeros(()), np.float32([1, 2])).value == 3


def test_diagnose_needs_real_examples():
    grad = ox.clipped_grad(loss, 1.0)
    with pytest.raises(TypeError, match=r"outside jax\.jit"):
        jax.jit(grad.diagnose)(PARAMS, DATA)
    with pytest.raises(ValueError, match="no examples"):
        grad.diagnose(PARAMS, DATA, mask=np.zeros(60, bool))
