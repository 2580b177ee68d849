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
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from functools import cache
from operator import itemgetter
from pathlib import Path
from typing import Any

from labkit.ir.printer import show
from labkit.ir.program import Program
from labkit.measuring.verdicts import CHECK, is_remembered, is_verdict
from labkit.runtime.measurement import Measurement, rank

FORMAT = 1
APPLICATION_ID = 0x4C4B4954  # "LKIT"
_COLUMNS = """(
        id INTEGER PRIMARY KEY, made REAL NOT NULL, name TEXT NOT NULL,
        problem TEXT NOT NULL, inputs TEXT NOT NULL, device TEXT NOT NULL, program TEXT NOT NULL,
        latest INTEGER NOT NULL, seconds REAL, measurement TEXT NOT NULL)"""
_SCHEMA = (
    f"CREATE TABLE trials {_COLUMNS}",
    "CREATE INDEX by_program ON trials (program, inputs, device) WHERE latest",
    "CREATE INDEX by_time ON trials (problem, device, inputs, seconds) WHERE latest",
    "CREATE INDEX by_age ON trials (problem, device, id) WHERE latest",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)
_ROW = "(NULL, :made, :name, :problem, :inputs, :device, :program, :latest, :seconds, :measurement)"
_TIMED = "WHERE problem = ? AND device = ? AND latest AND seconds IS NOT NULL"
# The + keeps SQLite to the index of programs: one problem may have very many rows.
_SAME_KEY = (
    "program = :program AND inputs = :inputs AND device = :device AND +problem = :problem AND "
    "entry(measurement, 'recipe') = :recipe"
)


@dataclass(frozen=True)
class Key:
    problem: str
    inputs: str  # the data, with the tolerance and whatever else they are judged by
    device: str
    program: str
    recipe: str = ""  # what the user wrote, at this setting; empty in rows from the first check


@dataclass(frozen=True, repr=False, kw_only=True)
class Record(Measurement):
    """A measurement, with what it was made of. The defaults are those of rows from the first check."""

    key: Key
    name: str
    made: float
    check: int = 1
    data: str = ""  # the digest of the inputs alone
    shapes: dict[str, list[int]] | None = None
    rtol: float | None = None
    atol: float | None = None
    timeout: float = 0.0


_IN_JSON = [field.name for field in fields(Record) if field.name not in ("key", "name", "made")]


def program_key(program: Program) -> str:
    """Covers the source with its includes, the build options, the launches and the fixed arguments."""
    launches = [
        (launch.kernel, launch.args, launch.global_size, launch.local_size) for launch in program.launches
    ]
    arrays = [(array.name, array.shape) for array in program.arrays]
    parts = [program.source, program.options, launches, arrays, [scalar.bits for scalar in program.scalars]]
    parts += [launch.parameters for launch in program.launches if launch.parameters is not None]
    return hashlib.sha256(json.dumps(parts, default=show).encode()).hexdigest()


def _encode(record: Record) -> dict[str, Any]:
    """The columns of a row. Whatever is wrong with the values shows here, and is not blamed on the file."""
    content = {name: getattr(record, name) for name in _IN_JSON} | {"recipe": record.key.recipe}
    return asdict(record.key) | {
        "made": record.made,
        "name": record.name.encode(errors="backslashreplace").decode(),
        "latest": is_remembered(record),
        "seconds": record.seconds,
        "measurement": json.dumps(content),
    }


def _decode(row: Sequence[Any]) -> Record:
    _, made, name, problem, inputs, device, program, _, _, text = row
    content = dict(json.loads(text))
    key = Key(problem, inputs, device, program, content.get("recipe", ""))
    return Record(key=key, name=name, made=made, **{n: content[n] for n in _IN_JSON if n in content})


def _connect(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=30, isolation_level=None, check_same_thread=False)
    # SQLite's own json_extract may refuse Infinity and NaN, which a knob or a tolerance can be.
    db.create_function("entry", 2, lambda text, name: json.loads(text).get(name), deterministic=True)
    return db


