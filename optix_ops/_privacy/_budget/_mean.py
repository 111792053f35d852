"""The mean of a function over all the data, with noise.

Each of an example's d numbers is clipped to its bounds, and mapped to x in [-1, 1] as a metric is.
So an example moves their sums by at most sqrt(d), and each gets noise of `sqrt(d) * multiplier`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from optix_ops._clipping import _models
from optix_ops._clipping._batch import Batch, batch_of
from optix_ops._clipping._bounds import Bounds
from optix_ops._clipping._call import Call
from optix_ops._clipping._clipped_grad import ClippedGrad
from optix_ops._clipping._private import reveal
from optix_ops._clipping._rows import Rows, Sampling
from optix_ops._dtypes import widen
from optix_ops._privacy._accounting import _epsilon
from optix_ops._privacy._accounting._losses import Floats, GaussianStep
from optix_ops._privacy._loading._containers import count_examples_in
from optix_ops._privacy._loading._data import Data
from optix_ops._privacy._loading._ids import Ids, number_people
from optix_ops._privacy._loading._numbers import LOAD
from optix_ops._privacy._random._keys import SECRET_WORDS, from_the_system
from optix_ops._privacy._random._normal import gaussian_like
from optix_ops._trees import PyTree, nodes_at

NAME = "Budget.mean"
# So many rows are read and worked on at once, which a training step would hold too.
_ROWS_AT_ONCE = 256
# The accountant rounds an epsilon up by a few thousandths. The noise grows by this until that fits.
_GROWTH = 1.001


class NoisyMean(NamedTuple):
    """What `Budget.mean` gives. Both have the tree and the shapes of what `f` returns.

    Attributes:
      value: the noisy mean. It is not clamped to the bounds.
      noise: the standard deviation of the noise in each of its entries.
    """

    value: PyTree
    noise: PyTree


@functools.lru_cache(maxsize=256)
def step_for(epsilon: float, delta: float) -> GaussianStep:
    """The Gaussian release that spends this much."""
    from dp_accounting import gaussian_mechanism  # It is slow to import.

    step = GaussianStep(float(gaussian_mechanism.get_sigma_gaussian(epsilon, delta)))
    while _epsilon.epsilon(((step, 1),), delta) > epsilon:
        step = GaussianStep(step.noise_multiplier * _GROWTH)
    return step


@dataclasses.dataclass(frozen=True, repr=False)
class ExactMean:
    """A mean that has no noise yet.

    Attributes:
      x: for each of the d numbers, its mean x.
      middle, radius: what maps x back to its bounds.
      like: what `f` returns for one example.
      population: the number of examples, or of people.
    """

    x: Floats
    middle: Floats
    radius: Floats
    like: PyTree
    population: int

    def noised(self, noise_multiplier: float) -> NoisyMean:
        secret, zeros = jnp.asarray(from_the_system(SECRET_WORDS)), jnp.zeros(len(self.x))
        [normal] = gaussian_like(secret, 0, [zeros], [], noise_multiplier)
        deviation = noise_multiplier * math.sqrt(len(self.x)) / self.population
        value = self.middle + self.radius * (self.x + deviation * np.asarray(normal, np.float64))
        return NoisyMean(self._as_a_tree(value), self._as_a_tree(self.radius * deviation))

    def blank(self) -> NoisyMean:
        return NoisyMean(*[self._as_a_tree(np.zeros(len(self.x)))] * 2)

    def _as_a_tree(self, numbers: Floats) -> PyTree:
        leaves, structure = jax.tree.flatten(self.like)
        parts = np.split(numbers, np.cumsum([x.size for x in leaves])[:-1])
        arrays = (p.reshape(x.shape).astype(x.dtype) for p, x in zip(parts, leaves, strict=True))
        return jax.tree.unflatten(structure, (array[()] for array in arrays))


def exact_mean(
    f: Callable[[PyTree], PyTree], data: PyTree, bounds: PyTree, people: Ids | None
) -> ExactMean:
    rows, weights, population = _parse_data(data, people)
    size = min(rows.length, _ROWS_AT_ONCE)
    of_a_batch, like = _on_each_example(f, _batch(rows, 0, size))
    low, high = _parse_bounds(bounds, like)
    middle, radius = (low + high) / 2, (high - low) / 2

    total = np.zeros(len(middle))
    for start in range(0, rows.length, size):
        own = weights[start : start + size]
        numbers = np.asarray(of_a_batch(_batch(rows, start, size)), np.float64)[: len(own)]
        x = (np.clip(numbers, low, high) - middle) / radius
        total += own @ np.where(np.isnan(x), 0, x)
    return ExactMean(total / population, middle, radius, like, population)


def _parse_data(data: PyTree, people: Ids | None) -> tuple[Data, Floats, int]:
    """The data, each row's share in its unit, and the number of units."""
    with _in_our_name():
        if people is None:
            length = count_examples_in(data)
            return Data.parse(data, length, "its first"), np.broadcast_to(1.0, length), length
        ids, owners = number_people(people)
        rows = Data.parse(data, len(owners), "the length of people")
        return rows, 1 / np.bincount(owners)[owners], len(ids)


