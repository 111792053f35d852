"""Keras's `class_weight` and `sample_weight`, as the `weight=` of a clipped gradient."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import check_number
from optix_ops._trees import PyTree, is_array
from optix_ops.keras._inputs import FIT, Inputs, Rows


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
