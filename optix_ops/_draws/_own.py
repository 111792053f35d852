"""Gives each example random draws of its own, wherever their keys come from.

The user's function is written for a batch, and is called on one example at a time. With one key
for all calls, a dropout mask that has a row for each example would have the same row for all.
So the example's identity is folded into keys, in two ways:

- Into every key among the arguments, before the call (`folded`).
- Into any other key where the traced program draws from it (`OwnDraws`), but only if that draw
  is each example's own in the plain program too. A second trace, on more rows, tells:

                                      1 row     17 rows
    bernoulli(KEY, 0.5, x.shape)      (1, 8)    (17, 8)     grows: each example's own
    x @ normal(KEY, (8, 32))          (8, 32)   (8, 32)     random features: stays as it is

For a loss it is the program of the gradient that is changed. There `jax.checkpoint` and
`jax.custom_vjp` have written out their backward passes, whose draws are treated as any others. So
a mask that is drawn twice is folded twice, and comes out the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._draws._loose import ENTRY_BY_ENTRY, Draw, Place, loose_draws
from optix_ops._trees import PyTree
from optix_ops._varying import vary_with, varying_axes

# Any number above 1 would do. The check of the loss traces at this one, so JAX has much of it.
_MORE_ROWS = 17
_TO_STAY_FIXED = (
    "If all examples are meant to share these numbers, draw them outside the function, or under "
    "jax.ensure_compile_time_eval()."
)


def is_typed_key(x: jax.Array) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def may_be_key(x: jax.Array) -> bool:
    return is_typed_key(x) or (x.ndim == 1 and x.dtype == np.uint32)


def may_be_raw_key(x: jax.Array) -> bool:
    """Whether `x` looks like a `jax.random.PRNGKey`, which only its use tells from an array."""
    return x.shape == (2,) and not is_typed_key(x) and x.dtype == np.uint32


def used_as_keys(jaxpr: core.Jaxpr) -> list[bool]:
    """For each input of `jaxpr`, whether `jax.random` takes it as a raw key."""
    keys = []
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "random_wrap":
            keys += eqn.invars
        for inner in _jaxpr.inner_programs(eqn):
            # The inputs of a call, a loop's body or a branch are the equation's last ones.
            pairs = zip(reversed(eqn.invars), reversed(used_as_keys(inner)), strict=False)
            keys += [outer for outer, is_key in pairs if is_key]
    return [any(var is key for key in keys) for var in jaxpr.invars]


def folded(keys: jax.Array, words: Sequence[jax.Array] | jax.Array) -> jax.Array:
    """A raw key, or each of an array of typed ones, with all of `words` folded in."""
    if is_typed_key(keys) and keys.ndim:
        return jax.vmap(lambda key: folded(key, words))(keys)
    for word in words:
        keys = jax.random.fold_in(keys, word)
    return keys


def numbered(identity: jax.Array, rows: int) -> jax.Array:
    """An identity for each of a person's rows, so that each has its own draws."""
    return jax.vmap(lambda number: jnp.append(identity, number))(jnp.arange(rows, dtype=np.uint32))


def repeated(batch: PyTree, rows: int) -> PyTree:
    """A batch of one example as a batch of `rows` copies of it."""
    if rows == 1:
        return batch
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (rows, *x.shape[1:])), batch)


