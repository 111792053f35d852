"""A model's forward pass as one flat list of equations, and a way to step through it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

# The parameter under which each kind of call keeps its body.
_BODIES = {
    "jit": "jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def trace(function: Callable[..., object], *args: Any) -> ClosedJaxpr:
    """The program of `function(*args)` with its calls inlined. It has no outputs."""

    def discard(*args: Any) -> None:
        function(*args)  # It may return anything, such as a model.

    nested = jax.make_jaxpr(discard)(*args)
    return jax.make_jaxpr(lambda *args: run(nested.jaxpr, nested.consts, args))(*args)


def bind(eqn: JaxprEqn, inputs: Sequence[Any]) -> Any:
    """The result of one equation."""
    with eqn.ctx.manager:
        return eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))


def run(
    jaxpr: Any,
    consts: Sequence[Any],
    args: Sequence[Any],
    evaluate: Callable[[JaxprEqn, list[Any]], Any] = bind,
) -> list[Any]:
    """The outputs of `jaxpr`, with each equation's result given by `evaluate(eqn, inputs)`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name in _BODIES:
            body = eqn.params[_BODIES[eqn.primitive.name]]
            if not isinstance(body, ClosedJaxpr):
                body = ClosedJaxpr(body, ())
            results = run(body.jaxpr, body.consts, inputs, evaluate)
        else:
            result = evaluate(eqn, inputs)
            results = result if eqn.primitive.multiple_results else [result]
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
