"""What the ledger holds. A stored format: fields may be added, with defaults, but not changed."""

import os
import time
from dataclasses import dataclass, field
from typing import Any, Literal

from colab_persist_ext.advice import Advice, Remedy
from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.checkpoints import Checkpoint
from colab_persist_ext.manager.ledger.job_states import ACTIVE_STATES, JobState
from colab_persist_ext.manager.ledger.states import GONE, State
from colab_persist_ext.manager.results import Cleanup
from colab_persist_ext.protocol.records import FileTree, JobStatus, Policy, TrialRecord, Trouble
from colab_persist_ext.providers.hardware import Hardware
from colab_persist_ext.stores import storage_type
from colab_persist_ext.stores.base import Storage


@dataclass(frozen=True)
class Allocation:
    id: str  # The key under which the provider knows it; on Colab, the notebook hash.
    provider: str
    name: str
    hardware: Hardware
    store: str | None  # None for an ephemeral runtime.
    state: State = State.REQUESTED
    requested_at: float = field(default_factory=lambda: time.time())
    endpoint: str | None = None
    hourly_rate: float | None = None
    rate_before: float | None = None  # The account's, when this one was asked for.
    projects: tuple[str, ...] = ()
    announced: tuple[str, ...] = ()  # The projects whose user has been told what they began with.
    clients: dict[str, ProcessId] = field(default_factory=dict)
    owner: str | None = None  # The provider's word for the account that asked for it.
    was_ready: bool = False  # Whether it ever became active.
    fate: str = ""  # How it was lost, where that is known.
    policy: Policy | None = None  # The limits asked for or since changed, whoever sets it up.
    seen_gone_at: float | None = None
    budget_seconds: float | None = None  # How long it was last told that the budget lets it live.
    limited_at: float = 0  # When it last took new limits, and so was still alive.
    abilities: dict[str, bool] = field(default_factory=dict)  # What its proxy was found to carry.
    alive_at: float = 0  # The last moment at which it is known to have been there.
    last_saves: tuple[Checkpoint, ...] = ()  # Each project's newest, as it last reported them.

    @property
    def is_unclaimed(self) -> bool:
        """Granted and never used, with nobody left who is waiting for it."""
        return self.state == State.GRANTED and not any(
            map(ProcessId.is_alive, self.clients.values())
        )

    @property
    def storage(self) -> type[Storage]:
        return storage_type(self.store)

    @property
    def cleanup(self) -> Cleanup:
        if self.state == State.NOT_ALLOCATED:
            return "not_allocated"
        if self.state in GONE:
            return "verified"
        unidentified = self.state == State.ABANDONED and self.store is None
        return "unverified" if unidentified or self.state == State.UNVERIFIED else "pending"


@dataclass(frozen=True)
class Delivery:
    """Where the files of a cell or a job go on this computer."""

    folder: str
    patterns: tuple[str, ...] = ()  # What to fetch besides its downloads.
    notebook: str | None = None  # The download that is its executed notebook.
    output: str | None = None  # Where that goes, if not into `folder`.


