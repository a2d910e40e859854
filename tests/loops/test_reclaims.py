"""Work on a real runtime that is taken away: what the kernel, a script and a trial go on from."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nbformat
import pytest

from colab_persist_ext.events import Notice, Output
from colab_persist_ext.presentation.remedies import for_notebook
from tests.libraries.test_recipes import _hub, require  # noqa: F401
from tests.session import saved
from tests.session.test_harmless_captures import unpaced
from tests.session.test_timed_variables import reclaim_during
from tests.support.notebook import open_notebook
from tests.support.sites import printed
from tests.support.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# Work is slow until the test has done its reclaiming.
PRELUDE = """
import hashlib, os, time
def pause(): os.path.exists({!r}) or time.sleep(1)
def digest(arrays): return hashlib.sha256(b"".join(a.tobytes() for a in arrays)).hexdigest()
"""


@pytest.fixture
def hurry(tmp_path):
    return tmp_path / "hurry"


def cells_of(library, hurry):
    code = (Path(__file__).with_name("notebooks") / f"{library}.txt").read_text()
    require(code)
    return [PRELUDE.format(str(hurry)), *code.split("# %%\n")]


def positions(site, project="default"):
    """Those that the running work has saved on this runtime, by when it did."""
    found = []
    for file in site.home.glob(f"runtimes/*/root/content/*/projects/{project}/state/loops/run*"):
        try:
            found += [json.loads(path.read_bytes()) for path in file.glob("*/*/position.json")]
        except FileNotFoundError:
            return []
    return [position["saved_at"] for position in found]


def wait_for_a_stored_position(site, manager, running, since=0, count=1, project="default"):
    """Returns its time, once a checkpoint has `count` positions that are newer than `since`."""

    def newer():
        assert not running.done(), running.result()
        times = [time for time in positions(site, project) if time > since]
        return len(times) >= count and max(times)

    def checkpoints():
        return len(manager.checkpoints(project=project).checkpoints)

    time, before = until(newer, 400), checkpoints()
    until(lambda: checkpoints() > before + 1, 200)  # The next one may have been under way.
    return max(time, *positions(site, project))


def run_all(notebook, cells, events):
    def hear(cell):
        if (message := cell.messages[-1])["msg_type"] == "stream":
            events(Output("stream", message["content"]))

    for cell in cells:
        notebook.check(cell, on_output=hear, timeout=600)


def reclaim(site, manager, running, events, times, project="default"):
    since = 0
    for number in range(times):
        until(lambda: running.done() or events.printed.count("as saved.") == number, 400)  # noqa: B023
        since = wait_for_a_stored_position(site, manager, running, since, project=project)
        site.reclaim()


@pytest.mark.usefixtures("_hub")
@pytest.mark.parametrize("library", ["keras", "lightning", "trl"])
def test_an_unchanged_notebook_that_is_reclaimed_three_times_ends_as_an_unbroken_one(
    local, events, hurry, library, tmp_path
):
    cells, manager = cells_of(library, hurry), local.manager()
    cells[-2] = unpaced() + cells[-2]
    with (
        open_notebook(local, tmp_path, checkpoint_seconds=1) as notebook,
        ThreadPoolExecutor() as pool,
    ):
        notebook.check("%colab_auto -p default --retries 3")
        running = pool.submit(run_all, notebook, cells, events)
        try:
            reclaim(local, manager, running, events, 3)
        finally:
            hurry.touch()
        running.result()
    assert "not exact" not in events.printed
    assert events.printed.count("as saved.") == 3
    again = "\n".join([*cells, "print(result)"])  # With no retries, and so from the beginning.
    assert printed(manager, "print(result)").split() == printed(manager, again).split()[-1:]


def test_an_unchanged_script_goes_on(local, events, hurry, tmp_path):
    code = "".join(cells_of("keras", hurry))
    (script := tmp_path / "work" / "train.py").parent.mkdir()
    script.write_text(f"{code}print(len(history.epoch), history.epoch[0], __name__)")
    manager = local.manager(checkpoint_seconds=1)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(manager.run_script, script, project="a", retries=1, listener=events)
        try:
            reclaim(local, manager, running, events, 1, "a")
        finally:
            hurry.touch()
        assert running.result().status == "completed"
    assert "resumable: `fit()` goes on at the start of epoch" in events.printed
    assert "not exact" not in events.printed
    assert events.printed.endswith("200 0 __main__\n")


BUILDING = """
from colab_persist_ext import resumable
print("found", "model" in dir(), data)
model, data = {{"steps": 0}}, [*data, "prepared"]
while not os.path.exists({go!r}): time.sleep(0.05)
for _ in resumable(range(500), model):
    pause(); model["steps"] += 1
