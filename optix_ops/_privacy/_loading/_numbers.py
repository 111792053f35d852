"""Chooses the dtypes of a batch, and checks that they hold the user's values exactly.

Floats are rounded as JAX rounds them. All else that NumPy would do in silence is refused: wrapping
an integer, making a finite number infinite, and reading what lies under a mask.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

LOAD = "PrivacyPlan.load"
# From a place along an array's first axis to the row of the data, for messages.
RowOf = Callable[[int], int]
# Each can stand for those before it. Python's numbers have no width of their own.
PYTHON_NUMBERS = (bool, int, float, complex)
# Few enough to stay in the cache, and to take less memory than a batch.
_ENTRIES_AT_ONCE = 2**15
HOW_TO_MARK = (
    "If the loss masks what is missing, mark it with NaN and pass those floats as "
    "numpy.ma.array(x, fill_value=numpy.nan)."
)


def batch_dtype(name: str, dtype: np.dtype, keeps_64_bits: bool) -> np.dtype:
    """The dtype that a batch has for the leaf `name`, which comes in `dtype`."""
    if (found := _canonical(dtype, keeps_64_bits)) is None:
        raise not_numbers(name, f"has the dtype {dtype}")
    return found


@functools.cache
def _canonical(dtype: np.dtype, keeps_64_bits: bool) -> np.dtype | None:
    # NumPy counts a span of time as an integer, and its text of any length has no byte order.
    if not isinstance(dtype, np.dtype) or dtype.kind in "mT":
        return None
    if not (dtype.kind == "b" or jax.dtypes.issubdtype(dtype, np.number)):
        return None
    with jax.enable_x64(keeps_64_bits):
        return np.dtype(jax.dtypes.canonicalize_dtype(dtype.newbyteorder("=")))


def checked(name: str, rows: np.ndarray, dtype: np.dtype, row_of: RowOf) -> np.ndarray:
    """`rows` without a mask, if `dtype` can hold them. They are cast as they go into the batch."""
    if isinstance(rows, np.ma.MaskedArray):
        if not marks_missing(rows) and (mask := np.ma.getmaskarray(rows)).any():
            raise missing(name, row_of(first_row(mask)))
        rows = rows.filled()
    if rows.dtype == dtype or _is_well_within(rows, dtype):
        return rows
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        cast = rows.astype(dtype)
    is_lost = cast != rows if dtype.kind in "iu" else np.isinf(cast) & np.isfinite(rows)
    if is_lost.any():
        raise too_large(name, row_of(first_row(is_lost)), dtype)
    return rows


def _is_well_within(rows: np.ndarray, dtype: np.dtype) -> bool:
    """A quick test that makes no copy. It fails for a NaN or an infinity, which do fit."""
    if rows.dtype.kind not in "iuf" or dtype.kind not in "iuf" or not rows.size:
        return False
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    return bool(limits.min <= rows.min() and rows.max() <= limits.max)


def check_exact(name: str, rows: np.ndarray, dtype: np.dtype, first: int) -> None:
    """Raises what `checked` would, without a copy of all `rows`. They begin at row `first`."""
    if rows.dtype == dtype and not np.ma.isMaskedArray(rows):
        return
    block = max(_ENTRIES_AT_ONCE // max(math.prod(rows.shape[1:]), 1), 1)
    for i in range(0, len(rows), block):
        checked(name, rows[i : i + block], dtype, range(first + i, first + len(rows)).__getitem__)


def marks_missing(array: object) -> bool:
    """Whether the user says that NaN marks what is missing in `array`, and is no fault."""
    return (
        isinstance(array, np.ma.MaskedArray)
        and array is not np.ma.masked
        and array.dtype.kind in "fc"
        and bool(np.isnan(array.fill_value))
    )


def first_row(flags: np.ndarray) -> int:
    """The first place along the first axis at which a flag is set."""
    return int(flags.reshape(len(flags), -1).any(1).argmax())


def types_within(items: Sequence[object]) -> set[type]:
    """The types of `items`, or if all are lists, of the items of those, and so on."""
    types = set(map(type, items))
    if types == {list}:
        return types_within(list(itertools.chain.from_iterable(items)))  # type: ignore[arg-type]
    return types


def widest(types: set[type]) -> type | None:
    """Of Python's numbers, the one that can stand for all of `types`. None if there are others."""
    if not types <= set(PYTHON_NUMBERS):
        return None
    return max(types, key=PYTHON_NUMBERS.index, default=float)


def missing(name: str, row: int) -> ValueError:
    return ValueError(
        f"{LOAD}: '{name}' of the data is missing in row {row}: it is null, None or masked. Fill "
        f"it in, or leave the row out. {HOW_TO_MARK}"
    )


def too_large(name: str, row: int, dtype: np.dtype) -> ValueError:
    return ValueError(
        f"{LOAD}: '{name}' of the data has a number in row {row} that does not fit the batch's "
        f"{dtype}. Scale it down, number ids from 0 with numpy.unique(ids, return_inverse=True), "
        "or keep 64 bits with jax.config.update('jax_enable_x64', True)."
    )


def not_numbers(name: str, found: str) -> TypeError:
    return TypeError(
        f"{LOAD}: '{name}' of the data {found}, but a batch holds only numbers. Encode it as "
        "numbers, or leave it out."
    )


def other_shape(name: str, row: int) -> ValueError:
    return ValueError(
        f"{LOAD}: the examples differ in the shape of '{name}', at row {row}. Pad them to one "
        "shape, or make one Ragged of them all with ragged.pack."
    )
