"""The blocks of several leaves, packed into few holders, and their sums unpacked again.

Compiling takes about as long for a small holder as for a large one. So small built blocks are laid
end to end, and small factors of one shape are stacked as further groups.
"""

import collections
import dataclasses
import math
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp

from optix_ops._dtypes import wide_dtype, widen
from optix_ops._per_example._gradients import Gradients
from optix_ops._per_example._norms._factored import Factored, Holder
from optix_ops._per_example._norms._form import Form, Role
from optix_ops._per_example._norms._holders import Built
from optix_ops._per_example._rules._blocks import assembled
from optix_ops._splitting import split
from optix_ops._trees import is_weight

# Up to this many numbers for an example, copying a block costs less than a kernel of its own.
_PACKED = 4096


class Packing:
    """Leaves that have one norm together. Their `holders` are settled."""

    def __init__(self, leaves: Sequence[Gradients]) -> None:
        self._leaves = leaves
        self._blocks = [holder for leaf in leaves for holder in leaf.holders]
        packs = collections.defaultdict(list)
        for i, holder in enumerate(self._blocks):
            packs[_kind(holder) or i].append(i)
        # For each holder, the positions in `_blocks` that it stands for.
        self._packs = list(packs.values())
        self.holders = [_packed([self._blocks[i] for i in pack]).settled() for pack in self._packs]

    def starts(self, onto: Sequence[jax.Array] | None) -> list[jax.Array | None]:
        """What each holder adds to: its leaf's array of `onto` if it can, which saves a pass."""
        found = {}
        for leaf, total in zip(self._leaves, onto or (), strict=False):
            if holder := _adding_in_place(leaf):
                start = total if isinstance(holder, Built) else holder.form.to_standard(total)
                found[id(holder)] = start
        return [found.get(id(self._blocks[pack[0]])) for pack in self._packs]

    def unpacked(
        self, totals: Sequence[jax.Array], onto: Sequence[jax.Array] | None
    ) -> list[jax.Array]:
        """Each leaf's sum, from what the holders added to `starts(onto)`."""
        found: dict[int, jax.Array] = {}
        for pack, total in zip(self._packs, totals, strict=True):
            found.update(zip(pack, _unpacked([self._blocks[i] for i in pack], total), strict=True))
        in_order, sums = (found[i] for i in range(len(found))), []
        for i, leaf in enumerate(self._leaves):
            dtype = wide_dtype(leaf.dtype)
            parts = [(place, next(in_order).astype(dtype)) for place in leaf.places]
            total = assembled(parts, leaf.shape) if parts else jnp.zeros(leaf.shape, dtype)
            sums.append(total if onto is None or _adding_in_place(leaf) else onto[i] + total)
        return sums


def _adding_in_place(leaf: Gradients) -> Holder | None:
    """The leaf's holder, if it has just one, which is not packed and whose sum is in its layout."""
    if [place.shape for place in leaf.places] != [leaf.shape]:
        return None
    [holder] = leaf.holders
    dtypes = {wide_dtype(x.dtype) for x in jax.tree.leaves(holder) if is_weight(x)}
    if _kind(holder) or dtypes != {wide_dtype(leaf.dtype)} or leaf.dtype.kind == "c":
        return None
    return None if isinstance(holder, Factored) and not holder.form.is_standard else holder


def _kind(holder: Holder) -> Hashable | None:
    """Holders of one kind are packed together. `None` stays alone."""
    arrays = jax.tree.leaves(holder)
    if sum(math.prod(x.shape[1:]) for x in arrays) > _PACKED:
        return None
    if isinstance(holder, Built):
        return "built", str(wide_dtype(holder.entries.dtype))
    if isinstance(holder, Factored) and holder.dense and len(arrays) == 2:
        return holder.format, *((x.shape[2:], x.dtype) for x in arrays)
    return None


def _packed(holders: Sequence[Holder]) -> Holder:
    first = holders[0]
    if isinstance(first, Built):
        entries = jax.tree.leaves(holders)
        if jnp.iscomplexobj(entries[0]):
            entries = [jnp.stack([x.real, x.imag], -1) for x in entries]
        flat = [jax.lax.collapse(x[..., None], 1) for x in entries]
        return Built(jnp.hstack(list(map(widen, flat))) if len(flat) > 1 else entries[0])
    if len(holders) == 1:
        return first
    assert isinstance(first, Factored)
    terms = [holder.dense for holder in holders if isinstance(holder, Factored)]
    dense = jax.tree.map(lambda *factors: jnp.concatenate(factors, 1), *terms)
    shape = dense.left.shape[1], dense.left.shape[3], dense.right.shape[3]
    form = Form(shape, tuple(zip((Role.GROUP, Role.LEFT, Role.RIGHT), shape, strict=True)))
    return dataclasses.replace(first, dense=dense, form=form)


def _unpacked(holders: Sequence[Holder], total: jax.Array) -> list[jax.Array]:
    if forms := [holder.form for holder in holders if not isinstance(holder, Built)]:
        pieces = split(total, [form.size(Role.GROUP) for form in forms])
        return [form.from_standard(piece) for form, piece in zip(forms, pieces, strict=True)]
    entries = jax.tree.leaves(holders)
    if jnp.iscomplexobj(entries[0]):
        pairs = total.reshape(-1, 2)
        total = jax.lax.complex(pairs[:, 0], pairs[:, 1])
    return split(total, [math.prod(x.shape[1:]) for x in entries])
