"""One object that holds a run's budget, so that its parts cannot disagree."""

import copy
import dataclasses
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, Unpack

import jax
import numpy as np
import optax
from jax.typing import ArrayLike

from optix_ops._checks import check_integer, warn
from optix_ops._clipping._batch import Batch
from optix_ops._clipping._bounds import Bounds
from optix_ops._clipping._call import LossFn
from optix_ops._clipping._clipped_grad import (
    ClippedGrad,
    Options,
    clipped_grad,
    clipped_value_and_grad,
)
from optix_ops._privacy._accounting import _epsilon as _accounting
from optix_ops._privacy._accounting import _events
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._ids import Ids
from optix_ops._privacy._loading._loader import Loader
from optix_ops._privacy._loading._people import People
from optix_ops._privacy._mechanism import BandedNoise, IndependentNoise
from optix_ops._privacy._optimizers import corrected_adam
from optix_ops._privacy._privatize import Privatize
from optix_ops._privacy._random._keys import KeyLike, key_data
from optix_ops._privacy._run import _progress
from optix_ops._privacy._run._optimizer import CheckedOptimizer
from optix_ops._privacy._run._progress import Progress
from optix_ops._privacy._schemes._strategy import best_strategy
from optix_ops._privacy._settings import Settings, check_delta, parse_sizes
from optix_ops._privacy._statement import report
from optix_ops._trees import PyTree

if TYPE_CHECKING:
    from dp_accounting import DpEvent

_NAME = "PrivacyPlan"


