"""Finds the private optimizer's state in whatever holds it, and looks at what is around it."""

import collections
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
# Transformations that leave a gradient and its receipt as they are, and store measurements of it.
_RECORDING = "MonitorState", "SnapshotState"

# The nodes from the root down to a state, which is the last.
_Lineage = tuple[PyTree, ...]


def find_state(function: str, tree: PyTree) -> CheckedState:
    """The one state of `plan.optimizer` in `tree`, as NumPy arrays, without its large parts."""
    lineage = _only_lineage(function, tree)
    children = _children(lineage[-1])
    fields = {name: array_in(children[name]) for name in CHECKED_FIELDS}
    if any(map(is_traced, fields.values())) or np.ndim(fields["private_steps"]):
        raise TypeError(f"{function}: the state must be of one run, and outside jax.jit.")
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in fields.values()):
        raise TypeError(f"{function}: the state holds shapes and no values. Restore it first.")
    _check_surroundings(function, lineage)
    return CheckedState(**jax.tree.map(np.asarray, fields), noise_memory=(), released={}, inner=())


def find_fields(function: str, tree: PyTree) -> dict[str, PyTree]:
    """The fields of the one state of `plan.optimizer` in `tree`, as they are."""
    return _children(_only_lineage(function, tree)[-1])


def array_in(field: PyTree) -> jax.Array:
    """NNX keeps each array in a variable."""
    return jax.tree.leaves(field)[0]


def _only_lineage(function: str, tree: PyTree) -> _Lineage:
    found = list(_nodes_with(CHECKED_FIELDS, tree))
    if len(found) != 1:
        refuse_old_format(function, tree)
        raise ValueError(
            f"{function}: the state must hold that of exactly one plan.optimizer, but it has "
            f"{len(found)}. Use plan.optimizer(...) once, around the whole optimizer. Nothing "
            "checks the steps of privatize, dpsgd or dpadam, so a plan has no epsilon for them."
        )
    return found[0]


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
        if _is_chain(node) and any(map(_is_in_front, _links_before(child, node))):
            raise ValueError(
                f"{function}: plan.optimizer is not first in its chain. A transformation in front "
                "of it gets the gradient with no noise, and can scale it beyond its bound. Put it "
                "inside plan.optimizer(...). If this is a tuple of the states of several "
                "optimizers, pass only the private one."
            )


def _is_chain(node: PyTree) -> bool:
    """Whether `node` can be the state of `optax.chain` or `optax.named_chain`."""
    return type(node) in (tuple, collections.OrderedDict)


def _links_before(link: PyTree, chain: PyTree) -> Iterator[PyTree]:
    return itertools.takewhile(lambda other: other is not link, _children(chain).values())


def _is_in_front(link: PyTree) -> bool:
    """A whole chain is likelier to be another optimizer. If not, the receipt shows what it does."""
    return _is_transformation_state(link) or any(map(_records, jax.tree.leaves(link, _records)))


def _records(node: PyTree) -> bool:
    return _is_transformation_state(node) and type(node).__name__ in _RECORDING


def _is_transformation_state(node: PyTree) -> bool:
    module, name = type(node).__module__, type(node).__name__
    is_ours = module.startswith("optix_ops.") and name.endswith("State")
    return is_ours or (module.startswith("optax.") and not isinstance(node, optax.LookaheadParams))
