"""The one place that knows how JAX spells a call. It opens, walks and replays traced programs.

A call is an equation that stands for another program, its body. JAX has two spellings:

    c = remat2[jaxpr={ ... }] a b                      # A primitive for each kind of call.
    c = call_hi_primitive[_prim=RematTraced(...)] a b  # With jax_remat3, jax_custom_vjp3, ...

In the second, which JAX calls hijax, the body is hidden in an object. JAX's own `jaxprs_in_params`
does not look there, so use `inner_programs` instead. The body of such an object is found by tracing
what JAX would compile for it, which works for kinds that this file has never heard of.
"""

import enum
import functools
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.extend import core

# An operand of an equation.
Atom = core.Var | core.Literal
# The arrays that variables have so far.
Known = dict[core.Var, jax.Array]
# Gives an equation's results from its inputs.
Apply = Callable[[core.JaxprEqn, Sequence[jax.Array]], Sequence[jax.Array]]
# (a program's number in its equation, the program, its inputs) -> its outputs
RunInner = Callable[[int, core.ClosedJaxpr, Sequence[jax.Array]], list[jax.Array]]
# What `jax.make_jaxpr(..., return_shape=True)` gives: a program, and the tree of its results.
Traced = tuple[core.ClosedJaxpr, Any]
T = TypeVar("T")

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# The primitives that turn a key, which is their first operand, into random numbers.
DRAWS = ("random_bits", "raw_bits", "random_gamma", "random_poisson")


class CallKind(enum.Enum):
    """The kinds of call. To put the body in a call's place keeps its values, and loses the rest."""

    PLAIN = enum.auto()  # Such as `jax.jit`.
    REMAT = enum.auto()  # Says what a gradient stores: `jax.checkpoint` and `checkpoint_name`.
    CUSTOM_JVP = enum.auto()
    CUSTOM_VJP = enum.auto()
    OTHER = enum.auto()  # Any other hijax operation. It has rules of its own for `grad` and `vmap`.


# By primitive: the kind of call, and the parameter that holds the body.
_PRIMITIVES = {
    "jit": (CallKind.PLAIN, "jaxpr"),
    "closed_call": (CallKind.PLAIN, "call_jaxpr"),
    "eval_jaxpr": (CallKind.PLAIN, "call_jaxpr"),
    "remat2": (CallKind.REMAT, "jaxpr"),
    "custom_jvp_call": (CallKind.CUSTOM_JVP, "call_jaxpr"),
    "custom_vjp_call": (CallKind.CUSTOM_VJP, "call_jaxpr"),
}
# By the class of a hijax object.
_HIJAX_CLASSES = {
    "RematTraced": CallKind.REMAT,
    "CheckpointName": CallKind.REMAT,
    "CustomJVPTraced": CallKind.CUSTOM_JVP,
    "CustomVJPTraced": CallKind.CUSTOM_VJP,
}


def shape_of(atom: Atom) -> tuple[int, ...]:
    """A value that is no array, such as a token, has the shape of a number."""
    return getattr(atom.aval, "shape", ())


def kind_of_call(eqn: core.JaxprEqn) -> CallKind | None:
    """The kind of call that `eqn` is, if it is one. Loops and branches are not."""
    if eqn.primitive.name in _PRIMITIVES:
        return _PRIMITIVES[eqn.primitive.name][0]
    hijax_class = _hijax_class(eqn)
    if hijax_class is None:
        return None
    if hijax_class.__name__ in _HIJAX_CLASSES:
        return _HIJAX_CLASSES[hijax_class.__name__]
    # An operation on a hijax type reads the fields of real values, so it has no body to trace.
    has_hijax_type = any(atom.aval.is_high for atom in [*eqn.invars, *eqn.outvars])
    return None if has_hijax_type else CallKind.OTHER


def open_body(primitive: str, params: Mapping[str, Any]) -> core.ClosedJaxpr | None:
    """The body of a call in the first spelling, and `None` for any other operation."""
    if primitive not in _PRIMITIVES:
        return None
    program = params[_PRIMITIVES[primitive][1]]
    return program if isinstance(program, core.ClosedJaxpr) else core.ClosedJaxpr(program, ())


