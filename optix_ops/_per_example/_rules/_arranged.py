"""Gives each axis of a product its role in the standard form of `_norms/_form.py`."""

import dataclasses
import itertools
from typing import NamedTuple

from optix_ops._per_example._norms._form import Form, Role
from optix_ops._per_example._rules._products import (
    Axes,
    Axis,
    NoProduct,
    Product,
    long_axes,
    size_of,
)


class Arranged(NamedTuple):
    """A product, and the role of each long axis of its layout, in the layout's order."""

    product: Product
    roles: dict[Axis, Role]

    @classmethod
    def of(cls, product: Product, *, right_first: bool = False) -> "Arranged":
        """Gives the roles. The factors may be swapped, so that the uses of one weight line up.

        A one-hot or routed factor stays on the left. Otherwise the factor whose axis comes first
        in the layout goes there, or to the right with `right_first`.
        """
        layout, left, right = long_axes(product.layout), product.left, product.right
        if not left:
            return cls(product, {a: Role.RIGHT if a in right.axes else Role.LEFT for a in layout})
        experts = product.route.one_hot if product.route else ()
        in_both = set(left.axes) & set(right.axes)
        if set(long_axes((left.axes, right.axes, left.one_hot))) - in_both - set(layout):
            raise NoProduct("it is broadcast before it is used")
        for one_hot in long_axes([left.one_hot]), long_axes([experts]):
            if one_hot != tuple(axis for axis in layout if axis in one_hot):
                raise NoProduct("the rows of a table are rearranged before they are looked up")
        first = next((axis for axis in layout if axis not in in_both), None)
        if not left.one_hot and not experts and (first in right.axes) != right_first:
            left, right = right, left

        def role(axis: Axis) -> Role:
            if axis in in_both or axis in experts:
                return Role.GROUP if axis in in_both else Role.EXPERT
            return Role.RIGHT if axis in right.axes else Role.LEFT

        swapped = dataclasses.replace(product, left=left, right=right)
        return cls(swapped, {axis: role(axis) for axis in layout})

    def axes(self, role: Role) -> Axes:
        return tuple(axis for axis, own in self.roles.items() if own == role)

    @property
    def rows(self) -> Axes:
        return tuple(
            axis for axis in long_axes([self.product.right.axes]) if axis not in self.roles
        )

    def form(self, *without: Role) -> Form:
        """The product's form, or that of an array in which the roles `without` have size 1."""
        kept = {axis: role for axis, role in self.roles.items() if role not in without}
        shape = tuple(size_of(a for a in axes if a in kept) for axes in self.product.layout)
        runs = itertools.groupby(kept, kept.__getitem__)
        return Form(shape, tuple((role, size_of(axes)) for role, axes in runs))

    def side_within(self, dimensions: set[int]) -> tuple[Role, ...] | None:
        """The roles of a side, left or right, that has no axis outside these dimensions."""
        outside = long_axes(d for i, d in enumerate(self.product.layout) if i not in dimensions)
        sides = [(Role.EXPERT, Role.LEFT)] + [(Role.RIGHT,)] * (not self.product.route)
        return next((s for s in sides if not any(self.roles[a] in s for a in outside)), None)
