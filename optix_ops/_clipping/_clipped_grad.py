"""Sums of per-example gradients, each clipped."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from optix_ops._checks import check_flag, check_function, check_integer, is_traced, warn
from optix_ops._clipped import Clipped, Readings, Receipt, Selection, mark_of
from optix_ops._clipping import _diagnose, _models
from optix_ops._clipping._batch import Batch
from optix_ops._clipping._bounds import Bounds, clipped_sums
from optix_ops._clipping._call import Call, LossFn
from optix_ops._clipping._explain import Explanation, complaint_of_built_leaves
from optix_ops._clipping._gauges import Gauges
from optix_ops._clipping._microbatches import Sums
from optix_ops._clipping._over_examples import OverExamples
from optix_ops._clipping._private import Private, conceal
from optix_ops._clipping._rows import ROW_COUNT
from optix_ops._clipping._weights import WeightFn, Weighting
from optix_ops._clipping._wrt import Wrt
from optix_ops._per_example import Gradients
from optix_ops._trees import PyTree


class Options(TypedDict, total=False):
    """The keywords of `clipped_grad`, for the calls that pass them on."""

    has_aux: bool
    microbatch_size: int | None
    automatic: bool
    check_loss: bool
    wrt: PyTree
    weight: WeightFn | None
    max_weight: float | None


def clipped_grad(
    loss_fn: LossFn,
    clip_norm: PyTree,
    *,
    has_aux: bool = False,
    microbatch_size: int | None = None,
    automatic: bool = False,
    check_loss: bool = True,
    wrt: PyTree = None,
    weight: WeightFn | None = None,
    max_weight: float | None = None,
) -> "ClippedGrad":
    """Like `jax.grad`, but gives the sum of the examples' gradients, each clipped.

        sum_i g_i * min(1, clip_norm / |g_i|)

    The result is `fn(params, batch, *args, mask=None, key=None, **kwargs)`. It calls
    `loss_fn(params, batch, *args, **kwargs)` on batches of one example, and returns the tree of
    `params` with a `Clipped` for each floating-point array and `None` for other leaves. Only
    `batch` may hold private data.

    If `batch` is a `Batch`, the loss gets its data, and the result carries its receipt. Every key
    that reaches the loss is folded so that each example has its own draws at each step. `params`
    may be an NNX model, of which only the `Param`s get gradients.

    If `batch` is a pytree of arrays, rows where `mask` is false are left out. `key` is split, and
    each example's loss gets its own as `key=`. Other keys arrive as they are.

    With the same arguments, `fn.norms` gives the norm of each row's gradient, `fn.diagnose` prints
    what clipping does to the batch, and `fn.explain` shows how each leaf is handled. The first two
    have no noise. The losses, `aux` and norms of a `Batch` come as `Private` arrays.

    Guarantees: for any loss and any input, adding or removing one example moves the result by at
    most `clip_norm`, up to the rounding of a float32 sum. A masked row, and an example whose
    gradient is not finite, add exactly zero.

    Args:
      loss_fn: an ordinary batched loss.
      clip_norm: the bound on an example's L2 norm over the whole tree. Or a tree of bounds that
        is a prefix of `params`, which clips each subtree by itself.
      has_aux: whether `loss_fn` returns `(loss, aux)`. Then `fn` returns `(grads, aux)`, with
        `aux` stacked over the examples, and zero for masked rows. It has no noise.
      microbatch_size: how many examples to work on at once. It need not divide the batch. By
        default a `Batch` is cut so that little of its padding is computed.
      automatic: scale every gradient to `clip_norm * g / (|g| + 0.01)` instead (Bu et al.,
        "Automatic Clipping", NeurIPS 2023), which leaves no bound to tune.
      check_loss: refuse a loss that mixes its examples, as BatchNorm or a contrastive loss does,
        that counts the padding of a document, or that reads an array with a row for each example
        of the data set other than by indexing it with the batch. `False` says that the loss means
        what it should on one example.
      wrt: which leaves are trained: a tree of booleans that is a prefix of `params`, a function of
        `params` that gives one, or a filter of Flax NNX. The others have `None` for a gradient,
        take no share of `clip_norm`, and get updates of zero from `PrivacyPlan.optimizer`.
      weight: a function from a batch of one example to its weight, such as that of its class. The
        gradient is scaled after clipping by `weight / max_weight`, held to [0, 1]. NaN counts as 0.
      max_weight: with `weight`, a public bound on the weights.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> grad = ox.clipped_grad(lambda w, x: jnp.mean(x @ w), clip_norm=5.0)
      >>> clipped = grad(jnp.zeros(2), jnp.array([[1.0, 0.0], [30.0, 40.0]]))
      >>> clipped.value.round(3).tolist(), clipped.bound
      ([4.0, 4.0], 5.0)
    """
    name, flags = "clipped_grad", (has_aux, microbatch_size, automatic, check_loss)
    chosen = Wrt.parse(name, wrt), Weighting.parse(name, weight, max_weight)
    return ClippedGrad(loss_fn, Bounds.parse(name, clip_norm), False, *flags, *chosen)


def clipped_value_and_grad(
    loss_fn: LossFn,
    clip_norm: PyTree,
    *,
    has_aux: bool = False,
    microbatch_size: int | None = None,
    automatic: bool = False,
    check_loss: bool = True,
    wrt: PyTree = None,
    weight: WeightFn | None = None,
    max_weight: float | None = None,
) -> "ClippedGrad":
    """Like `clipped_grad`, but gives `(losses, grads)`, or `((losses, aux), grads)`.

    There is one loss for each row, zero where it is masked. They have no noise, so those of a
    `Batch` come as a `Private` array.

    Example:
      >>> import jax.numpy as jnp, optix_ops as ox
      >>> value_and_grad = ox.clipped_value_and_grad(lambda w, x: jnp.mean(x * w), clip_norm=1.0)
      >>> losses, _ = value_and_grad(jnp.array(2.0), jnp.array([1.0, 30.0]))
      >>> losses.tolist()
      [2.0, 60.0]
    """
    name, flags = "clipped_value_and_grad", (has_aux, microbatch_size, automatic, check_loss)
    chosen = Wrt.parse(name, wrt), Weighting.parse(name, weight, max_weight)
    return ClippedGrad(loss_fn, Bounds.parse(name, clip_norm), True, *flags, *chosen)


@dataclasses.dataclass(frozen=True, eq=False)
class ClippedGrad:
    """The function that `clipped_grad` and `clipped_value_and_grad` return."""

    _loss_fn: LossFn
    _bounds: Bounds
    _with_value: bool
    _has_aux: bool
    _microbatch_size: int | None
    _automatic: bool
    _check_loss: bool
    _wrt: Wrt | None = None
    _weighting: Weighting | None = None
    # A plan's: what to read of each example, and how to find an adaptive bound in a state.
    _gauges: Gauges | None = None
    _bound_in: Callable[[PyTree], jax.Array] | None = None
    # The total bound that `at` has found.
    _adapted: jax.Array | None = None
    # The warning of built leaves, once it has been given. No result depends on it.
    _complaints: list[str] = dataclasses.field(default_factory=list, repr=False)

    def __post_init__(self) -> None:
        name = self._bounds.function
        check_function(name, "loss_fn", self._loss_fn)
        check_flag(name, "has_aux", self._has_aux)
        check_flag(name, "automatic", self._automatic)
        check_flag(name, "check_loss", self._check_loss)
        if any(map(is_traced, self._bounds.values)):
            raise TypeError(
                f"{name}: clip_norm is traced, but the result carries it as static data for "
                "privatize to check. Pass a Python number."
            )
        if self._microbatch_size is not None:
            check_integer(name, "microbatch_size", self._microbatch_size, at_least=1)

    def __call__(
        self,
        params: PyTree,
        batch: PyTree,
        *args: object,
        mask: ArrayLike | None = None,
        key: jax.Array | None = None,
        **kwargs: object,
    ) -> PyTree:
        call = self._parse(params, batch, args, kwargs, mask, key)
        group_sizes = self._bounds.group_sizes(call.weights)

        def clip(
            adapted: jax.Array | None,
            gradients: Sequence[Gradients],
            mask: jax.Array,
            onto: Sums | None,
            factors: jax.Array | None,
        ) -> tuple[jax.Array | None, Sums]:
            self._warn_of_built_leaves(call, gradients, len(mask))
            bounds, automatic = self._bounds_at(adapted).values, self._automatic
            norms, sums = clipped_sums(
                gradients, bounds, group_sizes, mask, automatic, onto, factors
            )
            return norms if self._gauges else None, sums

        losses, aux, norms, sums = self._checked.run(
            call, jax.tree_util.Partial(clip, self._adapted)
        )
        weights, structure = jax.tree.flatten(call.weights)
        bound = float(self._bounds.total) if self._adapted is None else math.inf
        receipts: Sequence[Receipt | None] = [None] * len(sums)
        if call.message is not None:
            receipts = _receipts(call.message, sums, self._readings(call, losses, aux, norms))
            losses, aux = conceal((losses, aux))
        selection = None
        if self._wrt:
            share = self._bounds.share_in_use(group_sizes)
            selection = Selection(call.frozen, self._wrt.filter, share)
        marked = (
            Clipped(total, bound, jnp.result_type(weight), len(weights), receipt, selection)
            for total, weight, receipt in zip(sums, weights, receipts, strict=True)
        )
        grads = jax.tree.unflatten(structure, marked)
        if self._with_value:
            return ((losses, aux) if self._has_aux else losses), grads
        return (grads, aux) if self._has_aux else grads

    def at(self, state: PyTree) -> "ClippedGrad":
        """This function with the bound that `state` has reached, in a plan with `clip_quantile`.

        Call it at each step, under `jax.jit` too. Any other gradient function stays as it is.
        """
        if self._bound_in is None:
            return self
        return dataclasses.replace(self, _adapted=self._bound_in(state))

    def norms(
        self,
        params: PyTree,
        batch: PyTree,
        *args: object,
        mask: ArrayLike | None = None,
        key: jax.Array | None = None,
        **kwargs: object,
    ) -> jax.Array | Private:
        """The norm of each row's whole gradient, before clipping, and with no noise.

        It is 0 for a masked row, and infinite for a gradient that is not finite.
        """
        call = self._parse(params, batch, args, kwargs, mask, key)
        norms = _diagnose.norms(self._checked, call)
        return norms if call.message is None else Private(norms)

    def diagnose(
        self,
        params: PyTree,
        batch: PyTree,
        *args: object,
        mask: ArrayLike | None = None,
        key: jax.Array | None = None,
        **kwargs: object,
    ) -> _diagnose.Diagnosis:
        """Prints what clipping does to this batch, and returns it. This is not private."""
        call = self._parse(params, batch, args, kwargs, mask, key)
        diagnosis = _diagnose.diagnose(self._over_examples, self._bounds_at(self._adapted), call)
        print(diagnosis)
        return diagnosis

    def explain(
        self,
        params: PyTree,
        batch: PyTree,
        *args: object,
        mask: ArrayLike | None = None,
        key: jax.Array | None = None,
        **kwargs: object,
    ) -> Explanation:
        """Which way each leaf goes, why, and its memory. Print the result. Nothing is computed."""
        call = self._parse(params, batch, args, kwargs, None, key)
        pieces: list[Explanation] = []

        def look(gradients: Sequence[Gradients], mask: jax.Array, *_: object) -> tuple[None, Sums]:
            pieces.append(Explanation.of(_paths(call), gradients, len(mask)))
            return None, []

        jax.eval_shape(lambda: self._over_examples.run(call, look, has_sums=False))
        return pieces[-1]  # That of the largest documents or people.

    def _readings(
        self, call: Call, losses: jax.Array, aux: PyTree, norms: jax.Array
    ) -> Readings | None:
        if not self._gauges or call.message is None:
            return None
        name, mask, rows = self._bounds.function, call.mask, call.examples.rows
        bound = self._bounds.total if self._adapted is None else self._adapted
        sums = self._gauges.sums(name, losses, aux, norms, bound, mask, rows)
        return Readings(sums, call.message[ROW_COUNT] * mark_of(bound), self._gauges)

    def _bounds_at(self, adapted: jax.Array | None) -> Bounds:
        return self._bounds if adapted is None else self._bounds.scaled_to(adapted)

    def _warn_of_built_leaves(
        self, call: Call, gradients: Sequence[Gradients], examples: int
    ) -> None:
        complaint = complaint_of_built_leaves(_paths(call), gradients, examples)
        if complaint and not self._complaints:
            self._complaints.append(complaint)
            warn(f"{self._bounds.function}: {complaint}")

    @property
    def _over_examples(self) -> OverExamples:
        return OverExamples(self._bounds.function, bool(self._has_aux), self._microbatch_size)

    @property
    def _checked(self) -> OverExamples:
        """`diagnose` and `explain` go without the check, to show what a refused loss would do."""
        check, weighting = bool(self._check_loss), self._weighting
        return dataclasses.replace(self._over_examples, check_loss=check, weighting=weighting)

    def _parse(
        self,
        params: PyTree,
        batch: PyTree,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        mask: ArrayLike | None,
        key: jax.Array | None,
    ) -> Call:
        # With plain arrays the gradient has the tree of the whole model, even of an NNX one.
        is_whole = not isinstance(batch, Batch) and self._wrt is None
        parts = _models.whole(params) if is_whole else _models.split_model(params, self._wrt)
        name = self._bounds.function
        return Call.parse(name, self._loss_fn, parts, batch, args, kwargs, mask, key)


def for_a_plan(
    grad: ClippedGrad, gauges: Gauges, bound_in: Callable[[PyTree], jax.Array] | None
) -> ClippedGrad:
    """`grad`, with readings in its receipts, and with an `at` that calls `bound_in`."""
    return dataclasses.replace(grad, _gauges=gauges, _bound_in=bound_in)


def _receipts(
    message: jax.Array, sums: Sequence[jax.Array], readings: Readings | None
) -> list[Receipt]:
    rows = message[ROW_COUNT].astype(np.float32)
    origin = sum(map(_sum_of_bits, sums[1:]), _sum_of_bits(sums[0]))
    return [Receipt(message, rows, origin, leaf, readings) for leaf in range(len(sums))]


@jax.jit  # Traced once for all leaves of a shape.
def _sum_of_bits(x: jax.Array) -> jax.Array:
    bits = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(x.real), np.uint32)
    # A round number ends in zeros, and would leave the sum's low bits unused.
    return (bits ^ (bits >> 16)).sum(dtype=np.uint32)


def _paths(call: Call) -> list[jax.tree_util.KeyPath]:
    return [path for path, _ in jax.tree.leaves_with_path(call.weights)]
