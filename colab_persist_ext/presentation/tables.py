"""Results as tables, in plain text and in HTML that scrolls where a page is too narrow for it."""

import itertools
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from colab_persist_ext.checkpoints.records import Checkpoint
from colab_persist_ext.events import (
    format_age,
    format_bytes,
    format_count,
    format_date,
    format_durability,
    format_duration,
)
from colab_persist_ext.manager.results import FileListing, Job, ProjectList, Spending, SpendingRow
from colab_persist_ext.presentation import style
from colab_persist_ext.protocol.records import History, TrialRecord

# A notebook's own rules for tables would stripe, centre and squeeze these.
_TABLE = "table-layout: auto; margin: 0; border-collapse: collapse; font: inherit; color: inherit"
_CELL = "padding: 2px 14px 0 0; max-width: none; text-align: left; white-space: nowrap"
_RULE = "border-top: 1px solid #8884"
_UNIT_SECONDS = {"s": 1, "min": 60, "h": 3600}
_STATUS_COLOURS = {
    **dict.fromkeys(("failed", "timed_out"), style.BAD),
    **dict.fromkeys(("interrupted", "unknown"), style.WARN),
}


@dataclass(frozen=True)
class Table:
    """In HTML, the columns in `beneath` go on a second line. `notes` follow the rows.

    A column with nothing in it is left out, and no other cell is ever broken across lines.
    """

    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    heading: str = ""
    notes: Sequence[str] = ()
    beneath: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        columns = [[cell.ljust(max(map(len, each))) for cell in each] for each in self._columns]
        lines = ("  ".join(row).rstrip() for row in zip(*columns, strict=True))
        return "\n".join(filter(None, [self.heading, *lines, *self.notes]))

    @property
    def html(self) -> str:
        before, *after = (f"<div>{escape(line)}</div>" for line in (self.heading, *self.notes))
        look = f"{style.TEXT}; overflow-wrap: anywhere"
        body = self._body() if self.rows else ""
        return f'<div class="mathjax_ignore" style="{look}">{before}{body}{"".join(after)}</div>'

    @property
    def _columns(self) -> list[tuple[str, ...]]:
        """Each with its name first."""
        return [column for column in zip(self.header, *self.rows, strict=True) if any(column[1:])]

    def _body(self) -> str:
        shown = [column for column in self._columns if column[0] not in self.beneath]
        under = [column for column in self._columns if column[0] in self.beneath]
        lines = ["".join(f'<th style="{_CELL}">{escape(column[0])}</th>' for column in shown)]
        # A second line wraps to the width of the columns above, and never widens them.
        second = f"width: 0; min-width: 100%; white-space: normal; {style.MUTED}"
        for n in range(1, len(self.rows) + 1):
            lines.append("".join(_cell(column[0], column[n]) for column in shown))
            if rest := " · ".join(column[n] for column in under if column[n]):
                text = f'<div style="{second}">{escape(rest)}</div>'
                lines.append(f'<td colspan="{len(shown)}" style="{_CELL}">{text}</td>')
        rows = "".join(f'<tr style="background: none">{line}</tr>' for line in lines)
        return f'<div style="overflow-x: auto"><table style="{_TABLE}">{rows}</table></div>'


def _cell(column: str, text: str) -> str:
    colour = _STATUS_COLOURS.get(text.partition(" ")[0]) if column == "Status" else None
    emphasis = f"; color: {colour}; font-weight: bold" if colour else ""
    return f'<td style="{_CELL}; {_RULE}{emphasis}">{escape(text)}</td>'


def history_table(history: History) -> Table:
    count = format_count(len(history.checkpoints), "checkpoint")
    heading = f"Project {history.project!r} has {count}."
    if history.last_known:
        heading = f"No runtime is up to read Drive for the checkpoints of {history.project!r}."
        if history.checkpoints and history.seen_at:
            heading += f" This is what was last seen, {format_age(history.seen_at)}."
    notes = [f"Incomplete: {reason}" for reason in history.passed_over]
    if len(history.heads) > 1:
        notes.append(f"The history has forked. Its ends are {', '.join(history.heads)}.")
    if checked := history.verification:
        verdict = f"{len(checked.damaged)} damaged" if checked.damaged else "none damaged"
        notes.append(f"Verified {format_count(checked.checked, 'checkpoint')}: {verdict}.")
        notes += [f"Damaged: {reason}" for reason in checked.damaged]
    if pruned := history.pruned:
        removed = format_count(pruned.checkpoints, "checkpoint")
        notes.append(f"Pruned {removed}, which freed {format_bytes(pruned.bytes)}.")
    header = ("Checkpoint", "Made", "Kind", "Files", "Size", "Session", "Where", "Note")
    rows = list(map(_history_row, history.checkpoints))
    return Table(header, rows, heading, notes, beneath=("Kind", "Where", "Note"))


