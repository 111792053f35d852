"""Checks that under `optax.partition` every leaf goes through some exchange.

A leaf that goes through none keeps its worker axis, and `optax.apply_updates` would broadcast the
parameter to it. Optax shows a part only its own leaves, and where the others are. But it calls the
`init` of all parts in a row, and before any `update`. So each exchange signs a `_Roll` in its
`init`, and looks in its `update` whether all that it was not shown is on that roll.
"""

import dataclasses
import threading
from typing import NamedTuple

import jax

from optix_ops._checks import leaf_name
from optix_ops._compression._state import masked_paths
from optix_ops._trees import PyTree

_Paths = frozenset[jax.tree_util.KeyPath]


class _Part(NamedTuple):
    """The paths of a part's own leaves, and those of the subtrees that are hidden from it."""

    own: _Paths
    hidden: _Paths

    @classmethod
    def of(cls, tree: PyTree) -> "_Part":
        own = frozenset(path for path, _ in jax.tree.leaves_with_path(tree))
        return cls(own, frozenset(masked_paths(tree)))

    def is_hidden_from(self, other: "_Part") -> bool:
        return all(not other.hidden.isdisjoint(_prefixes(path)) for path in self.own)


@dataclasses.dataclass
class _Roll:
    """The exchanges of one partition. It is open from the first `init` to the first `update`."""

    parts: list[_Part]
    is_open: bool = True


class _Current(threading.local):
    roll: _Roll | None = None


_current = _Current()
# By the part and not by the optimizer, which `optax.inject_hyperparams` makes anew at each step.
_rolls: dict[_Part, _Roll] = {}


def sign(params: PyTree) -> None:
    """In `init`: adds this exchange to the roll of its partition, or starts one."""
    part, roll = _Part.of(params), _current.roll
    if not (part.own and part.hidden):
        return
    if not (roll and roll.is_open and all(map(part.is_hidden_from, roll.parts))):
        roll = _current.roll = _Roll([])
    roll.parts.append(part)
    _rolls[part] = roll


def check_all_exchanged(function: str, grads: PyTree) -> None:
    """In `update`: raises if a leaf that is hidden from this exchange has no other."""
    part = _Part.of(grads)
    if (roll := _rolls.get(part)) is None:
        return
    roll.is_open = False
    reached = {start for other in roll.parts for path in other.own for start in _prefixes(path)}
    if missed := part.hidden - reached:
        raise ValueError(
            f"{function}: a wrapper such as optax.partition sends '{min(map(leaf_name, missed))}' "
            "through no exchange, so its update would keep the worker axis. Start that part with "
            "optix_ops.scale_by_dgc(momentum=0.0, sparsity=0.0, workers=workers), which is the "
            "mean over the workers."
        )


def _prefixes(path: jax.tree_util.KeyPath) -> list[jax.tree_util.KeyPath]:
    return [path[:length] for length in range(len(path) + 1)]
