"""Programs keep working: no name or argument that was released changes by accident."""

import pathlib
import runpy

API = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "docs" / "write_api.py"))


def test_the_public_names_and_signatures_are_those_released():
    """Add to signatures.txt what is new. Any break needs its upgrade step in CHANGELOG.md."""
    released = pathlib.Path(__file__).with_name("signatures.txt").read_text().splitlines()
    assert [name + API["signature"](member) for name, member in API["public"]()] == released


def test_the_reference_is_up_to_date():
    written = pathlib.Path(API["__file__"]).with_name("api.md").read_text(encoding="utf-8")
    assert written == API["page"](), "Run python docs/write_api.py."


def test_the_returned_gradient_functions_are_among_them():
    names = {name for name, _ in API["public"]()}
    makers = {name for name in names if name.endswith("_grad")}
    assert makers and {f"{name}(...)" for name in makers} <= names
    assert {f"clipped_grad(...).{name}" for name in ("norms", "diagnose", "explain")} <= names


def test_a_docstring_becomes_markdown():
    docstring = """Scales by 2*k, as `2*k*x` does:

    y = 2*k*x

Args:
  x: the input,
    of any shape: even none.
  *args: ignored.

It is linear.

Example:
    >>> scale(1)
    2"""
    assert API["markdown"](docstring).split("\n\n") == [
        r"Scales by 2\*k, as `2*k*x` does:",
        "```text\ny = 2*k*x\n```",
        "**Arguments**",
        "- `x`: the input, of any shape: even none.\n- `*args`: ignored.",
        "It is linear.",
        "**Example**",
        "```pycon\n>>> scale(1)\n2\n```",
    ]
