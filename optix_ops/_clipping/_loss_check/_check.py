"""Traces the loss on a few sizes of batch, and concludes from the marks of its value."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from optix_ops._clipping import _stacks
from optix_ops._clipping._call import Call, Shared
from optix_ops._clipping._loss_check import _messages, _values
from optix_ops._clipping._loss_check._history import merged
from optix_ops._clipping._loss_check._layout import placed
from optix_ops._clipping._loss_check._marks import (
    GIVEN,
    LOST,
    MIXED,
    NOTHING,
    TABLE,
    Entries,
    History,
    overall,
    uniform,
)
from optix_ops._clipping._loss_check._walk import Walk
from optix_ops._trees import PyTree

# A model may have an axis that one of these divides, and which passes for the batch's, but hardly
# for two. So a loss is refused only after two traces. The third stands in for the real size.
_SIZES = (17, 19, 13)


class _Finding(NamedTuple):
    """The marks of all entries of the loss together, and their history if it was asked for."""

    mark: np.int32
    history: History


def check_loss(function: str, call: Call, has_aux: bool) -> None:
    """Raises if the loss mixes its examples, or reads others than those of the batch."""
    tables = {call.data_set_rows or 1} - {1}
    first, second, *_ = (size for size in _SIZES if size != len(call.mask))
    if (trace := _Trace.of(call, has_aux, first)) is None:
        _check_loss_of_one_example(function, call, has_aux, tables)
        return
    mark = trace.follow(tables).mark
    if mark & TABLE:
        raise ValueError(_messages.of_table(function, trace.follow(tables, explains=True).history))
    if mark & (MIXED | LOST) and (trace := _Trace.of(call, has_aux, second)):
        finding = trace.follow(tables, explains=True)
        if finding.mark & MIXED:
            raise ValueError(_messages.of_mixing(function, finding.history))


def _check_loss_of_one_example(function: str, call: Call, has_aux: bool, tables: set[int]) -> None:
    """A loss that fails on 17 rows has none to mix. But it may fail for the labels of all.

    In `grad(params, x, y)`, each example of `x` is broadcast against the whole of `y`. Such a loss
    works on one row and on the real number of rows, and on no other.
    """
    rows = len(call.mask)
    if (trace := _Trace.of(call, has_aux, 1)) is None:
        return
    for suspects, message in (tables, _messages.of_table), ({rows} - {1}, _messages.of_labels):
        is_read = suspects and trace.follow(suspects).mark & TABLE
        if is_read and (suspects is tables or _Trace.of(call, has_aux, rows)):
            raise ValueError(message(function, trace.follow(suspects, explains=True).history))


@dataclasses.dataclass(frozen=True)
class _Trace:
    """The loss's program on `size` rows.

    Its inputs are the weights, the constants at the positions `suspects`, `batch`, and any keys.
    Suspects may be tables, and are traced so that what NumPy would make of them is in the program.
    """

    call: Call
    size: int
    suspects: list[int]
    batch: PyTree
    program: core.ClosedJaxpr

    @classmethod
    def of(cls, call: Call, has_aux: bool, size: int) -> "_Trace | None":
        weights, constants = call.shared
        rows = (call.data_set_rows,), (len(call.mask),)
        suspects = [i for i, x in enumerate(constants) if x.shape[:1] in rows]

        def loss(traced: Shared, batch: PyTree, keys: jax.Array | None) -> PyTree:
            replaced = dict(zip(suspects, traced.constants, strict=True))
            shared = Shared(traced.weights, [replaced.get(i, x) for i, x in enumerate(constants)])
            result = call.apply(shared, batch, None if keys is None else keys[0])
            return result[0] if has_aux else result

        traced, batch = Shared(weights, [constants[i] for i in suspects]), call.blank(size)
        try:
            program = jax.make_jaxpr(loss)(traced, batch, call.examples.key)
        except Exception:  # A loss need only work on one example.
            return None
        return cls(call, size, suspects, batch, program)

    def follow(self, table_rows: set[int], explains: bool = False) -> _Finding:
        walk, call = Walk(self.size, table_rows, explains), self.call
        inputs = [_values.of_type(jax.typeof(x)) for x in call.shared.weights]
        for i in self.suspects:
            x, is_exempt = call.shared.constants[i], i < call.fixed_parameters or i in call.keys
            inputs.append(_values.of_type(jax.typeof(x)) if is_exempt else walk.shared(x))
        inputs += _of_batch(self.batch)
        inputs += [_values.of_type(jax.typeof(x)) for x in jax.tree.leaves(call.examples.key)]
        losses = walk.program(self.program, inputs)
        mark = np.bitwise_or.reduce([NOTHING, *(overall(x.marks) for x in losses)])
        return _Finding(mark, merged(losses))


def _of_batch(batch: PyTree) -> list[Entries]:
    """What is known of each leaf. Documents get made-up lengths, so that those are known."""

    def of_data(x: jax.Array) -> Entries:
        is_one_float = np.prod(x.shape[1:]) == 1 and jnp.issubdtype(x.dtype, np.floating)
        marks = (1 << np.arange(x.shape[0], dtype=np.int32)) | (GIVEN if is_one_float else NOTHING)
        return Entries(placed(marks, [0], x.ndim))

    def of_node(node: PyTree) -> PyTree:
        marked = jax.tree.map(of_data, node)
        if not isinstance(node, _stacks.Stack):
            return marked
        lengths = tuple(Entries(uniform(NOTHING, 2), x) for x in _made_up_lengths(node))
        return dataclasses.replace(marked, lengths=lengths)

    marked = jax.tree.map(of_node, batch, is_leaf=lambda x: isinstance(x, _stacks.Stack))
    return jax.tree.leaves(marked, lambda x: isinstance(x, Entries))


def _made_up_lengths(stack: _stacks.Stack) -> list[np.ndarray]:
    """Two items in each segment, at every level. The smallest size has room for that."""
    return [
        np.where(np.arange(level.shape[1]) < 2**depth, 2.0, 0.0)[None]
        for depth, level in enumerate(stack.lengths)
    ]
