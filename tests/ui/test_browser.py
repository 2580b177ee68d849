"""Drives the panel in real JupyterLab, in Chromium. LABKIT_SCREENSHOTS names a folder to keep pictures in."""

import os
import re
import secrets
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

from labkit.cli import copy_notebooks

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=90_000)
TILED = """
import numpy as np, labkit as lk
A, B, k = lk.tensor("A", (lk.size("m"), 96)), lk.tensor("B", (96, 120)), lk.axis("k", 96)
C = lk.compute("C", (A.shape[0], 120), lambda i, j: lk.sum(A[i, k] * B[k, j], k))
def tiled(tile=lk.knob(8, 16, 128), vec=lk.knob(1, 4)):
    s = lk.schedule(C).split("i", tile).split("j", vec, into=("j", "jv")).split("j", tile).split("k", 16)
    s = s.reorder("io", "jo", "ii", "ji", "ko", "ki", "jv").bind(io="group.y", jo="group.x", ii="local.x", ji="local.y")
    return s.cache_read("A", "local", at="ko").vectorize("jv")
panel = lk.lab(tiled, inputs={"m": 100})
panel
"""
HOSTILE = """
import numpy as np, labkit as lk
source = '''// <img src=x onerror="window.attacked = 1">
__kernel void shift(__global int *y) {
    __local int tile[8];
    tile[get_local_id(0)] = get_global_id(0);
    y[get_global_id(0)] = tile[7 - get_local_id(0)] / 100 + (get_global_id(0) > 40 ? STEP : 1);
}'''
lk.lab(lk.opencl(source, {"y": np.zeros(64, "int32")}, 64, 8, knobs={"STEP": [1, 2]}, expect={"y": np.ones(64)}))
"""


class Lab:
    def __init__(self, browser, folder, url):
        self.browser, self.folder, self.url = browser, folder, url

    def open(self, name, *cells, theme="light", height=1000):
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            nbformat.write(
                nbformat.v4.new_notebook(
                    cells=[nbformat.v4.new_code_cell(c.strip()) for c in cells], metadata=kernel
                ),
                self.folder / name,
            )
        page = self.browser.new_page(viewport={"width": 1280, "height": height}, color_scheme=theme)
        page.goto(self.url.replace("?", f"/lab/workspaces/{secrets.token_hex(4)}/tree/{name}?"))
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'",
            timeout=90_000,
        )
        page.evaluate("jupyterapp.shell.collapseLeft()")
        command(page, "notebook:run-all-cells")
        return page


def command(page, name):
    page.evaluate("name => { jupyterapp.commands.execute(name) }", name)


def keep(locator, name):
    if folder := os.environ.get("LABKIT_SCREENSHOTS"):
        locator.screenshot(path=Path(folder, f"{name}.png"))


def nudge(panel, knob, key="ArrowRight"):
    panel.locator(".widget-slider", has=panel.page.get_by_text(knob, exact=True)).locator(
        ".noUi-handle"
    ).press(key)


def press(panel, label):
    panel.get_by_role("button", name=label, exact=True).click()


@pytest.fixture(scope="module")
def lab(program, tmp_path_factory):
    chromium, folder, token = (
        program("chromium", "apt install chromium"),
        tmp_path_factory.mktemp("lab"),
        secrets.token_hex(),
    )
    copy_notebooks(folder)
    settings = folder / "settings"
    for plugin, text in {
        "apputils-extension/themes": '{"adaptive-theme": true}',
        "apputils-extension/notification": '{"fetchNews": "false", "checkForUpdates": false}',
        "notebook-extension/tracker": '{"windowingMode": "none"}',
    }.items():
        (path := settings / "@jupyterlab" / f"{plugin}.jupyterlab-settings").parent.mkdir(
            parents=True, exist_ok=True
        )
        path.write_text(text)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    flags = (
        f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token={token} "
        "--expose-app-in-browser"
    )
    offline = ["--LabApp.extension_manager=readonly"]
    places = {
        "JUPYTERLAB_SETTINGS_DIR": settings,
        "JUPYTERLAB_WORKSPACES_DIR": folder / "spaces",
        "LABKIT_HOME": folder / "home",
    }
    environment = {
        **{k: v for k, v in os.environ.items() if k != "MPLBACKEND"},
        **{k: str(v) for k, v in places.items()},
    }
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *flags.split(), *offline],
            cwd=folder,
            env=environment,
            stderr=log,
        )
    try:
        for _ in range(300):
            try:
                urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                    f"http://127.0.0.1:{port}/api"
                ).close()
                break
            except OSError:
                time.sleep(0.2)
        with sync_playwright() as playwright:
            yield Lab(
                playwright.chromium.launch(executable_path=chromium),
                folder,
                f"http://127.0.0.1:{port}?token={token}",
            )
    finally:
        server.terminate()
        server.wait(60)


