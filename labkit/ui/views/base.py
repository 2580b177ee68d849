"""What a view is, and when its drawing still holds."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

from labkit.errors import LabkitError
from labkit.problems.edited import Editable
from labkit.problems.sources import marked_name
from labkit.runtime.measurement import failure
from labkit.runtime.stopping import Stopped
from labkit.tracing.trace import Place
from labkit.ui.markup import note, sentence
from labkit.ui.snapshot import Drawing, Snapshot

_MOST_LINES = 3


@dataclass(frozen=True)
class View:
    """An "instant" view is drawn with the page. The others are drawn in the background, when they are open:
    a "quick" one before the kernel is measured; a "slow" one, or one `in_worker`, after. `head` is always instant.
    """

    name: str
    draw: Callable[[Snapshot], Drawing | str]
    pace: Literal["instant", "quick", "slow"] = "quick"
    head: Callable[[Snapshot], object] = lambda _: None
    choices: tuple[str, ...] = ()  # of the views' controls, those that its drawing depends on
    depends: Callable[[Snapshot], Hashable] = lambda _: None  # and whatever else, beside the subject
    of_source: bool = True  # whether it is about the kernel on show, not about all that were tried
    needs_ir: bool = False
    measures: bool = False  # whether it shows measurements
    in_worker: Callable[[Snapshot], bool] = lambda _: False  # whether it needs the one that measures
    waiting: str = "Drawing…"

    def key(self, now: Snapshot) -> Hashable:
        return self.name, now.subject, tuple(map(now.choices.get, self.choices)), self.depends(now)

    def suits(self, now: Snapshot) -> bool:
        return not (self.needs_ir and is_handwritten(now))

    def current(self, now: Snapshot) -> Drawing | None:
        """The drawing of this very snapshot, if there is one yet."""
        if self.pace == "instant":
            return self.drawn(now)
        key, drawing = now.drawings.get(self.name, (None, None))
        return drawing if key == self.key(now) else None

    def is_due(self, now: Snapshot) -> bool:
        return self.pace != "instant" and self.current(now) is None

    def drawn(self, now: Snapshot) -> Drawing:
        try:
            if not self.suits(now):
                raise LabkitError(
                    "this view is drawn from the compiler's IR, which hand-written source lacks."
                )
            if self.of_source and now.source.program is None:
                raise LabkitError("this setting has no kernel.")
            drawn = self.draw(now)
        except Stopped:
            raise
        except LabkitError as error:
            drawn = note(sentence(str(error)))
        except Exception as error:
            drawn = note(f"This view could not be drawn: {failure(error, {}).error}")
        return drawn if isinstance(drawn, Drawing) else Drawing(drawn)


def is_handwritten(now: Snapshot) -> bool:
    return isinstance(now.subject.problem, Editable)


def chosen_number(now: Snapshot, name: str, count: int) -> int:
    """Where a view's slider stands, of `count` places."""
    return max(min(int(now.choices.get(name, 0)), count - 1), 0)


def own_file(now: Snapshot) -> str:
    """The name by which places mean the source on show. Generated source has none."""
    problem = now.subject.problem
    return marked_name(problem.filename) if isinstance(problem, Editable) else ""


def lines_in_words(places: Sequence[Place], own: str) -> str:
    named = [f"{line}{f' of {name}' * (name != own)}" for name, line in places[:_MOST_LINES]]
    last = "others" if places[_MOST_LINES:] else named.pop() if named else ""
    return f"lines {', '.join(named)} and {last}" if named else f"line {last}"
