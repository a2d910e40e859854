"""Starting, saving, restoring and stopping, as a notebook and a terminal show them."""

import html
import re
import subprocess
import sys

import requests

from tests.standin import Consent
from tests.support.notebook import open_notebook

WIDGET = "application/vnd.jupyter.widget-view+json"


def states(cell):
    contents = cell.contents("comm_open") + cell.contents("comm_msg")
    return [(c["comm_id"], c["data"].get("state", {})) for c in contents]


def test_each_stage_is_a_widget_and_then_a_receipt_in_plain_text(local, tmp_path):
    with open_notebook(local, tmp_path) as notebook:
        first = notebook.check("%%colab_run --gpu A100\nopen('a', 'w').write('one'); n = 1")
        assert WIDGET in first.contents("display_data")[0]["data"]
        assert re.fullmatch(
            r"Runtime 'default' is ready .* No A100 was provisioned\.\n", first.text
        )
        assert WIDGET not in first.outputs[0].data
        assert "(A100) is already running" in notebook.check("%colab_start").text

        saved = notebook.check('%colab_save -m "<first> try"')
        one = re.fullmatch(
            r"Checkpoint (\w+) of 'default' \(.*\), on this computer\.\n", saved.text
        )[1]
        assert "<first> try" in notebook.check("%colab_checkpoints --verify --prune").text
        notebook.check("%%colab_run\nopen('a', 'w').write('two'); n = 2")

    # A new notebook kernel finds the runtime as the old one left it.
    with open_notebook(local, tmp_path) as notebook:
        assert notebook.check("%%colab_run\nprint(open('a').read(), n)").text == "two 2\n"
        assert "is not empty" in notebook.run(f"%colab_restore {one}").text
        assert f"Restored {one}" in notebook.check(f"%colab_restore {one[:6]} --replace").text
        assert notebook.check("%%colab_run\nprint(open('a').read(), n)").text == "one 1\n"
        listing = notebook.check("%colab_checkpoints").text
        two = re.search(rf"(\w{{16}}).*before restoring {one}", listing)[1]

        failed = notebook.run("%%colab_run --stop\nopen('b', 'w').close(); raise KeyError('late')")
        assert failed.reply["ename"] == "KeyError"
        assert "Cleanup verified" in failed.text
        assert local.machines() == local.processes() == []

        notebook.check(f'%colab_restore {two} --to "old copy"')
        notebook.check("%colab_restore --to new")
        assert (tmp_path / "old copy" / "a").read_text() == "two"
        assert (tmp_path / "new" / "a").read_text() == "one"
        assert (tmp_path / "new" / "b").exists()
        assert "never overwrites" in notebook.run("%colab_restore --to new").text


def test_consent_is_asked_in_the_widget_and_the_dashboards_buttons_work(cloud, tmp_path):
    cloud.colab.faults.consent = Consent.BY_LINK

    def consent(cell):
        label = cell.messages[-1]["content"].get("data", {}).get("state", {}).get("value")
        if link := re.search(r'href="(.*?)"', str(label)):
            requests.get(html.unescape(link[1]), timeout=30)

    with open_notebook(cloud, tmp_path) as notebook:
        first = notebook.check("%%colab_run --gpu L4\nopen('a', 'w').close()", on_output=consent)
        assert "L4, 1.50 units an hour, Drive mounted" in first.text

        status = notebook.check("%colab_status")
        assert "default" in status.text
        markup = " ".join(str(state.get("value")) for _, state in states(status))
        for fact in ("L4", "RAM", "Disk", "units spent", "Units left", "100.0", "by itself in"):
            assert fact in markup

        for label, receipt in (("Save", "on Drive, confirmed"), ("Stop", "Cleanup verified")):
            button = next(id for id, state in states(status) if state.get("description") == label)
            notebook.await_widgets(lambda id, state: (id, state) == (button, {"disabled": False}))  # noqa: B023
            notebook.send_to_widget(button, {"method": "custom", "content": {"event": "click"}})
            notebook.await_widgets(lambda id, state: receipt in str(state))  # noqa: B023
        assert cloud.machines() == []


def test_terminal_ipython_prints_the_receipts(local):
    lines = "%load_ext colab_persist_ext\n%colab_start --cpu\n%colab_status\n%colab_stop"
    command = [sys.executable, "-m", "IPython", "--quick", "-c", lines]
    shown = subprocess.check_output(command, env=local.environment(), text=True)
    assert "No CPU was provisioned" in shown
    assert "Released runtime 'default' (CPU). Cleanup verified." in shown
    assert "HBox" not in shown
