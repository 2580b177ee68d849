"""The views, grouped by the question that they answer. Each is drawn from one snapshot."""

from __future__ import annotations

from labkit.ui.views import assembly, code, speed, trials

_BY_QUESTION = {
    "The code": (code.STEPS, code.ARGUMENTS, code.TARGETS, assembly.ASSEMBLY, code.SANITIZE),
    "Why it is slow": (speed.ADVICE, speed.MEMORY, speed.TILES, speed.ROOFLINE),
    "What was tried": (trials.HISTORY, trials.COMPARE, trials.TUNING),
}
GROUPS = {question: [view.name for view in views] for question, views in _BY_QUESTION.items()}
VIEWS = {view.name: view for views in _BY_QUESTION.values() for view in views}
