"""Real TensorBoard and Gradio, and the live dashboard, in a real JupyterLab."""

import importlib.util
import re

import pytest

from tests.standin import image
from tests.support.environments import unavailable
from tests.support.lab import lab_command, open_lab, wait_for_idle
from tests.support.waiting import until
from tests.unchanged import published

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

APPS = ("gradio", "tensorboard")
SCALARS = """
from tensorboard.summary import Writer
writer = Writer("runs/first")
for step in range(50): writer.add_scalar("our-loss", 1 / (step + 1), step)
writer.close()
%tensorboard --logdir runs --port 0 --load_fast=false
"""
GRADIO = """
import gradio
app = gradio.Interface(lambda name: f"Hello, {name}!", "text", "text", flagging_mode="never")
app.launch(height=300)
"""
PLAIN = """
import http.server, threading
from google.colab import output
open("page.html", "w").write("Served by the runtime")
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
output.serve_kernel_port_as_iframe(server.server_port, "/page.html", height="60")
"""


def test_pages_that_a_runtime_serves_show_up(cloud, tmp_path):
    if not all(map(importlib.util.find_spec, APPS)):
        unavailable("needs Gradio and TensorBoard")
    (tmp_path / "borrowed").mkdir()
    command = "%env TENSORBOARD_BINARY={}".format(tmp_path / "tensorboard")
    (tmp_path / "tensorboard").write_text('#!/bin/sh\nexec python -m tensorboard.main "$@"\n')
    (tmp_path / "tensorboard").chmod(0o755)
    cloud.colab.vm_environment |= {"GRADIO_ANALYTICS_ENABLED": "False"}
    published.write(tmp_path / "a.ipynb", ["%colab_auto --cpu", command, SCALARS, GRADIO, PLAIN])
    with image.borrowing(APPS, tmp_path / "borrowed"), open_lab(cloud, tmp_path, "a.ipynb") as page:
        page.set_viewport_size({"width": 1200, "height": 2300})
        lab_command(page, "notebook:run-all-cells")
        board, app, plain = (
            page.locator(".jp-OutputArea iframe").nth(n).content_frame for n in range(3)
        )
        plain.get_by_text("Served by the runtime").wait_for()
        board.get_by_text("our-loss").first.wait_for()
        app.get_by_label("name").fill("Colab")
        app.get_by_role("button", name="Submit").click()
        until(lambda: app.get_by_label("output").input_value() == "Hello, Colab!")
        assert "share=True`. Automatically" not in page.inner_text("body")
        page.screenshot(path=tmp_path / "apps.png")


def test_the_dashboard_lives_through_a_cell_a_reload_and_its_kernel(cloud, tmp_path):
    wait = (
        f"%%colab_run\nimport os, time\nwhile not os.path.exists('{tmp_path}/go'): time.sleep(0.1)"
    )
    cells = [
        "%%colab_run\nx = 1",
        '%colab_save -m "first"\n%colab_checkpoints\n%colab_job\n%colab_ls\n%colab_usage',
        "%colab_status",
        wait,
    ]
    published.write(tmp_path / "a.ipynb", cells)
    with open_lab(cloud, tmp_path, "a.ipynb") as page:
        page.set_viewport_size({"width": 640, "height": 1250})
        lab_command(page, "notebook:run-all-cells")
        live, stop = (
            page.locator(".widget-vbox").first,
            page.locator(".jp-OutputArea").get_by_role("button", name="Stop"),
        )
        live.get_by_text(re.compile(r"would cost \d\d s of work")).wait_for()
        live.get_by_text("its buttons are off").wait_for()
        assert stop.is_disabled()
        page.screenshot(path=tmp_path / "busy.png")
        (tmp_path / "go").touch()
        until(stop.is_enabled)

        lab_command(page, "docmanager:save")
        until(lambda: "s of work" in (tmp_path / "a.ipynb").read_text())
        page.reload()
        wait_for_idle(page)
        lab_command(page, "apputils:change-theme", theme="JupyterLab Dark")
        page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
        page.locator("#jupyterlab-splash").wait_for(state="detached")
        live.get_by_role("button", name="Save").click()
        live.get_by_text("on Drive, confirmed.").wait_for()
        live.get_by_text("would cost nothing").wait_for()
        page.screenshot(path=tmp_path / "dark.png")

        lab_command(page, "kernelmenu:shutdown")
        until(lambda: not page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session"))
        page.reload()
        page.get_by_text(re.compile(r"As of \d{4}-")).wait_for()
        page.get_by_text("model not found").wait_for(state="attached")
        assert not page.get_by_text("model not found").is_visible()
        page.screenshot(path=tmp_path / "saved.png")
