"""The errors of the check."""

from optix_ops._clipping._loss_check._history import described
from optix_ops._clipping._loss_check._marks import History

_OF_WEIGHTS = (
    "In sum(w * l) / sum(w) an example's weight cancels: weigh examples with weight=, or divide by "
    "a public constant, as mean(w * l) does. You may divide by a count of real tokens or labels, "
    "and if w is such a mask, make it boolean."
)
_OF_THE_REST = (
    "Write it as a sum or a mean of one term for each example: use GroupNorm or LayerNorm for "
    "BatchNorm, take statistics from public data, take no root or logarithm of the mean, give "
    "max and softmax an axis other than the batch's, and put what is compared into one example."
)


def of_mixing(function: str, history: History) -> str:
    moved, met, bent = history.moved, history.met, history.bent
    assert met is not None and bent is not None
    lines = [f"Rows change places in {described(moved)}."] if moved else []
    lines.append(f"Different rows meet in {described(met)}.")
    if bent.eqn is not met.eqn:
        lines.append(f"The result goes on into {described(bent)}.")
    advice = f"{_OF_THE_REST} {_OF_WEIGHTS}" if _may_divide(history) else _OF_THE_REST
    return "\n  ".join([f"{function}: the loss mixes its examples.", *lines]) + (
        "\nClipping calls the loss on one example at a time, so it would train on another loss, "
        f"whose gradient may be zero. {advice} If the loss means what it should on a batch of one "
        "example, pass check_loss=False."
    )


def _may_divide(history: History) -> bool:
    """Whether a sum went into a division, or into what guards one."""
    steps = "div", "max", "eq", "gt"
    return history.bent is not None and history.bent.eqn.primitive.name in steps


def of_table(function: str, history: History) -> str:
    return (
        f"{function}: the loss reads an array {history.table}, which has one row for each example "
        f"of the data set{_where(history)}. One example could then change the gradients of all "
        "others, which no clipping bounds. Load it with the data, as in plan.load((x, y), state), "
        "or index it by the batch and do nothing else across its rows. If it is public, and has "
        "that many rows by chance, pass check_loss=False."
    )


def of_labels(function: str, history: History) -> str:
    return (
        f"{function}: the loss reads an array {history.table}, which has one row for each row of "
        f"the batch{_where(history)}. Only the batch is split into examples and protected, so "
        "write grad(params, (x, y)), not grad(params, x, y). If the array is public, and each "
        "example is meant to see all of it, pass check_loss=False."
    )


def _where(history: History) -> str:
    return f", in {described(history.read)}" if history.read else ""
