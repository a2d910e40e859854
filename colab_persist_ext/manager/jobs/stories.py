"""The story of a piece of work over all its tries, from the ledger. Telling it rents nothing."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from colab_persist_ext.advice import Advice, remedy
from colab_persist_ext.manager.ledger import job_logs, tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.rows import JobRow, Spell
from colab_persist_ext.manager.ledger.spending import Life
from colab_persist_ext.manager.ledger.states import GONE, State
from colab_persist_ext.manager.results import Job, Reclaim, Story
from colab_persist_ext.protocol.courses import Course, Curve

Refresh = Callable[[JobRow], JobRow]
_LONG_SECONDS = 60
_NOTICED_SECONDS = 60
_GAP_SECONDS = 600  # Cells with less than this between them may be of one Run All.


def describe(
    ledger: Ledger, row: JobRow, refresh: Refresh = lambda row: row, asked_as: str = ""
) -> Job:
    """Work that was asked for as `last` comes with the main cell of the Run All that it ended."""
    return replace(
        job_logs.describe(ledger, row),
        story=_story_of(ledger, row, refresh),
        cell_before=_longest_cell_before(ledger, row, refresh) if asked_as == "last" else None,
    )


def _longest_cell_before(ledger: Ledger, last: JobRow, refresh: Refresh) -> Story | None:
    """After a Run All the newest cell is seldom the one that the night was about."""
    since, longest = last.created_at, last
    cells = ledger.select(JobRow, project=last.project, kind="cell") if last.kind == "cell" else []
    for row in (refresh(cell) for cell in cells if cell.id != last.id):
        if row.seconds is not None and _end_of(ledger, row) < since - _GAP_SECONDS:
            break
        since = row.created_at
        longest = max(longest, row, key=lambda each: _weight_of(ledger, each))
    is_other_work = longest.id not in (each.id for each in tries.of(ledger, last))
    return _story_of(ledger, longest, refresh) if is_other_work else None


def whole_course(ledger: Ledger, row: JobRow) -> Course | None:
    """Its newest course, with the curves that its earlier tries had drawn up to there."""
    whole: Course | None = None
    for each in reversed(tries.of(ledger, row)):
        if course := job_logs.course_of(ledger, each.id):
            earlier = {curve.name: curve for curve in whole.curves} if whole else {}
            curves = earlier if course.went_on_from else {}
            curves |= {c.name: _joined(curves.get(c.name), c) for c in course.curves}
            whole = replace(course, curves=tuple(curves.values()))
    return whole


def _story_of(ledger: Ledger, row: JobRow, refresh: Refresh) -> Story | None:
    """`None` for work that was short and had neither steps nor reclaims."""
    begun = (each for each in tries.of(ledger, row) if each.submitted or each.id == row.id)
    rows = [each if each.id == row.id else refresh(each) for each in begun][::-1]
    lives, newest, course = tries.runtimes_of(ledger, rows), rows[-1], whole_course(ledger, row)
    reclaims = tuple(
        _reclaim(ledger, each, rows, life)
        for each in rows
        if (life := lives.get(each.allocation)) and life.allocation.state == State.LOST
        if "reclaimed" in each.troubles
    )
    began_at, ended_at = rows[0].created_at, _end_of(ledger, newest)
    if newest.may_be_reclaimed and newest.allocation in lives:
        ended_at = max(ended_at, lives[newest.allocation].ended_at)
    if not (course or reclaims or (newest.seconds or ended_at - began_at) >= _LONG_SECONDS):
        return None
    units = sum(life.units_since(began_at) - life.units_since(ended_at) for life in lives.values())
    return Story(
        job=newest.id,
        label=newest.label,
        status=newest.status,
        began_at=began_at,
        ended_at=None if newest.is_active or newest.status == "unknown" else ended_at,
        step=course.step if course else None,
        step_at=course.at if course else None,
        curves=course.curves if course else (),
        reclaims=reclaims,
        units=units if lives and all(life.rate for life in lives.values()) else None,
        next_step=_next_step(ledger, newest, lives.get(newest.allocation)),
    )


def _reclaim(ledger: Ledger, lost: JobRow, rows: Sequence[JobRow], life: Life) -> Reclaim:
    seen = job_logs.course_of(ledger, lost.id)
    later = (job_logs.course_of(ledger, each.id) for each in rows if each.resumes == lost.id)
    sequel, at = next(later, None), max(life.ended_at, seen.at if seen else 0)
    if sequel:
        kept_until: float | None = sequel.that_save_at or 0
    else:
        kept_until = lost.checkpoint.created_at if lost.checkpoint else None
    if seen and sequel and seen.at < (sequel.that_save_at or 0):
        seen = None  # The save is newer, so the work would seem to have jumped ahead.
    return Reclaim(
        job=lost.id,
        at=at,
        step=seen.step if seen else None,
        went_on_from=(sequel.went_on_from or "its start") if sequel else None,
        lost_seconds=None if kept_until is None else max(at - max(kept_until, lost.created_at), 0),
        was_watched=(life.allocation.seen_gone_at or at) < at + _NOTICED_SECONDS,
    )


def _joined(earlier: Curve | None, later: Curve) -> Curve:
    """Most come back whole after a reclaim. One that a library does not keep begins anew."""
    if earlier is None:
        return later
    kept = sum(x < later.x[0] for x in earlier.x)
    marks = (*earlier.went_on_at, *(later.went_on_at or later.x[:1]))
    x, y = earlier.x[:kept] + later.x, earlier.y[:kept] + later.y
    return replace(later, x=x, y=y, went_on_at=marks)


def _end_of(ledger: Ledger, row: JobRow) -> float:
    """As far as is known, for work that has not been seen to end."""
    if row.is_active:
        return time.time()
    spell, course = ledger.get(Spell, row.id), job_logs.course_of(ledger, row.id)
    began_at = spell.began_at if spell else row.created_at
    return max(began_at + (row.seconds or 0), course.at if course else 0)


def _weight_of(ledger: Ledger, row: JobRow) -> tuple[bool, float]:
    """A training counts for more than a long download, and all its tries count as one."""
    course, rows = whole_course(ledger, row), tries.of(ledger, row)
    ran = (_end_of(ledger, each) - each.created_at for each in rows if each.status == "running")
    return bool(course and course.curves), sum(ran) + sum(each.seconds or 0 for each in rows)


def _next_step(ledger: Ledger, row: JobRow, life: Life | None) -> str:
    if row.is_active or tries.awaits_retry(ledger, row):
        return Advice(remedy("Follow it with {}.", "job", id=row.id, follow=True))
    can_resume = job_logs.recipe_file(ledger, row.id).exists() and not row.retry_failure
    if row.was_cut_off and can_resume:
        return Advice(remedy("{} goes on with it.", "resume", id=row.id))
    if row.status == "completed" and life and life.allocation.state in GONE and row.checkpoint:
        return Advice(remedy("{} lists what it left.", "files", project=row.project))
    return ""
