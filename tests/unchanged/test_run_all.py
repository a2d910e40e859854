"""Run All, and close the lid: the runtime runs the queued cells, by Jupyter's rules."""

from contextlib import nullcontext
from types import SimpleNamespace

import nbformat
import psutil
import pytest

from colab_persist_ext import RemoteError
from colab_persist_ext.checkpoints import FolderStore, Repository
from colab_persist_ext.protocol.job_files import read_stored_job
from tests.promises.evidence import kill_supervisor
from tests.support.lab import lab_command, open_lab
from tests.support.notebook import open_notebook
from tests.support.run_all import RunAll
from tests.support.waiting import until

HANDED_OVER = "goes on if this computer sleeps"
PLOT = "from IPython.display import SVG; display(SVG('<svg><text>a plot</text></svg>'))"


class Story:
    """Writes cells that note each of their runs outside the runtime, and can be held up."""

    def __init__(self, folder):
        self._folder = folder
        (folder / "runs").touch()

    def cell(self, name, code="", waits=False):
        note = f"with open({str(self._folder / 'runs')!r}, 'a') as _: _.write('{name} ')\ndel _\n"
        wait = f"import os, time\nwhile not os.path.exists({str(self._folder / name)!r}): "
        wait += "time.sleep(0.1)\n"
        return f"# {name}\n{note}{wait * waits}print('{name} ran')\n{code}"

    def let_end(self, name):
        (self._folder / name).touch()

    @property
    def runs(self):
        return " ".join((self._folder / "runs").read_text().split())

    def until(self, runs):
        until(lambda: len(self.runs) >= len(runs), timeout=120)
        assert self.runs == runs


@pytest.fixture
def story(tmp_path):
    return Story(tmp_path)


def statuses(cells):
    return [cell.reply["status"] for cell in cells]


def has_plot(cell):
    return any("a plot" in o.get("data", {}).get("image/svg+xml", "") for o in cell.outputs)


def jobs(manager):
    return [(job.label.split()[1], job.status) for job in reversed(manager.jobs(cells=True))]


def test_a_notebook_that_stays_runs_its_queue_as_if_nothing_were_handed_over(local, here, story):
    with open_notebook(local, here) as notebook:
        run = RunAll(
            notebook,
            "%colab_auto\n" + story.cell("a", "ask = input", waits=True),
            "# only a comment",
            story.cell("b", "print('hello', ask())"),
            story.cell("c", "1 / 0"),
            story.cell("d"),
        )
        run.until_shown("The runtime has the 3 cells queued next")
        story.let_end("a")
        run.answer("there")
        cells = run.finish()
        assert statuses(cells) == ["ok", "ok", "ok", "error", "aborted"]
        assert "hello there" in cells[2].text
        assert "In[5], line 5" in cells[3].text

        run = RunAll(notebook, story.cell("e", waits=True), story.cell("f"))
        run.until_shown(HANDED_OVER)
        notebook.kernel.interrupt_kernel()
        assert statuses(run.finish()) == ["error", "aborted"]
        notebook.check(story.cell("g", PLOT))  # It would wait for a queue that was still there.
        assert has_plot(notebook.check("%colab_job last"))
        notebook.check(f"%%colab_run --detach\n{PLOT}")
        assert has_plot(notebook.check("%colab_job last --follow"))
    assert story.runs == "a b c e g"


@pytest.mark.slow
def test_the_runtime_goes_on_up_to_a_cell_that_needs_this_computer(
    local, here, story, colab_kernel
):
    with open_notebook(local, here, kernel=colab_kernel, idle_seconds=3) as notebook:
        run = RunAll(
            notebook,
            story.cell("a", "steps = ['a']", waits=True),
            story.cell("b", f"steps.append('b'); {PLOT}"),
            story.cell("c", "steps.append('c'); steps"),
            "%%local\n" + story.cell("here"),
            story.cell("d", "print(steps)"),
        )
        run.until_shown("The runtime has the 2 cells queued next")
        kill_supervisor(SimpleNamespace(content=local.content()))
        until(lambda: handovers(local) == 2)  # Its successor is given the queue too.
        with run.lid_closed():
            story.let_end("a")
            until(lambda: not local.machines())
            assert story.runs == "a b c"
        a, b, c, _, d = cells = run.finish()
    assert statuses(cells) == ["ok"] * 5, [cell.text for cell in cells]
    assert story.runs == "a b c here d"
    assert "a ran" in a.text
    assert b.text.startswith("b ran\n")
    assert has_plot(b)
    assert c.text == "c ran\n['a', 'b', 'c']\n"
    assert d.text.endswith("['a', 'b', 'c']\n")


@pytest.mark.slow
def test_at_waking_it_joins_the_running_cell_and_an_error_ends_the_queue(local, here, story):
    with open_notebook(local, here) as notebook:
        run = RunAll(notebook, "%colab_auto", story.cell("a", waits=True), story.cell("b"))
        run.until_shown(HANDED_OVER)
        run.add(story.cell("c", "ask = input", waits=True), story.cell("d", "print(ask())"))
        until(lambda: handovers(local) == 2)
        with run.lid_closed():
            story.let_end("a")
            story.until("a b c")
        run.until_shown("b ran")
        until(lambda: handovers(local) == 3)
        story.let_end("c")
        run.answer("typed")  # The notebook is back, so it sends this cell itself.
        assert run.finish()[-1].text == "d ran\ntyped\n"

        run = RunAll(
            notebook, story.cell("e", waits=True), story.cell("f", "1 / 0"), story.cell("g")
        )
        run.until_shown(HANDED_OVER)
        with run.lid_closed():
            story.let_end("e")
            story.until("a b c d e f")
            local.manager().run_cell(story.cell("other"), project="thesis")
        cells = run.finish()
    assert statuses(cells) == ["ok", "error", "aborted"]
    assert cells[1].reply["ename"] == "ZeroDivisionError"
    assert story.runs == "a b c d e f other"


