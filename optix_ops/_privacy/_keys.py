"""The secret from which a run's noise and batches follow."""

import secrets
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from optix_ops._checks import is_traced
from optix_ops._trees import is_weight


def key_data(function: str, key: Any) -> jax.Array | np.ndarray:
    """Two 32-bit words from an integer or a JAX key."""
    if isinstance(key, int | np.integer) and not isinstance(key, bool):
        if not 0 <= key < 2**64:
            raise ValueError(f"{function}: an integer key must be in [0, 2**64), got {key}.")
        return np.array(divmod(int(key), 2**32), np.uint32)
    if isinstance(key, jax.Array | np.ndarray):
        if jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            if key.shape == ():
                data = jax.random.key_data(key)
                return data if data.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)
        elif key.shape == (2,) and key.dtype == np.uint32:
            return key
        elif key.shape == () and jnp.issubdtype(key.dtype, jnp.integer):
            # What optax.inject_hyperparams makes of an integer.
            high = key >> 32 if key.dtype.itemsize > 4 else jnp.zeros_like(key)
            return jnp.stack([high, key]).astype(jnp.uint32)
    raise TypeError(f"{function}: key must be None, one JAX key or an integer, got {key!r}.")


def secret_key_data(params: Any) -> jax.Array | np.ndarray:
    """Two words from the operating system, the same in every process of a run."""
    if jax.process_count() > 1:
        from jax.experimental import multihost_utils

        with jax.core.eval_context():
            return np.asarray(multihost_utils.broadcast_one_to_all(_draw()))
    traced = [x for x in jax.tree.leaves(params) if is_traced(x) and is_weight(x)]
    in_jit = is_traced(jax.lax.iota(np.uint32, 1))
    if (traced or in_jit) and not jax.sharding.get_abstract_mesh().manual_axes:
        # A constant would be shared by every call of a jitted `init`. And the callback gets an
        # argument made of a parameter so that `vmap` calls it for each model of an ensemble.
        mapped = min(traced, key=jnp.size).any() if traced else False
        return io_callback(lambda _: _draw(), jax.ShapeDtypeStruct((2,), np.uint32), mapped)
    return _draw()


def _draw() -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(8), np.uint32)
