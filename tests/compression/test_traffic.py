import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import optix_ops as ox
from tests.compression.reference import mesh_of, normal

SHAPES = {"first": (128, 128), "second": (128, 200), "bias": (1, 200)}


def loss(params, x):
    return jnp.mean((jnp.tanh(x @ params["first"]) @ params["second"] + params["bias"]) ** 2)


def test_the_report_counts_every_collective_of_the_compiled_step():
    mesh, params = mesh_of("Auto", data=4), normal(0, SHAPES)
    options = {"sparsity": (0.75, 0.9), "rampup_steps": 2}
    tx, grad = ox.dgc_momentum(0.1, workers=mesh, **options), ox.local_grad(loss, mesh)
    step = jax.jit(lambda params, state, x: tx.update(grad(params, x), state))
    text = step.lower(params, tx.init(params), np.ones((8, 128), np.float32)).compile().as_text()
    found = re.findall(r"= (.*) (all-\S+|collective-\S+|reduce-scatter)\(", text)
    entries = sorted(
        (kind, math.prod(map(int, re.fullmatch(r"[fs]32\[(.*)\]\S*", shape)[1].split(","))))
        for shape, kind in found
    )
    pairs, large = 1638 + 2560, 128 * 328
    assert entries == [("all-gather", 4 * 2 * pairs), ("all-reduce", 200), ("all-reduce", large)]

    traffic = ox.dgc_traffic(params, mesh, **options)
    assert traffic.dense_bytes_per_step == 6 * (large + 200)
    assert traffic.stages == (
        (0, 0.75, 6 * (large + 200), False),
        (1, 0.9, 3 * 8 * pairs + 6 * 200, True),
    )


@pytest.mark.parametrize(("begin", "steps"), [(0, 1), (3, 7), (2, 3), (0, 10)])
def test_stages_start_where_the_formula_says(begin, steps):
    levels = (0.75, 0.9375, 0.984375, 0.996, 0.999)
    params = jax.ShapeDtypeStruct((1000, 1024), jnp.bfloat16)
    traffic = ox.dgc_traffic(
        params, 2, sparsity=np.array(levels), rampup_begin_step=begin, rampup_steps=steps
    )
    assert traffic.dense_bytes_per_step == 2 * 1_024_000
    for t in range(15):
        level = levels[min((t - begin) * 5 // steps, t - begin, 4)] if t >= begin else None
        expected = 8 * round(1_024_000 * (1 - level)) if level else 4 * 1_024_000
        assert traffic.total_bytes(t + 1) - traffic.total_bytes(t) == expected


def test_one_worker_sends_nothing():
    traffic = ox.dgc_traffic(normal(0, SHAPES), None)
    assert traffic.total_bytes(10) == 0
    assert str(traffic).splitlines()[2].split() == ["0", "0.999", "pairs", "0", "-"]


def test_a_model_too_large_for_the_indices_is_refused():
    with pytest.raises(ValueError, match="indices have 32 bits"):
        ox.dgc_traffic(jax.ShapeDtypeStruct((2**16, 2**15), jnp.float32), 2)
