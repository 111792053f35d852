"""Reads the ids of people by position, and refuses those that may not tell people apart.

Rows whose id is missing belong to people who have other rows too. Read as one more person, they
would let those people count twice.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from optix_ops._privacy._loading import _arrow
from optix_ops._privacy._loading._containers import Container, count_rows
from optix_ops._privacy._loading._numbers import LOAD

Ids = ArrayLike | Sequence[int] | Sequence[str]

# The case counts, since "Nan", "Na" and "Nat" are names.
_SPELLINGS_OF_MISSING = frozenset(
    [
        *("", "nan", "NaN", "None", "<NA>", "NaT", "--"),  # From str(), of a masked entry too.
        *("NA", "N/A", "n/a", "#N/A", "#NA", "#N/A N/A", "NULL", "null"),  # pandas.read_csv's,
        *("-nan", "-NaN", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),  # and its rarer ones.
        "\\N",  # What MySQL and PostgreSQL export.
        *("NAN", "NONE", "none", "<na>"),  # The commonest, after upper() or lower().
    ]
)
# What integers have for a gap: the code of `pandas.factorize` and `.cat.codes`, and NaN when it is
# cast. They count only as the lowest id, so that ids may still be negative.
_NUMBERS_FOR_MISSING = (-1, -(2**31), -(2**63))


def number_people(people: Ids) -> tuple[np.ndarray, NDArray[np.int64]]:
    """The distinct ids in rising order, and for each row the place of its id among them."""
    ids = _as_array(people)
    if ids.ndim != 1:
        raise ValueError(f"{LOAD}: people must have one id for each row, got shape {ids.shape}.")
    if ids.dtype.kind not in "iufSUO":
        raise TypeError(f"{LOAD}: people must be integers or strings, got the dtype {ids.dtype}.")
    _refuse_missing(np.ma.getmaskarray(ids))
    ids = np.asarray(ids)
    _refuse_missing(_is_no_id(ids))
    _refuse_rounded(ids)
    distinct, owners = np.unique(ids, return_inverse=True)
    if len(distinct) and isinstance(distinct[0], str | bytes):
        spells_missing = [_plain(x.strip()) in _SPELLINGS_OF_MISSING for x in distinct.tolist()]
        _refuse_missing(np.array(spells_missing)[owners])
    elif len(distinct) and _plain(distinct[0]) in _NUMBERS_FOR_MISSING:
        _refuse_missing(owners == 0)
    return distinct, owners


def hash_of_ids(distinct: np.ndarray) -> bytes:
    """32 bytes, which are the same for the same ids from any container."""
    ids = distinct.tolist()
    if distinct.dtype.kind not in "iuU":
        ids = list(map(_plain, ids))
    return hashlib.sha256(ascii(ids).encode()).digest()


def _plain(x: object) -> object:
    """7 for 7.0 and for NumPy's 7, and text for bytes."""
    x = x.item() if isinstance(x, np.generic) else x
    if isinstance(x, bytes):
        return x.decode(errors="surrogateescape")
    return int(x) if isinstance(x, float) and x.is_integer() else x


def _as_array(people: Container) -> np.ndarray:
    """What is missing becomes NaN, masked, or an object of another type."""
    if found := _arrow.find_stored(people):
        stored, keys = found
        if keys:
            people = _arrow.field_at(stored[:].to_struct_array(), keys)
    if _arrow.is_arrow_array(people):
        return np.concatenate([np.asarray(x) for x in _arrow.chunks_of(people)] or [np.zeros(0)])
    if isinstance(people, Mapping) or _arrow.is_hub_dataset(people):
        raise TypeError(
            f"{LOAD}: people must have one id for each row, got a {type(people).__name__}. Pass "
            "the column that holds the ids."
        )
    if hasattr(people, "__array__") or (length := count_rows(people)) is None:
        ids = np.asanyarray(people)
        return ids.astype(object) if ids.dtype.kind == "T" else ids
    # As objects, since NumPy would round large integers that have a float among them.
    items = people if isinstance(people, list) else [people[i] for i in range(length)]
    return np.array([np.asanyarray(x)[()] if hasattr(x, "ndim") else x for x in items], object)


def _is_no_id(ids: np.ndarray) -> NDArray[np.bool_]:
    """Which are NaN, or are not of the kind of the first: a number, text or bytes."""
    if ids.dtype != object or not len(ids):
        return ids != ids
    numbers = int | float | np.integer | np.floating
    kind = next((kind for kind in (str, bytes) if isinstance(ids[0], kind)), numbers)
    return np.array([not isinstance(x, kind) or x != x for x in ids])


def _refuse_missing(is_missing: NDArray[np.bool_]) -> None:
    if is_missing.any():
        raise ValueError(
            f"{LOAD}: the id in people of row {is_missing.argmax()} is missing, NaN, a mark of a "
            "gap such as 'nan', 'NULL' or -1, or of another kind than the first. Give each row "
            "its person's id, all as integers or all as strings, or leave the row out."
        )


def _refuse_rounded(ids: np.ndarray) -> None:
    """From 2^24 on, a float32 stands for more than one integer, and so may join two people."""

    def is_rounded(x: np.ndarray | float | np.floating) -> NDArray[np.bool_]:
        return np.abs(x) >= 2.0 ** (np.finfo(np.result_type(x)).nmant + 1)

    if ids.dtype == object:
        found = np.array([isinstance(x, float | np.floating) and is_rounded(x) for x in ids], bool)
    else:
        found = is_rounded(ids) if ids.dtype.kind == "f" else np.zeros(0, bool)
    if found.any():
        raise ValueError(
            f"{LOAD}: the id in people of row {found.argmax()} is a float that is too large to "
            "have kept all its digits, so that two people may share it. Read the ids as integers "
            "or strings, from where they were first stored."
        )
