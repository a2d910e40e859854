"""Results as tables, in plain text and in HTML that fits a page 520 px wide."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape

from colab_persist_ext.checkpoints.records import Checkpoint
from colab_persist_ext.events import (
    format_age,
    format_bytes,
    format_count,
    format_durability,
    format_duration,
)
from colab_persist_ext.manager.results import FileListing, Job, ProjectList, Spending, SpendingRow
from colab_persist_ext.presentation import style
from colab_persist_ext.protocol.records import History, TrialRecord

_CELL = "padding-top: 3px; border-top: 1px solid #8884"


@dataclass(frozen=True)
class Table:
    """In HTML, the columns in `beneath` go on a second line. `notes` follow the rows."""

    header: tuple[str, ...]
    rows: Sequence[tuple[str, ...]]
    heading: str = ""
    notes: Sequence[str] = ()
    beneath: tuple[str, ...] = ()

    @property
    def text(self) -> str:
        rows = [self.header, *self.rows] if self.rows else []
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n".join(filter(None, [self.heading, *lines, *self.notes]))

    @property
    def html(self) -> str:
        shown = [name for name in self.header if name not in self.beneath]
        cells = [f'<b style="padding: 2px 0">{escape(name)}</b>' for name in shown]
        for row in self.rows:
            values = list(zip(self.header, row, strict=True))
            cells += [f'<span style="{_CELL}">{escape(v)}</span>' for k, v in values if k in shown]
            if rest := " · ".join(v for k, v in values if v and k in self.beneath):
                cells.append(
                    f'<span style="grid-column: 1 / -1; {style.MUTED}">{escape(rest)}</span>'
                )
        grid = (
            f"display: grid; grid-template-columns: repeat({len(shown)}, auto); width: fit-content"
        )
        body = f'<div style="{grid}; column-gap: 14px">{"".join(cells)}</div>' if self.rows else ""
        before, *after = (f"<div>{escape(line)}</div>" for line in (self.heading, *self.notes))
        look = f"{style.TEXT}; overflow-wrap: anywhere"
        return f'<div class="mathjax_ignore" style="{look}">{before}{body}{"".join(after)}</div>'


def history_table(history: History) -> Table:
    count = format_count(len(history.checkpoints), "checkpoint")
    heading = f"Project {history.project!r} has {count}."
    if history.last_known:
        heading = (
            f"Project {history.project!r} had {count} when last seen. This is the last known "
            "list, as no runtime is up to read the store."
        )
    notes = [f"Not whole: {reason}" for reason in history.passed_over]
    if len(history.heads) > 1:
        notes.append(f"The history has forked. Its ends are {', '.join(history.heads)}.")
    if checked := history.verification:
        verdict = f"{len(checked.damaged)} damaged" if checked.damaged else "none damaged"
        notes.append(f"Verified {format_count(checked.checked, 'checkpoint')}: {verdict}.")
        notes += [f"Damaged: {reason}" for reason in checked.damaged]
    if pruned := history.pruned:
        removed = format_count(pruned.checkpoints, "checkpoint")
        notes.append(f"Pruned {removed}, which freed {format_bytes(pruned.bytes)}.")
    header = ("Checkpoint", "Made", "Kind", "Files", "Size", "Session", "Durability", "Note")
    rows = list(map(_history_row, history.checkpoints))
    return Table(header, rows, heading, notes, beneath=("Kind", "Durability", "Note"))


def jobs_table(jobs: Sequence[Job]) -> Table:
    header = ("Job", "Project", "Status", "Took", "What", "Detail")
    heading = "" if jobs else "There are no jobs."
    return Table(header, list(map(_job_row, jobs)), heading, beneath=("What", "Detail"))


def files_table(listing: FileListing) -> Table:
    heading = f"Project {listing.project!r}, on its runtime"
    if saved := listing.checkpoint:
        age = format_age(saved.created_at)
        heading = f"Project {listing.project!r}, in checkpoint {saved.snapshot} of {age}"
    notes = []
    if listing.last_known:
        notes.append("The runtime may have saved since, and only a runtime can read Drive.")
    if listing.is_partial:
        notes.append("This computer knows only the files nearest to the top.")
    rows = [
        (
            _one_line(file.path) + "/" * file.is_folder,
            format_bytes(file.size),
            format_age(file.modified_at),
        )
        for file in listing.files
    ]
    heading += ":" if rows else ", has nothing there."
    return Table(("Name", "Size", "Changed"), rows, heading, notes)


def projects_table(found: ProjectList) -> Table:
    rows = [
        (
            each.name,
            f"now, on {each.runtime!r}"
            if each.runtime
            else format_age(each.last_used_at)
            if each.last_used_at
            else "",
            str(each.hardware or ""),
            f"{each.checkpoints:,}",
            "unknown" if each.size is None else format_bytes(each.size),
        )
        for each in found.projects
    ]
    note = "This is what this computer knows, as no runtime is up to read Drive."
    header = ("Project", "Last used", "Hardware", "Checkpoints", "Room")
    return Table(header, rows, "" if rows else "There are no projects.", [note] * found.last_known)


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
        notes.append("* A runtime left unwatched or gave no rate, so its time or rate is a guess.")
    since = time.strftime("%Y-%m-%d %H:%M", time.localtime(spending.since))
    heading = f"Since {since}:" if rows else f"No runtime has been up since {since}."
    return Table(("Day", "Project", "Hardware", "Working", "Idle", "Units"), lines, heading, notes)


def spending_chart(spending: Spending) -> str:
    """A bar of hours for each day, as HTML."""
    days: dict[str, tuple[float, float]] = {}
    for row in spending.rows:
        working, idle = days.get(row.day, (0, 0))
        days[row.day] = working + row.working_seconds, idle + row.idle_seconds
    longest = max(map(sum, days.values()), default=0) or 1

    def bar(seconds: float, colour: str) -> str:
        return f'<span style="width: {seconds / longest:.1%}; background: {colour}"></span>'

    bars = "".join(
        f'<span>{day}</span><span style="display: flex; margin: 3px 0">'
        f"{bar(working, style.GOOD)}{bar(idle, style.WARN)}</span>"
        for day, (working, idle) in days.items()
    )
    legend = " ".join(
        f'<span style="color: {c}">■</span> {n}'
        for c, n in ((style.GOOD, "working"), (style.WARN, "idle"))
    )
    grid = "display: grid; grid-template-columns: 90px 1fr; max-width: 480px; margin-bottom: 8px"
    return (
        f'<div style="{style.TEXT}; {grid}">{bars}<span></span><span>{legend}</span></div>'
        if days
        else ""
    )


def trials_table(trials: Sequence[TrialRecord]) -> Table:
    names = list(dict.fromkeys(name for trial in trials for name in trial.parameters))
    metrics = list(dict.fromkeys(name for trial in trials for name in trial.metrics))
    rows = [
        (
            *(_one_line(trial.parameters.get(name, "")) for name in names),
            trial.status,
            "" if trial.seconds is None else format_duration(trial.seconds),
            "" if trial.units is None else f"{trial.units:.3f}",
            *(f"{trial.metrics[name]:.6g}" if name in trial.metrics else "" for name in metrics),
            _one_line(trial.detail),
        )
        for trial in trials
    ]
    folders = dict.fromkeys((trial.project, trial.folder.rpartition("/")[0]) for trial in trials)
    notes = [
        f"Logs and outputs are in {folder} of project {project!r}." for project, folder in folders
    ]
    header = (*names, "Status", "Time", "Units", *map(_one_line, metrics), "Detail")
    return Table(header, rows, "", notes, beneath=("Detail",))


def _history_row(checkpoint: Checkpoint) -> tuple[str, ...]:
    stale = f"stale: {', '.join(checkpoint.stale)}" if checkpoint.stale else ""
    return (
        checkpoint.snapshot,
        format_age(checkpoint.created_at),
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
        job.project,
        job.status + (f" ({job.exit_code})" if job.exit_code else ""),
        "" if job.seconds is None else format_duration(job.seconds),
        _one_line(f"{job.label} {shlex.join(job.arguments)}"),
        _one_line(f"{job.detail} {bills}"),
    )


def _one_line(text: str) -> str:
    """Flatten text and drop its control codes, so that a runtime cannot steer a terminal."""
    return "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
