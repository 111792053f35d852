"""Words from the operating system, and the keys that stand in for them in tests."""

import hashlib
import itertools
import secrets

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import io_callback

from optix_ops._checks import is_compiling, is_traced
from optix_ops._trees import PyTree, is_weight

# The 256 bits of a ChaCha key.
SECRET_WORDS = 8
# What `key=` takes: a JAX key, typed or raw, or an integer.
KeyLike = jax.Array | np.ndarray | int


def key_data(function: str, key: KeyLike) -> jax.Array | np.ndarray:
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


def fresh_words(params: PyTree, words: int) -> jax.Array | np.ndarray:
    """Words from the operating system: new at each call, and alike on all devices and processes."""
    traced = [x for x in jax.tree.leaves(params) if is_traced(x) and is_weight(x)]
    is_compiled = is_compiling()
    shared_seed = _shared_by_processes(words) if jax.process_count() > 1 else None
    if not traced and not is_compiled:
        return from_the_system(words) if shared_seed is None else shared_seed
    # A constant would be the result of every call of a compiled `init`, so the program calls back.
    # Processes cannot talk from there. They count their calls instead, which are the same in all.
    calls = itertools.count()

    def draw(_: object) -> np.ndarray:
        if shared_seed is None:
            return from_the_system(words)
        seed = shared_seed.tobytes() + next(calls).to_bytes(8, "little")
        return np.frombuffer(hashlib.shake_256(seed).digest(4 * words), np.uint32)

    # With an argument made of a parameter, `vmap` calls back for each model of an ensemble.
    mapped = min(traced, key=jnp.size).any() if traced else False
    drawn = io_callback(draw, jax.ShapeDtypeStruct((words,), np.uint32), mapped)
    # Under `shard_map` or `pmap`, each device has drawn its own. Their sum is as random.
    axes = jax.sharding.get_abstract_mesh().manual_axes
    return jax.lax.psum(drawn, axes) if axes else drawn


def _shared_by_processes(words: int) -> np.ndarray:
    """The words that process 0 draws. They are sent at once, even while `init` is being traced."""
    from jax.experimental import multihost_utils

    with jax.core.eval_context():
        return np.asarray(multihost_utils.broadcast_one_to_all(from_the_system(words)))


def from_the_system(words: int) -> np.ndarray:
    return np.frombuffer(secrets.token_bytes(4 * words), np.uint32)
