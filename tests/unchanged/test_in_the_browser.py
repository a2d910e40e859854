"""The Colab kernel in a real JupyterLab."""

from contextlib import suppress

import nbformat
import pytest

from tests.support.lab import lab_command, open_lab
from tests.support.waiting import until
from tests.unchanged import published

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


def test_a_notebook_runs_completes_and_releases_when_it_is_closed(cloud, colab_kernel, tmp_path):
    cells = ["remote_model = 1", *published.PLOTS, "def train():\n    return 1 / 0\ntrain()", ""]
    notebook = nbformat.read(published.write(tmp_path / "My study.ipynb", cells), 4)
    notebook.metadata.kernelspec = {"name": colab_kernel, "display_name": "Colab T4"}
    nbformat.write(notebook, tmp_path / "My study.ipynb")
    with open_lab(cloud, tmp_path, "My study.ipynb") as page:
        page.set_viewport_size({"width": 1000, "height": 1500})
        assert cloud.machines() == []
        lab_command(page, "notebook:run-all-cells")
        page.get_by_text("division by zero").wait_for()
        page.get_by_text("Project 'My-study' is new").wait_for()
        assert (tmp_path / "curve.png").exists()

        last = page.locator(".jp-CodeCell .cm-content").last
        last.click()
        page.keyboard.type("remote_")
        offered = page.locator(".jp-Completer").get_by_text("remote_model")
        while not (offered.count() or "remote_model" in last.inner_text()):
            page.keyboard.press("Tab")  # JupyterLab gives each try a second.
            with suppress(Exception):
                offered.wait_for(timeout=3000)
        page.screenshot(path=tmp_path / "kernel.png")

        lab_command(page, "kernelmenu:shutdown")
        until(lambda: not cloud.machines())
