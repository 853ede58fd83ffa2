"""A row for each instance and claim of a run, kept in memory or written to a file as it goes."""

import csv
import hashlib
import io
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxgamma.errors import InputError
from jaxgamma.runtime.machine import require_memory
from jaxgamma.verification.claims.check import Verdict
from jaxgamma.verification.run.plan import Part
from jaxgamma.verification.run.stream import COLUMNS, Chunk, Record, Stream

Columns = dict[str, np.ndarray]

_VERDICTS = np.array([verdict.name.lower() for verdict in Verdict], object)
_BYTES_A_CELL = 40  # Its own 8, and the copies that sorting it and making a frame take.


def _columns(part: Part, stream: Stream, chunk: Chunk) -> Columns:
    """The rows of a chunk, by instance and then by claim."""
    n_claims, count = chunk.verdict.shape
    index, families = chunk.start + np.arange(count), np.array(stream.population.families, object)
    own = {name: x for name, x in chunk.recorded.items() if name not in COLUMNS}
    standard = (
        np.repeat(part.start + index, n_claims),
        np.tile(np.array([name for name, _ in stream.claims], object), count),
        _VERDICTS[chunk.verdict.T.ravel()],
        chunk.recorded["error"].T.ravel(),
        chunk.recorded["tolerance"].T.ravel(),
        np.repeat(families[index % len(families)], n_claims),
    )
    repeated = {name: np.repeat(x, n_claims) for name, x in own.items()}
    return dict(zip(COLUMNS, standard, strict=True)) | repeated


class Records(ABC):
    record: Record = True
    resumed = 0
    """The instances whose rows an earlier run has already kept."""

    def require_room(self, parts: Sequence[Part]) -> None:  # noqa: B027  A file needs none.
        """Refuse a run whose rows would not fit."""

    @abstractmethod
    def add(self, part: Part, stream: Stream, chunk: Chunk) -> None: ...


class RecordsInMemory(Records):
    def __init__(self, record: Record) -> None:
        self.record = record
        self._pieces: list[Columns] = []

    def require_room(self, parts: Sequence[Part]) -> None:
        streams = [(part.instances, stream) for part in parts for stream in part.streams]
        rows = sum(instances * len(stream.claims) for instances, stream in streams)
        columns = len(COLUMNS) + len(getattr(streams[0][1].record, "result", ()))
        try:
            require_memory(f"A record of {rows:,} rows", _BYTES_A_CELL * rows * columns)
        except InputError as error:
            raise InputError(f"{error} Record fewer instances, or use --records FILE.") from None

    def add(self, part: Part, stream: Stream, chunk: Chunk) -> None:
        self._pieces.append(_columns(part, stream, chunk))

    def columns(self) -> Columns:
        joined = {x: np.concatenate([piece[x] for piece in self._pieces]) for x in self._pieces[0]}
        order = np.argsort(joined["instance"], kind="stable")
        return {name: column[order] for name, column in joined.items()}


class RecordsInFile(Records):
    """A CSV file in order of instance. Each part of the run must have exactly one stream."""

    def __init__(self, path: Path) -> None:
        self._path, self._digest, self._written = path, hashlib.sha256(), 0

    def resume(self, mark: dict[str, Any] | None) -> None:
        """Keep what the file held when a checkpoint took that `mark`, or else start it again."""
        if mark and self._path.is_file() and self._path.stat().st_size >= mark["bytes"]:
            with self._path.open("rb") as file:
                while block := file.read(min(2**20, mark["bytes"] - file.tell())):
                    self._digest.update(block)
            if self._digest.hexdigest() == mark["sha256"]:
                os.truncate(self._path, mark["bytes"])
                self.resumed = self._written = mark["instances"]
                return
        self._digest = hashlib.sha256()
        self._path.write_bytes(b"")
        self._append([COLUMNS])

    def add(self, part: Part, stream: Stream, chunk: Chunk) -> None:
        assert len(part.streams) == 1
        columns = _columns(part, stream, chunk)
        is_new = columns["instance"] >= self._written
        self._append(zip(*(x[is_new].tolist() for x in columns.values()), strict=True))
        self._written = max(self._written, int(columns["instance"][-1]) + 1)

    def _append(self, rows: Any) -> None:
        csv.writer(text := io.StringIO()).writerows(rows)
        self._digest.update(content := text.getvalue().encode())
        with self._path.open("ab") as file:
            file.write(content)

    def mark(self) -> dict[str, Any]:
        """What a checkpoint must know to resume this file."""
        size, digest = self._path.stat().st_size, self._digest.hexdigest()
        return {"instances": self._written, "bytes": size, "sha256": digest}
