"""What the calls carry."""

import re
import stat
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from colab_persist_ext.advice import Remedy
from colab_persist_ext.base.processes import ProcessId
from colab_persist_ext.checkpoints import Pruned, Verification
from colab_persist_ext.checkpoints.records import Checkpoint
from colab_persist_ext.events import Progress
from colab_persist_ext.protocol.courses import Course
from colab_persist_ext.protocol.wire import Failure

NEEDS_COLABS_PAGE = "This needs Colab's own web page, which a remote cell does not have."
CONSENTS = FOR_DRIVE, FOR_ACCOUNT = ("dfs_ephemeral", "auth_user_ephemeral")  # As Colab names them.
PORT_MIME = "application/vnd.colab-persist.port+json"  # A page on a port of the runtime.
VARIABLES_QUERY = "colab-persist: variables"  # As the code of an `inspect_request`.
UPLOAD_PROMPT = "colab-persist: upload"  # The client asks in words of its own.
OUTPUT_KINDS = frozenset(
    ("stream", "display_data", "update_display_data", "execute_result", "clear_output", "error")
)

StoreState = Literal["unmounted", "mounted", "flushed", "broken"]
JobStatus = Literal[
    "queued", "running", "completed", "failed", "timed_out", "cancelled", "interrupted", "unknown"
]
StopCause = Literal["timed_out", "cancelled", "interrupted"]
PENDING = "pending_drive_flush"
Trouble = Literal["reclaimed", "not_saved", "not_stopped", "not_fetched"]
FOLLOWER_SECONDS = 8  # A job's follower that has not asked for this long is gone.
REPLAYABLE_CELLS = 30  # How many cells with retries may follow each other without a flush.
MOST_QUEUED_CELLS = 100  # How many a runtime takes over at once.
STALE_SECONDS = 30  # An older report was left by a supervisor that has died or hangs.
FINISHED: tuple[JobStatus, ...] = ("completed", "failed", "timed_out")  # A trial is not run again.
ACTIVE: tuple[JobStatus, ...] = ("queued", "running")


class SelfRelease(StrEnum):
    """Why a runtime released itself. Its last checkpoint stores the value, so none may change."""

    IDLE = "idle"
    AT_LIMIT = "time or unit limit"
    JOB_DONE = "job finished"
    CLIENT_LEFT = "notebook closed"

    @classmethod
    def recorded_in(cls, checkpoint: Checkpoint) -> "SelfRelease | None":
        """The message of a `final` checkpoint is always ours, never a user's."""
        is_ours = checkpoint.kind == "final"
        return next((cause for cause in cls if is_ours and cause == checkpoint.message), None)


@dataclass(frozen=True)
class Policy:
    """The settings that the runtime follows by itself."""

    checkpoint_seconds: float = 60
    checkpoint_gib_per_hour: float = 4
    max_workspace_gib: float = 50
    exclude: tuple[str, ...] = ()
    save_variables: bool = True
    max_variables_gib: float | None = None
    refer_to_hub: bool = True
    variable_seconds: float = 120
    idle_seconds: float = 900
    notify_seconds: float = 300
    max_seconds: float | None = None
    max_units: float | None = None
    hourly_rate: float | None = None  # None if unknown.
    budget_seconds: float | None = None  # How long the month's budget lets it live.
    budget_warning_seconds: float | None = None


@dataclass(frozen=True)
class Setup:
    """All that a supervisor needs to start, or to start again."""

    store: str  # Its kind.
    folder: str | None
    policy: Policy
    age: float  # Seconds since the allocation, since the two sides' clocks may differ.
    image: str | None = None  # The version that it was pinned to.
    owns_system: bool = False  # Whether apt may install there. Not on the user's own computer.

    @property
    def store_location(self) -> str | None:
        return self.folder or (None if self.store == "none" else self.store)


@dataclass(frozen=True)
class Greeting:
    archive: str
    has_keeper: bool
    protocol: int = 1


@dataclass(frozen=True)
class Welcome(Greeting):
    """The supervisor's greeting, with what only a kernel knows."""

    python: tuple[int, ...] = ()
    is_first: bool = False  # Whether the runtime took this client's setup.
    kernel_module: str = ""


@dataclass(frozen=True)
class Turn:
    """How a relayed call stands. `reply` is `None` until it has ended."""

    progress: Progress | None
    reply: dict[str, Any] | None


@dataclass(frozen=True)
class DriveToken:
    url: str
    token: str = field(repr=False)
    quota_project: str | None


@dataclass(frozen=True)
class KernelAddress:
    connection_file: str
    process: ProcessId


