"""Every call that exists, with what it takes and what it gets back.

A runtime keeps the code that it started with. So the calls of a released version never change:
a new one says `since` when it exists, and a record only gains fields that have defaults.
"""

from typing import Any

from colab_persist_ext.checkpoints.backends.bucket_address import BucketKeys
from colab_persist_ext.protocol.records import (
    Activity,
    Attachment,
    Blob,
    CellNews,
    CellOutcome,
    CellRequest,
    CellTicket,
    DriveToken,
    FileChunk,
    FileEntry,
    FileTree,
    Frame,
    Greeting,
    History,
    JobNews,
    JobRecord,
    JobRequest,
    KernelAddress,
    KernelTicket,
    Preparation,
    ProjectSave,
    Setup,
    SetupCell,
    Slice,
    StopCause,
    TrialRecord,
    Turn,
    Variables,
    Welcome,
)
from colab_persist_ext.protocol.wire import KernelRequest, R, Request

VERSION = 3


# A client asks the control kernel, or the keeper.


class ControlRequest(KernelRequest[R]):
    module = "control"


class Boot(ControlRequest[Welcome]):
    setup: Setup


class Relay(ControlRequest[Turn], routine=True):
    """Pass a request on to the supervisor, which runs each `id` once.

    If it takes long, the kernel publishes each later `Turn`, as `envelopes.TURN`.
    """

    id: str
    method: str
    arguments: dict[str, Any]


class Mount(ControlRequest[None]):
    seconds: float


class Exchange(ControlRequest[tuple[Frame, ...]], since=2, routine=True):
    """One turn of a client's streams. The same `turn` again gets the same answer."""

    session: str
    turn: int
    frames: tuple[Frame, ...]
    paused: tuple[int, ...]  # The streams whose readers are behind.


class PutBlob(ControlRequest[None], since=2, routine=True):
    """Part of a blob. Its bytes are the message's one binary buffer."""

    name: str
    offset: int
    length: int


class Enlist(ControlRequest[None]): ...


# A client asks the supervisor, about the runtime.


class Configure(Request[None]):
    changes: dict[str, Any]


class SetDriveAccess(Request[None]):
    access: DriveToken
    lifetime: float


class SetBucketKeys(Request[None], since=3):
    """Raises, and keeps any earlier keys, unless the runtime can use its bucket with these."""

    keys: BucketKeys


class SetNotifyAddress(Request[None], since=3):
    """An empty one turns messages off. `key` names the message that ntfy holds back."""

    address: str
    key: str


class ExpectRetry(Request[None], since=3):
    """The project's next work goes on after a loss, so its end is told however soon it comes."""

    project: str
    units_before: float  # What the runtimes of its earlier tries have cost.


class CheckReady(Request[None]):
    client: str


class CheckIdle(Request[None]):
    action: str


class WaitForSave(Request[None]):
    """Returns once no save, restore or restart keeps work out of `project`."""

    project: str = ""


class Save(Request[tuple[ProjectSave, ...]]):
    message: str


class Seal(Request[tuple[ProjectSave, ...]]):
    message: str


class Flush(Request[None], since=2): ...


class JudgeStop(Request[str | None], since=2):
    """Why work that asked to stop the runtime must leave it up, if it must."""

    job: str | None
    others_alive: bool


class Leave(Request[None], since=2):
    """Save and release once the work that is running has ended, unless more arrives."""

    client: str


# About a project.


class Prepare(Request[Preparation]):
    project: str
    client: str
    was_durable: bool
    in_content: bool = False
    in_use: tuple[str, ...] = ()  # The projects that other live clients have open.
    was_announced: bool = True  # If not, the reply of the call that opened it is given again.


class Restore(Request[Preparation]):
    project: str
    snapshot: str
    overwrite: bool


class ListCheckpoints(Request[History]):
    project: str
    client: str
    verify: bool
    prune: bool


class CheckKernel(Request[None], since=2):
    module: str


class LoadVariables(Request[Variables | None], since=2):
    project: str
    client: str


class EditSetup(Request[tuple[SetupCell, ...]], since=2):
    """Answers with the project's setup cells. With no `cell`, it changes nothing."""

    project: str
    cell: SetupCell | None
    remove: bool


class RunSetup(Request[tuple[str, ...]], since=2):
    """Answers with a warning for each cell that failed."""

    project: str
    client: str


class SaveBeforeWork(Request[tuple[str, ...] | None], since=3):
    """Save one project, and with `is_durable` wait until the store is sure to keep that.

    Answers with the latest cells with retries whose work the project's kernel has.
    """

    project: str
    client: str
    is_durable: bool


class InterruptVariables(Request[tuple[str, ...]], since=2): ...


class RestartKernel(Request[Variables | None], since=2):
    """The supervisor's half: it saves the variables and lets go of the kernel."""

    project: str
    client: str
    fresh: bool


# About cells and jobs. A cell itself goes to its kernel, as `envelopes.cell_code`.


class SettleCell(Request[CellNews], routine=True):
    id: str
    generation: str


