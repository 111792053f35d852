"""Evaluates on `validation_data`. That has no noise, so it must not be the training data."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import jax
import keras
import numpy as np

from optix_ops._privacy._loading._containers import count_examples_in, is_whole
from optix_ops._trees import PyTree
from optix_ops.keras._inputs import (
    FIT,
    Rows,
    as_arrays,
    holds_batches,
    holds_examples,
    padded_on_host,
)

Logs = dict[str, float]
# Rows are compared in about so many of their entries.
_COMPARED_ENTRIES = 256
# If this share of the training rows differ, a new row is one of them at most a fifth of the time.
# So eight new ones all are once in 400,000 times.
_MOSTLY_DISTINCT, _TOO_MANY_FOR_CHANCE = 0.9, 8


@dataclasses.dataclass(frozen=True)
class Validation:
    """The arguments of `Model.evaluate`, and `validation_freq`."""

    rows: Rows
    batch_size: int
    steps: int | None
    frequency: int | Sequence[int]

    def logs(self, model: keras.Model, epoch: int, callbacks: keras.callbacks.CallbackList) -> Logs:
        """None, unless it is due after `epoch`."""
        frequency, count = self.frequency, epoch + 1
        if not (count % frequency == 0 if isinstance(frequency, int) else count in frequency):
            return {}
        logs = model.evaluate(
            **self.rows._asdict(),
            batch_size=self.batch_size,
            steps=self.steps,
            callbacks=callbacks,
            return_dict=True,
        )
        return {f"val_{name}": value for name, value in logs.items()}


def parse_validation(model: keras.Model, validation_data: PyTree, training: Rows) -> Rows:
    """`validation_data` as `Model.evaluate` takes it, unless it is the training data."""
    given = Rows(*keras.utils.unpack_x_y_sample_weight(validation_data))
    if _is_part_of(given.x, training.x):
        raise ValueError(
            f"{FIT}: validation_data is the training data, or a part of it. Its metrics would have "
            "no noise, and no epsilon would cover them. Validate on public data, and give the plan "
            'metrics={"loss": (0, 5)} for a private loss.'
        )
    if given.y is None and (holds_batches(given.x) or holds_examples(given.x)):
        return given
    length = count_examples_in(given.x)
    rows = padded_on_host(as_arrays(model, given, length), None)
    return jax.tree.map(np.asarray, rows, is_leaf=functools.partial(is_whole, length))


def _is_part_of(part: PyTree, whole: PyTree) -> bool:
    """Whether a column is taken from that of `whole`, or all are equal, as a mask alone may be."""
    ours, theirs = map(_columns, (part, whole))
    pairs = list(zip(ours, theirs, strict=False))
    is_copy = len(ours) == len(theirs) and all(_is_view_or_copy(*pair) for pair in pairs)
    return is_copy or any(_has_only_rows_of(*pair) for pair in pairs)


def _columns(x: PyTree) -> list[PyTree]:
    """Its arrays and its lists of examples. Any other object is one column."""

    def is_column(node: PyTree) -> bool:
        return isinstance(node, list) and not all(hasattr(item, "shape") for item in node)

    leaves = jax.tree.leaves(dict(x) if isinstance(x, Mapping) else x, is_column)
    return [np.asarray(leaf) if hasattr(leaf, "__array__") else leaf for leaf in leaves]


def _is_view_or_copy(a: PyTree, b: PyTree) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        is_a_slice = isinstance(a[0], list) and set(map(id, a)) <= set(map(id, b))
        return is_a_slice or a == b
    if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
        return np.shares_memory(a, b) or (a.dtype != object and np.array_equal(a, b))
    return a is b


def _has_only_rows_of(a: PyTree, b: PyTree) -> bool:
    """Whether all rows of `a` are in `b`, in any order, where that cannot be chance."""
    if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in (a, b)):
        return False
    if a.shape[1:] != b.shape[1:] or len(a) < _TOO_MANY_FOR_CHANCE:
        return False

    def distinct_rows(x: np.ndarray) -> set[int]:
        stride = x[0].size // _COMPARED_ENTRIES + 1
        return {hash(np.ravel(row)[::stride].astype(np.float32).tobytes()) for row in x}

    known = distinct_rows(b)
    return len(known) >= _MOSTLY_DISTINCT * len(b) and distinct_rows(a) <= known
