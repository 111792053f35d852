"""The optimizer of the checked run: verify the step, add the noise, run the inner optimizer."""

import dataclasses
import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optix_ops._checks import leaf_name, warn
from optix_ops._clipped import Clipped
from optix_ops._clipping._bounds import Bounds
from optix_ops._privacy import _gradient_input
from optix_ops._privacy._mechanism import Mechanism
from optix_ops._privacy._random._keys import fresh_secret
from optix_ops._privacy._random._normal import gaussian_like
from optix_ops._privacy._run import _refusal, _state
from optix_ops._privacy._run._state import SECRET_WORDS, CheckedState, Terms
from optix_ops._trees import PyTree, is_weight

_NAME = "PrivacyPlan.optimizer"
# The extra arguments by which Optax's optimizers look at the loss or its gradient.
_LOSS_ARGUMENTS = ("value", "grad", "value_fn", "grad_fn", "obj_fn")


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedOptimizer:
    """`key` is two words that stand in for the secret, or `None` for a real one."""

    inner: optax.GradientTransformationExtraArgs
    terms: Terms
    bounds: Bounds
    mechanism: Mechanism
    key: jax.Array | np.ndarray | None

    def init(self, params: optax.Params) -> CheckedState:
        if self.key is None:
            secret = jnp.asarray(fresh_secret(params, SECRET_WORDS))
        else:
            secret = jnp.pad(self.key, (0, SECRET_WORDS - len(self.key)))
        terms = self.terms.words()
        return CheckedState(
            private_steps=jnp.zeros((), jnp.int32),
            secret=secret,
            plan_terms=jnp.asarray(terms),
            next_tag=_tags(secret, terms, np.int32(0))[0],
            refusal=jnp.array(_refusal.ACCEPTED, jnp.int32),
            noise_memory=self.mechanism.init(params),
            inner=self.inner.init(params),
        )

    def update(
        self,
        updates: optax.Updates,
        state: CheckedState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, CheckedState]:
        leaves, structure = _gradient_input.flatten_gradients(updates)
        receipts = _receipts(leaves)
        shapes, mask = _gradient_input.shapes_of(params), extra_args.get("mask")
        sums = _gradient_input.from_clipped(leaves, self.bounds, shapes, mask)
        _gradient_input.check_summed_over_shards(_NAME, sums)
        _warn_of_loss_arguments(extra_args)
        refusal, next_tag = self._verify(state, receipts)
        is_accepted = refusal == _refusal.ACCEPTED

        step, names = jnp.asarray(state.private_steps), [leaf_name(path) for path, _ in leaves]
        fresh = gaussian_like(state.secret, step, sums.values, names, self.terms.noise_multiplier)
        noise, memory = self.mechanism.correlate(fresh, state.noise_memory, step)
        # If the step is refused, the inner optimizer sees nothing of the data.
        multiplier = jnp.where(is_accepted, self.terms.noise_multiplier, jnp.nan)
        noised = sums.noised_means(noise, multiplier, float(self.terms.batch_size))
        gradients = jax.tree.unflatten(structure, noised)
        updates, inner = self.inner.update(gradients, state.inner, params, **extra_args)

        # The inner optimizer may have made zeros of NaN, which would look like a step.
        updates = jax.tree.map(
            lambda x: jnp.where(is_accepted, x, jnp.nan) if is_weight(x) else x, updates
        )
        return updates, CheckedState(
            private_steps=jnp.where(is_accepted, step + 1, step),
            secret=jnp.asarray(state.secret),
            plan_terms=jnp.asarray(state.plan_terms),
            next_tag=jnp.where(is_accepted, next_tag, state.next_tag),
            refusal=refusal,
            noise_memory=memory,
            inner=_kept_unless(is_accepted, inner, state.inner),
        )

    def _verify(
        self, state: CheckedState, receipts: list[jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        """Why this step is refused, or `ACCEPTED`; and the tag of the step after it."""
        is_well_formed = isinstance(state, CheckedState) and _state.is_well_formed(state)
        is_intact = is_well_formed and self.mechanism.is_intact(
            state.noise_memory, state.private_steps
        )
        if is_intact is False:
            raise _refusal.refusal_error(_refusal.WRONG_STATE)
        tag, next_tag = _tags(state.secret, state.plan_terms, state.private_steps)
        binding = slice(2 * _state.BINDING_TERMS)  # A term is two words.
        is_same_plan = jnp.all(state.plan_terms[binding] == self.terms.words()[binding])
        has_receipt = functools.reduce(jnp.logical_and, (x == tag for x in receipts))
        # A later cause overrides an earlier one, and the state's own refusal overrides all.
        refusal = jnp.where(has_receipt, _refusal.ACCEPTED, _refusal.WRONG_RECEIPT)
        is_intact &= is_same_plan & (state.next_tag == tag)
        refusal = jnp.where(is_intact, refusal, _refusal.WRONG_STATE)
        refusal = jnp.where(state.refusal == _refusal.ACCEPTED, refusal, state.refusal)
        return _refusal.raise_if_refused(refusal.astype(jnp.int32)), next_tag


@jax.jit
def _tags(secret: jax.Array, terms: jax.Array, step: jax.Array) -> jax.Array:
    """The tags of this step and the next."""
    return _state.tag(secret, terms, step + jnp.arange(2, dtype=jnp.int32))


def _receipts(leaves: _gradient_input.Leaves) -> list[jax.Array]:
    """The receipts of the gradient's leaves. An array that several of them share comes once."""
    if not leaves:
        raise TypeError(f"{_NAME}: the gradient has no leaves. Pass that of plan.clipped_grad.")
    for path, leaf in leaves:
        subject = f"{_NAME}: gradient '{leaf_name(path)}'"
        if not isinstance(leaf, Clipped):
            raise TypeError(
                f"{subject} is a plain array, so it was not clipped for each example. Use "
                "plan.clipped_grad(loss) in place of jax.grad(loss), and put wrappers such as "
                "optax.MultiSteps and optax.flatten inside plan.optimizer."
            )
        if leaf.receipt is None:
            raise TypeError(
                f"{subject} has no receipt, because it is not of a Batch. Pass each batch of "
                "plan.load(data, state) whole to the clipped gradient, and not its data."
            )
        if not jnp.issubdtype(jnp.result_type(leaf.receipt.message), jnp.unsignedinteger):
            raise TypeError(
                f"{subject} was scaled, averaged or cast after clipping, which voids its bound. "
                "Add up chunks with jax.tree.map(jnp.add, a, b) and devices with jax.lax.psum, and "
                "put all other transformations inside plan.optimizer."
            )
        if np.ndim(leaf.receipt.rows):
            raise ValueError(
                f"{subject} is a stack of several sums. Add up chunks; do not stack them."
            )
    distinct = {id(leaf.receipt.message): leaf.receipt.message for _, leaf in leaves}
    return [jnp.asarray(receipt)[0].astype(np.uint32) for receipt in distinct.values()]


def _warn_of_loss_arguments(extra_args: Mapping[str, object]) -> None:
    for name in _LOSS_ARGUMENTS:
        if not isinstance(extra_args.get(name), int | float | None):
            warn(
                f"{_NAME}: the argument {name}= reaches the optimizer with no noise. If it comes "
                "from private data, as the batch's loss does, epsilon does not hold. Compute it on "
                "public data, or use an optimizer that needs only the gradient."
            )


def _kept_unless(is_accepted: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """The inner state of a step that is accepted, or else the old one wherever it fits."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        return new

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        if not isinstance(new, jax.Array) or new is old or new.shape != np.shape(old):
            return new
        return jnp.where(is_accepted, new, jnp.asarray(old, new.dtype))

    return jax.tree.map(choose, new, old)
