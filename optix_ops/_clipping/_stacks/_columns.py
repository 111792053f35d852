"""Makes a `Stack` of some documents of a `Ragged`. That stays in NumPy while all is concrete."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import numpy as np

from optix_ops._clipping._stacks._sizes import Sizes, rooms_of
from optix_ops._clipping._stacks._spill import in_pieces
from optix_ops._clipping._stacks._stack import Spill, Stack
from optix_ops._documents import Array, Documents, is_packed, ranges, rows_at
from optix_ops._trees import PyTree

ALL_ROWS = slice(None)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Column:
    """The documents of one `Ragged` in a tree of data, and the sizes of that tree's examples."""

    documents: Documents
    sizes: Sizes

    def __len__(self) -> int:
        return len(self.documents)

    def stack(self, indices: np.ndarray, own: slice = ALL_ROWS) -> Stack:
        """The rows `own` of the batch of `indices`, in which -1 is padding.

        The whole batch decides the shapes, so that all processes agree on them.
        """
        width = self.sizes.width
        size = rows_at(self.sizes.of_examples, indices, indices >= 0)
        room = self.sizes.spill_room(size)
        sizes = tuple(x for x in self.sizes.possible if x <= max(width, room))
        values, lengths = in_rows(self.documents, indices[own], width, size[own] <= width)
        stack = Stack(
            values, lengths, size[own], sizes, self.documents.build, longest=self.sizes.longest
        )
        if not room:
            return stack
        start, spill = self._spill(indices, size * (size > width), room)
        start, spill = jax.tree.map(lambda x: x[own], (start, spill))
        return dataclasses.replace(stack, start=start, spill=spill)

    def _spill(self, indices: np.ndarray, places: Array, room: int) -> tuple[Array, Spill]:
        """Where each document starts in a spill that gives it so many `places`, and that spill."""
        documents, line, places = self.documents, indices.reshape(1, -1), places.reshape(1, -1)
        room = math.ceil(room / indices.size) * indices.size
        items = []
        for below, starts, counts in zip(
            documents.items, documents.starts, documents.counts, strict=True
        ):
            source, is_taken = ranges(rows_at(starts, line), places, room)
            # Counted from the document's end, its own items have the negative numbers.
            from_end, _ = ranges(-rows_at(counts, line), places, room)
            items.append(rows_at(below, source[0], (is_taken & (from_end < 0))[0]))
        start = (places.cumsum(1) - places).astype(np.int32).reshape(indices.shape)
        return start, in_pieces(items, indices.shape)


def in_rows(
    documents: Documents, indices: np.ndarray, width: int, fits: Array | bool = True
) -> tuple[PyTree, tuple[Array, ...]]:
    """The values and lengths of a `Stack` of that `width`, of the documents that it `fits`."""
    is_real, items = indices >= 0, []
    rooms = rooms_of(width, len(documents.levels))
    for below, starts, counts, room in zip(
        documents.items, documents.starts, documents.counts, rooms, strict=True
    ):
        start, count = rows_at((starts, counts), indices[..., None], is_real[..., None])
        offsets = np.expand_dims(np.arange(room), tuple(range(indices.ndim)))
        items.append(rows_at(below, start + offsets, offsets < count * (is_real & fits)[..., None]))
    outermost = rows_at(documents.levels[0], indices[..., None], is_real[..., None])
    return items[-1], (outermost, *items[:-1])


def with_columns(function: str, leaves: Sequence[PyTree]) -> list[PyTree]:
    """`leaves`, with a `Column` for each `Ragged`."""
    found = {i: leaf._documents(function) for i, leaf in enumerate(leaves) if is_packed(leaf)}
    if not found:
        return list(leaves)
    if len(counts := {len(documents) for documents in found.values()}) > 1:
        raise ValueError(
            f"{function}: every Ragged must have one outermost segment for each example, got "
            f"{' and '.join(map(str, sorted(counts)))} segments."
        )
    sizes = Sizes.of(list(found.values()))
    return [Column(found[i], sizes) if i in found else leaf for i, leaf in enumerate(leaves)]


def with_stacks(function: str, batch: PyTree) -> PyTree:
    """`batch`, with a `Stack` for each `Ragged`."""
    leaves, structure = jax.tree.flatten(batch, is_packed)
    columns = with_columns(function, leaves)
    stacks = [x.stack(np.arange(len(x))) if isinstance(x, Column) else x for x in columns]
    return jax.tree.unflatten(structure, stacks)
