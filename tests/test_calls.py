"""The parts that read JAX's programs give the same results however JAX spells a call."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import hijax
from jax.sharding import PartitionSpec

import optix_ops as ox
from optix_ops import _jaxpr
from optix_ops._jaxpr import CallKind
from tests.privacy.reference import assert_close, check_against_loop, normal, wide

FLAGS = [f for f in ("jax_remat3", "jax_custom_vjp3", "jax_custom_jvp3") if f in jax.config.values]


@pytest.fixture(autouse=True, params=[False, True], ids=["primitives", "hijax"])
def spelling(request):
    """Functions must be wrapped inside a test, since JAX reads the flags when it wraps them."""
    before = {flag: jax.config.values[flag] for flag in FLAGS}
    for flag in FLAGS:
        jax.config.update(flag, request.param)
    yield
    for flag, value in before.items():
        jax.config.update(flag, value)


# For what each part's own tests do in the other spelling.
hijax_only = pytest.mark.parametrize("spelling", [True], ids=["hijax"], indirect=True)


def with_custom_vjp(f):
    """`f`, with half its gradient."""
    call = jax.custom_vjp(f)
    call.defvjp(lambda *args: (call(*args), args), lambda args, d: jax.vjp(f, *args)[1](d / 2))
    return call


def with_custom_jvp(f):
    """`f`, with half its gradient."""
    call = jax.custom_jvp(f)
    call.defjvp(lambda args, tangents: (call(*args), jax.jvp(f, args, tangents)[1] / 2))
    return call


def named(f):
    policy = jax.checkpoint_policies.save_only_these_names("kept")
    return jax.checkpoint(lambda *args: checkpoint_name(f(*args), "kept"), policy=policy)


def mapped(f):
    call = jax.vmap(with_custom_vjp(f))
    return lambda *args: call(*(x[None] for x in args))[0]


def nested(f):
    return jax.checkpoint(jax.jit(with_custom_vjp(jax.jit(f))))


KINDS = {
    jax.jit: CallKind.PLAIN,
    jax.checkpoint: CallKind.REMAT,
    named: CallKind.REMAT,
    with_custom_jvp: CallKind.CUSTOM_JVP,
    with_custom_vjp: CallKind.CUSTOM_VJP,
    mapped: CallKind.CUSTOM_VJP,
    nested: CallKind.REMAT,
}


def each_of(*calls):
    return pytest.mark.parametrize("call", calls, ids=lambda call: call.__name__)


@each_of(*KINDS)
def test_a_call_is_known_walked_and_opened(call):
    x = normal(3)
    program = jax.make_jaxpr(call(lambda x: lax.sin(x)))(x)
    assert set(map(_jaxpr.kind_of_call, program.eqns)) - {None} == {KINDS[call]}
    assert "sin" in [eqn.primitive.name for eqn in _jaxpr.with_inner(program.eqns)]
    flat = _jaxpr.inlined(program, set(CallKind))
    assert not any(map(_jaxpr.kind_of_call, flat.eqns))
    np.testing.assert_allclose(_jaxpr.evaluate(flat.jaxpr, flat.consts, [x])[0], np.sin(x), 1e-6)


def test_a_call_that_names_an_axis_is_walked_from_outside_its_map():
    total = jax.checkpoint(lambda x: jnp.searchsorted(x, lax.psum(x, "i")))
    spec = PartitionSpec("i")
    mesh = jax.make_mesh((2,), ("i",), (jax.sharding.AxisType.Auto,))
    program = jax.make_jaxpr(jax.shard_map(total, mesh=mesh, in_specs=spec, out_specs=spec))
    assert any("psum" in e.primitive.name for e in _jaxpr.with_inner(program(normal(4)).eqns))


@each_of(jax.checkpoint, named, with_custom_jvp, with_custom_vjp, nested)
def test_init_weight_norm_finds_a_layer_in_a_call(call):
    layer = call(lambda x, w, b: x @ w + b[None])
    x, w = 1 + normal(16, 4), normal(4, 3)
    split = ox.split_weight_norm({"w": w, "b": normal(3)})
    split = ox.init_weight_norm(lambda p: layer(x, p["w"], p["b"]), split)
    t = wide(x) @ (w / np.linalg.norm(wide(w), axis=0))
    expected = 1 / t.std(0), -t.mean(0) / t.std(0)
    chex.assert_trees_all_close((split["w"].g[0], split["b"]), expected, rtol=1e-5)


@pytest.mark.sweep
@hijax_only
@each_of(jax.checkpoint, named, with_custom_vjp)
def test_clipping_keeps_a_weight_in_a_call_as_factors(call):
    layer = call(lambda x, w: jax.nn.relu(x @ w) @ w)
    params = {"w": normal(32, 32) / 6}
    ways = check_against_loop(
        lambda p, x: jnp.sin(layer(x, p["w"])).sum(), params, normal(4, 3, 32), 1e-5
    )
    assert ways == {"w": "factors"}


@hijax_only
def test_clipping_keeps_normalized_and_scanned_weights_in_a_checkpoint_as_factors():
    normalized = jax.checkpoint(lambda x, w: jnp.tanh(x @ (w / jnp.linalg.norm(w))))
    layer = jax.checkpoint(lambda h, w: (jnp.tanh(h @ w), None))

    def loss(p, x):
        return jnp.sin(lax.scan(layer, normalized(x, p["first"]), p["stack"])[0]).sum()

    params = {"first": normal(32, 32), "stack": normal(2, 32, 32) / 6}
    ways = check_against_loop(loss, params, normal(4, 3, 32), 1e-5)
    assert ways == {"first": "factors", "stack": "factors"}


def test_clipping_keeps_the_barrier_of_a_checkpoint():
    """In the traced program, since the arithmetic has barriers of its own on other values."""
    loss = jax.checkpoint(lambda w, x: jnp.sin(jnp.tanh(x @ w) @ w).sum())
    program = jax.make_jaxpr(ox.clipped_value_and_grad(loss, 1.0))(normal(32, 32), normal(4, 3, 32))
    barriers = [eqn for eqn in program.eqns if eqn.primitive.name == "optimization_barrier"]
    assert any((32, 32) in [x.aval.shape for x in eqn.invars] for eqn in barriers)


def in_a_branch(call):
    return lambda f: lambda x: lax.cond(x[0, 0] > 0, call(f), jnp.zeros_like, x)


def normalized(x):
    return x / np.linalg.norm(x)


def assert_examples_stay_apart(normalize):
    x = abs(normal(4, 3)) * np.float32([[1e4], [1], [1], [1]])
    # The check would refuse such a loss. Without it, the bound must hold all the same.
    grad = ox.clipped_grad(lambda w, x: jnp.sum(normalize(x) @ w), 2.0, check_loss=False)
    assert_close(jax.jit(grad)(np.zeros(3, "f"), x), [sum(map(normalized, wide(x)))], 1e-6)


@pytest.mark.sweep
@each_of(with_custom_jvp, with_custom_vjp, in_a_branch(nested))
def test_code_with_a_batching_rule_sees_one_example_at_a_time_in_a_call(call):
    normalize = jax.custom_batching.custom_vmap(lambda x: x / jnp.linalg.norm(x))
    normalize.def_vmap(lambda _, batched, x: (x / jnp.linalg.norm(x), batched[0]))
    assert_examples_stay_apart(call(normalize))


class Normalize(getattr(hijax, "HiPrim", None) or hijax.VJPHiPrimitive):
    """An operation whose batching rule mixes the examples."""

    skip_linearization_on_zero_tangents = True

    def __init__(self, aval):
        self.in_avals, self.out_aval, self.params = (aval,), aval, {}
        super().__init__()

    def expand(self, x):
        return x / jnp.linalg.norm(x)

    def batch(self, axis_data, args, dims):
        return self.expand(*args), dims[0]


def test_a_users_hijax_operation_sees_one_example_at_a_time():
    assert_examples_stay_apart(lambda x: Normalize(jax.typeof(x))(x))


@each_of(jax.checkpoint, with_custom_jvp, with_custom_vjp, in_a_branch(nested))
def test_a_collective_in_a_call_is_refused(call):
    mix = call(lambda x: x + lax.pmean(x, "devices"))
    grad = ox.clipped_grad(lambda w, x: jnp.sum(w * mix(x)), 1.0)
    with pytest.raises(ValueError, match="lets one example change the gradients of others"):
        jax.vmap(grad, (None, 0), axis_name="devices")(jnp.zeros(()), jnp.ones((2, 3, 1)))


@pytest.mark.sweep
@hijax_only
@each_of(jax.checkpoint, with_custom_jvp, with_custom_vjp, mapped)
def test_an_ensemble_of_ragged_scans_has_the_gradient_of_lax_scan(call):
    rows, activation = normal(2, 3, 8), call(lambda x: jnp.tanh(x))

    def cell(w, h, x):
        return activation(h @ w + x), None

    def ours(w):
        xs = ox.ragged.from_padded(rows, np.array([3, 3]))
        return ox.ragged.scan(functools.partial(cell, w), jnp.ones(8), xs)[0]

    def plain(w):
        return jax.vmap(lambda x: lax.scan(functools.partial(cell, w), jnp.ones(8), x)[0])(rows)

    def gradient(scan):
        return jax.jit(jax.grad(lambda ws: jax.vmap(scan)(ws).sum()))(normal(2, 8, 8) / 3)

    chex.assert_trees_all_close(gradient(ours), gradient(plain), rtol=1e-5, atol=1e-6)