@contextlib.contextmanager
def _in_our_name() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        error.args = tuple(x.replace(LOAD, NAME) if isinstance(x, str) else x for x in error.args)
        raise


def _batch(rows: Data, start: int, size: int) -> Batch:
    """A `Batch` that no optimizer takes, so that `f` is called and checked as a loss is."""
    indices: NDArray[np.int64] = np.arange(start, start + size)
    indices[indices >= rows.length] = -1
    identity, no_message = from_the_system(2 * size).reshape(-1, 2), np.zeros((size, 2), np.uint32)
    with _in_our_name():
        data = rows.read(indices)
    return batch_of(Rows(data, indices >= 0, identity, no_message, Sampling(rows.length, 1.0)))


def _on_each_example(
    f: Callable[[PyTree], PyTree], batch: Batch
) -> tuple[Callable[[Batch], jax.Array], PyTree]:
    """A function that gives each row's numbers as a vector, and what `f` gives for one example."""
    one = np.ones((), np.float32)

    def in_floats(_: object, data: PyTree) -> PyTree:
        return jax.tree.map(widen, f(data))

    def as_a_loss(weight: jax.Array, data: PyTree) -> tuple[jax.Array, jax.Array]:
        numbers = jnp.concatenate([x.ravel() for x in jax.tree.leaves(in_floats(None, data))])
        return weight * numbers.sum(), numbers

    call = Call.parse(NAME, in_floats, _models.whole(one), batch, (), {}, None, None)
    like = _result_for_one_example(call)
    if not sum(x.size for x in jax.tree.leaves(like)) or any(
        x.dtype.kind != "f" for x in jax.tree.leaves(like)
    ):
        raise TypeError(f"{NAME}: f must return real numbers, got {like}.")
    # Only the aux is used, so no gradient is ever computed.
    grad = ClippedGrad(as_a_loss, Bounds.parse(NAME, 1.0), False, True, None, False, True)
    return jax.jit(lambda batch: reveal(grad(one, batch)[1])), like


def _result_for_one_example(call: Call) -> PyTree:
    """Its shapes. If `f` gives a result for each row and not their mean, that axis is dropped."""
    of_one = jax.eval_shape(call.apply, call.shared, call.blank(1), None)
    try:
        of_two = jax.eval_shape(call.apply, call.shared, call.blank(2), None)
    except Exception:  # It need only work on one example.
        return of_one

    def without_rows(one: jax.ShapeDtypeStruct, two: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        has_rows = one.shape[:1] == (1,) and two.shape[:1] == (2,)
        return jax.ShapeDtypeStruct(one.shape[has_rows:], one.dtype)

    return jax.tree.map(without_rows, of_one, of_two)


def _parse_bounds(bounds: PyTree, like: PyTree) -> tuple[Floats, Floats]:
    leaves, structure = jax.tree.flatten(like)

    def for_each_number(end: PyTree) -> Floats:
        is_one = jax.tree_util.all_leaves([end])
        parts = [end] * len(leaves) if is_one else nodes_at(structure, end)
        pairs = zip(parts, leaves, strict=True)
        return np.concatenate([np.broadcast_to(np.float64(p), x.shape).ravel() for p, x in pairs])

    try:
        low, high = map(for_each_number, bounds)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{NAME}: bounds must be (low, high), each a number or with the shapes of what f "
            f"returns, {jax.tree.map(np.shape, like)}. Got {bounds!r}."
        ) from error
    if not np.all(np.isfinite(low) & np.isfinite(high) & (low < high)):
        raise ValueError(f"{NAME}: bounds must be finite, and low below high, got {bounds!r}.")
    return low, high