class InterruptCell(Request[bool]):
    id: str
    cause: StopCause


class QueueCells(Request[None], since=3):
    """The first of `cells` has begun. Run the others in turn, unless their client claims them."""

    cells: tuple[CellRequest, ...]


class ClaimCell(Request[CellNews], since=3, routine=True):
    """Like `SettleCell`. But a cell that is still queued stays so, for its client to send."""

    project: str
    id: str
    generation: str


class DropQueue(Request[None], since=3):
    project: str


class WaitForQueue(Request[None], since=3):
    project: str


class ReadJournal(Request[str], routine=True):
    id: str
    offset: int


class Introspect(Request[dict[str, Any] | None], since=3, routine=True):
    """Jupyter's `complete` or `inspect`. `None` with no kernel, or no reply within `seconds`."""

    project: str
    kind: str
    content: dict[str, Any]
    seconds: float


class StartJob(Request[JobRecord]):
    request: JobRequest
    generation: str


class LookAtJob(Request[JobNews | None], routine=True):
    id: str
    offset: int


class StopJob(Request[None]):
    id: str
    cause: StopCause


class FinishedTrials(Request[tuple[TrialRecord, ...]], since=2):
    project: str
    key: str


class StoredJob(Request[JobRecord | None]):
    project: str
    id: str


# About transfers. Each call with a `lease` renews it.


class ScanFiles(Request[FileTree], routine=True):
    lease: Activity
    path: str


class LookUpFiles(Request[dict[str, FileEntry]], routine=True):
    lease: Activity
    path: str
    names: list[str]


class ChunkFiles(Request[dict[str, tuple[FileChunk, ...]]], since=2, routine=True):
    lease: Activity
    path: str
    names: list[str]


class ReadFiles(Request[Blob], routine=True):
    lease: Activity
    path: str
    slices: tuple[Slice, ...]


class WriteFiles(Request[None], routine=True):
    lease: Activity
    path: str
    slices: tuple[Slice, ...]
    blob: Blob


class ListObjects(Request[dict[str, int]], routine=True):
    lease: Activity
    folder: str


class ReadObject(Request[Blob | None], routine=True):
    lease: Activity
    key: str
    offset: int
    length: int | None


class ListFolders(Request[list[str]], since=2):
    lease: Activity


class WriteObject(Request[None], since=2, routine=True):
    lease: Activity
    key: str
    parts: tuple[Blob, ...]


class CopyObject(Request[None], since=2, routine=True):
    lease: Activity
    source: str
    target: str


class DeleteObject(Request[None], since=2, routine=True):
    lease: Activity
    key: str


class MissingBlobs(Request[list[str]], routine=True):
    lease: Activity
    names: list[str]


class JoinBlobs(Request[None]):
    lease: Activity
    name: str
    parts: tuple[Blob, ...]


class ReadBlob(Request[Blob], since=2, routine=True):
    lease: Activity
    name: str
    offset: int


class DropBlobs(Request[None], routine=True):
    names: tuple[str, ...]


class EndTransfer(Request[None]):
    id: str


# A kernel asks the supervisor.


class Hello(Request[Greeting], routine=True): ...


class Operate(Request[Turn], routine=True):
    id: str
    method: str
    arguments: dict[str, Any]


class WatchOperation(Request[Turn | None], routine=True):
    """`None` if this supervisor was never asked for it."""

    id: str


class WriteReport(Request[None], routine=True): ...


class EnlistKeeper(Request[None]):
    kernel: KernelAddress


class WaitForRest(Request[None], routine=True): ...


class RegisterKernel(Request[KernelTicket]):
    project: str
    kernel: KernelAddress
    is_blank: bool


class BeginCell(Request[CellTicket], routine=True):
    request: CellRequest


class EndCell(Request[CellOutcome], routine=True):
    id: str
    outcome: CellOutcome


class NoteCapture(Request[None]):
    """The kernel has written its variables unasked, or `failure` says why it could not."""

    project: str
    variables: Variables | None
    failure: str | None


class ExchangeFrames(Request[tuple[Frame, ...]], routine=True):
    session: str
    turn: int
    frames: tuple[Frame, ...]
    paused: tuple[int, ...]


class NoteEnvironment(Request[None], routine=True):
    project: str
    variables: dict[str, str]


class AddSecrets(Request[None]):
    values: tuple[str, ...]


# The supervisor asks the keeper, and a client or the supervisor asks a project's agent.


class Hold(ControlRequest[None]): ...


class AgentRequest(KernelRequest[R]):
    module = "agent"


class Attach(AgentRequest[Attachment], since=2):
    project: str
    was_restarted: bool
    secrets: dict[str, str]  # For setup cells, and for weights that must be downloaded.


class RunSetupCell(AgentRequest[str | None]):
    """Answers with its error, if it has one."""

    code: str


class SaveNamespace(AgentRequest[Variables]):
    secrets: tuple[str, ...]


class LoadNamespace(AgentRequest[Variables | None]):
    again: bool
    seconds: float
    refused: dict[str, str]
