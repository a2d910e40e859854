"""What the manager's calls return."""

import json
import re
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from colab_persist_ext.advice import remedy
from colab_persist_ext.checkpoints import Checkpoint as Checkpoint
from colab_persist_ext.errors import ReleaseUnverifiedError
from colab_persist_ext.protocol.courses import Curve as Curve
from colab_persist_ext.protocol.records import History as History
from colab_persist_ext.protocol.records import JobStatus, Resources, Trouble
from colab_persist_ext.protocol.records import Sample as Sample
from colab_persist_ext.protocol.records import SetupCell as SetupCell
from colab_persist_ext.protocol.records import TrialRecord as TrialRecord
from colab_persist_ext.protocol.records import VariableInfo as VariableInfo
from colab_persist_ext.providers.base import SignIn as SignIn
from colab_persist_ext.providers.base import Usage as Usage
from colab_persist_ext.providers.hardware import Hardware as Hardware

Cleanup = Literal["pending", "not_allocated", "verified", "unverified"]
END_BY_HAND = "end it on Colab's site under Runtime > Manage sessions"


@dataclass(frozen=True)
class QueuedCell:
    """A cell that waits in a notebook. `key` is the `Caller.request` that it will be run with.

    It is stored for `resume`, so fields may only be added.
    """

    key: str
    code: str
    number: int | None = None
    retries: int = 0
    id: str = ""  # Given to it as it is handed to a runtime.
    is_retry: bool = False  # Whether it has run before. `retries` is then what it has left.

    @property
    def goes_on(self) -> bool:
        """Whether its user asked for it to go on after a reclaim."""
        return self.retries > 0 or self.is_retry


@dataclass(frozen=True)
class Caller:
    """Where work was typed: a notebook, or else a folder. Downloads land in `folder`.

    `cell_number` is the notebook's count. `closing` is set when its kernel is told to shut down.
    `request` names this run of the cell. `queued` lists the cells behind it that may run on the
    runtime, with this one's project, source and secrets, whether or not the notebook is there.
    """

    folder: Path
    notebook: str | None = None
    cell_number: int | None = None
    closing: threading.Event | None = field(default=None, compare=False)
    request: str = ""
    queued: Callable[[], Iterable[QueuedCell]] | None = field(default=None, compare=False)

    @property
    def place(self) -> Path:
        return self.folder / (self.notebook or "")


@dataclass(frozen=True)
class Reclaim:
    """The loss of a runtime under `job`. `lost_seconds` is the work that no save had taken."""

    job: str
    at: float
    step: str | None  # The last that was seen.
    went_on_from: str | None  # The step at which the next try took it up.
    lost_seconds: float | None
    was_watched: bool  # If not, `at` is its last sign of life, and `lost_seconds` the least.


@dataclass(frozen=True)
class Story:
    """A piece of work over all its tries, of which `job` is the newest. `None` means unknown."""

    job: str
    label: str
    status: JobStatus
    began_at: float
    ended_at: float | None
    step: str | None
    step_at: float | None
    curves: tuple[Curve, ...]
    reclaims: tuple[Reclaim, ...]
    units: float | None  # What its runtimes cost from its start to its end.
    next_step: str


@dataclass(frozen=True)
class Job:
    """`status` comes from the job, and `runtime_cleanup` from the provider's listing."""

    id: str
    runtime: str
    project: str
    label: str
    status: JobStatus
    exit_code: int | None
    detail: str
    log_tail: str
    log_path: str
    checkpoint: Checkpoint | None
    runtime_cleanup: Cleanup
    troubles: tuple[Trouble, ...] = ()
    arguments: tuple[str, ...] = ()
    seconds: float | None = None  # How long it ran, or has been running.
    files: tuple[str, ...] = ()  # What it has brought to this computer.
    is_cell: bool = False
    trials: tuple[TrialRecord, ...] = ()  # Those of a sweep.
    created_at: float | None = None  # When it was asked for.
    story: Story | None = None  # Not in lists of jobs, nor for short work with nothing to tell.
    cell_before: Story | None = None  # For `last`: the main cell of the Run All that it ended.

    def check_release(self) -> None:
        """Raise if its runtime was told to go, and was not seen to."""
        if self.runtime_cleanup == "unverified":
            StopResult(self.runtime, self.runtime_cleanup).check_release()


@dataclass(frozen=True)
class RuntimeStatus:
    """`None` means unknown. `drive_mounted` is true whenever the store can be written."""

    name: str
    state: Literal["requested", "starting", "running", "unreachable", "releasing"]
    hardware: Hardware
    store: str | None
    uptime: float
    drive_mounted: bool = False
    units_spent: float | None = None
    work: tuple[str, ...] = ()
    checkpoints: tuple[Checkpoint, ...] = ()
    checkpoint_seconds: float | None = None
    release_in: float | None = None
    resources: Resources | None = None
    warnings: tuple[str, ...] = ()
    id: str = ""  # Tells this machine from earlier ones of the same name.
    samples: tuple[Sample, ...] = ()
    save_ages: tuple[float, ...] = ()  # How many seconds ago its checkpoints were made.
    seconds_at_risk: float | None = None  # The work that a reclaim would cost now.
    curves: dict[str, tuple[Curve, ...]] = field(default_factory=dict)  # By the id of the work.


