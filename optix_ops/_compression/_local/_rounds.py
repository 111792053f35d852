"""A round, as one worker takes part in it.

Everything here runs within `Workers.map`, so arrays have no worker axis. As in the formula of
`local_steps`, `p` is the worker's copy of a leaf, `u` its update and `e` what it held back.
The round works on `Stacks`, but for the outer optimizer, which must see the parameters' own tree.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.sharding import Mesh

from optix_ops._checks import as_python, check_integer, check_number, is_traced
from optix_ops._compression._local import _watch
from optix_ops._compression._local._message import Message, exchange_compactly
from optix_ops._compression._local._stacks import Stacks
from optix_ops._compression._shards import keep_sharding
from optix_ops._compression._whole import exchange_whole, in_few_packets, in_pieces
from optix_ops._compression._workers import Workers
from optix_ops._hyperparams import Scalar

# The default. `docs/local-steps.md` has the measurements that chose it.
SPARSITY = 0.95


@dataclasses.dataclass(frozen=True)
class Rounds:
    """Who meets, how often, and what they send."""

    workers: Workers
    every: int
    sparsity: float
    min_size: int

    @classmethod
    def parse(
        cls,
        function: str,
        workers: Mesh | int | None,
        axis_name: str | None,
        every: int,
        sparsity: float,
        min_size: int,
    ) -> "Rounds":
        """From the arguments of the public functions."""
        if any(map(is_traced, (every, sparsity, min_size))):
            raise TypeError(
                f"{function}: every, sparsity and min_size shape the program, so they cannot be "
                "traced. Under optax.inject_hyperparams, list them in static_args."
            )
        check_integer(function, "every", as_python(every), at_least=1)
        check_number(function, "sparsity", sparsity, at_least=0, below=1)
        check_integer(function, "min_size", as_python(min_size), at_least=0)
        team = Workers.parse(function, as_python(workers), axis_name)
        return cls(team, int(every), float(sparsity), int(min_size))

    def compresses(self, shape: tuple[int, ...]) -> bool:
        return self.sparsity > 0 and math.prod(shape) >= max(self.min_size, 1)

    def message(self, function: str, shapes: Sequence[tuple[int, ...]]) -> Message:
        """The format for those of the leaves that are compressed."""
        compressed = [shape for shape in shapes if self.compresses(shape)]
        return Message.for_shapes(function, compressed, self.sparsity, self.workers.shards)

    def stacks(self, copy: Sequence[jax.Array], dtypes: Sequence[np.dtype]) -> Stacks:
        """A stack is sent as one leaf, so no chunk may reach from one of its leaves to the next."""
        chunk = self.message("local_steps", []).layout.row

        def may_join(x: jax.Array) -> bool:
            is_in_chunks = x.size % chunk == 0 or not self.compresses(x.shape)
            # Two leaves of one shape may be sharded differently.
            return is_in_chunks and not self.workers.fast_axes

        return Stacks.of(copy, dtypes, may_join)


class Standing(NamedTuple):
    """What a round changes. The lists have an entry for each leaf."""

    residual: Sequence[jax.Array | None]
    anchor: list[jax.Array]
    outer_state: optax.OptState
    reach: jax.Array
    parted: jax.Array


class OwnStep(NamedTuple):
    """A worker's own step. The lists have an entry for each leaf, in at least float32.

    Attributes:
      copy: the parameters before it.
      dtypes: those in which the user keeps them.
      structure: their tree.
      updates: what `inner` gave.
      is_taken: false if the step is skipped.
      sketch: that of the copy after the last round.
    """

    copy: list[jax.Array]
    dtypes: list[np.dtype]
    structure: jax.tree_util.PyTreeDef
    updates: list[jax.Array]
    is_taken: jax.Array
    sketch: jax.Array


def meet(
    rounds: Rounds, outer: optax.GradientTransformation, decay: Scalar, step: OwnStep, old: Standing
) -> Standing:
    """The round that follows `step`."""
    team, stacks = rounds.workers, rounds.stacks(step.copy, step.dtypes)
    dtypes = [step.dtypes[own[0]] for own in stacks.members]
    p, u, anchor = map(stacks.stack, (step.copy, step.updates, old.anchor))
    e = stacks.stack(old.residual)
    starts = list(map(as_held, dtypes, anchor))
    ends = [x + applied(step.is_taken, x, update) for x, update in zip(p, u, strict=True)]
    changes = list(map(change_of, starts, ends))

    small = [x for x, held_back in zip(changes, e, strict=True) if held_back is None]
    is_set = _watch.distances(stacks, starts, ends) > old.reach
    small_totals, is_set, have_parted = _compare(team, small, is_set, step.sketch)

    def mean_changes() -> tuple[list[jax.Array], list[jax.Array | None]]:
        pairs = zip(e, changes, strict=True)
        owed = [jnp.asarray(decay, x.dtype) * x + change for x, change in pairs if x is not None]
        large_totals, held_back = map(iter, _exchange_stacks(rounds, owed))
        whole = iter(small_totals)
        means = [next(whole if x is None else large_totals) / team.count for x in e]
        return like_old(means, [None if x is None else next(held_back) for x in e])

    def exact_model() -> tuple[list[jax.Array], list[jax.Array | None]]:
        flags = stacks.by_stack(is_set)
        shares = map(jax.vmap(share_of_model), flags, starts, ends, e)
        means = [total / team.count for total in _whole(team, list(shares), in_pieces)]
        model = list(map(jax.vmap(model_from), flags, anchor, means))
        return like_old(model, optax.tree.zeros_like(e))

    def like_old(*new: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array | None]]:
        return keep_sharding(team, optax.tree.cast_like(new, (anchor, e)), (anchor, e))

    # A round in which weights were set receives the new anchor, and `outer` has no part in it.
    is_exact = is_set.any()
    received, residual = (
        stacks.unstack(x, is_exact) for x in lax.cond(is_exact, exact_model, mean_changes)
    )
    as_tree = step.structure.unflatten
    steps, outer_state = outer.update(as_tree(received), old.outer_state, as_tree(old.anchor))
    moves = zip(received, old.anchor, jax.tree.leaves(steps), strict=True)
    new_anchor = [_next_anchor(is_exact, *leaf) for leaf in moves]
    outer_state = jax.tree.map(
        functools.partial(kept_unless, ~is_exact), outer_state, old.outer_state
    )

    jumps = _watch.distances(stacks, list(map(as_held, dtypes, stacks.stack(new_anchor))), p)
    reach = jnp.where(jnp.isfinite(jumps), jumps, 0)
    new = Standing(residual, new_anchor, outer_state, reach, old.parted | have_parted)
    return keep_sharding(team, new, old)


def _exchange_stacks(
    rounds: Rounds, owed: list[jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The sum of what all sent of each stack, and what this worker held back."""
    leaves = list(map(_as_leaf, owed))
    message = rounds.message("local_steps", [x.shape for x in leaves])
    totals, held_back = exchange_compactly(rounds.workers, message, leaves)
    return list(map(_as_stack, totals, owed)), list(map(_as_stack, held_back, owed))


