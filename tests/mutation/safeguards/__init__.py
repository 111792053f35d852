"""The safeguards on which privacy rests, each with a test that fails without it.

Each module here has `BY_FILE`, from a file of the package to rows of `(name, old, new, test)`.
"""

import importlib
import pkgutil
from typing import NamedTuple


class Safeguard(NamedTuple):
    """Putting `new` in place of `old` in `file` takes it out. `test` starts a test's name."""

    name: str
    file: str
    old: str
    new: str
    test: str


SAFEGUARDS = [
    Safeguard(name, file, *rest)
    for module in pkgutil.iter_modules(__path__)
    for file, rows in importlib.import_module(f"{__name__}.{module.name}").BY_FILE.items()
    for name, *rest in rows
]
