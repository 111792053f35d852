import jax
import pytest


@pytest.fixture(autouse=True)
def keras_broadcasts():
    with jax.numpy_rank_promotion("allow"):
        yield
