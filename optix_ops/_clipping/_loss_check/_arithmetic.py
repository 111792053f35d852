"""The rules of operations that compute. Each gives the marks of its result.

Sums of rows may be added, and scaled by what does not depend on the data. Anything else that is
done to them mixes the examples, with two exceptions:

* A count may be bounded, tested and divided by, as in `where(n > 0, total / maximum(n, 1), 0)`.
* Integers of several rows may be combined freely. They are offsets and sizes, as a mixture of
  experts has them, and do harm only once they weigh or divide floats.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from optix_ops._clipping._loss_check import _values
from optix_ops._clipping._loss_check._layout import placed
from optix_ops._clipping._loss_check._marks import (
    GIVEN,
    LOST,
    MIXED,
    NO_MASK,
    NOTHING,
    PER_COUNT,
    ROWS,
    SCALED,
    TABLE,
    WEIGHT,
    CannotTell,
    Entries,
    Marks,
    Operation,
    Rule,
    check_size,
    curved,
    flag,
    has,
    has_several_rows,
    is_count,
    is_float,
    joined,
    multiplied,
    overall,
    rows_change,
    summed,
    uniform,
)
from optix_ops._jaxpr import shape_of

# Added to a score, a number below this takes it out of a softmax. BERT's -10,000 is the mildest.
_MINUS_INFINITY = -1e4

RULES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Callable[[Operation], Marks]], Callable[[Operation], Marks]]:
    """Registers a function that gives the marks of all results of these primitives."""

    def register(marks_of: Callable[[Operation], Marks]) -> Callable[[Operation], Marks]:
        def rule(step: Operation) -> list[Entries]:
            return [Entries(marks_of(step), _values.computed(step))] * len(step.eqn.outvars)

        RULES.update(dict.fromkeys(names.split(), rule))
        return marks_of

    return register


# Entry by entry.


@_rule("iota")
def _iota(step: Operation) -> Marks:
    return uniform(NOTHING, len(step.result_shape))


@_rule("neg real imag conj complex")
def _linear(step: Operation) -> Marks:
    return joined(step.marks)


@_rule("add add_any sub")
def _add(step: Operation) -> Marks:
    _stop_at_masked_pairs(step, lambda values, _: np.abs(values) >= -_MINUS_INFINITY)
    total = joined(step.marks)
    if not overall(total) & SCALED:
        return total
    is_scaled = joined([flag(WEIGHT, has(x, SCALED) & has(x, ROWS)) for x in step.marks])
    return total | flag(WEIGHT, (is_scaled != 0) & ~has_several_rows(total))


@_rule(
    """acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh digamma erf
    erf_inv erfc exp exp2 expm1 igamma igammac lgamma log log1p log2 logistic nextafter
    one_minus_square polygamma regularized_incomplete_beta rsqrt sin sinh tan tanh
    zeta"""
)
def _curve(step: Operation) -> Marks:
    return curved(joined(step.marks)) | WEIGHT


def _root(step: Operation) -> list[Entries]:
    return [Entries(_curve(step), squared=step.marks[0] | WEIGHT)]


RULES["sqrt"] = _root


@_rule("square")
def _square(step: Operation) -> Marks:
    root = step.inputs[0]
    return _curve(step) if root.squared is None else root.squared


@_rule("integer_pow pow")
def _power(step: Operation) -> Marks:
    exponent = step.eqn.params["y"] if len(step.inputs) == 1 else step.inputs[1].values
    if np.all(exponent == 1):
        return step.marks[0]
    if np.all(exponent == 2):
        return _square(step)
    return _inverse(step.marks[0]) if np.all(exponent == -1) else _curve(step)


@_rule("sign")
def _sign(step: Operation) -> Marks:
    """`sign(abs(x))` is a mask, whatever `x` is."""
    return _bound(step) & ~NO_MASK


@_rule(
    """abs and ceil clamp floor max min not or rem round shift_left shift_right_arithmetic
    shift_right_logical xor"""
)
def _bound(step: Operation) -> Marks:
    """Functions that leave a mask a mask, and a count a count."""
    total = joined(step.marks)
    if step.on_integers:
        return np.where(_any_has_several_rows(step), total, curved(total))
    bounds = [x.values for x in step.inputs if x.values is not None]
    if step.eqn.primitive.name in ("max", "clamp") and any((x == 1).all() for x in bounds):
        total = np.where(has_several_rows(total), total & ~GIVEN, total)
    arrays_with_rows = sum(has(x, ROWS).astype(int) for x in step.marks)
    return np.where(is_count(total) & (arrays_with_rows == 1), total, curved(total))


@_rule("convert_element_type")
def _convert(step: Operation) -> Marks:
    [operand], [result] = step.eqn.invars, step.eqn.outvars
    if getattr(result.aval, "dtype", None) == np.bool_:
        marks = step.marks[0]
        return np.where(is_count(marks), marks & ~ROWS, curved(marks)) & ~NO_MASK
    return _bound(step) if is_float(operand) and not is_float(result) else step.marks[0]


@_rule("eq ne lt le gt ge eq_to lt_to le_to is_finite")
def _compare(step: Operation) -> Marks:
    total, is_sum = joined(step.marks), _any_has_several_rows(step)
    if _is_guard(step):
        result = np.where(is_sum, total & ~ROWS, total)
    elif _asks_for_any(step):
        is_tally = is_count(total) | (is_sum & step.on_integers)
        result = np.where(is_tally, total & ~ROWS, curved(total))
    elif step.on_integers:  # Such as `arange(room) < offsets`, a mask that may part the examples.
        result = np.where(is_sum, total & ~ROWS | LOST, curved(total))
    else:
        result = curved(total)
    return result & ~NO_MASK


def _is_guard(step: Operation) -> bool:
    """Whether a comparison looks for NaN or infinity, as `nan_to_num(total / count)` does."""
    first, *others = step.eqn.invars
    is_infinite = any(x.values is not None and np.isinf(x.values).all() for x in step.inputs)
    return not others or others[0] is first or is_infinite


def _asks_for_any(step: Operation) -> bool:
    """Whether a comparison is with 0 or 1, or is one test of the whole batch."""
    is_small = any(x.values is not None and (np.abs(x.values) <= 1).all() for x in step.inputs)
    return is_small or (step.on_integers and math.prod(step.result_shape) == 1)


@_rule("mul")
def _multiply(step: Operation) -> Marks:
    _stop_at_masked_pairs(step, lambda values, _: values == 0)
    a, b = step.marks
    if step.on_integers and _any_has_several_rows(step).any():
        return joined([a, b])
    if step.eqn.invars[0] is step.eqn.invars[1]:
        return _square(step)
    for mean, count in (a, b), (b, a):
        is_plain_count = is_count(count) & ~has(count, PER_COUNT | SCALED)
        if not step.result_shape and has(mean, PER_COUNT) and has(mean, ROWS) and is_plain_count:
            raise CannotTell  # A mean times its count is a sum again.
    return _product(*step.inputs)


def _product(a: Entries, b: Entries) -> Marks:
    """As `multiplied`, but an entry that is multiplied by a known zero comes from no row."""
    marks = multiplied(a.marks, b.marks)
    for values in a.values, b.values:
        if values is not None and (values.size == 1 or _may_part_rows(values, marks)):
            check_size(values.shape, marks.shape)
            marks = np.where(values == 0, marks & TABLE, marks)  # Zero times NaN is NaN.
    return marks


def _may_part_rows(mask: np.ndarray, marks: Marks) -> bool:
    """Whether a mask changes along an axis of rows. Others would only make the marks larger."""
    return marks.ndim == mask.ndim and rows_change(marks, np.flatnonzero(np.array(mask.shape) > 1))


@_rule("div")
def _divide(step: Operation) -> Marks:
    if step.on_integers:
        return _bound(step)
    return multiplied(step.marks[0], _inverse(step.marks[1]))


def _inverse(marks: Marks) -> Marks:
    of_count = marks & ~ROWS | PER_COUNT
    return np.where(is_count(marks), of_count, curved(marks) | flag(WEIGHT, has(marks, ROWS)))


@_rule("select_n")
def _select(step: Operation) -> Marks:
    which, *cases = step.inputs
    _stop_at_masked_pairs(step, lambda values, place_of_pairs: values != place_of_pairs - 1)
    either = joined([case.marks for case in cases])
    if which.values is not None and which.is_known:
        is_worthwhile = which.values.size == 1 or _may_part_rows(which.values, either)
        if is_worthwhile or has_several_rows(either).any():
            check_size(which.values.shape, either.shape)
            taken = np.choose(which.values.astype(int), [x.marks for x in cases], mode="clip")
            return taken | which.marks & (MIXED | TABLE)
    if step.on_integers and _any_has_several_rows(step).any():
        return joined([which.marks, either])
    return chosen(which.marks, either)


def chosen(which: Marks, either: Marks) -> Marks:
    """The marks of a choice by `which`, between arrays whose marks together are `either`."""
    is_class_weight = has(which, ROWS) & ~has(either, ROWS) & has(either, SCALED)
    return multiplied(which & ~NO_MASK, either) | flag(WEIGHT, is_class_weight)


def _any_has_several_rows(step: Operation) -> NDArray[np.bool_]:
    return joined([flag(MIXED, has_several_rows(x)) for x in step.marks]) != 0


def _stop_at_masked_pairs(step: Operation, hides: Callable[[np.ndarray, int], np.ndarray]) -> None:
    """Raises if a mask may take all pairs of different examples out of an array of pairs.

    Attention over packed rows does so. The softmax that follows has zeros that marks cannot show.
    `hides(the mask's numbers, which input the pairs are)` tells the entries that it takes out.
    """
    for place, pairs in enumerate(step.inputs):
        is_mixed = has(pairs.marks, MIXED)
        if not is_mixed.any() or is_mixed.all():
            continue
        masks = step.inputs[:1] if step.eqn.primitive.name == "select_n" else step.inputs
        for mask, shape in zip(masks, step.shapes, strict=False):
            covers = len(shape) == is_mixed.ndim and np.less_equal(is_mixed.shape, shape).all()
            if mask is pairs or not covers:
                continue
            if mask.values is None or not mask.is_known:
                if overall(mask.marks) & LOST or not overall(mask.marks) & ROWS:
                    raise CannotTell
            elif mask.values.size > 1:
                check_size(mask.values.shape, is_mixed.shape)
                if (hides(mask.values, place) | ~is_mixed).all():
                    raise CannotTell


# Along axes.


def _reduced_axes(step: Operation) -> tuple[int, ...]:
    axes = tuple(step.eqn.params["axes"])
    # Under `vmap(axis_name=)` a collective is over positions. Others are refused by the clipping.
    if len(step.inputs) > 1 or not all(hasattr(axis, "__index__") for axis in axes):
        raise CannotTell
    return axes


@_rule("reduce_sum psum psum_invariant")
def _sum(step: Operation) -> Marks:
    axes = _reduced_axes(step)
    return summed(step.marks[0], axes).squeeze(axes)


@_rule("reduce_max reduce_min reduce_prod reduce_xor pmax pmin")
def _extreme(step: Operation) -> Marks:
    return _sum(step) if step.on_integers else curved(_sum(step))


@_rule("argmax argmin")
def _place_of_extreme(step: Operation) -> Marks:
    return _extreme(step) & ~NO_MASK


@_rule("reduce_and reduce_or")
def _any_or_all(step: Operation) -> Marks:
    """Over the batch, these guard a division or end a loop, and change no example's term."""
    marks = _sum(step)
    return np.where(has_several_rows(marks), marks & ~ROWS, marks)


