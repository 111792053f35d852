"""Gradients that cancel keep both their bound and their size, in every precision.

A CPU stands in for tensor cores: it takes the branches of another platform, which round the factors
as that platform would. The products of such factors are exact on both.
"""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from optix_ops import _jaxpr
from optix_ops._per_example import _arithmetic
from tests.privacy.reference import assert_close, check_against_loop, norm, normal, wide

WIDTH, ROWS = 48, 6
W = normal(WIDTH, WIDTH)
FIRST = np.array([True, False])


def product(w, batch):
    """An example (a, d) has the gradient a^T d."""
    a, d = batch
    return jnp.sum(((a @ w.astype(a.dtype)) * d).astype(np.float32))


def cancelling(rng, dtype):
    """Three rows that cancel but for a gap, which their rounded multiples would not."""
    a, d = rng.integers(-40, 40, (2, 2, ROWS, WIDTH)).astype(float)
    a[:, 2], d[:, :3] = -a[:, 0] - a[:, 1], d[:, :1]
    a[:, 3:] *= 10 ** rng.uniform(-5, 0)
    size = 2.0 ** rng.integers(-3, 6 if dtype == np.float16 else 30)
    return (a * size).astype(dtype), d.astype(dtype)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16, np.float32])
def test_rows_that_cancel_keep_the_bound_and_fill_it(platform, dtype):
    grad, rng = jax.jit(ox.clipped_grad(product, 1e-3)), np.random.default_rng(0)
    norms = [norm([grad(W, cancelling(rng, dtype), mask=FIRST).value]) for _ in range(400)]
    assert max(norms) <= 1e-3 * (1 + 1e-6)
    assert min(norms) >= 0.99e-3


@pytest.mark.sweep
def test_ordinary_rows_lose_only_what_the_platform_rounds(platform):
    a, d = normal(5, ROWS, WIDTH), normal(5, ROWS, WIDTH, seed=1)
    each = np.einsum("bti,bto->bio", wide(a), wide(d))
    expected = sum(g / norm([g]) for g in each)
    # Three roundings of a factor, to 11 bits or to 8, and the room that is left for one.
    tolerance = {"cpu": 1e-4, "cuda": 2 * 2**-11, "tpu": 2 * 2**-8}[platform]
    assert_close(jax.jit(ox.clipped_grad(product, 1.0))(W, (a, d)), [expected], tolerance)


def normalized(w, batch):
    return product(w / jnp.linalg.norm(w, axis=0, keepdims=True), batch)


def penalized(w, batch):
    return product(w, batch) - jnp.sum(batch[1][:, 0] * W[:1]) * jnp.sum(w**2) / 2


def experts(w, batch):
    sizes = jnp.array([4, 2])
    return jnp.sum(jax.lax.ragged_dot(batch[0][0], jnp.stack([w, w[::-1]]), sizes) * batch[1][0])


def tied(w, batch):
    return product(w, batch) - jnp.sum(w[np.array([0, 0])] * batch[1][0, :2])


@pytest.mark.sweep
def test_an_input_along_a_normalized_column_cancels_its_shared_term(platform):
    grad, rng = jax.jit(ox.clipped_grad(normalized, 1.0)), np.random.default_rng(0)
    for _ in range(200):
        gap, size = 10 ** rng.uniform([-8, 0], [0, 15])
        a = np.float32(W[None, None, :, 0] + gap * rng.standard_normal((2, 1, WIDTH)))
        d = np.float32(size * np.eye(WIDTH)[np.zeros((2, 1), int)])
        assert norm([grad(W, (a, d), mask=FIRST).value]) <= 1 + 1e-6


@pytest.mark.sweep
@pytest.mark.parametrize("loss", [normalized, penalized, experts, tied])
def test_no_example_moves_the_sum_by_more_than_the_bound(platform, loss):
    grad, rng = jax.jit(ox.clipped_grad(loss, 1.0)), np.random.default_rng(0)
    clean = normal(2, 2, ROWS, WIDTH)
    other = grad(W, tuple(clean), mask=~FIRST).value
    for _ in range(150):
        batch = clean.copy()
        shape = [(2, 1, 1), (2, ROWS, 1), (2, ROWS, WIDTH)][rng.integers(3)]
        rows = np.stack(cancelling(rng, float))[:, 0] if rng.integers(2) else batch[:, 0]
        with np.errstate(over="ignore"):
            batch[:, 0] = rows * 10 ** rng.uniform(-42, 39, shape)
        assert norm([grad(W, tuple(batch), mask=FIRST | True).value - other]) <= 1 + 1e-6
    for side in range(2):
        batch = clean.copy()
        batch[side, 0, 0, 0] = np.nan
        np.testing.assert_array_equal(grad(W, tuple(batch), mask=FIRST | True).value, other)