@dataclasses.dataclass(frozen=True)
class OwnDraws:
    """A traced function of an example, and the loose draws in it that must become its own."""

    function: str
    program: core.ClosedJaxpr
    structure: jax.tree_util.PyTreeDef
    draws: dict[Place, Draw]

    @classmethod
    def find(
        cls,
        function: str,
        run: Callable[[PyTree, int], PyTree],
        example: PyTree,
        traced: _jaxpr.Traced | None = None,
        *,
        refuses: bool = True,
    ) -> "OwnDraws":
        """`run(example, rows)` calls the user's function on so many copies of the example.

        `traced` is its trace on one, if there is one already. A global generator that splits its
        key at each use, as torchax's does, keeps a traced value, so only its first trace can run.
        Unless it `refuses`, a draw that does not grow is left as it is, whatever it looks like.
        """

        def trace(rows: int) -> _jaxpr.Traced:
            return jax.make_jaxpr(lambda example: run(example, rows), return_shape=True)(example)

        program, results = traced or trace(1)
        draws = loose_draws(program.jaxpr)
        refuse = functools.partial(_refuse, function) if refuses else lambda *_: None
        own = _those_that_grow(draws, lambda: trace(_MORE_ROWS)[0], refuse) if draws else {}
        return cls(function, program, jax.tree.structure(results), own)

    def __call__(self, example: PyTree, identity: jax.Array | None) -> PyTree:
        """What the function returns for `example`. One of plain arrays has no identity."""
        if not self.draws:
            leaves = _jaxpr.evaluate(
                self.program.jaxpr, self.program.consts, jax.tree.leaves(example)
            )
        elif identity is None:
            raise ValueError(
                f"{self.function}: the loss draws random numbers for each row at "
                f"{next(iter(self.draws.values())).line}, from a key that all examples share, so "
                "all would get the same. With a batch of plain arrays, call grad(..., key=key), "
                f"and draw from the key= that the loss then gets. {_TO_STAY_FIXED}"
            )
        else:
            leaves = self._run(self.program, jax.tree.leaves(example), (), identity)
        return jax.tree.unflatten(self.structure, leaves)

    def _run(
        self,
        program: core.ClosedJaxpr,
        inputs: Sequence[jax.Array],
        start: Place,
        identity: jax.Array,
    ) -> list[jax.Array]:
        """The outputs of `program`, which is at `start`, with `identity` folded into the draws."""
        places = iter((*start, number) for number in range(len(program.eqns)))

        def apply(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
            place = next(places)
            # Under `shard_map`, what follows from a folded draw now differs between devices, and
            # JAX wants that in the types of all operands.
            is_retyped = any(
                varying_axes(x) > atom.aval.manual_axis_type.varying
                for x, atom in zip(inputs, eqn.invars, strict=True)
                if isinstance(atom.aval, jax.core.ShapedArray)
            )
            if is_retyped or place in self.draws:
                inputs = vary_with(list(inputs), identity)
            if place in self.draws:
                return _jaxpr.bind(eqn, [folded(inputs[0], identity), *inputs[1:]])
            if is_retyped and eqn.primitive.name == "pvary":
                return inputs
            inside = [draw for where, draw in self.draws.items() if where[: len(place)] == place]
            if _jaxpr.can_rebuild(eqn) and (inside or is_retyped):

                def run(
                    number: int, inner: core.ClosedJaxpr, inputs: Sequence[jax.Array]
                ) -> list[jax.Array]:
                    results = self._run(inner, inputs, (*place, number), identity)
                    is_call = _jaxpr.kind_of_call(eqn) is not None
                    return results if is_call else vary_with(results, identity)

                return _jaxpr.rebuilt(eqn, inputs, run, lambda carry: vary_with(carry, identity))
            if inside:
                raise ValueError(
                    f"{self.function}: the random draw at {inside[0].line} is inside "
                    f"{eqn.primitive.name}, where it cannot be made each example's own. Draw "
                    "outside of it, or pass the key to the gradient as key=."
                )
            return _jaxpr.bind(eqn, inputs)

        return _jaxpr.evaluate(program.jaxpr, program.consts, inputs, apply)


def _those_that_grow(
    draws: dict[Place, Draw],
    trace_on_more_rows: Callable[[], core.ClosedJaxpr],
    refuse: Callable[[Sequence[Draw], str], None],
) -> dict[Place, Draw]:
    """The draws that give more numbers on more rows. Raises for one that may be dropout or not."""
    try:
        twins = list(loose_draws(trace_on_more_rows().jaxpr).values())
    except Exception:  # A function need only work on one example.
        twins = []
    if [draw.calls for draw in draws.values()] != [twin.calls for twin in twins]:
        noise = list(filter(_may_be_noise, _first_of_each_line(draws.values())))
        refuse(
            noise,
            "The function does not make the same draws on a batch of several rows, so it is not "
            "known whether that is meant",
        )
        lines = {draw.line for draw in noise}
        return {place: draw for place, draw in draws.items() if draw.line in lines}
    pairs = zip(draws.items(), twins, strict=True)
    own = {place: draw for (place, draw), twin in pairs if twin.numbers != draw.numbers}
    shared = _first_of_each_line([draw for place, draw in draws.items() if place not in own])
    refuse(
        list(filter(_may_be_dropout, shared)),
        "It looks like dropout, but has no axis for the batch",
    )
    return own


def _first_of_each_line(draws: Collection[Draw]) -> list[Draw]:
    """Leaves out those that a backward pass makes again, where they meet other things."""
    first: dict[str, Draw] = {}
    for draw in draws:
        first.setdefault(draw.line, draw)
    return list(first.values())


def _may_be_noise(draw: Draw) -> bool:
    """A matrix that the data is multiplied by, or a mask on a weight, is none."""
    return draw.meets_data_in in ENTRY_BY_ENTRY


def _may_be_dropout(draw: Draw) -> bool:
    """Whether a draw that does not grow masks the data, and was not broadcast on purpose.

    Flax's attention draws a mask of the shape (1, 1, queries, keys), to share it over the batch.
    """
    is_mask = draw.calls[:1] == ("_bernoulli",) and draw.meets_data_in in ("mul", "select_n")
    return is_mask and draw.shape[:1] != (1,)


def _refuse(function: str, draws: Sequence[Draw], why: str) -> None:
    if draws:
        raise ValueError(
            f"{function}: the random numbers of the shape {draws[0].shape} at {draws[0].line} come "
            f"from a key that all examples share, so all would get the same. {why}. For each "
            "example to have its own, draw with the batch's shape, or pass the key to the "
            f"gradient as key=. {_TO_STAY_FIXED}"
        )
