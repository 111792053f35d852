"""The optimizer of the checked run: verify the step, add the noise, run the inner optimizer."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from optix_ops._checks import leaf_name
from optix_ops._clipped import Readings, mark_of
from optix_ops._clipping._bounds import Bounds
from optix_ops._clipping._private import check_public
from optix_ops._clipping._wrt import Wrt
from optix_ops._dtypes import widen
from optix_ops._hyperparams import Scalar
from optix_ops._privacy import _sums
from optix_ops._privacy._random._keys import fresh_words
from optix_ops._privacy._random._normal import gaussian_like
from optix_ops._privacy._run import _message, _refusal, _state
from optix_ops._privacy._run._find_state import refuse_old_format
from optix_ops._privacy._run._frozen import WASTED, Layout, check_is_whole, held_by
from optix_ops._privacy._run._ignored import use_of
from optix_ops._privacy._run._message import Body
from optix_ops._privacy._run._metrics import BOUND, Extras
from optix_ops._privacy._run._receipts import read_message, readings_of, receipts_of
from optix_ops._privacy._run._refusal import ACCEPTED, NAME
from optix_ops._privacy._run._state import RUN_ID_WORDS, CheckedState, Terms
from optix_ops._privacy._schemes._scheme import Moment, Scheme
from optix_ops._trees import PyTree, is_weight


class _Evidence(NamedTuple):
    """What the check needs to know of the gradient, and of the large parts of the state."""

    message: jax.Array
    do_receipts_agree: jax.Array
    is_memory_intact: jax.Array | bool
    is_right_bound: jax.Array | bool


class _Gradient(NamedTuple):
    """The sums, with their leaves' names; and with `wrt=`, their `bound_share` and their places."""

    sums: _sums.BoundedSums
    names: list[str]
    bound_share: float
    layout: Layout | None

    def of_all_held(self) -> tuple[_sums.BoundedSums, list[str]]:
        """The sums and names, with zeros for the leaves that are held and not trained."""
        assert self.layout is not None
        leaves = jax.tree.leaves_with_path(self.layout.spread(self.sums.values))
        values, names = [widen(x) for _, x in leaves], [leaf_name(path) for path, _ in leaves]
        return self.sums._replace(values=values), names


class _Release(NamedTuple):
    """What a step gives if it is accepted.

    Attributes:
      means: each leaf's noised mean.
      variance: that of the noise in each of their entries.
      extras: the state's new `released`.
      memory: the scheme's new one.
    """

    means: list[jax.Array]
    variance: jax.Array
    extras: dict[str, PyTree]
    memory: PyTree


class _Verdict(NamedTuple):
    """What the check finds.

    Attributes:
      cause: why the step is refused, or `ACCEPTED`.
      is_current: whether the batch's loader has seen all of the state's refusals.
      step: the step that the batch is for, or the state's if the message is garbled.
      body: the message's.
    """

    cause: jax.Array
    is_current: jax.Array
    step: jax.Array
    body: Body[jax.Array]