def jobs_table(jobs: Sequence[Job]) -> Table:
    header = ("Job", "Started", "Project", "Status", "Took", "What", "Detail")
    heading = "" if jobs else "There are no jobs."
    return Table(header, list(map(_job_row, jobs)), heading, beneath=("What", "Detail"))


def files_table(listing: FileListing) -> Table:
    heading = f"Project {listing.project!r}, on its runtime"
    if saved := listing.checkpoint:
        date = format_date(saved.created_at)
        heading = f"Project {listing.project!r}, in checkpoint {saved.snapshot} of {date}"
    notes = []
    if listing.last_known:
        notes.append("The runtime may have saved since, and only a runtime can read Drive.")
    if listing.is_partial:
        notes.append("This list leaves out the most deeply nested files.")
    rows = [
        (
            _one_line(file.path) + "/" * file.is_folder,
            format_bytes(file.size),
            format_date(file.modified_at),
        )
        for file in listing.files
    ]
    heading += ":" if rows else ", has nothing there."
    return Table(("Name", "Size", "Changed"), rows, heading, notes)


def projects_table(found: ProjectList) -> Table:
    rows = [
        (
            each.name,
            format_date(each.last_used_at) if each.last_used_at else "",
            each.runtime or "",
            str(each.hardware or ""),
            "unknown" if found.last_known and not each.checkpoints else f"{each.checkpoints:,}",
            "unknown" if each.size is None else format_bytes(each.size),
        )
        for each in found.projects
    ]
    note = "This is what this computer knows, as no runtime is up to read Drive."
    header = ("Project", "Last used", "Runtime", "Hardware", "Checkpoints", "Size")
    heading = "" if rows or found.last_known else "There are no projects."
    return Table(header, rows, heading, [note] * found.last_known)


def spending_table(spending: Spending) -> Table:
    def line(day: str, project: str, hardware: str, rows: Sequence[SpendingRow]) -> tuple[str, ...]:
        units = [row.units for row in rows if row.units is not None]
        cost = f"{sum(units):.2f}" + " or more" * (len(units) < len(rows)) if units else "unknown"
        working = sum(row.working_seconds for row in rows)
        idle = sum(row.idle_seconds for row in rows)
        mark = " *" * any(row.is_estimate for row in rows)
        return day, project, hardware, format_duration(working), format_duration(idle), cost + mark

    rows = spending.rows
    lines = [line(row.day, row.project, row.hardware, [row]) for row in rows]
    projects, hardware = {row.project for row in rows}, {row.hardware for row in rows}
    for name in sorted(projects) if len(projects) > 1 else ():
        lines.append(line("All", name, "", [row for row in rows if row.project == name]))
    for name in sorted(hardware) if len(hardware) > 1 else ():
        lines.append(line("All", "", name, [row for row in rows if row.hardware == name]))
    lines += [line("Total", "", "", rows)] * bool(rows)
    budget = f" of {spending.budget_units:g}" if spending.budget_units else ""
    notes = [
        f"Units are estimates, from hourly rates. This month: {spending.month_units:.2f}{budget}."
    ]
    if any(row.is_estimate for row in rows):
        notes.append("* A guess: nobody saw when a runtime ended, or Colab gave no rate for it.")
    since = format_date(spending.since)
    heading = f"Since {since}:" if rows else f"No runtime has been up since {since}."
    return Table(("Day", "Project", "Hardware", "Working", "Idle", "Units"), lines, heading, notes)


