"""The life of an edit: the text in the editor, the kernels that were built from it, and the texts that are kept."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from labkit.errors import ignoring_refusals
from labkit.ir.target import Target
from labkit.problems import sources
from labkit.problems.base import Problem
from labkit.problems.edited import Editable, Edited
from labkit.scheduling.knobs import Setting, describe, settle
from labkit.ui.drafts import Draft, Drafts
from labkit.ui.snapshot import Subject


class Editing:
    """A text is saved as soon as it differs from its base, the kernel that the edit began as."""

    def __init__(self, original: Problem, drafts: Drafts) -> None:
        self.original = original
        self.drafts = drafts
        self.draft: Draft | None = None
        self._base: Editable | None = None
        self._typed = False  # whether a person has typed in the open draft
        self._bases: dict[tuple[str, Target], Edited] = {}
        self._built: dict[tuple[Editable, str], Editable] = {}

    @property
    def touched(self) -> bool:
        return bool(self.draft and self._base and self.draft.text != self._base.text)

    def kept(self) -> list[Draft]:
        """Those to offer, the newest first: each text once, and none that is on show or in the cell."""
        seen = {self.draft.text if self.draft else None, getattr(self.original, "text", None)}
        offered = []
        for draft in self.drafts.all():
            if draft.text not in seen:
                seen.add(draft.text)
                offered.append(draft)
        return offered

    def label(self, subject: Subject) -> str:
        edits = list(self._built.values())
        edit = f"edit {edits.index(subject.problem) + 1}" if subject.problem in edits else ""
        return ", ".join(filter(None, [edit, describe(subject.setting)]))

    def _base_at(self, setting: Setting, target: Target) -> Editable:
        if isinstance(self.original, Editable):
            return self.original
        key = describe(setting), target
        if key not in self._bases:
            self._bases[key] = Edited(self.original, setting, target)
        return self._bases[key]

    def _open(self, base: Editable, text: str) -> None:
        """Under a new id, so that no two editors ever write to one draft."""
        fresh = Draft.new(text, "", {})
        if isinstance(base, Edited) and base is not self.original:
            fresh = Draft.new(text, base.target.name, base.setting)
        same = (
            d for d in self.drafts.all() if (d.text, d.target, d.knobs) == (text, fresh.target, fresh.knobs)
        )
        self.draft, self._base, self._typed = fresh, base, False
        self.drafts.open = fresh.id
        self._save(next(same, None))

    def _save(self, successor_of: Draft | None = None) -> None:
        assert self.draft and self._base
        old = set(self._base.text.split("\n"))
        change = next(
            (line.strip() for line in self.draft.text.split("\n") if line.strip() and line not in old), ""
        )
        self.draft = replace(self.draft, change=change[:200])
        if self.touched:
            self.drafts.save(self.draft, successor_of)
        else:
            self.drafts.delete(self.draft)

    def begin(self, subject: Subject) -> None:
        if self.draft is None:
            base = self._base_at(subject.setting, subject.target)
            self._open(base, base.text)

    def close(self) -> None:
        self.draft = self._base = None
        self.drafts.open = ""

    def type(self, draft: Draft) -> None:
        """Text for a draft that is no longer open, which was on its way or could not be sent, is kept too."""
        draft = replace(draft, text=sources.tidy(draft.text))
        if self.draft and self.draft.id == draft.id:
            self.draft, self._typed = replace(self.draft, text=draft.text), True
            self._save()
        else:
            self.drafts.save(draft)

    def put(self, text: str) -> None:
        """Replaces the editor's text. What a person had typed there is kept apart."""
        assert self.draft and self._base
        if self._typed:
            self._open(self._base, sources.tidy(text))
        else:
            self.draft = replace(self.draft, text=sources.tidy(text))
            self._save()

    def restore(self, draft: Draft, now: Subject, targets: Iterable[Target]) -> None:
        """On the source that it began as; or, if that cannot be made any more, on the one on show."""
        base = None
        for target in (target for target in (now.target, *targets) if target.name == draft.target):
            with ignoring_refusals():
                base = base or self._base_at(settle(self.original.knobs(target), draft.knobs), target)
        self._open(base or self._base or self._base_at(now.setting, now.target), draft.text)
        self._typed = True

    def return_to(self, problem: Problem) -> None:
        """Puts a kernel that was built earlier in the editor; or closes that, for the original."""
        found = [key for key, built in self._built.items() if built is problem]
        self._open(*found[0]) if found else self.close()
        self._typed = True

    def build(self, target: Target) -> tuple[Problem, Setting | None]:
        """The kernel for the editor's text. An untouched one is the original, at the setting that it began as."""
        assert self.draft and self._base
        base, text = self._base, self.draft.text
        if not self.touched and base is self.original:
            return base, None
        if not self.touched and isinstance(base, Edited) and base.target == target:
            return self.original, base.setting
        if (base, text) not in self._built:
            self._built[base, text] = base.with_text(text)
        return self._built[base, text], None

    def delete(self, draft: Draft) -> None:
        for twin in self.drafts.all():
            if twin.text == draft.text:
                self.drafts.delete(twin)
