"""The story of a night, against what the simulated machines really went through."""

import re
from xml.etree import ElementTree

import pytest

from colab_persist_ext import Caller, RuntimeLostError
from colab_persist_ext.manager.jobs.stories import _joined
from colab_persist_ext.presentation.remedies import for_terminal, worded
from colab_persist_ext.presentation.stories import curves_html, curves_of
from colab_persist_ext.presentation.text import job_text
from colab_persist_ext.protocol.courses import Curve
from tests.simulation.drive import simulated_with_drive
from tests.simulation.training import STEP_SECONDS, training
from tests.simulation.world import simulated

HOUR = 3600
SLOW_SAVES = {"checkpoint_seconds": 100}


@pytest.fixture
def world(tmp_path):
    with simulated(tmp_path) as world:
        world.runs_scripts_here = True
        yield world


def detach(world, code, **options):
    with world.manager(**SLOW_SAVES) as manager:
        return manager.run_script(world.script(code), follow=False, **options)


def morning(world, id="last"):
    """The job, and its text in a terminal with the dates taken out."""
    rented = len(world.machines)
    job = world.manager().job(id)
    assert len(world.machines) == rented
    text = job_text(worded(job, for_terminal))
    return job, re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d", "DATE", text)


def steps_done(world):
    (machine,) = world.live
    return int((machine.layout.workspace("default") / "step").read_text().split()[0])


def number_in(step):
    return int(step.split()[1])


def test_a_night_with_two_reclaims_is_told_whole_from_any_of_its_tries(world):
    world.watch_seconds = 2
    first, reached = detach(world, training(50), retries=3, stop=True), []
    for _ in range(2):
        world.watch(170)
        reached.append(steps_done(world))
        world.reclaim()
    assert world.watch()
    world.clock.advance(5 * HOUR)

    job, text = morning(world)
    story, machines = job.story, list(world.machines.values())
    assert (story.status, story.step, story.job) == ("completed", "step 50 of 50", job.id)
    assert story.units == pytest.approx(sum(m.ended_at - m.born_at for m in machines) / 1800, 0.05)
    (loss,) = story.curves
    assert loss.y == tuple(1 / step for step in range(1, 51))
    for reclaim, done, machine, mark in zip(
        story.reclaims, reached, machines[:2], loss.went_on_at, strict=True
    ):
        assert reclaim.at == pytest.approx(machine.ended_at, abs=STEP_SECONDS)
        assert number_in(reclaim.step) in (done, done + 1)
        assert number_in(reclaim.went_on_from) == mark < done
        assert reclaim.lost_seconds == pytest.approx((done - mark) * STEP_SECONDS, abs=20)
    assert re.search(
        r"\n  Ended DATE, after \d+ min and about 0\.\d\d units\."
        r"\n  Reached step 50 of 50, with loss 0\.02\."
        r"(\n  Reclaimed DATE, last seen at step \d+ of 50\. It went on from step \d+ of 50\. "
        r"That cost about \d+ (s|min) of work\.){2}"
        r"\n  colab-persist ls -p default lists what it left\.$",
        text,
    ), text
    from_first, text = morning(world, first.id)
    assert from_first.story == story
    assert f"Its newest try is job {job.id}: completed." in text


def test_work_that_nobody_watched_is_told_from_its_checkpoint(world):
    detach(world, training(30), stop=True)
    world.clock.advance(400)
    world.clock.advance(8 * HOUR)
    assert world.fates == ["self-released"]
    story = morning(world)[0].story
    assert (story.step, len(story.curves[0].y), story.reclaims) == ("step 30 of 30", 30, ())
    assert story.ended_at - story.began_at < 500


