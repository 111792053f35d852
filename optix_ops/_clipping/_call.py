"""One call of a clipped gradient, sorted into what each row has and what all rows share."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.typing import ArrayLike

from optix_ops._clipped import FrozenLeaf
from optix_ops._clipping import _stacks
from optix_ops._clipping._batch import Batch, message_of, rows_of
from optix_ops._clipping._masks import parse_mask
from optix_ops._clipping._models import Parts
from optix_ops._clipping._private import check_public
from optix_ops._documents import count_examples
from optix_ops._draws._own import (
    folded,
    is_typed_key,
    may_be_key,
    may_be_raw_key,
    repeated,
    used_as_keys,
)
from optix_ops._trees import PyTree, check_has_weights, is_array, is_weight, take

# (params, batch, *args, **kwargs) -> a number, or a number and anything else
LossFn = Callable[..., PyTree]


class Shared(NamedTuple):
    """The arrays that all examples see: those that get a gradient, and the others."""

    weights: list[jax.Array]
    constants: list[jax.Array]


# (the shared arrays, a batch, its key or None) -> what the loss returns
Apply = Callable[[Shared, PyTree, jax.Array | None], PyTree]


class Examples(NamedTuple):
    """What differs between examples: all of a batch's with a leading axis, or one's without.

    Attributes:
      data: the user's pytree, with a `Stack` for each `Ragged`.
      identity: for a `Batch`, the words to fold into every key.
      key: for any other batch, the example's part of `key=`, if that was given.
      rows: if an example is a person, which of their rows are real. `data` then has that axis too.
    """

    data: PyTree
    identity: jax.Array | None = None
    key: jax.Array | None = None
    rows: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """The arguments of `grad(params, batch, *args, mask=, key=, **kwargs)`, checked.

    Attributes:
      weights: the tree that the gradient will have, with `None` for leaves that get none.
      message: for a `Batch`, the sum of its rows' parts.
      apply: the user's loss, as a function of the shared arrays, a batch and its key.
      fixed_parameters: how many of the first `shared.constants` belong to the parameters.
      data_set_rows: for a `Batch`, how many rows the whole data set has.
      real_share: the share of the rows that are real, on average over the steps.
      are_all_real: whether there is no `Batch` and no `mask=`, so that there is nothing to skip.
      frozen: the arrays that `wrt=` leaves without a gradient.
      keys: the positions in `shared.constants` of the keys that each example folds.
      fetch: while the examples are documents that lie outside their rows, what brings them in.
      rows: if the loss cannot take documents at their size, the rows that it gets of them.
    """

    weights: PyTree
    shared: Shared
    examples: Examples
    mask: jax.Array
    message: jax.Array | None
    apply: Apply
    fixed_parameters: int
    data_set_rows: int | None
    real_share: float
    are_all_real: bool
    frozen: tuple[FrozenLeaf, ...]
    keys: Sequence[int] = ()
    fetch: _stacks.Fetch | None = None
    rows: int | None = None

    @classmethod
    def parse(
        cls,
        function: str,
        loss_fn: LossFn,
        params: Parts,
        batch: PyTree,
        args: Sequence[PyTree],
        kwargs: Mapping[str, PyTree],
        mask: ArrayLike | None,
        key: jax.Array | None,
    ) -> "Call":
        model = params.trained, params.fixed
        check_public(function, params=model, batch=batch, args=args, kwargs=kwargs, mask=mask)
        _check_arguments(function, batch, args, kwargs, mask)
        if key is not None and not (is_array(key) and may_be_key(key)):
            raise TypeError(
                f"{function}: key must be a JAX key, such as jax.random.key(0), got {key!r}."
            )
        are_all_real = mask is None and not isinstance(batch, Batch)
        if isinstance(batch, Batch):
            rows = rows_of(function, batch)
            examples, mask = Examples(rows.data, rows.identity), rows.mask
            if rows.mask.ndim == 2:
                examples, mask = examples._replace(rows=rows.mask), rows.mask.any(1)
            message, (data_set_rows, real_share) = message_of(batch), rows.sampling
            kwargs = kwargs if key is None else {**kwargs, "key": key}
        else:
            size = count_examples(function, batch)
            data = _stacks.with_stacks(function, batch)
            examples = Examples(data, key=None if key is None else jax.random.split(key, size))
            mask, message = parse_mask(function, mask, size), None
            data_set_rows, real_share = None, 1.0
        check_has_weights(function, params.trained)
        shared, apply = _on_arrays(loss_fn, params, args, kwargs)
        weights, examples = take(params.trained, is_weight)[0], jax.tree.map(jnp.asarray, examples)
        fixed = sum(map(is_array, jax.tree.leaves(model))) - len(shared.weights)
        mask = jnp.asarray(mask)
        facts = fixed, data_set_rows, real_share, are_all_real, params.frozen
        call = cls(weights, shared, examples, mask, message, apply, *facts)
        return call if message is None else dataclasses.replace(call, keys=call._find_keys())

    def loss_of(self, shared: Shared, example: Examples, copies: int = 1) -> PyTree:
        """What the loss returns for one example, which it gets as a batch of one or of copies."""
        constants = list(shared.constants)
        for i in self.keys:
            assert example.identity is not None
            constants[i] = folded(constants[i], example.identity)
        batch = repeated(self.batch_of(example), copies)
        return self.apply(Shared(shared.weights, constants), batch, example.key)

    def batch_of(self, example: Examples) -> PyTree:
        """The data of one example as a batch of one, with its documents brought in."""
        data = self.fetch(example.data) if self.fetch else example.data
        batch = jax.tree.map(lambda x: x[None], data)
        return _stacks.resized(batch, self.rows) if self.rows else batch

    def trace(self, shared: Shared, examples: Examples, size: int) -> core.Jaxpr:
        """The loss's program on a batch of `size` rows, with the constants as its inputs."""

        def run(constants: list[jax.Array]) -> None:
            key = None if examples.key is None else examples.key[0]
            self.apply(Shared(shared.weights, constants), _zeros(examples, size), key)

        return jax.make_jaxpr(run)(shared.constants).jaxpr

    def blank(self, size: int) -> PyTree:
        """The types of a batch of `size` rows, to trace `apply` on. No data has decided them."""
        types, tree = jax.make_jaxpr(lambda: _zeros(self.examples, size), return_shape=True)()
        return jax.tree.unflatten(jax.tree.structure(tree), types.out_avals)

    def _find_keys(self) -> list[int]:
        constants = self.shared.constants
        keys = [i for i, x in enumerate(constants) if is_typed_key(x)]
        if raw := [i for i, x in enumerate(constants) if may_be_raw_key(x)]:
            is_key = used_as_keys(self.trace(self.shared, self.examples, 1))
            keys += [i for i in raw if is_key[i]]
        return keys


