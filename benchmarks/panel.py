"""The panel in Chromium: from a slider's step to new source on the screen, and to a checked time."""

from __future__ import annotations

import random
import shutil
import statistics
import sys
from pathlib import Path
from typing import Any

from common import header, row, scratch_folder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browser import jupyterlab, python

CELL = """
import os
os.environ.update(LABKIT_HOME={home!r}, POCL_CACHE_DIR={home!r}, CUDA_CACHE_PATH={home!r})
import labkit as lk, labkit.ui.ahead
labkit.ui.ahead._MOST_AHEAD *= {ahead}
panel = lk.lab(lk.ops.matmul(lk.tensor("A", (512, 384)), lk.tensor("B", (384, 640)), name="C"))
panel
"""
# Gives the milliseconds until each has been painted.
STEP = """async ([slider, by, timed]) => {
    const text = (selector) => document.querySelector(selector)?.textContent;
    const [source, subject, started] = [text(".lk-code"), text(".lk-subject"), performance.now()];
    const until = (test) => new Promise((done) => {
        const watcher = new MutationObserver(() => {
            if (!test()) return;
            watcher.disconnect();
            requestAnimationFrame(() => setTimeout(() => done(performance.now() - started)));
        });
        watcher.observe(slider.closest(".lk-panel"), { subtree: true, attributes: true, characterData: true });
    });
    const moved = () => text(".lk-subject") !== subject;
    const waits = [until(moved), timed && until(() => moved() && document.querySelector(".lk-good"))];
    slider.value = Number(slider.value) + by;
    slider.dispatchEvent(new Event("input", { bubbles: true }));
    const [shown, checked] = await Promise.all(waits);
    return text(".lk-code") !== source && [shown, checked];
}"""
STEPS, PAUSE, QUICK = 12, 7.0, 0.2


def walk(lab: Any, ahead: bool, pause: float, seed: int) -> list[list[float]]:
    """The same random steps for one seed, each to a source that has not been seen. Every cache starts empty."""
    page = lab.open(
        f"{ahead} {pause} {seed}.ipynb".replace(" ", "-"), CELL.format(home=scratch_folder(), ahead=ahead)
    )
    page.locator(".lk-good", has_text="peak").wait_for(timeout=120_000)
    sliders, rng, times = page.locator(".lk-knobs [type=range]"), random.Random(seed), []
    at = tuple(sliders.evaluate_all("all => all.map(x => Number(x.value))"))
    ends, seen = sliders.evaluate_all("all => all.map(x => Number(x.max))"), {at}
    while len(times) < STEPS:
        page.wait_for_timeout(1000 * pause)
        moves = [(n, by, (*at[:n], at[n] + by, *at[n + 1 :])) for n in range(len(at)) for by in (-1, 1)]
        n, by, at = rng.choice([x for x in moves if 0 <= x[2][x[0]] <= ends[x[0]] and x[2] not in seen])
        seen.add(at)
        times += filter(None, [page.evaluate(STEP, [sliders.nth(n).element_handle(), by, pause == PAUSE])])
    assert python(page, "print(panel.wait().status)") == "ok"
    lab.close(page)
    return times


def main() -> None:
    with jupyterlab(Path(scratch_folder()), shutil.which("chromium")) as lab:
        quick = [shown for seed in range(3) for shown, _ in walk(lab, True, QUICK, seed)]
        paused = {ahead: walk(lab, ahead, PAUSE, 0) for ahead in (True, False)}
    header("Milliseconds", "Median", "Slowest")
    checked = {ahead: [time for _, time in times] for ahead, times in paused.items()}
    for label, times in {
        "To source, a step every 0.2 s": quick,
        "To source, after a pause": [shown for shown, _ in paused[True]],
        "To a checked time after a pause": checked[True],
        "The same with no building ahead": checked[False],
    }.items():
        row(label, statistics.median(times), max(times))
    row("Ratio", statistics.median(checked[True]) / statistics.median(checked[False]), "")


if __name__ == "__main__":
    main()
