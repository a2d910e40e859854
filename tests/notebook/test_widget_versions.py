"""The page gets the same widgets from ipywidgets 7, on the stand-in, as from 8, on this Python."""

import pytest

from tests.standin import ColabStandIn
from tests.standin.switches import WITH_WIDGETS
from tests.support.notebook import open_notebook
from tests.support.sites import Site


@pytest.fixture(scope="module", params=[7, 8])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def notebook(version, sandbox, tmp_path_factory):
    folder = tmp_path_factory.mktemp("widgets")
    with (
        ColabStandIn(servers=version == 7, proxy=WITH_WIDGETS) as colab,
        Site(folder / "home", colab if version == 7 else None) as site,
        open_notebook(site, folder) as opened,
    ):
        assert f"{version}." in run(opened, "import ipywidgets as w; w.__version__").text
        yield opened


def run(notebook, code):
    return notebook.check(f"%%colab_run --gpu t4\n{code}")


def opened(cell, model):
    """The id of the one widget of this model that the cell made, and its last state."""
    (first,) = (c for c in cell.contents("comm_open") if c["data"]["state"]["_model_name"] == model)
    return first["comm_id"], first["data"]["state"] | changes(cell, first["comm_id"])


def changes(cell, id):
    updates = [c["data"]["state"] for c in cell.contents("comm_msg") if c["comm_id"] == id]
    return {name: value for update in updates for name, value in update.items()}


@pytest.mark.parametrize("kind", ["Tab", "Accordion"])
def test_pages_have_their_titles(notebook, kind):
    cell = run(notebook, f"box = w.{kind}([w.Label(), w.Label()]); box.set_title(1, 'Loss')")
    id, state = opened(cell, f"{kind}Model")
    assert state["titles"] == ["", "Loss"]
    notebook.send_to_widget(id, {"method": "update", "state": {"titles": ["Data", "Loss"]}})
    assert run(notebook, "box.get_title(0)").text == "'Data'\n"


def test_play_starts_from_either_side(notebook, version):
    playing, repeat = ("_playing", "_repeat") if version == 7 else ("playing", "repeat")
    code = f"play = w.Play({repeat}=True); w.jslink((play, '{playing}'), (w.Valid(), 'value'))"
    cell = run(notebook, code)
    id, state = opened(cell, "PlayModel")
    assert (state["playing"], state["repeat"]) == (False, True)
    assert opened(cell, "LinkModel")[1]["source"][1] == "playing"
    notebook.send_to_widget(id, {"method": "update", "state": {"playing": True}})
    assert changes(run(notebook, f"play.{playing} ^= True"), id) == {"playing": False}


def test_each_upload_reaches_the_runtime(notebook, version):
    files = "upload.value.values()" if version == 7 else "upload.value"
    note = f"lambda _: got.extend(bytes(file['content']) for file in {files})"
    cell = run(notebook, f"got = []; upload = w.FileUpload(); upload.observe({note}, 'value')")
    id, state = opened(cell, "FileUploadModel")
    assert state["value"] == []
    for contents in ([b"\x00\xff", b"two"], [b"three"]):
        value = [
            {"name": content.hex(), "type": "", "size": len(content), "last_modified": 1000}
            for content in contents
        ]
        paths = [["value", index, "content"] for index in range(len(value))]
        update = {"method": "update", "state": {"value": value}, "buffer_paths": paths}
        notebook.send_to_widget(id, update, contents)
    assert run(notebook, "print(*got)").text == "b'\\x00\\xff' b'two' b'three'\n"
    reset = "upload._counter = 0" if version == 7 else "upload.value = ()"
    assert changes(run(notebook, reset), id) == {"value": []}


def test_borders_overflow_and_tooltips_are_kept(notebook, version):
    overflow = "overflow_y='scroll'" if version == 7 else "overflow='visible scroll'"
    _, layout = opened(run(notebook, f"w.Layout(border='1px solid', {overflow})"), "LayoutModel")
    assert (layout["border_left"], layout["overflow"]) == ("1px solid", "visible scroll")
    tooltip = "description_tooltip" if version == 7 else "tooltip"
    cell = run(notebook, f"w.Text({tooltip}='Name'), w.ToggleButton(tooltip='Press')")
    tips = [opened(cell, model)[1]["tooltip"] for model in ("TextModel", "ToggleButtonModel")]
    assert tips == ["Name", "Press"]


def test_a_widget_that_the_proxy_drops_is_shown_as_its_text(cloud, tmp_path):
    with open_notebook(cloud, tmp_path) as notebook:
        cell = run(notebook, "from ipywidgets import *; display(Label('shown')); Label('result')")
    remote = [output.data for output in cell.outputs if "Label(" in str(output.get("data"))]
    assert remote == [{"text/plain": f"Label(value={text!r})"} for text in ("shown", "result")]
