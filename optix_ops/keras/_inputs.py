"""Makes a plan's data of what `Model.fit` takes."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np

from optix_ops import ragged
from optix_ops._clipping import _stacks
from optix_ops._documents import is_packed
from optix_ops._privacy._loading._containers import is_whole, with_dicts
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._text import with_texts
from optix_ops._trees import PyTree, is_array

FIT = "optix_ops.keras.fit"


class Rows(NamedTuple):
    """Some examples, as Keras names their parts."""

    x: PyTree
    y: PyTree = None
    sample_weight: PyTree = None

    @classmethod
    def of_batch(cls, batch: PyTree) -> "Rows":
        """What the model takes of the loss's batch: each text is padded with zeros."""

        def padded(leaf: PyTree) -> jax.Array:
            return ragged.to_padded(leaf)[0] if is_packed(leaf) else leaf

        return cls(
            *keras.utils.unpack_x_y_sample_weight(jax.tree.map(padded, batch, is_leaf=is_packed))
        )

    @property
    def has_one_weight_each(self) -> bool:
        """Whether `sample_weight` weighs whole examples, and not their tokens or outputs."""
        return is_array(self.sample_weight) and np.prod(self.sample_weight.shape[1:]) == 1


@dataclasses.dataclass(frozen=True, repr=False)
class Inputs:
    """`data` is for `plan.load`, and `blank` is one example of zeros, to build the model on."""

    data: PyTree
    blank: Rows

    @classmethod
    def parse(cls, model: keras.Model, given: Rows, length: int, argument: str) -> "Inputs":
        """`argument` names what says that there are `length` rows."""
        if given.y is None and holds_batches(given.x):
            given = _joined(given.x, length)
        if given.y is None and holds_examples(given.x):
            data = given.x
        else:
            data = as_arrays(model, given, length)
        batch = jax.tree.map(jnp.asarray, Data.parse(data, length, argument).read(np.array([-1])))
        if stack := _stacks.find_stack(batch):
            batch = _stacks.with_raggeds(
                _stacks.resized(batch, min(stack.sizes[0], stack.longest or stack.width))
            )
        return cls(data, Rows.of_batch(batch))


def holds_batches(x: PyTree) -> bool:
    """Whether `x` is a `PyDataset`, a `tf.data.Dataset`, a `DataLoader` or a generator."""
    is_stream = isinstance(x, Iterable) and not hasattr(x, "__getitem__") and not is_packed(x)
    return is_stream or isinstance(x, keras.utils.PyDataset)


def holds_examples(x: PyTree) -> bool:
    """Whether `x` is a source of `(x, y)` or `(x, y, sample_weight)`, as of PyTorch or Grain."""
    is_a_container = isinstance(x, list | tuple | Mapping) or hasattr(x, "shape") or is_packed(x)
    return not is_a_container and hasattr(x, "__getitem__") and isinstance(x[0], tuple)


def _joined(batches: PyTree, length: int) -> Rows:
    """One pass over `batches`, in memory. The plan draws its own batches from that."""
    if isinstance(batches, keras.utils.PyDataset):
        numbers = itertools.islice(itertools.count(), batches.num_batches)
        batches = map(batches.__getitem__, numbers)
    parts, count = [], 0
    for batch in batches:
        # Copied, since a generator may fill one buffer for all.
        parts.append(jax.tree.map(lambda x: np.asarray(x).copy(), batch))
        count += len(jax.tree.leaves(parts[-1])[0])
        if count > length:
            break
    if count != length:
        raise ValueError(
            f"{FIT}: the batches of x must hold each of the plan's {length} examples once, got "
            f"{'more' if count > length else count}. Do not repeat them, and drop no last batch."
        )
    whole = jax.tree.map(lambda *arrays: np.concatenate(arrays), *parts)
    return Rows(*keras.utils.unpack_x_y_sample_weight(whole))


def as_arrays(model: keras.Model, rows: Rows, length: int) -> Rows:
    """A table is one matrix to Keras. Texts stay ragged, unless the model fixes their length."""

    def matrix(node: PyTree) -> PyTree:
        return node.to_numpy() if hasattr(node, "columns") and hasattr(node, "to_numpy") else node

    rows = jax.tree.map(matrix, rows, is_leaf=functools.partial(is_whole, length))
    rows = with_texts(with_dicts(rows, length), length)
    widths = {shape[1] for shape in _input_shapes(model, rows.x) if len(shape) > 1}
    return padded_on_host(rows, *widths) if len(widths) == 1 and None not in widths else rows


def _input_shapes(model: keras.Model, x: PyTree) -> list[tuple[int | None, ...]]:
    """Those that the model declares for the texts of `x`, if it declares any."""
    declared = getattr(model, "inputs", None) or ()
    leaves = jax.tree.leaves(
        x, lambda node: is_packed(node) or (isinstance(node, list) and node is not x)
    )
    if len(declared) != len(leaves):
        return []
    return [tensor.shape for tensor, leaf in zip(declared, leaves, strict=True) if is_packed(leaf)]


def padded_on_host(rows: Rows, width: int | None) -> Rows:
    """`rows` with each text padded on the host: to `width`, or to the longest."""

    def padded(leaf: PyTree) -> PyTree:
        if not is_packed(leaf):
            return leaf
        longest = int(np.max(leaf.lengths[0]))
        if longest > (width or longest):
            raise ValueError(
                f"{FIT}: a text is longer than the model takes. The longest has {longest} tokens, "
                f"and the model's input has {width}. Truncate the texts."
            )
        return np.asarray(ragged.to_padded(leaf, max_lengths=(width or longest,))[0])

    return jax.tree.map(padded, rows, is_leaf=is_packed)