@dataclass(frozen=True)
class Status:
    provider: str
    runtimes: tuple[RuntimeStatus, ...]
    jobs: tuple[Job, ...]
    last_checkpoint: Checkpoint | None
    balance: float | None
    sign_in: SignIn
    warnings: tuple[str, ...]
    bills: bool = True


@dataclass(frozen=True)
class Session:
    """A machine on the account. `name` is `None` for one that is not ours to touch."""

    endpoint: str
    hardware: Hardware
    name: str | None


@dataclass(frozen=True)
class WorkspaceResult:
    """`checkpoint` is the one that this call restored, if it restored any."""

    project: str
    path: str
    checkpoint: Checkpoint | None
    warnings: tuple[str, ...] = ()
    undo: str | None = None  # The checkpoint that undoes a rollback.


@dataclass(frozen=True)
class StopResult:
    """`spared` says why work with `stop=True` left its runtime up, if it did."""

    runtime: str
    runtime_cleanup: Cleanup
    checkpoints: tuple[Checkpoint, ...] = ()
    spared: str | None = None

    @property
    def has_failed(self) -> bool:
        """Whether a runtime may still bill, although nothing is using it."""
        return self.runtime_cleanup in ("unverified", "pending") and not self.spared

    def check_release(self) -> None:
        if self.has_failed:
            raise ReleaseUnverifiedError(
                f"Runtime {self.runtime!r} was not seen to be gone, and may still bill.",
                remedy(f"Run {{}} to check again, or {END_BY_HAND}.", "stop", runtime=self.runtime),
            )


@dataclass(frozen=True)
class CellResult:
    variables: dict[str, Any] = field(default_factory=dict)
    stop: StopResult | None = None
    files: tuple[str, ...] = ()  # What it has brought to this computer.


@dataclass(frozen=True)
class TransferResult:
    files: int
    bytes: int
    unchanged: int
    left_out: tuple[str, ...]
    paths: tuple[str, ...] = field(default=(), compare=False)  # Where the first 100 files landed.


@dataclass(frozen=True)
class LogPage:
    """The text from byte `start` to byte `end` of a log that has `size` bytes."""

    text: str
    start: int
    end: int
    size: int


@dataclass(frozen=True)
class Check:
    name: str
    outcome: Literal["ok", "failed", "unknown", "skipped"]
    detail: str


@dataclass(frozen=True)
class Forward:
    """A forwarded port. Another site can link to it or frame it only through `entrance`."""

    runtime: str
    port: int
    url: str
    entrance: str = field(repr=False)


@dataclass(frozen=True)
class ListedFile:
    """A folder's `size` and `modified_at` are those of all that it holds."""

    path: str
    size: int
    modified_at: float
    is_folder: bool


@dataclass(frozen=True)
class FileListing:
    """`checkpoint` is `None` for a running runtime. `last_known` marks a list from the ledger."""

    project: str
    files: tuple[ListedFile, ...]
    checkpoint: Checkpoint | None = None
    last_known: bool = False
    is_partial: bool = False


@dataclass(frozen=True)
class Sweep:
    """The trials of a sweep, and the job that ran them on each runtime."""

    trials: tuple[TrialRecord, ...]
    jobs: tuple[Job, ...]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """A row for each trial, in the form that `pandas.DataFrame` takes."""
        rows = []
        for trial in self.trials:
            row: dict[str, Any] = {
                name: _as_number(text) for name, text in trial.parameters.items()
            }
            ours = {
                name: getattr(trial, name)
                for name in ("status", "seconds", "units", "project", "folder")
            }
            for prefix, more in (("trial", ours), ("result", trial.results)):
                row |= {f"{prefix}.{k}" if k in row else k: v for k, v in more.items()}
            rows.append(row)
        return rows


def _as_number(text: str) -> object:
    is_number = re.fullmatch(r"-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d+)?", text)
    return json.loads(text) if is_number else text


@dataclass(frozen=True)
class ProjectInfo:
    """`size` is the room that it takes in the store. `runtime` names the one that has it now."""

    name: str
    last_used_at: float | None
    hardware: Hardware | None
    checkpoints: int
    size: int | None
    runtime: str | None


@dataclass(frozen=True)
class ProjectList:
    projects: tuple[ProjectInfo, ...]
    last_known: bool = False


@dataclass(frozen=True)
class Removal:
    """Sizes are in bytes. What is `binned` counts against the quota until the bin is emptied."""

    project: str
    checkpoints: int
    freed: int
    binned: int


@dataclass(frozen=True)
class Imported:
    checkpoints: tuple[Checkpoint, ...]
    already_there: int
    refused: tuple[str, ...]


@dataclass(frozen=True)
class SpendingRow:
    """`units` is `None` if no rate is known. `is_estimate` means a guessed end or rate."""

    day: str
    project: str
    hardware: str
    working_seconds: float = 0
    idle_seconds: float = 0
    units: float | None = 0
    is_estimate: bool = False


@dataclass(frozen=True)
class Spending:
    since: float
    rows: tuple[SpendingRow, ...]
    month_units: float
    budget_units: float | None