@pytest.fixture(scope="module")
def panel(lab):
    page = lab.open("views.ipynb", TILED, theme="dark")
    expect(page.locator(".lk-verdict")).to_contain_text("Correct")
    return page.locator(".lk-panel")


def test_a_slider_gives_new_source_and_a_checked_time(lab):
    page = lab.open("01-vector-width.ipynb")
    panel = page.locator(".lk-panel").first
    expect(panel.locator(".lk-verdict")).to_contain_text(re.compile(r"Correct.*s ± .*GB/s.*numpy takes"))
    expect(panel.locator(".lk-code")).not_to_contain_text("float4")
    nudge(panel, "width")
    nudge(panel, "width")
    expect(
        panel.locator(".lk-changed", has_text="vload4")
        .or_(panel.locator(".lk-changed", has_text="float4"))
        .first
    ).to_be_visible()
    expect(panel.locator(".lk-verdict")).to_contain_text("Correct")
    panel.get_by_role("button", name="width=1, items=64").click()
    expect(panel.locator(".lk-code")).to_contain_text("computes one element")

    command(page, "docmanager:save")
    deadline = time.monotonic() + 30
    while "Correct" not in (lab.folder / "01-vector-width.ipynb").read_text() and time.monotonic() < deadline:
        page.wait_for_timeout(200)
    exported = subprocess.check_output(
        [sys.executable, "-m", "nbconvert", "--to=html", "--stdout", lab.folder / "01-vector-width.ipynb"],
        text=True,
    )
    assert "Correct: " in exported and "__kernel void compute_y" in exported
    expect(page.locator("[class^=lk-snapshot]")).to_be_hidden()


def test_the_matmul_notebook_runs_on_the_users_arrays(lab):
    page = lab.open("02-matmul.ipynb")
    for verdict in (page.locator(".lk-verdict").nth(n) for n in range(2)):
        expect(verdict).to_contain_text(re.compile("Correct.*GFLOP/s"))
    panel = page.locator(".lk-panel").first
    panel.locator(".lk-code").evaluate("box => box.scrollTop = 90")
    for knob, key in (
        ("rows", "ArrowLeft"),
        ("rows", "ArrowLeft"),
        ("vectors", "ArrowRight"),
        ("rows", "ArrowRight"),
    ):
        points = panel.locator(".lk-plot button").count()
        nudge(panel, knob, key)
        expect(panel.locator(".lk-plot button")).not_to_have_count(points)
    expect(panel.locator(".lk-verdict")).to_contain_text("numpy takes")
    assert panel.locator(".lk-code").evaluate("box => box.scrollTop") == 90
    keep(panel, "panel")
    panel.evaluate("panel => panel.closest('.jp-Cell').scrollIntoView()")
    keep(page, "notebook")


def test_an_impossible_setting_shows_its_reason_in_place(panel):
    nudge(panel, "tile", "End")
    expect(panel.locator(".lk-verdict")).to_contain_text(
        re.compile("Cannot run.*16384 work-items.*Try tile=16")
    )
    nudge(panel, "tile", "Home")
    expect(panel.locator(".lk-verdict")).to_contain_text("Correct")


