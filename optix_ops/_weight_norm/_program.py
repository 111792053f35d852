"""A model's forward pass as one flat list of equations, and a way to step through it."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from optix_ops._equations import bind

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


def run(
    jaxpr: Any,
    consts: Sequence[Any],
    args: Sequence[Any],
    evaluate: Callable[[JaxprEqn, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """The outputs of `jaxpr`, with each equation's results given by `evaluate(eqn, inputs)`."""
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else values[atom]

    for eqn in jaxpr.eqns:
        inputs = [read(atom) for atom in eqn.invars]
        results: Sequence[Any]
        if eqn.primitive.name in _BODIES:
            body = eqn.params[_BODIES[eqn.primitive.name]]
            if not isinstance(body, ClosedJaxpr):
                body = ClosedJaxpr(body, ())
            results = run(body.jaxpr, body.consts, inputs, evaluate)
        else:
            results = evaluate(eqn, inputs)
        values.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]