print(model, data)
"""


def test_a_retry_starts_from_the_variables_of_before_the_cell(local, events, hurry, tmp_path):
    manager, go = local.manager(checkpoint_seconds=1), tmp_path / "go"
    manager.run_cell(PRELUDE.format(str(hurry)) + "data = []")
    with ThreadPoolExecutor() as pool:
        code = BUILDING.format(go=str(go))
        running = pool.submit(manager.run_cell, code, retries=1, listener=events)
        try:
            until(lambda: "model" in saved.names(local), 200)
            go.touch()
            reclaim(local, manager, running, events, 1)
        finally:
            go.touch(), hurry.touch()
        running.result()
    assert events.printed.count("found False []\n") == 2
    assert events.printed.endswith("{'steps': 500} ['prepared']\n")
    assert "as saved." in events.printed
    until(lambda: "model" in saved.names(local), 200)


def test_going_on_with_work_that_had_no_retries_drops_what_it_had_made(local, hurry, events):
    manager, code = local.manager(checkpoint_seconds=1), BUILDING.format(go="/")
    manager.run_cell(PRELUDE.format(str(hurry)) + "data = []")
    with ThreadPoolExecutor() as pool:
        idle = pool.submit(until, hurry.exists, 600)
        try:
            reclaim_during(
                local, manager, code, lambda: wait_for_a_stored_position(local, manager, idle)
            )
        finally:
            hurry.touch()
    manager.run_cell("print(model['steps'] > 0)", listener=events)
    (told,) = (notice for notice in events.of(Notice) if notice.kind == "cut_off")
    assert re.search(
        r"cut off at turn \d+ of 500\. %colab_resume \w+ cont", for_notebook(told.text)
    )
    assert events.printed == "True\n"
    manager.resume(listener=events)
    again = events.printed
    assert "found False" in again
    assert "as saved." in again
    assert "{'steps': 500}" in again


TRIAL = """
import json
from colab_persist_ext import resumable
total, os.environ["TURNS"] = 0, ""
for _ in resumable(range(500)):
    pause(); total += step; os.environ["TURNS"] += "."
result = {"total": total, "turns": len(os.environ["TURNS"])}
json.dump(result, open(os.environ["COLAB_OUTPUT_DIR"] + "/result.json", "w"))
"""


def test_each_trial_of_a_notebooks_sweep_goes_on_from_its_own_state(local, hurry, tmp_path):
    cells = [nbformat.v4.new_code_cell(c) for c in ("step = 0", PRELUDE.format(str(hurry)), TRIAL)]
    cells[0].metadata["tags"] = ["parameters"]
    (path := tmp_path / "work" / "a.ipynb").parent.mkdir()
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    manager = local.manager(checkpoint_seconds=1)

    def sweep():
        return manager.sweep(path, {"step": [1, 2, 3]}, parallel=3, project="a")

    with ThreadPoolExecutor() as pool:
        running = pool.submit(sweep)
        try:
            wait_for_a_stored_position(local, manager, running, count=3, project="a")
            local.reclaim()
        finally:
            hurry.touch()
        running.exception()
    results = [trial.metrics for trial in sweep().trials]
    assert sorted(result["total"] for result in results) == [500, 1000, 1500]
    assert max(result["turns"] for result in results) < 500
