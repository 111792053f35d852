"""Shows what clipping does to a real batch, and why a model may not learn from it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from optix_ops import _per_example
from optix_ops._checks import is_traced, leaf_name
from optix_ops._clipping import _stacks
from optix_ops._clipping._bounds import Bounds, grouped
from optix_ops._clipping._call import Call, Examples, Shared
from optix_ops._clipping._microbatches import Sums
from optix_ops._clipping._over_examples import OverExamples, Results
from optix_ops._dtypes import promoted
from optix_ops._hyperparams import Scalar
from optix_ops._jaxpr import DRAWS, with_inner
from optix_ops._per_example import Gradients
from optix_ops._trees import PyTree

_QUANTILES = (0.0, 0.1, 0.5, 0.9, 1.0)
# How far, as a share of its norm, rounding may put a batch's result from that of its examples:
# in float32, and where the loss has any array of half precision.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found. None of it is private.

    Attributes:
      examples: how many rows are not masked.
      quantiles: the norm of an example's gradient at each of five quantiles, of those finite.
      clipped: the share of the examples whose gradient is above a bound.
      not_finite: the share whose gradient is not finite, and which add nothing.
      zero_leaves: the parameters whose gradient is zero for every example.
      loss: what the batch's loss is of its examples' losses: "mean", "sum" or "neither". It is
        "unknown" if the loss is random, or fewer than two examples are finite.
      gradient: the same for its gradient.
    """

    examples: int
    quantiles: dict[float, float]
    clipped: float
    not_finite: float
    zero_leaves: tuple[str, ...]
    loss: str
    gradient: str

    def __str__(self) -> str:
        quantiles = ", ".join(f"{share:.0%}: {norm:.3g}" for share, norm in self.quantiles.items())
        lines = [
            f"{self.examples} examples. These figures are not private.",
            f"Norms at the quantiles {quantiles}",
            f"Clipped: {self.clipped:.1%}",
            f"Not finite: {self.not_finite:.1%} ({round(self.not_finite * self.examples)} of them)",
        ]
        if self.not_finite:
            lines[-1] += ". They add nothing. In float16, lower the loss scale."
        if self.zero_leaves:
            lines.append(f"Always zero, so they get only noise: {', '.join(self.zero_leaves)}")
        for name, relation in ("loss", self.loss), ("gradient", self.gradient):
            lines.append(f"The batch's {name} {_RELATIONS[relation]}.")
        if "neither" in (self.loss, self.gradient):
            lines.append(
                "So private training follows another loss than plain training. That is expected if "
                "it divides by a count of tokens: each example then has its own mean. Otherwise "
                "look for sum(w * l) / sum(w), for BatchNorm, and for examples that are compared."
            )
        return "\n".join(lines)


_RELATIONS = {
    "mean": "is the mean of its examples'",
    "sum": "is the sum of its examples'",
    "neither": "is neither the mean nor the sum of its examples'",
    "unknown": "was not compared with its examples': that needs two finite ones, and no dropout",
}


class _Measures(NamedTuple):
    """For each row. `is_used` has a second axis, of the leaves."""

    norm: jax.Array
    is_clipped: jax.Array
    is_finite: jax.Array
    is_used: jax.Array


def norms(over: OverExamples, call: Call) -> jax.Array:
    """The norm of each row's whole gradient."""

    def reduce(
        gradients: Sequence[Gradients], mask: jax.Array, *_: object
    ) -> tuple[jax.Array, Sums]:
        return _per_example.norms([gradients], mask)[0], []

    return over.run(call, reduce, has_sums=False).by_row