def spending_chart(spending: Spending) -> str:
    """A bar of time for each day, above a scale, as HTML."""
    days: dict[str, tuple[float, float]] = {}
    for row in spending.rows:
        working, idle = days.get(row.day, (0, 0))
        days[row.day] = working + row.working_seconds, idle + row.idle_seconds
    unit, step, steps = _scale(max(map(sum, days.values()), default=0))
    full = _UNIT_SECONDS[unit] * step * steps

    def bar(seconds: float, colour: str) -> str:
        return f'<span style="width: {seconds / full:.1%}; background: {colour}"></span>'

    bars = "".join(
        f'<span>{day}</span><span style="display: flex; margin: 3px 0">'
        f"{bar(working, style.GOOD)}{bar(idle, style.WARN)}</span>"
        for day, (working, idle) in days.items()
    )
    edge = "1px solid #888"
    tick = f"flex: 1; text-align: right; padding: 0 3px; border-top: {edge}; border-right: {edge}"
    ticks = "".join(f'<span style="{tick}">{n * step} {unit}</span>' for n in range(1, steps + 1))
    legend = " ".join(
        f'<span style="color: {c}">■</span> {n}'
        for c, n in ((style.GOOD, "working"), (style.WARN, "idle"))
    )
    axis = f'<span></span><span style="display: flex; {style.MUTED}">{ticks}</span>'
    grid = "display: grid; grid-template-columns: 90px 1fr; max-width: 480px; margin-bottom: 8px"
    return (
        f'<div style="{style.TEXT}; {grid}">{bars}{axis}<span></span><span>{legend}</span></div>'
        if days
        else ""
    )


def _scale(seconds: float) -> tuple[str, int, int]:
    """A unit, a round step in that unit, and how many steps (five at most) reach `seconds`."""
    unit = "h" if seconds > 2 * 3600 else "min" if seconds > 100 else "s"
    length = seconds / _UNIT_SECONDS[unit]
    rounds = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    step = next(size for size in rounds if 5 * size >= length)
    return unit, step, max(math.ceil(length / step), 1)


def trials_table(trials: Sequence[TrialRecord]) -> Table:
    names = list(dict.fromkeys(name for trial in trials for name in trial.parameters))
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.results))
    parents = {trial.folder.rpartition("/")[0] for trial in trials if trial.folder}
    projects = {trial.project for trial in trials if trial.folder}
    rows = [
        (
            *(_one_line(trial.parameters.get(name, "")) for name in names),
            trial.status,
            "" if trial.seconds is None else format_duration(trial.seconds),
            "" if trial.units is None else f"{trial.units:.3f}",
            *(_metric(trial.results.get(name)) for name in metrics),
            trial.project if len(projects) > 1 else "",
            trial.folder and f"{trial.id}/",
            _one_line(trial.detail),
        )
        for trial in trials
    ]
    whose = f"project {min(projects)!r}" if len(projects) == 1 else "their projects"
    notes = [f"The trials' folders are in {parent} of {whose}." for parent in sorted(parents)]
    beneath = ("Project", "Folder", "Detail")
    header = (*names, "Status", "Time", "Units", *map(_one_line, metrics), *beneath)
    return Table(header, rows, "", notes, beneath)


def _metric(value: float | None) -> str:
    return "" if value is None else "NaN" if math.isnan(value) else f"{value:.6g}"


def _history_row(checkpoint: Checkpoint) -> tuple[str, ...]:
    stale = f"stale: {', '.join(checkpoint.stale)}" if checkpoint.stale else ""
    return (
        checkpoint.snapshot,
        format_date(checkpoint.created_at),
        checkpoint.kind,
        f"{checkpoint.files:,}",
        format_bytes(checkpoint.size),
        format_bytes(checkpoint.session_size) if checkpoint.session_size else "",
        format_durability(checkpoint.durability),
        "; ".join(filter(None, [_one_line(checkpoint.message), stale])),
    )


def _job_row(job: Job) -> tuple[str, ...]:
    bills = "Its runtime may still bill." if job.runtime_cleanup == "unverified" else ""
    return (
        job.id,
        format_date(job.created_at) if job.created_at else "",
        job.project,
        job.status + (f" ({job.exit_code})" if job.exit_code else ""),
        "" if job.seconds is None else format_duration(job.seconds),
        _one_line(f"{job.label} {shlex.join(job.arguments)}"),
        _one_line(f"{job.detail} {bills}"),
    )


def _one_line(text: str) -> str:
    """Flatten text and drop its control codes, so that a runtime cannot steer a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
