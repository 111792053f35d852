"""Data-dependent initialization.

1. Trace the forward pass on the merged weights, and open all its calls.
2. Find each chosen weight's product and bias in that program, with `_layers`.
3. Run the program once. At each such product, measure the result, set `g` and the bias, and go on
   with the corrected result, so that later layers see what they will see in training.

Parameters are known by their place among the program's arguments, where a pair counts as one.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from optix_ops import _jaxpr
from optix_ops._checks import check_function, is_traced, leaf_name
from optix_ops._dtypes import widen
from optix_ops._trees import PyTree, is_array
from optix_ops._weight_norm._layers import Bias, LayerFinder, LinearMap
from optix_ops._weight_norm._reparameterize import (
    WeightNormed,
    as_pair,
    in_form_of,
    is_pair,
    norm_axes,
    split_array,
    weight_norm,
)
from optix_ops._weight_norm._selection import Where, chosen_leaves
from optix_ops._weight_norm._split import merge_weight_norm

# An array, or a pair of them.
Parameter = PyTree

# The mean of equal numbers is rounded, which leaves them a deviation of a few times eps * |mean|.
# Up to this many times, a feature counts as constant: a generous margin, and 8e-6 in float32.
_ROUNDINGS = 64


class _Layer(NamedTuple):
    weight: int  # Its place among the parameters.
    product: LinearMap
    bias: Bias | None


def init_weight_norm(
    apply_fn: Callable[..., object],
    split: PyTree,
    /,
    *args: PyTree,
    where: Where = None,
    **kwargs: PyTree,
) -> PyTree:
    """Sets each `g` and bias so that, on one batch, pre-activations have mean 0 and variance 1.

    Layer after layer, with `t` the product of the layer's input and `v/|v|`:

        g = 1/std(t);   bias = -mean(t)/std(t)

    for each feature, over all examples and positions. The model is traced once, and
    needs no change: a layer is found as a weight that goes into one matrix product or
    convolution, and its bias as the parameter that is added to the result.

    A layer without a bias gets variance 1 and keeps its offset. Features that share an entry of
    `g` get variance 1 on average. A feature that is constant over the batch keeps its `g`.

    Args:
        apply_fn: The forward pass, called as `apply_fn(merge_weight_norm(split), *args,
            **kwargs)`. What it returns is ignored.
        split: Parameters from `split_weight_norm`, with `g` along the output features.
        *args: The rest of the forward pass's arguments, the batch among them.
        where: Which split weights to initialize, as in `split_weight_norm`. By default, all.
        **kwargs: Passed on to `apply_fn`.

    Returns:
        `split` with new values of `g` and new biases.

    Raises:
        ValueError: If a chosen weight is not that of such a layer (an embedding, a weight that
            is used twice or inside `scan`), or if the batch does not vary at a layer or is not
            finite. Under `jit` a bad batch cannot raise, and gives NaN.

    Example:
        >>> import jax.numpy as jnp, optix_ops as ox
        >>> def apply(params, x):
        ...     return x @ params["w"] + params["b"][None]
        >>> split = ox.split_weight_norm({"w": jnp.ones((1, 1)), "b": jnp.zeros(1)})
        >>> x = jnp.array([[1.0], [5.0]])
        >>> split = ox.init_weight_norm(apply, split, x)
        >>> apply(ox.merge_weight_norm(split), x).tolist()
        [[-1.0], [1.0]]

    References:
        Salimans and Kingma, Weight Normalization, NeurIPS 2016, section 3.
    """
    check_function("init_weight_norm", "apply_fn", apply_fn)
    with_paths, treedef = jax.tree.flatten_with_path(split, is_leaf=is_pair)
    leaves = [leaf for _, leaf in with_paths]
    if not any(map(is_pair, leaves)):
        raise ValueError(
            "init_weight_norm: the parameters hold no WeightNormed. Pass the result of "
            "split_weight_norm."
        )
    flags = chosen_leaves("init_weight_norm", split, where, lambda _, leaf: is_pair(leaf))
    places = [i for i, leaf in enumerate(leaves) if is_pair(leaf) or is_array(leaf)]

    def rebuild(arrays: Sequence[Parameter]) -> PyTree:
        new = dict(zip(places, arrays, strict=True))
        return jax.tree.unflatten(treedef, [new.get(i, leaf) for i, leaf in enumerate(leaves)])

    params = [as_pair(leaves[i]) if is_pair(leaves[i]) else leaves[i] for i in places]
    names = [leaf_name(with_paths[i][0]) for i in places]
    merged = jax.tree.leaves(merge_weight_norm(split), is_leaf=is_pair)
    program = _flat_program(
        lambda *arrays: apply_fn(rebuild(arrays), *args, **kwargs), *(merged[i] for i in places)
    )
    chosen = [n for n, i in enumerate(places) if flags[i] and is_pair(leaves[i])]
    layers = _find_layers(LayerFinder(program.jaxpr), params, names, chosen)

    changes = jax.jit(lambda *inputs: _initialized(program.jaxpr, layers, *inputs))(
        program.consts, params
    )
    # NaN spreads to all later layers, so it is the first that is named.
    for layer in sorted(layers, key=lambda layer: program.eqns.index(layer.product.route.end)):
        g = changes[layer.weight].g
        if not is_traced(g) and not np.isfinite(g).all():
            raise ValueError(
                f"init_weight_norm: the pre-activations of '{names[layer.weight]}' are not "
                "finite, or are the same for every example. Pass a batch of real data, with more "
                "than one example."
            )
    new = [changes.get(n, leaf) for n, leaf in enumerate(params)]
    pairs = zip(places, new, strict=True)
    return rebuild([in_form_of(leaves[i], x) if is_pair(x) else x for i, x in pairs])


def _flat_program(function: Callable[..., object], *args: jax.Array) -> ClosedJaxpr:
    """The program of `function(*args)` with all its calls opened. It has no outputs."""

    def discard(*args: jax.Array) -> None:
        function(*args)  # It may return anything, such as a model.

    return _jaxpr.inlined(jax.make_jaxpr(discard)(*args), set(_jaxpr.CallKind))


def _find_layers(
    finder: LayerFinder, params: list[Parameter], names: list[str], chosen: list[int]
) -> list[_Layer]:
    """The layer of each chosen weight. Raises if one has none that can be initialized."""
    if not chosen:
        raise ValueError(
            "init_weight_norm: where matches no split weight. Choose among "
            f"{[name for name, leaf in zip(names, params, strict=True) if is_pair(leaf)]}."
        )
    products = {n: finder.product(n, params[n].g.shape) for n in chosen}
    layers = [_Layer(n, found, finder.bias(found)) for n, found in products.items() if found]
    biases = {layer.bias.argument for layer in layers if layer.bias}
    for n, product in products.items():
        subject = f"init_weight_norm: '{names[n]}'"
        # A bias of rank 2 or more, as in attention layers, is split by default.
        if product is None and n not in biases:
            raise ValueError(
                f"{subject} {finder.describe_use(n)}, but must go into one matrix product or "
                "convolution with data, outside any loop. Leave it out with where."
            )
        if product and product.g_index is None:
            raise ValueError(
                f"{subject} has g of shape {params[n].g.shape}, which runs along the layer's "
                "inputs. Split it with its output features as feature_axes (mostly -1 in Flax "
                "and Haiku, 0 in Equinox), or leave it out with where."
            )
        if product and 0 in _jaxpr.shape_of(product.route.end.outvars[0]):
            raise ValueError(f"{subject} is given an empty batch. Pass more than one example.")
    _refuse_missed_biases(layers, names)
    return layers


def _refuse_missed_biases(layers: list[_Layer], names: list[str]) -> None:
    """Raises if a layer seems to have no bias, though the parameters' names say that it has."""
    biases = {layer.bias.argument for layer in layers if layer.bias}
    unclaimed = [name for n, name in enumerate(names) if n not in biases]
    for layer in layers:
        for name in unclaimed:
            if layer.bias is None and _is_named_as_bias(name, names[layer.weight]):
                raise ValueError(
                    f"init_weight_norm: '{name}' is shared, or is not added straight to the "
                    f"product of '{names[layer.weight]}', so it cannot centre that layer. Leave "
                    "the layer out with where."
                )