@dataclass(frozen=True)
class JobRow:
    """A job, or a foreground cell. `job_states.py` has the changes to its state."""

    id: str
    provider: str
    runtime: str
    project: str
    kind: Literal["script", "cell", "compute"]
    label: str
    client: str
    stop_after: bool
    request_id: str | None = None
    owner: ProcessId = field(default_factory=lambda: ProcessId.of(os.getpid()))
    created_at: float = field(default_factory=lambda: time.time())
    allocation: str | None = None
    submitted: bool = False
    status: JobStatus = "queued"
    exit_code: int | None = None
    detail: str = ""
    checkpoint: Checkpoint | None = None
    shown: int = 0  # How many bytes of its log have been followed.
    remedies: tuple[Remedy, ...] = ()  # They go with `detail`.
    troubles: tuple[Trouble, ...] = ()
    arguments: tuple[str, ...] = ()
    seconds: float | None = None
    sweep: str | None = None  # The same for each run of one sweep.
    trials: tuple[TrialRecord, ...] = ()
    role: Literal["job", "watched", "left"] = "job"  # `left`: a cell whose notebook closed.
    delivery: Delivery | None = None
    owes_files: bool = False
    was_run_again: bool = False  # By a retry or a resume, which then has a row of its own.
    next: str = ""  # The id of the cell that is queued behind it. `queues.py` has the rest.
    was_queued: bool = False  # Whether it was handed to its runtime behind another cell.
    resumes: str = ""  # The id of the try before, if this is a retry or a resume.
    chain: str = ""  # The same for all tries of one piece of work.
    digest: str = ""  # Of what it runs, so the same for work that is typed in again.
    retries: int = 0  # How many more tries may follow this one.
    is_called_off: bool = False  # Whether the user has ended its retries, and those of its queue.
    retry_failure: str = ""  # Why none did, although it had retries.
    files: tuple[str, ...] = ()
    why_still_up: str = ""  # Why its runtime was not stopped. It is told only while that is so.

    @property
    def state(self) -> JobState:
        match self.status:
            case "queued" if self.submitted:
                return JobState.QUEUED
            case "queued":
                return JobState.SENDING if self.allocation else JobState.WAITING
            case "running":
                return JobState.RUNNING
            case "unknown":
                return JobState.UNKNOWN
        is_doubtful = {"reclaimed", "not_saved"} & set(self.troubles) and self.checkpoint is None
        return JobState.UNCONFIRMED if is_doubtful else JobState.ENDED

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES

    @property
    def was_cut_off(self) -> bool:
        """Whether it stopped, or was lost sight of, before it came to an end of its own."""
        return self.status in ("interrupted", "unknown")

    @property
    def may_be_reclaimed(self) -> bool:
        return self.state == JobState.UNKNOWN or "reclaimed" in self.troubles

    @property
    def is_on_its_way(self) -> bool:
        """Whether its client is still sending it, and so may yet take it to another runtime."""
        return self.state < JobState.QUEUED and self.owner.is_alive()


@dataclass(frozen=True)
class Visitor:
    """A notebook or a folder that has used a project."""

    id: str
    provider: str
    project: str
    place: str
    client: str = ""
    told_of: tuple[str, ...] = ()  # The other places that it knows to use the project.
    news: dict[str, float] = field(default_factory=dict)  # What others have done since, and when.
    source: str | None = None  # The folder that it last sent.
    source_state: str = ""


@dataclass(frozen=True)
class KnownNotebook:
    """A notebook, and the project that it gets unless it names one."""

    id: str
    provider: str
    path: str  # Where it was last seen.
    project: str
    cell_ids: tuple[str, ...] = ()
    is_replaced: bool = False  # Whether it has been renamed, and another has taken its path.


@dataclass(frozen=True)
class KnownFiles:
    """What a project's checkpoint held, for a store that this computer cannot read."""

    id: str  # The store and the project.
    checkpoint: Checkpoint
    tree: FileTree


@dataclass(frozen=True)
class Spell:
    """A cell's or a job's time on a runtime."""

    id: str
    provider: str
    allocation: str
    project: str
    began_at: float
    ended_at: float | None  # None for a job whose end nobody has learned.
    stops: bool = False  # Whether the runtime was to go when it ended.
    was_cut_off: bool = False  # Whether the runtime went away under it, at about `ended_at`.


@dataclass(frozen=True)
class LastStop:
    """The latest stop of a runtime's name. A client that waits to rent one watches for it."""

    id: str  # The provider and the name.
    token: str


@dataclass(frozen=True)
class Watch:
    """A runtime's name that the watcher is to look after, until nothing is left to do for it."""

    id: str  # The provider and the name.
    provider: str
    runtime: str
    settings: dict[str, Any]  # Those of the client that last handed it over, less the secret ones.
    handed_at: float = field(default_factory=lambda: time.time())


@dataclass(frozen=True)
class Told:
    """An event of which some client has told the `notify` address, so that no other does."""

    id: str


def detailed(*parts: object) -> dict[str, Any]:
    """A message, as the `detail` and the `remedies` of a job."""
    advice = Advice(*parts)
    return {"detail": advice.cause, "remedies": advice.remedies}
