import functools
import hashlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from scipy import stats

import optix_ops as ox
from optix_ops._privacy._random import _box_muller, _chacha, _cipher, _normal, _tiles
from tests.privacy.checked import make_plan
from tests.privacy.reference import assert_independent, chacha8, seeded_system

SECRET = np.arange(1, 9, dtype=np.uint32) * np.uint32(0x9E3779B9)
LARGE = 1 << 19


def words(text):
    return np.frombuffer(bytes.fromhex(text), "<u4")


def test_chacha8_matches_the_published_vector():
    """Test case 8 of draft-strombergson-chacha-test-vectors-01: 256 bits, 8 rounds, two blocks."""
    key = words("c46ec1b18ce8a878725a37e780dfb7351f68ed2e194c79fbc6aebee1a667975d")
    stream = words(
        "838751b42d8ddd8a3d77f48825a2ba752cf4047cb308a5978ef274973be374c9"
        "6ad848065871417b08f034e681fe46a93f7d5c61d1306614d4aaf257a7cff08b"
        "16f2fda170cc18a4b58a2667ed962774af792a6e7f3c77992540711a7a136d7e"
        "8a2f8d3f93816709d45a3fa5f8ce72fde15be7b841acba3a2abd557228d9fe4f"
    )
    address = [np.array([0, 1], np.uint32), np.uint32(0), *words("1ada31d5cf688221")]
    block = _chacha.block([*_chacha.first_words(key), *address])
    np.testing.assert_array_equal(np.stack(block, 1).ravel(), stream)
    np.testing.assert_array_equal(chacha8(key, *address).ravel(), stream)