def diagnose(over: OverExamples, bounds: Bounds, call: Call) -> Diagnosis:
    if any(map(is_traced, jax.tree.leaves((call.shared, call.examples, call.mask)))):
        raise TypeError(f"{over.function}: diagnose needs real values. Call it outside jax.jit.")
    mask = np.asarray(call.mask)
    if not mask.any():
        raise ValueError(f"{over.function}: diagnose got a batch with no examples. Try another.")

    @jax.jit
    def measure(shared: Shared, examples: Examples, mask: jax.Array) -> Results:
        reduce = functools.partial(_measure, bounds.values, bounds.group_sizes(call.weights))
        traced = dataclasses.replace(call, shared=shared, examples=examples, mask=mask)
        return over.run(traced, reduce)

    rows: _Measures = jax.device_get(measure(call.shared, call.examples, mask).by_row)
    # The plain gradient has no microbatches, so it gets no more rows than one has.
    limit = over.microbatch_size and max(over.microbatch_size, 2)
    # And it has no room for a document that is far longer than the rest.
    compared = np.flatnonzero(rows.is_finite & ~_stacks.holds_outlier(call.examples))[:limit]
    # Of a person, only the first row is compared.
    examples = call.examples
    places: tuple[NDArray[np.intp] | int, ...] = (compared,)
    if examples.rows is not None:
        examples = examples._replace(
            rows=examples.rows & (np.arange(examples.rows.shape[1]) == 0)[None]
        )
        places += (0,)
    apart = measure(call.shared, examples, np.isin(np.arange(len(mask)), compared))
    batch = jax.tree.map(lambda x: np.asarray(x)[places], _stacks.without_outliers(examples.data))
    paths = [path for path, _ in jax.tree.leaves_with_path(call.weights)]
    finite = rows.norm[rows.is_finite] if rows.is_finite.any() else np.array([np.nan])
    return Diagnosis(
        int(mask.sum()),
        dict(zip(_QUANTILES, np.quantile(finite, _QUANTILES).tolist(), strict=True)),
        float(rows.is_clipped[mask].mean()),
        float((~rows.is_finite[mask]).mean()),
        tuple(leaf_name(p) for p, used in zip(paths, rows.is_used.any(0), strict=True) if not used),
        *_compare_with_plain(over, call, batch, apart),
    )


def _measure(
    bounds: Sequence[Scalar],
    group_sizes: Sequence[int],
    gradients: Sequence[Gradients],
    mask: jax.Array,
    onto: Sums | None,
    _: object,
) -> tuple[_Measures, Sums]:
    """The measures of each row, and the sum of the finite gradients, unclipped."""

    def together(norms: Sequence[jax.Array]) -> jax.Array:
        return functools.reduce(jnp.hypot, promoted([jnp.zeros_like(mask, np.float32), *norms]))

    by_leaf = _per_example.norms([[leaf] for leaf in gradients], mask)
    norm, is_used = together(by_leaf), jnp.stack([x != 0 for x in by_leaf], 1)
    groups = zip(grouped(by_leaf, group_sizes), bounds, strict=True)
    is_above = jnp.stack([together(norms) > bound for norms, bound in groups]).any(0)
    unweighted = jax.tree_util.Partial(lambda length, scale: scale)
    [sums] = _per_example.weighted_sums([gradients], [unweighted], mask, onto and [onto]).totals
    return _Measures(norm, is_above & jnp.isfinite(norm), jnp.isfinite(norm), is_used), sums


def _compare_with_plain(
    over: OverExamples, call: Call, batch: PyTree, apart: Results
) -> tuple[str, str]:
    """What the loss and the gradient of `batch` are of those of its examples."""
    shared, size = call.shared, len(jax.tree.leaves(batch)[0])
    equations = list(with_inner(call.trace(shared, call.examples, 1).eqns))
    if size < 2 or any(eqn.primitive.name in DRAWS for eqn in equations):
        return "unknown", "unknown"
    dtypes = {str(getattr(x.aval, "dtype", None)) for eqn in equations for x in eqn.outvars}
    tolerance = _HALF_TOLERANCE if dtypes & {"float16", "bfloat16"} else _TOLERANCE
    key = None if call.examples.key is None else call.examples.key[0]

    def loss(weights: list[jax.Array], constants: list[jax.Array], batch: PyTree) -> jax.Array:
        result = call.apply(Shared(weights, constants), batch, key)
        return jnp.mean(result[0] if over.has_aux else result)

    value, grads = jax.jit(jax.value_and_grad(loss))(*shared, batch)

    def relation(together: Sequence[ArrayLike], summed: Sequence[ArrayLike]) -> str:
        ours, theirs = (
            np.hstack([np.ravel(x).astype(complex) for x in xs]) for xs in (together, summed)
        )
        for name, expected in ("mean", theirs / size), ("sum", theirs):
            if np.linalg.norm(ours - expected) <= tolerance * np.linalg.norm(ours):
                return name
        return "neither"

    total = np.asarray(apart.losses, np.float64).sum()
    return relation([value], [total]), relation(grads, apart.sums)
