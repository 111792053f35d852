import functools
import re

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from optix_ops._compression._layout import Layout
from optix_ops._compression._selection import largest_mask, largest_positions

LAYOUT = Layout(((123, 321), (1,), (1024,), (37, 3)))
FILLS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "zeros": lambda rng, n: np.zeros(n) * rng.choice([-1, 1], n),
    "ties": lambda rng, n: rng.integers(-2, 3, n),
    "sparse": lambda rng, n: rng.normal(size=n) * (rng.random(n) < 5e-4),
    "ascending": lambda rng, n: np.arange(n),
    "one bit apart": lambda rng, n: 1 + rng.integers(0, 4, n) * 2.0**-23,
    "all exponents": lambda rng, n: 10 ** rng.uniform(-44, 38, n),
    "not finite": lambda rng, n: rng.choice([1, -np.inf, np.nan], n, p=[0.9994, 3e-4, 3e-4]),
}


def buffer_and_answer(fills, seed, k, dtype=np.float32):
    rng, buffer, answer = np.random.default_rng(seed), np.zeros(LAYOUT.size, dtype), []
    starts = np.cumsum(LAYOUT.lengths) - LAYOUT.lengths
    for start, size, fill, count in zip(starts, LAYOUT.sizes, fills, k, strict=True):
        buffer[start : start + size] = FILLS[fill](rng, size)
        x = buffer[start : start + size]
        order = np.lexsort((-np.nan_to_num(np.abs(x), posinf=np.inf), ~np.isnan(x)))
        answer += sorted(start + order[:count])
    return buffer, answer


positions = jax.jit(largest_positions, static_argnums=(1, 2))
mask = jax.jit(largest_mask, static_argnums=1)
any_fills = functools.partial(
    hypothesis.given, fills=st.tuples(*[st.sampled_from([*FILLS])] * 4), seed=st.integers(0, 99)
)


@pytest.mark.sweep
@pytest.mark.parametrize("k", [(39, 1, 40, 111), (9871, 1, 1024, 2)], ids=["blocks", "direct"])
@any_fills()
def test_positions_are_those_of_a_stable_sort(k, fills, seed):
    buffer, answer = buffer_and_answer(fills, seed, k)
    np.testing.assert_array_equal(positions(buffer, LAYOUT, k), answer)


@any_fills(k=st.tuples(*[st.integers(1, size) | st.just(size) for size in LAYOUT.sizes]))
def test_mask_is_that_of_a_stable_sort(k, fills, seed):
    buffer, answer = buffer_and_answer(fills, seed, k)
    np.testing.assert_array_equal(np.flatnonzero(mask(buffer, LAYOUT, np.array(k))), answer)


@pytest.mark.parametrize("count", [3, 40])
def test_few_and_many_leaves_come_back_from_the_buffer(count):
    """Many leaves are joined and cut in other ways, which are quicker to compile."""
    leaves = [np.arange(3 + i % 2, dtype=np.float32) - i for i in range(count)]
    layout = Layout(tuple(x.shape for x in leaves), row=4)

    @jax.jit
    def round_trip(leaves):
        buffer = layout.join(layout.flatten(leaves))
        return layout.unflatten(layout.cut(buffer)), layout.unflatten(layout.cut(buffer > 0))

    values, signs = round_trip(leaves)
    assert [x.tolist() for x in values] == [x.tolist() for x in leaves]
    assert [x.tolist() for x in signs] == [(x > 0).tolist() for x in leaves]


def test_an_accelerator_has_no_loop_of_unknown_length_and_chooses_the_same(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    k = 39, 1, 40, 111
    choose = jax.jit(lambda buffer: largest_positions(buffer, LAYOUT, k))
    for fill in FILLS:
        buffer, answer = buffer_and_answer([fill] * 4, 0, k)
        np.testing.assert_array_equal(choose(buffer), answer)
    assert not re.search(r"\b(while|cond)\[", str(choose.trace(buffer).jaxpr))