def _zeros(examples: Examples, size: int) -> PyTree:
    """A batch of `size` rows of zeros."""

    def zeros(x: jax.Array) -> jax.Array:
        return jnp.zeros_like(x, shape=(size, *x.shape[1 if examples.rows is None else 2 :]))

    return _stacks.at_smallest_size(jax.tree.map(zeros, examples.data))


def _on_arrays(
    loss_fn: LossFn, params: Parts, args: Sequence[PyTree], kwargs: Mapping[str, PyTree]
) -> tuple[Shared, Apply]:
    """The arrays among the arguments, and the loss as a function of them.

    Other leaves, such as `train=True`, stay Python values. The arguments are put together again
    inside the loss, since NNX lets an object be changed only under the trace that made it.
    """
    leaves, structure = jax.tree.flatten((params.trained, params.fixed, args, kwargs))
    trained = len(jax.tree.leaves(params.trained))
    weights = [i for i, x in enumerate(leaves[:trained]) if is_weight(x)]
    constants = [
        i for i, x in enumerate(leaves) if is_array(x) and (i >= trained or not is_weight(x))
    ]

    def apply(shared: Shared, batch: PyTree, key: jax.Array | None) -> PyTree:
        arrays = dict(zip(weights + constants, shared.weights + shared.constants, strict=True))
        filled = (arrays.get(i, x) for i, x in enumerate(leaves))
        trained, fixed, args, kwargs = jax.tree.unflatten(structure, filled)
        own_key = {} if key is None else {"key": key}
        batch = _stacks.with_raggeds(batch)
        return loss_fn(params.join(trained, fixed), batch, *args, **kwargs, **own_key)

    return Shared([leaves[i] for i in weights], [leaves[i] for i in constants]), apply


def _check_arguments(
    function: str,
    batch: PyTree,
    args: Sequence[PyTree],
    kwargs: Mapping[str, PyTree],
    mask: ArrayLike | None,
) -> None:
    others = (args, kwargs) if isinstance(batch, Batch) else (batch, args, kwargs)
    if any(isinstance(x, Batch) for x in jax.tree.leaves(others, lambda x: isinstance(x, Batch))):
        raise TypeError(
            f"{function}: a Batch must be the second argument, by itself, and only once. To add "
            "arrays to it, load them with the data or make them with batch.map(f)."
        )
    if isinstance(batch, Batch) and mask is not None:
        raise TypeError(
            f"{function}: a Batch brings its own mask, which cannot be changed. Leave mask= out, "
            "and weigh examples inside the loss."
        )
