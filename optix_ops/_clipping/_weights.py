"""`weight=`, which scales each example's gradient after it is clipped.

A weight inside the loss is lost to clipping: 1 and 10 times a large gradient clip to the same
vector. After clipping it stays, and as long as it is at most 1 the bound holds. With
`max_weight=10`:

    weight    1     10   50   -3   NaN
    factor    0.1    1    1    0     0
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import check_function, check_number, is_traced
from optix_ops._clipping import _people, _stacks
from optix_ops._clipping._call import Call, Examples, Shared
from optix_ops._per_example import per_example
from optix_ops._trees import PyTree, is_array

# A batch of one example -> its weight
WeightFn = Callable[[PyTree], ArrayLike]
# Weights are divided in float32, which ends near 1e-38 and 1e38.
_LEAST, _LARGEST = 1e-30, 1e30


@dataclasses.dataclass(frozen=True)
class Weighting:
    """`weight=` and `max_weight=` of the public `function`."""

    function: str
    weight_fn: WeightFn
    max_weight: float | jax.Array

    @classmethod
    def parse(
        cls, function: str, weight: WeightFn | None, max_weight: float | None
    ) -> "Weighting | None":
        if weight is None and max_weight is None:
            return None
        if weight is None or max_weight is None:
            raise TypeError(
                f"{function}: weight= and max_weight= go together, got only "
                f"{'max_weight' if weight is None else 'weight'}=. The first is a function of a "
                "batch of one example, and the second a public bound on what it returns."
            )
        check_function(function, "weight", weight)
        check_number(function, "max_weight", max_weight, at_least=_LEAST, at_most=_LARGEST)
        return cls(function, weight, max_weight if is_traced(max_weight) else float(max_weight))

    def factors(self, call: Call, examples: Examples) -> jax.Array:
        """For each example, a number from 0 to 1. A person's is the mean over their rows."""

        def of_row(row: Examples) -> tuple[jax.Array, None]:
            return self._factor(self.weight_fn(_stacks.with_raggeds(call.batch_of(row)))), None

        def of_example(example: Examples) -> tuple[jax.Array, list[jax.Array]]:
            is_row = example.rows is None
            factor, _ = of_row(example) if is_row else _people.mean_over_rows(of_row, example)
            return jnp.minimum(factor, 1), []  # A mean may round upwards.

        return per_example(of_example, examples)[0]

    def in_place_of_loss(self, call: Call) -> Call:
        """`call` with the weight as its loss, for the check of what that reads."""

        def apply(_: Shared, batch: PyTree, key: jax.Array | None) -> PyTree:
            return self.weight_fn(_stacks.with_raggeds(batch))

        return dataclasses.replace(call, apply=apply)

    def _factor(self, weight: ArrayLike) -> jax.Array:
        is_number = is_array(weight) or isinstance(weight, int | float)
        if not is_number or np.size(weight) != 1 or np.iscomplexobj(weight):
            raise TypeError(
                f"{self.function}: weight must return one real number for a batch of one, got "
                f"{jax.tree.map(jax.typeof, weight)}. Weigh the parts of an example in the loss."
            )
        ratio = jnp.reshape(weight, ()).astype(np.float32) / self.max_weight
        # Written as what must hold, so that NaN gives 0.
        return jnp.where(ratio > 0, jnp.minimum(ratio, 1), 0).astype(np.float32)