class PrivacyPlan:
    """A privacy budget, with the clipping, noise and batches that keep to it.

    Guarantees: if the optimizer is `optimizer`, the gradient `clipped_grad` and the batches `load`,
    all the parameters of the run together are (`epsilon_spent(state)`, `delta`)-differentially
    private for one example, or one person. The optimizer refuses a step whose gradient is not that
    of exactly its own batch.

    Args:
      num_examples: the size of the data set, which is taken to be public.
      batch_size: the expected number of examples, or of people, in a batch.
      clip_norm: as for `clipped_grad`.
      delta: well below `1 / num_examples`, as a rule.
      epsilon: the budget, for which the noise is calibrated. Give this or `noise_multiplier`.
      noise_multiplier: the noise, for which epsilon is computed.
      epochs: the length of the run in expected passes over the data. Give this or `steps`.
      steps: the length of the run in batches.
      spent: dp-accounting's events for earlier releases from the same data. Every epsilon of this
        plan includes them, the budget too.
      bands: over how many steps the noise is correlated, so that it partly cancels. 1 is plain
        DP-SGD. "auto" takes the best of 1 to 16 for `epsilon`. The state holds `bands - 1` arrays
        like the parameters.
      num_people: in place of `num_examples`, to protect all the rows of each person together.
      rows_per_person: with `num_people`, the most rows that a sampled person gives to a step. The
        mean of their gradients is clipped as one.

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
        num_people: int | None = None,
        rows_per_person: int | None = None,
    ) -> None:
        sampler = parse_sizes(num_examples, num_people, rows_per_person, batch_size)
        self._bounds, self._clip_norm = Bounds.parse(_NAME, clip_norm), copy.deepcopy(clip_norm)
        settings = Settings.parse(sampler, rows_per_person, epochs, steps, delta, spent)
        self._settings = settings.with_noise(epsilon, noise_multiplier, bands)
        # The plan's only memory: hashes of the secrets that `load` has served.
        self._served: set[bytes] = set()

    @property
    def noise_multiplier(self) -> float:
        """The noise's standard deviation on the clipped sum, in units of the bound."""
        return self._settings.noise_multiplier

    @property
    def steps(self) -> int:
        """The number of batches in the whole run."""
        return self._settings.steps

    @property
    def epsilon(self) -> float:
        """What the whole run spends. It is never above the budget that was asked for."""
        return _accounting.epsilon(self._run(self._progress(_NAME, None)))

    @property
    def delta(self) -> float:
        """The delta at which every epsilon of this plan holds."""
        return self._settings.delta

    @property
    def num_examples(self) -> int | None:
        """The size of the data set, or `None` in a plan of people."""
        return None if self.rows_per_person else self._settings.untruncated.population

    @property
    def num_people(self) -> int | None:
        """The number of people, or `None` in a plan of examples."""
        return self._settings.untruncated.population if self.rows_per_person else None

    @property
    def rows_per_person(self) -> int | None:
        """The most rows that a person gives to a step, or `None` in a plan of examples."""
        return self._settings.rows_per_person

    @property
    def bands(self) -> int:
        """The number of bands in use."""
        return self._settings.untruncated.groups

    @property
    def batch_size(self) -> int:
        """The expected size of a batch."""
        return self._settings.untruncated.batch_size

    @property
    def epochs(self) -> float:
        """The expected passes over the data in `steps` batches."""
        return self.steps * self.batch_size / self._settings.untruncated.population

    @property
    def clip_norm(self) -> PyTree:
        """The bound on an example's gradient, or a copy of the tree of them."""
        return copy.deepcopy(self._clip_norm)

    @property
    def spent(self) -> "tuple[DpEvent, ...]":
        """The events of earlier releases."""
        return self._settings.spent

    def __repr__(self) -> str:
        names = ["num_people", "rows_per_person"] if self.num_people else ["num_examples"]
        names += ["batch_size", "clip_norm", "delta", "noise_multiplier", "steps"]
        names += ["bands"] * (self.bands > 1) + ["spent"] * bool(self.spent)
        return f"{_NAME}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    def optimizer(
        self, inner: optax.GradientTransformation, *, key: KeyLike | None = None
    ) -> optax.GradientTransformationExtraArgs:
        """Checks each step, adds the noise, divides by `batch_size`, and then runs `inner`.

        `update` takes the clipped gradient of the next batch of `load`, and refuses any other. It
        then raises, under `jax.jit` too on one CPU device. Elsewhere under `jit`, that update and
        all later ones are NaN, and `load`, `epsilon_spent` and `report` raise for the state.

        The state holds the secret of the noise. `state.inner` is the state of `inner`.

        Args:
          inner: any Optax optimizer, with all its wrappers.
          key: by default each `init` draws a secret from the operating system. A JAX key or an
            integer makes the noise known to whoever knows it, which suits tests.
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
            IndependentNoise()
            if self.bands == 1
            else BandedNoise(best_strategy(self.bands, self.steps)),
            None if key is None else key_data(name, key),
        )
        return optax.GradientTransformationExtraArgs(checked.init, checked.update)

    def clipped_grad(self, loss_fn: LossFn, **options: Unpack[Options]) -> ClippedGrad:
        """`optix_ops.clipped_grad` with this plan's bound. Plain arrays must have their mask."""
        grad = clipped_grad(loss_fn, self._clip_norm, **options)
        return grad

    def clipped_value_and_grad(self, loss_fn: LossFn, **options: Unpack[Options]) -> ClippedGrad:
        """`optix_ops.clipped_value_and_grad` with this plan's bound."""
        grad = clipped_value_and_grad(loss_fn, self._clip_norm, **options)
        return grad

    def load(
        self,
        data: PyTree,
        state: PyTree,
        *,
        people: Ids | None = None,
        multiple_of: int | None = None,
    ) -> Sequence[Batch]:
        """The `Batch` of each step, from that of `state` to the end of the plan.

        The result can be indexed, sliced and pickled, and reads rows only when a batch is asked
        for. It holds the secret, as the state does. Take exactly one step on each batch, in order,
        even if it is empty. In a run of several processes each gets its own part of every batch,
        for `jax.make_array_from_process_local_data`.

        Args:
          data: a pytree of arrays with one row for each example, or a source with `__len__` and
            `__getitem__` whose examples are pytrees of one shape. A `Ragged` may stand for an
            array: its examples are its outermost segments, and the loss gets a `Ragged` of one.
          state: anything that holds one state of `optimizer`, such as a `TrainState` or an
            `nnx.Optimizer`.
          people: in a plan of people, an integer or a string for each row of `data`, in any order.
            A batch's mask and data then have the leading axes `(people, rows_per_person)`.
          multiple_of: what a whole batch's length must divide by. By default the number of devices.
        """
        name = f"{_NAME}.load"
        multiple_of = math.lcm(_parse_multiple(name, multiple_of), jax.process_count())
        _accounting.check_steps(self.steps)
        progress = _progress.read(name, state, self._settings.terms)
        if progress.terms is None:
            raise ValueError(
                f"{name}: the state is that of privatize, which cannot check its batches. Use "
                "plan.optimizer(inner) as the optimizer, or go on with plan.batches."
            )
        rows, owners = self._parse_data(name, data, people)
        self._warn_of_another_run(name, progress)
        self._served.add(_fingerprint(progress))
        sampler = self._settings.sampler_of(progress.terms)
        size = sampler.padded_size(multiple_of)
        share = size // jax.process_count()
        own = slice(jax.process_index() * share, (jax.process_index() + 1) * share)
        steps = range(progress.steps, self.steps)
        return Loader(
            rows, owners, sampler, progress.secret, progress.terms.words(), steps, size, own
        )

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
        deviation = self.noise_multiplier * self._bounds.total / self.batch_size
        variance = deviation**2 * best_strategy(self.bands, self.steps).variance
        name = f"{_NAME}.corrected_adam"
        return corrected_adam(name, variance, learning_rate, b1, b2, eps, floor)

    def epsilon_spent(self, state: PyTree, *, delta: float | None = None) -> float:
        """Epsilon for `spent` and the steps of `state`, at this plan's delta or another."""
        name = f"{_NAME}.epsilon_spent"
        run = self._run(self._progress_of(name, state))
        if delta is not None:
            check_delta(name, delta)
            run = dataclasses.replace(run, delta=float(delta))
        return _accounting.epsilon(run)

    def dp_event(self, state: PyTree = None) -> "DpEvent":
        """All that `epsilon` covers, or `epsilon_spent(state)`, for the `spent` of a later plan."""
        run = self._run(self._progress(f"{_NAME}.dp_event", state))
        return _events.event_of(run.step, run.steps, self.spent)

    def tradeoff(self, false_positive_rates: ArrayLike) -> np.ndarray:
        """The least false-negative rate that any attack can reach, at each false-positive rate.

        The attack sees the whole run, knows all other examples, and must say if one took part.
        """
        rates = np.asarray(false_positive_rates)
        if rates.dtype.kind not in "fiu" or not np.all((rates >= 0) & (rates <= 1)):
            raise ValueError(
                f"{_NAME}.tradeoff: false_positive_rates must be numbers from 0 to 1, "
                f"got {false_positive_rates!r}."
            )
        return _accounting.tradeoff(self._run(self._progress(_NAME, None)), rates.astype(float))

    def report(self, state: PyTree = None) -> str:
        """The guarantee in a paragraph: for the whole plan, or for the steps of `state`."""
        progress = self._progress(f"{_NAME}.report", state)
        run, sampler = self._run(progress), self._settings.sampler_of(progress.terms)
        bound = float(self._bounds.total)
        return report(
            run,
            sampler,
            self.rows_per_person,
            progress.steps,
            bound,
            self.spent,
            progress.has_given_key,
        )

    def privatize(self, key: KeyLike | None = None) -> optax.GradientTransformationExtraArgs:
        """`optix_ops.privatize` with this plan's bound, noise and batch size, for `batches`."""
        _progress.refuse_unchecked(f"{_NAME}.privatize", self._settings.terms)
        numbers = self._clip_norm, self.noise_multiplier, self.batch_size
        privatize = Privatize("privatize", *numbers, key, self._settings.sampler, self._padded_size)
        return privatize.transformation()

    def batches(
        self, state: PyTree, *, multiple_of: int | None = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `(indices, mask)` for each step from that of `state` to the end of the plan.

        The batches are Poisson samples that follow from the state's secret key, padded to one
        length. `mask` is false on the padding. Take exactly one optimizer step on each, even if it
        is empty. Unlike with `load`, nothing checks that.

        Args:
          state: an optimizer state that has one `privatize` in it, or a tree that holds one.
          multiple_of: what the length must divide by. By default the number of devices.
        """
        name = f"{_NAME}.batches"
        _progress.refuse_unchecked(name, self._settings.terms)
        size = self._settings.sampler.padded_size(_parse_multiple(name, multiple_of))
        progress = _progress.read(name, state, self._settings.terms)
        if progress.terms is not None:
            raise ValueError(
                f"{name}: the state is that of plan.optimizer, which takes only the batches of "
                "plan.load(data, state)."
            )

        def batch(step: int) -> tuple[np.ndarray, np.ndarray]:
            chosen = self._settings.sampler.sample(progress.secret, step)
            return np.pad(chosen, (0, size - len(chosen))), np.arange(size) < len(chosen)

        return map(batch, range(progress.steps, self.steps))

    @property
    def _padded_size(self) -> int | None:
        """The length of what `batches` yields by default, if that has padding."""
        size = self._settings.sampler.padded_size(jax.device_count())
        return size if size > self.batch_size else None

    def _parse_data(
        self, function: str, data: PyTree, people: Ids | None
    ) -> tuple[Data, People | None]:
        population = self._settings.untruncated.population
        if self.rows_per_person is None:
            if people is not None:
                raise ValueError(
                    f"{function}: people= was given, but this plan protects single examples. Make "
                    "it with num_people and rows_per_person in place of num_examples."
                )
            return Data.parse(data, population, "num_examples"), None
        if people is None:
            raise ValueError(f"{function}: a plan of people needs people=, the id of each row.")
        owners = People.parse(people, population, self.rows_per_person)
        return Data.parse(data, len(owners.rows), "the length of people", owners), owners

    def _progress(self, function: str, state: PyTree) -> Progress:
        """How far `state` is, or without one the end of the plan."""
        if state is None:
            return Progress(self.steps, np.zeros(0, np.uint32), None)
        return self._progress_of(function, state)

    def _progress_of(self, function: str, state: PyTree) -> Progress:
        progress = _progress.read(function, state, self._settings.terms)
        self._warn_of_another_run(function, progress)
        return progress

    def _run(self, progress: Progress) -> _accounting.Run:
        return self._settings.run(self._settings.sampler_of(progress.terms), progress.steps)

    def _warn_of_another_run(self, function: str, progress: Progress) -> None:
        if progress.terms and self._served and _fingerprint(progress) not in self._served:
            warn(
                f"{function}: this plan has served batches to another state, so this is a second "
                "run, and epsilon counts each run alone. Call init once, and keep its state "
                "through all epochs. To train again on the same data, make a plan with "
                "spent=[plan.dp_event(state)] of the first run."
            )


def _fingerprint(progress: Progress) -> bytes:
    return hashlib.sha256(progress.secret.tobytes()).digest()


def _parse_multiple(function: str, multiple_of: int | None) -> int:
    multiple_of = jax.device_count() if multiple_of is None else multiple_of
    check_integer(function, "multiple_of", multiple_of, at_least=1)
    return int(multiple_of)
