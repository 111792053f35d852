"""Cuts one array into many, in a way that is quick to compile."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

# With fewer pieces than this that are as long as an earlier one, there is little to save.
_MANY_ALIKE = 6


def split(x: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """`lax.split` along the first axis, for pieces that each go on to a kernel of their own."""
    if len(sizes) == 1:
        return [x]
    if len(sizes) - len(set(sizes)) < _MANY_ALIKE or not 0 < x.size < 2**30:
        return list(jax.lax.split(x, sizes))
    return jax.lax.platform_dependent(
        x,
        cpu=functools.partial(_at_hidden_offsets, sizes=sizes),
        default=lambda x: list(jax.lax.split(x, sizes)),
    )


def _at_hidden_offsets(x: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """XLA compiles equal kernels only once, and takes some 30 ms for each on a CPU.

    A constant offset would make each piece's kernel differ from the others. So an offset is read
    from memory: it is a remainder, which XLA does not repeat, by a number that XLA cannot know.
    """
    first = x[(0,) * x.ndim]
    beyond = len(x) + 1 + (first != first).astype(np.int32)
    offset, pieces = jnp.zeros_like(beyond), []
    for size in sizes:
        pieces.append(jax.lax.dynamic_slice_in_dim(x, offset, size, allow_negative_indices=False))
        offset = jax.lax.rem(jax.lax.add(offset, np.int32(size)), beyond)
    return pieces


def hidden_range(count: int, unknown: jax.Array) -> list[jax.Array]:
    """0 to `count - 1`, hidden as those offsets are. XLA must not know the flag `unknown`."""

    def hidden() -> list[jax.Array]:
        beyond = count + unknown.astype(np.int32)
        numbers = [jnp.int32(0)]
        while len(numbers) < count:
            numbers.append(jax.lax.rem(numbers[-1] + 1, beyond))
        return numbers

    def plain() -> list[jax.Array]:
        return list(map(jnp.int32, range(max(count, 1))))

    return jax.lax.platform_dependent(cpu=hidden, default=plain)
