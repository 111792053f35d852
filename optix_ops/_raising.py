"""Raises an error from inside a compiled program, where that is safe.

That takes a call back to Python. It suits one CPU, where the error surfaces at the call, before the
user's variables are replaced. It does not suit the others: on several devices the ones that did not
raise would wait for ever, an accelerator would have to wait for the host at each step, `jax.export`
cannot hold a callback, and arguments that were donated would be lost. Which of these a program is
for is known only when it is lowered. So this is a primitive, which elsewhere lowers to nothing.
"""

import functools
from collections.abc import Sequence

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import ir
from jax.interpreters import batching, mlir

# How an argument of a lowered program says that it is donated.
_DONATION_MARKS = "tf.aliasing_output", "jax.buffer_donor"


def raise_if(flag: jax.Array, message: str) -> jax.Array:
    """`flag`, unless it is true and a `ValueError` can be raised. The result must be used."""
    return _raise_if_p.bind(flag, message=message)


def can_call_back(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program that is being lowered for a CPU may raise."""
    module = context.module_context
    # Under `shard_map` the context is of another kind, which does not count devices.
    is_on_one_device = getattr(module.axis_context, "num_devices", None) == 1
    is_exported = module.lowering_parameters.for_export
    is_kept = is_exported or _callback_would_cost_the_cache()
    return is_on_one_device and not is_kept and not _donates(module.module)


def _callback_would_cost_the_cache() -> bool:
    """Before jax 0.11, the persistent compilation cache leaves out a program that has one."""
    options = jax.config.values
    is_on = options["jax_compilation_cache_dir"] and options["jax_enable_compilation_cache"]
    return bool(is_on) and jax.__version_info__ < (0, 11)


def _donates(module: ir.Module) -> bool:
    functions = [op.attributes for op in module.body.operations]
    arguments = " ".join(str(x["arg_attrs"]) for x in functions if "arg_attrs" in x)
    return any(mark in arguments for mark in _DONATION_MARKS)


def _raise_now(flag: jax.Array, *, message: str) -> jax.Array:
    if np.any(flag):
        raise ValueError(message)
    return flag


def _lower_for_cpu(
    context: mlir.LoweringRuleContext, flag: ir.Value, *, message: str
) -> Sequence[ir.Value]:
    def call_back(flag: jax.Array) -> jax.Array:
        return jax.pure_callback(functools.partial(_raise_now, message=message), flag, flag)

    def if_set(flag: jax.Array) -> jax.Array:
        return jax.lax.cond(flag.any(), call_back, lambda flag: flag, flag)

    if not can_call_back(context):
        return [flag]
    return mlir.lower_fun(if_set, multiple_results=False)(context, flag)


_raise_if_p = core.Primitive("raise_if")
_raise_if_p.def_impl(_raise_now)
_raise_if_p.def_abstract_eval(lambda flag, message: flag)
mlir.register_lowering(_raise_if_p, lambda _, flag, message: [flag])
mlir.register_lowering(_raise_if_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_raise_if_p] = lambda flags, axes, message: (
    raise_if(flags[0], message),
    axes[0],
)
