"""Expands a source's macros, so that each access has a place of its own in the text. Lines keep their numbers."""

from __future__ import annotations

import re
from typing import Any

UNROLLED, ROLLED = "/*unrolled*/", "/*rolled*/"  # what a loop's pragma or attribute becomes

# pcpp takes the `e` and the `f` of 1e-3f for names, so it is shown a stand-in.
_FLOAT = re.compile(r"(?<![\w.])(?:\d\w*\.|\.\d|\d+[eE]|0[xX]\w+[pP])(?:(?<=[eEpP])[+-]|[\w.])*")
_STAND_IN = re.compile(r"labkit_float_(\d+)_")
_HINT = re.compile(
    r"(?m)^[ \t]*#[ \t]*pragma[ \t]+((?:no)?unroll\b|clang loop\b|ivdep\b)(.*)"
    r'|_Pragma[ \t]*\([ \t]*"((?:no)?unroll\b|clang loop\b)([^"\n]*)"[ \t]*\)'
    r"|__attribute__[ \t]*\(\([ \t]*(opencl_unroll_hint)[ \t]*(\([^()\n]*\))?[ \t]*\)\)"
)
# One of these may have to start its block, which a probe now does.
_ROUNDING = re.compile(r"(?m)^[ \t]*#[ \t]*pragma[ \t]+(?:\w+[ \t]+FP_CONTRACT|clang fp)\b.*")
_JOINING = set("+-&|<>=*/")


def _hint(found: re.Match[str]) -> str:
    word, count, *_ = [*filter(None, found.groups()), ""]
    return UNROLLED if word in ("unroll", "opencl_unroll_hint") and count.strip("() \t") != "1" else ROLLED


def preprocessed(source: str, macros: str) -> str:
    """`macros` are directives that set what the device defines. What a macro makes is on the line of its use."""
    import pcpp

    class Expander(pcpp.Preprocessor):  # type: ignore[misc]
        def on_error(self, *_: Any) -> None:
            """The driver has built the source, and has the last word on its copy too."""

        def on_include_not_found(self, *_: Any) -> None:
            raise pcpp.OutputDirective(pcpp.Action.IgnoreAndPassThrough)

    floats: list[str] = []

    def hidden(number: re.Match[str]) -> str:
        floats.append(number[0])
        return f"labkit_float_{len(floats) - 1}_"

    expander = Expander()
    expander.parse(_FLOAT.sub(hidden, macros + re.sub(r"(?m)^[ \t]*#[ \t]*line\b.*", "", source)))
    lines = [""] * (source.count("\n") + 1)
    at, expanded = 0, False
    while token := expander.token():
        if token.value.strip():
            at = min(max(token.lineno - 1 - macros.count("\n"), at), len(lines) - 1)
        text = token.value if token.value.strip() else " "
        # -X is not a decrement where X is -1.
        apart = (expanded or getattr(token, "expanded_from", None)) and text[0] in _JOINING
        lines[at] += " " * bool(apart and lines[at][-1:] in _JOINING) + text
        expanded = bool(getattr(token, "expanded_from", None))
    expansion = _STAND_IN.sub(lambda found: floats[int(found[1])], "\n".join(lines))
    return _HINT.sub(_hint, _ROUNDING.sub("", expansion))
