"""Arrays that come from a `Batch` with no noise, and the one way to read them."""

import dataclasses
import math
from typing import NoReturn

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._trees import PyTree

_ADVICE = (
    "It comes from a Batch with no noise, so epsilon does not cover what is made of it. Compute on "
    "the data inside the loss or with batch.map(f), and load all that belongs to an example "
    "together, as in plan.load((x, y), state). Log a loss on public data. To read it all the same, "
    "outside the guarantee, call optix_ops.reveal on it."
)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Private:
    """An array that comes from a `Batch` with no noise: its data, mask, losses, aux or norms.

    It has a shape and a dtype, and passes through `jax.jit`, `jax.device_put` and `jax.tree.map`.
    Arithmetic, indexing, conversion and formatting raise a `TypeError`, so that it cannot reach a
    log or the model by accident. `reveal` takes the array out. This guards against accidents, and
    not against whoever runs the code.
    """

    _array: jax.Array | np.ndarray

    @property
    def shape(self) -> tuple[int, ...]:
        """The array's shape."""
        return np.shape(self._array)

    @property
    def dtype(self) -> np.dtype:
        """The array's dtype."""
        return self._array.dtype

    @property
    def ndim(self) -> int:
        """The number of its axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of its entries."""
        return math.prod(self.shape)

    def __len__(self) -> int:
        return len(self._array)

    def __repr__(self) -> str:
        # `jax.tree.map` can put anything in the array's place, such as a number made of it.
        kind = getattr(self._array, "dtype", type(self._array).__name__)
        return f"Private({kind}{list(getattr(self._array, 'shape', ()))}; see optix_ops.reveal)"

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(f"A Private array cannot be computed on, converted or formatted. {_ADVICE}")

    def __getattr__(self, name: str) -> NoReturn:
        # Libraries probe objects for attributes, and must be told that the others are missing.
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._refuse()
        raise AttributeError(f"A Private array has no attribute {name!r}. {_ADVICE}")

    __array__ = __jax_array__ = __array_ufunc__ = __format__ = _refuse
    __bool__ = __int__ = __float__ = __complex__ = __index__ = __round__ = _refuse
    __getitem__ = __iter__ = __neg__ = __pos__ = __abs__ = __invert__ = _refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse
    __matmul__ = __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _refuse
    __rmatmul__ = __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _refuse
    __hash__ = object.__hash__


def reveal(tree: PyTree) -> PyTree:
    """`tree` with the array in place of each `Private`. No epsilon covers what is made of those.

    It is the only way out of `Private`, so a reviewer can search a program for this name.

    Example:
      >>> import numpy as np, optax, optix_ops as ox
      >>> plan = ox.PrivacyPlan(
      ...     noise_multiplier=1.0, delta=1e-5, num_examples=4, batch_size=4, steps=1, clip_norm=1.0
      ... )
      >>> state = plan.optimizer(optax.sgd(0.1)).init(np.zeros(()))
      >>> [batch] = plan.load(np.arange(4), state, multiple_of=1)
      >>> batch.data
      Private(int32[4]; see optix_ops.reveal)
      >>> ox.reveal(batch.data).tolist()
      [0, 1, 2, 3]
    """
    return jax.tree.map(lambda x: x._array if _is_private(x) else x, tree, is_leaf=_is_private)


def conceal(tree: PyTree) -> PyTree:
    """`tree` with each leaf in a `Private`."""
    return jax.tree.map(Private, tree)


def check_public(function: str, **arguments: PyTree) -> None:
    """Raises if any of the arguments holds a `Private`."""
    for path, leaf in jax.tree.leaves_with_path(arguments, _is_private):
        if _is_private(leaf):
            raise TypeError(f"{function}: '{leaf_name(path)}' is Private. {_ADVICE}")


def _is_private(node: object) -> bool:
    return isinstance(node, Private)
