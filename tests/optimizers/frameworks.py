"""Frameworks that cannot be imported on every supported version of JAX."""

import pytest


def import_nnx():
    """`flax.nnx`, or a skip: that of Flax 0.12.12 needs a private name that jax 0.12.2 lacks."""
    return pytest.importorskip("flax.nnx", exc_type=ImportError)