class ResultStore:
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
        except sqlite3.ProgrammingError:  # a value that SQLite cannot take: the file is sound
            raise
        except (sqlite3.OperationalError, OSError) as error:
            self._report(f"{self.path} cannot be written ({error}). Free some space, or set LABKIT_HOME")
        except sqlite3.DatabaseError as error:
            self._file = None
            self._report(
                f"{self.path} is damaged ({error}), and was left as it is. Move it away to start afresh"
            )

    def _open(self) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        db = _connect(self.path)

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
            cause = f"{self.path} has format {version}, from a newer labkit, and was left as it is."
            return self._report(f"{cause} Upgrade labkit")
        db.execute("PRAGMA synchronous = NORMAL")
        self._file = db

    def _databases(self, create: bool = False) -> list[sqlite3.Connection]:
        """The newest results first. Reading alone makes no file."""
        with self._surviving():
            if not self._opened and (create or self.path.exists()):
                self._opened = True
                self._open()
        return [db for db in (self._memory, self._file) if db]

    def _select(
        self, table: str, tail: str, *values: Any, columns: str = "*", read: Callable[..., Any] = _decode
    ) -> list[Any]:
        found: list[Any] = []
        with self._lock:
            for db in self._databases():
                with self._surviving():
                    if not db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", [table]).fetchall():
                        continue
                    rows = db.execute(f"SELECT {columns} FROM {table} {tail}", values).fetchall()
                    try:
                        found += map(read, rows)
                    except (ValueError, TypeError) as error:
                        raise sqlite3.DatabaseError(error) from None
        return found

    def _write(self, statements: Sequence[str], record: Record) -> None:
        """Commits at once."""
        row = _encode(record)

        def write(db: sqlite3.Connection) -> None:
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in statements:
                    db.execute(statement, row)

        with self._lock:
            self._databases(create=True)
            with self._surviving():
                if self._file and not self.trouble:
                    return write(self._file)
            if self._memory is None:
                self._memory = _connect(":memory:")
                for statement in _SCHEMA:
                    self._memory.execute(statement)
            write(self._memory)

    def add(self, key: Key, name: object, measurement: Measurement, **circumstances: Any) -> Record:
        """Every measurement is kept, but only a verdict takes the place of an earlier one."""
        content = {field.name: getattr(measurement, field.name) for field in fields(Measurement)}
        record = Record(key=key, name=str(name), made=time.time(), check=CHECK, **content, **circumstances)
        retire = [f"UPDATE trials SET latest = 0 WHERE {_SAME_KEY} AND latest"] if is_verdict(record) else []
        self._write([*retire, f"INSERT INTO trials VALUES {_ROW}"], record)
        return record

    def add_winner(self, record: Record) -> None:
        """Notes the leader of a study. The table is made here, so that reading never changes a file."""
        statements = [
            f"CREATE TABLE IF NOT EXISTS winners {_COLUMNS}",
            f"DELETE FROM winners WHERE {_SAME_KEY}",
            f"INSERT INTO winners VALUES {_ROW}",
        ]
        self._write(statements, replace(record, made=time.time()))

    def winners(self, problem: str, device: str) -> list[Record]:
        """The newest first."""
        return self._select("winners", "WHERE problem = ? AND device = ? ORDER BY id DESC", problem, device)

    def of_program(self, program: str, device: str) -> list[Record]:
        """On any inputs and under any problem, the newest first."""
        tail = "WHERE program = ? AND device = ? AND latest ORDER BY id DESC"
        return self._select("trials", tail, program, device)

    def of_data(self, key: Key, data: str) -> list[Record]:
        """Of one program on the same data, however they were judged, the newest first."""
        tail = (
            "WHERE program = ? AND device = ? AND latest AND (inputs = ? OR entry(measurement, 'data') = ?) "
            "ORDER BY id DESC"
        )
        return self._select("trials", tail, key.program, key.device, key.inputs, data)

    def recent(self, problem: str, device: str, limit: int) -> list[Record]:
        tail = "WHERE problem = ? AND device = ? AND latest ORDER BY id DESC LIMIT ?"
        return self._select("trials", tail, problem, device, limit)

    def fastest(self, problem: str, device: str, inputs: str, limit: int) -> list[Record]:
        """The `limit` shortest times, with those that are known to be right first."""
        tail = f"{_TIMED} AND inputs = ? ORDER BY seconds LIMIT ?"
        return sorted(self._select("trials", tail, problem, device, inputs, limit), key=rank)

    def inputs(self, problem: str, device: str) -> list[str]:
        """Those on which the most settings were timed come first, then the newest."""
        tail = f"{_TIMED} GROUP BY inputs ORDER BY count(*) DESC, max(id) DESC"
        return self._select("trials", tail, problem, device, columns="inputs", read=itemgetter(0))

    def problems_called(self, name: str, device: str) -> list[str]:
        """Those that the first check stored under this name."""
        tail = "WHERE name = ? AND device = ? AND entry(measurement, 'recipe') IS NULL"
        return self._select("trials", tail, name, device, columns="DISTINCT problem", read=itemgetter(0))

    def problems_from(self, start: str, device: str) -> list[str]:
        """Those whose first word is `start`, the latest first."""
        tail = "WHERE problem >= ? AND problem < ? AND device = ? GROUP BY problem ORDER BY max(id) DESC"
        return self._select("trials", tail, start, f"{start}!", device, columns="problem", read=itemgetter(0))

    def everything(self) -> list[Record]:
        return self._select("trials", "ORDER BY id")


@cache
def _default_home() -> Path:
    from platformdirs import user_data_path

    return user_data_path("labkit", appauthor=False)


@cache
def _store_in(home: str) -> ResultStore:
    return ResultStore((Path(home).expanduser().absolute() if home else _default_home()) / "results.sqlite")


def store() -> ResultStore:
    return _store_in(os.environ.get("LABKIT_HOME", ""))