@dataclasses.dataclass(frozen=True, eq=False)
class CheckedOptimizer:
    """`key` is two words that stand in for all secrets, or `None`. `steps` is the plan's length."""

    inner: optax.GradientTransformationExtraArgs
    terms: Terms
    bounds: Bounds
    scheme: Scheme
    extras: Extras
    steps: int
    key: jax.Array | np.ndarray | None
    wrt: Wrt | None
    # The gradients for which `inner` is known to freeze no leaf. No result depends on it.
    _fully_used: set[tuple[str, ...]] = dataclasses.field(default_factory=set)

    def init(self, params: optax.Params) -> CheckedState:
        blank = {name: jnp.zeros(*kind) for name, kind in _state.CHECKED_FIELDS.items()}
        if self.key is None:
            blank["run_id"] = jnp.asarray(fresh_words(params, RUN_ID_WORDS))
        else:
            blank["run_id"] = jnp.pad(self.key, (0, RUN_ID_WORDS - len(self.key)))
            blank["test_key"] = jnp.pad(self.key, (1, 0), constant_values=1)
        blank["format_version"] = jnp.array(_state.FORMAT_VERSION, np.int32)
        blank["plan_terms"] = jnp.asarray(self.terms.words())
        held = held_by(self.wrt, params)
        memory = self.scheme.init_memory(held, self.steps)
        released, inner = self.extras.init(float(self.bounds.total)), self.inner.init(held)
        return _sealed(CheckedState(**blank, noise_memory=memory, released=released, inner=inner))

    def update(
        self,
        updates: optax.Updates,
        state: CheckedState,
        params: optax.Params | None = None,
        **extra_args: PyTree,
    ) -> tuple[optax.Updates, CheckedState]:
        leaves, structure = _sums.flatten_gradients(updates)
        receipts = receipts_of(leaves)
        check_public(NAME, params=params, **extra_args)
        is_memory_intact = self._check_form(state)
        readings = readings_of(receipts, self.extras.gauges) if self.extras.gauges else None
        sums = self._bounded(leaves, state, params, extra_args.get("mask"))
        check_is_whole(leaves)
        selection = leaves[0][1].selection
        layout = Layout.of(self.wrt, updates, leaves, params) if selection or self.wrt else None

        before, (message, do_receipts_agree) = _bookkeeping(state), read_message(receipts)
        is_right_bound = self._is_right_bound(readings, message, sums.bound)
        evidence = _Evidence(message, do_receipts_agree, is_memory_intact, is_right_bound)
        verdict = _verify(self.terms, before, evidence)
        cause = _refusal.settle(verdict.cause, verdict.body.noise_secret, sums.values)
        is_accepted = cause == ACCEPTED

        names = [leaf_name(path) for path, _ in leaves]
        release = self._release(
            _Gradient(sums, names, selection.bound_share if selection else 1.0, layout),
            readings,
            state,
            verdict.body,
            is_accepted,
        )
        if self.extras.quantile:
            extra_args = {**extra_args, "noise_variance": release.variance}
        # A refused step shows the inner optimizer nothing of the data, and keeps nothing of it.
        means = _zero_unless(is_accepted, release.means)
        gradients = layout.spread(means) if layout else jax.tree.unflatten(structure, means)
        if layout and self.wrt and params is not None:
            params = layout.held
        self._check_all_are_used(names, layout, gradients, state.inner, (params, extra_args))
        updates, inner = self.inner.update(gradients, state.inner, params, **extra_args)
        after = _advanced(before, verdict._replace(cause=cause))._replace(
            noise_memory=release.memory,
            released=_kept_unless(is_accepted, release.extras, state.released),
            inner=_kept_unless(is_accepted, inner, state.inner),
        )
        updates = _zero_unless(is_accepted, updates)
        return layout.updates(updates) if layout else updates, after

    def _check_all_are_used(
        self,
        names: list[str],
        layout: Layout | None,
        gradients: PyTree,
        state: optax.OptState,
        others: tuple[optax.Params | None, dict[str, PyTree]],
    ) -> None:
        """Raises if `inner` freezes a leaf that has a gradient. `others` are its last arguments."""
        if tuple(names) in self._fully_used:
            return

        def update(gradients: PyTree, state: PyTree, others: PyTree) -> tuple[PyTree, PyTree]:
            return self.inner.update(gradients, state, others[0], **others[1])

        if use := use_of(update, gradients, state, others):
            is_ignored = layout.trained(use.is_ignored) if layout else use.is_ignored
            # If nothing moves, no step is shortened. That may be a rate of 0, or a run for metrics.
            is_meant = all(is_ignored) and (use.is_read or bool(self.extras.gauges))
            if any(is_ignored) and not is_meant:
                raise ValueError(
                    f"{NAME}: the update of '{names[is_ignored.index(True)]}' cannot depend on its "
                    f"gradient, so the inner optimizer freezes it. {WASTED}."
                )
        self._fully_used.add(tuple(names))

    def _bounded(
        self, leaves: _sums.Leaves, state: CheckedState, params: PyTree, mask: PyTree
    ) -> _sums.BoundedSums:
        """The gradient with its bound. An adaptive one is the state's, as the check makes sure."""
        if self.extras.quantile:
            leaves = [(path, dataclasses.replace(x, bound=self.bounds.total)) for path, x in leaves]
        sums = _sums.from_clipped(leaves, self.bounds, _sums.shapes_of(params), mask)
        _sums.check_summed_over_shards(NAME, sums)
        if self.extras.quantile:
            return sums._replace(bound=jnp.asarray(state.released[BOUND], np.float32))
        return sums

    def _is_right_bound(
        self, readings: Readings | None, message: jax.Array, bound: Scalar
    ) -> jax.Array | bool:
        if readings is None or not self.extras.quantile:
            return True
        return readings.bound_mark == message[_message.ROWS] * mark_of(bound)

    def _check_form(self, state: CheckedState) -> jax.Array | bool:
        """Raises if types and shapes show a wrong state. Else, whether its memory is intact."""
        if not isinstance(state, CheckedState):
            refuse_old_format(NAME, state)
        elif _state.is_well_formed(state):
            self.extras.check_fits(NAME, state.released)
            is_intact = self.scheme.is_intact(state.noise_memory, state.private_steps)
            if is_intact is not False:
                return is_intact
        raise _refusal.refusal_error(_refusal.WRONG_STATE)

    def _release(
        self,
        gradient: _Gradient,
        readings: Readings | None,
        state: CheckedState,
        body: Body[jax.Array],
        is_accepted: jax.Array,
    ) -> _Release:
        # A memory has a place for each leaf that is held. Frozen ones get noise, which is dropped.
        padded = gradient.layout if self.scheme.stores_noise else None
        sums, names = gradient.of_all_held() if padded else (gradient.sums, gradient.names)
        step, first_step = jnp.asarray(state.private_steps), body.counts[1].astype(np.int32)
        is_first = jnp.any(body.load_id != state.load_id) | (step == first_step)
        multiplier = jax.lax.bitcast_convert_type(body.noise_multiplier[0], np.float32)
        batch_size = float(self.terms.batch_size)

        # The readings are one more leaf. Their noise is never correlated.
        noised = [*sums.values, readings.sums] if readings else sums.values
        if self.scheme.steps_per_key > 1:  # Numbers that are drawn again must serve the same entry.
            names = [*names, repr([(x.shape, x.dtype.kind == "c") for x in noised])]

        def draw(step: jax.Array) -> list[jax.Array]:
            key, tail = body.noise_secret, self.terms.noise_multiplier
            return gaussian_like(key, step, noised, names, tail)

        moment = Moment(step, is_first, body.memory_secret, lambda t: draw(t)[: len(sums.values)])
        fresh, extras = draw(step), {}
        if readings:
            noisy_sums = readings.sums + multiplier * self.extras.gauge_noise * fresh.pop()
            extras = self.extras.released(noisy_sums / batch_size, sums.bound)
            multiplier *= self.extras.gradient_noise

        multiplier *= gradient.bound_share
        noise, memory = self.scheme.noise(fresh, state.noise_memory, moment, is_accepted)
        variance = (multiplier * sums.bound / batch_size) ** 2 * self.scheme.variance(self.steps)
        means = gradient.sums.noised_means(
            padded.trained(noise) if padded else noise, multiplier, batch_size
        )
        return _Release(means, variance, extras, memory)


