"""`wrt=`, which says which leaves of the parameters are trained.

A tree of booleans is matched to the parameters by the names of its leaves, and not by its
containers. So one tree serves an NNX model, its `State`, and the plain arrays that
`nnx.Optimizer` makes of that. A boolean holds for all that lies below it:

    wrt        {"body": False,  "head": {"w": True, "b": False}}
    trained    body/0/w no      head/w yes          head/b no
"""

import dataclasses
import inspect
import sys
from collections.abc import Hashable
from types import ModuleType

import jax
import numpy as np

from optix_ops._checks import leaf_name
from optix_ops._trees import Name, PyTree, is_weight, name_of


def nnx_module() -> ModuleType | None:
    """Flax NNX, if it is in use. Whoever has one of its models or filters has imported it."""
    return sys.modules.get("flax.nnx")


@dataclasses.dataclass(frozen=True, eq=False)
class Wrt:
    """`given` is the user's argument. If that is an NNX filter, `filter` is its predicate."""

    function: str
    given: PyTree
    filter: Hashable | None

    @classmethod
    def parse(cls, function: str, wrt: PyTree) -> "Wrt | None":
        if wrt is None:
            return None
        # An Equinox model of booleans can be called too, so trees come first.
        if all(map(_is_boolean, jax.tree.leaves(wrt))) or _takes_the_parameters(wrt):
            return cls(function, wrt, None)
        if (nnx := nnx_module()) and _is_filter(wrt):
            return cls(function, wrt, nnx.filterlib.to_predicate(wrt))
        raise TypeError(
            f"{function}: wrt= must be a tree of True and False like the parameters, a function of "
            f"the parameters that gives one, or a filter of Flax NNX. Got {_summary(wrt)}."
        )

    def select(self, params: PyTree) -> list[bool]:
        """For each leaf of `params`, whether it is trained. Only floating-point arrays can be."""
        leaves = jax.tree.leaves_with_path(params)
        says = self._of_filter(params) if self.filter else self._of_tree(params)
        selected = []
        for path, leaf in leaves:
            flag = _nearest(says, name_of(path))
            is_float = is_weight(leaf) or _is_abstract_weight(leaf)
            if is_float and flag is None:
                raise self._mismatch(f"it says nothing of '{leaf_name(path)}'")
            selected.append(is_float and bool(flag))
        if not any(selected):
            raise self.selects_nothing(params)
        return selected

    def selects_nothing(self, params: PyTree) -> ValueError:
        names = [leaf_name(path) for path, _ in jax.tree.leaves_with_path(params)]
        return ValueError(
            f"{self.function}: wrt= selects nothing, so no parameter would be trained. True marks "
            f"what is trained, among {', '.join(names[:5])}{', ...' * (len(names) > 5)}."
        )

    def _of_filter(self, params: PyTree) -> dict[Name, bool]:
        assert callable(self.filter)
        says = {}
        for path, variable in jax.tree.leaves_with_path(params, _is_variable):
            # NNX's own paths hold the keys and indices themselves.
            parts = tuple(
                getattr(key, "key", getattr(key, "idx", leaf_name((key,)))) for key in path
            )
            says[name_of(path)] = self.filter(parts, variable)
        return says

    def _of_tree(self, params: PyTree) -> dict[Name, bool]:
        tree = self.given
        if not all(map(_is_boolean, jax.tree.leaves(tree))):
            tree = tree(jax.tree.map(_array_in, params, is_leaf=_is_variable))
        flags = jax.tree.leaves_with_path(tree)
        # Equinox's filters leave `None` where the model has a function, and `wrt` may name those.
        leaves = jax.tree.leaves_with_path(params, lambda x: x is None)
        places = {name_of(path)[:end] for path, _ in leaves for end in range(len(path) + 1)}
        for path, flag in flags:
            if not _is_boolean(flag):
                raise TypeError(
                    f"{self.function}: wrt= must give True or False for each leaf, outside of any "
                    f"computation, got {_summary(flag)} for '{leaf_name(path)}'."
                )
            if name_of(path) not in places:
                raise self._mismatch(f"it has '{leaf_name(path)}', which they lack")
        return {name_of(path): flag for path, flag in flags}

    def _mismatch(self, why: str) -> ValueError:
        return ValueError(
            f"{self.function}: wrt= does not match the parameters: {why}. Make it from them, as in "
            "wrt=jax.tree.map_with_path(lambda path, leaf: ..., params)."
        )


def _nearest(says: dict[Name, bool], name: Name) -> bool | None:
    """What is said of `name`, or else of the nearest node above it."""
    return next((says[name[:end]] for end in range(len(name), -1, -1) if name[:end] in says), None)


def _is_boolean(x: object) -> bool:
    if isinstance(x, np.ndarray | jax.Array) and not isinstance(x, jax.core.Tracer):
        return x.dtype == bool and x.ndim == 0
    return isinstance(x, bool | np.bool_)


def _is_abstract_weight(x: object) -> bool:
    return isinstance(x, jax.ShapeDtypeStruct) and jax.dtypes.issubdtype(x.dtype, np.inexact)


def _takes_the_parameters(wrt: object) -> bool:
    """A filter of NNX is a class, or takes two arguments: a path and a variable."""
    if isinstance(wrt, type) or not callable(wrt):
        return False
    try:
        inspect.signature(wrt).bind(None)
    except TypeError:
        return False
    return True


def _is_filter(wrt: object) -> bool:
    if isinstance(wrt, list | tuple):
        return all(map(_is_filter, wrt))
    return callable(wrt) or isinstance(wrt, str) or wrt is Ellipsis


def _is_variable(x: object) -> bool:
    nnx = nnx_module()
    return nnx is not None and isinstance(x, nnx.Variable)


def _array_in(x: PyTree) -> PyTree:
    return x.get_value() if _is_variable(x) else x


def _summary(tree: PyTree) -> PyTree:
    """`tree` for a message, without the numbers of its arrays."""
    return jax.tree.map(lambda x: jax.typeof(x) if hasattr(x, "dtype") and np.ndim(x) else x, tree)
