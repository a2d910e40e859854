"""What the watcher does for one runtime's name: all that a client would do, had it stayed.

A call that waits for its work holds that work's lock, and does it all itself. The lock ends with
the call or its process, and only then does the lookout step in. So one loss gets one retry.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from colab_persist_ext.base.logs import logged
from colab_persist_ext.errors import ColabPersistError, InvalidRequestError
from colab_persist_ext.events import Listener, notice, warning
from colab_persist_ext.manager.jobs.endings import Endings
from colab_persist_ext.manager.jobs.following import JobFollower
from colab_persist_ext.manager.ledger import tries
from colab_persist_ext.manager.ledger.database import Ledger
from colab_persist_ext.manager.ledger.job_states import JobChange
from colab_persist_ext.manager.ledger.rows import Allocation, JobRow, Watch
from colab_persist_ext.manager.ledger.states import LEAVING, LIVE, State
from colab_persist_ext.manager.lifecycle.machines import Machines
from colab_persist_ext.manager.lifecycle.runtimes import Runtimes
from colab_persist_ext.manager.overview import Overview
from colab_persist_ext.manager.resuming import Resuming
from colab_persist_ext.manager.transfers.work import Recipe
from colab_persist_ext.protocol.records import ACTIVE

Secrets = Callable[[str], Mapping[str, str]]  # A project's. They may arrive during a look.
_UNWANTED = (State.ABANDONED, *LEAVING)
_STALE_SECONDS = 48 * 3600  # A runtime lives for a day at most, and the loss may be a day old.
_LONGEST_DELAY_SECONDS = 120  # Between the tries of a retry that an outage holds up.


@dataclass(frozen=True)
class Outlook:
    has_work: bool = False  # Something runs, or is about to.
    has_retries: bool = False  # That work counts on this computer to stay awake.
    has_duties: bool = False  # Whether anything at all is left to watch.


@dataclass
class Lookout:
    """One thread looks, and owns the last three fields."""

    _ledger: Ledger
    _machines: Machines
    _runtimes: Runtimes
    _jobs: JobFollower
    _endings: Endings
    _resuming: Resuming
    _overview: Overview
    _seen_running_at: dict[str, float] = field(default_factory=dict)
    _asked_for_files: set[str] = field(default_factory=set)
    _delayed: dict[str, tuple[float, float]] = field(default_factory=dict)  # Since, and until.

    def outlook(self, watch: Watch) -> Outlook:
        rows = self._unfinished(watch.runtime)
        # Work may stay unsettled for good, as when the sign-in has been revoked.
        recent = [row for row in rows if time.time() < self._last_seen(row) + _STALE_SECONDS]
        return Outlook(
            has_work=bool(recent),
            has_retries=any(row.retries or row.resumes for row in recent),
            has_duties=bool(
                rows
                or self._ledger.allocations(name=watch.runtime)
                or self._ledger.allocations(_UNWANTED)
            ),
        )

    def look(self, watch: Watch, secrets: Secrets, listener: Listener) -> None:
        """Look once, and do what is due. What fails is left for the next look."""
        self._machines.reconcile(listener, states=_UNWANTED)
        for row in reversed(self._unfinished(watch.runtime)):
            lock = self._ledger.work_lock(row.chain)
            with logged(ColabPersistError, OSError), lock.if_free() as is_free:
                if is_free:
                    with self._as_no_user():
                        self._tend(self._ledger.reread(row), secrets, listener)
        if not self._unfinished(watch.runtime):
            self._machines.reconcile(listener)
        for allocation in self._ledger.allocations(LIVE, name=watch.runtime):
            with logged(ColabPersistError):
                self._keep_in_sight(allocation, listener)

    def _unfinished(self, name: str) -> list[JobRow]:
        return [
            row
            for row in self._ledger.unfinished_jobs(name)
            if row.status in ACTIVE
            or row.stop_after
            or (row.owes_files and row.id not in self._asked_for_files)
            or tries.awaits_retry(self._ledger, row)
            # Work with no chain is from an earlier release, and was never handed over.
            if row.kind != "compute" and row.chain and not _is_left_to_its_notebook(row)
        ]

    def _last_seen(self, row: JobRow) -> float:
        allocation = self._ledger.get(Allocation, row.allocation)
        return max(row.created_at, allocation.alive_at if allocation else 0)

    @contextmanager
    def _as_no_user(self) -> Iterator[None]:
        """A retry or a fetch joins a runtime, and its users would keep `--stop` from ending it."""
        try:
            yield
        finally:
            for allocation in self._ledger.allocations(LIVE):
                if self._ledger.client in allocation.clients:
                    self._ledger.leave(allocation)

    def _tend(self, row: JobRow, secrets: Secrets, listener: Listener) -> None:
        if row.role == "watched" and row.was_queued and row.owner.is_alive():
            return  # Its notebook takes the lock only when it comes to this cell.
        if row.role == "watched" and row.is_active:
            row = self._adopt(row)
        was_active, asked_at = row.is_active, time.time()
        row = self._jobs.learn(row, listener, self._seen_running_at.pop(row.id, -math.inf))
        if row.is_active:
            self._seen_running_at[row.id] = asked_at
            return
        if was_active:
            listener(notice("job_ended", f"Job {row.id} (`{row.label}`) is {row.status}."))
        if tries.awaits_retry(self._ledger, row):
            self._retry(row, secrets, listener)
        else:
            self._jobs.finish(row, listener)
            self._asked_for_files.add(row.id)  # If they could not be had, `job` fetches them.

    def _adopt(self, cell: JobRow) -> JobRow:
        """Take on what a cell's notebook would have done at its end."""
        recipe = Recipe.read(self._ledger, cell.id)
        return self._ledger.change(
            cell,
            JobChange.LEAVE,
            owes_files=bool(cell.delivery and cell.delivery.patterns),
            stop_after=bool(recipe and recipe.options["stop"]),
        )

    def _retry(self, row: JobRow, secrets: Secrets, listener: Listener) -> None:
        if any(other.is_active for other in tries.of(self._ledger, row)):
            return  # A sweep goes on once its other runtimes have done their share.
        since, until = self._delayed.get(row.id, (0, 0))
        if time.time() < until:
            return
        told = {each.id: each.announced for each in self._ledger.allocations(LIVE)}
        try:
            with self._endings.giving_up_on_failure(row.chain):
                self._refuse_if_stale(row)
                self._resuming.retry(row, secrets(row.project), listener)
        except ColabPersistError as error:
            now = time.time()
            if not tries.awaits_retry(self._ledger, self._ledger.reread(row)):
                listener(warning("not_retried", f"Job {row.id} was not started again.", error))
            elif since:
                self._delayed[row.id] = since, now + min(now - since, _LONGEST_DELAY_SECONDS)
            else:
                self._delayed[row.id] = now, now
                listener(warning("retry_delayed", f"Job {row.id} cannot go on yet.", error))
        finally:
            if started := self._ledger.running(row.runtime):
                # Nobody has read what the project was restored from, so its next user is told.
                self._ledger.update(started, announced=told.get(started.id, ()))

    def _refuse_if_stale(self, row: JobRow) -> None:
        lost = self._ledger.get(Allocation, row.allocation)
        if lost is None or time.time() > lost.requested_at + _STALE_SECONDS:
            raise InvalidRequestError("It was cut off too long ago to go on by itself.")

    def _keep_in_sight(self, allocation: Allocation, listener: Listener) -> None:
        """Only the report is read, which is no activity to Colab, so an idle runtime still goes."""
        if allocation.is_unclaimed and not self._unfinished(allocation.name):
            self._machines.release_unclaimed(listener)
        elif (status := self._overview.look_at(allocation, {})) is None:
            listener(notice("seen_gone", f"Runtime {allocation.name!r} is gone."))
        elif status.state == "running" and status.warnings:  # It may stay up for want of a mount.
            self._runtimes.reach(allocation).watch(listener)


def _is_left_to_its_notebook(row: JobRow) -> bool:
    """A plain cell takes no lock, to be quick. So all of it is its notebook's, while that lives."""
    is_plain = row.role == "watched" and row.is_active and not (row.retries or row.resumes)
    return is_plain and row.owner.is_alive()