def _bookkeeping(state: CheckedState) -> CheckedState:
    """The state without its large parts."""
    return state._replace(noise_memory=(), released={}, inner=())


def _sealed(state: CheckedState) -> CheckedState:
    return state._replace(seal=_seal_of(_bookkeeping(state)))


@jax.jit
def _seal_of(state: CheckedState) -> jax.Array:
    return state.sealed().seal


@jax.jit(static_argnums=0)
def _verify(planned: Terms, state: CheckedState, evidence: _Evidence) -> _Verdict:
    message, do_receipts_agree, is_memory_intact, is_right_bound = evidence
    binding = planned.words(_state.BINDING_TERMS)
    is_same_plan = jnp.all(state.plan_terms[: len(binding)] == binding)
    is_right_state = is_same_plan & is_memory_intact & (state.seal == _seal_of(state))

    body = _message.body_of(message)
    step, _, skipped_turns, _ = body.counts.astype(np.int32)
    tag = _message.tag_of(state.run_id, state.plan_terms, planned, body)
    is_whole = do_receipts_agree & (message[_message.TAG] == tag)
    attempts = message[_message.ROWS] * state.refusals.astype(np.uint32)
    is_current = message[_message.ATTEMPTS] == attempts
    is_due = (step == state.private_steps) & (skipped_turns >= state.skipped_turns)

    cause = jnp.where(is_right_bound, ACCEPTED, _refusal.WRONG_BOUND)
    cause = jnp.where(is_whole & is_current & is_due, cause, _refusal.WRONG_RECEIPT)
    cause = jnp.where(is_right_state, cause, _refusal.WRONG_STATE).astype(np.int32)
    return _Verdict(cause, is_current, jnp.where(is_whole, step, state.private_steps), body)


@jax.jit
def _advanced(state: CheckedState, verdict: _Verdict) -> CheckedState:
    """The bookkeeping after a step.

    A refusal raises `refusals`, which outdates every loader so far. So all their later batches are
    refused too. Those leave the record of the first one as it is.
    """
    accepted = state._replace(
        private_steps=state.private_steps + 1,
        skipped_turns=verdict.body.counts[2].astype(np.int32),
        lost_steps=verdict.body.counts[3].astype(np.int32),
        load_id=verdict.body.load_id,
        refusal=verdict.cause,
    ).sealed()
    refused = state._replace(
        refusal=verdict.cause, refusals=state.refusals + 1, refused_step=verdict.step
    )
    is_new = (state.refusal == ACCEPTED) | verdict.is_current
    return _kept_unless(verdict.cause == ACCEPTED, accepted, _kept_unless(is_new, refused, state))


def _zero_unless(is_accepted: jax.Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(is_accepted, x, 0) if is_weight(x) else x, tree)


def _kept_unless(condition: jax.Array, new: PyTree, old: PyTree) -> PyTree:
    """`new` if the condition holds, or else `old` wherever that fits."""
    if jax.tree.structure(new) != jax.tree.structure(old):  # type: ignore[operator]
        return new

    def choose(new: jax.Array, old: jax.Array) -> jax.Array:
        if not isinstance(new, jax.Array) or new is old or new.shape != np.shape(old):
            return new
        return jnp.where(condition, new, jnp.asarray(old, new.dtype))

    return jax.tree.map(choose, new, old)
