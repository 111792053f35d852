"""Makes each step's `Batch` from the data, the secret and the step, with NumPy alone."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import overload

import numpy as np
from numpy.typing import NDArray

from optix_ops._clipping._batch import Batch, batch_of
from optix_ops._clipping._rows import Rows
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._people import People
from optix_ops._privacy._run import _state
from optix_ops._privacy._sampling import Sampler, secret_words


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Loader(Sequence[Batch]):
    """The batches of `_steps`. Of the `_size` rows of each, this process has `_own_rows`."""

    _data: Data
    _people: People | None
    _sampler: Sampler
    _secret: NDArray[np.uint32]
    _terms: NDArray[np.uint32]
    _steps: range
    _size: int
    _own_rows: slice

    def __len__(self) -> int:
        return len(self._steps)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> "Loader": ...

    def __getitem__(self, index: int | slice) -> "Batch | Loader":
        if isinstance(index, slice):
            return dataclasses.replace(self, _steps=self._steps[index])
        if not -len(self) <= index < len(self):
            raise IndexError(f"PrivacyPlan.load: there are {len(self)} batches, got index {index}.")
        return self._batch(self._steps[index])

    def __iter__(self) -> Iterator[Batch]:
        # `Sequence` would take an IndexError from the user's source for the end of the run.
        return map(self._batch, self._steps)

    def __repr__(self) -> str:
        return f"<batches of {self._size} rows, for the steps in {self._steps}>"

    def _batch(self, step: int) -> Batch:
        chosen = self._sampler.sample(self._secret, step)
        if self._people is not None:
            chosen = self._people.choose(chosen, self._secret, step)
        indices = np.full((self._size, *chosen.shape[1:]), -1)
        indices[: len(chosen)] = chosen
        # Three secret words for each row. They are independent of all else, so it is of no
        # account which row an example is in. From here on they travel with it.
        words = secret_words(self._secret, step, b"rows", 3 * self._size).reshape(-1, 3)
        identity, parts = words[:, :2], words[:, 2].copy()
        tag = _state.tag(self._secret, self._terms, np.array([step]))
        # The last part makes up the difference, so that all add up to the tag, modulo 2^32.
        parts[-1:] += tag - parts.sum(dtype=np.uint32, keepdims=True)

        parts = np.stack([parts, np.ones_like(parts)], 1)
        own, length = self._own_rows, self._data.length
        rows = Rows(
            self._data.read(indices, own), indices[own] >= 0, identity[own], parts[own], length
        )
        return batch_of(rows.with_parts(parts[own]))
