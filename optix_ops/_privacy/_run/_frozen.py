"""Brings a gradient with `wrt=` to the inner optimizer, and its updates back to the parameters.

A leaf is *held* if the inner optimizer has a state for it: it is inside the optimizer's own `wrt=`,
or that has none. It is *trained* if it has a gradient. What is trained must be held.

                        trained    held, and not trained    not held
    the inner one gets  noised     zeros                    None
    the update is       its own    zeros                    zeros
"""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from optix_ops._checks import leaf_name
from optix_ops._clipped import Clipped, Selection
from optix_ops._clipping._wrt import Wrt
from optix_ops._privacy._run._refusal import NAME
from optix_ops._privacy._sums import Leaves, with_frozen_zeros
from optix_ops._trees import PyTree, is_number_array, is_weight, name_of

T = TypeVar("T")
WASTED = (
    "Its gradient would use up the clip norm, and shorten the step of every other leaf. Leave it "
    "out with wrt= of plan.clipped_grad"
)


def held_by(wrt: Wrt | None, params: PyTree) -> PyTree:
    """`params` as the inner optimizer gets them."""
    if wrt is None:
        return params
    leaves, structure = jax.tree.flatten(params)
    pairs = zip(leaves, wrt.select(params), strict=True)
    return jax.tree.unflatten(structure, [x if is_held else None for x, is_held in pairs])


def check_is_whole(leaves: Leaves) -> None:
    """Raises if some leaves were clipped with the others and then dropped, as by a filter."""
    clipped = leaves[0][1].leaves or 0
    if len(leaves) < clipped:
        raise ValueError(
            f"{NAME}: {clipped} leaves were clipped together, but it gets only {len(leaves)} of "
            f"them, as under nnx.Optimizer(wrt=...) or optax.masked. Each other one is frozen. "
            f"{WASTED}, and put masks inside plan.optimizer."
        )


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where the leaves of a gradient lie among those of the parameters.

    Attributes:
      like: the parameters, or zeros in their shapes.
      held: `like`, with `None` for all but the weights that are held.
      places: for each leaf of the gradient, its number among the leaves of `held`.
    """

    like: PyTree
    held: PyTree
    places: Sequence[int]

    @classmethod
    def of(cls, wrt: Wrt | None, gradient: PyTree, leaves: Leaves, params: PyTree) -> "Layout":
        """`leaves` are those of `gradient`, and all `Clipped`."""
        selection: Selection | None = leaves[0][1].selection
        like = _zeros_for(gradient, selection) if params is None else params
        trained = {name_of(path): path for path, _ in leaves}
        if wrt and wrt.filter:
            # `nnx.Optimizer` strips the variables by which a filter goes, so it cannot run here.
            if selection is None or selection.filter != wrt.filter:
                raise ValueError(
                    f"{NAME}: it has the filter wrt={wrt.given!r}, and the gradient was made "
                    "without. Give plan.clipped_grad the same wrt=, so that frozen leaves take no "
                    "share of the clip norm."
                )
            held = jax.tree.map_with_path(lambda p, x: x if name_of(p) in trained else None, like)
        else:
            held = jax.tree.map(lambda x: x if is_weight(x) else None, held_by(wrt, like))
        numbers = {name_of(path): i for i, (path, _) in enumerate(jax.tree.leaves_with_path(held))}
        for name, path in trained.items():
            if name not in numbers:
                raise _not_held(path, like)
        return cls(like, held, [numbers[name] for name in trained])

    def spread(self, arrays: Sequence[jax.Array]) -> PyTree:
        """The tree of `held`, with `arrays` for the trained leaves and zeros for the others."""
        leaves, structure = jax.tree.flatten(self.held)
        given = dict(zip(self.places, arrays, strict=True))
        filled = [given[i] if i in given else jnp.zeros_like(x) for i, x in enumerate(leaves)]
        return jax.tree.unflatten(structure, filled)

    def trained(self, of_held: Sequence[T]) -> list[T]:
        """From an item for each leaf that is held, those of the gradient's leaves."""
        return [of_held[i] for i in self.places]

    def updates(self, inner_updates: PyTree) -> PyTree:
        """The tree of the parameters, with zeros for all that is not trained."""
        by_name = {name_of(path): x for path, x in jax.tree.leaves_with_path(inner_updates)}
        names = self.trained([name_of(path) for path, _ in jax.tree.leaves_with_path(self.held)])
        kept = {name: by_name[name] for name in names}

        def update(path: jax.tree_util.KeyPath, x: PyTree) -> jax.Array | None:
            if name_of(path) in kept:
                return kept[name_of(path)]
            return jnp.zeros_like(x) if is_number_array(x) else None

        return jax.tree.map_with_path(update, self.like)


def _zeros_for(gradient: PyTree, selection: Selection | None) -> PyTree:
    def zeros(leaf: Clipped) -> jax.Array:
        return jnp.zeros_like(leaf.value, leaf.dtype)

    trained = jax.tree.map(zeros, gradient, is_leaf=lambda x: isinstance(x, Clipped))
    return with_frozen_zeros(trained, selection)


def _not_held(path: jax.tree_util.KeyPath, like: PyTree) -> ValueError:
    if name_of(path) in {name_of(other) for other, _ in jax.tree.leaves_with_path(like)}:
        return ValueError(f"{NAME}: '{leaf_name(path)}' is outside its wrt=. {WASTED} too.")
    return ValueError(
        f"{NAME}: the gradient has '{leaf_name(path)}', which params lacks. With wrt=, pass update "
        "the parameters in the tree that the gradient was taken of."
    )
