"""Keeps what is typed in a panel's editor: a file for each edit, beside the store. docs/panel.md has the format."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

FORMAT = 1


@dataclass(frozen=True)
class Owner:
    """The kernel that a panel was opened on, and the notebook's cell that opened it, if that is known."""

    name: str
    identity: str
    cell: str
    generated: bool

    def claims(self, other: Owner) -> bool:
        """An edit is still offered after its cell has been changed, or its code moved to another cell."""
        if self.generated != other.generated:
            return False
        if self.cell and self.cell == other.cell:
            return self.name == other.name or not self.generated
        return (self.name, self.identity) == (other.name, other.identity)


@dataclass(frozen=True)
class Draft:
    """An edit of a generated kernel keeps its launch, so `target` and `knobs` say which source it began as."""

    id: str
    text: str
    target: str
    knobs: dict[str, Any]
    made: float = 0.0

    @staticmethod
    def new(text: str, target: str, knobs: dict[str, Any]) -> Draft:
        return Draft(uuid.uuid4().hex, text, target, knobs)

    @staticmethod
    def read(content: dict[str, Any]) -> Draft:
        texts = (str(content[name]) for name in ("id", "text", "target"))
        return Draft(next(texts), next(texts), next(texts), dict(content["knobs"]), float(content["made"]))


class Drafts:
    """Those of one owner. If the folder cannot be written, `trouble` says so, and they last as long as the panel."""

    def __init__(self, folder: Path, owner: Owner) -> None:
        self.owner = owner
        self.trouble: str | None = None
        self._folder = folder
        self._kept: dict[str, Draft] = {}
        self._paths: dict[str, Path] = {}
        for path in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # it is left as it is
                content = json.loads(path.read_bytes())
                if content["format"] == FORMAT and owner.claims(Owner(**content["owner"])):
                    draft = Draft.read(content)
                    self._kept[draft.id], self._paths[draft.id] = draft, path

    def all(self) -> list[Draft]:
        """The newest first."""
        return sorted(self._kept.values(), key=lambda draft: -draft.made)

    def _path(self, draft: Draft) -> Path:
        return self._paths.setdefault(draft.id, self._folder / f"{uuid.uuid4().hex}.json")

    def save(self, draft: Draft) -> None:
        draft = self._kept[draft.id] = replace(draft, made=time.time())
        path = self._path(draft)
        unfinished = path.with_suffix(".part")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            unfinished.write_text(
                json.dumps({"format": FORMAT, "owner": asdict(self.owner), **asdict(draft)})
            )
            unfinished.replace(path)
            self.trouble = None
        except OSError as error:
            self.trouble = f"Edits cannot be saved in {self._folder} ({error.strerror}). Copy yours."

    def delete(self, draft: Draft) -> None:
        self._kept.pop(draft.id, None)
        with contextlib.suppress(OSError):
            self._path(draft).unlink()
