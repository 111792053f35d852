"""Reads the text of a program that XLA has compiled."""

import dataclasses
import math
import re
from collections.abc import Iterator

_HEADER = re.compile(r"(?:ENTRY )?%(?P<name>\S+) .*\{")
_INSTRUCTION = re.compile(
    r" +(?:ROOT )?%(?P<name>\S+) = (?P<type>.+?) (?P<opcode>[a-z][a-z0-9-]*)"
    r"\((?P<operands>[^)]*)\)(?P<attributes>.*)"
)
_ARRAY = re.compile(r"(?P<dtype>[a-z]+\d*)\[(?P<shape>[\d,]*)\]")
_NAME = re.compile(r"%([\w.-]+)")


@dataclasses.dataclass(frozen=True)
class Array:
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> float:
        bits = re.sub(r"\D", "", self.dtype) or 8  # A `pred` takes a byte.
        return self.size * int(bits) / 8


@dataclasses.dataclass(eq=False)
class Instruction:
    """`calls` has the computations that it runs. The last instruction of each is its result."""

    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    calls: dict[str, list["Instruction"]]
    users: list["Instruction"] = dataclasses.field(default_factory=list)

    @property
    def bytes(self) -> float:
        return sum(x.bytes for x in self.results)

    def attribute(self, pattern: str) -> str:
        """What the group of `pattern` matches, or nothing."""
        found = re.search(pattern, self.attributes)
        return found[1] if found else ""

    def called(self, role: str) -> list["Instruction"]:
        return self.calls[self.attribute(role + r"=%([\w.-]+)")]


def entry_of(text: str) -> list[Instruction]:
    """The main computation. XLA prints each after all that it calls, and this one last."""
    computations: dict[str, list[Instruction]] = {}
    by_name: dict[str, Instruction] = {}
    current: list[Instruction] = []
    for line in text.splitlines():
        if header := _HEADER.fullmatch(line):
            current = computations[header["name"]] = []
        elif parts := _INSTRUCTION.fullmatch(line):
            operands = [by_name[name] for name in _NAME.findall(parts["operands"])]
            named = _NAME.findall(parts["attributes"])
            calls = {name: computations[name] for name in named if name in computations}
            results = list(_arrays(parts["type"]))
            new = Instruction(
                parts["name"], parts["opcode"], results, operands, parts["attributes"], calls
            )
            for operand in operands:
                operand.users.append(new)
            by_name[new.name] = new
            current.append(new)
    return current


def _arrays(type: str) -> Iterator[Array]:
    for found in _ARRAY.finditer(type):
        yield Array(found["dtype"], tuple(map(int, re.findall(r"\d+", found["shape"]))))