@dataclass(frozen=True)
class Activity:
    """Work in progress, which keeps the runtime from being saved for good or released."""

    id: str
    kind: Literal["cell", "job", "transfer", "shell"]
    project: str
    client: str

    def __str__(self) -> str:
        return f"{self.kind} {self.id}" + f" of project {self.project!r}" * bool(self.project)


@dataclass(frozen=True)
class Blob:
    """A file in the runtime's folder for transfers, or else bytes that travel `inline`."""

    name: str
    size: int
    sha256: str
    plain_size: int | None = None  # If it is compressed.
    inline: str | None = field(default=None, repr=False)


@dataclass(frozen=True)
class CellRequest:
    id: str
    client: str
    project: str
    generation: str
    code: str
    timeout: float | None = None
    inputs: dict[str, str] = field(default_factory=dict)  # Each variable's blob.
    small_inputs: dict[str, Blob] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()
    client_python: tuple[int, ...] = ()
    label: str = ""  # What messages call it.
    number: int | None = None  # Its notebook's count, for tracebacks.
    job: str | None = None  # The notebook's job that it is a cell of.
    starts_over: bool = False  # Whether it begins in the project's folder, wherever the last ended.
    has_retries: bool = False  # Whether the user asked for it to go on after a reclaim.
    is_unattended: bool = False  # Whether the supervisor sent it from a queue, with no client.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class CellOutcome:
    status: Literal["ok", "error", "crashed", "killed"]
    ename: str = ""
    evalue: str = ""
    traceback: tuple[str, ...] = ()
    failure: Failure | None = None  # An error of ours, such as an input that did not load.
    stopped: StopCause | None = None
    journal_size: int = 0
    outputs: dict[str, Blob] = field(default_factory=dict)
    pages: tuple[dict[str, Any], ...] = ()  # What `name?` shows.
    warnings: tuple[str, ...] = ()
    lease: Activity | None = None  # The transfer that has begun for `outputs`.
    seconds: float | None = None
    has_downloads: bool = False
    remedies: tuple[Remedy, ...] = ()  # For its error.
    course: Course | None = None
    was_unattended: bool = False


@dataclass(frozen=True)
class CellNews:
    """What became of a cell. One that is `withdrawn` has not begun, and never will."""

    state: Literal["queued", "running", "ended", "withdrawn", "unknown"]
    outcome: CellOutcome | None = None


@dataclass(frozen=True)
class WorkspaceView:
    """What a kernel must catch up with. `changed` names the modules that uploads replaced."""

    generation: str
    uploads: str
    changed: tuple[str, ...]
    environment: dict[str, str]


@dataclass(frozen=True)
class KernelTicket:
    view: WorkspaceView
    awaits_variables: bool


@dataclass(frozen=True)
class CellTicket:
    view: WorkspaceView
    secrets: tuple[str, ...] = field(repr=False)
    is_job: bool


@dataclass(frozen=True)
class NotebookPlan:
    """A notebook job. `codes` has the code to run for each cell, or an empty string."""

    name: str  # Of the executed copy.
    document: dict[str, Any]
    codes: tuple[str, ...]


@dataclass(frozen=True)
class TrialPlan:
    """One combination of a sweep: a script's `arguments`, or else a notebook's `codes`."""

    id: str  # Made from the parameters. It names the trial's folder.
    parameters: dict[str, str]
    arguments: tuple[str, ...] = ()
    codes: tuple[str, ...] | None = None
    may_fail: tuple[int, ...] = ()  # The indexes in `codes` of cells tagged `raises-exception`.


@dataclass(frozen=True)
class SweepPlan:
    key: str  # A checksum of the sweep's code.
    trials: tuple[TrialPlan, ...]
    parallel: int

    def queued(self, project: str) -> tuple["TrialRecord", ...]:
        return tuple(
            TrialRecord(
                trial.id, trial.parameters, project, f"outputs/sweeps/{self.key}/{trial.id}"
            )
            for trial in self.trials
        )


@dataclass(frozen=True)
class TrialRecord:
    """Also stored in checkpoints. `folder` is in the workspace of `project`."""

    id: str
    parameters: dict[str, str]
    project: str
    folder: str
    status: JobStatus = "queued"
    seconds: float | None = None
    units: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)  # The numbers in its result.json.
    detail: str = ""
    job: str = ""  # The job that ran it.
    not_finite: dict[str, str] = field(default_factory=dict)  # As text, since JSON has no NaN.

    @property
    def results(self) -> dict[str, float]:
        return self.metrics | {name: float(text) for name, text in self.not_finite.items()}

    def without_outputs(self) -> "TrialRecord":
        return replace(self, folder="", detail="Its outputs have been deleted.")