SLOW_TO_SAVE = """
class Slow:
    def __reduce__(self):
        import time
        if 'ask' in globals():
            time.sleep(10)
        return int, ()
slow, ask = Slow(), input
"""


@pytest.mark.slow
def test_a_notebook_keeps_its_turn_through_a_long_capture(local, here, story):
    with open_notebook(local, here) as notebook:
        first, second = story.cell("a", SLOW_TO_SAVE, waits=True), "print(ask()); del ask"
        run = RunAll(notebook, "%colab_auto", first, second)
        run.until_shown(HANDED_OVER)
        story.let_end("a")
        run.answer("typed")
        assert run.finish()[-1].text.endswith("typed\n")


def handovers(site):
    return (site.home / "client.log").read_text().count("for queue_cells")


@pytest.mark.slow
def test_after_a_restart_the_queue_goes_first_and_is_on_record(local, here, story, colab_kernel):
    with open_notebook(local, here, kernel=colab_kernel) as notebook:
        run = RunAll(notebook, story.cell("a", waits=True), story.cell("b", PLOT), story.cell("c"))
        run.until_shown(HANDED_OVER)
        notebook.restart()
        run = RunAll(notebook, story.cell("new"))
        run.until_shown("queued behind it")
        story.let_end("a")
        assert statuses(run.finish()) == ["ok"]
        assert story.runs == "a b c new"
        assert sorted(jobs(local.manager())) == [
            (name, "completed") for name in ("a", "b", "c", "new")
        ]
        (plotted,) = (job for job in local.manager().jobs() if job.label.startswith("# b"))
        assert "b ran" in (shown := notebook.check(f"%colab_job {plotted.id}")).text
        assert has_plot(shown)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["notebook", "watcher", "resume"])
def test_a_reclaim_during_a_queued_cell_costs_only_that_cell(local, here, story, who):
    retries = 0 if who == "resume" else 1
    with open_notebook(
        local, here, start_watcher=who != "resume", checkpoint_seconds=1
    ) as notebook:
        run = RunAll(
            notebook,
            f"%colab_auto --retries {retries}",
            story.cell("a", "steps = ['a']", waits=True),
            story.cell("b", "steps.append('b')", waits=True),
            story.cell("c", "steps.append('c'); print(steps)"),
            story.cell("d", "1 / 0"),
            story.cell("e"),
        )
        run.until_shown(HANDED_OVER)
        if who != "notebook":
            notebook.kernel.shutdown_kernel(now=True)
        with run.lid_closed() if who == "notebook" else nullcontext():
            story.let_end("a")
            story.until("a b")
            until(lambda: is_saved(local, "a ran"))
            local.reclaim()
            story.let_end("b")
        if who == "notebook":
            cells = run.finish()
            assert statuses(cells) == ["ok", "ok", "ok", "ok", "error", "aborted"]
            assert cells[3].text.endswith("['a', 'b', 'c']\n")
    manager = local.manager()
    if who == "resume":
        with pytest.raises(RemoteError, match="ZeroDivisionError"):
            manager.resume()
    until(lambda: jobs(manager)[-1] == ("d", "failed"), timeout=120)
    assert [status for _, status in jobs(manager)] == [
        *("completed", "interrupted", "completed", "completed", "failed")
    ]
    manager.run_cell("assert steps == ['a', 'b', 'c']", project="thesis")
    assert story.runs == "a b b c d"


def is_saved(site, text):
    """Whether the newest checkpoint records the end of a cell that printed `text`."""
    repository = Repository(FolderStore(site.home / "store"), "thesis")
    ids = (folder.name for folder in site.home.glob("jobs/*"))
    return any(
        (record := read_stored_job(repository, id)) and text in record.log_tail for id in ids
    )


@pytest.mark.slow
def test_jupyterlabs_own_run_all_puts_each_output_in_its_cell(cloud, tmp_path, story):
    codes = [
        "%colab_auto --gpu T4 --retries 1",
        "import time",
        story.cell("train", "loss = [3, 2, 1]", waits=True),
        story.cell(
            "plot", "import matplotlib.pyplot as plt\nplt.figure(figsize=(3, 1)).gca().plot(loss);"
        ),
        story.cell("save", "loss"),
    ]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    cells = list(map(nbformat.v4.new_code_cell, codes))
    notebook = nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "night.ipynb")
    with open_lab(cloud, tmp_path, "night.ipynb") as page:
        page.set_viewport_size({"width": 1000, "height": 1300})
        lab_command(page, "notebook:run-all-cells")
        page.get_by_text("The runtime has the 2 cells queued next").wait_for()
        id = page.evaluate("jupyterapp.shell.currentWidget.sessionContext.session.kernel.id")
        everyone = psutil.process_iter(["cmdline"])
        (process,) = (p for p in everyone if f"kernel-{id}" in str(p.info["cmdline"]))
        process.suspend()
        try:
            story.let_end("train")
            story.until("train plot save")
        finally:
            process.resume()
        outputs = page.locator(".jp-CodeCell .jp-OutputArea")
        outputs.nth(4).get_by_text("[3, 2, 1]").wait_for()
        assert "train ran" in outputs.nth(2).inner_text()
        assert outputs.nth(3).locator("img").count() == 1
    assert story.runs == "train plot save"
