"""The dashboard in a real JupyterLab, while things change that its own kernel did not do."""

import nbformat
import pytest

from tests.support.lab import lab_command, open_lab


@pytest.mark.slow
def test_it_sees_another_clients_runtime_and_offers_no_button_once_its_kernel_is_gone(
    local, tmp_path
):
    cells = [nbformat.v4.new_code_cell("%load_ext colab_persist_ext\n%colab_status")]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "status.ipynb")
    with open_lab(local, tmp_path, "status.ipynb") as page:
        lab_command(page, "notebook:run-all-cells")
        live = page.locator(".jp-CodeCell .widget-vbox").first
        live.get_by_text("none running").wait_for()
        local.manager().start()
        stop = live.get_by_role("button", name="Stop")
        stop.wait_for()
        assert "none running" not in live.inner_text()
        note = live.locator(".expired")
        assert not note.is_visible()
        page.screenshot(path=tmp_path / "live.png")

        page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()")
        stop.wait_for(state="hidden")
        note.wait_for()
        assert "no longer being updated" in note.inner_text()
