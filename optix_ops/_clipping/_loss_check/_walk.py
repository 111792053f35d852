"""Runs a program on marks, through its calls, loops and branches."""

import dataclasses
from collections.abc import Collection, Sequence

import jax
import numpy as np
from jax.extend import core

from optix_ops import _jaxpr
from optix_ops._clipping._loss_check import _arithmetic, _indexing, _layout, _values
from optix_ops._clipping._loss_check._history import continued, merged
from optix_ops._clipping._loss_check._marks import (
    EVEN,
    NOTHING,
    ODD,
    CannotTell,
    Entries,
    History,
    Operation,
    Site,
    compact,
    joined,
    lost,
    overall,
    rows_change,
    summed,
    uniform,
)
from optix_ops._jaxpr import shape_of

_RULES = _arithmetic.RULES | _indexing.RULES | _layout.RULES
# A later JAX may spell an operation otherwise, which must not stop anyone's training.
_GIVES_UP = CannotTell, LookupError, ValueError, TypeError, AttributeError
# So many equations take about half a second. A longer loop over the batch is not followed.
_MOST_UNROLLED = 10_000


@dataclasses.dataclass(frozen=True)
class Walk:
    """Each method takes what is known of some inputs, and gives what is known of the outputs.

    Attributes:
      size: the rows of the batch.
      table_rows: an array with so many rows is a table: it has one for each example of all.
      explains: whether to keep each array's history, which only an error needs.
      around: the calls, loops and choices that the program is in, if the walk explains.
    """

    size: int
    table_rows: Collection[int]
    explains: bool = False
    around: tuple[core.JaxprEqn, ...] = ()

    def shared(self, array: object) -> Entries:
        """An argument of the loss, a literal, or an array that the loss closes over."""
        aval = jax.typeof(array)
        shape = getattr(aval, "shape", ())
        if not shape or shape[0] not in self.table_rows:
            return _values.of_constant(array)
        marks = np.where(np.arange(shape[0]) % 2, ODD, EVEN) | overall(_values.of_type(aval).marks)
        history = History(table=aval.str_short())
        return Entries(_layout.placed(marks, [0], len(shape)), history=history)

    def program(self, program: core.ClosedJaxpr, inputs: Sequence[Entries]) -> list[Entries]:
        jaxpr = program.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known.update(zip(jaxpr.constvars, map(self.shared, program.consts), strict=True))

        def read(atoms: Sequence[_jaxpr.Atom]) -> list[Entries]:
            return [self.shared(x.val) if isinstance(x, core.Literal) else known[x] for x in atoms]

        for eqn in jaxpr.eqns:
            known.update(zip(eqn.outvars, self._equation(eqn, read(eqn.invars)), strict=True))
        return read(jaxpr.outvars)

    def _equation(self, eqn: core.JaxprEqn, inputs: list[Entries]) -> list[Entries]:
        inside = dataclasses.replace(self, around=(*self.around, eqn)) if self.explains else self
        try:
            if _jaxpr.kind_of_call(eqn):
                results = inside.program(_jaxpr.body(eqn), inputs)
                return _values.with_made_up_draws(eqn, inputs, results)
            if eqn.primitive.name in ("scan", "while"):
                return inside._loop(eqn, inputs)
            is_choice = eqn.primitive.name == "cond"
            results = inside._choice(eqn, inputs) if is_choice else self._by_rule(eqn, inputs)
        except _GIVES_UP:
            results = [lost([x.marks for x in inputs], shape_of(x)) for x in eqn.outvars]
        if not self.explains:
            return results
        site = Site(eqn, self.around)
        return [x._replace(history=continued(site, inputs, x)) for x in results]

    def _by_rule(self, eqn: core.JaxprEqn, inputs: list[Entries]) -> list[Entries]:
        shapes = [shape_of(x) for x in eqn.outvars]
        if shapes and all(0 in shape for shape in shapes):
            return [Entries(uniform(NOTHING, len(shape))) for shape in shapes]
        rule = _RULES.get(eqn.primitive.name, _arithmetic.without_rule)
        return [
            x._replace(
                marks=compact(x.marks), values=x.values if x.values is None else compact(x.values)
            )
            for x in rule(Operation(eqn, inputs, self.size))
        ]

    def _choice(self, eqn: core.JaxprEqn, inputs: list[Entries]) -> list[Entries]:
        (which, *operands), branches = inputs, eqn.params["branches"]
        if which.values is not None and which.is_known:
            return self.program(branches[int(which.values)], operands)
        outputs = zip(*(self.program(branch, operands) for branch in branches), strict=True)
        return [
            x._replace(marks=_arithmetic.chosen(which.marks, x.marks))
            for x in map(_any_of, outputs)
        ]

    def _loop(self, eqn: core.JaxprEqn, inputs: list[Entries]) -> list[Entries]:
        """A loop over the batch is run step by step, and any other until its marks settle."""
        body, fixed, carried, sliced = _jaxpr.loop_parts(eqn, inputs)
        length = eqn.params.get("length", 0)
        counts_rows = length > 0 and length % self.size == 0  # As `fori_loop(0, len(x), ...)`.
        if counts_rows or any(rows_change(x.marks, [0]) for x in sliced):
            if length * sum(1 for _ in _jaxpr.with_inner(body.jaxpr.eqns)) > _MOST_UNROLLED:
                raise CannotTell
            return self._step_by_step(eqn, inputs)
        slices = [Entries(summed(x.marks, [0])[0, ...], history=x.history) for x in sliced]
        carried = [x._replace(values=None) for x in carried]
        while True:
            results = self.program(body, fixed + carried + slices)
            before, carried = carried, list(map(_any_of, zip(carried, results, strict=False)))
            if all(np.array_equal(x.marks, y.marks) for x, y in zip(before, carried, strict=True)):
                stacked = results[len(carried) :]
                return carried + [Entries(x.marks[None], history=x.history) for x in stacked]

    def _step_by_step(self, scan: core.JaxprEqn, inputs: list[Entries]) -> list[Entries]:
        body, fixed, carried, sliced = _jaxpr.loop_parts(scan, inputs)
        direction, outputs = -1 if scan.params["reverse"] else 1, []
        for i in range(scan.params["length"])[::direction]:
            results = self.program(body, fixed + carried + [_slice_at(x, i) for x in sliced])
            carried = results[: len(carried)]
            outputs.append(results[len(carried) :])
        return carried + list(map(_stacked, zip(*outputs[::direction], strict=True)))


def _any_of(arrays: Sequence[Entries]) -> Entries:
    """What is known of an array that may be any of these."""
    return Entries(compact(joined([x.marks for x in arrays])), history=merged(arrays))


def _slice_at(x: Entries, i: int) -> Entries:
    values = None if x.values is None else x.values[i % len(x.values), ...]
    return Entries(x.marks[i % len(x.marks), ...], values, x.history)


def _stacked(slices: Sequence[Entries]) -> Entries:
    ones = [1] * len(slices)
    marks = _layout.concatenated([x.marks[None] for x in slices], ones, 0)
    values = _layout.concatenated([_layout.values_or_nan(x)[None] for x in slices], ones, 0)
    return Entries(marks, None if np.isnan(values).all() else values, merged(slices))
