"""A real JupyterLab under headless Chromium. Screenshots go to the test's own folder."""

import importlib.util
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager

from tests.support.environments import unavailable
from tests.support.waiting import until

LAB_OPTIONS = [
    *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser"),
    *("--LabApp.news_url=None", "--LabApp.extension_manager=readonly"),
    "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
]
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false"},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
BROWSER_OPTIONS = [
    *("--disable-background-networking", "--disable-component-update", "--disable-quic"),
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(width):
    chromium = shutil.which("chromium")
    if not (chromium and all(map(importlib.util.find_spec, ("playwright", "jupyterlab")))):
        unavailable("needs Chromium and the browser extra")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=BROWSER_OPTIONS)
        page = browser.new_page(viewport={"width": width, "height": 760})
        page.set_default_timeout(180_000)
        yield page


@contextmanager
def open_lab(site, tmp_path, notebook):
    for name, values in SETTINGS.items():
        file = tmp_path / "settings" / f"{name.replace(':', '/')}.jupyterlab-settings"
        file.parent.mkdir(parents=True)
        file.write_text(json.dumps(values))
    environment = site.environment() | {
        "JUPYTER_RUNTIME_DIR": str(tmp_path / "run"),
        "JUPYTERLAB_SETTINGS_DIR": str(tmp_path / "settings"),
    }
    command = [sys.executable, "-m", "jupyterlab", *LAB_OPTIONS]
    with open_page(1000) as page, subprocess.Popen(command, cwd=tmp_path, env=environment) as lab:
        try:
            until(lambda: list(tmp_path.glob("run/jpserver-*-open.html")), timeout=180)
            server = json.loads(next(tmp_path.glob("run/jpserver-*.json")).read_text())
            page.goto(f"{server['url']}doc/tree/{notebook}?token={server['token']}")
            try:
                wait_for_idle(page)
                yield page
            finally:
                page.screenshot(path=tmp_path / "end.png")
        finally:
            lab.terminate()


def wait_for_idle(page):
    page.wait_for_function(
        "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
    )


def lab_command(page, name, **arguments):
    page.evaluate("([name, a]) => { jupyterapp.commands.execute(name, a) }", [name, arguments])
