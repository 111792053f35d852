"""Finds dense and convolutional layers in a flat program, without knowing any framework.

A layer is a weight that goes into one product, and perhaps a bias that is added to the result.
Frameworks cast, transpose and reshape on the way. To see which entry ends up where, arrays of
indices are sent through the same steps.

For example, Equinox computes `x @ W.T + b` with `W` of shape (2, 3), and so `g` of shape (2, 1).
Each entry of `W` is labelled with the index of its `g`: [[0, 0, 0], [1, 1, 1]]. After the
transpose the labels are [[0, 1], [0, 1], [0, 1]], and the product sums over the first axis. All
that goes into feature 0 has the label 0, and likewise for 1, so `g_index` is [0, 1]. Had the labels
of one feature differed, no entry of `g` could scale that feature.
"""

import collections
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from optix_ops._jaxpr import shape_of

# The `params` of an equation: the options of its primitive, each of a type of its own.
Options = Mapping[str, Any]


class Route(NamedTuple):
    """Where a value goes: through `steps` that only move entries, then into `end`."""

    steps: list[JaxprEqn]
    end: JaxprEqn
    operand: int  # Which of the inputs of `end` it is.

    def carry(self, index: np.ndarray) -> np.ndarray:
        """`index`, laid out as the value is when it arrives."""
        for eqn in self.steps:
            index = _MOVES[eqn.primitive.name](index, eqn.params)
        return index


class LinearMap(NamedTuple):
    """The matrix product or convolution that a weight goes into."""

    route: Route  # From the weight to the product.
    data_axes: tuple[int, ...]  # The axes of the result that run over examples and positions.
    # For each feature, the flat index of the entry of g that scales it; None if several do.
    g_index: np.ndarray | None


class Bias(NamedTuple):
    """The bias that is added to a product."""

    argument: int  # Its place among the program's arguments.
    entries: np.ndarray  # For each feature, the flat index of its entry in the bias.


def _broadcast(x: np.ndarray, params: Options) -> np.ndarray:
    new_axes = set(range(len(params["shape"]))) - set(params["broadcast_dimensions"])
    return np.broadcast_to(np.expand_dims(x, tuple(new_axes)), params["shape"])


def _reshape(x: np.ndarray, params: Options) -> np.ndarray:
    order = params["dimensions"]
    return (x if order is None else x.transpose(order)).reshape(params["new_sizes"])


# The primitives that only move entries, each with what it does to an array of indices.
_MOVES: dict[str, Callable[[np.ndarray, Options], np.ndarray]] = {
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "rev": lambda x, params: np.flip(x, params["dimensions"]),
    "squeeze": lambda x, params: np.squeeze(x, params["dimensions"]),
    "transpose": lambda x, params: x.transpose(params["permutation"]),
    **dict.fromkeys(
        ("convert_element_type", "copy", "name", "reshard", "sharding_constraint", "stop_gradient"),
        lambda x, params: x,
    ),
}


class LayerFinder:
    """Answers questions about a flat program whose arguments are the parameters."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self._arguments = jaxpr.invars
        # For each variable, the equations that read it, and as which operand.
        self._uses: dict[Var, list[tuple[JaxprEqn, int]]] = collections.defaultdict(list)
        for eqn in jaxpr.eqns:
            for operand, atom in enumerate(eqn.invars):
                if not isinstance(atom, Literal):
                    self._uses[atom].append((eqn, operand))
        self._routes = [self._follow(var) for var in jaxpr.invars]

    def product(self, argument: int, g_shape: tuple[int, ...]) -> LinearMap | None:
        """The product of data with a weight, if that is the weight's only use."""
        route = self._routes[argument]
        if route is None or len(self._arguments_of(route.end)) > 1:
            return None
        axes = _feature_axes(route.end, route.operand)
        if axes is None:
            return None
        in_weight, in_result = axes
        weight_shape, shape = shape_of(self._arguments[argument]), shape_of(route.end.outvars[0])
        labels = route.carry(np.broadcast_to(_arange(g_shape), weight_shape))
        features = math.prod(shape[axis] for axis in in_result)
        by_feature = np.moveaxis(labels, in_weight, range(len(in_weight))).reshape(features, -1)
        has_one_label = (by_feature == by_feature[:, :1]).all()
        data_axes = tuple(axis for axis in range(len(shape)) if axis not in in_result)
        return LinearMap(route, data_axes, by_feature[:, 0] if has_one_label else None)

    def bias(self, product: LinearMap) -> Bias | None:
        """The parameter that adds one entry of its own to each feature, and does nothing else."""
        result = product.route.end.outvars[0]
        route = self._follow(result)
        if route is None or route.end.primitive.name != "add":
            return None
        shape = shape_of(result)
        one_row = tuple(1 if axis in product.data_axes else n for axis, n in enumerate(shape))
        for argument, bias_route in self._arguments_of(route.end):
            bias_shape = shape_of(self._arguments[argument])
            # At each place of the sum, which feature meets which entry of the candidate.
            features, entries = np.broadcast_arrays(
                route.carry(np.broadcast_to(_arange(one_row), shape)),
                bias_route.carry(_arange(bias_shape)),
            )
            index = np.zeros(math.prod(one_row), np.int32)
            index[features] = entries
            meets_one_entry = np.array_equal(index[features], entries)
            if meets_one_entry and len(set(index)) == len(index):
                return Bias(argument, index)
        return None

    def describe_use(self, argument: int) -> str:
        """What the program does with an argument, for an error message."""
        _, uses = self._walk(self._arguments[argument])
        if len(uses) == 1:
            return f"goes into {uses[0][0].primitive.name}"
        return f"is used {len(uses)} times"

    def _walk(self, var: Var) -> tuple[list[JaxprEqn], list[tuple[JaxprEqn, int]]]:
        """The moves that `var` goes through with no other use, and the uses after the last."""
        steps = []
        while len(uses := self._uses[var]) == 1 and uses[0][0].primitive.name in _MOVES:
            steps.append(uses[0][0])
            var = steps[-1].outvars[0]
        return steps, uses

    def _follow(self, var: Var) -> Route | None:
        steps, uses = self._walk(var)
        return Route(steps, *uses[0]) if len(uses) == 1 else None

    def _arguments_of(self, eqn: JaxprEqn) -> list[tuple[int, Route]]:
        """The parameters whose only use is `eqn`."""
        return [(i, route) for i, route in enumerate(self._routes) if route and route.end is eqn]


def _feature_axes(eqn: JaxprEqn, operand: int) -> tuple[list[int], list[int]] | None:
    """The axes of an operand that last into a product's result, and their places there."""
    if eqn.primitive.name == "conv_general_dilated" and operand == 1:
        numbers = eqn.params["dimension_numbers"]
        return [numbers.rhs_spec[0]], [numbers.out_spec[1]]
    if eqn.primitive.name != "dot_general":
        return None
    # The result has the batch axes, then the left operand's free axes, then the right's.
    contracted, batch = (list(pair[operand]) for pair in eqn.params["dimension_numbers"])
    free = [a for a in range(len(shape_of(eqn.invars[operand]))) if a not in contracted + batch]
    start = len(batch) if operand == 0 else len(shape_of(eqn.outvars[0])) - len(free)
    return batch + free, [*range(len(batch)), *range(start, start + len(free))]


def _arange(shape: tuple[int, ...]) -> np.ndarray:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