@pytest.mark.parametrize("mask", [FIRST | True, ~FIRST], ids=["real", "masked"])
def test_bfloat16_factors_that_are_not_finite_reach_no_sum(platform, mask):
    grad = jax.jit(ox.clipped_grad(product, 1.0))
    clean = normal(2, 2, ROWS, WIDTH).astype(jnp.bfloat16)
    other = grad(W, tuple(clean), mask=~FIRST).value
    assert norm([other]) > 0.99
    for side, spoiled in itertools.product(range(2), [np.nan, np.inf, -np.inf]):
        batch = clean.copy()
        batch[side, 0, 0, 0], batch[1 - side, 0, 0] = spoiled, 0
        np.testing.assert_array_equal(grad(W, tuple(batch), mask=mask).value, other)


def network(params, x):
    for w, b in params[:-1]:
        x = jnp.tanh(x @ w + b[None])
    return x @ params[-1]


NETWORK = [(normal(1, 64), normal(64)), (normal(64, 64) / 8, normal(64)), normal(64, 1) / 8]


@pytest.mark.sweep
@pytest.mark.parametrize("h", [0.1, 0.03, 0.01])
def test_finite_differences_are_within_a_hundredth_of_the_loop(h):
    def loss(params, x):
        u = [network(params, x + shift) for shift in (h, 0, -h)]
        return jnp.sum(u[0] - 2 * u[1] + u[2]) / h**2

    check_against_loop(loss, NETWORK, normal(6, 1), 0.01)


@pytest.mark.sweep
@pytest.mark.parametrize("microbatch_size", [None, 4])
def test_twin_networks_on_near_inputs(microbatch_size):
    def loss(params, x):
        return jnp.sum(network(params, x[:, :1]) - network(params, x[:, :1] + x[:, 1:])) * 100

    x = normal(6, 2) * np.float32([[1, 1e-2], [1, 1], [1, 1e-2]] * 2)
    check_against_loop(loss, NETWORK, x, 1e-3, microbatch_size=microbatch_size)


def test_4096_tokens_that_repeat():
    ids, slopes = np.random.default_rng(0).zipf(1.2, (3, 4096)) % 5000, normal(1, 4096, 16)
    check_against_loop(lambda w, i: jnp.sum(jnp.sin(w[i]) * slopes), normal(5000, 16), ids, 1e-5)


def test_a_built_leaf_of_ten_million_equal_entries():
    grad = jax.jit(ox.clipped_grad(lambda w, x: jnp.sum(jnp.sin(w + x)), 1.0))
    result = grad(np.zeros((2500, 4001), np.float32), np.float32([[1.1]]))
    assert norm([result.value]) == pytest.approx(1, abs=1e-5)


def test_the_derivative_passes_through_examples_in_doubt():
    def total(scale, a, d):
        return jnp.sum(ox.clipped_grad(product, 1.0)(W, (a * scale, d)).value * W)

    a, d = normal(2, 2, ROWS, WIDTH)
    d[0] *= 1e12  # Its weight is tiny, and undoes the scale.
    a[1] /= 1000
    expected = np.sum(wide(a[1]).T @ wide(d[1]) * W)
    assert jax.jit(jax.grad(total))(1.0, a, d) == pytest.approx(expected, rel=1e-4)


def test_a_factor_is_computed_once_for_its_norm_and_its_sum():
    """XLA repeats cheap steps in each reader's kernel, and may round them differently there."""

    def loss(w, batch):
        return product(w, (batch[0] * 1.2345 + batch[1], batch[0]))

    batch = normal(4, 1, WIDTH), normal(4, 1, WIDTH, seed=1)
    text = jax.jit(ox.clipped_grad(loss, 1.0)).lower(W, batch).compile().as_text()
    assert text.count("constant(1.2345)") == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "expected"),
    [
        (jnp.bfloat16, None, ("DEFAULT", "bf16")),
        (np.float32, None, ("tf32", "f32")),
        (np.float32, "highest", ("HIGHEST", "f32")),
    ],
)
def test_products_on_cuda_follow_the_precision_of_the_users_own(dtype, precision, expected):
    def loss(w, batch):
        return jnp.sum(jnp.matmul(batch[0], w, precision=precision) * batch[1])

    batch = (jax.ShapeDtypeStruct((4, ROWS, WIDTH), dtype),) * 2
    traced = jax.jit(ox.clipped_grad(loss, 1.0)).trace(W.astype(dtype), batch)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    found = re.findall(r"dot_general(.*)\(tensor<(.*?)x(b?f\d+)>", text)
    asked = {
        (re.findall("DEFAULT|HIGH\\w*|tf32", x)[-1], t) for x, shape, t in found if "x" in shape
    }
    assert asked == {expected}