def test_a_reclaim_that_nobody_saw_names_the_command_that_goes_on(world):
    first = detach(world, training(50))
    world.clock.advance(250)
    done = steps_done(world)
    world.reclaim()
    world.clock.advance(8 * HOUR)
    job, text = morning(world)
    assert done - 10 <= number_in(job.story.step) <= done + 1
    assert "\n  Last seen DATE at step " in text
    assert text.endswith(f"\n  colab-persist resume {first.id} goes on with it.")
    assert [reclaim.was_watched for reclaim in job.story.reclaims] == [False]
    assert "Reclaimed unwatched, after DATE" in text
    assert "That cost about" not in text

    story = world.manager().resume().story
    assert (story.status, story.reclaims[0].job) == ("completed", first.id)
    assert story.curves[0].went_on_at == (number_in(story.reclaims[0].went_on_from),)


def test_with_drive_the_morning_has_what_the_watcher_last_saw(tmp_path):
    with simulated_with_drive(tmp_path) as world:
        world.runs_scripts_here = True
        detach(world, training(50), stop=True)
        world.watch(100)
        world.clock.advance(600)
        world.clock.advance(8 * HOUR)
        job, text = morning(world)
    assert (job.status, job.story.ended_at, job.story.reclaims) == ("unknown", None, ())
    assert 5 <= len(job.story.curves[0].y) <= 12
    assert "Last seen DATE at step" in text


def test_a_cell_that_was_cut_off_has_its_curve_from_the_checkpoint(world, tmp_path):
    cell = training(20) + "machine.run_timer(); machine.end('reclaimed')"
    with pytest.raises(RuntimeLostError):
        world.manager().run_cell(cell, caller=Caller(tmp_path))
    assert morning(world)[0].story.step == "step 20 of 20"


@pytest.mark.parametrize("short_cells", [1, 25])
def test_after_a_run_all_last_tells_of_the_training(world, tmp_path, short_cells):
    manager, caller = world.manager(), Caller(tmp_path)
    for code in "clock.sleep(900)", training(40), *["x = 1"] * short_cells:
        manager.run_cell(code, caller=caller)
    job, text = morning(world)
    assert (job.label, job.story, job.cell_before.step) == ("x = 1", None, "step 40 of 40")
    assert f"\n  Before it, job {job.cell_before.job} (" in text
    assert len(curves_of(job)[0].y) == 40

    world.clock.advance(700)
    manager.run_cell("y = 2", caller=caller)
    assert morning(world)[0].cell_before is None


def test_a_short_job_has_no_story(world):
    assert world.manager().run_script(world.script("pass")).story is None


def test_the_status_has_the_step_and_the_curves_of_all_tries(world):
    detach(world, training(90), retries=1)
    world.watch(170)
    world.reclaim()
    world.watch(100)
    (runtime,) = world.manager().status().runtimes
    ((loss,),) = runtime.curves.values()
    assert runtime.work[0].endswith(f", at step {len(loss.y)} of 90")
    assert len(loss.went_on_at) == 1


def test_a_curve_that_begins_anew_is_joined_where_it_went_on():
    whole = _joined(Curve("a", "", (1, 2, 3), (9, 8, 7)), Curve("a", "", (3, 4), (6, 5)))
    assert (whole.x, whole.y, whole.went_on_at) == ((1, 2, 3, 4), (9, 8, 6, 5), (3,))


@pytest.mark.parametrize(
    "y", [(1.0,), (None,), (2, 2), (1, None, 3), (1000, 1, 0.001), (-1e308, 1e308), (0, -1)]
)
def test_any_numbers_give_a_chart_inside_its_frame_and_names_stay_text(y):
    curve = Curve("<script>", "<b>", tuple(range(len(y))), y, (0,))
    page = ElementTree.fromstring(curves_html([curve]))
    assert {"<script>", "<b>"} <= set(page.itertext())
    points = re.findall(r"([^M ,]+),([^h ]+)", page.findall(".//path")[1].get("d"))
    assert len(points) == len(y) - y.count(None)
    assert all(0 <= float(number) <= 100 for point in points for number in point)
