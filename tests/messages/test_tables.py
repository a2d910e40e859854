"""The tables as a terminal prints them, and what their HTML adds."""

import re
from dataclasses import replace

import pytest

from colab_persist_ext.manager.results import (
    FileListing,
    Hardware,
    Job,
    ListedFile,
    ProjectInfo,
    ProjectList,
    Spending,
    SpendingRow,
)
from colab_persist_ext.presentation import style, tables
from colab_persist_ext.protocol.records import TrialRecord
from tests.support.lab import open_page

THEN = 1_790_000_000
JOB = Job("0123456789", "default", "demo", "train.py", "completed", 0, "", "", "", None, "verified")
JOBS = [
    replace(JOB, arguments=("--name", "a b"), seconds=7200, created_at=THEN),
    replace(JOB, status="failed", exit_code=1, detail="ValueError: no", seconds=3, created_at=THEN),
]
TRIAL = TrialRecord("lr=1-abc", {"lr": "1"}, "demo", "outputs/sweeps/k/lr=1-abc", "completed", 60)
NAN = {"loss": "nan"}
TRIALS = [
    replace(TRIAL, units=0.02, metrics={"loss": 0.123457, "accuracy": 0.5}),
    replace(TRIAL, project="demo-k-2", units=0.02, metrics={"accuracy": 0}, not_finite=NAN),
    replace(TRIAL, status="failed").without_outputs(),
]


def spending_of(*seconds):
    rows = (SpendingRow(f"2026-09-0{n + 1}", "demo", "L4", s, 0, 1) for n, s in enumerate(seconds))
    return Spending(THEN, tuple(rows), 2, 100)


def test_tables(check_snapshot):
    files = ListedFile("outputs", 1 << 30, THEN, True), ListedFile("a.py", 12, THEN, False)
    project = ProjectInfo("demo", THEN, Hardware("L4"), 3, 1 << 20, "default")
    shown = [
        tables.jobs_table(JOBS),
        tables.jobs_table([]),
        tables.trials_table(TRIALS),
        tables.files_table(FileListing("demo", files)),
        tables.projects_table(ProjectList((project,))),
        tables.spending_table(spending_of(600, 7200)),
    ]
    check_snapshot(f"{table.text}\n" for table in shown)


def test_only_a_failure_is_coloured():
    cells = re.findall(r'<td style="([^"]*)">([^<]*)', tables.jobs_table(JOBS).html)
    assert [text for look, text in cells if style.BAD in look] == ["failed (1)"]


@pytest.mark.parametrize(
    ("seconds", "last_tick", "width"),
    [(0, "1 s", 0), (14, "15 s", 93.3), (1500, "25 min", 100), (9 * 3600, "10 h", 90)],
)
def test_the_bars_of_the_chart_are_drawn_to_its_scale(seconds, last_tick, width):
    chart = tables.spending_chart(spending_of(seconds))
    assert re.findall(r">(\d+ \w+)<", chart)[-1] == last_tick
    assert float(re.search(r"width: ([\d.]+)%", chart)[1]) == width


@pytest.mark.slow
def test_a_narrow_page_scrolls_and_breaks_no_cell():
    wide = replace(TRIAL, metrics={f"metric_{n}": 0.123457 for n in range(12)})
    with open_page(520) as page:
        page.set_content(tables.trials_table([wide]).html)
        lines = page.eval_on_selector_all(
            "td:not([colspan])",
            "cells => cells.map(cell => { const text = new Range(); "
            "text.selectNodeContents(cell); return text.getClientRects().length })",
        )
        assert set(lines) == {1}
        assert page.evaluate("document.documentElement.scrollWidth") == 520
        assert page.eval_on_selector("table", "table => table.parentNode.scrollWidth") > 520
