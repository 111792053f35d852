"""The norm that several parameters' gradients have together, and their weighted sums."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import wide_dtype
from optix_ops._per_example._blocks import place
from optix_ops._per_example._built import Built
from optix_ops._per_example._factored import Factored
from optix_ops._per_example._gradients import Gradients
from optix_ops._per_example._scales import invertible

# Built blocks up to this size are handled as one array, which compiles much faster.
_POOLED = 4096


class Group:
    """The norm of each of `size` examples over all of `leaves` is `scale * sqrt(squares)`.

    `scale` is a power of two or 0. `squares` is finite only if the example's gradient is.
    """

    def __init__(self, leaves: Sequence[Gradients], size: int) -> None:
        self._leaves = leaves
        parts = [part for leaf in leaves for part in leaf.parts]
        # Each holder, with the positions in `parts` that it stands for.
        self._holders: list[tuple[Built | Factored, list[int]]] = []
        pool = []
        for i, (_, arrays, form) in enumerate(parts):
            if form:
                self._holders.append((Factored(form, arrays), [i]))
            elif math.prod(arrays.shape[1:]) <= _POOLED and wide_dtype(arrays.dtype) == "float32":
                pool.append(i)
            else:
                self._holders.append((Built(arrays), [i]))
        if pool:
            self._holders.append((Built(*(parts[i].arrays for i in pool)), pool))
        scales = jnp.hstack(
            [jnp.zeros((size, 1), "float32"), *(h.scales for h, _ in self._holders)]
        )
        self.scale = invertible(scales.max(1))
        self.squares = jnp.zeros_like(self.scale)
        for holder, _ in self._holders:
            self.squares += holder.squares(self.scale)

    def weighted_sums(self, factor: jax.Array) -> list[jax.Array]:
        """For each leaf, `sum_i g_i * factor_i / scale_i`, in at least float32.

        An example with a factor of 0 adds exactly zero, even if its gradient is not finite.
        """
        found: dict[int, jax.Array] = {}
        for holder, positions in self._holders:
            found.update(zip(positions, holder.weighted_sums(self.scale, factor), strict=True))
        in_order, sums = (found[i] for i in range(len(found))), []
        for leaf in self._leaves:
            dtype = wide_dtype(leaf.dtype)
            placed = [place(next(in_order).astype(dtype), p.start, leaf.shape) for p in leaf.parts]
            sums.append(functools.reduce(jnp.add, placed or [jnp.zeros(leaf.shape, dtype)]))
        return sums