def test_an_outer_product_does_not_ask_for_tf32_by_name():
    """XLA fails to compile that for a GPU."""
    multiply = jax.jit(lambda x: _arithmetic.einsum("ti,tj->ij", x, x, _arithmetic.Format(11, 8)))
    assert "tf32" not in multiply.trace(W[:1]).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_built_gradients_keep_the_bound_whatever_they_hold(platform, dtype):
    """So many rows are built. An accelerator holds them with no markers, in the layer's dtype."""
    grad, w = ox.clipped_grad(product, 1.0), normal(80, 80)
    clean, rng = normal(2, 2, 100, 80), np.random.default_rng(0)
    assert grad.explain(w, tuple(clean.astype(dtype))).leaves["<root>"].way == "built"
    grad = jax.jit(grad)
    other = grad(w, tuple(clean.astype(dtype)), mask=~FIRST).value
    expected = wide(clean[0, 1]).T @ wide(clean[1, 1])
    assert norm([other - expected / norm([expected])]) < (1e-5 if dtype == np.float32 else 2**-7)
    for size in [*10 ** rng.uniform(-42, 38, 60), np.nan, np.inf, -np.inf]:
        batch = clean.copy()
        with np.errstate(over="ignore"):
            batch[0, 0] *= size
        moved = norm([grad(w, tuple(batch.astype(dtype)), mask=FIRST | True).value - other])
        assert moved <= (1 + 1e-6 if np.isfinite(size) else 0)
        assert moved > 0.999 or not 1 < size < 1e30


def test_an_accelerator_leaves_room_for_its_approximate_arithmetic(platform):
    """Its root and its quotient may be off by 2^-23 and 2^-22, and the CPU's are not."""
    grad = ox.clipped_grad(lambda w, x: w * x.sum(), 1.0)
    for x in 1.0, 3.0:
        below = 1 - float(grad(np.float32(0), np.float32([x])).value)
        assert below < 2**-20 if platform == "cpu" else 2**-20 < below < 2**-18


def test_products_on_a_cpu_ignore_a_lower_default_precision():
    with jax.default_matmul_precision("bfloat16"):
        grad = jax.jit(ox.clipped_grad(lambda w, b: product(w[0], b) + jnp.sum(w[1] * b[0]), 1.0))
        text = grad.lower((W, W[None, :1]), (normal(4, ROWS, WIDTH),) * 2).as_text()
    assert set(re.findall(r"dot_general.*precision = \[(\w+),", text)) == {"HIGHEST"}


@pytest.mark.parametrize(("target", "bits"), [("cuda", 11), ("tpu", 8)])
def test_factors_are_rounded_and_computed_once_on_accelerators(target, bits):
    float32 = _arithmetic.format_of(None, np.dtype("float32"))
    traced = jax.jit(lambda x: _arithmetic.settled(x, float32)).trace(W)
    text = traced.lower(lowering_platforms=(target,)).as_text()
    assert re.search(f"reduce_precision.* e8m{bits - 1} .*optimization_barrier", text, re.DOTALL)


def test_a_weight_that_underflows_in_a_factor_cannot_undo_a_cancellation():
    """Two rows cancel but for a tenth. Times the weight, one would be flushed to zero."""
    a = np.outer([1e-9, 1e-7], np.ones(WIDTH)).astype(np.float32)
    d = np.outer([1e8, -1.1e6], np.ones(WIDTH)).astype(np.float32)
    result = ox.clipped_grad(product, 1e-30)(W, (a[None], d[None])).value
    assert norm([result]) == pytest.approx(1e-30, rel=1e-5, abs=0)


@pytest.mark.sweep
def test_rounding_a_weighted_factor_cannot_undo_a_mild_cancellation(platform):
    """Two rows cancel but for about a tenth: too little for the margin to put them in doubt."""
    grad, rng = jax.jit(ox.clipped_grad(product, 1.0)), np.random.default_rng(0)
    d = np.outer([1, -1], np.ones(WIDTH)).astype(np.float32)
    for first in rng.uniform(1, 2, 50):
        a = np.outer([first, first * rng.uniform(0.8, 0.9)], np.ones(WIDTH)).astype(np.float32)
        assert 0.97 < norm([grad(W, (a[None], d[None])).value]) <= 1 + 1e-6


def test_no_sum_of_squares_is_longer_than_the_margin_allows_for():
    jaxpr = jax.make_jaxpr(_arithmetic.sum_of_squares)(np.zeros((1, 3_000_001), np.float32))
    sums = [eqn for eqn in _jaxpr.with_inner(jaxpr.eqns) if eqn.primitive.name == "reduce_sum"]
    lengths = [eqn.invars[0].aval.size // eqn.outvars[0].aval.size for eqn in sums]
    assert max(lengths) <= 2048
    assert sum(lengths) <= _arithmetic.long_sum_roundings(3_000_001)
