"""Reads the numbers recorded from PaddlePaddle; reference/paddle/README.md describes them."""

import pathlib
import types

import numpy as np


def recorded(file, case):
    """The fields of one case of one file, as attributes."""
    prefix = case + "."
    with np.load(pathlib.Path(__file__).parent / "reference" / "paddle" / f"{file}.npz") as data:
        fields = {key.removeprefix(prefix): data[key] for key in data if key.startswith(prefix)}
    assert fields, f"{file} has no case {case}"
    return types.SimpleNamespace(**fields)