def holds_program(primitive: str, params: Mapping[str, Any]) -> bool:
    """Whether an operation is a call in either spelling, a loop, a choice or the like."""
    return primitive == "call_hi_primitive" or any(core.jaxprs_in_params(params))


def body(call: core.JaxprEqn) -> core.ClosedJaxpr:
    """The program that a call runs, with the call's inputs and outputs."""
    if program := open_body(call.primitive.name, call.params):
        return program

    def expand(*inputs: jax.Array) -> Sequence[jax.Array]:
        return call.primitive.to_lojax(*inputs, **call.params)

    with call.ctx.manager:
        # The call may have been found inside a `shard_map`, whose axes it can name.
        mesh = jax.sharding.get_abstract_mesh()
        axes = [(name, mesh.shape[name]) for name in mesh.manual_axes]
        return jax.make_jaxpr(expand, axis_env=axes)(*(atom.aval for atom in call.invars))


def is_function_of_jax(call: core.JaxprEqn, program: core.Jaxpr) -> bool:
    """Whether `program` is one of JAX's jitted functions, such as `jnp.roll`, and `call` calls it.

    The lines in such a program are those of whoever happened to call it first.
    """
    file = program.debug_info.func_filename or ""
    return call.primitive.name == "jit" and file.startswith(JAX_FOLDER)


def needs_barrier(call: core.JaxprEqn) -> bool:
    """Whether the call repeats earlier work on purpose, which XLA must not merge with that work.

    That is a `jax.checkpoint` in a gradient. Under hijax the barrier is an equation of its own.
    """
    params = call.params
    return call.primitive.name == "remat2" and params["differentiated"] and params["prevent_cse"]


def has_users_batching_rule(eqn: core.JaxprEqn) -> bool:
    """Whether what `jax.vmap` makes of `eqn` is decided by code from outside JAX."""
    if hijax_class := _hijax_class(eqn):
        return not hijax_class.__module__.startswith("jax.")
    return eqn.primitive.name == "custom_vmap_call"


def _hijax_class(eqn: core.JaxprEqn) -> type | None:
    if eqn.primitive.name != "call_hi_primitive":
        return None
    operation = eqn.params["_prim"]
    while type(operation).__name__ == "VmapOf":  # What `jax.vmap` leaves around an operation.
        operation = operation.prim
    return type(operation)


def inner_programs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
    """The body of a call or a loop, or the branches of a choice."""
    return [body(eqn).jaxpr] if kind_of_call(eqn) else list(core.jaxprs_in_params(eqn.params))


def with_inner(equations: Sequence[core.JaxprEqn]) -> Iterator[core.JaxprEqn]:
    """The equations, and those in the calls, loops and branches among them, to any depth."""
    for eqn in equations:
        yield eqn
        for inner in inner_programs(eqn):
            yield from with_inner(inner.eqns)


def loop_parts(
    loop: core.JaxprEqn, operands: Sequence[T]
) -> tuple[core.ClosedJaxpr, list[T], list[T], list[T]]:
    """The body of a `scan` or a `while`, and the operands that it gets: fixed, carried, sliced."""
    if loop.primitive.name == "while":  # Its first operands are for the condition alone.
        program, start = loop.params["body_jaxpr"], loop.params["cond_nconsts"]
        whole, carried = len(operands), len(loop.outvars)
    else:
        # JAX versions spell the counts differently, but only sliced operands lose an axis.
        program, start = loop.params["jaxpr"], 0
        whole = count_unsliced(map(shape_of, loop.invars), program.jaxpr.invars)
        carried = count_unsliced(map(shape_of, loop.outvars), program.jaxpr.outvars)
    fixed, each = whole - carried, list(operands)
    return program, each[start:fixed], each[fixed:whole], each[whole:]


def count_unsliced(outer: Iterable[tuple[int, ...]], inner: Sequence[Atom]) -> int:
    """How many of a scan's operands have the same shape outside the body as inside."""
    return sum(shape == shape_of(atom) for shape, atom in zip(outer, inner, strict=True))


