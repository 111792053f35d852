"""Makes a plan's data of what `Model.fit` takes, and keeps that data out of the validation."""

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
from optix_ops._checks import check_number
from optix_ops._clipping import _stacks
from optix_ops._documents import is_packed
from optix_ops._privacy._loading._containers import count_examples_in, is_whole, with_dicts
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
        if given.y is None and _holds_batches(given.x):
            given = _joined(given.x, length)
        if given.y is None and _holds_examples(given.x):
            data = given.x
        else:
            data = _as_arrays(model, given, length)
        batch = jax.tree.map(jnp.asarray, Data.parse(data, length, argument).read(np.array([-1])))
        if stack := _stacks.find_stack(batch):
            batch = _stacks.with_raggeds(
                _stacks.resized(batch, min(stack.sizes[0], stack.longest or stack.width))
            )
        return cls(data, Rows.of_batch(batch))


def _holds_batches(x: PyTree) -> bool:
    """Whether `x` is a `PyDataset`, a `tf.data.Dataset`, a `DataLoader` or a generator."""
    is_stream = isinstance(x, Iterable) and not hasattr(x, "__getitem__") and not is_packed(x)
    return is_stream or isinstance(x, keras.utils.PyDataset)


def _holds_examples(x: PyTree) -> bool:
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
    # A `DataLoader` gives a list for a tuple.
    return Rows(
        *keras.utils.unpack_x_y_sample_weight(tuple(whole) if isinstance(whole, list) else whole)
    )


def _as_arrays(model: keras.Model, rows: Rows, length: int) -> Rows:
    """A table is one matrix to Keras. Texts stay ragged, unless the model fixes their length."""

    def matrix(node: PyTree) -> PyTree:
        return node.to_numpy() if hasattr(node, "columns") and hasattr(node, "to_numpy") else node

    rows = jax.tree.map(matrix, rows, is_leaf=functools.partial(is_whole, length))
    rows = with_texts(with_dicts(rows, length), length)
    widths = {shape[1] for shape in _input_shapes(model, rows.x) if len(shape) > 1}
    return _padded(rows, *widths) if len(widths) == 1 and None not in widths else rows


def _input_shapes(model: keras.Model, x: PyTree) -> list[tuple[int | None, ...]]:
    """Those that the model declares for the texts of `x`, if it declares any."""
    declared = getattr(model, "inputs", None) or ()
    leaves = jax.tree.leaves(
        x, lambda node: is_packed(node) or (isinstance(node, list) and node is not x)
    )
    if len(declared) != len(leaves):
        return []
    return [tensor.shape for tensor, leaf in zip(declared, leaves, strict=True) if is_packed(leaf)]


def _padded(rows: Rows, width: int | None) -> Rows:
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


def parse_validation(model: keras.Model, validation_data: PyTree, training: Rows) -> Rows:
    """The arguments for `Model.evaluate`, unless they are the training data."""
    given = Rows(*keras.utils.unpack_x_y_sample_weight(validation_data))
    if _is_same_data(given.x, training.x):
        raise ValueError(
            f"{FIT}: validation_data is the training data, or a part of it. Its metrics would have "
            "no noise, and no epsilon would cover them. Validate on public data, and give the plan "
            'metrics={"loss": (0, 5)} for a private loss.'
        )
    if given.y is None and (_holds_batches(given.x) or _holds_examples(given.x)):
        return given
    length = count_examples_in(given.x)
    rows = _padded(_as_arrays(model, given, length), None)
    return jax.tree.map(np.asarray, rows, is_leaf=functools.partial(is_whole, length))


def _is_same_data(a: PyTree, b: PyTree) -> bool:
    """Whether all arrays of `a` overlap those of `b` in memory, or are copies of them."""
    if a is b:
        return True
    ours, theirs = (
        jax.tree.leaves(dict(x) if isinstance(x, Mapping) else x, _is_column) for x in (a, b)
    )
    return len(ours) == len(theirs) and all(map(_is_same_column, ours, theirs))


def _is_column(node: PyTree) -> bool:
    return isinstance(node, list) and not all(hasattr(x, "shape") for x in node)


def _is_same_column(a: PyTree, b: PyTree) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        is_a_slice = isinstance(a[0], list) and set(map(id, a)) <= set(map(id, b))
        return is_a_slice or a == b
    if not (hasattr(a, "__array__") and hasattr(b, "__array__")):
        return a is b
    a, b = np.asarray(a), np.asarray(b)
    return np.shares_memory(a, b) or (a.dtype != object and np.array_equal(a, b))


class Weights(NamedTuple):
    """What weighs whole examples. `classes` is `class_weight`, and `most` is `max_weight`."""

    classes: Mapping[int, float] | None
    most: float

    @classmethod
    def parse(
        cls,
        inputs: Inputs,
        outputs: PyTree,
        class_weight: Mapping[int, float] | None,
        max_weight: float | None,
    ) -> "Weights | None":
        """`outputs` are the model's for `inputs.blank`."""
        if not class_weight:
            if not inputs.blank.has_one_weight_each:
                return None
            if max_weight is None:
                _check_at_most_one(inputs.data)
            return cls(None, 1.0 if max_weight is None else max_weight)
        if inputs.blank.sample_weight is not None or not is_array(inputs.blank.y):
            raise ValueError(f"{FIT}: class_weight needs one array as y, and no sample_weight.")
        classes = {int(label): weight for label, weight in class_weight.items()}
        for label, weight in classes.items():
            check_number(FIT, f"class_weight[{label}]", weight, at_least=0)
        # As in Keras, a class that is not named has the weight 1. One output is for two classes.
        count = max(jax.tree.leaves(outputs)[0].shape[-1], 2)
        largest = max(*classes.values(), 0 if classes.keys() >= set(range(count)) else 1)
        return cls(classes, float(largest if max_weight is None else max_weight))

    def of(self, batch: PyTree) -> jax.Array:
        """The weight of a batch of one."""
        _, y, sample_weight = Rows.of_batch(batch)
        if self.classes is None:
            return sample_weight
        label = y.argmax(-1) if y.ndim > 1 and y.shape[-1] > 1 else jnp.round(y.astype(np.float32))
        is_class = label.reshape(-1, 1) == np.array([list(self.classes)])
        weights = np.array([list(self.classes.values())], np.float32)
        return jnp.where(is_class.any(1), jnp.sum(is_class * weights, 1), 1)


def _check_at_most_one(data: PyTree) -> None:
    if not isinstance(data, Rows) or np.nanmax(np.asarray(data.sample_weight)) > 1:
        raise ValueError(
            f"{FIT}: sample_weight may be above 1, so it needs max_weight=, a public bound on it. "
            "The noise grows with that bound, and the largest weight of the data is not public."
        )
