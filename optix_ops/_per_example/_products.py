"""A value of the program, described as a product of two factors that is never multiplied out.

The description is an einsum. Each axis has an identity; an axis that the layout does not name is
summed over. Nothing is computed until `Factor.array` is called.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example._program import Loop, Value


class NoProduct(Exception):
    """The value cannot be described as a sum of products. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Axis:
    size: int


Axes = tuple[Axis, ...]


def new_axes(shape: Iterable[int]) -> Axes:
    return tuple(Axis(size) for size in shape)


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@dataclasses.dataclass(frozen=True)
class Factor:
    """The array `make(*sources)`, with `axes`.

    With `one_hot`, it holds indices into that further axis, and stands for their one-hot rows.
    """

    sources: tuple[Value, ...]
    axes: Axes
    make: Callable[..., jax.Array] = widen
    one_hot: Axis | None = None

    def then(self, function: Callable[..., jax.Array], *more: Value) -> "Factor":
        """The factor `function(self, *more)`."""
        make, count = self.make, len(self.sources)
        return dataclasses.replace(
            self,
            sources=self.sources + more,
            make=lambda *arrays: function(make(*arrays[:count]), *arrays[count:]),
        )

    def array(self, arrays: Mapping[Value, Any], groups: Sequence[Axes]) -> jax.Array:
        """Computes the factor with one dimension for each group. Other axes have size 1."""
        x = self.make(*(arrays[source] for source in self.sources))
        kept = [self.axes.index(axis) for group in groups for axis in group]
        others = [i for i in range(x.ndim) if i not in kept]
        return jnp.transpose(x, kept + others).reshape(*map(size_of, groups))


@dataclasses.dataclass(frozen=True)
class Product:
    """`layout` gives the axes that make up each dimension. Only `left` may be one-hot."""

    left: Factor
    right: Factor
    layout: tuple[Axes, ...]
    # Whether the program's own steps, mapped over a batch, are slower than one matrix product.
    slow_as_written: bool = False

    @property
    def entries(self) -> int:
        return size_of(self.left.axes) + size_of(self.right.axes)

    def laid_out(self, layout: Iterable[Axes]) -> "Product":
        return dataclasses.replace(self, layout=tuple(layout))

    def scaled(self, function: Callable[..., jax.Array], *more: Value) -> "Product":
        """Applies a linear function of single entries."""
        return dataclasses.replace(self, right=self.right.then(function, *more))

    def along(
        self, axis: Axis, new: Axes, function: Callable[[jax.Array, int], jax.Array]
    ) -> "Product":
        """Picks or moves entries with `function(array, position)`, turning `axis` into `new`."""
        if axis is self.left.one_hot:
            raise NoProduct("the rows of a table are rearranged before they are looked up")

        def renamed(axes: Axes) -> Axes:
            return tuple(part for old in axes for part in (new if old is axis else (old,)))

        def changed(factor: Factor) -> Factor:
            if axis not in factor.axes:
                return factor
            moved = factor.then(lambda x: function(x, factor.axes.index(axis)))
            return dataclasses.replace(moved, axes=renamed(factor.axes))

        layout = tuple(map(renamed, self.layout))
        return Product(changed(self.left), changed(self.right), layout, self.slow_as_written)

    def reshaped(self, shape: Sequence[int]) -> "Product":
        product, layout = self, []
        queue = [axis for dimension in self.layout for axis in dimension if axis.size > 1]
        for size in shape:
            taken: Axes = ()
            while (missing := size // size_of(taken)) > 1:
                axis = queue.pop(0)
                if missing % axis.size:
                    if axis.size % missing:
                        raise NoProduct("a reshape cuts across its rows")
                    parts = new_axes((missing, axis.size // missing))
                    product = product.along(axis, parts, _unflatten(parts))
                    axis = parts[0]
                    queue.insert(0, parts[1])
                taken += (axis,)
            layout.append(taken)
        return product.laid_out(layout)

    def over(self, loop: Loop, *, summed: bool) -> "Product":
        """This product of a loop's body, stacked or summed over the iterations."""
        iteration = Axis(loop.params["length"])

        def stacked(factor: Factor) -> Factor:
            sources = tuple(map(loop.stacked, factor.sources))
            return Factor(sources, (iteration, *factor.axes), jax.vmap(factor.make), factor.one_hot)

        layout = self.layout if summed else ((iteration,), *self.layout)
        return Product(
            stacked(self.left), stacked(self.right), layout, summed or self.slow_as_written
        )


def _unflatten(parts: Axes) -> Callable[[jax.Array, int], jax.Array]:
    sizes = tuple(part.size for part in parts)
    return lambda x, i: x.reshape(x.shape[:i] + sizes + x.shape[i + 1 :])