def by_formula(first, size, step, names, secret):
    """The noise of a leaf whose entries are numbered from `first`, in float64."""
    tile, row, side, within = np.unravel_index(np.arange(first, first + size), (2**26, 4, 2, 8))
    label = np.frombuffer(hashlib.shake_256(repr(list(names)).encode()).digest(4), "<u4")[0] | 1
    block = chacha8(secret, 64 * tile + within, 0, step, label)
    angle_word, *digits = block.reshape(size, 4, 4)[np.arange(size), row].T
    uniform = sum(digit * 2.0 ** (-32 * n) for n, digit in enumerate(digits, 1))
    angle = (np.int32(angle_word) // 256 + 0.5) * np.pi / 2**24
    mirror = 1 - 2.0 * (angle_word % 2)
    return np.sqrt(-2 * np.log(uniform)) * np.where(side, mirror * np.cos(angle), np.sin(angle))


def assert_follows_the_formula(noise, first, names, step=7, secret=SECRET):
    expected = by_formula(first, noise.size, step, names, secret)
    # A float32 near 1 has a coarse logarithm, so the smallest radii are less exact.
    assert np.all(abs(noise.ravel() - expected) < 2e-6 + 1e-7 / np.maximum(abs(expected), 2e-4))


def draw(leaves, step=7, secret=SECRET, names=None, noise_multiplier=1.0):
    names = names or "abcdefg"[: len(leaves)]
    return _normal.gaussian_like(secret, jnp.int32(step), leaves, names, noise_multiplier)


@pytest.fixture(scope="module")
def drawn():
    leaves = [np.zeros(shape, "f") for shape in [(512, 1024), (3, 5), (), (0, 2), (256, 256)]]
    return leaves, jax.device_get(draw(leaves))


@pytest.fixture
def patch(monkeypatch):
    """Replaces a function under the noise, with no trace kept from before or for later."""
    traced = _tiles.draw, _tiles._Stream.rows, _tiles._Stream.tiles
    for function in traced:
        function.clear_cache()
    yield monkeypatch.setattr
    for function in traced:
        function.clear_cache()


def test_each_entry_follows_the_formula_from_words_of_its_own(drawn):
    # The small leaves come first, and a large one starts at a multiple of 128.
    for first, noise in zip([65664, 0, 15, 16, 16], drawn[1], strict=True):
        assert_follows_the_formula(noise, first, "abcde")


def test_a_later_run_goes_on_in_the_middle_of_a_tile():
    # A leaf of another dtype is drawn entry by entry, and ends the run before it.
    with jax.enable_x64():
        noise = jax.device_get(draw([np.zeros(70, "f"), np.zeros(13), np.zeros(200, "f")]))
    for first, leaf in zip([0, 70, 83], noise, strict=True):
        assert_follows_the_formula(leaf, first, "abc")


def test_accelerators_draw_the_same_numbers(patch):
    patch(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    assert_follows_the_formula(np.asarray(draw([np.zeros((7, 143), "f")])[0]), 0, "a")


@pytest.mark.sweep
@pytest.mark.parametrize("on_a_cpu", [True, False])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_a_sharded_leaf_gets_the_same_noise_and_each_device_draws_its_own_part(
    drawn, patch, kind, on_a_cpu
):
    leaves, expected = drawn
    if not on_a_cpu:
        patch(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    sharding = NamedSharding(jax.make_mesh((2, 2), ("x", "y"), (kind, kind)), P("x", "y"))
    leaves = [jax.device_put(x, sharding) if x.size > 1000 else x for x in leaves]
    add = jax.jit(lambda leaves: list(map(jnp.add, leaves, draw(leaves)))).lower(leaves).compile()
    for actual, wanted in zip(add(leaves), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, atol=1e-6)
    if on_a_cpu:
        assert add.memory_analysis().temp_size_in_bytes < leaves[0].nbytes / 2
    else:  # A quarter of the leaf's (512, 16) tiles of 8 blocks.
        assert "u32[256,8,8]" in add.as_text()
        assert "u32[512,16,8]" not in add.as_text()


@pytest.mark.parametrize("devices", [1, 4])
def test_a_tiny_leaf_runs_the_cipher_in_one_kernel(devices):
    mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,))
    leaf = jax.device_put(np.zeros(64 * devices, "f"), NamedSharding(mesh, P("x")))
    add = jax.jit(lambda x, step: x + draw([x], step)[0]).lower(leaf, 7).compile()
    assert add.as_text().count(" fusion(") < 20
    assert_follows_the_formula(np.asarray(add(leaf, 7)), 0, "a")


def test_the_noise_is_standard_normal(drawn):
    x = np.float64(drawn[1][0]).ravel()
    assert stats.kstest(x, "norm").pvalue > 0.01
    assert stats.normaltest(x).pvalue > 0.01
    assert abs(x.var() - 1) < 4 * np.sqrt(2 / x.size)
    for limit in 3, 4:
        beyond = np.sum(abs(x) > limit)
        assert stats.binomtest(beyond, x.size, 2 * stats.norm.sf(limit)).pvalue > 0.01
    assert_independent(x[: 256 * 256], np.float64(drawn[1][4]))
    for lag in 1, 2, 8, 16, 32, 48, 64, 1024, x.size // 2:
        assert_independent(x[lag:], x[:-lag])
        assert_independent(x[lag:] ** 2 - 1, x[:-lag] ** 2 - 1)


def test_the_step_the_names_and_every_word_of_the_secret_change_it(drawn):
    leaves, noise = drawn
    others = [draw(leaves, step=8), draw(leaves, names="vwxyz")]
    others += [draw(leaves, secret=SECRET ^ word) for word in np.eye(8, dtype=np.uint32)]
    for other in others:
        assert_independent(noise[4], np.asarray(other[4]))


@pytest.mark.parametrize("count", [3, 7])
def test_the_radius_follows_its_formula_to_the_end_of_the_tail(count):
    digits = np.triu(np.random.default_rng(0).integers(1, 2**32, (count + 1, count), np.uint32))
    numbers = np.array([int.from_bytes(row.astype(">u4").tobytes()) + 0.5 for row in digits])
    actual = _box_muller.radius_from(list(jnp.array(digits.T)), np.float32)
    np.testing.assert_allclose(actual, np.sqrt(-2 * np.log(numbers / 2.0 ** (32 * count))), 1e-6)


@pytest.mark.parametrize(("multiplier", "end"), [(0.39, 17.661), (0.4, 11.596)])
def test_the_noise_ends_where_the_accountant_takes_it_to(patch, multiplier, end):
    # Words of zero give the largest radius, and an angle of next to 0.
    patch(_chacha, "block", lambda start: [start[12] * 0] * 16)
    plan, params = make_plan(noise_multiplier=multiplier), np.zeros(16, "f")
    tx, grad = plan.optimizer(optax.identity()), plan.clipped_grad(lambda p, x: 0 * p[0])
    state = tx.init(params)
    z, _ = jax.jit(tx.update)(grad(params, plan.load(np.zeros(60), state)[0]), state)
    assert z.max() * plan.batch_size / multiplier / plan.clip_norm == pytest.approx(end, abs=1e-3)
    assert _normal.largest_radius(multiplier) == pytest.approx(end, abs=1e-3)


def test_a_second_block_gives_the_long_tail_its_further_digits():
    words, low = np.arange(14, dtype=np.uint32), np.uint32([195])
    kind = _tiles.Kind(sides=2, blocks=2, dtype=np.float32, make=None)
    rows = np.array(_tiles._Stream(words, kind).rows(low, np.uint32(0)))[..., 0]
    blocks = _chacha.block([*words[:12], np.uint32([195, 203]), np.uint32(0), *words[12:]])
    np.testing.assert_array_equal(rows, np.hstack(np.array(blocks).T.reshape(2, 4, 4)))
    assert_follows_the_formula(draw([np.zeros(200, "f")], noise_multiplier=0.1)[0], 0, "a")


def test_no_two_entries_share_a_number_however_large_the_leaves_are():
    shapes = [(2**31,)] * 5 + [(3, 2**16, 2**16), (5,), (2**20, 2**13), (LARGE,)]
    leaves = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    spans = []
    for place in _tiles._places(leaves):
        slabs = leaves[place.leaf].size // place.entries
        assert place.low + place.entries < 2**32
        spans += [((place.high + i << 32) + place.low, place.entries) for i in range(slabs)]
    spans.sort()
    assert all(a + length <= b for (a, length), (b, _) in itertools.pairwise(spans))
    assert sum(length for _, length in spans) == sum(x.size for x in leaves)


def test_the_entries_of_a_leaf_beyond_32_bits_are_numbered_in_two_words():
    def last_entry():  # XLA computes only this one.
        words = _tiles._counters(jnp.zeros((3, 2**16, 2**15 + 1), bool))
        return [word[-1, -1, -1] for word in words]

    assert list(map(int, jax.jit(last_entry)())) == [2**31 + 2**16 - 1, 2]


def test_each_word_of_an_encrypted_array_has_a_word_of_chacha_as_its_pad():
    plain = [np.arange(300, dtype=np.uint32).reshape(3, 100), np.zeros(50, np.uint32)]
    encrypted = _cipher.with_pads(SECRET, jnp.int32(7), plain)
    tile, word, within = np.unravel_index(np.arange(350), (3, 16, 8))
    pads = chacha8(SECRET, 128 * tile + within, 0, 7, 1)[np.arange(350), word]
    found = np.concatenate([(x ^ y).ravel() for x, y in zip(encrypted, plain, strict=True)])
    np.testing.assert_array_equal(found, pads)


def test_through_the_optimizer_every_part_of_every_leaf_gets_noise_of_the_planned_size():
    plan = make_plan(clip_norm={"a": 3.0, "b": 4.0})
    params = {"a": np.zeros(40_000, jnp.bfloat16), "b": np.zeros(40_000, np.complex64)}
    tx = plan.optimizer(optax.identity(), key=0)
    grad = plan.clipped_grad(lambda p, x: 0 * (p["a"][0] + p["b"][0].real))
    state, history, step = tx.init(params), [], jax.jit(lambda s, b: tx.update(grad(params, b), s))
    for batch in plan.load(np.zeros(60), state)[:2]:
        z, state = step(state, batch)
        history += [np.float64(x) for x in (z["a"], z["b"].real, z["b"].imag)]
    assert [x.std() for x in history] == pytest.approx([2.0 * 5 / 12] * 6, rel=0.015)
    for one, other in itertools.combinations(history, 2):
        assert_independent(one, other)


STANDARD = ox.privatize(2.0, 1.5, 3)  # 1.5 * 2.0 / 3 is 1.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def privatized(state, name="a", size=10_000, dtype=np.float32):
    """The noise of a step of `privatize` on one leaf, and the next state."""
    zeros = {name: ox.Clipped(jnp.zeros(size), 2.0, np.dtype(dtype))}
    updates, state = STANDARD.update(zeros, state)
    return updates[name], state


def state_with(key):
    return ox.privatize(2.0, 1.5, 3, key=key).init(None)


def test_each_step_of_privatize_replaces_its_key_by_a_block_that_no_noise_uses():
    """Going back from the stored key would take ChaCha's key from its output."""
    with seeded_system(0):
        state, history = STANDARD.init(None), []
    key = np.frombuffer(np.random.default_rng(0).bytes(32), "<u4")
    for count in 1, 2, 3:
        noise, state = jax.device_get(privatized(state))
        assert_follows_the_formula(noise, 0, "a", step=0, secret=key)
        # The last word of the address is odd in all blocks of the noise.
        key = chacha8(key, 0, 0, 0, 0)[0, :8]
        assert [x.tolist() for x in jax.tree.leaves(state)] == [count, key.tolist()]
        history.append(noise)
    for earlier, step in itertools.product(history, range(3)):
        assert_independent(earlier, by_formula(0, earlier.size, step, "a", key))


@pytest.mark.parametrize("count", [0, 2**31 - 1])
def test_a_count_that_is_reset_or_cannot_grow_does_not_repeat_the_noise(count):
    first, state = privatized(state_with(0)._replace(count=jnp.int32(count)))
    second, _ = privatized(state._replace(count=jnp.int32(count)))
    assert_independent(np.asarray(first), np.asarray(second))


def test_keys_that_differ_only_in_their_high_bits_differ():
    assert_independent(*(np.asarray(privatized(state_with(key))[0]) for key in (5, 2**40 + 5)))


def test_one_key_on_two_parts_of_a_model_gives_each_its_own_noise():
    assert_independent(*(np.asarray(privatized(state_with(0), name)[0]) for name in "ab"))


def test_bfloat16_noise_has_real_tails():
    x = np.asarray(privatized(state_with(0), "a", 1 << 20, jnp.bfloat16)[0], np.float64)
    assert len(np.unique(x)) > 2000
    assert abs(x).max() > 4.3
    assert x.std() == pytest.approx(1, abs=0.004)


def test_no_seed_of_numpy_and_no_new_compilation_repeats_a_key():
    keys = []
    for _ in range(2):
        np.random.seed(0)
        init = ox.privatize(1.0, 1.0, 1).init
        compiled = jax.jit(init)
        keys += [tuple(f(None).key.tolist()) for f in (init, init, compiled, compiled)]
    assert len(set(keys)) == 8


@pytest.mark.parametrize(
    ("tx", "field"),
    [(make_plan().optimizer(optax.identity()), "run_id"), (ox.privatize(1.0, 1.0, 1), "key")],
)
def test_every_init_draws_words_of_its_own_that_all_devices_share(tx, field):
    def init(params):
        return getattr(tx.init(params), field)

    mesh, params = jax.make_mesh((4,), ("data",), (AxisType.Auto,)), jnp.zeros((4, 3))
    on_shards = jax.shard_map(lambda p: init(p)[None], mesh=mesh, in_specs=P(), out_specs=P("data"))
    drawn = [f(params) for f in (init, jax.jit(init)) for _ in range(2)]
    drawn += [*jax.vmap(init)(params), *jax.jit(jax.vmap(init))(params)]
    for compiled in jax.pmap(init), jax.jit(on_shards):
        for _ in range(2):
            [shared] = np.unique(compiled(params), axis=0)
            drawn.append(shared)
    assert all(len(set(column)) == len(drawn) for column in np.transpose(drawn).tolist())
    assert len(drawn[0]) == {"run_id": 4, "key": 8}[field]
