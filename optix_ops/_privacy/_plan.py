"""One object that holds a run's budget, so that its parts cannot disagree."""

import collections
import copy
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_flag
from optix_ops._clipping._batch import Batch
from optix_ops._clipping._bounds import Bounds
from optix_ops._clipping._call import LossFn
from optix_ops._clipping._clipped_grad import (
    ClippedGrad,
    Options,
    clipped_grad,
    clipped_value_and_grad,
    for_a_plan,
)
from optix_ops._clipping._wrt import Wrt
from optix_ops._privacy._accounting import _epsilon, _events
from optix_ops._privacy._budget._budget import Budget, room_for
from optix_ops._privacy._corrected_adam import corrected_adam
from optix_ops._privacy._counting._tally import Count, Tally
from optix_ops._privacy._loading._ids import Ids
from optix_ops._privacy._loading._load import load
from optix_ops._privacy._random._keys import KeyLike, key_data
from optix_ops._privacy._report import report
from optix_ops._privacy._run import _progress
from optix_ops._privacy._run._find_state import array_in
from optix_ops._privacy._run._metrics import BOUND, METRICS, Extras
from optix_ops._privacy._run._optimizer import CheckedOptimizer
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._run._state import Terms
from optix_ops._privacy._settings import check_delta, parse_settings
from optix_ops._trees import PyTree

if TYPE_CHECKING:
    from dp_accounting import DpEvent

_NAME = "PrivacyPlan"


