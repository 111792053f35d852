import jax
import pytest

from optix_ops import _devices


@pytest.fixture(params=["cpu", "cuda", "tpu"])
def platform(request, monkeypatch):
    """Has a CPU take the branches of this platform, which round the factors as it would."""

    def branch_of_platform(*args, default=None, **branches):
        return branches.get(request.param, default)(*args)

    if jax.default_backend() == "cpu":
        monkeypatch.setattr(jax.lax, "platform_dependent", branch_of_platform)
        monkeypatch.setattr(_devices, "is_accelerator", lambda: request.param != "cpu")
    elif request.param != jax.default_backend().replace("gpu", "cuda"):
        pytest.skip("An accelerator stands in for no other.")
    jax.clear_caches()
    yield request.param
    jax.clear_caches()
