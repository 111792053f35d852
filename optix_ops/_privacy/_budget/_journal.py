"""An append-only list of records, in memory or in a file that survives a kill at any moment.

The file has one JSON object on each line. Its `hash` covers the line and the hash before it, so a
line that was edited, moved or taken out shows. That guards against accidents, not against forgery.

A record is on disk before anything is done that relies on it. So a line that a crash has torn
stands for nothing, and is kept only as text. Each write ends with a line of the kind "end", so that
a file which later loses its last bytes still has its last record.
"""

import contextlib
import hashlib
import json
import logging
import os
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn, Protocol

import filelock

# A JSON object, whose first key is "kind".
Record = dict[str, Any]

_LINE_START = b'{"kind": "'
# 64 bits, which no accident gets past.
_HASH_DIGITS = 16


class Journal(Protocol):
    def read(self) -> list[Record]:
        """The records that have not been returned before."""

    def writing(self) -> contextlib.AbstractContextManager[object]:
        """Keeps other writers out. Call `read` and then `append` inside it."""

    def append(self, records: Sequence[Record]) -> None:
        """Adds records, which the next `read` returns."""


class MemoryJournal:
    def __init__(self) -> None:
        self._unread: list[Record] = []
        self._process = os.getpid()

    def read(self) -> list[Record]:
        unread, self._unread = self._unread, []
        return unread

    def writing(self) -> contextlib.AbstractContextManager[object]:
        if os.getpid() != self._process:
            self.__reduce__()
        return contextlib.nullcontext()

    def append(self, records: Sequence[Record]) -> None:
        self._unread += records

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Budget: one without a path cannot be pickled, copied or used in a forked process, "
            "since the copy would not know what the other spends. Give it a path."
        )


class FileJournal:
    def __init__(self, path: pathlib.Path) -> None:
        self._path = path
        self._text = b""  # All that has been read, and found whole.
        self._hash = ""  # That of its last line.
        self._torn = b""  # What follows it.

    def read(self) -> list[Record]:
        text = self._path.read_bytes() if self._path.exists() else b""
        if not text.startswith(self._text):
            self._refuse("has lost or changed lines since it was opened")
        *lines, last = text[len(self._text) :].split(b"\n")
        records, last_hash = [], self._hash
        for number, line in enumerate([*lines, last], self._text.count(b"\n") + 1):
            if found := _parsed(line, last_hash):
                record, last_hash = found
                records.append(record)
            elif line.strip() and (line is not last or not _may_be_torn(last)):
                self._refuse(f"was edited or damaged at line {number}")
        torn = last if last.strip() and not found else b""
        if torn and torn != self._torn:
            logging.getLogger("optix_ops").warning(
                "Budget: the last line of %s is not whole. Nothing was released on it.", self._path
            )
        self._text, self._hash, self._torn = text[: len(text) - len(torn)], last_hash, torn
        return records

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        # The system frees this lock when its process dies.
        with filelock.FileLock(f"{self._path}.lock"):
            yield

    def append(self, records: Sequence[Record]) -> None:
        torn = [{"kind": "torn", "text": self._torn.decode(errors="replace")}] * bool(self._torn)
        lines, last_hash = [], self._hash
        for record in [*torn, *records, {"kind": "end"}]:
            last_hash = _hash_of(record, last_hash)
            lines.append(json.dumps(record | {"hash": last_hash}) + "\n")
        lacks_newline = self._text and not self._text.endswith(b"\n")
        with self._path.open("ab") as file:
            file.truncate(len(self._text))
            file.write(("\n" * bool(lacks_newline) + "".join(lines)).encode())
            file.flush()
            os.fsync(file.fileno())
        if not self._text and os.name == "posix":  # A new file's name must reach the disk too.
            folder = os.open(self._path.parent, os.O_RDONLY)
            os.fsync(folder)
            os.close(folder)

    def _refuse(self, what: str) -> NoReturn:
        raise ValueError(
            f"Budget: the ledger {self._path} {what}, so what has been spent is not known. Put it "
            "back as it was. If that file is no ledger, give another path."
        )


def _parsed(line: bytes, hash_before: str) -> tuple[Record, str] | None:
    """A line's record and hash, if it is whole and in its place."""
    try:
        record = json.loads(line)
    except ValueError:
        return None
    if not isinstance(record, dict):
        return None
    stated = record.pop("hash", None)
    return (record, stated) if stated == _hash_of(record, hash_before) else None


def _hash_of(record: Record, hash_before: str) -> str:
    text = hash_before + json.dumps(record, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_HASH_DIGITS]


def _may_be_torn(line: bytes) -> bool:
    """Whether it is a proper start of one of our lines. A crash can also leave zeros after that."""
    start = line.rstrip(b"\0")
    return _LINE_START.startswith(start[: len(_LINE_START)]) and not start.endswith(b'"}')
