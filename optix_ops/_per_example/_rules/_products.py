"""A value of the program, described as a product of factors that is never multiplied out.

The description is an einsum. Each axis has an identity, and one that the layout does not name is
summed over. A dense layer's gradient `a^T d` is

    left: a with axes (row, in)    right: d with axes (row, out)    layout: ((in,), (out,))

Transposing or reshaping the value changes only the layout. Nothing is computed until
`Factor.array` is called.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import widen
from optix_ops._per_example._arithmetic import FULL, Format, sum_over
from optix_ops._per_example._trace._program import Loop, Value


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


def shape_of(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.size for axis in axes)


def one_each(axes: Iterable[Axis]) -> tuple[Axes, ...]:
    """The layout in which each axis is a dimension by itself."""
    return tuple((axis,) for axis in axes)


def long_axes(dimensions: Iterable[Axes]) -> Axes:
    """The axes of `dimensions` in order, but for those of size 1, which say nothing."""
    return tuple(axis for axis in itertools.chain(*dimensions) if axis.size > 1)


def aligned(x: jax.Array, axes: Axes, wanted: Axes) -> jax.Array:
    """`x`, which has `axes`, with the order of `wanted`. An axis that it lacks gets size 1."""
    kept = [axes.index(axis) for axis in wanted if axis in axes]
    x = jnp.transpose(x, kept + [i for i in range(x.ndim) if i not in kept])
    return x.reshape([axis.size if axis in axes else 1 for axis in wanted])


@dataclasses.dataclass(frozen=True)
class Factor:
    """The array `make(*sources)`, reshaped to `axes`.

    With `one_hot`, it holds flat indices into those further axes, which stand for one-hot rows.
    """

    sources: tuple[Value, ...]
    axes: Axes
    make: Callable[..., jax.Array] = widen
    one_hot: Axes = ()

    @classmethod
    def ones(cls, axes: Axes, like: Value) -> "Factor":
        """The only kind of factor that has no sources."""
        return cls((), axes, lambda: widen(jnp.ones(shape_of(axes), like.aval.dtype)))

    @property
    def is_own(self) -> bool:
        return any(source.is_own for source in self.sources)

    def __call__(self, *arrays: jax.Array) -> jax.Array:
        return self.make(*arrays).reshape(shape_of(self.axes))

    def then(self, function: Callable[[jax.Array], jax.Array], axes: Axes) -> "Factor":
        """The factor `function(self)`, which has `axes`."""
        return Factor(self.sources, axes, lambda *arrays: function(self(*arrays)), self.one_hot)

    def joined(
        self, other: "Factor", function: Callable[[jax.Array, jax.Array], jax.Array], axes: Axes
    ) -> "Factor":
        """The factor `function(self, other)`, which has `axes`."""
        count = len(self.sources)

        def make(*arrays: jax.Array) -> jax.Array:
            return function(self(*arrays[:count]), other(*arrays[count:]))

        return Factor(self.sources + other.sources, axes, make)

    def summed_over(self, gone: Axes) -> "Factor":
        positions = [i for i, axis in enumerate(self.axes) if axis in gone]
        kept = tuple(axis for axis in self.axes if axis not in gone)
        return self.then(lambda x: sum_over(x, *positions), kept) if positions else self

    def array(self, arrays: Mapping[Value, jax.Array], dimensions: Sequence[Axes]) -> jax.Array:
        """Computes the factor with these dimensions. It is repeated along axes that it lacks."""
        wanted = long_axes(dimensions)
        x = aligned(self(*(arrays[source] for source in self.sources)), self.axes, wanted)
        return jnp.broadcast_to(x, shape_of(wanted)).reshape([size_of(d) for d in dimensions])


@dataclasses.dataclass(frozen=True)
class Product:
    """The product of the factors that are there.

    Attributes:
      left: may be one-hot. Without it this is a *shared term*, `matrix * right`, in which `right`
        holds an example's few coefficients.
      layout: the axes that make up each dimension of the value.
      matrix: a factor that all examples share. Beside `left`, it is of use only under a sum.
      route: a one-hot factor that sends each row to one expert.
      format: what the hardware may round the factors to.
      slow_as_written: whether the program's own steps, mapped over a batch, are slower than
        multiplying the factors out.
    """

    left: Factor | None
    right: Factor
    layout: tuple[Axes, ...]
    matrix: Factor | None = None
    route: Factor | None = None
    format: Format = FULL
    slow_as_written: bool = False

    @property
    def factors(self) -> list[Factor]:
        return [x for x in (self.left, self.right, self.matrix, self.route) if x]

    @property
    def own_entries(self) -> int:
        """How many numbers each example needs for it."""
        return sum(size_of(factor.axes) for factor in self.factors if factor.is_own)

    def laid_out(self, layout: Iterable[Axes]) -> "Product":
        return dataclasses.replace(self, layout=tuple(layout))

    def along(
        self, axis: Axis, new: Axes, function: Callable[[jax.Array, int], jax.Array]
    ) -> "Product":
        """Picks or moves entries with `function(array, position)`, turning `axis` into `new`."""
        if any(axis in factor.one_hot for factor in self.factors):
            raise NoProduct("the rows of a table are rearranged before they are looked up")

        def changed(factor: Factor) -> Factor:
            if axis not in factor.axes:
                return factor
            position = factor.axes.index(axis)
            return factor.then(lambda x: function(x, position), _renamed(factor.axes, axis, new))

        return self._each(changed).laid_out(_renamed(axes, axis, new) for axes in self.layout)

    def reshaped(self, shape: Sequence[int]) -> "Product":
        """Fills each dimension of `shape` with the next axes, and splits one that is too long."""
        product, layout, queue = self, [], list(long_axes(self.layout))
        for size in shape:
            taken: Axes = ()
            while (missing := size // size_of(taken)) > 1:
                axis = queue.pop(0)
                if missing % axis.size:
                    if axis.size % missing:
                        raise NoProduct("a reshape cuts across its rows")
                    head, tail = new_axes((missing, axis.size // missing))
                    product, axis = product._split(axis, (head, tail)), head
                    queue.insert(0, tail)
                taken += (axis,)
            layout.append(taken)
        return product.laid_out(layout)

    def summed_over(self, gone: Axes) -> "Product":
        """The sum over `gone`, axes that the layout has lost already."""
        partner = self.left or self.matrix
        assert partner is not None
        if (self.left and self.matrix) or any(set(gone) & set(x.one_hot) for x in self.factors):
            raise NoProduct("it is broadcast before it is used")
        # An axis of both factors becomes rows. One of a single factor is summed there.
        rows = [axis for axis in gone if axis in partner.axes and axis in self.right.axes]
        alone = tuple(axis for axis in gone if axis not in rows)
        if partner.one_hot and set(alone) & set(partner.axes):
            raise NoProduct("it is broadcast before it is used")
        right, summed = self.right.summed_over(alone), partner.summed_over(alone)
        if self.left or rows:
            return dataclasses.replace(self, left=summed, right=right, matrix=None)
        if not partner.sources:  # Ones stay ones, and their count goes to the coefficients.
            count = size_of(axis for axis in alone if axis in partner.axes)
            right = right.then(lambda x: x * count, right.axes)
            summed = summed.then(jnp.ones_like, summed.axes)
        return dataclasses.replace(self, right=right, matrix=summed)

    def over(self, loop: Loop, *, summed: bool) -> "Product":
        """This product of a loop's body, stacked or summed over the iterations."""
        iteration = Axis(loop.params["length"])

        def stacked(factor: Factor) -> Factor:
            if summed and factor is self.matrix and not any(map(loop.holds, factor.sources)):
                return factor
            sources = tuple(map(loop.stacked, factor.sources))
            make = jax.vmap(factor, axis_size=iteration.size) if sources else repeated(factor)
            return Factor(sources, (iteration, *factor.axes), make, factor.one_hot)

        def repeated(factor: Factor) -> Callable[[], jax.Array]:
            return lambda: jax.lax.broadcast(factor(), (iteration.size,))

        product = self._each(stacked)
        if not summed:
            return product.laid_out(((iteration,), *self.layout))
        if not self.left:
            product = product.summed_over((iteration,))
        return dataclasses.replace(product, slow_as_written=True)

    def _split(self, axis: Axis, parts: Axes) -> "Product":
        def renamed(factor: Factor) -> Factor:
            axes, one_hot = (_renamed(x, axis, parts) for x in (factor.axes, factor.one_hot))
            return dataclasses.replace(factor, axes=axes, one_hot=one_hot)

        return self._each(renamed)

    def _each(self, change: Callable[[Factor], Factor]) -> "Product":
        return dataclasses.replace(
            self,
            left=self.left and change(self.left),
            right=change(self.right),
            matrix=self.matrix and change(self.matrix),
            route=self.route and change(self.route),
        )


def _renamed(axes: Axes, old: Axis, new: Axes) -> Axes:
    return tuple(part for axis in axes for part in (new if axis is old else (axis,)))
