"""Calls a function as it is, and sees each operation that it does.

`jax.make_jaxpr` would show them too, but a layer cannot be called for show. Linen and Haiku create
parameters in the call, and NNX counts its random draws. So a `Trace` is put in front of the current
one. It has no tracers of its own: it hands each operation on, and notes what became of the rows.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence

import jax
from jax.extend import core, linear_util

from optix_ops._checks import is_compiling
from optix_ops._trees import PyTree
from optix_ops.ragged._mixing._axes import Along, Mark, Mixed, follow, through_unseen

# The result of a method of `Trace`: an array, or a list of them.
_Results = jax.Array | Sequence[jax.Array]
# Eagerly, a jitted function that has been compiled runs without asking any trace. Not so in a
# context in which it has never run by itself.
_IS_WATCHED = jax.make_user_context(False)


def call_on_rows(f: Callable[[PyTree], PyTree], rows: PyTree) -> tuple[PyTree, str | None]:
    """`f(rows)`, and the operation in which it mixes them, if it is seen to."""
    leaves = jax.tree.leaves(rows)
    marks = [Along(0) if len(leaves[0]) > 1 else None] * len(leaves)
    result, result_marks = _call_watched(lambda: f(rows), leaves, marks)
    for mark in result_marks:
        if isinstance(mark, Mixed):
            return result, mark.operation
        if mark not in (None, Along(0)):
            return result, "moving them to other places"
    return result, None


def _call_watched(
    call: Callable[[], PyTree], inputs: Sequence[jax.Array], marks: Sequence[Mark]
) -> tuple[PyTree, list[Mark]]:
    """The result, and the marks of its leaves."""
    with core.take_current_trace() as current:
        watch = _Watch(current)
    watch.note(inputs, marks)
    with _IS_WATCHED(not is_compiling()), core.set_current_trace(watch):
        result = call()
    return result, watch.marks_of(jax.tree.leaves(result))


def _reporting(
    function: linear_util.WrappedFun, marks: Sequence[Mark], reports: list[list[Mark]]
) -> linear_util.WrappedFun:
    """`function`, which adds its results' marks to `reports`. `marks` are of its first inputs."""

    def call(f: Callable[..., PyTree], *inputs: jax.Array) -> PyTree:
        results, found = _call_watched(lambda: f(*inputs), inputs[: len(marks)], marks)
        reports.append(found)
        return results

    return linear_util.transformation2(call)(function)


class _Watch(jax.core.Trace):
    def __init__(self, parent: jax.core.Trace) -> None:
        super().__init__()
        self.parent, self.requires_low = parent, parent.requires_low
        # NNX changes a variable only in the trace that made it, and tells that by this reference.
        self._weakref = parent._weakref
        # By the `id` of an array. The reference is weak, so that eager arrays are freed as usual.
        self._marks: dict[int, tuple[weakref.ref[jax.Array], Mark]] = {}

    def marks_of(self, arrays: Sequence[jax.Array]) -> list[Mark]:
        entries = [self._marks.get(id(x)) for x in arrays]
        pairs = zip(arrays, entries, strict=True)
        return [entry[1] if entry and entry[0]() is x else None for x, entry in pairs]

    def note(self, arrays: Sequence[jax.Array], marks: Sequence[Mark]) -> None:
        for x, mark in zip(arrays, marks, strict=True):
            if mark is not None and isinstance(x, jax.Array):
                self._marks[id(x)] = weakref.ref(x), mark

    def process_primitive(
        self, primitive: core.Primitive, args: Sequence[jax.Array], params: Mapping[str, object], /
    ) -> _Results:
        results = self.parent.process_primitive(primitive, args, params)
        if any(marks := self.marks_of(args)):
            arrays = results if primitive.multiple_results else [results]
            types = [list(map(jax.typeof, x)) for x in (args, arrays)]
            self.note(arrays, follow(primitive.name, params, marks, *types))
        return results

    def process_custom_jvp_call(self, *args: PyTree, **options: PyTree) -> _Results:
        """The parent calls the function or its rule, whose inputs and results have values first."""
        primitive, function, rule, inputs = args
        reports: list[list[Mark]] = []
        function, rule = (_reporting(f, self.marks_of(inputs), reports) for f in (function, rule))
        results = self.parent.process_custom_jvp_call(primitive, function, rule, inputs, **options)
        return self._as_reported(inputs, results, reports)

    def process_custom_vjp_call(self, *args: PyTree, **options: PyTree) -> _Results:
        primitive, function, forward, backward, inputs = args
        reports: list[list[Mark]] = []
        function = _reporting(function, self.marks_of(inputs), reports)
        results = self.parent.process_custom_vjp_call(
            primitive, function, forward, backward, inputs, **options
        )
        return self._as_reported(inputs, results, reports)

    def _as_reported(
        self, inputs: Sequence[jax.Array], results: Sequence[jax.Array], reports: list[list[Mark]]
    ) -> _Results:
        """There is no report if a gradient called the forward rule of a `custom_vjp` instead."""
        types = [list(map(jax.typeof, x)) for x in (inputs, results)]
        marks = reports[0] if reports else through_unseen(self.marks_of(inputs), *types)
        self.note(results, marks[: len(results)])
        return results

    def stage_value(self, value: jax.Array) -> jax.Array:
        result = self.parent.stage_value(value)
        self.note([result], self.marks_of([value]))
        return result

    def process_call(self, *args: PyTree) -> _Results:
        return self.parent.process_call(*args)

    def __getattr__(self, name: str) -> PyTree:
        """What `shard_map` and others add to each kind of trace."""
        return getattr(self.parent, name)