@_rule("cumsum cumprod cummax cummin cumlogsumexp")
def _running(step: Operation) -> Marks:
    axis = step.eqn.params["axis"]
    turned = (axis,) if step.eqn.params["reverse"] else ()
    marks = np.flip(np.bitwise_or.accumulate(np.flip(step.marks[0], turned), axis), turned)
    if step.on_integers or not has(marks, WEIGHT).any():
        return marks
    # A running sum is linear, but weighs each example by its place in the batch.
    is_within_rows = step.eqn.primitive.name == "cumsum" and not rows_change(marks, [axis])
    return marks if is_within_rows else curved(marks)


@_rule("top_k approx_top_k")
def _top(step: Operation) -> Marks:
    params = step.eqn.params
    marks = summed(step.marks[0], [params.get("axis", params.get("reduction_dimension", -1))])
    return marks if step.on_integers else curved(marks)


class _Window(NamedTuple):
    """How a pooling or a convolution slides along one axis."""

    width: int
    stride: int
    padding: tuple[int, int]
    array_dilation: int
    dilation: int

    def summed(self, marks: Marks, axis: int, count: int) -> Marks:
        """The marks of the sums over each of `count` windows."""
        if not rows_change(marks, [axis]):
            return summed(marks, [axis])
        check_size([marks.size // marks.shape[axis] * count * self.width])
        starts = self.stride * np.arange(count) - self.padding[0]
        places = starts[:, None] + self.dilation * np.arange(self.width)
        source, rest = np.divmod(places, self.array_dilation)
        is_real = (rest == 0) & (source >= 0) & (source < marks.shape[axis])
        taken = marks.take(source, axis, mode="clip")
        taken = np.where(placed(is_real, [axis, axis + 1], taken.ndim), taken, NOTHING)
        return np.bitwise_or.reduce(taken, axis + 1)


@_rule("reduce_window_sum reduce_window_max reduce_window_min")
def _pool(step: Operation) -> Marks:
    params, marks = step.eqn.params, step.marks[0]
    names = "window_dimensions", "window_strides", "padding", "base_dilation", "window_dilation"
    for axis, window in enumerate(map(_Window, *(params[name] for name in names))):
        marks = window.summed(marks, axis, step.result_shape[axis])
    return marks if step.eqn.primitive.name == "reduce_window_sum" else curved(marks)


@_rule("fft")
def _fourier(step: Operation) -> Marks:
    return summed(step.marks[0], range(-len(step.eqn.params["fft_lengths"]), 0)) | WEIGHT


def _decompose(step: Operation) -> list[Entries]:
    """A function of each matrix in the last two axes."""
    marks = (curved(summed(step.marks[0], (-2, -1))) | WEIGHT)[..., 0, 0]
    ranks = [len(shape_of(result)) for result in step.eqn.outvars]
    return [Entries(placed(marks, range(marks.ndim), rank)) for rank in ranks]


RULES.update(dict.fromkeys(("cholesky", "eig", "eigh", "lu", "qr", "svd"), _decompose))


def _within_rows(marks: Marks, axes: Sequence[int]) -> Marks:
    """The marks of sums over parts of `axes`, which can be told only if those hold one row."""
    if rows_change(marks, axes):
        raise CannotTell
    return summed(marks, axes)


# Products.


@_rule("dot_general")
def _dot(step: Operation) -> Marks:
    """Lays both factors out as (batch, left, right, contracted), multiplies them, and sums."""
    contracted, batch = step.eqn.params["dimension_numbers"]
    rank, depth = len(step.result_shape), len(contracted[0])
    inner, next_free, factors, free_axes = range(rank, rank + depth), len(batch[0]), [], []
    for x, own_contracted, own_batch in zip(step.inputs, contracted, batch, strict=True):
        free = [a for a in range(x.marks.ndim) if a not in (*own_contracted, *own_batch)]
        free_axes.append(range(next_free, next_free + len(free)))
        next_free += len(free)
        places = (*range(len(own_batch)), *free_axes[-1], *inner)
        place_of = dict(zip((*own_batch, *free, *own_contracted), places, strict=True))
        axes = [place_of[axis] for axis in range(x.marks.ndim)]
        values = None if x.values is None else placed(x.values, axes, rank + depth)
        factors.append(Entries(placed(x.marks, axes, rank + depth), values))
    if not any(rows_change(x.marks, inner) for x in factors):
        products = multiplied(*(summed(x.marks, inner) for x in factors))
    elif any(_may_route(step, x, axes) for x, axes in zip(factors, free_axes, strict=True)):
        raise CannotTell
    else:
        products = _product(*factors)
    return summed(products, inner).squeeze(tuple(inner))


def _may_route(step: Operation, factor: Entries, free_axes: Sequence[int]) -> bool:
    """Whether a factor may be a matrix of zeros and ones that gives each example its own sums."""
    has_room = any(
        has_room_for_each(step.result_shape[axis], step.size) and factor.marks.shape[axis] == 1
        for axis in free_axes
    )
    bits = overall(factor.marks)
    return has_room and not factor.is_known and not (bits & ROWS and bits & (WEIGHT | GIVEN))


def has_room_for_each(length: int, size: int) -> bool:
    """Whether an axis may have as many places for each example, and perhaps one for padding."""
    return length >= size and length % size <= 1


@_rule("ragged_dot ragged_dot_general")
def _ragged_dot(step: Operation) -> Marks:
    """Each row is multiplied by its own expert, whatever the sizes of the groups."""
    rows, experts, _ = step.marks
    if (rows.ndim, experts.ndim, len(step.result_shape)) != (2, 3, 2) or overall(experts) & ROWS:
        raise CannotTell
    return _within_rows(rows, [1]) | overall(experts)


@_rule("conv_general_dilated")
def _convolve(step: Operation) -> Marks:
    """Flax takes the rows of a matrix for the places of one image, so windows are followed."""
    (images, kernel), params = step.marks, step.eqn.params
    numbers = params["dimension_numbers"]
    if params["batch_group_count"] > 1:
        raise CannotTell
    # The axes are now the images, their features, and their places.
    marks = _within_rows(images.transpose(numbers.lhs_spec), [1])
    widths = [step.shapes[1][axis] for axis in numbers.rhs_spec[2:]]
    names = "window_strides", "padding", "lhs_dilation", "rhs_dilation"
    for axis, window in enumerate(map(_Window, widths, *(params[name] for name in names)), 2):
        marks = window.summed(marks, axis, step.result_shape[numbers.out_spec[axis]])
    marks = multiplied(marks, _within_rows(kernel, range(kernel.ndim)))
    return placed(marks, numbers.out_spec, images.ndim)


def without_rule(step: Operation) -> list[Entries]:
    """Any other operation is taken to keep a leading axis of rows, if its results all have it."""
    marks = [x for x in step.marks if overall(x) & ROWS]
    shapes = [s for x, s in zip(step.marks, step.shapes, strict=True) if overall(x) & ROWS]
    results = [shape_of(result) for result in step.eqn.outvars]
    flags = np.bitwise_or.reduce([NOTHING, *map(overall, step.marks)]) & ~ROWS
    if not has_several_rows(np.bitwise_or.reduce([NOTHING, *map(overall, marks)])):
        mark = np.bitwise_or.reduce([flags, *map(overall, marks)])
        return [Entries(uniform(mark, len(shape))) for shape in results]
    if len({shape[:1] for shape in shapes + results}) > 1 or not shapes[0]:
        raise CannotTell
    leading = joined([_within_rows(x, range(1, x.ndim)).reshape(-1) for x in marks])
    if has_several_rows(leading).any():
        raise CannotTell
    return [Entries(placed(leading | flags, [0], len(shape))) for shape in results]
