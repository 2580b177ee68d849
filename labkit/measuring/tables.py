"""Writes measurements as CSV and JSON."""

from __future__ import annotations

import csv
import json
from collections.abc import Sequence
from dataclasses import fields
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from labkit.errors import LabkitError
from labkit.measuring.store import Record
from labkit.runtime.measurement import Measurement

FORMAT = 1
_COLUMNS = (
    "status",
    "seconds",
    "spread",
    "runs",
    "gflops",
    "gbps",
    "device",
    "error",
    "name",
    "shapes",
    "date",
)


def _cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    is_formula = isinstance(value, str) and (
        value.lstrip().startswith(("=", "+", "-", "@")) or value[:1] in ("\t", "\r")
    )
    return f"'{value}" if is_formula else value


def _entry(m: Measurement) -> dict[str, Any]:
    entry = {field.name: getattr(m, field.name) for field in fields(Measurement)}
    if isinstance(m, Record):
        date = datetime.fromtimestamp(m.made, UTC).isoformat(timespec="seconds")
        entry |= {"name": m.name, "shapes": m.shapes, "date": date, "check": m.check}
    return entry


def _row(m: Measurement) -> list[Any]:
    entry: dict[str, Any] = _entry(m) | {"gflops": m.gflops, "gbps": m.gbps}
    shapes = entry.get("shapes") or {}
    entry["shapes"] = "; ".join(f"{name}: {' x '.join(map(str, shape))}" for name, shape in shapes.items())
    return [entry.get(column) for column in _COLUMNS]


def write(path: str | Path, measurements: Sequence[Measurement]) -> Path:
    path = Path(path)
    if path.suffix.lower() not in (".csv", ".json"):
        raise LabkitError(f"{path.name} must end in .csv or .json.")
    try:
        encoding = "utf-8-sig" if path.suffix.lower() == ".csv" else "utf-8"
        with path.open("w", newline="", encoding=encoding, errors="backslashreplace") as file:
            if path.suffix.lower() == ".json":
                json.dump({"format": FORMAT, "trials": [_entry(m) for m in measurements]}, file, indent=1)
                return path
            knobs = list(dict.fromkeys(name for m in measurements for name in m.knobs))
            header: list[Any] = [*(f"knob {name}" if name in _COLUMNS else name for name in knobs), *_COLUMNS]
            rows = [[*map(m.knobs.get, knobs), *_row(m)] for m in measurements]
            csv.writer(file).writerows([_cell(value) for value in row] for row in [header, *rows])
    except OSError as error:
        raise LabkitError(f"{path} cannot be written: {error.strerror}.") from None
    return path
