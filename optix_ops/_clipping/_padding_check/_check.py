"""Compiles the loss at two sizes of document, and looks for an input on which they differ."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._checks import is_traced
from optix_ops._clipping import _stacks
from optix_ops._clipping._call import Call, Shared
from optix_ops._clipping._padding_check._made_up import MadeUp, Seed
from optix_ops._clipping._padding_check._replay import replay
from optix_ops._documents import fits_numpy
from optix_ops._trees import PyTree

# Each is tried against its double. The second is for a model that takes at most 32 rows.
_SIZES = (32, 16)
# The rows of the short documents, which show a mean. One more fills its size, since a maximum is
# the same over one row of padding as over many.
_SHORT = (1, 4)
# One seed shows a maximum over the padding about every other time.
_FEWEST_SEEDS, _MOST_SEEDS = 2, 12
# So many parameters are made up for all seeds together, if that allows the fewest: some seconds of
# work. A model with more than `_MOST_ENTRIES`, 4 GB of float32, is not copied at all.
_ENTRIES_OF_ALL_SEEDS, _MOST_ENTRIES = 2**27, 2**30
# Losses differ if they do so by this share of themselves, and by so many roundings of the coarsest
# float in the program. One below `_LEAST_LOSS` may be all rounding, and counts as that large.
_LEAST_GAP, _LEAST_ROUNDINGS, _LEAST_LOSS = 1e-5, 4, 1e-2
# A gap is real if it changes by less than this share of itself under each of so many jolts.
_STEADY, _JOLTS = 0.2, 3


def check_padding(function: str, call: Call, has_aux: bool) -> None:
    """Raises if the loss of a document depends on how much padding follows it."""
    if not _stacks.find_stack(call.examples):
        return
    blank = jax.tree.map(_type_of, call.blank(1))
    with _on_the_host():
        trial = next(filter(None, (_Trial.of(call, has_aux, blank, n) for n in _SIZES)), None)
        if trial and (losses := trial.find_gap()):
            raise ValueError(
                f"{function}: the loss counts the padding of a document. A made-up one has the "
                f"loss {losses[0]:.6g} in {trial.size} rows, and {losses[1]:.6g} in "
                f"{2 * trial.size}. A Ragged's values and inner lengths end in zeros, which "
                "xs.values.mean(), a maximum, a softmax or len(xs.values) counts, and so does a "
                "layer in xs.map that mixes rows. Reduce with ragged.pool(xs, 'mean') or "
                "ragged.softmax, or mask by xs.lengths. If the loss leaves the padding out on "
                "your own data and parameters, pass check_loss=False."
            )


@contextlib.contextmanager
def _on_the_host() -> Iterator[None]:
    """Outside of any mesh, and on the CPU if JAX may use it, which compiles soonest."""
    try:
        device = jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        device = None
    with (
        jax.default_device(device),
        jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())),
        jax.debug_nans(False),  # Made-up numbers may well give NaN.
        jax.debug_infs(False),
    ):
        yield


@dataclasses.dataclass(frozen=True)
class _Trial:
    """The loss of one example at `size` and at twice that.

    Attributes:
      run: from the constants, the weights and the batch's leaves to the two losses.
      constants: what the loss closes over or gets besides: an array, or the type of a traced one.
      weights: their types.
      batch: likewise.
      tolerance: the share by which rounding may part the two losses.
    """

    size: int
    run: Callable[..., Sequence[jax.Array]]
    constants: list[np.ndarray | jax.ShapeDtypeStruct]
    weights: list[jax.ShapeDtypeStruct]
    batch: PyTree
    tolerance: float

    @classmethod
    def of(cls, call: Call, has_aux: bool, blank: PyTree, size: int) -> "_Trial | None":
        try:
            weights = list(map(_type_of, call.shared.weights))
            batch = jax.eval_shape(lambda x: _stacks.resized(x, size), blank)
            jaxpr, constants = _traced_twice(call, has_aux, size, weights, batch)
            unknown = [x for x in (*constants, *weights) if isinstance(x, jax.ShapeDtypeStruct)]
            if _entries([*constants, *weights]) > _MOST_ENTRIES or _cuts_a_mask(jaxpr, unknown):
                return None
            run = _compiled(jaxpr, constants, weights, batch)
        except Exception:  # A loss need only work at the sizes of the data, on the user's devices.
            return None
        return cls(size, run, constants, weights, batch, _tolerance(jaxpr))

    def find_gap(self) -> tuple[float, float] | None:
        """Two losses of one example that differ by more than rounding, if any are found."""
        seeds = _ENTRIES_OF_ALL_SEEDS // max(_entries([*self.constants, *self.weights]), 1)
        for number in range(min(max(seeds, _FEWEST_SEEDS), _MOST_SEEDS)):
            for rows in (*_SHORT, self.size):
                a, b = self._losses(Seed(number), rows)
                is_gap = abs(a - b) > self.tolerance * max(abs(a), abs(b), _LEAST_LOSS)
                if is_gap and self._is_steady(a - b, number, rows):
                    return a, b
        return None

    def _is_steady(self, gap: float, number: int, rows: int) -> bool:
        """Whether a gap is the same for nearly the same input.

        A model can blow up a rounding to any size, but that comes out differently each time.
        """
        again = (self._losses(Seed(number, 1 + jolt), rows) for jolt in range(_JOLTS))
        return all(abs(a - b - gap) < _STEADY * abs(gap) for a, b in again)

    def _losses(self, seed: Seed, rows: int) -> list[float]:
        made_up = MadeUp(seed)
        constants = [
            x if isinstance(x, np.ndarray) else made_up.constant(x)
            for x in filter(_is_passed, self.constants)
        ]
        weights = list(map(made_up.weight, self.weights))
        batch = jax.tree.leaves(made_up.example(self.batch, rows))
        return [np.asarray(x).item() for x in self.run(constants, weights, batch)]


def _traced_twice(
    call: Call, has_aux: bool, size: int, weights: list[jax.ShapeDtypeStruct], batch: PyTree
) -> tuple[core.Jaxpr, list[np.ndarray | jax.ShapeDtypeStruct]]:
    """One program for both sizes, so that what they close over is made up once; and those."""
    # Traced arrays may be typed as lying on a mesh, so they get stand-ins that are not.
    others: list[PyTree] = [*call.shared.constants, call.examples.key]
    traced = {i: _type_of(x) for i, x in enumerate(others) if is_traced(x)}

    def losses(traced: dict[int, jax.Array], weights: list[jax.Array], batch: PyTree) -> PyTree:
        *constants, keys = (traced.get(i, x) for i, x in enumerate(others))
        shared, key = Shared(weights, constants), None if keys is None else keys[0]
        results = [call.apply(shared, _stacks.resized(batch, n), key) for n in (size, 2 * size)]
        return [result[0] if has_aux else result for result in results]

    program = jax.make_jaxpr(losses)(traced, weights, batch)
    closed_over = [np.asarray(x) if fits_numpy(x) else _type_of(x) for x in program.consts]
    return program.jaxpr, [*closed_over, *traced.values()]


def _compiled(
    jaxpr: core.Jaxpr,
    constants: list[np.ndarray | jax.ShapeDtypeStruct],
    weights: list[jax.ShapeDtypeStruct],
    batch: PyTree,
) -> Callable[..., Sequence[jax.Array]]:
    def run(passed: list[jax.Array], weights: list[jax.Array], batch: list[jax.Array]) -> PyTree:
        given, count = iter(passed), len(jaxpr.constvars)
        filled = [next(given) if _is_passed(x) else jnp.zeros(x.shape, x.dtype) for x in constants]
        return replay(jaxpr, filled[:count], [*filled[count:], *weights, *batch])

    lowered = jax.jit(run).lower(
        list(filter(_is_passed, constants)), weights, jax.tree.leaves(batch)
    )
    # XLA takes a number here, though some versions of JAX annotate only strings and flags.
    options: dict[str, Any] = {"xla_backend_optimization_level": 0}
    return lowered.compile(options)


def _is_passed(constant: np.ndarray | jax.ShapeDtypeStruct) -> bool:
    """The others are keys and unknown integers. They are zeros, as a `pad_id` has to be."""
    return isinstance(constant, np.ndarray) or jnp.issubdtype(constant.dtype, np.inexact)


def _cuts_a_mask(jaxpr: core.Jaxpr, unknown: Sequence[jax.ShapeDtypeStruct]) -> bool:
    """Whether the loss has `mask[:rows, :rows]` of an array that would be made up.

    A model may keep its causal mask among its parameters, and only the real one hides the padding.
    """
    squares = {x.shape[-2:] for x in unknown if x.ndim >= 2 and x.shape[-2] == x.shape[-1]}
    for eqn in _jaxpr.with_inner(jaxpr.eqns):
        if eqn.primitive.name in ("slice", "dynamic_slice"):
            old, new = (_jaxpr.shape_of(x)[-2:] for x in (eqn.invars[0], eqn.outvars[0]))
            if old in squares and new != old and new[0] == new[1]:
                return True
    return False


def _tolerance(jaxpr: core.Jaxpr) -> float:
    results = (x.aval for eqn in _jaxpr.with_inner(jaxpr.eqns) for x in eqn.outvars)
    dtypes = {getattr(aval, "dtype", np.dtype(bool)) for aval in results}
    steps = [float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, np.inexact)]
    return max(_LEAST_GAP, _LEAST_ROUNDINGS * max(steps, default=0))


def _entries(arrays: Sequence[np.ndarray | jax.ShapeDtypeStruct]) -> int:
    return sum(math.prod(x.shape) for x in arrays)


def _type_of(array: jax.Array) -> jax.ShapeDtypeStruct:
    """Its shape and dtype, with no place on any mesh."""
    aval = array if isinstance(array, jax.core.ShapedArray) else jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