@dataclass(frozen=True)
class JobRequest:
    id: str
    client: str
    project: str
    command: tuple[str, ...] = ()  # A script in the workspace and its arguments, or else:
    cell: CellRequest | None = None
    timeout: float | None = None
    stop_after: bool = False
    is_shared: bool = False  # Whether other clients were using the runtime.
    checkpoint_seconds: float | None = None
    max_log_bytes: int | None = None
    grace: float = 0  # How long its runtime waits after a failure, before `stop_after` holds.
    sweep: SweepPlan | None = None  # Its trials run `command`, each within `timeout`.
    notebook: NotebookPlan | None = None  # Its cells are run as `cell` would be.
    queue: tuple[CellRequest, ...] = ()  # The cells that are to follow `cell`, as in `QueueCells`.
    has_retries: bool = False  # Whether the user asked for it to go on after a reclaim.
    secrets: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class JobRecord:
    """Also stored in checkpoints, so fields may be added but never changed."""

    id: str
    project: str
    status: JobStatus
    exit_code: int | None = None
    detail: str = ""
    log_size: int = 0
    log_tail: str = ""
    checkpoint: Checkpoint | None = None
    troubles: tuple[Trouble, ...] = ()
    seconds: float | None = None  # How long it ran.
    trials: tuple[TrialRecord, ...] = ()
    has_downloads: bool = False
    remedies: tuple[Remedy, ...] = ()  # They go with `detail`.
    course: Course | None = None  # While it runs, only some of the records have it.
    displays: tuple[dict[str, Any], ...] = ()  # A cell's plots.
    # Only for a cell that had a client, which may have slept through its end:
    outcome: CellOutcome | None = None
    journal_tail: str = ""
    journal_start: int = 0  # Where that tail begins.


@dataclass(frozen=True)
class JobNews:
    record: JobRecord
    text: str  # The next page of its log.
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class CellMark:
    """When a cell began and ended. It is stored in checkpoints too."""

    id: str
    label: str
    began_at: float
    ended_at: float | None = None  # None while it runs, and so for one that was cut off.


@dataclass(frozen=True)
class SetupCell:
    """Also stored in checkpoints. A cell with the same `key` is an edit of this one."""

    key: str
    code: str


@dataclass(frozen=True)
class Variables:
    names: tuple[str, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)
    saved_at: float | None = None
    unloaded: tuple[str, ...] = ()  # Skipped on loading, but still kept in later checkpoints.
    size: int = 0
    from_hub: dict[str, int] = field(default_factory=dict)  # The bytes of each repository.
    during_cell: bool = False
    running_locals: tuple[str, ...] = ()  # As `function.name`.
    doubtful: dict[str, str] = field(default_factory=dict)  # Saved, but seen not to load.
    settings: tuple[str, ...] = ()  # What else of the session was restored.
    newer_cells: tuple[CellMark, ...] = ()  # The cells whose work these variables lack.
    missing_parts: dict[str, str] = field(
        default_factory=dict
    )  # Why each part is missing, by its path.
    salvaged: tuple[str, ...] = ()  # Lost variables and parts whose tensors and arrays are kept.
    caveats: dict[str, str] = field(default_factory=dict)  # How a value may differ, by its path.
    kept: tuple[str, ...] = ()  # What a rollback left as it was, since no checkpoint holds it.
    overwritten: tuple[str, ...] = ()  # What a rollback replaced although no checkpoint holds it.


@dataclass(frozen=True)
class Attachment:
    """What a kernel still needs before it can take a project's cells."""

    needs_restart: bool = False  # It may have imported packages that were since reinstalled.
    needs_variables: bool = False
    needs_setup: bool = False
    variables: Variables | None = None  # What a kernel of the first release loads by itself.


@dataclass(frozen=True)
class Preparation:
    """A workspace that is ready for work. `restored` is given until it has been announced."""

    generation: str
    path: str
    has_kernel: bool
    restored: Checkpoint | None = None
    variables: Variables | None = None
    packages: tuple[str, ...] = ()
    has_setup: bool = False
    undo: str | None = None  # The checkpoint that a rollback saved first.
    is_new: bool = False  # Whether this call found no checkpoint.
    is_in_content: bool = False
    files_elsewhere: tuple[str, ...] = ()  # What came back under /content.
    jobs: tuple[JobRecord, ...] = ()
    standings: dict[str, str] = field(default_factory=dict)  # How far each cut-off run had come.
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProjectSave:
    checkpoint: Checkpoint
    bytes_written: int = 0
    variables: Variables | None = None
    growing: tuple[str, ...] = ()  # Logs that gained a little after the last save.
    listing: "FileTree | None" = None  # For a client that cannot read the store.


