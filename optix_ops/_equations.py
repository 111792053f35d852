"""Replays one equation of a traced program."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import JaxprEqn


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> Sequence[Any]:
    """The equation's results, one for each of its output variables."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]
