"""Finds the private optimizer's state in whatever holds it, and looks at what is around it."""

import collections
import itertools
from collections.abc import Iterator, Sequence

import jax
import numpy as np
import optax

from optix_ops._checks import is_traced, leaf_name, warn
from optix_ops._privacy._privatize import PrivatizeState
from optix_ops._privacy._run._state import CHECKED_FIELDS, CheckedState
from optix_ops._trees import PyTree

# A state is known by these fields, since `nnx.state` and Orbax turn named tuples into mappings.
_FIELDS = {PrivatizeState: PrivatizeState._fields, CheckedState: CHECKED_FIELDS}

# Wrappers that would skip steps, and that cannot be traced around a private optimizer.
_SKIPPING = {
    optax.ApplyIfFiniteState: "apply_if_finite",
    optax.ConditionallyMaskState: "conditionally_mask",
    optax.ConditionallyTransformState: "conditionally_transform",
    optax.MultiStepsState: "MultiSteps",
}
# Wrappers that pass the gradient in and the state out as they are.
_HARMLESS = (optax.InjectStatefulHyperparamsState, optax.MaskedState, optax.PartitionState)

# The nodes from the root down to a state, which is the last.
_Lineage = tuple[PyTree, ...]


def find_state(function: str, tree: PyTree) -> PrivatizeState | CheckedState:
    """The one private state in `tree`, as NumPy arrays, without its memory and its inner state."""
    found = list(_states_in(tree))
    if len(found) != 1:
        raise ValueError(
            f"{function}: the state must hold that of exactly one privatize or plan.optimizer, but "
            f"it has {len(found)}. Use plan.optimizer(...) once, around the whole optimizer, and "
            "restore checkpoints into the structure that its init gives."
        )
    [(kind, lineage)] = found
    children = _children(lineage[-1])
    # NNX keeps each array in a variable.
    fields = [jax.tree.leaves(children[name])[0] for name in _FIELDS[kind]]
    if any(map(is_traced, fields)) or np.ndim(fields[0]):
        raise TypeError(f"{function}: the state must be of one run, and outside jax.jit.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in fields):
        raise TypeError(f"{function}: the state holds shapes and no values. Restore it first.")
    _check_surroundings(function, lineage, is_checked=kind is CheckedState)
    left_out = [()] * (len(kind._fields) - len(fields))
    return kind._make([*map(np.asarray, fields), *left_out])


def _children(node: PyTree) -> dict[str, PyTree]:
    """What lies one level below `node`, by field name, key or index."""
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {leaf_name(path): child for path, child in children if path}


def _states_in(
    node: PyTree, above: _Lineage = ()
) -> Iterator[tuple[type[PrivatizeState | CheckedState], _Lineage]]:
    children = _children(node)
    for kind, fields in _FIELDS.items():
        if children.keys() >= set(fields):
            yield kind, (*above, node)
            return
    for child in children.values():
        yield from _states_in(child, (*above, node))


def _check_surroundings(function: str, lineage: _Lineage, is_checked: bool) -> None:
    name = "plan.optimizer" if is_checked else "privatize"
    fix = "Put it inside plan.optimizer(...)" if is_checked else "Put it after privatize"
    for node, child in itertools.pairwise(lineage):
        if type(node) in _SKIPPING:
            raise ValueError(
                f"{function}: optax.{_SKIPPING[type(node)]} cannot go around {name}, which must "
                f"take every step. {fix}. Examples that are not finite are left out already, and "
                "chunks of a batch are added with jax.tree.map(jnp.add, a, b)."
            )
        if _is_chain(node):
            first = _parts(node)[0]
            if first is not child and _is_transformation_state(first):
                warn(
                    f"{function}: {name} is not first in its chain. A transformation in front of "
                    f"it can scale the clipped sums beyond their bound. {fix}."
                )
        elif is_checked and _is_transformation_state(node) and not isinstance(node, _HARMLESS):
            warn(
                f"{function}: {name} is inside a wrapper whose state is {type(node).__name__}. A "
                f"wrapper can reset the count of steps, or use the gradient with no noise. {fix}."
            )


def _is_chain(node: PyTree) -> bool:
    """Whether `node` can be the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, collections.OrderedDict)


def _parts(chain: PyTree) -> Sequence[PyTree]:
    return list(_children(chain).values())


def _is_transformation_state(node: PyTree) -> bool:
    if _is_chain(node):
        return bool(node) and _is_transformation_state(_parts(node)[0])
    module, name = type(node).__module__, type(node).__name__
    is_ours = module.startswith("optix_ops.") and name.endswith("State")
    return is_ours or (module.startswith("optax.") and not isinstance(node, optax.LookaheadParams))
