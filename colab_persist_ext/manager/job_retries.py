"""Follows a script to its end, and starts it again only if its runtime was lost under it."""

from colab_persist_ext.events import Listener, Notice
from colab_persist_ext.manager.connection.runtime import Runtime
from colab_persist_ext.manager.jobs.starting import Script
from colab_persist_ext.manager.ledger.database import JobRow
from colab_persist_ext.manager.parts import Parts
from colab_persist_ext.manager.transfers.work import Work
from colab_persist_ext.vm.job_files import RECLAIMED


def follow_and_retry(
    parts: Parts, row: JobRow, script: Script, work: Work, retries: int, listener: Listener
) -> JobRow:
    for _ in range(retries):
        row = parts.jobs.follow(row, listener)
        if row.status == "unknown":
            row = _look_up(parts, row, work, listener)
        if not _was_cut_off(row):
            break
        listener(Notice(f"Job {row.id} lost its runtime. Starting it again on a new one."))
        row = parts.job_starts.start(script, work, None, listener)
    return parts.jobs.follow(row, listener)


def _look_up(parts: Parts, row: JobRow, work: Work, listener: Listener) -> JobRow:
    """It may have ended well while we were cut off. Its record is in the project's checkpoint."""

    def restore(runtime: Runtime) -> Runtime:
        used.append(runtime)
        parts.workspaces.prepare(runtime, work.project, listener)
        return runtime

    used: list[Runtime] = []
    try:
        runtime = parts.runtimes.with_runtime(work.target, restore, listener)
    except BaseException:
        if work.stop and used:
            parts.stopping.stop_after_failure(used[-1].allocation, listener)
        raise
    row = parts.context.ledger.reread(row)
    if work.stop and not _was_cut_off(row):
        parts.stopping.stop_implicitly(runtime.allocation, listener)
    return row


def _was_cut_off(row: JobRow) -> bool:
    return row.status == "unknown" or row.detail == RECLAIMED
