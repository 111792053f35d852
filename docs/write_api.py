"""Writes api.md from the docstrings: `python docs/write_api.py`."""

import inspect
import pathlib
import re
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import optix_ops

HEADING = """# API reference

`python docs/write_api.py` makes this page from the docstrings. All other names are private.
"""


def public(owner: Any = optix_ops, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every public function, class, method and property, by its name under `optix_ops`."""
    is_module = isinstance(owner, ModuleType)
    for name in owner.__all__ if is_module else vars(owner):
        member = getattr(owner, name, None)
        if isinstance(member, ModuleType):
            yield from public(member, f"{name}.")
        elif is_module:
            yield prefix + name, member
            if inspect.isclass(member):
                yield from public(member, f"{prefix}{name}.")
        elif (inspect.isfunction(member) or isinstance(member, property)) and not (
            name.startswith(("_", "tree_"))
        ):
            yield prefix + name, member


def signature(member: Any) -> str:
    """The parameters with their defaults, and without annotations."""
    if isinstance(member, property):
        return ""
    parameters = inspect.signature(member).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    return re.sub("<function .*? at .*?>", "...", str(inspect.Signature(bare)))


def page() -> str:
    entries = [
        f"{'###' if name.removeprefix('ragged.').count('.') else '##'} {name}\n\n"
        f"```text\n{name}{signature(member)}\n\n{inspect.getdoc(member)}\n```\n"
        for name, member in public()
    ]
    return "\n".join([HEADING, *entries])


if __name__ == "__main__":
    pathlib.Path(__file__).with_name("api.md").write_text(page(), encoding="utf-8")
