"""What the tests of reading data share."""

import warnings

import chex
import jax
import numpy as np

from optix_ops._privacy._loading._data import Data

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Orbax's, of JAX.
    import grain as grain

ROWS = 60


def parse(data, length=ROWS):
    return Data.parse(data, length, "num_examples")


def assert_same(actual, desired):
    chex.assert_trees_all_equal(actual, desired, strict=True)
    assert {type(x) for x in jax.tree.leaves(actual)} == {np.ndarray}


class Source:
    def __init__(self, example, length=ROWS):
        self.example, self.length = example, length

    def __len__(self):
        return self.length

    def __getitem__(self, i):
        assert type(i) is int
        return self.example(i)
