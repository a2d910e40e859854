"""The quickstart in a real JupyterLab, under headless Chromium. Screenshots go to tmp_path."""

from pathlib import Path

import nbformat
import pytest

from tests.standin.switches import WITH_WIDGETS
from tests.support.lab import lab_command, open_lab

pytestmark = pytest.mark.slow

QUICKSTART = Path(__file__).parents[2] / "notebooks" / "quickstart.ipynb"
# Notes every width that each progress bar takes, under the labels that stood beside it.
WATCH_BARS = """
window.bars = new Map();
new MutationObserver(() => {
  for (const bar of document.querySelectorAll('.progress-bar')) {
    if (!bars.has(bar)) bars.set(bar, {widths: new Set(), labels: new Set()});
    bars.get(bar).widths.add(bar.style.width);
    bars.get(bar).labels.add(bar.closest('.widget-hbox')?.innerText);
  }
}).observe(document.body, {subtree: true, childList: true, attributes: true});
"""
MOVED_BARS = "[...bars.values()].filter(b => b.widths.size > 1).flatMap(b => [...b.labels]).join()"
# ipywidgets 7 on the runtime, drawn by the notebook's 8.
REMOTE_WIDGET = """%%colab_run --gpu L4 -p quickstart
import ipywidgets
button, out = ipywidgets.Button(description="Ask the runtime"), ipywidgets.Output()
button.on_click(out.capture()(lambda _: print("Answered by", ipywidgets.__version__)))
upload, play = ipywidgets.FileUpload(), ipywidgets.Play(max=3)
upload.observe(out.capture()(lambda _: print("Uploaded", *upload.data)), "value")
play.observe(out.capture()(lambda _: print("Playing:", play._playing)), "_playing")
choices = ipywidgets.RadioButtons(options=["Adam", "SGD"], description="<b>Optimizer</b>")
controls = [button, upload, play, choices, ipywidgets.IntRangeSlider(description="Layers")]
framed = ipywidgets.VBox(controls, layout={"border": "1px solid orange"})
tabs = ipywidgets.Tab([framed, ipywidgets.Label()])
tabs.set_title(0, "Controls")
tabs.set_title(1, "Notes")
ipywidgets.VBox([tabs, out])"""


@pytest.fixture
def page(cloud, tmp_path):
    notebook = nbformat.read(QUICKSTART, 4)
    notebook.cells[1].source = "%load_ext colab_persist_ext"
    last = [REMOTE_WIDGET, '%colab_save -m "30 epochs"', "%colab_status"]
    notebook.cells += map(nbformat.v4.new_code_cell, last)
    nbformat.write(notebook, tmp_path / "quickstart.ipynb")
    with open_lab(cloud, tmp_path, "quickstart.ipynb") as opened:
        yield opened


@pytest.mark.timeout(600)
def test_the_bars_move_remote_widgets_answer_and_stop_releases(page, cloud, tmp_path):
    cloud.colab.faults.set_proxy(WITH_WIDGETS)
    cloud.colab.faults.latency = 0.02
    page.evaluate(f"() => {{ {WATCH_BARS} }}")
    lab_command(page, "notebook:run-all-cells")
    page.get_by_text("Setting up L4").first.evaluate("bar => bar.scrollIntoView({block: 'center'})")
    page.screenshot(path=tmp_path / "provisioning.png")

    stop = page.locator(".jp-CodeCell").last.get_by_role("button", name="Stop")
    stop.wait_for()
    page.get_by_role("button", name="Ask the runtime").click()
    page.get_by_text("Answered by 7.7.1").wait_for()
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Upload (0)").click()
    chooser.value.set_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"some text"})
    page.get_by_text("Uploaded b'some text'").wait_for()
    page.locator(".widget-play button").first.click()
    page.get_by_text("Playing: True").wait_for()
    page.get_by_role("tab", name="Controls").scroll_into_view_if_needed()
    page.screenshot(path=tmp_path / "widgets.png")
    page.locator(".jp-CodeCell").last.evaluate("cell => cell.scrollIntoView({block: 'end'})")
    moved = page.evaluate(MOVED_BARS)
    for label in ("Setting up L4", "Waiting for Drive", "Checking that it is gone"):
        assert label in moved
    page.screenshot(path=tmp_path / "light.png")
    lab_command(page, "apputils:change-theme", theme="JupyterLab Dark")
    page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
    page.locator("#jupyterlab-splash").wait_for(state="detached")
    page.screenshot(path=tmp_path / "dark.png")

    assert cloud.machines()
    stop.click()
    page.locator(".jp-CodeCell").last.locator(".widget-vbox").get_by_text("none running").wait_for()
    assert "Cleanup verified" in page.locator(".jp-CodeCell").last.inner_text()
    assert cloud.machines() == []
