"""The sparsity warm-up: which leaves are compressed at which step, and to how many entries."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from optix_ops._checks import as_python, check_integer, check_number, is_traced
from optix_ops._trees import is_array

# A Python number, or a tracer of one where `optax.inject_hyperparams` has made it so. The code
# tells them apart with `is_traced`, which a type checker cannot follow.
Setting: TypeAlias = Any


class Stage(NamedTuple):
    first_step: Setting
    sparsity: Setting  # None before compression begins.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The stages in order, the first compressed step, and the size of the smallest such leaf."""

    stages: tuple[Stage, ...]
    begin: Setting
    min_size: Setting

    @classmethod
    def parse(
        cls,
        function: str,
        sparsity: Setting,
        rampup_begin_step: Setting,
        rampup_steps: Setting,
        min_size: Setting,
    ) -> "Schedule":
        """From the arguments of the public functions."""
        several = isinstance(sparsity, list | tuple) or np.ndim(sparsity) == 1
        levels = [as_python(level) for level in (sparsity if several else [sparsity])]
        begin, steps, min_size = map(as_python, (rampup_begin_step, rampup_steps, min_size))
        if not levels:
            raise ValueError(f"{function}: sparsity needs at least one value, got {sparsity!r}.")
        if is_array(sparsity) and sparsity.dtype in (jnp.bfloat16, jnp.float16):
            raise TypeError(
                f"{function}: sparsity is in {sparsity.dtype}, which is too coarse to say how many "
                "entries to send. Under optax.inject_hyperparams, list 'sparsity' in static_args, "
                "or pass hyperparam_dtype=jnp.float32."
            )
        for level in levels:
            check_number(function, "sparsity", level, at_least=0, below=1)
        for name, value, least in (
            ("rampup_begin_step", begin, 0),
            ("rampup_steps", steps, 1),
            ("min_size", min_size, 0),
        ):
            if not is_traced(value):
                check_integer(function, name, value, at_least=least)

        stages = [Stage(0, None)]
        for i, level in enumerate(levels):
            # Level i starts at the first t with (t - begin)*len(levels) // steps >= i, so the
            # division rounds up: 3 levels in 10 steps start 0, 4 and 7 steps after `begin`.
            # However short the warm-up, each level has a step.
            delay = -(-i * steps // len(levels))
            stage = Stage(begin + (jnp.maximum if is_traced(delay) else max)(delay, i), level)
            if not is_traced(stage.first_step) and stage.first_step == stages[-1].first_step:
                stages.pop()  # It lasts for no step, so it need not be compiled.
            stages.append(stage)
        return cls(tuple(stages), begin, min_size)

    @property
    def fixes_sizes(self) -> bool:
        """Whether the size of every message is known when the step is compiled."""
        return not any(map(is_traced, (self.min_size, *(s.sparsity for s in self.stages))))

    def stage_index(self, step: jax.Array) -> jax.Array:
        return (step >= jnp.array([s.first_step for s in self.stages[1:]], jnp.int32)).sum()

    def may_compress(self, size: int) -> bool:
        return size > 0 and (is_traced(self.min_size) or size >= self.min_size)


def entries_sent(sizes: Sequence[int], sparsity: Setting) -> Setting:
    """The `k` of each leaf: a tuple, or an array if `sparsity` is traced."""
    if sparsity is None:
        return tuple(sizes)
    if is_traced(sparsity):
        n = jnp.array(sizes, jnp.int32)
        return jnp.clip(jnp.round(n * (1 - sparsity.astype(float))).astype(jnp.int32), 1, n)
    return tuple(max(1, round(n * (1 - sparsity))) for n in sizes)
