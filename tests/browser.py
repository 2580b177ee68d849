"""A JupyterLab of its own, in Chromium: for the browser tests, and for the panel's benchmark."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import time
import urllib.request

import nbformat
from playwright.sync_api import sync_playwright

from labkit.cli import copy_notebooks

SETTINGS = {
    "apputils-extension/themes": '{"adaptive-theme": true}',
    "apputils-extension/notification": '{"fetchNews": "false", "checkForUpdates": false}',
}
SESSION = "window.jupyterapp?.shell.currentWidget?.sessionContext"


def command(page, name):
    page.evaluate("name => { jupyterapp.commands.execute(name) }", name)


def wait_for_python(page):
    page.wait_for_function(f"{SESSION}?.session?.kernel?.status === 'idle'", timeout=90_000)


def run_all(page):
    wait_for_python(page)
    command(page, "notebook:run-all-cells")


def restart(page):
    page.evaluate(f"{SESSION}.restartKernel()")
    wait_for_python(page)


def python(page, code):
    """What the code prints, in the notebook's kernel."""
    script = f"""async code => {{
        const request = {SESSION}.session.kernel.requestExecute({{code}});
        let printed = "";
        request.onIOPub = ({{content}}) => printed += content.text ?? content.evalue ?? "";
        await request.done;
        return printed;
    }}"""
    return page.evaluate(script, code).strip()


class Lab:
    def __init__(self, browser, folder, url):
        self.browser, self.folder, self.url = browser, folder, url

    def open(self, name, *cells, theme="light", size=(1280, 720)):
        """Runs a notebook, after writing it if `cells` are given. The file browser stays open."""
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            made = [nbformat.v4.new_code_cell(cell.strip()) for cell in cells]
            nbformat.write(nbformat.v4.new_notebook(cells=made, metadata=kernel), self.folder / name)
        viewport = dict(zip(("width", "height"), size, strict=True))
        permissions = ["clipboard-read", "clipboard-write"]
        page = self.browser.new_page(viewport=viewport, color_scheme=theme, permissions=permissions)
        page.goto(self.url.replace("?", f"/lab/workspaces/{secrets.token_hex(4)}/tree/{name}?"))
        run_all(page)
        return page

    def close(self, page):
        page.evaluate(f"{SESSION}.shutdown()")
        page.close()


def _wait_for_server(port):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(300):
        with contextlib.suppress(OSError):
            return direct.open(f"http://127.0.0.1:{port}/api").close()
        time.sleep(0.2)


@contextlib.contextmanager
def jupyterlab(folder, chromium):
    copy_notebooks(folder)
    for plugin, text in SETTINGS.items():
        path = folder / ".settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    token = secrets.token_hex()
    flags = (
        f"--no-browser --allow-root --ip=127.0.0.1 --port={port} --IdentityProvider.token={token} "
        "--expose-app-in-browser --LabApp.extension_manager=readonly"
    )
    environment = {name: value for name, value in os.environ.items() if name != "MPLBACKEND"} | {
        "JUPYTERLAB_SETTINGS_DIR": str(folder / ".settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / ".spaces"),
        "LABKIT_HOME": str(folder / ".home"),
    }
    with (folder / ".log").open("w") as log:
        arguments = [sys.executable, "-m", "jupyterlab", *flags.split()]
        server = subprocess.Popen(arguments, cwd=folder, env=environment, stderr=log)
    try:
        _wait_for_server(port)
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(
                executable_path=chromium, ignore_default_args=["--hide-scrollbars"]
            )
            yield Lab(browser, folder, f"http://127.0.0.1:{port}?token={token}")
    finally:
        server.terminate()
        server.wait(60)
