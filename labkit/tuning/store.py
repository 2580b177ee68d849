"""The results store: one SQLite file under LABKIT_HOME. docs/tuning.md describes its format."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import sqlite3
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from labkit.codegen.program import Program
from labkit.runtime.measurement import Measurement

FORMAT = 1
APPLICATION_ID = 0x4C4B4954  # "LKIT"
_SCHEMA = (
    """CREATE TABLE trials (
        id INTEGER PRIMARY KEY, made REAL NOT NULL, name TEXT NOT NULL,
        problem TEXT NOT NULL, inputs TEXT NOT NULL, device TEXT NOT NULL, program TEXT NOT NULL,
        latest INTEGER NOT NULL, seconds REAL, measurement TEXT NOT NULL)""",
    "CREATE INDEX by_program ON trials (program, inputs, device) WHERE latest",
    "CREATE INDEX by_time ON trials (problem, device, inputs, seconds) WHERE latest",
    "CREATE INDEX by_age ON trials (problem, device, id) WHERE latest",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_FIELDS = {field.name for field in fields(Measurement)}


@dataclass(frozen=True)
class Key:
    problem: str
    inputs: str
    device: str
    program: str


def program_key(program: Program) -> str:
    """Covers the source with its includes, the build options, the launches and the fixed arguments."""
    launches = [
        (launch.kernel, launch.args, launch.global_size, launch.local_size) for launch in program.launches
    ]
    arrays = [(array.name, array.shape) for array in program.arrays]
    parts = [program.source, program.options, launches, arrays, [scalar.bits for scalar in program.scalars]]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _decode(text: str) -> Measurement:
    return Measurement(**{name: value for name, value in json.loads(text).items() if name in _FIELDS})


class Store:
    """If the file cannot be used, `trouble` says why, and results are kept in memory instead."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.trouble: str | None = None
        self._lock = threading.RLock()
        self._file: sqlite3.Connection | None = None
        self._memory: sqlite3.Connection | None = None
        self._opened = False

    def _report(self, cause: str) -> None:
        if self.trouble is None:
            self.trouble = f"Results cannot be saved: {cause}. They are kept only until Python exits."
            warnings.warn(self.trouble, stacklevel=2)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            self._report(f"{self.path} cannot be written ({error}). Free some space, or set LABKIT_HOME")
        except (sqlite3.DatabaseError, ValueError, TypeError) as error:
            self._file = None
            self._report(
                f"{self.path} is damaged ({error}), and was left as it is. Move it away to start afresh"
            )

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        db = sqlite3.connect(self.path, timeout=30, isolation_level=None, check_same_thread=False)

        def header() -> tuple[int, ...]:
            query = (
                "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) FROM "
                "pragma_application_id, pragma_user_version"
            )
            return tuple(db.execute(query).fetchone())

        if header() == (0, 0, 0):
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA if header() == (0, 0, 0) else ():
                    db.execute(statement)
        application, version, _ = header()
        if application != APPLICATION_ID:
            raise sqlite3.DatabaseError("it is not a labkit store")
        if version > FORMAT:
            return self._report(
                f"{self.path} has format {version}, from a newer labkit, and was left as it is. Upgrade "
                "labkit"
            )
        db.execute("PRAGMA synchronous = NORMAL")
        self._file = db

    def _databases(self, create: bool = False) -> list[sqlite3.Connection]:
        """The newest results first. Reading alone makes no file."""
        with self._surviving():
            if not self._opened and (create or self.path.exists()):
                self._opened = True
                self._open()
        return [db for db in (self._memory, self._file) if db]

    def _select(self, tail: str, values: Sequence[Any]) -> list[tuple[Key, Measurement]]:
        found = []
        with self._lock:
            for db in self._databases():
                with self._surviving():
                    rows = db.execute(
                        f"SELECT problem, inputs, device, program, measurement FROM trials {tail}", values
                    )
                    found += [(Key(*row[:4]), _decode(row[4])) for row in rows]
        return found

    def add(self, key: Key, name: str, measurement: Measurement) -> None:
        """Commits at once. An earlier measurement of the same program stays, but is no longer the latest."""

        def write(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                same = "program = :program AND inputs = :inputs AND device = :device AND latest"
                db.execute(f"UPDATE trials SET latest = 0 WHERE {same}", asdict(key))
                row = (
                    time.time(),
                    name,
                    *asdict(key).values(),
                    measurement.seconds,
                    json.dumps(asdict(measurement)),
                )
                db.execute("INSERT INTO trials VALUES (NULL, ?, ?, ?, ?, ?, ?, 1, ?, ?)", row)

        with self._lock:
            self._databases(create=True)
            with self._surviving():
                if self._file and not self.trouble:
                    return write(self._file)
            if self._memory is None:
                self._memory = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
                for statement in _SCHEMA:
                    self._memory.execute(statement)
            write(self._memory)

    def get(self, key: Key) -> Measurement | None:
        found = self._select(
            "WHERE program = ? AND inputs = ? AND device = ? AND latest",
            (key.program, key.inputs, key.device),
        )
        return found[0][1] if found else None

    def recent(self, problem: str, device: str, limit: int) -> list[tuple[Key, Measurement]]:
        return self._select(
            "WHERE problem = ? AND device = ? AND latest ORDER BY id DESC LIMIT ?", (problem, device, limit)
        )

    def fastest(self, problem: str, device: str, inputs: str, limit: int) -> list[tuple[Key, Measurement]]:
        tail = (
            "WHERE problem = ? AND device = ? AND inputs = ? AND latest AND seconds IS NOT NULL ORDER BY "
            "seconds LIMIT ?"
        )
        return sorted(
            self._select(tail, (problem, device, inputs, limit)), key=lambda row: row[1].seconds or 0
        )

    def everything(self) -> list[Measurement]:
        return [measurement for _, measurement in self._select("ORDER BY id", ())]


@cache
def _default_home() -> Path:
    from platformdirs import user_data_path

    return user_data_path("labkit", appauthor=False)


@cache
def _store_in(home: str) -> Store:
    return Store((Path(home).expanduser().absolute() if home else _default_home()) / "results.sqlite")


def store() -> Store:
    return _store_in(os.environ.get("LABKIT_HOME", ""))