class PrivacyPlan:
    """A privacy budget, with the clipping, noise and batches that keep to it.

    Guarantees: if the optimizer is `optimizer`, the gradient `clipped_grad` and the batches `load`,
    all parameters of all its runs together are (`epsilon`, `delta`)-differentially private for one
    example, or one person. The optimizer refuses a step whose gradient is not that of exactly its
    own batch, and `load` refuses batches for which the budget has no room.

    Args:
      num_examples: the size of the data set, which is taken to be public.
      batch_size: the expected number of examples, or of people, in a batch.
      clip_norm: as for `clipped_grad`.
      delta: well below `1 / num_examples`, as a rule.
      epsilon: the budget, for which the noise is calibrated. Give this or `noise_multiplier`.
      noise_multiplier: the noise, for which epsilon is computed.
      epochs: the length of the run in expected passes over the data. Give this or `steps`.
      steps: the length of the run in batches.
      runs: how many runs of that length share the budget, as in a sweep. A fork of a checkpoint
        takes its steps from the same room.
      spent: dp-accounting's events for earlier releases from the same data. Every epsilon of this
        plan includes them, the budget too.
      bands: over how many steps the noise is correlated, so that it partly cancels. 1 is plain
        DP-SGD. "auto" takes the best for `epsilon`: of up to 16, or without `store_noise` of 128.
      store_noise: whether the state holds the noise of the last `bands - 1` steps, each as large as
        the parameters. If not, a step draws three earlier steps' noise again, and the state does
        not grow with the model.
      num_people: in place of `num_examples`, to protect all the rows of each person together.
      rows_per_person: with `num_people`, the most rows that a sampled person gives to a step. The
        mean of their gradients is clipped as one.
      metrics: a range for each number whose noisy mean every step releases, under the same epsilon,
        as in `{"loss": (0, 5)}`. "loss" is the loss, and other names are keys of its `aux`.
      metrics_share: the share of a step's release that goes to `metrics` and `clip_quantile`. The
        gradient's noise grows by about half of it.
      clip_quantile: makes the bound follow this quantile of the examples' norms, from `clip_norm`
        on. The gradient is then `grad.at(state)`.
      budget: a `Budget` to charge each run to. It then decides what there is room for, and
        `epsilon` is this plan's own. It takes the place of `spent`.
      name: what the budget's statement calls this plan's runs.

    Example:
      >>> import jax.numpy as jnp, optax, optix_ops as ox
      >>> plan = ox.PrivacyPlan(
      ...     epsilon=1.0, delta=1e-5, num_examples=1000, batch_size=200, epochs=1, clip_norm=1.0
      ... )
      >>> tx = plan.optimizer(optax.sgd(0.5))
      >>> grad = plan.clipped_grad(lambda mean, x: jnp.mean((x - mean) ** 2) / 2)
      >>> data, mean = jnp.linspace(0, 1, 1000), jnp.zeros(())
      >>> state = tx.init(mean)
      >>> for batch in plan.load(data, state):
      ...     updates, state = tx.update(grad(mean, batch), state, mean)
      ...     mean = optax.apply_updates(mean, updates)
      >>> plan.steps, round(plan.epsilon_spent(state), 2)
      (5, 1.0)
    """

    def __init__(
        self,
        *,
        num_examples: int | None = None,
        batch_size: int,
        clip_norm: PyTree,
        delta: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        epochs: float | None = None,
        steps: int | None = None,
        spent: "Iterable[DpEvent] | DpEvent" = (),
        bands: int | Literal["auto"] = 1,
        store_noise: bool = True,
        num_people: int | None = None,
        rows_per_person: int | None = None,
        runs: int = 1,
        metrics: Mapping[str, tuple[float, float]] | None = None,
        metrics_share: float = 0.02,
        clip_quantile: float | None = None,
        budget: Budget | None = None,
        name: str | None = None,
    ) -> None:
        self._bounds, self._clip_norm = Bounds.parse(_NAME, clip_norm), copy.deepcopy(clip_norm)
        self._settings = parse_settings(
            num_examples=num_examples,
            num_people=num_people,
            rows_per_person=rows_per_person,
            batch_size=batch_size,
            epochs=epochs,
            steps=steps,
            runs=runs,
            delta=delta,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            bands=bands,
            store_noise=store_noise,
            spent=spent,
            extras=Extras.parse(metrics, metrics_share, clip_quantile),
        )
        room = room_for(self._settings, float(self._bounds.total), budget, name)
        self._tally = Tally(self._settings.steps, room)

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation on the clipped sum, in units of the bound."""
        return self._settings.noise_multiplier

    @property
    def steps(self) -> int:
        """The number of batches in one whole run."""
        return self._settings.steps

    @property
    def runs(self) -> int:
        """The number of whole runs for which the budget has room."""
        return self._settings.runs

    @property
    def epsilon(self) -> float:
        """What all the room spends: no more than was asked for, unless a `Budget` paid for more."""
        return self._settings.epsilon(self._count(None).cycles)

    @property
    def delta(self) -> float:
        """The delta at which every epsilon of this plan holds."""
        return self._settings.delta

    @property
    def num_examples(self) -> int | None:
        """The size of the data set, or `None` in a plan of people."""
        return None if self.rows_per_person else self._settings.scheme.population

    @property
    def num_people(self) -> int | None:
        """The number of people, or `None` in a plan of examples."""
        return self._settings.scheme.population if self.rows_per_person else None

    @property
    def rows_per_person(self) -> int | None:
        """The most rows that a person gives to a step, or `None` in a plan of examples."""
        return self._settings.rows_per_person

    @property
    def bands(self) -> int:
        """The number of bands in use."""
        return self._settings.scheme.cycle

    @property
    def store_noise(self) -> bool:
        """Whether the state holds past noise. With one band it never does."""
        return self._settings.scheme.stores_noise

    @property
    def batch_size(self) -> int:
        """The expected size of a batch."""
        return self._settings.scheme.batch_size

    @property
    def epochs(self) -> float:
        """The expected passes over the data in `steps` batches."""
        return self.steps * self.batch_size / self._settings.scheme.population

    @property
    def clip_norm(self) -> PyTree:
        """The bound on an example's gradient, or a copy of the tree of them."""
        return copy.deepcopy(self._clip_norm)

    @property
    def spent(self) -> "tuple[DpEvent, ...]":
        """The events of earlier releases."""
        return self._settings.spent

    @property
    def metrics_noise(self) -> dict[str, float]:
        """The standard deviation of the noise in each metric, for one step."""
        extras, noise = self._settings.extras, self.noise_multiplier / self.batch_size
        return {x.name: x.radius * extras.gauge_noise * noise for x in extras.gauges.metrics}

    def __repr__(self) -> str:
        names = ["num_people", "rows_per_person"] if self.num_people else ["num_examples"]
        names += ["batch_size", "clip_norm", "delta", "noise_multiplier", "steps"]
        names += ["runs"] * (self.runs > 1) + ["bands"] * (self.bands > 1)
        names += ["store_noise"] * (self.bands > 1 and not self.store_noise)
        names += ["spent"] * bool(self.spent)
        return f"{_NAME}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def optimizer(
        self, inner: optax.GradientTransformation, *, wrt: PyTree = None, key: KeyLike | None = None
    ) -> optax.GradientTransformationExtraArgs:
        """Checks each step, adds the noise, divides by `batch_size`, and then runs `inner`.

        `update` takes the clipped gradient of the next batch of `load`, and refuses any other. It
        then raises, under `jax.jit` too on one CPU device unless arguments are donated. Elsewhere
        under `jit`, that update and all later ones are zero, and each method of the plan raises
        `RefusedError` for the state until `load(..., retry=True)` has gone on from it.

        The state holds no secret. `state.inner` is the state of `inner`.

        Args:
          inner: any Optax optimizer, with all its wrappers. Freezing leaves in it is an error,
            since they would use up the clip norm: give the gradient `wrt=`.
          wrt: the gradient's, so that no state is kept for the other leaves. `inner` gets `None` in
            their places. With this or without, their updates are exactly zero.
          key: for tests. By default each `load` draws a secret from the operating system. With a
            JAX key or an integer a run repeats its batches and noise, and nothing is guaranteed.
        """
        name = f"{_NAME}.optimizer"
        if not all(callable(getattr(inner, method, None)) for method in ("init", "update")):
            raise TypeError(
                f"{name}: inner must be an Optax optimizer, such as optax.sgd(0.1), got {inner!r}."
            )
        checked = CheckedOptimizer(
            optax.with_extra_args_support(inner),
            self._settings.terms,
            dataclasses.replace(self._bounds, function=name),
            self._settings.scheme,
            self._settings.extras,
            self.steps,
            None if key is None else key_data(name, key),
            Wrt.parse(name, wrt),
        )
        return optax.GradientTransformationExtraArgs(checked.init, checked.update)

    def clipped_grad(self, loss_fn: LossFn, **options: Unpack[Options]) -> ClippedGrad:
        """`optix_ops.clipped_grad` with this plan's bound and metrics."""
        return self._own(clipped_grad(loss_fn, self._clip_norm, **options))

    def clipped_value_and_grad(self, loss_fn: LossFn, **options: Unpack[Options]) -> ClippedGrad:
        """`optix_ops.clipped_value_and_grad` with this plan's bound and metrics."""
        return self._own(clipped_value_and_grad(loss_fn, self._clip_norm, **options))

    def load(
        self,
        data: PyTree,
        state: PyTree,
        *,
        people: Ids | None = None,
        multiple_of: int | None = None,
        retry: bool = False,
    ) -> Sequence[Batch]:
        """The `Batch` of each step, from that of `state` to the end of the plan.

        The result can be indexed, sliced and pickled, and reads rows only when a batch is asked
        for. Each call draws a secret, which the result and its batches hold. Take exactly one step
        on each batch, in order, even if it is empty. Each batch counts against the plan's room
        once it is handed out, and a loader or slice that does not fit raises `RefusedError`.

        In a run of several processes all must call this, with the whole data. Each gets its own
        part of every batch, for `jax.make_array_from_process_local_data`.

        Args:
          data: a pytree of arrays or columns with one row for each example, a table, or a source
            with `__len__` and `__getitem__` whose examples are pytrees of one shape. Rows go by
            position. A `Ragged` may stand for an array: its examples are its outermost segments,
            and the loss gets a `Ragged` of one.
          state: anything that holds one state of `optimizer`, such as a `TrainState` or an
            `nnx.Optimizer`.
          people: in a plan of people, an integer or a string for each row of `data`, in any order.
            A batch's mask and data then have the leading axes `(people, rows_per_person)`.
          multiple_of: what a whole batch's length must divide by. By default the number of devices.
          retry: go on from a state whose last steps were refused, once their cause is fixed.
        """
        name = f"{_NAME}.load"
        check_flag(name, "retry", retry)
        progress = _progress.read(name, state, self._settings, retry=retry)
        return load(self._settings, self._tally, progress, data, people, multiple_of)

    def corrected_adam(
        self,
        learning_rate: optax.ScalarOrSchedule,
        *,
        b1: float = 0.9,
        b2: float = 0.999,
        eps: float = 1e-8,
        floor: float = 0.01,
    ) -> optax.GradientTransformation:
        """The Adam of `dpadam`, corrected for this plan's noise: an `inner` for `optimizer`."""
        extras, name = self._settings.extras, f"{_NAME}.corrected_adam"
        multiplier = self.noise_multiplier * extras.gradient_noise
        deviation = multiplier * self._bounds.total / self.batch_size
        fixed = deviation**2 * self._settings.scheme.variance(self.steps)
        variance = None if extras.quantile else fixed
        return corrected_adam(name, variance, learning_rate, b1, b2, eps, floor)

    def metrics(self, state: PyTree) -> dict[str, jax.Array]:
        """The noisy mean of each metric in the last step of `state`. It works under `jax.jit`.

        Each example's number is clipped to its range, and one that is NaN counts as the middle. The
        mean may lie outside the range, so that an average over steps is unbiased. Before the first
        step it is the middle.
        """
        found = _progress.released(f"{_NAME}.metrics", state, METRICS, "metrics")
        return {name: array_in(found[name]) for name in found}

    def current_clip_norm(self, state: PyTree) -> PyTree:
        """The bound for the next step, in the tree of `clip_norm`. It works under `jax.jit`."""
        if not self._settings.extras.quantile:
            return self.clip_norm
        bounds = self._bounds.scaled_to(_adaptive_bound(f"{_NAME}.current_clip_norm", state))
        return jax.tree.unflatten(bounds.structure, bounds.values)

    def epsilon_spent(self, state: PyTree, *, delta: float | None = None) -> float:
        """Epsilon for `spent`, the steps of `state`, and those of other runs and forks.

        It holds at this plan's delta, or at another. The steps that followed from `state` are left
        out. If they had a say in choosing it, as when the best checkpoint is kept, use `report`.
        """
        name = f"{_NAME}.epsilon_spent"
        cycles = self._tally.cycles_up_to(_progress.read(name, state, self._settings))
        if delta is not None:
            check_delta(name, delta)
            delta = float(delta)
        return self._settings.epsilon(cycles, delta)

    def dp_event(self, state: PyTree = None) -> "DpEvent":
        """All that `report(state)` covers, for the `spent` of a later plan."""
        cycles = self._count(self._read(f"{_NAME}.dp_event", state)).cycles
        return _events.event_of(self.spent, self._settings.releases(cycles), self._settings.unit)

    def tradeoff(self, false_positive_rates: ArrayLike) -> np.ndarray:
        """The least false-negative rate that any attack can reach, at each false-positive rate.

        The attack sees all runs, knows all other examples, and must say if one took part.
        """
        rates = np.asarray(false_positive_rates)
        if rates.dtype.kind not in "fiu" or not np.all((rates >= 0) & (rates <= 1)):
            raise ValueError(
                f"{_NAME}.tradeoff: false_positive_rates must be numbers from 0 to 1, "
                f"got {false_positive_rates!r}."
            )
        releases = self._settings.earlier + self._settings.releases(self._count(None).cycles)
        return _epsilon.tradeoff(releases, rates.astype(float))

    def report(self, state: PyTree = None) -> str:
        """The guarantee in a paragraph, for all steps that this plan has handed out.

        With no state, or with one of a run that it has not loaded, that is for the whole plan.
        """
        progress = self._read(f"{_NAME}.report", state)
        bound, has_ledger = float(self._bounds.total), self._tally.room.is_budget
        return report(self._settings, self._count(progress), progress, bound, has_ledger)

    def _own(self, grad: ClippedGrad) -> ClippedGrad:
        extras, bound_in = self._settings.extras, functools.partial(_adaptive_bound, "grad.at")
        return for_a_plan(grad, extras.gauges, bound_in if extras.quantile else None)

    def _read(self, function: str, state: PyTree) -> Progress | None:
        return None if state is None else _progress.read(function, state, self._settings)

    def _count(self, state: Progress | None) -> Count:
        """All that was handed out, and unless the run of `state` is known, the rest of the room."""
        count = self._tally.count(state)
        if state and self._tally.knows(state):
            return count
        # A run that was resumed may have kept a little less noise than this plan would choose.
        known = self._settings.terms, *count.cycles
        weakest = min(known, key=lambda x: (x.noise_multiplier, x.max_batch_size))
        terms = state.terms if state else weakest
        rest = collections.Counter[Terms]({terms: self._settings.room - count.cycles.total()})
        return count._replace(
            cycles=count.cycles + +rest,
            steps=max(count.steps, self.runs * self.steps),
            runs=max(count.runs, self.runs),
        )


def _adaptive_bound(function: str, state: PyTree) -> jax.Array:
    found = _progress.released(function, state, BOUND, "clip_quantile")
    return jnp.asarray(array_in(found), np.float32)
