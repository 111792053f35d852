"""Programs keep working: a name or an argument that was released never changes or goes."""

import pathlib
import runpy

API = runpy.run_path(str(pathlib.Path(__file__).parents[1] / "docs" / "write_api.py"))


def test_the_public_names_and_signatures_are_those_released():
    """Add to signatures.txt what is new. Change a line only to append optional keywords."""
    released = pathlib.Path(__file__).with_name("signatures.txt").read_text().splitlines()
    assert [name + API["signature"](member) for name, member in API["public"]()] == released


def test_the_reference_is_up_to_date():
    written = pathlib.Path(API["__file__"]).with_name("api.md").read_text(encoding="utf-8")
    assert written == API["page"](), "Run python docs/write_api.py."
