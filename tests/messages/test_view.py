"""What a notebook keeps of a call's stages."""

import pytest

from tests.support.notebook import open_notebook

IMPORTS = """
from colab_persist_ext import RemoteError, StoreError
from colab_persist_ext.events import Progress, Receipt
from colab_persist_ext.notebook.view import CellView
"""
TWO_STAGES = """
with CellView(get_ipython()) as view:
    view(Progress("checkpoint", "Saving variables"))
    view(Progress("restore", "Restoring files"))
    {}
"""


@pytest.fixture(scope="module")
def notebook(shared_local):
    with open_notebook(shared_local, shared_local.home.parent) as notebook:
        notebook.check(IMPORTS)
        yield notebook


@pytest.mark.parametrize(
    ("error", "blamed"),
    [("RemoteError('ValueError', 'mine', [])", []), ("StoreError('full')", ["Restoring files"])],
)
def test_only_the_stage_that_failed_is_called_unfinished(notebook, error, blamed):
    lines = notebook.run(TWO_STAGES.format(f"raise {error}")).text.splitlines()
    assert [line.partition(":")[0] for line in lines if "not finished" in line] == blamed


def test_details_are_folded_away_and_stay_text(notebook):
    receipt = "view(Receipt('restore', 'Restored.', details=('<b>more</b>',)))"
    cell = notebook.check(TWO_STAGES.format(receipt))
    (html,) = (output.data["text/html"] for output in cell.outputs if output.data)
    assert cell.text == "Restored.\n"
    assert "&lt;b&gt;more" in html.partition("Restored.</summary>")[2]
