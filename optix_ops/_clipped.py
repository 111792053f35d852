"""The mark that a sum of clipped gradients carries."""

import dataclasses
from collections.abc import Hashable
from typing import NamedTuple, NoReturn

import jax
import numpy as np

from optix_ops._trees import Name


class FrozenLeaf(NamedTuple):
    """An array of the parameters that has `None` for its gradient."""

    name: Name
    shape: tuple[int, ...]
    dtype: np.dtype


@dataclasses.dataclass(frozen=True, repr=False)
class Selection:
    """What `wrt=` left out of a gradient.

    Attributes:
      frozen: the arrays whose updates are zeros. An optimizer may get no parameters to go by.
      filter: `wrt`, if it was a filter of NNX.
      bound_share: the share of the bound that an example can use. It is below 1 if `clip_norm` is a
        tree, and all leaves under one of its bounds are frozen.
    """

    frozen: tuple[FrozenLeaf, ...]
    filter: Hashable | None
    bound_share: float


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Readings:
    """The sums of a plan's metrics over some rows, with no noise yet.

    Attributes:
      sums: one for each of the `gauges`.
      bound_mark: the number of rows times the `mark_of` the bound that they were clipped to.
      gauges: what was read, as `_clipping/_gauges.py` has it.
    """

    sums: jax.Array
    bound_mark: jax.Array
    gauges: Hashable = dataclasses.field(metadata={"static": True})


def mark_of(bound: jax.Array | float) -> jax.Array:
    """A word that tells bounds apart. Its low bits vary too, so that no multiple loses them all."""
    bits = jax.lax.bitcast_convert_type(jax.numpy.asarray(bound, np.float32), np.uint32)
    return bits ^ (bits >> 16) ^ (bits >> 23)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Receipt:
    """What a leaf of the gradient of a `Batch` says of itself. Those of chunks add up.

    Attributes:
      message: the sum of the rows' parts of the loader's message, as `_clipping/_rows.py` has it.
        It holds the secret of the step's noise.
      rows: how many rows there were, as a float. The message counts them as an integer, so the two
        part if only the floating-point leaves of a gradient are scaled.
      origin: a checksum of all sums of the call that made this leaf. Leaves of two calls differ in
        it. It is never computed if the optimizer can see that all leaves hold the same array.
      leaf: the leaf's number in that call.
      readings: in a plan with metrics or an adaptive bound.
    """

    message: jax.Array
    rows: jax.Array
    origin: jax.Array
    leaf: int = dataclasses.field(metadata={"static": True})
    readings: Readings | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False)
class Clipped:
    """One leaf of a sum of per-example gradients that were each clipped. It has no noise yet.

    `clipped_grad` makes these, and `PrivacyPlan.optimizer` or `privatize` consumes them. To
    accumulate the chunks of one batch, use `jax.tree.map(jnp.add, a, b)`. Any other change to the
    values voids the bound.

    Attributes:
      value: the sum, in at least float32.
      bound: the most that one example adds to the whole tree, in L2 norm. It is infinite for an
        adaptive bound, which only the plan's optimizer can know.
      dtype: the parameter's dtype, which the noised result gets. By default that of `value`.
      leaves: how many leaves were clipped together, so that two trees merged into one are not
        taken to share a bound.
      receipt: for a `Batch`, arrays that say which rows the sum is of. Adding the sums of two
        chunks adds their receipts. For any other batch it is `None`.
      selection: with `wrt=`, what was left out.
    """

    value: jax.Array
    bound: float = dataclasses.field(metadata={"static": True})
    dtype: np.dtype | None = dataclasses.field(default=None, metadata={"static": True})
    leaves: int | None = dataclasses.field(default=None, metadata={"static": True})
    receipt: Receipt | None = None
    selection: Selection | None = dataclasses.field(default=None, metadata={"static": True})

    __array_ufunc__ = None

    def __repr__(self) -> str:
        # Neither the sum nor the receipt of a `Batch` may reach a log.
        if self.receipt is not None:
            return f"Clipped(a private sum of shape {np.shape(self.value)}, bound={self.bound})"
        return f"Clipped(value={self.value!r}, bound={self.bound})"

    def _refuse(self, other: object) -> NoReturn:
        raise TypeError(
            "A clipped sum has no noise yet, so it cannot be used as an array. Give all of the "
            "gradient to plan.optimizer(...), with the rest of the optimizer inside it, or put "
            "optix_ops.privatize first in the chain. To add up the chunks of one batch, use "
            "jax.tree.map(jnp.add, a, b)."
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = _refuse
