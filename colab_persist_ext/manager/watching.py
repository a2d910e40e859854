"""For a front end that must answer at once, and that watches jobs without showing their logs."""

from colab_persist_ext.events import Listener
from colab_persist_ext.manager.ledger import job_logs
from colab_persist_ext.manager.release import release
from colab_persist_ext.manager.results import Hardware, Job
from colab_persist_ext.manager.session import SessionManager


def last_known(manager: SessionManager, id: str) -> Job:
    """A job as the ledger has it. No runtime is asked, so this never waits for one."""
    parts = manager._parts
    return job_logs.describe(parts.context, parts.jobs.find(id))


def await_end(manager: SessionManager, id: str, listener: Listener) -> Job:
    """Wait for a job's end, and then stop its runtime if the job was to do so."""
    parts = manager._parts
    row = parts.jobs.follow(parts.jobs.find(id), listener, show=False)
    return job_logs.describe(parts.context, row)


def owing_a_stop(manager: SessionManager) -> list[str]:
    """The ids of the jobs that have yet to stop their runtime."""
    return [row.id for row in manager._parts.jobs.recent() if row.stop_after]


def release_unclaimed(manager: SessionManager, listener: Listener) -> None:
    """Give back the empty runtimes whose clients died while starting them."""
    context = manager._parts.context
    for allocation in context.allocations(("granted",)):
        with context.lock(allocation.name):
            if context.ledger.reread(allocation).is_unclaimed:
                release(context, allocation, listener)


def granted(manager: SessionManager, runtime: str) -> Hardware | None:
    """The hardware of a runtime that exists, even if it is still being set up."""
    allocation = manager._parts.context.running(runtime)
    return allocation.hardware if allocation else None
