"""Each way of using a weight gives the loop's result, by the way that is expected."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax import lax

import optix_ops as ox
from tests.privacy.reference import TOLERANCE, check_against_loop, normal, tokens

WIDTH = 32
X, IDS = normal(5, 3, WIDTH), tokens(5, 3, below=WIDTH)
IDS[0] = 7  # A token that repeats within one example.


def energy(y):
    """A loss in which every entry has its own slope."""
    return jnp.sum(jnp.sin(y) * normal(*y.shape, seed=1))


@jax.custom_vjp
def custom_product(x, w):
    return x @ w


custom_product.defvjp(
    lambda x, w: (x @ w, (x, w)),
    lambda saved, d: (d @ saved[1].T, 2 * jnp.einsum("bti,bto->io", saved[0], d)),
)


def recurrence(w, x, **options):
    def cell(h, row):
        h = jnp.tanh(h @ w + row)
        return h, h

    return lax.scan(cell, x[:, 0], x.swapaxes(0, 1), **options)[1]


FACTORED = {
    "one row": lambda w, x, i: x[:, 0] @ w,
    "rows": lambda w, x, i: x @ w,
    "transposed": lambda w, x, i: x @ w.T,
    "shared": lambda w, x, i: jnp.tanh(x @ w) @ w,
    "shared transposed": lambda w, x, i: jnp.tanh(x @ w) @ w.T,
    "heads": lambda w, x, i: jnp.einsum("bti,ihd->bhtd", x, w.reshape(WIDTH, 4, 8)),
    "scaled": lambda w, x, i: x[:1] @ (-w * 3 / x[0, 0, 0]),
    "flipped": lambda w, x, i: x @ w[::-1],
    "sliced": lambda w, x, i: x @ w[:, 4:],
    "split": lambda w, x, i: (x @ jnp.split(w, 2, 1)[0]) * (x @ jnp.split(w, 2, 1)[1]),
    "joined": lambda w, x, i: x @ jnp.concatenate([w, 2 * w], 1),
    "tiled": lambda w, x, i: jnp.einsum("bti,tio->bto", x, jnp.broadcast_to(w, (3, *w.shape))),
    "look-up": lambda w, x, i: w[i],
    "look-up of columns": lambda w, x, i: w[:, i],
    "look-up of one row": lambda w, x, i: w[i[0, 0]],
    "look-up from the end": lambda w, x, i: w[i - WIDTH],
    "look-up, filled": lambda w, x, i: jnp.take(w, 2 * i - 1, 0, mode="fill", fill_value=0),
    "look-up, clamped": lambda w, x, i: jnp.take(w, 2 * i - 9, 0, mode="clip"),
    "look-up with a padding row": lambda w, x, i: w.at[IDS[0, 0]].set(0)[i],
    "tied, with a row of zeros": lambda w, x, i: jnp.tanh((v := w.at[IDS[0, 0]].set(0))[i]) @ v.T,
    "two look-ups": lambda w, x, i: w[i] * w[i[:, ::-1]],
    "tied": lambda w, x, i: jnp.tanh(w[i]) @ w.T,
    "tied by columns": lambda w, x, i: jnp.tanh(w.T[i]) @ w,
    "rows and columns": lambda w, x, i: w[i] * w.T[i],
    "recurrence": lambda w, x, i: recurrence(w, x),
    "reversed recurrence": lambda w, x, i: recurrence(w, x @ w, reverse=True, unroll=2),
    "nested loops": lambda w, x, i: lax.map(lambda s: recurrence(w, s * x), jnp.arange(1.0, 3)),
    "look-up in a loop": lambda w, x, i: lax.map(lambda j: jnp.tanh(w[j]), i.T),
    "checkpoint": lambda w, x, i: jax.checkpoint(lambda w: jnp.tanh(x @ w) @ w)(w),
    "custom_vjp": lambda w, x, i: custom_product(x, w),
    "single entries": lambda w, x, i: w[i, i[:, ::-1]],
    "stacked": lambda w, x, i: jnp.einsum("bti,kio->btko", x, jnp.stack([w, 2 * w])),
    "look-up, unsigned": lambda w, x, i: jnp.take(w, i.astype("uint32") << 27, 0, mode="clip"),
    "with a penalty": lambda w, x, i: x @ w + jnp.sum(w**2) / 100,
    "with an L1 penalty": lambda w, x, i: x @ w + jnp.sum(jnp.abs(w)) / 100,
    "only a penalty": lambda w, x, i: x * jnp.sum(w**2) / 100,
    "penalized look-up": lambda w, x, i: w[i] + jnp.sum(w**2) / 100,
    "penalized recurrence": lambda w, x, i: recurrence(w, x) + jnp.sum(w**2) / 100,
    "penalized slices": lambda w, x, i: (x @ w[:, :16]) * (x @ w[:, 16:]) + jnp.sum(w**2) / 100,
    "normalized": lambda w, x, i: x @ (w / jnp.linalg.norm(w)),
    "normalized columns": lambda w, x, i: x @ (w / jnp.linalg.norm(w, axis=0, keepdims=True)),
    "normalized rows": lambda w, x, i: x @ (w / jnp.linalg.norm(w, axis=1, keepdims=True)),
    "normalized look-up": lambda w, x, i: (w / jnp.linalg.norm(w, axis=1, keepdims=True))[i],
    "standardized": lambda w, x, i: x @ jax.nn.standardize(w, 0) / 6,
    "normalized and penalized": lambda w, x, i: (
        x @ (w / jnp.linalg.norm(w, axis=0, keepdims=True)) + jnp.sum(w**2) / 100
    ),
}
BUILT = {
    "entry by entry": lambda w, x, i: x @ (w * w),
    "branch": lambda w, x, i: lax.cond(x[0, 0, 0] > 0, lambda: x[:1] @ w, lambda: w[i[:1]]),
    "overlapping slices": lambda w, x, i: (x @ w[:, :20]) * (x @ w[:, 12:]),
    "an entry set to zero": lambda w, x, i: x @ w.at[1, 2].set(0),
    "strided": lambda w, x, i: x @ w[:, ::2],
    "window": lambda w, x, i: lax.dynamic_slice_in_dim(w, i[0, 0], 2),
    "many rows": lambda w, x, i: jnp.tile(x, (1, 20, 1)) @ w,
    "carried": lambda w, x, i: lax.fori_loop(0, 2, lambda _, v: v * jnp.tanh(x[:1] @ v).mean(), w),
    "unknown primitive": lambda w, x, i: x @ jnp.cumsum(w, 0),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", FACTORED | BUILT)
def test_one_weight(name):
    layer = (FACTORED | BUILT)[name]
    params = {"w": normal(WIDTH, WIDTH) / 6}
    tolerance = 5e-5 if name == "only a penalty" else TOLERANCE
    ways = check_against_loop(lambda p, b: energy(layer(p["w"], *b)), params, (X, IDS), tolerance)
    assert ways == {"w": "factors" if name in FACTORED else "built"}


@pytest.mark.slow
def test_layers_stacked_for_scan_with_a_tied_embedding():
    def loss(params, ids):
        layer = jax.checkpoint(lambda h, p: (jnp.tanh(h @ p["w"] + p["b"][None, None]), None))
        h, _ = lax.scan(layer, params["table"][ids], params["layers"])
        return energy(h @ params["table"].T)

    layers = {"w": normal(3, WIDTH, WIDTH) / 6, "b": normal(3, WIDTH)}
    params = {"table": normal(1500, WIDTH) / 6, "layers": layers}
    ways = check_against_loop(loss, params, IDS, 5e-5)
    assert ways == {"layers/b": "built", "layers/w": "factors", "table": "factors"}


def test_experts_are_a_batch_of_products():
    params = {"w": normal(3, WIDTH, 24) / 6, "unused": normal(4)}
    ways = check_against_loop(lambda p, x: energy(jnp.einsum("bei,eio->beo", x, p["w"])), params, X)
    assert ways == {"w": "factors", "unused": "zero"}


def test_lora_beside_frozen_weights():
    def loss(p, x):
        frozen = lax.stop_gradient(p["frozen"])
        return energy(x @ frozen + (x @ p["a"]) @ p["b"] + x @ (frozen + p["c"] @ p["d"]))

    shapes = {"frozen": (WIDTH, WIDTH), "a": (WIDTH, 16), "b": (16, WIDTH)}
    shapes |= {"c": (WIDTH, 2), "d": (2, WIDTH)}
    ways = check_against_loop(loss, {name: normal(*s) / 6 for name, s in shapes.items()}, X)
    assert ways == {"frozen": "zero", "a": "factors", "b": "factors", "c": "built", "d": "built"}


def stacked_lora(a, b, x, i):
    kernels = jnp.einsum("lir,lro->lio", a.reshape(2, 256, 4), b.reshape(2, 4, 256))
    return lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, kernels)[0]


MERGED = {
    "LoRA": lambda a, b, x, i: x @ (np.eye(256, dtype="f") + 0.5 * (a @ b)),
    "transposed": lambda a, b, x, i: x @ (b.T @ a.T),
    "heads": lambda a, b, x, i: jnp.einsum("bti,ihd->bthd", x, (a @ b).reshape(256, 4, 64)),
    "shared": lambda a, b, x, i: (lambda w: jnp.tanh(x @ w) @ w.T)(a @ b),
    "stacked": stacked_lora,
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", MERGED)
def test_a_product_of_two_weights_is_never_built_for_each_example(name):
    def loss(params, batch):
        return energy(MERGED[name](*params, *batch))

    params, batch = (normal(256, 8) / 9, normal(8, 256) / 9), (normal(5, 3, 256), IDS)
    assert set(check_against_loop(loss, params, batch).values()) == {"factors"}
    leaves = ox.clipped_grad(loss, 1.0).explain(params, batch).leaves.values()
    assert sum(leaf.bytes for leaf in leaves) < 5 * 256 * 256 * 4 / 10


def test_a_factorized_embedding():
    params = normal(300, 8), normal(8, 100)
    check_against_loop(lambda p, ids: energy((p[0] @ p[1])[ids] / 3), params, IDS)
    params = normal(300, 8), normal(300, 8, 100)
    check_against_loop(lambda p, i: energy(jnp.einsum("vr,vro->vo", *p)[i] / 3), params, IDS)


@pytest.mark.parametrize("stored", [jnp.float32, jnp.bfloat16])
def test_mixed_precision(stored):
    def loss(w, x):
        return energy((x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32))

    # The loop's own gradients are rounded to bfloat16, whose last place is 2**-7.
    ways = check_against_loop(loss, normal(WIDTH, WIDTH).astype(stored), X, 2**-7)
    assert ways == {"<root>": "factors"}


def test_complex_weights():
    params = {"w": normal(WIDTH, WIDTH) + 1j * normal(WIDTH, WIDTH, seed=1), "v": normal(WIDTH, 20)}
    ways = check_against_loop(lambda p, x: energy(jnp.abs(x @ p["w"] @ p["v"]) / 30), params, X)
    assert ways == {"w": "built", "v": "built"}


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        params = {
            "w": np.float64(normal(WIDTH, WIDTH)) / 6,
            "b": normal(1, 1, WIDTH) * np.float64(1),
        }
        loss = lambda p, ids: energy(jnp.tanh(p["w"][ids] + p["b"]) @ p["w"].T)  # noqa: E731
        assert check_against_loop(loss, params, IDS, 1e-6)["w"] == "factors"


CONVOLUTIONS = {
    "1-D": ((6,), (3,), {}),
    "1-D causal and dilated": ((7,), (3,), {"padding": [(4, 0)], "rhs_dilation": (2,)}),
    "2-D": ((4, 5), (3, 2), {"padding": "SAME"}),
    "strided": ((7, 6), (3, 3), {"window_strides": (2, 3), "padding": [(1, 0), (2, 2)]}),
    "cropped": ((7, 6), (2, 2), {"window_strides": (2, 1), "padding": [(-1, 0), (0, -2)]}),
    "grouped": ((4, 4), (3, 3), {"feature_group_count": 2}),
    "depthwise": ((4, 4), (3, 3), {"feature_group_count": 16}),
    "transposed": ((2, 2), (3, 3), {"lhs_dilation": (2, 2), "padding": [(1, 2), (1, 1)]}),
    "3-D": ((3, 3, 3), (2, 2, 2), {}),
    "large image": ((16, 16), (3, 3), {}),
    "large and strided": ((21, 20), (3, 2), {"window_strides": (2, 1), "padding": "SAME"}),
    "large and dilated": ((12, 9), (2, 3), {"rhs_dilation": (3, 2), "padding": [(2, -1), (3, 4)]}),
    "large and transposed": ((40,), (4,), {"lhs_dilation": (2,), "padding": [(2, 1)]}),
}


@pytest.mark.sweep
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions(name):
    image, taps, options = CONVOLUTIONS[name]
    options = {"window_strides": (1,) * len(taps), "padding": "VALID"} | options
    features = 16 // options.get("feature_group_count", 1)
    x, w = normal(5, 16, *image), normal(32, features, *taps) / 10
    if list(CONVOLUTIONS).index(name) % 2:  # Every other one has its features last.
        space = "DHW"[-len(taps) :]
        options["dimension_numbers"] = f"N{space}C", f"{space}IO", f"N{space}C"
        x, w = np.moveaxis(x, 1, -1), np.moveaxis(w, (1, 0), (-2, -1))
    ways = check_against_loop(lambda w, x: energy(lax.conv_general_dilated(x, w, **options)), w, x)
    assert ways["<root>"] == ("built" if name.startswith(("depthwise", "large")) else "factors")


VIEWS = [
    lambda w: w,
    lambda w: w.T,
    lambda w: w[::-1],
    lambda w: -w / 2,
    lambda w: jnp.tanh(w),
    lambda w: w[:, :2] @ w[-2:],
    lambda w: w.reshape(4, 8, WIDTH).swapaxes(0, 1).reshape(WIDTH, WIDTH),
    lambda w: w.reshape(WIDTH, 2, 16).transpose(2, 0, 1).reshape(WIDTH, WIDTH),
    lambda w: jnp.concatenate([w[:, 8:], w[:, :8]], 1),
]
USES = [
    lambda w, h, i: h @ w,
    lambda w, h, i: jnp.einsum("oi,bti->bto", w, h),
    lambda w, h, i: jnp.einsum("bthd,hdo->bto", h.reshape(1, 3, 4, 8), w.reshape(4, 8, WIDTH)),
    lambda w, h, i: h + w[i],
    lambda w, h, i: h * w[i[0, 1]][None, None],
    lambda w, h, i: jnp.where(h > 0, h @ w, w[i]),
    lambda w, h, i: lax.cond(h.sum() > 0, lambda: h @ w, lambda: h),
    lambda w, h, i: recurrence(w, h).swapaxes(0, 1),
]
layers = st.tuples(st.integers(0, 1), *(st.integers(0, len(x) - 1) for x in (VIEWS, USES)))


@given(st.lists(layers, min_size=1, max_size=4))
@pytest.mark.slow
def test_generated_losses(layers):
    def loss(params, batch):
        h, ids = (x[:1] for x in batch)  # The uses are written for one example.
        for weight, view, use in layers:
            h = jnp.tanh(USES[use](VIEWS[view](params[weight]), h, ids))
        return energy(h)

    check_against_loop(loss, [normal(WIDTH, WIDTH, seed=i) / 6 for i in range(2)], (X, IDS))


@pytest.mark.slow
def test_dora_builds_nothing_as_large_as_its_frozen_weight():
    frozen = normal(256, 256) / 16

    def loss(params, x):
        w = frozen + params["down"] @ params["up"]
        return energy(x @ (params["size"] * w / jnp.linalg.norm(w, axis=0, keepdims=True)))

    params = {"down": normal(256, 4) / 9, "up": normal(4, 256) / 9, "size": normal(1, 256)}
    x = normal(32, 2, 256)
    check_against_loop(loss, params, x)
    program = jax.jit(ox.clipped_grad(loss, 1.0)).lower(params, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < len(x) * frozen.nbytes / 3


def test_a_standardized_kernel():
    def loss(w, x):
        return energy(lax.conv(x, jax.nn.standardize(w, (1, 2, 3)) / 12, (1, 1), "SAME"))

    assert (
        check_against_loop(loss, normal(32, 16, 3, 3), normal(5, 16, 3, 3))["<root>"] == "factors"
    )


@pytest.mark.sweep
@pytest.mark.parametrize("microbatch_size", [None, 2])
def test_ragged_dot_with_rows_for_no_expert(microbatch_size):
    def loss(params, batch):
        x, sizes = batch[0][0], jnp.bincount(batch[1][0] % 5, length=4)
        return energy(
            lax.ragged_dot(jnp.tanh(lax.ragged_dot(x, params[0], sizes)), params[1], sizes)
        )

    params = normal(4, WIDTH, 24) / 6, normal(4, 24, WIDTH) / 6
    ways = check_against_loop(loss, params, (X, IDS), microbatch_size=microbatch_size)
    assert set(ways.values()) == {"factors"}


def test_weights_that_are_stacked_for_a_loop():
    def loss(weights, x):
        return energy(lax.scan(lambda h, w: (jnp.tanh(h @ w), None), x, jnp.stack(weights))[0])

    weights = [normal(WIDTH, WIDTH, seed=i) / 6 for i in range(3)]
    assert set(check_against_loop(loss, weights, X).values()) == {"factors"}


def test_a_checkpointed_step_is_still_computed_again():
    loss = jax.checkpoint(lambda w, x: energy(jnp.tanh(x @ w) @ w))
    traced = jax.jit(ox.clipped_value_and_grad(loss, 1.0)).trace(normal(WIDTH, WIDTH), X)
    assert "optimization_barrier" in traced.lower().as_text()