@dataclass(frozen=True)
class Resources:
    """Bytes, but for `gpu_percent`. The GPU's figures are `None` without one."""

    ram_used: int
    ram_total: int
    disk_used: int
    disk_total: int
    gpu_percent: float | None = None
    gpu_used: int | None = None
    gpu_total: int | None = None


@dataclass(frozen=True)
class Sample:
    """Shares from 0 to 1, `age` seconds ago."""

    age: float
    ram: float
    gpu: float | None = None
    gpu_memory: float | None = None


@dataclass(frozen=True)
class Report:
    """The supervisor's view. It is kept in a file, so that reading it wakes no kernel."""

    store: StoreState
    activities: tuple[Activity, ...]
    checkpoints: tuple[Checkpoint, ...]
    checkpoint_seconds: float
    release_in: float | None
    warnings: tuple[str, ...]
    resources: Resources
    lacks_keeper: bool = False
    steps: tuple[str, ...] = ()  # What the supervisor itself is doing.
    written_at: float | None = None
    samples: tuple[Sample, ...] = ()
    save_ages: tuple[float, ...] = ()
    seconds_at_risk: float | None = None  # Of work that no checkpoint holds.
    queued: tuple[str, ...] = ()  # The jobs among `activities` that wait for their kernel.
    generations: dict[str, str] = field(default_factory=dict)  # By project.
    courses: dict[str, Course] = field(default_factory=dict)  # By the id of an activity.


def label_of(code: str) -> str:
    """A cell's first and last line. It is stored, so it lacks what could be a typed-in key."""

    def shown(line: str) -> str:
        if line.startswith(("!", "%")):
            line = " ".join(line.split()[:2]).partition("=")[0]
        line = re.sub(r"""(['"])[^'"]{8,}(\1|$)|\w+://\S+""", "…", line)
        return line if len(line) <= 50 else f"{line[:49]}…"

    lines = [line.strip() for line in code.splitlines() if line.strip()]
    return " … ".join(map(shown, [*lines[:1], *lines[1:][-1:]]))


def first_line_of(label: str) -> str:
    """Enough where a job's id stands beside it."""
    return label.rpartition(" … ")[0] or label


def output_lease(cell: str) -> str:
    """The id of the transfer of a cell's `-o`, with which the names of its blobs begin."""
    return f"out-{cell}"


@dataclass(frozen=True)
class FileEntry:
    """A file or an empty folder. `path` has slashes, and is empty for the root itself."""

    path: str
    size: int
    mtime_ns: int
    mode: int

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    def matches(self, other: "FileEntry") -> bool:
        # Windows keeps times in steps of 100 ns.
        return self.size == other.size and self.mtime_ns // 100 == other.mtime_ns // 100


@dataclass(frozen=True)
class FileChunk:
    offset: int
    length: int
    sha256: str


@dataclass(frozen=True)
class Slice:
    entry: FileEntry
    offset: int
    length: int
    held: FileChunk | None = None  # Where the file that it replaces has the same bytes.

    @property
    def is_last(self) -> bool:
        return self.offset + self.length == self.entry.size


@dataclass(frozen=True)
class FileTree:
    entries: tuple[FileEntry, ...] = ()
    left_out: tuple[str, ...] = ()
    is_partial: bool = False


@dataclass(frozen=True)
class History:
    """Whole checkpoints, newest first.

    `passed_over` says why others are not whole. Several `heads` mean that two computers saved
    apart. `last_known` means that the store was out of reach, and the list is the ledger's, as
    of `seen_at`.
    """

    project: str
    checkpoints: tuple[Checkpoint, ...]
    passed_over: tuple[str, ...] = ()
    heads: tuple[str, ...] = ()
    verification: Verification | None = None
    pruned: Pruned | None = None
    last_known: bool = False
    seen_at: float | None = None


@dataclass(frozen=True)
class VariableInfo:
    """`size` is in bytes, and leaves out what a container holds."""

    name: str
    type: str
    shape: tuple[int, ...] | None = None
    device: str | None = None
    size: int | None = None


@dataclass(frozen=True)
class ShellRequest:
    project: str
    client: str
    command: tuple[str, ...]
    terminal: str  # Its type, or empty for pipes.


@dataclass(frozen=True)
class Frame:
    """A piece of one stream, in either direction. A client's first has a `port` or a `shell`."""

    stream: int
    data: str = field(default="", repr=False)  # In base64.
    port: int | None = None
    shell: ShellRequest | None = None
    size: tuple[int, ...] = ()  # A terminal's columns and rows.
    is_error_output: bool = False
    ends: bool = False  # Its sender has no more to send.
    closes: bool = False  # The stream is over, both ways.
    exit_code: int | None = None