def can_rebuild(eqn: core.JaxprEqn) -> bool:
    return eqn.primitive.name in ("scan", "while", "cond") or kind_of_call(eqn) is not None


def rebuilt(
    eqn: core.JaxprEqn,
    inputs: Sequence[jax.Array],
    run_inner: RunInner,
    start_carry: Callable[[list[jax.Array]], list[jax.Array]],
) -> Sequence[jax.Array]:
    """The results of a call, a loop or a choice, with `run_inner` running its body or branches.

    A call is opened, and so loses its rules for derivatives.
    """
    params = eqn.params
    if kind_of_call(eqn):
        if needs_barrier(eqn):
            inputs = jax.lax.optimization_barrier(inputs)
        return run_inner(0, body(eqn), inputs)
    if eqn.primitive.name == "cond":
        branches = [functools.partial(run_inner, *pair) for pair in enumerate(params["branches"])]
        return jax.lax.switch(inputs[0], branches, inputs[1:])
    program, fixed, carried, sliced = loop_parts(eqn, inputs)

    def step(
        carry: list[jax.Array], slices: list[jax.Array]
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        results = run_inner(0, program, fixed + carry + slices)
        return results[: len(carry)], results[len(carry) :]

    if eqn.primitive.name == "scan":
        options = {name: params[name] for name in ("length", "reverse", "unroll")}
        last, stacked = jax.lax.scan(step, start_carry(carried), sliced, **options)
        return last + stacked

    def goes_on(carry: list[jax.Array]) -> jax.Array:
        [flag] = run_inner(1, params["cond_jaxpr"], [*inputs[: params["cond_nconsts"]], *carry])
        return flag

    def next_carry(carry: list[jax.Array]) -> list[jax.Array]:
        # `jax.vmap` leaves a flag for each of its rows, and a row that is done stays as it is.
        flags, new = goes_on(carry), step(carry, [])[0]
        if not flags.ndim:
            return new
        axes = range(flags.ndim)
        return [
            jax.lax.select(jax.lax.broadcast_in_dim(flags, x.shape, axes), x, old)
            for x, old in zip(new, carry, strict=True)
        ]

    return jax.lax.while_loop(lambda carry: goes_on(carry).any(), next_carry, start_carry(carried))


def bind(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
    """The equation's results, one for each of its output variables."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(eqn.params))
    return results if eqn.primitive.multiple_results else [results]


def read(known: Mapping[core.Var, jax.Array], atoms: Iterable[Atom]) -> list[jax.Array]:
    """The values of variables and literals."""
    return [atom.val if isinstance(atom, core.Literal) else known[atom] for atom in atoms]


def run(equations: Iterable[core.JaxprEqn], known: Known, apply: Apply = bind) -> Known:
    """`known`, and all that the equations compute from it."""
    known = dict(known)
    for eqn in equations:
        known.update(zip(eqn.outvars, apply(eqn, read(known, eqn.invars)), strict=True))
    return known


def evaluate(
    jaxpr: core.Jaxpr, consts: Sequence[jax.Array], args: Sequence[jax.Array], apply: Apply = bind
) -> list[jax.Array]:
    """The outputs of a whole program."""
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *args], strict=True))
    return read(run(jaxpr.eqns, known, apply), jaxpr.outvars)


def inlined(program: core.ClosedJaxpr, kinds: Collection[CallKind]) -> core.ClosedJaxpr:
    """The same program with bodies in place of these kinds of call, outside loops and branches."""

    def apply(eqn: core.JaxprEqn, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if kind_of_call(eqn) not in kinds:
            return bind(eqn, inputs)
        if needs_barrier(eqn):
            inputs = jax.lax.optimization_barrier(inputs)
        return opened(body(eqn), inputs)

    def opened(closed: core.ClosedJaxpr, inputs: Sequence[jax.Array]) -> list[jax.Array]:
        return evaluate(closed.jaxpr, closed.consts, inputs, apply)

    return jax.make_jaxpr(lambda *inputs: opened(program, inputs))(*program.in_avals)