def _is_named_as_bias(name: str, weight_name: str) -> bool:
    """Whether the names differ in one key only, as `conv/bias/value` from `conv/kernel/value`."""
    keys, weight_keys = name.split("/"), weight_name.split("/")
    return len(keys) == len(weight_keys) and [
        key for key, other in zip(keys, weight_keys, strict=True) if key != other
    ] in (["b"], ["bias"])


def _initialized(
    jaxpr: Jaxpr, layers: list[_Layer], consts: list[jax.Array], params: list[Parameter]
) -> dict[int, Parameter]:
    """The new parameters by position, from one pass that corrects each layer as it comes to it."""
    by_eqn = {id(layer.product.route.end): layer for layer in layers}
    changes: dict[int, Parameter] = {}
    # For each layer: whether its input is one number, and whether all examples give the same.
    blanks: list[tuple[jax.Array, jax.Array]] = []

    def apply(eqn: JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if id(eqn) not in by_eqn:
            return _jaxpr.bind(eqn, inputs)
        weight, (route, data_axes, g_index), bias = by_eqn[id(eqn)]
        assert g_index is not None
        v, old_g = params[weight]

        def product_with(g: jax.Array) -> jax.Array:
            w = weight_norm(v, g)
            for step in route.steps:
                [w] = _jaxpr.bind(step, [w])
            operands = [w if i == route.operand else x for i, x in enumerate(inputs)]
            return _jaxpr.bind(eqn, operands)[0]

        t = widen(product_with(jnp.ones_like(old_g)))
        data = inputs[1 - route.operand]
        blanks.append((data.max() == data.min(), _repeats_one_example(t, data_axes)))
        g = _unit_variance(_flat(t.mean(data_axes)), _flat(t.var(data_axes)), g_index, old_g)
        changes[weight] = WeightNormed(v, g)
        # Not g*t: in half precision the model's weights round differently, which moves the mean.
        result = product_with(g)
        if bias is None:
            return [result]
        shift = -widen(result).mean(data_axes, keepdims=True)
        changes[bias.argument] = _with_entries(params[bias.argument], bias.entries, shift)
        return [result + shift.astype(result.dtype)]

    # The shift stands in for the bias, so the program's own addition must add nothing.
    biases = {layer.bias.argument for layer in layers if layer.bias}
    args = [
        jnp.zeros_like(x) if n in biases else x for n, x in enumerate(merge_weight_norm(params))
    ]
    _jaxpr.evaluate(jaxpr, consts, args, apply)
    # A blank batch still varies by position, from a convolution's padding or a table of positions.
    is_blank = blanks[0][0] | jnp.stack([repeats for _, repeats in blanks]).all()
    for layer in layers:
        v, g = changes[layer.weight]
        changes[layer.weight] = WeightNormed(v, jnp.where(is_blank, jnp.nan, g))
    return changes


def _repeats_one_example(t: jax.Array, data_axes: tuple[int, ...]) -> jax.Array:
    """The examples are taken to lie along the first of `data_axes`."""
    if not data_axes or t.shape[data_axes[0]] == 1:
        return jnp.zeros((), bool)
    spread = t.std(data_axes[0]).max()
    return spread <= _ROUNDINGS * jnp.finfo(spread.dtype).eps * jnp.abs(t).max()


def _unit_variance(
    mean: jax.Array, variance: jax.Array, g_index: np.ndarray, old_g: jax.Array
) -> jax.Array:
    """The `g` that brings the features to variance 1, or NaN if none of them varies."""
    constant = jnp.sqrt(variance) <= _ROUNDINGS * jnp.finfo(variance.dtype).eps * jnp.abs(mean)
    total = jax.ops.segment_sum(jnp.where(constant, 0, variance), g_index, old_g.size)
    pooled = total / np.bincount(g_index).astype(total.dtype)
    g = jnp.where(pooled == 0, _flat(old_g), jax.lax.rsqrt(pooled))
    usable = ~constant.all() & jnp.isfinite(variance).all()
    return _like(old_g, jnp.where(usable, g, jnp.nan))


def _with_entries(bias: Parameter, index: np.ndarray, values: jax.Array) -> Parameter:
    """`bias` with `values` at these flat indices. A bias that was split is split anew."""
    if is_pair(bias):
        v, g = split_array(_with_entries(bias.v, index, values), norm_axes(bias.g))
        return WeightNormed(v, g.astype(bias.g.dtype))
    return _like(bias, _flat(bias).at[index].set(_flat(values).astype(bias.dtype)))


def _flat(x: jax.Array) -> jax.Array:
    """`x` as a vector on every device, since explicitly sharded arrays cannot be indexed freely."""
    sharding = jax.typeof(x).sharding
    if any(sharding.spec):
        x = jax.sharding.reshard(x, sharding.update(spec=jax.sharding.PartitionSpec()))
    return x.ravel()


def _like(old: jax.Array, flat: jax.Array) -> jax.Array:
    """`flat` with the shape, dtype and sharding of `old`."""
    return jnp.zeros_like(old) + flat.reshape(old.shape).astype(old.dtype)
