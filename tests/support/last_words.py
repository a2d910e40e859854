"""A pytest plugin that ends a failed run with the ends of the failed tests' logs.

It comes last and is brief, since CI keeps only the last 8 KB of the output.
"""

import contextlib

import pytest

from colab_persist_ext.protocol import layout
from tests.support.sites import Site

MOST_CHARACTERS = 6000
MOST_FAILURES = 3
_LINE_CHARACTERS = 200
_open_sites = []
_logs_of_closed_sites = {}  # Those that the current test has closed, which wiped their runtimes.


def pytest_configure(config):
    enter, leave = Site.__enter__, Site.__exit__

    def note_entry(site):
        _open_sites.append(site)
        return enter(site)

    def keep_logs(site, *error):
        _open_sites[:] = [other for other in _open_sites if other is not site]
        _logs_of_closed_sites.update(_logs_of(site))
        return leave(site, *error)

    Site.__enter__, Site.__exit__ = note_entry, keep_logs


def pytest_runtest_logstart():
    _logs_of_closed_sites.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.failed:
        report.site_logs = dict(_logs_of_closed_sites)
        for site in _open_sites:
            report.site_logs |= _logs_of(site)
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_terminal_summary(terminalreporter):
    yield
    failures = [r for kind in ("failed", "error") for r in terminalreporter.stats.get(kind, ())]
    # A shared fixture fails many tests, of which only the first has logs.
    shown = sorted(failures, key=lambda report: not getattr(report, "site_logs", None))
    if shown := shown[:MOST_FAILURES]:
        terminalreporter.section(f"last words of {len(shown)} of {len(failures)} failures")
        for report in shown:
            terminalreporter.line(_account(report, MOST_CHARACTERS // len(shown)))


def _logs_of(site):
    """By path. A runtime that has been released has taken its logs along."""
    local = site.home.glob("runtimes/*/root/content")
    contents = [vm.content for vm in site.colab.vms] if site.colab else local
    files = [site.home / "client.log", *(at / name for at in contents for name in layout.LOGS)]
    logs = {}
    for file in files:
        with contextlib.suppress(OSError):
            if text := file.read_text(errors="replace").strip():
                logs[str(file)] = text[-MOST_CHARACTERS:]
    return logs


def _account(report, room):
    crash = getattr(report.longrepr, "reprcrash", None)
    cause = f"{crash.path}:{crash.lineno}: {crash.message}" if crash else report.longreprtext[-400:]
    parts = [f"{report.nodeid[:_LINE_CHARACTERS]}\n{cause[: room // 4]}"]
    logs = list(getattr(report, "site_logs", {}).items())[-4:]
    for path, text in logs:
        heading = f"--- {path.rpartition('/')[2]}"
        lines = "\n".join(line[:_LINE_CHARACTERS] for line in text.splitlines())
        share = (room - len(parts[0])) // len(logs) - len(heading) - 2
        parts += [heading, lines if len(lines) <= share else lines[-share:].partition("\n")[2]]
    return "\n".join(parts)
