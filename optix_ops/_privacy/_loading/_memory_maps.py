"""Pickles a memory map as the place of its file. NumPy would copy all of it for each worker."""

import contextlib
import dataclasses
import hashlib
import mmap

import numpy as np

from optix_ops._privacy._loading._numbers import LOAD
from optix_ops._privacy._loading._spread import spread

# Enough to notice that the file has been replaced, or shuffled.
_ROWS_COMPARED = 32


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class ByReference:
    """An array that pickles by value only if no file holds it."""

    array: np.ndarray

    def __reduce__(self) -> tuple[object, ...]:
        array, whole = self.array, _map_under(self.array)
        # What is written to a map of the mode "c" is not in its file, and no mask is.
        if whole is not None and whole.mode != "c" and not np.ma.isMaskedArray(array):
            offset = whole.offset + array.ctypes.data - whole.ctypes.data
            layout = array.shape, array.dtype, offset, array.strides
            arguments = str(whole.filename), *layout, _hash(array)
            # A map outlives its file, which may be gone or another by now.
            with contextlib.suppress(OSError, TypeError, ValueError):
                _reopen(*arguments)
                return _reopen, arguments
        return ByReference, (array,)


def may_be_in_a_file(array: np.ndarray) -> bool:
    """Whether its memory is not NumPy's own, but that of a map or of another library."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array.base is not None


def _map_under(array: object) -> np.memmap | None:
    """The map of which `array` is a view. A view's own `offset` is not kept up by NumPy."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return array
        array = array.base
    return None


def _reopen(
    file: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    offset: int,
    strides: tuple[int, ...],
    expected: bytes,
) -> ByReference:
    array = np.ndarray(shape, dtype, np.memmap(file, np.uint8, "r"), offset, strides)
    if _hash(array) != expected:
        raise ValueError(
            f"{LOAD}: the file {file} has changed since the loader was pickled. Leave it as it is "
            "while the run reads it."
        )
    return ByReference(array)


def _hash(array: np.ndarray) -> bytes:
    return hashlib.sha256(array[spread(len(array), _ROWS_COMPARED)].tobytes()).digest()
