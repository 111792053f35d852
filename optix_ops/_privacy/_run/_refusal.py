"""Stops a step that fails its check, from inside a compiled program too where that is safe.

`_raising.py` says where that is. This is a primitive of its own, since it must also see any
`jax.vmap` around it.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

from optix_ops._raising import can_call_back

NAME = "PrivacyPlan.optimizer"

# States store these numbers.
ACCEPTED, WRONG_RECEIPT, WRONG_STATE, SHARED_BATCH, WRONG_BOUND = range(5)

CAUSES = {
    WRONG_RECEIPT: (
        "the gradient is not that of exactly this step's batch. Likely causes: the batch was used "
        "twice, or one was skipped; the loader was made before a restore, an init or a refusal, or "
        "by another plan; the last update's state was dropped or reset; a chunk or a device's part "
        "is missing, or counts twice, and padding counts too; the gradient was scaled, by hand or "
        "by a transformation in front of plan.optimizer, or put together from several; the Batch "
        "was altered other than by batch.map(f). Take one update on each batch of "
        "plan.load(data, state), in order, with the gradient as it comes."
    ),
    WRONG_STATE: (
        "the state is of another plan, or was altered. Likely causes: the plan's sizes, bands or "
        "noise changed; a wrapper or jax.tree.map reset, cast or averaged the state; "
        "only part of it was restored. Put wrappers inside plan.optimizer, change only "
        "state.inner, and resume with the plan's first arguments."
    ),
    SHARED_BATCH: (
        "several models under jax.vmap share one batch. They would share its sample and its noise, "
        "which no epsilon of this plan covers. Make the plan with runs=, give each model its own "
        "init and its own plan.load, and stack their batches."
    ),
    WRONG_BOUND: (
        "the gradient was clipped to another bound than the state's. With clip_quantile= the bound "
        "moves at each step, so call grad.at(state)(params, batch) with the latest state."
    ),
}


class RefusedError(ValueError):
    """A private step, or a batch for one, was refused, since the plan's epsilon would not hold.

    Nothing was released or changed. The message names the cause and the fix. From inside `jax.jit`
    it arrives as an error of JAX's own, with the same message.
    """


def refusal_error(cause: int) -> RefusedError:
    return RefusedError(f"{NAME}: the step is refused, because {CAUSES[cause]}")


def settle(cause: jax.Array, noise_secret: jax.Array, sums: Sequence[jax.Array]) -> jax.Array:
    """The last word on a step: its `cause`, unless that can be raised. The result must be used."""
    return _settle_p.bind(cause, noise_secret, *sums, may_raise=True)


def _raise_now(cause: jax.Array, *_: jax.Array, may_raise: bool = True) -> jax.Array:
    if may_raise and cause != ACCEPTED:
        raise refusal_error(int(cause))
    return cause


def _raise_by_callback(cause: jax.Array, *_: jax.Array) -> jax.Array:
    def call_back(cause: jax.Array) -> jax.Array:
        return jax.pure_callback(lambda x: _raise_now(np.asarray(x)), cause, cause)  # type: ignore[arg-type]

    return jax.lax.cond(cause != ACCEPTED, call_back, lambda cause: cause, cause)


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, *operands: ir.Value, may_raise: bool
) -> Sequence[ir.Value]:
    if may_raise and can_call_back(context):
        return mlir.lower_fun(_raise_by_callback, multiple_results=False)(context, *operands)
    return operands[:1]


def _for_an_ensemble(
    operands: Sequence[jax.Array], axes: Sequence[int | None], *, may_raise: bool
) -> tuple[jax.Array, int]:
    """Refuses the models whose batches have one secret. One model does not stop the others."""
    cause, secrets, *sums = operands
    if axes[1] is None:
        raise refusal_error(SHARED_BATCH)
    # The message is mapped, and so is the cause, which was computed from it.
    assert axes[0] is not None
    cause, secrets = jnp.moveaxis(cause, axes[0], 0), jnp.moveaxis(secrets, axes[1], 0)
    is_shared = (secrets[:, None] == secrets[None]).all(-1).sum(1) > 1
    cause = jnp.where(is_shared, np.int32(SHARED_BATCH), cause)
    return _settle_p.bind(cause, secrets, *sums, may_raise=False), 0


_settle_p = core.Primitive("settle_private_step")
_settle_p.def_impl(_raise_now)
_settle_p.def_abstract_eval(lambda cause, *_, may_raise: cause)
mlir.register_lowering(_settle_p, lambda _, cause, *__, may_raise: [cause])
mlir.register_lowering(_settle_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_settle_p] = _for_an_ensemble
