"""The recipes in the manual."""

import pathlib
import re

import chex
import jax
import numpy as np
import pytest

import optix_ops as ox
from tests.paddle import recorded
from tests.weight_norm import reference

_PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "weight-norm.md").read_text()
RECIPES = {"ox": ox, "jax": jax}
exec(re.search("```python\n(def from_pytorch.*?)```", _PAGE, re.DOTALL)[1], RECIPES)


@pytest.mark.parametrize(
    ("case", "dim"),
    [("matrix_none", None), ("conv_none", -1), ("matrix_1", 1), ("conv_0", 0), ("conv_1", -3)],
)
def test_paddles_one_dimensional_g(case, dim):
    r = recorded("weight_norm", case)
    pair = RECIPES["from_paddle"]({"weight_v": r.v, "weight_g": r.g.ravel()}, dim)
    chex.assert_trees_all_close(ox.merge_weight_norm(pair), r.w, atol=2e-6)


@pytest.mark.parametrize("g", [np.float32([[2], [-3], [4]]), np.array(2, np.float32)])
@pytest.mark.parametrize(
    ("g_name", "v_name"),
    [
        ("weight_g", "weight_v"),
        ("parametrizations.weight.original0", "parametrizations.weight.original1"),
    ],
)
def test_both_of_pytorchs_spellings(g_name, v_name, g):
    v = np.random.default_rng(0).standard_normal((3, 4), np.float32)
    pair = RECIPES["from_pytorch"]({g_name: g, v_name: v})
    expected = reference.weight(v, np.atleast_2d(g))
    chex.assert_trees_all_close(ox.merge_weight_norm(pair), expected, rtol=1e-6)
