"""Settings shared by the tests and the doctests."""

import collections
import gc
import os

import hypothesis
import jax
import pytest

os.environ["KERAS_BACKEND"] = "jax"
jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
# Tracing makes many objects that last, and by default the collector walks over them all the time.
gc.set_threshold(100_000, 50, 100)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses among the tests.
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    """Marks the cases of a `sweep` as slow, but for the first and every fourth after it."""
    seen = collections.Counter()
    for item in items:
        if item.get_closest_marker("sweep") and not item.get_closest_marker("slow"):
            if seen[item.function] % 4:
                item.add_marker("slow")
            seen[item.function] += 1
