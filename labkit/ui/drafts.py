"""Keeps what is typed in a panel's editor: a file for each edit, beside the store. docs/panel.md has the format."""

from __future__ import annotations

import contextlib
import json
import time
import uuid
import weakref
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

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
    change: str = ""  # its first line that is new, to tell it from others

    @staticmethod
    def new(text: str, target: str, knobs: dict[str, Any]) -> Draft:
        return Draft(uuid.uuid4().hex, text, target, knobs)

    @staticmethod
    def read(content: dict[str, Any]) -> Draft:
        id, text, target = (str(content[name]) for name in ("id", "text", "target"))
        return Draft(
            id, text, target, dict(content["knobs"]), float(content["made"]), str(content.get("change", ""))
        )


class Drafts:
    """Those of one owner. If the folder cannot be written, `trouble` says so, and they last as long as the panel.

    Other panels may list the same files, so none is ever written twice: a new text gets a new file, and then
    the one that it grew from goes, unless that is in another panel's editor.
    """

    _alive: ClassVar[weakref.WeakSet[Drafts]] = weakref.WeakSet()

    def __init__(self, folder: Path, owner: Owner) -> None:
        self.owner = owner
        self.trouble: str | None = None
        self.open = ""  # the id of the draft that is in the editor
        self._folder = folder
        self._kept: dict[str, tuple[Draft, Path]] = {}
        self._alive.add(self)
        for path in folder.glob("*.json"):
            with contextlib.suppress(OSError, ValueError, TypeError, KeyError):  # it is left as it is
                content = json.loads(path.read_bytes())
                if content["format"] == FORMAT and owner.claims(Owner(**content["owner"])):
                    draft = Draft.read(content)
                    draft = replace(draft, id=path.stem) if draft.id in self._kept else draft
                    self._kept[draft.id] = draft, path

    def all(self) -> list[Draft]:
        """The newest first."""
        return sorted((draft for draft, _ in self._kept.values()), key=lambda draft: -draft.made)

    def save(self, draft: Draft, successor_of: Draft | None = None) -> None:
        draft, path = replace(draft, made=time.time()), self._folder / f"{uuid.uuid4().hex}.json"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"format": FORMAT, "owner": asdict(self.owner), **asdict(draft)}))
            self.trouble = None
            self.delete(successor_of or draft)
        except OSError as error:
            self.trouble = f"Edits cannot be saved in {self._folder} ({error.strerror}). Copy yours."
        self._kept[draft.id] = draft, path

    def delete(self, draft: Draft) -> None:
        _, path = self._kept.pop(draft.id, (None, None))
        in_editors = (other._kept.get(other.open) for other in list(self._alive))
        if path and not any(held and held[1] == path for held in in_editors):
            with contextlib.suppress(OSError):
                path.unlink()
