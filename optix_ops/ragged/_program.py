"""A traced function as one flat list of equations, which can be run in parts."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.extend import core

from optix_ops._equations import bind

Known = dict[core.Var, Any]


def inlined(closed: core.ClosedJaxpr, args: Sequence[Any]) -> core.ClosedJaxpr:
    """The same program with its `jit` calls opened."""
    return jax.make_jaxpr(lambda *args: _call(closed, args))(*args)


def contains(jaxpr: core.Jaxpr, primitive: str) -> bool:
    """Whether the program uses the primitive, at any depth."""
    return any(eqn.primitive.name == primitive for eqn in jaxpr.eqns) or any(
        contains(inner, primitive) for inner in core.subjaxprs(jaxpr)
    )


def split(
    eqns: Sequence[core.JaxprEqn], sources: Iterable[core.Var]
) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
    """The equations that depend on `sources`, and the others."""
    reached, dependent, others = set(sources), [], []
    for eqn in eqns:
        if reached.isdisjoint(variables(eqn.invars)):
            others.append(eqn)
        else:
            dependent.append(eqn)
            reached.update(eqn.outvars)
    return dependent, others


def variables(atoms: Iterable[Any]) -> list[core.Var]:
    """The atoms that are not literals, each once."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, core.Var)))


def read(known: Known, atoms: Iterable[Any]) -> list[Any]:
    """The values of variables and literals."""
    return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]


def apply(eqn: core.JaxprEqn, args: Sequence[Any]) -> Sequence[Any]:
    """One equation's results."""
    if eqn.primitive is core.primitives.jit_p:
        return _call(eqn.params["jaxpr"], args)
    return bind(eqn, args)


def run(
    eqns: Iterable[core.JaxprEqn],
    known: Known,
    apply: Callable[[core.JaxprEqn, Sequence[Any]], Sequence[Any]] = apply,
) -> Known:
    """`known`, and all that the equations compute from it."""
    known = dict(known)
    for eqn in eqns:
        known.update(zip(eqn.outvars, apply(eqn, read(known, eqn.invars)), strict=True))
    return known


def _call(closed: core.ClosedJaxpr, args: Sequence[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *args], strict=True))
    return read(run(jaxpr.eqns, known), jaxpr.outvars)