def _whole(
    team: Workers, stacks: list[jax.Array], add_up: Callable[[Workers, jax.Array], jax.Array]
) -> list[jax.Array]:
    totals, _ = exchange_whole(team, list(map(_as_leaf, stacks)), add_up)
    return list(map(_as_stack, totals, stacks))


def _as_leaf(stack: jax.Array) -> jax.Array:
    """A sharded leaf is a stack by itself, and the exchange goes by its own axes."""
    return lax.squeeze(stack, [0]) if len(stack) == 1 else stack


def _as_stack(leaf: jax.Array, like: jax.Array) -> jax.Array:
    return leaf[None] if len(like) == 1 else leaf


def _compare(
    team: Workers, small: list[jax.Array], is_set: jax.Array, sketch: jax.Array
) -> tuple[list[jax.Array], jax.Array, jax.Array]:
    """In one exchange: the sums of `small`, the leaves that anyone set, and whether all parted.

    Each worker puts the sum of its sketch in a place of its own, so that all learn every one.
    """
    own_sum = jnp.where(jnp.arange(team.count) == team.index(), sketch[0], 0)
    notes = jnp.concatenate([is_set.astype(np.float32), own_sum, sketch[1:]])
    *totals, notes = _whole(team, [*small, notes[None]], in_few_packets)
    setters, sums, slacks = jnp.split(
        notes[0], list(itertools.accumulate([len(is_set), team.count]))
    )
    return totals, setters > 0, _watch.differ(sums, slacks[0] / team.count)


# What is done to each leaf is jitted, so that leaves of one shape are traced once.


@jax.jit
def change_of(start: jax.Array, end: jax.Array) -> jax.Array:
    """`start - end`. An entry that is not finite, such as a mask of minus infinity, stays so."""
    change = start - end
    return jnp.where(jnp.isfinite(change), change, 0)


@jax.jit
def share_of_model(
    is_set: jax.Array, start: jax.Array, p: jax.Array, e: jax.Array | None
) -> jax.Array:
    """A worker's part in the exact mean of a leaf: what it owes, or its copy if that was set."""
    owed = change_of(start, p) if e is None else change_of(start, p) + e
    return jnp.where(is_set, jnp.where(jnp.isnan(p), start, p), owed)


@jax.jit
def model_from(is_set: jax.Array, anchor: jax.Array, mean_share: jax.Array) -> jax.Array:
    return jnp.where(is_set, mean_share, anchor - mean_share)


@functools.partial(jax.jit, static_argnums=0)
def as_held(dtype: np.dtype, anchor: jax.Array) -> jax.Array:
    """The anchor as a 16-bit copy holds it. It keeps its own bits, so that small steps add up."""
    if anchor.dtype == dtype:
        return anchor
    # XLA may drop a cast there and back.
    return lax.optimization_barrier(anchor.astype(dtype)).astype(anchor.dtype)


@jax.jit
def applied(is_taken: jax.Array, p: jax.Array, u: jax.Array) -> jax.Array:
    """An entry that is minus infinity stays so, though weight decay would make it NaN."""
    return jnp.where(is_taken & jnp.isfinite(p), u, 0)


@jax.jit
def kept_unless(flag: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    return jnp.where(flag, new, old).astype(old.dtype)


@jax.jit
def _next_anchor(
    is_exact: jax.Array, received: jax.Array, anchor: jax.Array, step: jax.Array
) -> jax.Array:
    moved = anchor + applied(np.True_, anchor, step.astype(anchor.dtype))
    return jnp.where(is_exact, received, moved)
