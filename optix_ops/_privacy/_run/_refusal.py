"""Stops a step that fails its check, from inside a compiled program too where that is safe.

Raising from a compiled program takes a call back to Python. That suits one CPU, where the error
surfaces at the call, before the user's variables are replaced. It does not suit the others: on
several devices the ones that did not raise would wait for ever, an accelerator would have to wait
for the host at each step, and `jax.export` cannot hold a callback. Which of these a program is for
is known only when it is lowered. So this is a primitive, which elsewhere lowers to nothing.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

ACCEPTED, WRONG_RECEIPT, WRONG_STATE = range(3)

CAUSES = {
    WRONG_RECEIPT: (
        "the gradient is not that of exactly this step's batch. Likely causes: the batch was used "
        "twice, or one was skipped; the loader was made before a restore, before another init, or "
        "by another plan; the last update's state was dropped or reset; a chunk or a device's part "
        "is missing, or counts twice; the gradient was scaled, by hand or by a transformation in "
        "front of plan.optimizer; the Batch was altered other than by batch.map(f). Take one "
        "update on each batch of plan.load(data, state), in order, with the gradient as it comes."
    ),
    WRONG_STATE: (
        "the state is of another plan, or was altered. Likely causes: the plan's sizes, bands or "
        "noise changed; a wrapper or jax.tree.map reset, cast or averaged the state; "
        "only part of it was restored. Put wrappers inside plan.optimizer, change only "
        "state.inner, and resume with the plan's first arguments."
    ),
}


def refusal_error(cause: int) -> ValueError:
    return ValueError(f"PrivacyPlan.optimizer: the step is refused, because {CAUSES[cause]}")


def raise_if_refused(cause: jax.Array) -> jax.Array:
    """`cause`, if it is `ACCEPTED` or no error can be raised. The result must be used."""
    return _raise_p.bind(cause)


def _raise_now(cause: jax.Array) -> jax.Array:
    if cause != ACCEPTED:
        raise refusal_error(int(cause))
    return cause


def _raise_by_callback(cause: jax.Array) -> jax.Array:
    def call_back(cause: jax.Array) -> jax.Array:
        return jax.pure_callback(lambda x: _raise_now(np.asarray(x)), cause, cause)  # type: ignore[arg-type]

    return jax.lax.cond(cause != ACCEPTED, call_back, lambda cause: cause, cause)


def _lower_for_cpu(context: mlir.LoweringRuleContext, cause: ir.Value) -> Sequence[ir.Value]:
    module = context.module_context
    # Under `shard_map` the context is of another kind, which does not count devices.
    devices = getattr(module.axis_context, "num_devices", None)
    if devices != 1 or module.lowering_parameters.for_export:
        return [cause]
    return mlir.lower_fun(_raise_by_callback, multiple_results=False)(context, cause)


_raise_p = core.Primitive("raise_if_refused")
_raise_p.def_impl(_raise_now)
_raise_p.def_abstract_eval(lambda cause: cause)
mlir.register_lowering(_raise_p, lambda _, cause: [cause])
mlir.register_lowering(_raise_p, _lower_for_cpu, platform="cpu")
# One model of an ensemble does not stop the others.
batching.primitive_batchers[_raise_p] = lambda causes, axes: (causes[0], axes[0])
