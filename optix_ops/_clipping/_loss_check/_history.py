"""Which operations to blame for an array's marks, and the user's lines that asked for them.

Examples are mixed in up to three steps, which may lie far apart in the user's code:

    negatives = jnp.roll(y, 1, 0)       rows are *moved*
    gap = x @ w - negatives             they *meet* in one entry
    loss = jnp.mean(gap ** 2)           that entry is *bent* by a step that is not linear
"""

import os
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._clipping._loss_check._marks import (
    MIXED,
    PER_COUNT,
    ROWS,
    TABLE,
    Entries,
    History,
    Marks,
    Site,
    has,
    has_several_rows,
    overall,
)

_MOVES = ("concatenate", "dynamic_slice", "gather", "pad", "rev", "slice", "sort", "split")
_OWN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def continued(site: Site, inputs: Sequence[Entries], result: Entries) -> History:
    """The history of `result`, which the operation at `site` made of `inputs`."""
    history = merged([*inputs, result])  # That of a choice has one already, from its branches.
    if not overall(result.marks) & TABLE:
        history = history._replace(table=None, read=None)
    elif history.read is None and not _is_table(result.marks):
        history = history._replace(read=site)
    if overall(result.marks) & MIXED:
        return history._replace(met=history.met or site, bent=history.bent or site)
    if has_several_rows(result.marks).any() or overall(result.marks) & PER_COUNT:
        return history._replace(met=history.met or site, bent=None)
    if site.eqn.primitive.name in _MOVES and history.moved is None:
        before = [_order_of_rows(x.marks) for x in inputs if overall(x.marks) & ROWS]
        if before and before[0] != _order_of_rows(result.marks):
            history = history._replace(moved=site)
    return history._replace(met=None, bent=None)


def merged(arrays: Sequence[Entries]) -> History:
    """The history of the array that has come furthest in mixing examples, and of any table."""
    histories = [x.history for x in arrays] or [History()]
    worst = max(histories, key=lambda x: (bool(x.bent), bool(x.met), bool(x.moved)))
    table = max(histories, key=lambda x: (bool(x.read), bool(x.table)))
    return worst._replace(table=table.table, read=table.read)


def _is_table(marks: Marks) -> bool:
    """Whether the array still has a table's rows apart, and nothing of the batch."""
    is_apart = overall(marks) & TABLE == TABLE and not ((marks & TABLE) == TABLE).any()
    return bool(is_apart and not has(marks, ROWS).any())


def _order_of_rows(marks: Marks) -> list[int]:
    rows = (marks & ROWS).ravel()
    return list(dict.fromkeys(rows[np.flatnonzero(rows)].tolist()))


class _Frame(NamedTuple):
    file: str
    line: int
    function: str


def described(site: Site) -> str:
    """Such as "mean (reduce_sum) in flax's _compute_stats, at train.py:12 (loss)"."""
    # The lines inside a function of JAX are those of whoever called it first, so they are left out.
    chain = [*site.around, site.eqn]
    chain = chain[: next((i + 1 for i, x in enumerate(chain) if _is_function_of_jax(x)), None)]
    # The innermost frame is first. Those of an equation may end where its program begins.
    stack = [x for eqn in chain[::-1] for x in getattr(eqn.source_info.traceback, "frames", ())]
    frames = [_Frame(x.file_name, x.line_num, x.function_name) for x in stack]
    outside = [x for x in frames if not x.file.startswith(_jaxpr.JAX_FOLDER)]
    words = _operation(site.eqn, chain[-1], frames[: frames.index(outside[0])] if outside else [])
    libraries = (sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"), _OWN_FOLDER)
    own = next((x for x in outside if not x.file.startswith(libraries)), None)
    if outside and outside[0] is not own:
        words += f" in {outside[0].function} of {outside[0].file}:{outside[0].line}"
        words += ", called" if own else ""
    return words + (f" at {own.file}:{own.line} ({own.function})" if own else "")


def _is_function_of_jax(eqn: core.JaxprEqn) -> bool:
    return any(_jaxpr.is_function_of_jax(eqn, x) for x in _jaxpr.inner_programs(eqn))


def _operation(eqn: core.JaxprEqn, caller: core.JaxprEqn, frames_in_jax: Sequence[_Frame]) -> str:
    """The function of JAX that was called, if it can be told, and the primitive."""
    primitive = eqn.primitive.name
    called = primitive if caller is eqn else caller.params["name"]
    if frames_in_jax and f"{os.sep}numpy{os.sep}" in frames_in_jax[-1].file:
        called = frames_in_jax[-1].function
    called = called.strip("_")
    return (
        primitive if called == primitive or not called.isidentifier() else f"{called} ({primitive})"
    )
