"""One private step of a compiled model, through Keras's stateless calls.

The model's optimizer is the `inner` of `plan.optimizer`. It gives new weights and no updates, so
the weights are part of its state. Each step reads all variables and assigns them again, since a
callback may change any between two steps.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np
import optax

from optix_ops._clipping._batch import Batch
from optix_ops._clipping._clipped_grad import Options
from optix_ops._privacy._plan import PrivacyPlan
from optix_ops._privacy._random._keys import KeyLike
from optix_ops._privacy._run._state import CheckedState
from optix_ops._trees import PyTree
from optix_ops.keras._inputs import FIT, Rows
from optix_ops.keras._weights import Weights

Arrays = list[jax.Array]
# What Keras calls the variable of a `SeedGenerator`.
_SEED = "seed_generator_state"


class _Inner(NamedTuple):
    trainable: Arrays
    optimizer: Arrays


@dataclasses.dataclass(frozen=True, eq=False)
class TrainStep:
    """`options` are for `plan.clipped_grad`. The other attributes are the arguments of `fit`."""

    model: keras.Model
    plan: PrivacyPlan
    weights: Weights | None
    options: Options
    rescale_to_unit_norm: bool
    key: KeyLike | None

    def init(self) -> CheckedState:
        """The state of a new run. Between steps a state has no `inner`: the variables are that."""
        return self._optimizer.init(_values(self.model.trainable_variables))

    def __call__(self, state: CheckedState, batch: Batch) -> CheckedState:
        variables = _Inner(self.model.trainable_variables, self.model.optimizer.variables)
        inner, fixed = _Inner(*map(_values, variables)), _values(self.model.non_trainable_variables)
        state = self._compiled(state._replace(inner=inner), fixed, _distributed(batch))
        for variable, value in zip(*map(jax.tree.leaves, (variables, state.inner)), strict=True):
            variable.assign(value)
        return state._replace(inner=())

    @functools.cached_property
    def _compiled(self) -> jax.stages.Wrapped:
        options: Options = {**self.options, "has_aux": True}
        if self.weights:
            options |= {"weight": self.weights.of, "max_weight": self.weights.most}
        grad = self.plan.clipped_grad(self._loss, **options)

        def step(state: CheckedState, fixed: Arrays, batch: Batch) -> CheckedState:
            # A key among the arguments becomes each example's own, at each step.
            variables = self.model.non_trainable_variables
            seeds = [x for v, x in zip(variables, fixed, strict=True) if v.name == _SEED]
            key = jax.random.fold_in(jax.random.key(0), sum(x[0] for x in seeds))
            gradient, _ = grad.at(state)(state.inner.trainable, batch, fixed, key)
            return self._optimizer.update(gradient, state, scale=self._scale(state))[1]

        return jax.jit(step)

    def _scale(self, state: CheckedState) -> jax.Array:
        """What the noised mean is multiplied by. It undoes the division by `max_weight`."""
        scale = jnp.float32(self.weights.most if self.weights else 1)
        if self.rescale_to_unit_norm:
            return scale / optax.tree.norm(self.plan.current_clip_norm(state))
        return scale

    @functools.cached_property
    def _optimizer(self) -> optax.GradientTransformationExtraArgs:
        optimizer = self.model.optimizer

        def update(
            means: Arrays, inner: _Inner, params: None = None, *, scale: jax.Array, **_: jax.Array
        ) -> tuple[Arrays, _Inner]:
            # The optimizer expects the gradient of a scaled loss. What was clipped is not scaled.
            with keras.StatelessScope(list(zip(optimizer.variables, inner.optimizer, strict=True))):
                scale = optimizer.scale_loss(scale)
            gradients = [x * scale.astype(x.dtype) for x in means]
            new = _Inner(*optimizer.stateless_apply(inner.optimizer, gradients, inner.trainable))
            return optax.tree.sub(new.trainable, inner.trainable), new

        inner = optax.GradientTransformationExtraArgs(lambda _: (), update)
        return self.plan.optimizer(inner, key=self.key)

    def _loss(
        self, trainable: Arrays, batch: PyTree, fixed: Arrays, key: jax.Array
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """The model's loss and the plan's metrics, on a batch of one."""
        model, rows = self.model, Rows.of_batch(batch)
        x, y, sample_weight = (
            rows.x,
            rows.y,
            None if rows.has_one_weight_each else rows.sample_weight,
        )
        others = model.non_trainable_variables
        seeds = jax.random.bits(key, (len(others), 2), np.uint32)
        fixed = [seeds[i] if v.name == _SEED else fixed[i] for i, v in enumerate(others)]
        mapping = [
            *zip(model.trainable_variables, trainable, strict=True),
            *zip(others, fixed, strict=True),
            *((v, jnp.zeros(v.shape, v.dtype)) for v in model.metrics_variables),
        ]
        with keras.StatelessScope(mapping, collect_losses=True) as scope:
            before = list(map(scope.get_current_value, others))
            outputs = model(x, training=True)
            loss = model.compute_loss(x, y, outputs, sample_weight)
            names = self.plan.metrics_noise.keys() - {"loss"}
            metrics = model.compute_metrics(x, y, outputs, sample_weight) if names else {}
        for variable, value in zip(others, before, strict=True):
            if variable.name != _SEED and scope.get_current_value(variable) is not value:
                raise _writes_error(model, variable)
        return loss, {name: metrics[name] for name in names}


def _values(variables: Sequence[keras.Variable]) -> Arrays:
    return [variable.value for variable in variables]


def _distributed(batch: Batch) -> Batch:
    """`batch` on the devices of `keras.distribution`, if one is set."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return batch
    sharding = distribution.get_data_layout((None,)).backend_layout
    return jax.make_array_from_process_local_data(sharding, batch)


def _writes_error(model: keras.Model, variable: keras.Variable) -> ValueError:
    layer = _owner(model, variable)
    return ValueError(
        f"{FIT}: the layer '{layer.name}' ({type(layer).__name__}) updates '{variable.name}' from "
        "each batch, with no clipping and no noise, and a BatchNormalization also mixes the "
        "examples. Set layer.trainable = False and compile again, which keeps its statistics as "
        "they are, or use GroupNormalization or LayerNormalization."
    )


def _owner(layer: keras.Layer, variable: keras.Variable) -> keras.Layer:
    """The innermost layer that has `variable`."""
    inner = [*getattr(layer, "layers", ()), *keras.tree.flatten(list(vars(layer).values()))]
    for child in inner:
        is_layer = isinstance(child, keras.Layer) and child is not layer
        if is_layer and any(v is variable for v in child.variables):
            return _owner(child, variable)
    return layer


def check_metrics(model: keras.Model, plan: PrivacyPlan, known: Sequence[str]) -> None:
    """Raises unless each metric of the plan is one of the model's, `known`, and is a mean."""
    for name in plan.metrics_noise:
        if name not in known:
            raise ValueError(
                f"{FIT}: the plan has the metric {name!r}, and the model has only {list(known)}. "
                "Give the plan those names, or add it with model.compile(metrics=...)."
            )
        for metric in _flattened(model.metrics):
            if name.endswith(metric.name) and type(metric).result is not keras.metrics.Mean.result:
                raise ValueError(
                    f"{FIT}: the plan's metric {name!r} is a {type(metric).__name__}, which is no "
                    "mean over the examples. Leave it out of the plan, and use validation_data."
                )


def _flattened(metrics: Sequence[keras.Metric]) -> Iterator[keras.Metric]:
    for metric in metrics:
        yield from _flattened(metric.metrics) if hasattr(metric, "metrics") else [metric]
