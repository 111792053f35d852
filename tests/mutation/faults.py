"""Small faults to plant in the source: the safeguards of `safeguards/`, or any step at all."""

import ast
import copy
import pathlib
import re
from typing import NamedTuple

PACKAGE = pathlib.Path(__file__).parents[2] / "optix_ops"
# The code on which the guarantee rests.
GUARDED = [
    *sorted(PACKAGE.glob("_privacy/**/*.py")),
    *sorted(PACKAGE.glob("_clipping/**/*.py")),
    *(PACKAGE / f"_per_example/_{x}.py" for x in ("arithmetic", "sums")),
    *(PACKAGE / f"_per_example/_norms/_{x}.py" for x in ("squares", "one_by_one")),
]

_OPERATORS = [
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div),
    (ast.BitAnd, ast.BitOr),
    (ast.And, ast.Or),
    (ast.Eq, ast.NotEq),
    (ast.Lt, ast.Gt),
    (ast.LtE, ast.GtE),
]
_FUNCTIONS = [("min", "max"), ("minimum", "maximum"), ("all", "any"), ("ceil", "floor")]
_OPPOSITE = {a: b for pair in _OPERATORS + _FUNCTIONS for a, b in (pair, pair[::-1])}


class Fault(NamedTuple):
    """`source` is all of `file` with the fault in it, and `line` the text that it changes."""

    name: str
    file: str
    line: str
    source: str


def without(safeguard):
    """The fault that takes a safeguard out."""
    source, old = (PACKAGE / safeguard.file).read_text(), safeguard.old
    assert source.count(old) == 1, f"{safeguard.file} has {old!r} {source.count(old)} times."
    return Fault(safeguard.name, safeguard.file, old, source.replace(old, safeguard.new))


def tests_of(safeguard):
    """The arguments with which pytest runs a safeguard's test."""
    found = [
        f"{path.relative_to(PACKAGE.parent)}::{name}"
        for path in sorted(PACKAGE.parent.glob("tests/**/test_*.py"))
        for name in re.findall(rf"^def (test_{safeguard.test}\w*)", path.read_text(), re.MULTILINE)
    ]
    assert found, f"No test's name starts with test_{safeguard.test}."
    return found


def every_fault(path):
    """Each change of one operator, number, function or check in a file."""
    source, file = path.read_text(), path.relative_to(PACKAGE).as_posix()
    lines = source.encode().splitlines(keepends=True)  # `ast` counts columns in bytes.
    for node in _code_in(ast.parse(source)):
        changed = _changed(node)
        if changed is None:
            continue
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
        new = ast.unparse(changed) if isinstance(node, ast.stmt) else f"({ast.unparse(changed)})"
        planted = source.encode()[:start] + new.encode() + source.encode()[end:]
        name = f"{file}:{node.lineno}: {ast.unparse(node)[:70]} -> {ast.unparse(changed)[:70]}"
        yield Fault(name, file, lines[node.lineno - 1].decode().strip(), planted.decode())


def _code_in(node):
    """All nodes but those of annotations, assertions and the words of messages."""
    yield node
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr):
        return
    annotations = [getattr(node, field, None) for field in ("annotation", "returns")]
    for child in ast.iter_child_nodes(node):
        if child not in annotations:
            yield from _code_in(child)


def _changed(node):
    """`node` with its fault, or `None` if it is of no kind that gets one."""
    changed = copy.copy(node)
    match node:
        case ast.BinOp(op=op) | ast.BoolOp(op=op) | ast.AugAssign(op=op) if type(op) in _OPPOSITE:
            changed.op = _OPPOSITE[type(op)]()
        case ast.Compare(ops=[op]) if type(op) in _OPPOSITE:
            changed.ops = [_OPPOSITE[type(op)]()]
        case ast.Name(id=name) if name in _OPPOSITE:
            changed.id = _OPPOSITE[name]
        case ast.Attribute(attr=name) if name in _OPPOSITE:
            changed.attr = _OPPOSITE[name]
        case ast.Constant(value=bool(value)):
            changed.value = not value
        case ast.Constant(value=int(value) | float(value)):
            changed.value = value + 1 if isinstance(value, int) else 2 * value or 1.0
        case ast.UnaryOp(op=ast.Not() | ast.Invert(), operand=operand):
            return operand
        case ast.Call(func=ast.Attribute(attr="where"), args=[_, if_true, _]):
            return if_true
        case ast.Raise() | ast.Expr(value=ast.Call()):
            return ast.Pass()
        case _:
            return None
    return changed