@pytest.mark.parametrize(
    ("view", "shows"),
    [
        ("Advice", ".lk-finding:has-text('estimated')"),
        ("Steps", ".lk-steps button:has-text('lowering: barriers')"),
        ("Tiles", "img[alt*='one group']"),
        ("Memory", "td:has-text('read A_local')"),
        ("Roofline", "img[alt=Roofline]"),
        ("Arguments", "td:has-text('int64 as int32')"),
        ("Targets", ".lk-line:has-text('workgroupBarrier')"),
        ("Sanitize", "p:has-text('no race and no overrun')"),
    ],
)
def test_a_view_is_drawn_when_it_is_opened(panel, oclgrind, view, shows):
    expect(panel.locator(shows)).to_have_count(0)
    panel.get_by_role("button", name=view, exact=True).press("Enter")
    expect(panel.locator(shows).first).to_be_visible()
    keep(panel, view)


def test_a_pass_says_why_it_runs_where_it_does(panel):
    panel.get_by_role("button", name="Steps", exact=True).press("Enter")
    panel.locator(".lk-steps button:has-text('lowering: guards')").click()
    expect(panel.locator("p:has-text('This pass runs after barriers')")).to_be_visible()


def test_pointing_at_a_step_lights_its_lines(panel):
    press(panel, "Steps")
    panel.locator(".lk-steps button", has_text="cache_read").hover()
    expect(panel.locator(".lk-lit", has_text="barrier").first).to_be_visible()
    panel.locator(".lk-steps button", has_text="cache_read").click()
    expect(panel.locator(".lk-changed", has_text="A_local: local")).to_be_visible()
    keep(panel, "Steps-lit")


def test_compare_pins_a_setting_and_sweeps_the_size(panel):
    press(panel, "Compare")
    press(panel, "Pin this setting")
    nudge(panel, "vec")
    expect(panel.locator(".lk-pair")).to_contain_text(
        re.compile("Pinned: tile=8, vec=1.*Correct.*Current: tile=8, vec=4.*Correct", re.S)
    )
    press(panel, "Sweep the size")
    expect(panel.locator("img[alt='Time against size']")).to_be_visible()
    panel.get_by_label("Cold caches").check()
    expect(panel.locator(".lk-pair")).to_contain_text(re.compile(", cold.*Correct", re.S))
    keep(panel, "Compare")
    panel.get_by_label("Cold caches").uncheck()


def test_the_tune_button_searches_and_draws(panel):
    press(panel, "Tune")
    expect(panel).to_contain_text("Done: 4 trials, and 2 settings dropped")
    expect(panel.locator("img[alt^='Best so far']")).to_be_visible()
    keep(panel, "Tuning")


def test_an_edited_kernel_keeps_its_check(panel):
    press(panel, "Edit this kernel")
    editor = panel.locator("textarea")
    expect(editor).to_have_value(re.compile("__kernel"))
    editor.fill(editor.input_value().replace("+= A_local", "-= A_local"))
    press(panel, "Build and run")
    expect(panel.locator(".lk-verdict")).to_contain_text(re.compile(r"Wrong result.*C\[0, 0\] is"))
    keep(panel, "Edit")
    press(panel, "Back to generated")
    expect(panel.locator(".lk-verdict").first).to_contain_text("Correct")


def test_faults_show_on_their_lines_and_text_stays_text(lab, oclgrind):
    page = lab.open("hostile.ipynb", HOSTILE)
    panel = page.locator(".lk-panel")
    expect(panel.locator(".lk-code")).to_contain_text('<img src=x onerror="window.attacked = 1">')
    nudge(panel, "STEP")
    expect(panel.locator(".lk-verdict")).to_contain_text("y[41] is 2, but should be 1")
    expect(panel.locator("img[alt='Where the result is wrong']")).to_be_visible()
    press(panel, "Sanitize")
    expect(panel.locator(".lk-faulty", has_text="tile[7 -")).to_be_visible()
    keep(panel, "faults")
    press(panel, "Edit this kernel")
    panel.locator("textarea").fill('\n\n#error <img src=x onerror="window.attacked = 1">')
    press(panel, "Build and run")
    expect(panel.locator(".lk-verdict")).to_contain_text(re.compile(r"kernel.cl:3.*<img src=x"))
    assert page.evaluate("window.attacked") is None
