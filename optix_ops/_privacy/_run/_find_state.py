"""Finds the private optimizer's state in whatever holds it, and looks at what is around it."""

import itertools
from collections.abc import Collection, Iterator

import jax
import numpy as np
import optax

from optix_ops._checks import is_traced, leaf_name
from optix_ops._privacy._run._state import CHECKED_FIELDS, MIGRATE_ADVICE, CheckedState
from optix_ops._trees import PyTree

# A state is known by its fields, since `nnx.state` and Orbax turn named tuples into mappings.
_FIELDS_OF_OLD_FORMATS = ("private_steps", "secret"), ("count", "key", "sampling_rate")

# Wrappers that pass on each gradient as it is, and keep nothing of it. If one of them resets the
# state, the next step is refused.
_HARMLESS = (
    optax.InjectStatefulHyperparamsState,
    optax.LookaheadState,
    optax.MaskedState,
    optax.PartitionState,
    optax.contrib.ScheduleFreeState,
)
# A transformation in front that changes the gradient voids its receipt. These leave it as it is,
# and store measurements of it.
_RECORDING = "MonitorState", "SnapshotState"

# The nodes from the root down to a state, which is the last.
_Lineage = tuple[PyTree, ...]


def find_state(function: str, tree: PyTree) -> CheckedState:
    """The one state of `plan.optimizer` in `tree`, as NumPy arrays, without its large parts."""
    found = list(_nodes_with(CHECKED_FIELDS, tree))
    if len(found) != 1:
        refuse_old_format(function, tree)
        raise ValueError(
            f"{function}: the state must hold that of exactly one plan.optimizer, but it has "
            f"{len(found)}. Use plan.optimizer(...) once, around the whole optimizer. Nothing "
            "checks the steps of privatize, dpsgd or dpadam, so a plan has no epsilon for them."
        )
    [lineage] = found
    children = _children(lineage[-1])
    # NNX keeps each array in a variable.
    fields = {name: jax.tree.leaves(children[name])[0] for name in CHECKED_FIELDS}
    if any(map(is_traced, fields.values())) or np.ndim(fields["private_steps"]):
        raise TypeError(f"{function}: the state must be of one run, and outside jax.jit.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in fields.values()):
        raise TypeError(f"{function}: the state holds shapes and no values. Restore it first.")
    _check_surroundings(function, lineage)
    return CheckedState(**jax.tree.map(np.asarray, fields), noise_memory=(), released={}, inner=())


def refuse_old_format(function: str, tree: PyTree) -> None:
    if any(any(_nodes_with(fields, tree)) for fields in _FIELDS_OF_OLD_FORMATS):
        raise ValueError(f"{function}: the state is of a release before 0.3. {MIGRATE_ADVICE}")


def _children(node: PyTree) -> dict[str, PyTree]:
    """What lies one level below `node`, by field name, key or index."""
    children = jax.tree.leaves_with_path(node, lambda child: child is not node)
    return {leaf_name(path): child for path, child in children if path}


def _nodes_with(fields: Collection[str], node: PyTree, above: _Lineage = ()) -> Iterator[_Lineage]:
    children = _children(node)
    if children.keys() >= set(fields):
        yield *above, node
        return
    for child in children.values():
        yield from _nodes_with(fields, child, (*above, node))


def _check_surroundings(function: str, lineage: _Lineage) -> None:
    for node, child in itertools.pairwise(lineage):
        if _is_transformation_state(node) and not isinstance(node, _HARMLESS):
            raise ValueError(
                f"{function}: plan.optimizer is inside a wrapper whose state is "
                f"{type(node).__name__}. A wrapper can skip steps, or use the gradient with no "
                "noise. Put it inside plan.optimizer(...). Examples that are not finite are left "
                "out already, and chunks of a batch are added with jax.tree.map(jnp.add, a, b)."
            )
        in_front = itertools.takewhile(lambda x: x is not child, _children(node).values())  # noqa: B023
        if any(map(_records, jax.tree.leaves(list(in_front), _records))):
            raise ValueError(
                f"{function}: optax.snapshot or optax.monitor is in front of plan.optimizer, and "
                "would store the gradient with no noise. Put it inside plan.optimizer(...)."
            )


def _records(node: PyTree) -> bool:
    return _is_transformation_state(node) and type(node).__name__ in _RECORDING


def _is_transformation_state(node: PyTree) -> bool:
    return type(node).__module__.startswith(("optax.", "optix_ops."))
